//! Keeps a timer for each unpaid order that is due within `window`, and for no other order.
//!
//! A timer only triggers a database query, so a crash that loses the timers loses no data.
//! `load_window` runs every `window / 2`. `place_order` schedules the timer for an order that is
//! due within `window`, and `load_window` schedules every other order's before its deadline.

use std::collections::HashMap;
use std::process;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use shardwheel::{Key, Repeat, Scheduler};

use crate::store::{OrderId, Result, Store, UnixMillis};

/// Clones share the same `OrderState`.
#[derive(Clone)]
pub struct OrderService {
    scheduler: Scheduler,
    window: Duration,
    state: Arc<Mutex<OrderState>>,
}

/// One mutex guards both fields, so `timers` is always consistent with `store`.
struct OrderState {
    store: Store,
    timers: HashMap<OrderId, Key>,
}

impl OrderService {
    /// Cancels the orders that became overdue while no process was running, and starts the loader.
    pub fn open(store: Store, scheduler: &Scheduler, window: Duration) -> Result<Self> {
        let state = Arc::new(Mutex::new(OrderState { store, timers: HashMap::new() }));
        let service = Self { scheduler: scheduler.clone(), window, state };
        service.load_window()?;
        let loader = service.clone();
        scheduler.repeat(Repeat::fixed_rate(window / 2), move |_, _| {
            exit_on_error(loader.load_window())
        })?;
        Ok(service)
    }

    /// Returns `false` if `id` already exists.
    pub fn place_order(&self, id: OrderId, payment_timeout: Duration) -> Result<bool> {
        let mut state = self.lock_state();
        let deadline = unix_millis_after(&self.scheduler, payment_timeout)?;
        let is_new = state.store.place_order(id, deadline)?;
        if is_new && payment_timeout <= self.window {
            self.schedule_timer(&mut state, id, deadline)?;
        }
        Ok(is_new)
    }

    /// Returns `false` if the order does not exist, is not unpaid, or has reached its deadline.
    pub fn pay_order(&self, id: OrderId) -> Result<bool> {
        let mut state = self.lock_state();
        let is_paid =
            state.store.pay_order(id, unix_millis_after(&self.scheduler, Duration::ZERO)?)?;
        if is_paid {
            self.cancel_timer(&mut state, id);
        }
        Ok(is_paid)
    }

    /// Returns the number of unpaid orders, and the number that have a timer.
    pub fn count_orders_and_timers(&self) -> Result<(i64, usize)> {
        let state = self.lock_state();
        Ok((state.store.count_unpaid()?, state.timers.len()))
    }

    /// Schedules the missing timers. It queries the whole window, so a clock step skips no order.
    fn load_window(&self) -> Result<()> {
        // Cancel first, so that overdue orders get no timers.
        self.cancel_overdue()?;
        let mut state = self.lock_state();
        for (id, deadline) in
            state.store.list_due_by(unix_millis_after(&self.scheduler, self.window)?)?
        {
            if !state.timers.contains_key(&id) {
                self.schedule_timer(&mut state, id, deadline)?;
            }
        }
        Ok(())
    }

    fn schedule_timer(
        &self,
        state: &mut OrderState,
        id: OrderId,
        deadline: UnixMillis,
    ) -> Result<()> {
        let (service, time) =
            (self.clone(), UNIX_EPOCH + Duration::from_millis(deadline.try_into()?));
        let key = self.scheduler.run_at_system_time(time, move || {
            service.lock_state().timers.remove(&id);
            exit_on_error(service.cancel_overdue());
        })?;
        state.timers.insert(id, key);
        Ok(())
    }

    fn cancel_timer(&self, state: &mut OrderState, id: OrderId) {
        if let Some(key) = state.timers.remove(&id) {
            self.scheduler.cancel(key);
        }
    }

    /// Cancels overdue orders in batches of one transaction each. The lock is released between
    /// batches, so that payments can proceed.
    fn cancel_overdue(&self) -> Result<()> {
        let now = unix_millis_after(&self.scheduler, Duration::ZERO)?;
        loop {
            let mut state = self.lock_state();
            let cancelled = state.store.cancel_overdue_batch(now)?;
            if cancelled.is_empty() {
                return Ok(());
            }
            for id in cancelled {
                self.cancel_timer(&mut state, id);
                println!("cancelled {id}");
            }
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, OrderState> {
        self.state.lock().expect("the OrderState mutex is poisoned")
    }
}

pub fn unix_millis_after(scheduler: &Scheduler, delay: Duration) -> Result<UnixMillis> {
    let time = scheduler.system_time().duration_since(UNIX_EPOCH)?.saturating_add(delay);
    Ok(time.as_millis().try_into().map_err(|_| "the deadline overflows i64 milliseconds")?)
}

/// Exits the process on an error. The next start cancels the orders that became overdue meanwhile.
pub fn exit_on_error(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("error: {error}");
        process::exit(1);
    }
}

//! The threads of a spawned engine: one for each shard, which is that shard's [`Owner`].
//!
//! A thread exits when it sees its shard stopped, and returns its driver with the timers still in
//! it. The shutdown ends those timers through the slab, which is safe even while the thread is still
//! running. So a handler can shut its own engine down without waiting for itself.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::builder::Builder;
use super::layer::{Layer, Owner};
use crate::error::BuildError;
use crate::key::{ShardId, Timer};
use crate::shard::{Drain, Driver, Shared, Storage};
use crate::sys::process;
use crate::util::{ManualClock, Participant, catch_panic, is_engine_thread, set_engine_thread};

/// Owns an engine's threads, and the layer's handle `H`. Dropping it stops the engine and drops the
/// timers.
pub(crate) struct Threads<H, S: Storage> {
    pub(crate) handle: H,
    pub(crate) shared: Arc<Shared<S>>,
    threads: Vec<JoinHandle<Driver<S>>>,
}

impl<H, S: Storage> Threads<H, S> {
    /// Builds an engine and starts its threads. It returns once each thread has pinned itself and
    /// run the user's start hook.
    ///
    /// `make_worker` returns a shard's layer state, and the handler that passes its events to user
    /// code. A panic in that handler is caught and counted.
    pub(crate) fn spawn<L, F>(
        builder: &Builder,
        make_handle: impl FnOnce(&Arc<Shared<S>>) -> Result<H, BuildError>,
        mut make_worker: impl FnMut(&H, ShardId) -> (L, F),
    ) -> Result<Self, BuildError>
    where
        S: Send + Sync + 'static,
        L: Layer<Storage = S> + Send + 'static,
        F: FnMut(&mut L, L::Event) + Send + 'static,
    {
        let (shared, drivers) = builder.build_shards()?;
        shared.fork_guard.arm();
        let mut engine = Self { handle: make_handle(&shared)?, shared, threads: Vec::new() };
        let prefix = builder.thread_name.as_deref().unwrap_or(L::THREAD_NAME);
        // No message is sent. The channel disconnects when every thread has dropped its sender.
        let (start_sender, start_receiver) = mpsc::channel::<()>();
        for driver in drivers {
            let ((layer, handler), start_sender) =
                (make_worker(&engine.handle, driver.id()), start_sender.clone());
            let (is_pinned, hook) =
                (builder.pin_threads == Some(true), builder.on_thread_start.clone());
            let participant = engine.shared.clock.manual().map(ManualClock::add_participant);
            #[cfg(feature = "tokio")]
            let runtime = tokio::runtime::Handle::try_current();
            let thread = thread::Builder::new().name(format!("{prefix}-{}", driver.id().index()));
            let thread = thread.spawn(move || {
                set_engine_thread(true);
                #[cfg(feature = "tokio")]
                if let Ok(runtime) = runtime {
                    super::runtime::inherit_runtime(&runtime);
                }
                process::minimize_timer_slack();
                if is_pinned {
                    driver.pin_current_thread();
                }
                if let Some(hook) = hook {
                    run_user_code(&driver, || hook.call(driver.id()));
                }
                drop(start_sender);
                run_shard(Owner { driver, layer }, handler, participant.as_ref())
            });
            engine.threads.push(thread.map_err(BuildError::Os)?);
        }
        drop(start_sender);
        _ = start_receiver.recv();
        Ok(engine)
    }

    /// Stops the engine, and yields its timers one at a time. It first joins the threads, unless it
    /// is itself called on an engine's thread.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Timer<S::Value>> + use<H, S> {
        // The `Drain` is created first, because a thread that exits without being joined drops its
        // driver, and with it the timers.
        let timers = Drain::new(&self.shared, self.shared.shard_ids());
        let threads = std::mem::take(&mut self.threads);
        let mut drivers = Vec::new();
        if self.shared.fork_guard.is_in_child() {
            // These handles refer to the parent's threads, which can be neither joined nor detached.
            std::mem::forget(threads);
        } else if !is_engine_thread() {
            drivers.extend(threads.into_iter().filter_map(|thread| thread.join().ok()));
        }
        timers.with_drivers(drivers)
    }
}

impl<H, S: Storage> Drop for Threads<H, S> {
    fn drop(&mut self) {
        drop(self.drain());
    }
}

fn run_shard<L: Layer>(
    mut owner: Owner<L>,
    mut handler: impl FnMut(&mut L, L::Event),
    participant: Option<&Participant>,
) -> Driver<L::Storage> {
    let this_thread = thread::current();
    owner.driver.wake_with(Arc::new(move || this_thread.unpark()));
    let (clock, mut has_delivered) = (owner.driver.shared().clock.clone(), false);
    loop {
        owner.driver.mark_running();
        let round = participant.map(|participant| (participant, participant.current_round()));
        let mut now = clock.exact();
        while let Some(event) = owner.pop(now) {
            run_user_code(&owner.driver, || handler(&mut owner.layer, event));
            has_delivered = true;
            now = clock.lower_bound();
        }
        // No user code may run from here to the park, since it could consume the unpark token.
        let now = clock.exact();
        match (owner.prepare_to_park(now), round) {
            _ if owner.driver.is_stopped() => break,
            (Some(Duration::ZERO), _) => {}
            (_, Some((participant, round))) => {
                if participant.finish_round(round, std::mem::take(&mut has_delivered)) {
                    thread::park();
                }
            }
            // The timeout is relative, so a pause of this thread since `now` would lengthen the sleep.
            (Some(timeout), None) => {
                thread::park_timeout(timeout.saturating_sub((clock.exact() - now).into()));
            }
            (None, None) => thread::park(),
        }
    }
    let Owner { driver, layer } = owner;
    run_user_code(&driver, move || drop((layer, handler)));
    driver
}

fn run_user_code<S: Storage>(driver: &Driver<S>, user_code: impl FnOnce()) {
    if catch_panic(user_code).is_none() {
        driver.counters().count_panic();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reason;
    use crate::shard::{Due, Tag, ValueCell};
    use crate::util::{Nanos, Tick};

    struct PanickingLayer;

    impl Layer for PanickingLayer {
        type Storage = ValueCell<()>;
        type Event = ();
        const THREAD_NAME: &'static str = "panicking";

        fn on_expire(
            &mut self,
            _: &mut Due<'_, ValueCell<()>>,
            _: impl FnOnce(&mut Due<'_, ValueCell<()>>, Nanos) -> bool,
        ) -> Option<()> {
            panic!("a bug in the crate")
        }
    }

    #[test]
    fn panic_outside_user_code_stops_the_shard() {
        let clock = ManualClock::new();
        let builder = Builder::new().shards(1).clock(clock.clone());
        let mut engine =
            Threads::spawn(&builder, |_| Ok(()), |(), _| (PanickingLayer, |_: &mut _, ()| ()))
                .unwrap();
        let schedule = || engine.shared.schedule(0.into(), Tick(1), Tag::NONE, ());
        schedule().unwrap();
        clock.advance(Duration::from_millis(1));

        assert_eq!(schedule().unwrap_err().reason(), Reason::Stopped);
        assert_eq!(engine.shared.stats().panics(), 0);
        assert!(engine.threads.remove(0).join().is_err());
    }
}

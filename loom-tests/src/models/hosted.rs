//! A shard that a runtime drives. Races callers with the reactor, and with polling or dropping its
//! task.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use super::fixture::{Log, builder, log};
use super::{explore, race};
use crate::ManualClock;
use crate::shard::{Shared, Tag, ValueCell};
use crate::sys::sync::Mutex;
use crate::time::hosted::{Alarm, ShardTask};
use crate::util::Nanos;

models![
    schedule_races_with_first_poll,
    schedule_races_with_alarm,
    schedule_races_with_reactor_passing_deadline,
    schedule_races_with_schedule,
    schedule_races_with_task_drop,
];

/// The modelled runtime's state. One mutex protects it, as one protects tokio's timers.
#[derive(Default)]
struct RuntimeState {
    now: Nanos,
    alarm: Option<(Nanos, Waker)>,
    is_task_woken: bool,
    log: Vec<String>,
}

#[derive(Clone)]
struct ModelRuntime(Arc<Mutex<RuntimeState>>);

impl ModelRuntime {
    fn with_state<R>(&self, change: impl FnOnce(&mut RuntimeState) -> R) -> R {
        change(&mut self.0.lock().unwrap())
    }

    /// Runs one reactor iteration at time `millis`. The alarm's waker is called outside the lock.
    fn run_reactor(&self, millis: u64) {
        let expired_alarm = self.with_state(|state| {
            state.now = Nanos::from_millis(millis);
            state.alarm.take_if(|(time, _)| *time <= Nanos::from_millis(millis))
        });
        if let Some((_, waker)) = expired_alarm {
            waker.wake();
        }
    }

    fn waker(&self, name: Option<char>) -> Waker {
        Arc::new(ModelTask { runtime: self.clone(), name }).into()
    }

    fn run_task(&self, task: &mut ShardTask<Self>) {
        while self.with_state(|state| std::mem::take(&mut state.is_task_woken)) {
            _ = Pin::new(&mut *task).poll(&mut Context::from_waker(&self.waker(None)));
        }
    }

    /// Polls the task only when it has been woken, so a lost wake-up shows as a late timer.
    fn run_to_end(&self, mut task: ShardTask<Self>, from: u64) -> Log {
        for millis in (from..=40).step_by(5) {
            self.run_reactor(millis);
            self.run_task(&mut task);
        }
        self.with_state(|state| state.log.join(" "))
    }
}

impl Alarm for ModelRuntime {
    fn now(&self) -> Nanos {
        self.with_state(|state| state.now)
    }

    fn is_simulated(&self) -> bool {
        false
    }

    fn is_real(&self) -> bool {
        true
    }

    fn set(&mut self, time: Nanos, waker: &Waker) -> Poll<()> {
        self.with_state(|state| {
            state.alarm = (time > state.now).then(|| (time, waker.clone()));
            if state.alarm.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
    }

    fn clear(&mut self) {
        self.with_state(|state| state.alarm = None);
    }
}

/// A sleeping task that logs its `name` when woken, or the shard's task if `name` is `None`.
struct ModelTask {
    runtime: ModelRuntime,
    name: Option<char>,
}

impl Wake for ModelTask {
    fn wake(self: Arc<Self>) {
        self.runtime.with_state(|state| match self.name {
            Some(name) => state.log.push(format!("{name}@{}", state.now.0 / 1_000_000)),
            None => state.is_task_woken = true,
        });
    }
}

struct SleepScheduler(Arc<Shared<ValueCell<Waker>>>, ModelRuntime);

impl SleepScheduler {
    fn arm(&self, tick: u64, name: char) -> bool {
        self.0
            .schedule(0.into(), crate::util::Tick(tick), Tag::NONE, self.1.waker(Some(name)))
            .is_ok()
    }
}

/// A shard whose task has been spawned, and not yet polled.
fn spawn_shard() -> (ModelRuntime, SleepScheduler, ShardTask<ModelRuntime>) {
    let (shared, mut drivers) = builder(&ManualClock::new()).build_shards().unwrap();
    let runtime = ModelRuntime(Arc::new(Mutex::new(RuntimeState {
        is_task_woken: true,
        ..RuntimeState::default()
    })));
    let task = ShardTask::new(drivers.remove(0), runtime.clone());
    (runtime.clone(), SleepScheduler(shared, runtime), task)
}

/// Returns a shard that is parked until its only timer, `a`, is due at `tick`.
fn spawn_parked_shard(tick: u64) -> (ModelRuntime, SleepScheduler, ShardTask<ModelRuntime>) {
    let (runtime, scheduler, mut task) = spawn_shard();
    assert!(scheduler.arm(tick, 'a'));
    runtime.run_task(&mut task);
    (runtime, scheduler, task)
}

fn schedule_races_with_first_poll() {
    explore(3, [log("a@10")], || {
        let (runtime, scheduler, mut task) = spawn_shard();
        race(|| runtime.run_task(&mut task), || assert!(scheduler.arm(10, 'a')));
        runtime.run_to_end(task, 0)
    });
}

fn schedule_races_with_alarm() {
    explore(2, [log("a@10 b@20")], || {
        let (runtime, scheduler, task) = spawn_parked_shard(10);
        race(|| runtime.run_reactor(10), || assert!(scheduler.arm(20, 'b')));
        runtime.run_to_end(task, 10)
    });
}

fn schedule_races_with_reactor_passing_deadline() {
    explore(3, [log("b@10 a@30")], || {
        let (runtime, scheduler, task) = spawn_parked_shard(30);
        race(|| runtime.run_reactor(10), || assert!(scheduler.arm(5, 'b')));
        runtime.run_to_end(task, 10)
    });
}

fn schedule_races_with_schedule() {
    explore(2, [log("b@10 c@20 a@30")], || {
        let (runtime, scheduler, task) = spawn_parked_shard(30);
        race(|| assert!(scheduler.arm(20, 'c')), || assert!(scheduler.arm(10, 'b')));
        runtime.run_to_end(task, 0)
    });
}

/// Either the schedule fails or the task is woken. It never waits indefinitely.
fn schedule_races_with_task_drop() {
    explore(3, [(true, log("a@0")), (false, log(""))], || {
        let (runtime, scheduler, mut task) = spawn_shard();
        runtime.run_task(&mut task);
        let is_armed = race(|| drop(task), || scheduler.arm(10, 'a')).1;
        (is_armed, runtime.with_state(|state| state.log.join(" ")))
    });
}

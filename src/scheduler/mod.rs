//! Runs closures on the engine. A job is one timer, and the job's key is that timer's key.
//!
//! A job that runs once is an ordinary timer, which ends when the job starts. A repeating job's value
//! is borrowed for each run, while its timer stays pending. A timer allows one borrow at a time, so
//! a job cannot overlap itself, and a CAS on the slot's state decides every cancel and reschedule.
//!
//! Each module imports only from those below it.
//!
//! | Module | Holds |
//! |---|---|
//! | `handle` | The public [`Scheduler`] and [`SchedulerEngine`] |
//! | `dispatcher` | The shard thread's work: it sorts the due jobs and acquires each one |
//! | `job` | [`Job`], which runs an acquired job on any thread |
//! | `context` | The state that one shard shares with handles and jobs |
//! | `storage` | What a job's timer stores: its value, and the flags in its tag |
//! | `schedule` | [`Repeat`], and the calculation of each next run |
//! | `wall_clock` | Deadlines on the system clock, and the detection of its jumps |
//! | `running` | The registry of running jobs, for `cancel_and_wait` |

mod context;
mod dispatcher;
mod handle;
mod job;
mod running;
mod schedule;
mod storage;
mod wall_clock;

pub use handle::{Scheduler, SchedulerEngine};
pub use job::Job;
pub use schedule::Repeat;
#[cfg(shardwheel_loom)]
pub(crate) use {
    context::ExtraRunQueue,
    running::RunRegistry,
    wall_clock::{ClockJumpDetector, ClockReading},
};
#[cfg(feature = "tokio")]
pub(crate) use {
    schedule::{FirstRun, Schedule},
    storage::Callback,
};

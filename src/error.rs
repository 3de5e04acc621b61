//! The two errors: an invalid setting, and a timer that was refused.

use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

use crate::key::MAX_SHARDS;
use crate::sys::process::CORE_ID_LIMIT;

pub(crate) const MAX_RING_CAPACITY: usize = 1 << 24;

/// Why a wheel or an engine could not be built.
#[derive(Debug)]
#[non_exhaustive]
pub enum BuildError {
    /// `tick` was not between 10 µs and 1 minute.
    Tick(Duration),
    /// The number of `shards`, or of `cores`, was not between 1 and 1,024.
    Shards(usize),
    /// `ring_capacity` was not between 1 and 2²⁴.
    RingCapacity(usize),
    /// `max_timers` was zero.
    MaxTimers,
    /// `cores` named an id of 1,024 or more.
    Core(usize),
    /// `thread_name` contained a NUL character.
    ThreadName,
    /// A heartbeat policy's `ping_after` was not shorter than its `dead_after`.
    PingAfter(Duration),
    /// The operating system failed to create a thread or allocate memory.
    Os(io::Error),
}

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tick(tick) => write!(f, "tick must be from 10µs to 60s, not {tick:?}"),
            Self::Shards(n) => write!(f, "shards must be from 1 to {MAX_SHARDS}, not {n}"),
            Self::RingCapacity(n) => {
                write!(f, "ring_capacity must be from 1 to {MAX_RING_CAPACITY}, not {n}")
            }
            Self::MaxTimers => f.write_str("max_timers must be at least 1"),
            Self::Core(id) => write!(f, "cores must have ids below {CORE_ID_LIMIT}, not {id}"),
            Self::ThreadName => f.write_str("thread_name must not contain a NUL character"),
            Self::PingAfter(ping) => {
                write!(f, "ping_after ({ping:?}) must be shorter than dead_after")
            }
            Self::Os(error) => write!(f, "could not start the timer engine: {error}"),
        }
    }
}

impl Error for BuildError {}

impl From<BuildError> for io::Error {
    fn from(error: BuildError) -> Self {
        let kind = match &error {
            BuildError::Os(cause) => cause.kind(),
            _ => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

/// Why a timer was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The engine holds `max_timers` timers, or the shard holds its limit of 2²⁷.
    Full,
    /// The engine or the shard has stopped.
    Stopped,
    /// Memory allocation failed.
    OutOfMemory,
    /// The route names a shard that this engine does not have.
    NoSuchShard,
    /// The heartbeat policy's `ping_after` is not shorter than its `dead_after`.
    InvalidPolicy,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "the timer engine is full",
            Self::Stopped => "the timer engine has stopped",
            Self::OutOfMemory => "out of memory for more timers",
            Self::NoSuchShard => "the timer engine has no such shard",
            Self::InvalidPolicy => "ping_after must be shorter than dead_after",
        })
    }
}

impl Error for Reason {}

/// A timer that was refused. It carries the value, so that nothing is lost.
#[derive(Clone, PartialEq, Eq)]
pub struct ScheduleError<T> {
    reason: Reason,
    value: T,
}

impl<T> ScheduleError<T> {
    pub(crate) fn new(reason: Reason, value: T) -> Self {
        Self { reason, value }
    }

    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> ScheduleError<U> {
        ScheduleError::new(self.reason, convert(self.value))
    }

    /// Why the timer was refused.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// Returns the value that was to be scheduled.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> fmt::Debug for ScheduleError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScheduleError").field("reason", &self.reason).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for ScheduleError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)
    }
}

impl<T> Error for ScheduleError<T> {}

impl<T> From<ScheduleError<T>> for io::Error {
    fn from(error: ScheduleError<T>) -> Self {
        let kind = match error.reason {
            Reason::Full => io::ErrorKind::QuotaExceeded,
            Reason::Stopped => io::ErrorKind::Other,
            Reason::OutOfMemory => io::ErrorKind::OutOfMemory,
            Reason::NoSuchShard | Reason::InvalidPolicy => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error.reason)
    }
}

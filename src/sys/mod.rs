//! The platform boundary: every `cfg(target)`, system call and intrinsic in the crate.

pub(crate) mod counter;
pub(crate) mod cpu;
pub(crate) mod process;
#[cfg_attr(shardwheel_loom, path = "../../loom-tests/src/sync.rs")]
pub(crate) mod sync;

/// Whether a poll may leave spare capacity in its batch while more events are queued. On Windows,
/// mio takes a batch of completions and then drops those of closed sockets.
#[cfg(feature = "mio")]
pub(crate) const POLL_DROPS_EVENTS: bool = cfg!(windows);

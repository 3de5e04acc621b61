//! The tokio runtime of an engine's thread.
//!
//! The thread enters the runtime in which its engine was spawned, so that a handler can call
//! `tokio::spawn`. This crate's timers ignore that runtime. Otherwise a handler that blocks on a sleep
//! would deadlock with a runtime thread that is waiting for the engine to stop.

use std::cell::Cell;

use tokio::runtime::{Handle, Id};

thread_local!(static INHERITED_RUNTIME: Cell<Option<Id>> = const { Cell::new(None) });

/// Enters `runtime` for the rest of this thread's life.
pub(super) fn inherit_runtime(runtime: &Handle) {
    INHERITED_RUNTIME.set(Some(runtime.id()));
    // Dropping the guard would panic if the start hook had entered another runtime and not left it.
    std::mem::forget(runtime.enter());
}

/// The runtime that this thread is in, unless the thread has only inherited it.
#[inline]
pub(crate) fn current_runtime() -> Option<Handle> {
    Handle::try_current().ok().filter(|runtime| INHERITED_RUNTIME.get() != Some(runtime.id()))
}

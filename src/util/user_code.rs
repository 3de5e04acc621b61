//! Running user code that may panic: handlers, wakers and destructors.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

/// Drops every value, even if some destructors panic, and then resumes the first panic.
pub(crate) fn drop_all<T>(mut values: impl Iterator<Item = T>) {
    let mut first_panic = None;
    while let Err(panic) = catch_unwind(AssertUnwindSafe(|| values.by_ref().for_each(drop))) {
        match first_panic {
            None => first_panic = Some(panic),
            Some(_) => _ = catch_panic(|| drop(panic)),
        }
    }
    if let Some(panic) = first_panic.filter(|_| !thread::panicking()) {
        resume_unwind(panic);
    }
}

/// Runs user code, and returns `None` if it panicked. The panic hook has seen the panic by then.
pub(crate) fn catch_panic<R>(user_code: impl FnOnce() -> R) -> Option<R> {
    let mut panic = match catch_unwind(AssertUnwindSafe(user_code)) {
        Ok(result) => return Some(result),
        Err(panic) => panic,
    };
    // The panic's payload has a destructor, which is user code too.
    while let Err(next) = catch_unwind(AssertUnwindSafe(move || drop(panic))) {
        panic = next;
    }
    None
}

thread_local!(static IS_ENGINE_THREAD: Cell<bool> = const { Cell::new(false) });

/// Sets whether this thread counts as an engine's, and returns the previous value.
pub(crate) fn set_engine_thread(is_engine_thread: bool) -> bool {
    IS_ENGINE_THREAD.replace(is_engine_thread)
}

/// Whether this thread belongs to an engine, or to an executor that is running a job.
///
/// Such a thread must never wait for an engine's threads. It could be waiting for itself, or for a
/// shard that is waiting for capacity in that executor.
pub(crate) fn is_engine_thread() -> bool {
    IS_ENGINE_THREAD.get()
}

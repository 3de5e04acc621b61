//! Process-level support for an engine's threads: core affinity, signal masks and fork detection.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use core_affinity::CoreId;

/// core_affinity's mask cannot represent a higher id.
pub(crate) const CORE_ID_LIMIT: usize = 1024;

/// The cores that the calling thread may run on.
pub(crate) fn allowed_cores() -> Vec<usize> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    cores.iter().map(|core| core.id).filter(|&id| id < CORE_ID_LIMIT).collect()
}

/// Returns `false` if the affinity cannot be set.
pub(crate) fn pin_current_thread(core: usize) -> bool {
    // A mask on Windows is one machine word.
    let fits_mask = !cfg!(windows) || core < usize::BITS as usize;
    fits_mask && core_affinity::set_for_current(CoreId { id: core })
}

/// Minimizes this thread's timer slack, by which Linux extends each sleep. The default is 50 µs.
pub(crate) fn minimize_timer_slack() {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes plain numbers and affects only this thread's timers.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
    }
}

/// Adds the main thread's cores to this thread's affinity mask. It sets no mask unless that adds a
/// core, since a seccomp filter may kill the process for the call.
pub(crate) fn allow_main_threads_cores() {
    #[cfg(target_os = "linux")]
    // SAFETY: a mask is plain bits, each call is told its size, and each core's bit lies within it.
    unsafe {
        let [mut own, mut main]: [libc::cpu_set_t; 2] = std::mem::zeroed();
        let size = size_of_val(&own);
        if libc::sched_getaffinity(0, size, &mut own) != 0
            || libc::sched_getaffinity(libc::getpid(), size, &mut main) != 0
        {
            return;
        }
        let mut both = own;
        for core in (0..8 * size).filter(|&core| libc::CPU_ISSET(core, &main)) {
            libc::CPU_SET(core, &mut both);
        }
        if !libc::CPU_EQUAL(&both, &own) {
            libc::sched_setaffinity(0, size, &both);
        }
    }
}

/// Runs `spawn` with signals blocked, so that the threads which it starts never receive one. Fault
/// signals stay unblocked, since they cannot be delivered to any other thread.
pub(crate) fn with_signals_blocked<R>(spawn: impl FnOnce() -> R) -> R {
    #[cfg(unix)]
    // SAFETY: a signal set is plain bits, and the calls write only to the sets that they get.
    let _restore = unsafe {
        let [mut blocked, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        std::mem::DropGuard::new(before, |before| {
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        })
    };
    spawn()
}

/// The number of forks between this process and the ancestor that first armed a [`ForkGuard`].
static FORK_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Detects a `fork`, after which the child has none of the parent's other threads.
pub(crate) struct ForkGuard {
    /// The value of `FORK_COUNT` when the guard was armed.
    fork_count_when_armed: AtomicUsize,
}

impl ForkGuard {
    /// A guard that detects nothing until it is armed.
    pub(crate) const fn new() -> Self {
        Self { fork_count_when_armed: AtomicUsize::new(usize::MAX) }
    }

    pub(crate) fn arm(&self) {
        #[cfg(unix)]
        {
            extern "C" fn count_fork() {
                FORK_COUNT.fetch_add(1, Relaxed);
            }

            // Not a `Once`: a child that was forked during its initialization would deadlock. Two
            // threads may therefore both install the handler, and counting twice does no harm.
            static INSTALLED: std::sync::atomic::AtomicBool =
                std::sync::atomic::AtomicBool::new(false);
            if !INSTALLED.load(Relaxed) {
                // SAFETY: the handler only adds to an atomic, which is allowed in a forked child.
                let status = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
                INSTALLED.store(status == 0, Relaxed);
            }
        }
        self.fork_count_when_armed.store(FORK_COUNT.load(Relaxed), Relaxed);
    }

    /// Whether this process was forked from the one in which the guard was armed.
    #[inline]
    pub(crate) fn is_in_child(&self) -> bool {
        self.fork_count_when_armed.load(Relaxed) < FORK_COUNT.load(Relaxed)
    }
}

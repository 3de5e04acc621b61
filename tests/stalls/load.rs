//! CPU load and stalls for a tokio runtime.

use std::hint::spin_loop;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use tokio::runtime::{self, Runtime};
use tokio::task::yield_now;

use crate::support::TEST_TIMEOUT;

/// Serializes the tests that load the CPU. Call it first, so that the guard outlives the runtime.
pub fn lock_cpu() -> MutexGuard<'static, ()> {
    static CPU: Mutex<()> = Mutex::new(());
    CPU.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn build_runtime(worker_count: usize) -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(worker_count).enable_all().build().unwrap()
}

pub fn spin_for(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {
        spin_loop();
    }
}

/// Uses all the CPU time that it gets, and yields after each `slice`. It never completes.
pub async fn spin_in_slices(slice: Duration) {
    loop {
        spin_for(slice);
        yield_now().await;
    }
}

/// Blocks every worker of `runtime` while the calling thread runs `during_stall`.
pub fn block_workers<T>(runtime: &Runtime, during_stall: impl FnOnce() -> T) -> T {
    let block_worker = |_| {
        let (blocked_sender, blocked) = mpsc::channel();
        let (release_sender, release) = mpsc::channel::<()>();
        runtime.spawn(async move {
            blocked_sender.send(()).unwrap();
            _ = release.recv();
        });
        blocked.recv_timeout(TEST_TIMEOUT).expect("no worker ran the blocking task");
        release_sender
    };
    let _release_on_drop: Vec<_> = (0..runtime.metrics().num_workers()).map(block_worker).collect();
    during_stall()
}

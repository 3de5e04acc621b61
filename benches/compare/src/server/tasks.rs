//! A tokio runtime with one task per connection.
//!
//! A process cannot open millions of sockets, so a [`Socket`] is an in-memory mailbox. One task per
//! worker simulates the reactor: it fills a batch of mailboxes, wakes their tasks, and yields.
//! Between slices every worker blocks on a barrier, which also suspends the runtime's timers.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use atomic_waker::AtomicWaker;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::runtime::{Builder, Runtime};
use tokio::task;

use crate::aging;
use crate::contenders::server_trait::{ExpiryCounts, Server, ServerConfig, to_timestamp};

/// The number of events in one reactor iteration. A batch fits in a worker's local run queue.
const EVENT_BATCH_SIZE: usize = 128;

/// The timer implementation that a server's tasks use.
#[derive(Clone, Copy, PartialEq)]
pub enum TimerKind {
    Ours,
    Other,
    #[cfg(tokio_unstable)]
    TokioAlternative,
}

/// Holds at most one message: its send time, from [`to_timestamp`]. `AtomicWaker` orders a store
/// before the following wake-up, so accesses are `Relaxed`.
#[derive(Default)]
#[repr(align(64))]
pub struct Socket {
    message: AtomicU64,
    reader: AtomicWaker,
}

impl AsyncRead for &Socket {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.message.load(Relaxed) == 0 {
            self.reader.register(context.waker());
        }
        if self.message.load(Relaxed) == 0 {
            return Poll::Pending;
        }
        buffer.put_slice(&self.message.swap(0, Relaxed).to_ne_bytes());
        Poll::Ready(Ok(()))
    }
}

/// The state of one connection's task.
pub struct Connection {
    pub socket: &'static Socket,
    pub timeout: Duration,
    /// The last message.
    pub buffer: [u8; 8],
    expiry_counts: &'static ExpiryCounts,
}

impl Connection {
    /// Reads one message. It is cancel-safe.
    #[inline]
    pub fn receive(&mut self) -> impl Future<Output = io::Result<usize>> + Send {
        self.socket.read(&mut self.buffer)
    }

    pub fn record_timeout(&self) {
        self.expiry_counts.record(u64::from_ne_bytes(self.buffer), self.timeout);
    }
}

/// Makes a [`ServerSpec::start`](crate::contenders::server_trait::ServerSpec::start) from a [`TimerKind`] and one of the
/// [`handlers`](super::handlers). A connection that times out starts again with its next message.
#[macro_export]
macro_rules! task_server {
    ($timer:expr, $handler:path) => {
        |config| {
            $crate::server::tasks::start(config, $timer, |mut connection| {
                tokio::spawn(async move {
                    while connection.receive().await.is_ok() {
                        $handler(&mut connection).await;
                        connection.record_timeout();
                    }
                });
            })
        }
    };
}

pub fn start(config: ServerConfig, timer: TimerKind, spawn: fn(Connection)) -> Box<dyn Server> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(config.workers as usize).enable_time();
    #[cfg(tokio_unstable)]
    if timer == TimerKind::TokioAlternative {
        builder.enable_alt_timer();
    }
    let runtime = builder.build().expect("failed to build the tokio runtime");
    let barrier = block_workers(&runtime, move || {
        if config.aged && timer == TimerKind::Ours {
            age_worker(config.connections as usize);
        }
    });
    let expiry_counts = Box::leak(Box::default());
    Box::new(TaskServer { runtime, barrier, sockets: &[], expiry_counts, config, spawn })
}

/// Runs `initialize` on each worker, and blocks the workers until the caller waits on the returned
/// barrier.
pub fn block_workers(
    runtime: &Runtime,
    initialize: impl Fn() + Copy + Send + 'static,
) -> Arc<Barrier> {
    let workers = runtime.metrics().num_workers();
    let barrier = Arc::new(Barrier::new(workers + 1));
    // One at a time: a worker that took two of these tasks could block with the second in its queue.
    for _ in 0..workers {
        let (barrier, (arrive, arrived)) = (Arc::clone(&barrier), mpsc::channel());
        runtime.spawn(task::unconstrained(async move {
            initialize();
            arrive.send(()).expect("block_workers holds the receiver");
            barrier.wait();
        }));
        arrived.recv().expect("no other thread or task panicked");
    }
    barrier
}

/// Ages the calling worker's shard. Any one worker may come to hold all the timers.
pub fn age_worker(timers: usize) {
    aging::age_sleeps(timers, shardwheel::time::sleep);
}

struct TaskServer {
    runtime: Runtime,
    /// The workers wait here until the caller joins them.
    barrier: Arc<Barrier>,
    sockets: &'static [Socket],
    expiry_counts: &'static ExpiryCounts,
    config: ServerConfig,
    spawn: fn(Connection),
}

impl TaskServer {
    /// Spawns `count` tasks, and unblocks the workers until those tasks have finished.
    fn run_tasks<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        count: usize,
        create_task: impl Fn() -> F,
    ) {
        let join_handles: Vec<_> = (0..count).map(|_| self.runtime.spawn(create_task())).collect();
        self.barrier.wait();
        join_handles.into_iter().for_each(|create_task| {
            self.runtime.block_on(create_task).expect("no other thread or task panicked")
        });
        self.barrier = block_workers(&self.runtime, || ());
    }
}

impl Server for TaskServer {
    fn connect(&mut self) {
        self.sockets = Vec::leak((0..self.config.connections).map(|_| Socket::default()).collect());
        let Self { sockets, expiry_counts, spawn, config: ServerConfig { timeout, .. }, .. } =
            *self;
        self.run_tasks(1, || async move {
            for accepted in sockets.chunks(EVENT_BATCH_SIZE) {
                for socket in accepted {
                    spawn(Connection { socket, timeout, buffer: [0; 8], expiry_counts });
                }
                task::yield_now().await;
            }
        });
    }

    fn serve(&mut self, ids: &Arc<[u32]>) {
        let (sockets, batches_taken) = (self.sockets, Arc::new(AtomicUsize::new(0)));
        self.run_tasks(self.config.workers as usize, || {
            let (ids, batches_taken) = (Arc::clone(ids), Arc::clone(&batches_taken));
            async move {
                task::yield_now().await;
                while let Some(batch) =
                    ids.chunks(EVENT_BATCH_SIZE).nth(batches_taken.fetch_add(1, Relaxed))
                {
                    let message = to_timestamp(Instant::now());
                    let ready = || batch.iter().map(|&id| &sockets[id as usize]);
                    ready().for_each(|socket| socket.message.store(message, Relaxed));
                    ready().for_each(|socket| socket.reader.wake());
                    task::yield_now().await;
                }
            }
        });
    }

    fn expiry_counts(&self) -> &ExpiryCounts {
        self.expiry_counts
    }

    fn count_unread(&self) -> u64 {
        self.sockets.iter().filter(|socket| socket.message.load(Relaxed) != 0).count() as u64
    }
}

impl Drop for TaskServer {
    fn drop(&mut self) {
        self.barrier.wait();
    }
}

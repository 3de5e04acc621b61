//! A server with every layer in one tokio runtime, and one task for each connection.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use shardwheel::map::{MapEngine, TimerMap};
use shardwheel::time::Keepalive;
use shardwheel::tokio::IdleStream;
use shardwheel::{Builder, HeartbeatEngine, Heartbeats, Liveness, Policy};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;

use crate::TIMEOUT;
use crate::event_log::{PeerId, Recorder};
use crate::load::Load;
use crate::server::{Layer, Server, Stall};

/// Small, so that the backlog after a stall takes many polls.
const EVENT_BATCH_SIZE: usize = 16;

pub struct TokioServer {
    heartbeats: HeartbeatEngine,
    map: MapEngine<PeerId, ()>,
    recorder: Recorder,
    runtime: Handle,
    shutdown: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl TokioServer {
    /// A `worker_count` of `None` selects the current-thread runtime.
    pub fn start(worker_count: Option<usize>, load: Load, recorder: Recorder) -> io::Result<Self> {
        let mut builder = match worker_count {
            Some(_) => runtime::Builder::new_multi_thread(),
            None => runtime::Builder::new_current_thread(),
        };
        let worker_count = worker_count.unwrap_or(1);
        builder.worker_threads(worker_count).max_io_events_per_tick(EVENT_BATCH_SIZE);
        let runtime = builder.enable_all().build()?;
        let (heartbeats, map) = runtime.block_on(async { spawn_engines(&recorder) })?;
        for _ in 0..worker_count {
            runtime.spawn(generate_load(load));
        }
        let handle = runtime.handle().clone();
        let (shutdown, shutdown_signal) = oneshot::channel();
        let thread = thread::spawn(move || _ = runtime.block_on(shutdown_signal));
        Ok(Self { heartbeats, map, recorder, runtime: handle, shutdown, thread })
    }
}

impl Server for TokioServer {
    fn add_peer(&self, layer: Layer, id: PeerId, socket: std::net::TcpStream) -> io::Result<()> {
        let _context = self.runtime.enter();
        let socket = TcpStream::from_std(socket)?;
        let connection = Connection { id, socket, recorder: self.recorder.clone() };
        match layer {
            Layer::Heartbeats => {
                let beats = self.heartbeats.heartbeats().clone();
                self.recorder.record_read(id, 0, Instant::now());
                let watch = beats.watch(id as u64)?;
                tokio::spawn(connection.serve_with(move || beats.beat(watch)));
            }
            Layer::TimerMap => {
                let map = self.map.map().clone();
                self.recorder.record_read(id, 0, Instant::now());
                map.insert(id, TIMEOUT, ())?;
                tokio::spawn(connection.serve_with(move || map.touch(&id)));
            }
            Layer::Keepalive => _ = tokio::spawn(connection.serve_with_keepalive()),
            Layer::IdleStream => _ = tokio::spawn(connection.serve_with_idle_stream()),
            Layer::IdleReaper | Layer::ShardPoll => unreachable!("{layer} does not run on tokio"),
        }
        Ok(())
    }

    fn thread_count(&self) -> usize {
        self.runtime.metrics().num_workers()
    }

    fn send_stall(&self, stall: &Stall) -> io::Result<()> {
        for stall in vec![stall.clone(); self.thread_count()] {
            self.runtime.spawn(async move { stall.block_thread() });
        }
        Ok(())
    }

    fn stop(self: Box<Self>) -> io::Result<()> {
        // The engines stop first, since live peers would expire once the runtime stops reading.
        drop((self.heartbeats, self.map));
        drop(self.shutdown);
        self.thread.join().expect("the runtime's thread panicked");
        Ok(())
    }
}

/// Call this inside the runtime, which makes the runtime the reader of both engines.
fn spawn_engines(recorder: &Recorder) -> io::Result<(HeartbeatEngine, MapEngine<PeerId, ()>)> {
    let (heartbeat_recorder, map_recorder) = (recorder.clone(), recorder.clone());
    let on_event = move |_: &_, event| {
        if let Liveness::Dead { id, .. } = event {
            heartbeat_recorder.record_expiry(id as PeerId);
        }
    };
    let on_expiry = move |_: &_, id, ()| map_recorder.record_expiry(id);
    Ok((
        Heartbeats::spawn(Builder::new().shards(1), Policy::dead_after(TIMEOUT), on_event)?,
        TimerMap::spawn(Builder::new().shards(1), on_expiry)?,
    ))
}

async fn generate_load(load: Load) {
    loop {
        let idle_time = load.run_slice();
        if idle_time.is_zero() {
            tokio::task::yield_now().await;
        } else {
            tokio::time::sleep(idle_time).await;
        }
    }
}

struct Connection {
    id: PeerId,
    socket: TcpStream,
    recorder: Recorder,
}

impl Connection {
    /// Calls `restart_timeout` after each read, until it returns `false`.
    async fn serve_with(mut self, restart_timeout: impl Fn() -> bool) {
        let mut buffer = [0; 64];
        while let Ok(len @ 1..) = self.socket.read(&mut buffer).await
            && let now = Instant::now()
            && restart_timeout()
        {
            self.recorder.record_read(self.id, len, now);
        }
    }

    async fn serve_with_keepalive(mut self) {
        let mut buffer = [0; 64];
        self.recorder.record_read(self.id, 0, Instant::now());
        let policy = Policy::dead_after(TIMEOUT);
        let mut keepalive = Keepalive::new(policy).expect("the policy has no ping_after");
        loop {
            tokio::select! {
                _ = keepalive.next() => return self.recorder.record_expiry(self.id),
                result = self.socket.read(&mut buffer) => {
                    let Ok(len @ 1..) = result else { return };
                    self.recorder.record_read(self.id, len, Instant::now());
                    keepalive.received();
                }
            }
        }
    }

    async fn serve_with_idle_stream(self) {
        let mut buffer = [0; 64];
        self.recorder.record_read(self.id, 0, Instant::now());
        let mut stream = IdleStream::new(self.socket, TIMEOUT);
        loop {
            // The stream restarts its timeout during a poll, so read the clock before each poll.
            let mut read = pin!(stream.read(&mut buffer));
            let timed_read = poll_fn(|cx| {
                let now = Instant::now();
                read.as_mut().poll(cx).map_ok(|len| (len, now))
            });
            match timed_read.await {
                Ok((len @ 1.., now)) => self.recorder.record_read(self.id, len, now),
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    return self.recorder.record_expiry(self.id);
                }
                _ => return,
            }
        }
    }
}

//! A tokio server with one task for each loopback connection, which records reads and expiries.

use std::any::Any;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[cfg(feature = "map")]
use shardwheel::map::TimerMap;
use shardwheel::time::Keepalive;
use shardwheel::tokio::IdleStream;
use shardwheel::{Builder, Heartbeats, Liveness, Policy};
use tokio::io::AsyncReadExt;
use tokio::runtime::Runtime;

use crate::support::wait_until;

/// Returns `count` pairs of a client's socket and the server's socket.
pub fn connect_sockets(count: usize) -> Vec<(TcpStream, TcpStream)> {
    let required_limit = 2 * count as u64 + 100;
    let limit = rlimit::increase_nofile_limit(20_000).unwrap();
    assert!(limit >= required_limit, "the descriptor limit {limit} is below {required_limit}");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let connect = |_| {
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        client.set_nodelay(true).unwrap();
        (client, listener.accept().unwrap().0)
    };
    (0..count).map(connect).collect()
}

/// Registers `socket` with the current runtime.
pub fn register_socket(socket: TcpStream) -> tokio::net::TcpStream {
    socket.set_nonblocking(true).unwrap();
    tokio::net::TcpStream::from_std(socket).unwrap()
}

#[derive(Clone, Copy, Debug)]
pub enum Layer {
    Heartbeats,
    #[cfg(feature = "map")]
    TimerMap,
    Keepalive,
    IdleStream,
}

/// What the server has recorded for one peer.
#[derive(Clone, Copy, Default)]
pub struct PeerState {
    /// When the timeout was last restarted. `None` until the peer's task has started.
    pub restarted_at: Option<Instant>,
    /// The bytes that were read before the peer expired.
    pub byte_count: usize,
    pub has_expired: bool,
}

#[derive(Clone)]
struct PeerTable(Arc<[Mutex<PeerState>]>);

impl PeerTable {
    fn record_read(&self, index: usize, byte_count: usize, restarted_at: Instant) {
        let mut state = self.0[index].lock().unwrap();
        state.restarted_at = Some(restarted_at);
        state.byte_count += byte_count;
    }

    fn record_expiry(&self, index: usize) {
        self.0[index].lock().unwrap().has_expired = true;
    }
}

pub struct Server {
    peers: PeerTable,
    _engine: Option<Box<dyn Any>>,
}

impl Server {
    /// Returns once `layer` watches every socket.
    pub fn start(
        runtime: &Runtime,
        layer: Layer,
        timeout: Duration,
        sockets: Vec<TcpStream>,
    ) -> Self {
        let peers = PeerTable(sockets.iter().map(|_| Mutex::default()).collect());
        let engine = runtime.block_on(async {
            let sockets = sockets.into_iter().map(register_socket).collect();
            spawn_tasks(layer, timeout, sockets, &peers)
        });
        let server = Self { peers, _engine: engine };
        wait_until("every task has started", || {
            server.snapshot_peers().iter().all(|peer| peer.restarted_at.is_some())
        });
        server
    }

    pub fn snapshot_peers(&self) -> Vec<PeerState> {
        self.peers.0.iter().map(|state| *state.lock().unwrap()).collect()
    }
}

/// Spawns a task for each socket. Returns the engine of `layer`, if it has one.
fn spawn_tasks(
    layer: Layer,
    timeout: Duration,
    sockets: Vec<tokio::net::TcpStream>,
    peers: &PeerTable,
) -> Option<Box<dyn Any>> {
    let connections = sockets.into_iter().enumerate().map(|(index, socket)| Connection {
        index,
        socket,
        peers: peers.clone(),
    });
    let peers = peers.clone();
    match layer {
        Layer::Heartbeats => {
            let on_event = move |_: &_, event| {
                if let Liveness::Dead { id, .. } = event {
                    peers.record_expiry(id as usize);
                }
            };
            let policy = Policy::dead_after(timeout);
            let engine = Heartbeats::spawn(Builder::new(), policy, on_event).unwrap();
            for connection in connections {
                let beats = engine.heartbeats().clone();
                let watch = beats.watch(connection.index as u64).unwrap();
                tokio::spawn(connection.serve_with(move || beats.beat(watch)));
            }
            Some(Box::new(engine))
        }
        #[cfg(feature = "map")]
        Layer::TimerMap => {
            let on_expiry = move |_: &_, index, ()| peers.record_expiry(index);
            let engine = TimerMap::spawn(Builder::new(), on_expiry).unwrap();
            for connection in connections {
                let (map, index) = (engine.map().clone(), connection.index);
                map.insert(index, timeout, ()).unwrap();
                tokio::spawn(connection.serve_with(move || map.touch(&index)));
            }
            Some(Box::new(engine))
        }
        Layer::Keepalive => {
            for connection in connections {
                tokio::spawn(connection.serve_with_keepalive(timeout));
            }
            None
        }
        Layer::IdleStream => {
            for connection in connections {
                tokio::spawn(connection.serve_with_idle_stream(timeout));
            }
            None
        }
    }
}

struct Connection {
    index: usize,
    socket: tokio::net::TcpStream,
    peers: PeerTable,
}

impl Connection {
    /// Calls `restart_timeout` at the start and after each read, until it returns `false`.
    async fn serve_with(mut self, restart_timeout: impl Fn() -> bool) {
        let mut buffer = [0; 64];
        self.peers.record_read(self.index, 0, Instant::now());
        restart_timeout();
        while let Ok(len @ 1..) = self.socket.read(&mut buffer).await
            && let now = Instant::now()
            && restart_timeout()
        {
            self.peers.record_read(self.index, len, now);
        }
    }

    async fn serve_with_keepalive(mut self, timeout: Duration) {
        let mut buffer = [0; 64];
        self.peers.record_read(self.index, 0, Instant::now());
        let mut keepalive = Keepalive::new(Policy::dead_after(timeout)).unwrap();
        loop {
            tokio::select! {
                _ = keepalive.next() => return self.peers.record_expiry(self.index),
                result = self.socket.read(&mut buffer) => {
                    let Ok(len @ 1..) = result else { return };
                    self.peers.record_read(self.index, len, Instant::now());
                    keepalive.received();
                }
            }
        }
    }

    async fn serve_with_idle_stream(self, timeout: Duration) {
        let mut buffer = [0; 64];
        self.peers.record_read(self.index, 0, Instant::now());
        let mut stream = IdleStream::new(self.socket, timeout);
        loop {
            match stream.read(&mut buffer).await {
                Ok(len @ 1..) => self.peers.record_read(self.index, len, Instant::now()),
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    return self.peers.record_expiry(self.index);
                }
                _ => return,
            }
        }
    }
}

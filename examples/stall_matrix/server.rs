//! The interface to a server on any host.

use std::net::TcpStream;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crate::event_log::{PeerId, Recorder};
use crate::load::Load;
use crate::mio_host::MioServer;
use crate::tokio_host::TokioServer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    Heartbeats,
    TimerMap,
    IdleReaper,
    ShardPoll,
    Keepalive,
    IdleStream,
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ShardPoll => f.write_str("Shard::poll"),
            _ => write!(f, "{self:?}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Mio,
    CurrentThread,
    MultiThread,
}

impl Host {
    pub const ALL: [Self; 3] = [Self::Mio, Self::CurrentThread, Self::MultiThread];

    pub fn layers(self) -> [Layer; 4] {
        use Layer::*;
        match self {
            Self::Mio => [Heartbeats, TimerMap, IdleReaper, ShardPoll],
            _ => [Heartbeats, TimerMap, Keepalive, IdleStream],
        }
    }

    pub fn start_server(self, load: Load, recorder: Recorder) -> io::Result<Box<dyn Server>> {
        Ok(match self {
            Self::Mio => Box::new(MioServer::start(load, recorder)?),
            Self::CurrentThread => Box::new(TokioServer::start(None, load, recorder)?),
            Self::MultiThread => Box::new(TokioServer::start(Some(2), load, recorder)?),
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mio => "mio",
            Self::CurrentThread => "tokio, current-thread",
            Self::MultiThread => "tokio, 2 workers",
        })
    }
}

pub trait Server {
    /// Starts reading `socket`, which is non-blocking, under an idle timeout of `layer`.
    fn add_peer(&self, layer: Layer, id: PeerId, socket: TcpStream) -> io::Result<()>;

    /// The number of reading threads.
    fn thread_count(&self) -> usize;

    /// Makes each reading thread call [`Stall::block_thread`].
    fn send_stall(&self, stall: &Stall) -> io::Result<()>;

    /// Stops the server, and joins its threads.
    fn stop(self: Box<Self>) -> io::Result<()>;
}

/// Synchronizes the start and the end of a stall across the reading threads.
#[derive(Clone)]
pub struct Stall(Arc<Barrier>);

impl Stall {
    /// Blocks every reading thread for `duration`. Returns when the stall started and ended.
    pub fn run(server: &dyn Server, duration: Duration) -> io::Result<(Instant, Instant)> {
        let stall = Self(Arc::new(Barrier::new(server.thread_count() + 1)));
        server.send_stall(&stall)?;
        stall.0.wait();
        let start = Instant::now();
        thread::sleep(duration);
        let end = Instant::now();
        stall.0.wait();
        Ok((start, end))
    }

    pub fn block_thread(&self) {
        self.0.wait();
        self.0.wait();
    }
}

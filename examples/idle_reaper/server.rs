//! Accepts connections and distributes them among the workers.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token, Waker};
use shardwheel::{Builder, Timers};
use socket2::{Domain, Socket, Type};

use crate::worker::{ConnectionSender, Worker};

/// mio's `bind` sets a backlog as low as 128, which a burst of connections overflows.
const BACKLOG: i32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

pub struct Server {
    acceptor: Acceptor,
    workers: Vec<Worker>,
}

pub struct ConnectionCounts {
    pub accepted: u64,
    pub reaped: u64,
}

/// Stops the server from any thread.
#[derive(Clone)]
pub struct StopHandle {
    timers: Timers<Token>,
    acceptor: Arc<Waker>,
}

impl StopHandle {
    pub fn stop(&self) {
        // This wakes the workers.
        self.timers.stop();
        self.acceptor.wake().expect("Waker::wake failed");
    }

    pub fn is_stopped(&self) -> bool {
        self.timers.is_stopped()
    }
}

impl Server {
    pub fn bind(address: SocketAddr, builder: Builder, idle_timeout: Duration) -> io::Result<Self> {
        let (timers, shards) = builder.build()?;
        let worker = |shard| Worker::new(timers.clone(), shard, idle_timeout);
        let (workers, connection_senders) =
            shards.into_iter().map(worker).collect::<io::Result<_>>()?;

        let add_context = |error| io::Error::other(format!("cannot listen on {address}: {error}"));
        let (mut listener, poll) = (listen(address).map_err(add_context)?, Poll::new()?);
        poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
        let stop_handle =
            StopHandle { timers, acceptor: Arc::new(Waker::new(poll.registry(), Token(1))?) };
        Ok(Self {
            acceptor: Acceptor { listener, poll, connection_senders, stop_handle, accepted: 0 },
            workers,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.acceptor.listener.local_addr()
    }

    pub fn worker_count(&self) -> usize {
        self.workers.len()
    }

    pub fn stop_handle(&self) -> StopHandle {
        self.acceptor.stop_handle.clone()
    }

    /// Serves until it is stopped, or until one of its loops fails.
    pub fn run(self) -> io::Result<ConnectionCounts> {
        let stop_handle = &self.stop_handle();
        thread::scope(|scope| {
            let spawn =
                |worker: Worker| scope.spawn(|| worker.run().inspect_err(|_| stop_handle.stop()));
            let threads: Vec<_> = self.workers.into_iter().map(spawn).collect();
            let accepted = self.acceptor.run().inspect_err(|_| stop_handle.stop())?;
            let reaped =
                threads.into_iter().map(|thread| thread.join().expect("a worker panicked"));
            Ok(ConnectionCounts { accepted, reaped: reaped.sum::<io::Result<_>>()? })
        })
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(TcpListener::from_std(socket.into()))
}

struct Acceptor {
    listener: TcpListener,
    poll: Poll,
    connection_senders: Vec<ConnectionSender>,
    stop_handle: StopHandle,
    accepted: u64,
}

impl Acceptor {
    fn run(mut self) -> io::Result<u64> {
        let mut events = Events::with_capacity(2);
        let mut is_failing = false;
        while !self.stop_handle.is_stopped() {
            // When file descriptors run out, connections stay in the backlog. The listener is
            // edge-triggered and does not report them again, so retry on a timeout.
            match self.poll.poll(&mut events, is_failing.then_some(ACCEPT_RETRY_DELAY)) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            let failure = self.accept_all().err();
            if let Some(error) = failure.as_ref().filter(|_| !is_failing) {
                eprintln!("accept failed, and will be retried: {error}");
            }
            is_failing = failure.is_some();
        }
        Ok(self.accepted)
    }

    fn accept_all(&mut self) -> io::Result<()> {
        while !self.stop_handle.is_stopped() {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    self.accepted += 1;
                    self.connection_senders
                        [self.stop_handle.timers.shard_of(self.accepted).index()]
                    .send(stream);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

//! One event loop: it owns a `Poll`, a `Shard` and its connections, and shares only its waker.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token, Waker};
use shardwheel::{Key, Shard, Timers};

const WAKER: Token = Token(0);
const READ_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// The maximum number of reads and writes for one event, so that no connection starves the others.
const MAX_IO_CALLS_PER_EVENT: usize = 32;

/// Sends accepted connections to a worker, and wakes it.
pub struct ConnectionSender(Sender<TcpStream>, Arc<Waker>);

impl ConnectionSender {
    pub fn send(&self, stream: TcpStream) {
        // This fails only once the worker has stopped, and then it closes the stream.
        if self.0.send(stream).is_ok() {
            wake(&self.1);
        }
    }
}

fn wake(waker: &Waker) {
    waker.wake().expect("Waker::wake failed");
}

pub struct Worker {
    timers: Timers<Token>,
    shard: Shard<Token>,
    poll: Poll,
    new_streams: Receiver<TcpStream>,
    connections: HashMap<Token, Connection>,
    last_token: usize,
    idle_timeout: Duration,
}

impl Worker {
    pub fn new(
        timers: Timers<Token>,
        mut shard: Shard<Token>,
        idle_timeout: Duration,
    ) -> io::Result<(Self, ConnectionSender)> {
        let poll = Poll::new()?;
        // mio allows one waker for each poll, so the shard and the acceptor share it.
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let (sender, new_streams) = mpsc::channel();
        let connection_sender = ConnectionSender(sender, Arc::clone(&waker));
        shard.wake_with(move || wake(&waker));
        let (connections, last_token) = (HashMap::new(), WAKER.0);
        Ok((
            Self { timers, shard, poll, new_streams, connections, last_token, idle_timeout },
            connection_sender,
        ))
    }

    /// Serves until the timers are stopped. Returns how many connections it closed as idle.
    pub fn run(mut self) -> io::Result<u64> {
        self.shard.pin_current_thread();
        let mut events = Events::with_capacity(1024);
        let mut buffer = vec![0; 16 << 10];
        let mut reaped = 0;
        while !self.shard.is_stopped() {
            self.shard.poll(&mut self.poll, &mut events, None)?;
            for event in &events {
                match event.token() {
                    WAKER => self.register_new_streams(),
                    token => self.serve_connection(token, &mut buffer),
                }
            }
            let now = self.timers.now();
            while let Some(timer) = self.shard.pop_expired(now) {
                self.connections.remove(&timer.value);
                reaped += 1;
            }
        }
        Ok(reaped)
    }

    fn register_new_streams(&mut self) {
        while let Ok(stream) = self.new_streams.try_recv() {
            if let Err(error) = self.register_stream(stream) {
                eprintln!("dropped a new connection: {error}");
            }
        }
    }

    fn register_stream(&mut self, mut stream: TcpStream) -> io::Result<()> {
        self.last_token += 1;
        let token = Token(self.last_token);
        stream.set_nodelay(true)?;
        self.poll.registry().register(&mut stream, token, READ_WRITE)?;
        // Schedule on this worker's shard, since `token` is valid only in this worker.
        let timer = self.timers.schedule(self.shard.id(), self.idle_timeout, token)?;
        self.connections.insert(token, Connection { stream, timer, unsent: Vec::new() });
        Ok(())
    }

    fn serve_connection(&mut self, token: Token, buffer: &mut [u8]) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        let io_count = connection.echo(buffer).and_then(|io_count| {
            if io_count == MAX_IO_CALLS_PER_EVENT {
                // Reregistering queues another event, after those of the other connections.
                self.poll.registry().reregister(&mut connection.stream, token, READ_WRITE)?;
            }
            Ok(io_count)
        });
        match io_count {
            Ok(0) => {}
            // Only bytes read or written count as activity. A readiness event alone does not.
            Ok(_) => _ = self.timers.reset(connection.timer, self.idle_timeout),
            Err(_) => {
                self.timers.cancel(connection.timer);
                self.connections.remove(&token);
            }
        }
    }
}

struct Connection {
    stream: TcpStream,
    timer: Key,
    /// Bytes that were read but not yet written. Reading resumes once this is empty.
    unsent: Vec<u8>,
}

impl Connection {
    /// Returns the number of reads and writes that transferred bytes. After an error, the caller
    /// must close the connection.
    fn echo(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut io_count = 0;
        while io_count < MAX_IO_CALLS_PER_EVENT {
            match self.read_or_write(buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) => io_count += 1,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        if self.unsent.is_empty() {
            // Free the buffer, since most connections are idle at any time.
            self.unsent = Vec::new();
        }
        Ok(io_count)
    }

    fn read_or_write(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unsent.is_empty() {
            self.stream.read(buffer).inspect(|&read| self.unsent.extend(&buffer[..read]))
        } else {
            self.stream.write(&self.unsent).inspect(|&written| drop(self.unsent.drain(..written)))
        }
    }
}

//! Clients that test an echo server over real connections, using only what they observe.
//!
//! Each client acts once per round, at evenly spaced times. It connects in the first round and
//! sends a byte in each later round, except that a silent client sends only once.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use crate::common::{Lateness, print_progress, print_row};

const ROUNDS_PER_TIMEOUT: u32 = 4;
/// One round to connect, one to send, those of the idle timeout, and two to observe late closes.
const ROUNDS: u32 = 2 + ROUNDS_PER_TIMEOUT + 2;
const SILENT_ONE_IN: usize = 3;

struct Client {
    /// `None` once the server has closed it.
    stream: Option<TcpStream>,
    /// The time immediately before its last `connect` or write.
    last_activity: Instant,
}

pub struct LoadGenerator {
    address: SocketAddr,
    count: usize,
    idle_timeout: Duration,
    poll: Poll,
    clients: Vec<Client>,
    echo_count: usize,
    silent_closed: usize,
    active_closed: usize,
    lateness: Lateness,
}

impl LoadGenerator {
    pub fn new(address: SocketAddr, count: usize, idle_timeout: Duration) -> io::Result<Self> {
        Ok(Self {
            address,
            count,
            idle_timeout,
            poll: Poll::new()?,
            clients: Vec::with_capacity(count),
            echo_count: 0,
            silent_closed: 0,
            active_closed: 0,
            lateness: Lateness::default(),
        })
    }

    /// Returns `false` if the server was stopped first.
    pub fn run(&mut self, is_stopped: impl Fn() -> bool) -> io::Result<bool> {
        let mut events = Events::with_capacity(1024);
        let (start_time, period) = (Instant::now(), self.idle_timeout / ROUNDS_PER_TIMEOUT);
        for round in 0..ROUNDS {
            // Start from the current time, so that a slow round does not cause a burst in the next.
            let round_start = Instant::now();
            for index in 0..self.count {
                let send_time =
                    round_start + period.mul_f64((index + 1) as f64 / self.count as f64);
                self.read_until(send_time, &mut events)?;
                if is_stopped() {
                    return Ok(false);
                }
                self.connect_or_send(round, index)?;
            }
            let closed = self.silent_closed + self.active_closed;
            let message = format_args!("{} open, {closed} closed", self.count - closed);
            print_progress(start_time.elapsed(), period * ROUNDS, message);
        }
        Ok(true)
    }

    fn connect_or_send(&mut self, round: u32, index: usize) -> io::Result<()> {
        let last_activity = Instant::now();
        if round == 0 {
            let stream = std::net::TcpStream::connect(self.address)?;
            stream.set_nonblocking(true)?;
            let mut stream = TcpStream::from_std(stream);
            self.poll.registry().register(&mut stream, Token(index), Interest::READABLE)?;
            self.clients.push(Client { stream: Some(stream), last_activity });
        } else if round == 1 || !is_silent(index) {
            let client = &mut self.clients[index];
            // A write to a closed connection fails, and the next `read` counts the close.
            if client.stream.as_mut().is_some_and(|stream| stream.write_all(b"!").is_ok()) {
                client.last_activity = last_activity;
            }
        }
        Ok(())
    }

    fn read_until(&mut self, end: Instant, events: &mut Events) -> io::Result<()> {
        loop {
            match self.poll.poll(events, Some(end.saturating_duration_since(Instant::now()))) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => events.iter().for_each(|event| self.read(event.token().0)),
            }
            if Instant::now() >= end {
                return Ok(());
            }
        }
    }

    fn read(&mut self, index: usize) {
        let client = &mut self.clients[index];
        let Some(stream) = &mut client.stream else { return };
        loop {
            match stream.read(&mut [0; 64]) {
                Ok(read @ 1..) => self.echo_count += read,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                _ => break,
            }
        }
        if is_silent(index) {
            self.silent_closed += 1;
            self.lateness.record(client.last_activity + self.idle_timeout, Instant::now());
        } else {
            self.active_closed += 1;
        }
        client.stream = None;
    }

    /// Returns `true` if the server closed exactly the silent connections, and none early.
    pub fn print_report(&self) -> bool {
        let silent = self.count.div_ceil(SILENT_ONE_IN);
        print_row("connections", self.count);
        print_row("idle limit", format_args!("{:?}", self.idle_timeout));
        print_row("echoes", self.echo_count);
        print_row("silent closed", format_args!("{} of {silent}", self.silent_closed));
        print_row("closed early", self.lateness.early_count());
        print_row(
            "active closed",
            format_args!("{} of {}", self.active_closed, self.count - silent),
        );
        print_row("lateness", &self.lateness);
        self.silent_closed == silent && self.lateness.early_count() == 0 && self.active_closed == 0
    }
}

fn is_silent(index: usize) -> bool {
    index.is_multiple_of(SILENT_ONE_IN)
}

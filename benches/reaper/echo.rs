//! One echo server over loopback, with and without timeouts.
//!
//! The clients run on the same thread between the server's loop iterations, and only those
//! iterations are timed. The result is the throughput of a saturated server, excluding the clients'
//! work.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use shardwheel::{Builder, IdleReaper, Key, Shard, Timers};

use crate::{compute_median, run_interleaved};

const SLICE_DURATION: Duration = Duration::from_millis(20);
/// Short enough for the timers to be registered again many times during a run.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const MESSAGE: [u8; 64] = [b'!'; 64];

#[derive(Clone, Copy)]
enum Timeouts {
    None,
    Reaper,
    Shard,
}

const VARIANTS: [(&str, Timeouts); 4] = [
    ("no timeouts", Timeouts::None),
    ("no timeouts (control)", Timeouts::None),
    ("IdleReaper", Timeouts::Reaper),
    ("Shard::poll", Timeouts::Shard),
];

pub fn run(connections: usize, slices: u32) -> io::Result<()> {
    let mut fixture = Fixture::new(connections)?;
    let slice =
        |variant: usize| fixture.run_slice(VARIANTS[variant].1).expect("loopback I/O failed");
    let rounds = run_interleaved::<{ VARIANTS.len() }>(slices, slice);
    println!("echo: {connections} connections, {slices} slices of {SLICE_DURATION:?} each");
    for (variant, (name, _)) in VARIANTS.iter().enumerate() {
        let rate = compute_median(&rounds, |rates| rates[variant]);
        let change = compute_median(&rounds, |rates| 100.0 * (rates[variant] / rates[0] - 1.0));
        println!("{name:<24}{rate:>9.0} echoes/s {change:>+7.2}%");
    }
    Ok(())
}

struct Fixture {
    clients: Vec<TcpStream>,
    streams: Vec<mio::net::TcpStream>,
    poll: Poll,
    events: Events,
    reaper: IdleReaper,
    timers: Timers<Token>,
    shard: Shard<Token>,
    keys: Vec<Key>,
}

impl Fixture {
    fn new(connections: usize) -> io::Result<Self> {
        let (listener, poll) = (TcpListener::bind("127.0.0.1:0")?, Poll::new()?);
        let (mut clients, mut streams) = (Vec::new(), Vec::new());
        for token in (0..connections).map(Token) {
            clients.push(TcpStream::connect(listener.local_addr()?)?);
            let (stream, _) = listener.accept()?;
            stream.set_nonblocking(true)?;
            streams.push(mio::net::TcpStream::from_std(stream));
            poll.registry().register(&mut streams[token.0], token, Interest::READABLE)?;
        }
        let (timers, mut shards) = Builder::new().shards(1).build()?;
        let (mut reaper, shard, mut keys) =
            (IdleReaper::new(IDLE_TIMEOUT), shards.remove(0), Vec::new());
        for token in (0..connections).map(Token) {
            reaper.watch(token, Instant::now());
            keys.push(timers.schedule(shard.id(), IDLE_TIMEOUT, token)?);
        }
        let events = Events::with_capacity(1024);
        Ok(Self { clients, streams, poll, events, reaper, timers, shard, keys })
    }

    /// Returns the number of echoes per second of server time.
    fn run_slice(&mut self, timeouts: Timeouts) -> io::Result<f64> {
        let (start_time, mut serving_time, mut echoes) = (Instant::now(), Duration::ZERO, 0);
        while start_time.elapsed() < SLICE_DURATION {
            self.clients.iter().try_for_each(|mut client| client.write_all(&MESSAGE))?;
            let (serving_start, target_count) = (Instant::now(), echoes + self.clients.len());
            while echoes < target_count {
                echoes += self.run_iteration(timeouts)?;
            }
            serving_time += serving_start.elapsed();
            self.clients.iter().try_for_each(|mut client| client.read_exact(&mut { MESSAGE }))?;
        }
        Ok(echoes as f64 / serving_time.as_secs_f64())
    }

    fn run_iteration(&mut self, timeouts: Timeouts) -> io::Result<usize> {
        let Self { streams, poll, events, reaper, timers, shard, keys, .. } = self;
        match timeouts {
            Timeouts::None => {
                poll.poll(events, None)?;
                echo_all(streams, events, |_| true)
            }
            Timeouts::Reaper => {
                reaper.poll(poll, events, None)?;
                let now = Instant::now();
                let echoes = echo_all(streams, events, |token| reaper.touch(token, now));
                assert_eq!(reaper.pop_idle(now), None);
                echoes
            }
            Timeouts::Shard => {
                shard.poll(poll, events, None)?;
                let echoes =
                    echo_all(streams, events, |token| timers.reset(keys[token.0], IDLE_TIMEOUT));
                assert_eq!(shard.pop_expired(timers.now()), None);
                echoes
            }
        }
    }
}

fn echo_all(
    streams: &[mio::net::TcpStream],
    events: &Events,
    mut touch: impl FnMut(Token) -> bool,
) -> io::Result<usize> {
    let mut bytes = 0;
    for event in events {
        bytes += echo(&streams[event.token().0])?;
        assert!(touch(event.token()));
    }
    Ok(bytes / MESSAGE.len())
}

/// Echoes all available bytes, which must fit in the send buffer. Returns the byte count.
pub fn echo(mut stream: &mio::net::TcpStream) -> io::Result<usize> {
    let (mut buffer, mut bytes) = ([0; 256], 0);
    loop {
        match stream.read(&mut buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(read) => bytes += stream.write_all(&buffer[..read]).map(|()| read)?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(bytes),
            Err(error) => return Err(error),
        }
    }
}

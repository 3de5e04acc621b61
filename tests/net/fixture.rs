//! The `Reaper` trait over `IdleReaper` and `Shard`, and a loopback server that is generic over it.

use std::collections::HashMap;
use std::io::{ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use shardwheel::{Builder, IdleReaper, Key, Shard, Timers};

use crate::{MAX_LATENESS, ms};

pub trait Reaper {
    fn new(limit: Duration) -> Self;
    fn watch(&mut self, token: Token, now: Instant);
    fn touch(&mut self, token: Token, now: Instant);
    fn forget(&mut self, token: Token);
    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Option<Duration>);
    fn pop(&mut self, now: Instant) -> Option<Token>;
}

/// An `IdleReaper` whose loop calls `Poll::poll` and `polled` if `POLLS_ITSELF`, and
/// `IdleReaper::poll` otherwise.
pub struct IdleReaperLoop<const POLLS_ITSELF: bool>(IdleReaper);

impl<const POLLS_ITSELF: bool> Reaper for IdleReaperLoop<POLLS_ITSELF> {
    fn new(limit: Duration) -> Self {
        Self(IdleReaper::new(limit))
    }

    fn watch(&mut self, token: Token, now: Instant) {
        self.0.watch(token, now);
    }

    fn touch(&mut self, token: Token, now: Instant) {
        self.0.touch(token, now);
    }

    fn forget(&mut self, token: Token) {
        assert!(self.0.forget(token));
    }

    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Option<Duration>) {
        if !POLLS_ITSELF {
            return self.0.poll(poll, events, bound).unwrap();
        }
        let started_at = Instant::now();
        let result =
            poll.poll(events, self.0.next_timeout(started_at).into_iter().chain(bound).min());
        self.0.polled(started_at, &result, events);
    }

    fn pop(&mut self, now: Instant) -> Option<Token> {
        self.0.pop_idle(now)
    }
}

pub struct ShardReaper {
    timers: Timers<Token>,
    shard: Shard<Token>,
    keys: HashMap<Token, Key>,
    limit: Duration,
}

impl Reaper for ShardReaper {
    fn new(limit: Duration) -> Self {
        let (timers, mut shards) = Builder::new().shards(1).build().unwrap();
        Self { timers, shard: shards.remove(0), keys: HashMap::new(), limit }
    }

    fn watch(&mut self, token: Token, _: Instant) {
        self.keys.insert(token, self.timers.schedule(self.shard.id(), self.limit, token).unwrap());
    }

    fn touch(&mut self, token: Token, _: Instant) {
        if let Some(&key) = self.keys.get(&token) {
            self.timers.reset(key, self.limit);
        }
    }

    fn forget(&mut self, token: Token) {
        assert_eq!(self.timers.cancel(self.keys[&token]), Some(token));
    }

    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Option<Duration>) {
        self.shard.poll(poll, events, bound).unwrap();
    }

    fn pop(&mut self, now: Instant) -> Option<Token> {
        self.shard.pop_expired(now).map(|timer| timer.value)
    }
}

/// Generates a `#[test]` for each function and `Reaper` implementation.
macro_rules! test_each_reaper {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::fixture::{ShardReaper, IdleReaperLoop};

            #[test]
            fn reaper() {
                super::$test::<IdleReaperLoop<false>>();
            }

            #[test]
            fn own_poll() {
                super::$test::<IdleReaperLoop<true>>();
            }

            #[test]
            fn shard() {
                super::$test::<ShardReaper>();
            }
        }
    )*};
}
pub(crate) use test_each_reaper;

pub struct Server<R> {
    pub reaper: R,
    pub poll: Poll,
    pub events: Events,
    pub streams: HashMap<Token, mio::net::TcpStream>,
    pub listener: TcpListener,
    test_deadline: Instant,
}

impl<R: Reaper> Server<R> {
    pub fn new(limit: Duration, batch: usize) -> Self {
        Self {
            reaper: R::new(limit),
            poll: Poll::new().unwrap(),
            events: Events::with_capacity(batch),
            streams: HashMap::new(),
            listener: TcpListener::bind("127.0.0.1:0").unwrap(),
            test_deadline: Instant::now() + 4 * MAX_LATENESS,
        }
    }

    /// Opens a watched connection, and returns the peer's end.
    pub fn connect(&mut self, token: Token, interest: Interest) -> TcpStream {
        let peer = TcpStream::connect(self.listener.local_addr().unwrap()).unwrap();
        peer.set_nodelay(true).unwrap();
        self.accept(token, interest);
        peer
    }

    pub fn accept(&mut self, token: Token, interest: Interest) {
        let (stream, _) = self.listener.accept().unwrap();
        stream.set_nonblocking(true).unwrap();
        let mut stream = mio::net::TcpStream::from_std(stream);
        self.poll.registry().register(&mut stream, token, interest).unwrap();
        self.streams.insert(token, stream);
        self.reaper.watch(token, Instant::now());
    }

    /// Polls, and returns the time after it with the tokens that are ready.
    pub fn wait(&mut self) -> (Instant, Vec<Token>) {
        assert!(Instant::now() < self.test_deadline, "the test did not finish");
        self.reaper.poll(&mut self.poll, &mut self.events, Some(ms(1000)));
        (Instant::now(), self.events.iter().map(|event| event.token()).collect())
    }

    /// Reads `token`'s stream until `WouldBlock`, and calls `touch`.
    pub fn read(&mut self, token: Token, now: Instant) {
        let error = self.streams.get_mut(&token).unwrap().read_to_end(&mut Vec::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        self.reaper.touch(token, now);
    }

    /// Closes and returns the connections that are idle.
    pub fn reap(&mut self, now: Instant) -> Vec<Token> {
        let idle: Vec<_> = std::iter::from_fn(|| self.reaper.pop(now)).collect();
        idle.iter().for_each(|token| drop(self.streams.remove(token).unwrap()));
        idle
    }

    /// Runs one loop iteration, and returns the tokens that it closed.
    pub fn run_iteration(&mut self) -> Vec<Token> {
        let (now, ready) = self.wait();
        ready.into_iter().for_each(|token| self.read(token, now));
        self.reap(now)
    }

    /// Runs iterations until one closes a connection, and returns the closed tokens.
    pub fn run_until_closed(&mut self) -> Vec<Token> {
        std::iter::repeat_with(|| self.run_iteration()).find(|closed| !closed.is_empty()).unwrap()
    }
}

//! The UDP server. It calls `watch` on a connection's first datagram, and `beat` on each later one.
//!
//! One thread owns the socket and the connection table. The engine's threads send it each
//! `Liveness::Dead` event through a channel, with the time of delivery.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Events, Interest, Poll, Token};
use shardwheel::{Builder, HeartbeatEngine, Heartbeats, Liveness, Policy, Reader, Stats, Watch};

use crate::client::TrafficCounters;
use crate::common::Lateness;
use crate::options::{BEATS_BEFORE_SILENCE, Options};

#[derive(Clone)]
struct Connection {
    /// `None` before the first datagram, and again once closed.
    watch: Option<Watch>,
    beats: u32,
    /// The time immediately before the last call to `watch` or `beat`.
    last_beat: Instant,
}

/// The connections that the engine declared dead.
#[derive(Default)]
pub struct CloseStats {
    pub silent: u64,
    /// Connections that were still sending, or were already closed.
    pub false_positives: u64,
    /// From a silent connection's last beat plus the timeout, to the handler's call.
    pub lateness: Lateness,
}

pub struct Server {
    options: Options,
    socket: UdpSocket,
    poll: Poll,
    events: Events,
    connections: Vec<Connection>,
    engine: HeartbeatEngine,
    /// Defers `Liveness::Dead` events while this thread has a backlog of datagrams.
    reader: Reader,
    deaths: Receiver<(u64, Watch, Instant)>,
    pub closed: CloseStats,
}

impl Server {
    pub fn new(mut socket: UdpSocket, options: Options) -> io::Result<Self> {
        let builder =
            options.shards.into_iter().fold(Builder::new().pin_threads(true), Builder::shards);
        let (death_sender, deaths) = mpsc::channel();
        let policy = Policy::dead_after(options.timeout);
        let engine = Heartbeats::spawn(builder, policy, move |_, event| {
            if let Liveness::Dead { id, watch } = event {
                // The receiver outlives the engine.
                let _ = death_sender.send((id, watch, Instant::now()));
            }
        })?;

        let poll = Poll::new()?;
        poll.registry().register(&mut socket, Token(0), Interest::READABLE)?;
        let initial_connection = Connection { watch: None, beats: 0, last_beat: Instant::now() };
        let connections = vec![initial_connection; options.connections as usize];
        let (events, closed) = (Events::with_capacity(1), CloseStats::default());
        let reader = engine.heartbeats().reader();
        Ok(Self { options, socket, poll, events, connections, engine, reader, deaths, closed })
    }

    pub fn stats(&self) -> Stats {
        self.engine.heartbeats().stats()
    }

    /// Reads heartbeats for `duration`.
    pub fn read_heartbeats(
        &mut self,
        duration: Duration,
        traffic: &TrafficCounters,
    ) -> io::Result<()> {
        let end = Instant::now() + duration;
        let mut datagram = [0; 8];
        while let Some(remaining) = end.checked_duration_since(Instant::now()) {
            let result = match self.socket.recv(&mut datagram) {
                Ok(_) => {
                    traffic.received.fetch_add(1, Relaxed);
                    self.handle_heartbeat(u64::from_le_bytes(datagram))
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.reader.wait(|| self.poll.poll(&mut self.events, Some(remaining)))
                }
                Err(error) => Err(error),
            };
            match result {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn close_dead_connections(&mut self) {
        while let Ok((id, watch, death_time)) = self.deaths.try_recv() {
            self.close(id, watch, death_time);
        }
    }

    fn handle_heartbeat(&mut self, id: u64) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(id as usize) else {
            return Err(io::Error::other(format!("received unknown connection id {id}")));
        };
        let (beats, now) = (self.engine.heartbeats(), Instant::now());
        if connection.beats == 0 {
            connection.watch = Some(beats.watch(id)?);
        } else if !connection.watch.is_some_and(|watch| beats.beat(watch)) {
            return Ok(());
        }
        connection.beats += 1;
        connection.last_beat = now;
        Ok(())
    }

    fn close(&mut self, id: u64, watch: Watch, death_time: Instant) {
        let connection = &mut self.connections[id as usize];
        let was_open = connection.watch.take() == Some(watch);
        if was_open && self.options.goes_silent(id) && connection.beats == BEATS_BEFORE_SILENCE {
            self.closed.silent += 1;
            self.closed.lateness.record(connection.last_beat + self.options.timeout, death_time);
        } else {
            self.closed.false_positives += 1;
        }
    }
}

//! Records each peer's writes, reads and expiry, and classifies the expiries.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crate::TIMEOUT;
use crate::server::Layer;

/// A peer's index in the [`EventLog`].
pub type PeerId = usize;

enum Event {
    Write,
    Read { byte_count: usize },
    Expiry,
}

/// Sends events to the [`EventLog`] from any thread.
#[derive(Clone)]
pub struct Recorder(Sender<(PeerId, Event, Instant)>);

impl Recorder {
    /// Records that the write of one byte has returned.
    pub fn record_write(&self, id: PeerId) {
        _ = self.0.send((id, Event::Write, Instant::now()));
    }

    /// Records that the timeout started, or that a read restarted it, no earlier than `time`.
    pub fn record_read(&self, id: PeerId, byte_count: usize, time: Instant) {
        _ = self.0.send((id, Event::Read { byte_count }, time));
    }

    pub fn record_expiry(&self, id: PeerId) {
        _ = self.0.send((id, Event::Expiry, Instant::now()));
    }
}

pub struct Peer {
    pub layer: Layer,
    pub is_silent: bool,
    pub expired_at: Option<Instant>,
    write_times: Vec<Instant>,
    read_count: usize,
    deadline: Option<Instant>,
}

pub enum Outcome {
    /// A live peer did not expire.
    Survived,
    /// A silent peer expired. `lateness` excludes the stalls.
    Reported {
        lateness: Duration,
    },
    /// A live peer expired correctly, because the sending thread missed its deadline.
    SenderDelayed,
    /// A peer expired with an unread byte that was written before its deadline.
    FalseExpiry,
    EarlyExpiry,
    /// A silent peer did not expire.
    Unreported,
}

pub struct EventLog {
    pub peers: Vec<Peer>,
    /// The start and end of each stall.
    pub stalls: Vec<(Instant, Instant)>,
    events: Receiver<(PeerId, Event, Instant)>,
}

impl EventLog {
    pub fn new() -> (Self, Recorder) {
        let (sender, events) = mpsc::channel();
        (Self { peers: Vec::new(), stalls: Vec::new(), events }, Recorder(sender))
    }

    pub fn add_peer(&mut self, layer: Layer, is_silent: bool) -> PeerId {
        self.peers.push(Peer {
            layer,
            is_silent,
            expired_at: None,
            write_times: Vec::new(),
            read_count: 0,
            deadline: None,
        });
        self.peers.len() - 1
    }

    pub fn apply_events(&mut self) {
        for (id, event, time) in self.events.try_iter() {
            let peer = &mut self.peers[id];
            match event {
                Event::Write => peer.write_times.push(time),
                Event::Read { byte_count } => {
                    peer.read_count += byte_count;
                    peer.deadline = Some(time + TIMEOUT);
                }
                Event::Expiry => peer.expired_at = Some(time),
            }
        }
    }

    /// Valid once every thread has stopped and its events have been applied.
    pub fn classify_peer(&self, peer: &Peer) -> Outcome {
        let (Some(expired_at), Some(deadline)) = (peer.expired_at, peer.deadline) else {
            return if peer.is_silent { Outcome::Unreported } else { Outcome::Survived };
        };
        if expired_at < deadline {
            Outcome::EarlyExpiry
        } else if peer.is_silent {
            Outcome::Reported { lateness: self.measure_running_time(deadline, expired_at) }
        } else if peer.write_times.get(peer.read_count).is_some_and(|&time| time < deadline) {
            Outcome::FalseExpiry
        } else {
            Outcome::SenderDelayed
        }
    }

    /// The time from `start` to `end` that is outside every stall.
    fn measure_running_time(&self, start: Instant, end: Instant) -> Duration {
        let overlaps = self.stalls.iter().map(|&(stall_start, stall_end)| {
            stall_end.min(end).saturating_duration_since(stall_start.max(start))
        });
        end - start - overlaps.sum()
    }
}

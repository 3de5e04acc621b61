//! Runs the rounds of one cell of the matrix against one server.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use fastrand::Rng;

use crate::TIMEOUT;
use crate::event_log::EventLog;
use crate::load::Load;
use crate::sender::send_heartbeats;
use crate::server::{Host, Layer, Stall};

const LIVE_PEERS_PER_LAYER: usize = 64;
/// The number that each round adds.
const SILENT_PEERS_PER_LAYER: usize = 2;
/// A silent peer counts as unreported if it has not expired this long after the last round.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct Cell {
    pub host: Host,
    pub load: Load,
    pub has_stalls: bool,
}

impl Cell {
    pub fn describe_conditions(self) -> String {
        format!("{}%{}", self.load.percent, if self.has_stalls { " + stalls" } else { "" })
    }

    pub fn run(self, round_count: u32, rng: &mut Rng) -> io::Result<EventLog> {
        let (mut event_log, recorder) = EventLog::new();
        let server = self.host.start_server(self.load, recorder.clone())?;
        let (live_peers, new_peers) = mpsc::channel();
        let sender = thread::spawn(|| send_heartbeats(new_peers, recorder));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut silent_sockets = Vec::new();

        for _ in 0..round_count {
            event_log.apply_events();
            for (layer, is_silent) in self.plan_new_peers(&event_log) {
                let id = event_log.add_peer(layer, is_silent);
                let (client, accepted) = connect_sockets(&listener)?;
                server.add_peer(layer, id, accepted)?;
                if is_silent {
                    silent_sockets.push(client);
                } else {
                    live_peers.send((id, client)).expect("the sending thread panicked");
                }
            }
            if self.has_stalls {
                // The stall ends before, near or after the deadline of this round's silent peers.
                thread::sleep(TIMEOUT.mul_f64(rng.f64()));
                let duration = TIMEOUT.mul_f64(0.3 + 1.7 * rng.f64());
                event_log.stalls.push(Stall::run(&*server, duration)?);
                thread::sleep(TIMEOUT * 3 / 4);
            } else {
                thread::sleep(TIMEOUT / 2);
            }
        }

        wait_for_silent_peers(&mut event_log);
        server.stop()?;
        drop(live_peers);
        sender.join().expect("the sending thread panicked");
        event_log.apply_events();
        Ok(event_log)
    }

    /// Returns `(layer, is_silent)` for each peer that a round adds. Expired live peers are
    /// replaced, so that every round has the same number.
    fn plan_new_peers(self, event_log: &EventLog) -> Vec<(Layer, bool)> {
        let mut new_peers = Vec::new();
        for layer in self.host.layers() {
            let live_count = (event_log.peers.iter())
                .filter(|peer| peer.layer == layer && !peer.is_silent && peer.expired_at.is_none())
                .count();
            new_peers.extend(vec![(layer, false); LIVE_PEERS_PER_LAYER - live_count]);
            new_peers.extend([(layer, true); SILENT_PEERS_PER_LAYER]);
        }
        new_peers
    }
}

/// Returns the client's socket and the server's socket.
fn connect_sockets(listener: &TcpListener) -> io::Result<(TcpStream, TcpStream)> {
    let client = TcpStream::connect(listener.local_addr()?)?;
    client.set_nodelay(true)?;
    let (accepted, _) = listener.accept()?;
    accepted.set_nonblocking(true)?;
    Ok((client, accepted))
}

fn wait_for_silent_peers(event_log: &mut EventLog) {
    let start = Instant::now();
    while start.elapsed() < REPORT_TIMEOUT
        && event_log.peers.iter().any(|peer| peer.is_silent && peer.expired_at.is_none())
    {
        thread::sleep(Duration::from_millis(10));
        event_log.apply_events();
    }
}

//! The thread that writes for the live peers.

use std::collections::VecDeque;
use std::io::Write;
use std::net::TcpStream;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::thread;
use std::time::Duration;

use crate::event_log::{PeerId, Recorder};

/// Each peer sends once in `GROUP_COUNT` steps, which is about a quarter of the timeout.
const GROUP_COUNT: usize = 10;
const STEP: Duration = Duration::from_millis(5);

/// Writes bytes to each socket from `new_peers`, until that channel is disconnected.
pub fn send_heartbeats(new_peers: Receiver<(PeerId, TcpStream)>, recorder: Recorder) {
    let mut groups: VecDeque<Vec<_>> = (0..GROUP_COUNT).map(|_| Vec::new()).collect();
    loop {
        match new_peers.try_recv() {
            Ok((id, socket)) => groups[id % GROUP_COUNT].push((id, socket)),
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {
                // A write fails once the server has closed the connection.
                groups[0].retain_mut(|(id, socket)| {
                    socket.write_all(b".").inspect(|()| recorder.record_write(*id)).is_ok()
                });
                groups.rotate_left(1);
                thread::sleep(STEP);
            }
        }
    }
}

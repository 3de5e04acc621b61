//! One event loop: reads its own socket, finds each connection by id, and closes those of its shard.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::time::Duration;

use mio::net::UdpSocket;
use mio::{Events, Interest, Poll, Token, Waker};
use shardwheel::map::{MapShard, TimerMap};

/// The server's state for one peer. Either worker may receive the peer's packets.
#[derive(Default)]
pub struct Connection {
    pub packets: AtomicU64,
}

pub type Connections = TimerMap<u64, Arc<Connection>>;
pub type ConnectionEntry = (u64, Arc<Connection>);

pub struct Worker {
    connections: Connections,
    shard: MapShard<u64, Arc<Connection>>,
    socket: UdpSocket,
    poll: Poll,
    timeout: Duration,
}

impl Worker {
    pub fn bind(
        connections: Connections,
        mut shard: MapShard<u64, Arc<Connection>>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let (poll, mut socket) = (Poll::new()?, UdpSocket::bind(([127, 0, 0, 1], 0).into())?);
        poll.registry().register(&mut socket, Token(0), Interest::READABLE)?;
        // The other worker inserts connections that hash to this shard, and may have to wake it.
        let waker = Waker::new(poll.registry(), Token(1))?;
        shard.wake_with(move || _ = waker.wake());
        Ok(Self { connections, shard, socket, poll, timeout })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Serves until the map is stopped, and calls `on_iteration` in each loop iteration. Returns
    /// the number of packets served, and the open connections of its shard.
    pub fn run(
        mut self,
        closed_sender: &Sender<ConnectionEntry>,
        mut on_iteration: impl FnMut(),
    ) -> io::Result<(u64, Vec<ConnectionEntry>)> {
        let (mut events, mut served_count) = (Events::with_capacity(16), 0);
        while !self.shard.is_stopped() {
            // `poll` also reports this worker's read progress to both shards, for stall detection.
            self.shard.poll(&mut self.poll, &mut events, None)?;
            while let Some(id) = self.receive_id()? {
                served_count += u64::from(self.handle_packet(id));
            }
            on_iteration();
            while let Some(entry) = self.shard.pop_expired(self.connections.now()) {
                _ = closed_sender.send(entry);
            }
        }
        Ok((served_count, self.shard.shutdown()))
    }

    /// Returns the connection id in the next packet, or `None` if no packet is queued.
    fn receive_id(&self) -> io::Result<Option<u64>> {
        let mut packet = [0; 1500];
        loop {
            match self.socket.recv(&mut packet) {
                Ok(len) => match packet[..len].first_chunk() {
                    Some(&id) => return Ok(Some(u64::from_be_bytes(id))),
                    None => continue,
                },
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns `false` if the packet is dropped, because the server is full or stopping.
    fn handle_packet(&self, id: u64) -> bool {
        let result = self.connections.touch_or_insert_with(id, self.timeout, Arc::default);
        let (Ok(_), Some(connection)) = (result, self.connections.get(&id)) else { return false };
        connection.packets.fetch_add(1, Relaxed);
        true
    }
}

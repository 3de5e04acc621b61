//! The gateway: one task per connection, and an accept task that tracks the sessions.
//!
//! In the handshake, a client sends its id (`u64`) and its keep-alive in milliseconds (`u32`), and
//! receives [`WELCOME`]. After that, any byte counts as activity. A client that is idle for its
//! keep-alive receives [`PING`], and must respond within another keep-alive.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::time::Duration;

use shardwheel::Policy;
use shardwheel::time::{Keepalive, KeepaliveEvent, sleep};
use shardwheel::tokio::IdleStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{self, AbortHandle, JoinError, JoinSet};

pub const WELCOME: u8 = b'W';
pub const PING: u8 = b'?';

/// The timeout for each read of the handshake, and for every write.
const IO_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// The number of connections that ended for each reason.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SessionCounts {
    pub dead: usize,
    pub taken_over: usize,
    /// The client closed the connection, or an I/O error occurred.
    pub disconnected: usize,
    /// The handshake failed.
    pub rejected: usize,
}

/// A connection that has completed the handshake.
struct Client {
    id: u64,
    keep_alive: Duration,
    socket: IdleStream<TcpStream>,
}

enum CloseReason {
    Dead,
    Disconnected,
}

/// Serves clients until `stop` is ready.
pub async fn serve(listener: TcpListener, stop: impl Future) -> SessionCounts {
    let mut stop = pin!(stop);
    let (mut handshakes, mut sessions) = (JoinSet::new(), Sessions::default());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => _ = handshakes.spawn(perform_handshake(socket)),
                // Probably out of file descriptors. Closing dead clients will free some.
                Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
            },
            Some(result) = handshakes.join_next() => match result {
                Ok(Ok(client)) => sessions.start(client),
                _ => sessions.counts.rejected += 1,
            },
            Some(ended) = sessions.tasks.join_next_with_id() => sessions.end(ended),
            _ = &mut stop => break,
        }
    }
    sessions.tasks.abort_all();
    while let Some(ended) = sessions.tasks.join_next_with_id().await {
        sessions.end(ended);
    }
    sessions.counts
}

/// Only the accept task uses this, so it needs no lock.
#[derive(Default)]
struct Sessions {
    tasks: JoinSet<(u64, CloseReason)>,
    by_client: HashMap<u64, AbortHandle>,
    counts: SessionCounts,
}

impl Sessions {
    fn start(&mut self, client: Client) {
        let id = client.id;
        let session =
            async move { (id, run_session(client).await.unwrap_or(CloseReason::Disconnected)) };
        if let Some(old) = self.by_client.insert(id, self.tasks.spawn(session)) {
            // This drops the old socket, and its timers with it.
            old.abort();
            self.counts.taken_over += 1;
        }
    }

    fn end(&mut self, ended: Result<(task::Id, (u64, CloseReason)), JoinError>) {
        // An aborted session has been replaced already, or the gateway is stopping.
        let Ok((task, (id, reason))) = ended else { return };
        // A session that ended just as it was taken over must not remove its successor.
        if self.by_client.get(&id).is_none_or(|current| current.id() != task) {
            return;
        }
        self.by_client.remove(&id);
        match reason {
            CloseReason::Dead => self.counts.dead += 1,
            CloseReason::Disconnected => self.counts.disconnected += 1,
        }
    }
}

async fn perform_handshake(socket: TcpStream) -> io::Result<Client> {
    socket.set_nodelay(true)?;
    let mut socket = IdleStream::new(socket, IO_TIMEOUT);
    let id = socket.read_u64().await?;
    let keep_alive = Duration::from_millis(socket.read_u32().await?.into());
    if keep_alive.is_zero() {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the keep-alive is zero"));
    }
    // After the handshake, `Keepalive` replaces the read timeout.
    socket.set_read_limit(Duration::MAX);
    Ok(Client { id, keep_alive, socket })
}

async fn run_session(Client { keep_alive, mut socket, .. }: Client) -> io::Result<CloseReason> {
    let policy = Policy::dead_after(2 * keep_alive).ping_after(keep_alive).jitter(keep_alive / 10);
    let mut keepalive = Keepalive::new(policy)?;
    socket.write_u8(WELCOME).await?;
    let mut message = [0; 256];
    loop {
        tokio::select! {
            read = socket.read(&mut message) => match read? {
                0 => return Ok(CloseReason::Disconnected),
                _ => keepalive.received(),
            },
            event = keepalive.next() => match event {
                KeepaliveEvent::Ping | KeepaliveEvent::WriteIdle => socket.write_u8(PING).await?,
                KeepaliveEvent::Dead => return Ok(CloseReason::Dead),
            },
        }
    }
}

//! Four kinds of client, each of which checks the gateway's behaviour.
//!
//! They run on a separate runtime with tokio's timers, so they are independent of the code under
//! test.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, interval, timeout};

use crate::server::{PING, WELCOME};

/// Much longer than the gateway should take to close a connection, even after a stall.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    /// Sends periodically, and ignores pings.
    Active,
    /// Sends only in response to a ping.
    PingOnly,
    /// Sends nothing after the handshake. The gateway must close it.
    Silent,
    /// Connects a second time. The gateway must close its first connection.
    Reconnecting,
}

pub struct Client {
    id: u64,
    pub kind: ClientKind,
    keep_alive: Duration,
    handshake_time: Instant,
    socket: TcpStream,
}

impl Client {
    /// `id` selects the kind, and a keep-alive from `min_keep_alive` to twice that.
    pub async fn connect(
        gateway: SocketAddr,
        id: u64,
        min_keep_alive: Duration,
    ) -> io::Result<Self> {
        let kind = [
            ClientKind::Active,
            ClientKind::PingOnly,
            ClientKind::Silent,
            ClientKind::Reconnecting,
        ][id as usize % 4];
        let millis = min_keep_alive.mul_f64(1.0 + (id % 5) as f64 / 4.0).as_millis() as u32;
        let mut socket = TcpStream::connect(gateway).await?;
        socket.set_nodelay(true)?;
        let handshake_time = Instant::now();
        socket.write_all(&[&id.to_be_bytes()[..], &millis.to_be_bytes()].concat()).await?;
        if socket.read_u8().await? != WELCOME {
            return Err(io::Error::other("the handshake response was not WELCOME"));
        }
        Ok(Self {
            id,
            kind,
            keep_alive: Duration::from_millis(millis.into()),
            handshake_time,
            socket,
        })
    }

    /// Behaves as `self.kind` specifies until `end` completes. An error describes the gateway's
    /// failure.
    pub async fn run(mut self, min_keep_alive: Duration, end: impl Future) -> Result<(), String> {
        let name = format!("client {} ({:?})", self.id, self.kind);
        let result = match self.kind {
            ClientKind::Active | ClientKind::PingOnly => self.stay_connected_until(end).await,
            ClientKind::Silent => self.expect_idle_close().await,
            ClientKind::Reconnecting => self.reconnect(min_keep_alive, end).await,
        };
        result.map_err(|failure| format!("{name}: {failure}"))
    }

    async fn stay_connected_until(&mut self, end: impl Future) -> io::Result<()> {
        tokio::select! {
            _ = end => Ok(()),
            error = self.send_until_closed() => Err(io::Error::other(format!("closed while active: {error}"))),
        }
    }

    /// Keeps the connection active, and returns the I/O error that ends it.
    async fn send_until_closed(&mut self) -> io::Error {
        let is_active = self.kind == ClientKind::Active;
        let mut send_interval = interval(self.keep_alive / 4);
        loop {
            let should_send = tokio::select! {
                _ = send_interval.tick(), if is_active => true,
                byte = self.socket.read_u8() => match byte {
                    Ok(byte) => byte == PING && !is_active,
                    Err(error) => return error,
                },
            };
            if should_send && let Err(error) = self.socket.write_u8(b'!').await {
                return error;
            }
        }
    }

    async fn expect_idle_close(&mut self) -> io::Result<()> {
        let mut received = Vec::new();
        let closed =
            timeout(2 * self.keep_alive + CLOSE_TIMEOUT, self.socket.read_to_end(&mut received));
        closed.await.map_err(|_| io::Error::other("never closed"))??;
        if self.handshake_time.elapsed() < 2 * self.keep_alive {
            return Err(io::Error::other("closed early"));
        }
        if received != [PING] {
            return Err(io::Error::other(format!("expected one PING, but received {received:?}")));
        }
        Ok(())
    }

    async fn reconnect(&mut self, min_keep_alive: Duration, end: impl Future) -> io::Result<()> {
        // The old connection responds to pings, so only a takeover closes it.
        let gateway = self.socket.peer_addr()?;
        let id = self.id;
        let new = async {
            Self::connect(gateway, id, min_keep_alive).await?.stay_connected_until(end).await
        };
        let (old, new) = tokio::join!(timeout(CLOSE_TIMEOUT, self.send_until_closed()), new);
        old.map_err(|_| io::Error::other("its old connection was left open"))?;
        new
    }
}

//! The body of a connection's task, for each kind of timer. Each function returns when no message
//! has arrived for `Connection::timeout`.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use shardwheel::Policy;
use shardwheel::time::{Keepalive, KeepaliveEvent};
use shardwheel::tokio::IdleStream;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::select;
use tokio::time::{Instant, Sleep};

use super::tasks::{Connection, Socket};

pub async fn run_no_timer(connection: &mut Connection) {
    while connection.receive().await.is_ok() {}
}

pub async fn run_shardwheel_timeout(connection: &mut Connection) {
    while shardwheel::time::timeout(connection.timeout, connection.receive()).await.is_ok() {}
}

pub async fn run_tokio_timeout(connection: &mut Connection) {
    while tokio::time::timeout(connection.timeout, connection.receive()).await.is_ok() {}
}

pub async fn run_pingora_timeout(connection: &mut Connection) {
    while pingora_timeout::timeout(connection.timeout, connection.receive()).await.is_ok() {}
}

pub async fn run_async_io_timeout(connection: &mut Connection) {
    loop {
        let timer = async_io::Timer::after(connection.timeout);
        select! {
            biased;
            _ = connection.receive() => {}
            _ = timer => return,
        }
    }
}

pub async fn run_shardwheel_reset(connection: &mut Connection) {
    let mut sleep = pin!(shardwheel::time::sleep(connection.timeout));
    loop {
        select! {
            biased;
            _ = connection.receive() => sleep.as_mut().reset_after(connection.timeout),
            () = &mut sleep => return,
        }
    }
}

pub async fn run_tokio_reset(connection: &mut Connection) {
    let mut sleep = pin!(tokio::time::sleep(connection.timeout));
    loop {
        select! {
            biased;
            _ = connection.receive() => sleep.as_mut().reset(Instant::now() + connection.timeout),
            () = &mut sleep => return,
        }
    }
}

pub async fn run_async_io_reset(connection: &mut Connection) {
    let mut timer = async_io::Timer::after(connection.timeout);
    loop {
        select! {
            biased;
            _ = connection.receive() => timer.set_after(connection.timeout),
            _ = &mut timer => return,
        }
    }
}

/// A message only updates `last_message`. When the sleep expires it is reset from that time, as in
/// Netty's `IdleStateHandler`.
pub async fn run_timestamp(connection: &mut Connection) {
    let mut last_message = Instant::now();
    let mut sleep = pin!(tokio::time::sleep_until(last_message + connection.timeout));
    loop {
        select! {
            biased;
            _ = connection.receive() => last_message = Instant::now(),
            () = &mut sleep => {
                let deadline = last_message + connection.timeout;
                if deadline <= sleep.deadline() {
                    return;
                }
                sleep.as_mut().reset(deadline);
            }
        }
    }
}

/// A ping is due after half the timeout, and the connection is dead after the full timeout.
pub async fn run_shardwheel_keepalive(connection: &mut Connection) {
    let policy = Policy::dead_after(connection.timeout).ping_after(connection.timeout / 2);
    let mut keepalive = Keepalive::new(policy).expect("the keepalive policy is valid");
    loop {
        select! {
            biased;
            _ = connection.receive() => keepalive.received(),
            event = keepalive.next() => {
                if matches!(event, KeepaliveEvent::Dead) {
                    return;
                }
            }
        }
    }
}

pub async fn run_tokio_keepalive(connection: &mut Connection) {
    let half = connection.timeout / 2;
    let mut sleep = pin!(tokio::time::sleep(half));
    let mut is_pinged = false;
    loop {
        select! {
            biased;
            _ = connection.receive() => is_pinged = false,
            () = &mut sleep => {
                if is_pinged {
                    return;
                }
                is_pinged = true;
            }
        }
        sleep.as_mut().reset(Instant::now() + half);
    }
}

pub async fn run_shardwheel_idle_stream(connection: &mut Connection) {
    let mut stream = IdleStream::new(connection.socket, connection.timeout);
    while stream.read(&mut connection.buffer).await.is_ok() {}
}

pub async fn run_tokio_idle_stream(connection: &mut Connection) {
    let Connection { socket, timeout, .. } = *connection;
    let sleep = pin!(tokio::time::sleep(timeout));
    let mut stream = TokioIdleStream { socket, timeout, sleep };
    while stream.read(&mut connection.buffer).await.is_ok() {}
}

struct TokioIdleStream<'a> {
    socket: &'static Socket,
    timeout: Duration,
    sleep: Pin<&'a mut Sleep>,
}

impl AsyncRead for TokioIdleStream<'_> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if read.is_pending() {
            ready!(self.sleep.as_mut().poll(context));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        let deadline = Instant::now() + self.timeout;
        self.sleep.as_mut().reset(deadline);
        read
    }
}

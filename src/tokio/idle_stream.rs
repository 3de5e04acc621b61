//! A stream whose reads and writes time out if the peer makes no progress.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::error::ScheduleError;
use crate::time::Handle;
use crate::time::watchdog::Watchdog;
use crate::util::Nanos;

pin_project_lite::pin_project! {
    /// Ends a read or a write with [`TimedOut`](io::ErrorKind::TimedOut) once it has waited for its
    /// idle limit.
    ///
    /// ```
    /// use std::{io::ErrorKind, time::Duration};
    /// use shardwheel::tokio::IdleStream;
    /// use tokio::io::AsyncReadExt;
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let (socket, _silent_peer) = tokio::io::duplex(64);
    /// let mut socket = IdleStream::new(socket, Duration::from_millis(10));
    ///
    /// assert_eq!(socket.read_u8().await.unwrap_err().kind(), ErrorKind::TimedOut);
    /// # }
    /// ```
    ///
    /// A limit counts from when the operation first has to wait, and restarts whenever a byte is
    /// transferred. Dropping a read and beginning another, as `select!` does, does not restart it.
    /// After a timeout the stream is still usable, with a fresh limit. Flushing and shutting down
    /// count as writing.
    ///
    /// Wrap the socket itself, beneath TLS or a buffer, which would hide partial progress.
    ///
    /// If the timer engine is full or has stopped, an operation that must wait fails with that
    /// reason.
    #[derive(Debug)]
    pub struct IdleStream<S> {
        #[pin]
        stream: S,
        read: Direction,
        writes_restart_reads: bool,
        write: Direction,
    }
}

impl<S> IdleStream<S> {
    /// Gives reads and writes the same limit. A connection that is writing is not idle: progress in
    /// a write also restarts a waiting read's limit, so a long download does not time out.
    pub fn new(stream: S, limit: Duration) -> Self {
        Self { writes_restart_reads: true, ..Self::with_limits(stream, limit, limit) }
    }

    /// Gives reads and writes limits of their own, and progress in one direction does not count for
    /// the other. `Duration::MAX` means no limit.
    pub fn with_limits(stream: S, read: Duration, write: Duration) -> Self {
        let handle = Handle::default();
        let [read, write] =
            [read, write].map(|limit| Direction::new(&handle, Nanos::from(limit), None));
        Self { stream, read, writes_restart_reads: false, write }
    }

    /// Runs this stream's timers on the engine of `handle`.
    #[must_use]
    pub fn on(self, handle: &Handle) -> Self {
        let [read, write] = [self.read, self.write]
            .map(|old| Direction::new(handle, old.limit, old.watchdog.max_hold));
        Self { read, write, ..self }
    }

    /// Limits how long a timeout is [deferred](crate::guide::stalls), in place of the engine's
    /// [`max_hold`](crate::Builder::max_hold). Zero turns deferral off.
    #[must_use]
    pub fn max_hold(mut self, limit: Duration) -> Self {
        self.read.watchdog.max_hold = Some(Nanos::from(limit));
        self.write.watchdog.max_hold = Some(Nanos::from(limit));
        self
    }

    /// Changes the read limit, for example after a handshake. For a read that is waiting, the new
    /// limit starts now.
    pub fn set_read_limit(&mut self, limit: Duration) {
        self.read.set_limit(limit);
    }

    /// Changes the write limit. For a write that is waiting, the new limit starts now.
    pub fn set_write_limit(&mut self, limit: Duration) {
        self.write.set_limit(limit);
    }

    /// The wrapped stream.
    pub fn get_ref(&self) -> &S {
        &self.stream
    }

    /// The wrapped stream. What you read or write through this does not count as progress.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.stream
    }

    /// Removes the limits, and returns the wrapped stream.
    pub fn into_inner(self) -> S {
        self.stream
    }

    #[inline]
    fn poll_write_with(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let this = self.project();
        let written = write(this.stream, cx);
        if *this.writes_restart_reads && matches!(written, Poll::Ready(Ok(1..))) {
            this.read.restart();
        }
        this.write.apply_timeout(cx, Operation::Transfer, written)
    }
}

impl<S: AsyncRead> AsyncRead for IdleStream<S> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.project();
        let read = this.stream.poll_read(cx, buf);
        this.read.apply_timeout(cx, Operation::Transfer, read)
    }
}

impl<S: AsyncWrite> AsyncWrite for IdleStream<S> {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |stream, cx| stream.poll_write(cx, buf))
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |stream, cx| stream.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        let flushed = this.stream.poll_flush(cx);
        this.write.apply_timeout(cx, Operation::Flush, flushed)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        let shut_down = this.stream.poll_shutdown(cx);
        this.write.apply_timeout(cx, Operation::Transfer, shut_down)
    }
}

/// A socket's flush is always ready, even while a write waits, so it must not count as progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operation {
    Transfer,
    Flush,
}

/// The limit on reads, or on writes.
#[derive(Debug)]
struct Direction {
    /// The operation that began the current wait.
    waiting: Option<Operation>,
    limit: Nanos,
    /// Stays armed between waits, since postponing a timer's deadline costs less than scheduling a
    /// new timer.
    watchdog: Watchdog,
}

impl Direction {
    fn new(handle: &Handle, limit: Nanos, max_hold: Option<Nanos>) -> Self {
        Self { waiting: None, limit, watchdog: Watchdog::new(handle, max_hold) }
    }

    fn set_limit(&mut self, limit: Duration) {
        self.limit = Nanos::from(limit);
        self.watchdog.unregister();
        self.restart();
    }

    #[inline]
    fn restart(&mut self) {
        if self.waiting.is_some() {
            self.watchdog.restart(self.limit);
        }
    }

    /// Returns `polled`, the result of polling `operation`, or a `TimedOut` error once the
    /// operation has been pending for `self.limit`.
    #[inline]
    fn apply_timeout<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: Operation,
        polled: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if polled.is_ready() {
            if operation == Operation::Transfer || self.waiting == Some(Operation::Flush) {
                self.waiting = None;
            }
            return polled;
        }
        if self.waiting.is_none() {
            self.waiting = Some(operation);
            self.watchdog.restart(self.limit);
        }
        let watchdog_result = ready!(self.watchdog.poll(cx, self.limit));
        self.waiting = None;
        Poll::Ready(Err(match watchdog_result {
            Ok(()) => self.timeout_error(),
            Err(reason) => ScheduleError::new(reason, ()).into(),
        }))
    }

    #[cold]
    fn timeout_error(&self) -> io::Error {
        let limit = Duration::from(self.limit);
        io::Error::new(io::ErrorKind::TimedOut, format!("the peer was idle for {limit:?}"))
    }
}

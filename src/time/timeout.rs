//! A future with a deadline.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use super::coop::Turn;
use super::sleep::{Over, cannot_wait};
use super::{Elapsed, Sleep};
use crate::error::Reason;

pin_project_lite::pin_project! {
    /// Gives its future's result, or [`Elapsed`] if the deadline comes first. From
    /// [`timeout`](super::timeout()) or [`timeout_at`](super::timeout_at).
    ///
    /// The future is polled first, so a result that is ready wins even after the deadline.
    ///
    /// # Panics
    ///
    /// As a [`Sleep`] does, when the future is pending. [`fallible`](Self::fallible) gives an error
    /// instead.
    #[derive(Debug)]
    #[must_use = "a future does nothing unless it is awaited"]
    pub struct Timeout<F> {
        #[pin]
        future: F,
        sleep: Sleep,
    }
}

impl<F> Timeout<F> {
    #[inline]
    pub(super) fn new(sleep: Sleep, future: F) -> Self {
        Self { future, sleep }
    }

    /// The future.
    pub fn get_ref(&self) -> &F {
        &self.future
    }

    /// The future.
    pub fn get_mut(&mut self) -> &mut F {
        &mut self.future
    }

    /// Cancels the deadline, and gives the future back.
    pub fn into_inner(self) -> F {
        self.future
    }
}

impl<F: Future> Timeout<F> {
    /// Reports an engine that is stopped, full or out of memory, where awaiting would panic.
    ///
    /// ```
    /// use shardwheel::time::{Duration, Engine};
    /// use shardwheel::{Builder, Reason};
    ///
    /// let time = Engine::spawn(Builder::new())?.handle().clone(); // The engine is gone.
    /// let call = time.timeout(Duration::from_secs(1), std::future::pending::<()>());
    /// assert_eq!(futures_executor::block_on(call.fallible()), Err(Reason::Stopped));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`try_poll`](Self::try_poll).
    pub async fn fallible(self) -> Result<Result<F::Output, Elapsed>, Reason> {
        let mut timeout = pin!(self);
        poll_fn(|cx| timeout.as_mut().try_poll(cx)).await
    }

    /// Polls, and reports an engine that cannot wait instead of panicking.
    ///
    /// # Errors
    ///
    /// As [`Sleep::try_poll`], when the future is pending.
    #[inline]
    pub fn try_poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Result<F::Output, Elapsed>, Reason>> {
        let this = self.project();
        let turn = ready!(Turn::begin(cx));
        if let Poll::Ready(output) = this.future.poll(cx) {
            this.sleep.release();
            return Poll::Ready(Ok(Ok(output)));
        }
        let Over { has_waited } = ready!(this.sleep.poll_deadline(cx))?;
        turn.poll_proceed(cx, has_waited).map(|()| Ok(Err(Elapsed)))
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.try_poll(cx).map(|result| result.unwrap_or_else(|reason| cannot_wait(reason)))
    }
}

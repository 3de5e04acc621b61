//! A time limit on each call to a tower service.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tower_layer::Layer;
use tower_service::Service;

use crate::time::{Handle, Timeout};

type BoxError = Box<dyn Error + Send + Sync>;

/// Fails each call that has no response within a limit, as `tower::timeout::TimeoutLayer` does.
///
/// The error is a boxed [`Elapsed`](crate::time::Elapsed), or a [`Reason`](crate::Reason) if the
/// timer engine is full or has stopped. The limit counts from `call`, and does not cover
/// `poll_ready`.
///
/// ```
/// use std::{future::pending, io, time::Duration};
/// use shardwheel::{time::Elapsed, tokio::TimeoutLayer};
/// use tower::{ServiceBuilder, ServiceExt};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let service = ServiceBuilder::new()
///     .layer(TimeoutLayer::new(Duration::from_millis(10)))
///     .service_fn(|_request| pending::<io::Result<()>>());
///
/// assert!(service.oneshot("hello").await.unwrap_err().is::<Elapsed>());
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct TimeoutLayer {
    handle: Handle,
    limit: Duration,
}

impl TimeoutLayer {
    /// Creates a layer that gives each call a timeout of `limit`.
    #[must_use]
    pub fn new(limit: Duration) -> Self {
        Self { handle: Handle::default(), limit }
    }

    /// Runs this layer's timers on the engine of `handle`.
    #[must_use]
    pub fn on(self, handle: &Handle) -> Self {
        Self { handle: handle.clone(), ..self }
    }
}

impl<S> Layer<S> for TimeoutLayer {
    type Service = TimeoutService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        TimeoutService { inner, layer: self.clone() }
    }
}

/// A service behind a [`TimeoutLayer`].
#[derive(Clone, Debug)]
pub struct TimeoutService<S> {
    inner: S,
    layer: TimeoutLayer,
}

impl<S> TimeoutService<S> {
    /// The wrapped service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The wrapped service.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Removes the limit, and returns the wrapped service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S: Service<R, Error: Into<BoxError>>, R> Service<R> for TimeoutService<S> {
    type Response = S::Response;
    type Error = BoxError;
    type Future = TimeoutFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: R) -> Self::Future {
        TimeoutFuture {
            response: self.layer.handle.timeout(self.layer.limit, self.inner.call(request)),
        }
    }
}

pin_project_lite::pin_project! {
    /// The response of a [`TimeoutService`]. A response that is ready is returned, even after the
    /// limit.
    #[derive(Debug)]
    #[must_use = "a future does nothing unless it is awaited"]
    pub struct TimeoutFuture<F> {
        #[pin]
        response: Timeout<F>,
    }
}

impl<F: Future<Output = Result<T, E>>, T, E: Into<BoxError>> Future for TimeoutFuture<F> {
    type Output = Result<T, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let response = ready!(self.project().response.try_poll(cx))??;
        Poll::Ready(response.map_err(Into::into))
    }
}

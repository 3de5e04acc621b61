//! Utilities for tokio servers, in addition to `sleep` and `timeout`. The
//! [guide](crate::guide::tokio_servers) says which to use when.

pub mod delay_queue;
mod idle_stream;
mod jobs;
pub mod time;
#[cfg(feature = "tower")]
mod tower;

#[doc(inline)]
pub use delay_queue::DelayQueue;
pub use idle_stream::IdleStream;
pub use jobs::AsyncScheduler;
#[cfg(feature = "tower")]
pub use tower::{TimeoutFuture, TimeoutLayer, TimeoutService};

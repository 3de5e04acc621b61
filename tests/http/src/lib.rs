//! Runs the doctests of the guides that need axum or hyper's server. `shardwheel::guide` runs those
//! of the other guides.

#[cfg(doctest)]
#[doc = include_str!("../../../docs/async.md")]
mod async_timers {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tokio.md")]
mod tokio_servers {}

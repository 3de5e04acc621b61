//! The manual: the contract, and a guide to each part. This module holds no code.

// Some links, and the code of some pages, need a feature.
#![cfg_attr(
    not(all(feature = "hyper", feature = "map", feature = "mio", feature = "tower")),
    allow(rustdoc::broken_intra_doc_links)
)]

// The pages link to the crate's items by their short names.
#[allow(unused_imports)]
use crate::*;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/guarantees.md")]
pub mod guarantees {}

#[cfg(any(not(doctest), feature = "mio"))]
#[doc = include_str!("../docs/heartbeats.md")]
pub mod heartbeats {}

#[cfg(any(not(doctest), feature = "tokio"))]
#[doc = include_str!("../docs/stalls.md")]
pub mod stalls {}

// This page and the next need axum or hyper, so `tests/http` runs their code.
#[cfg(not(doctest))]
#[doc = include_str!("../docs/async.md")]
pub mod async_timers {}

#[cfg(not(doctest))]
#[doc = include_str!("../docs/tokio.md")]
pub mod tokio_servers {}

#[cfg(any(not(doctest), feature = "mio"))]
#[doc = include_str!("../docs/mio.md")]
pub mod mio_servers {}

#[cfg(any(not(doctest), feature = "map"))]
#[doc = include_str!("../docs/map.md")]
pub mod by_key {}

#[doc = include_str!("../docs/scheduler.md")]
pub mod scheduler {}

#[doc = include_str!("../docs/cache.md")]
pub mod cache {}

#[doc = include_str!("../docs/operating.md")]
pub mod operating {}

#[doc = include_str!("../docs/migrating.md")]
pub mod migrating {}

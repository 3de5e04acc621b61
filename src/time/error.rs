//! The error of a timeout, at the path where tokio has it.

use std::error::Error;
use std::{fmt, io};

/// A [`Timeout`](super::Timeout)'s deadline came before its future's result.
///
/// `Elapsed::default()` makes one, for a mock or a test.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Elapsed;

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("timed out")
    }
}

impl Error for Elapsed {}

impl From<Elapsed> for io::Error {
    fn from(elapsed: Elapsed) -> Self {
        Self::new(io::ErrorKind::TimedOut, elapsed)
    }
}

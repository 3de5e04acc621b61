//! The two units in which the crate counts time from an engine's start. All arithmetic saturates.

use std::ops::{Add, Div, Mul, Sub};
use std::time::Duration;

/// A time since the start, or a length of time, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Nanos(pub(crate) u64);

impl Nanos {
    pub(crate) const ZERO: Self = Self(0);
    /// Represents every longer time. No timer with this delay fires.
    pub(crate) const MAX: Self = Self(u64::MAX);

    pub(crate) const fn from_millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }
}

impl From<Duration> for Nanos {
    #[inline]
    fn from(duration: Duration) -> Self {
        Self::from_millis(1000) * duration.as_secs() + Self(duration.subsec_nanos().into())
    }
}

impl From<Nanos> for Duration {
    #[inline]
    fn from(nanos: Nanos) -> Self {
        Self::from_nanos(nanos.0)
    }
}

/// The number of a tick. Tick zero begins at the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Tick(pub(crate) u64);

impl Tick {
    pub(crate) const BITS: u32 = 44;
    pub(crate) const ZERO: Self = Self(0);
    /// The tick of every deadline beyond the range. No clock reaches it.
    pub(crate) const NEVER: Self = Self((1 << Self::BITS) - 1);
}

macro_rules! impl_operator {
    ($trait:ident::$method:ident for $unit:ident, |$left:ident, $right:ident: $type:ty| $result:expr) => {
        impl $trait<$type> for $unit {
            type Output = Self;

            #[inline]
            fn $method(self, $right: $type) -> Self {
                let Self($left) = self;
                Self($result)
            }
        }
    };
}

impl_operator!(Add::add for Nanos, |nanos, other: Nanos| nanos.saturating_add(other.0));
impl_operator!(Sub::sub for Nanos, |nanos, other: Nanos| nanos.saturating_sub(other.0));
impl_operator!(Mul::mul for Nanos, |nanos, factor: u64| nanos.saturating_mul(factor));
impl_operator!(Div::div for Nanos, |nanos, divisor: u64| nanos / divisor);
// A tick has 44 bits, so adding a count of ticks cannot overflow.
impl_operator!(Add::add for Tick, |tick, count: u64| tick + count);
impl_operator!(Sub::sub for Tick, |tick, count: u64| tick.saturating_sub(count));

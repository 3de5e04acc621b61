//! How long a peer may be silent. Heartbeats and keep-alives share it.

use std::time::Duration;

use crate::error::BuildError;
use crate::route::hash_to_range;
use crate::util::Nanos;

/// How long a peer may be silent before it is pinged, and before it is dead.
///
/// ```
/// use std::time::Duration;
/// use shardwheel::Policy;
///
/// let secs = Duration::from_secs;
/// let policy = Policy::dead_after(secs(60)).ping_after(secs(30)).jitter(secs(2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Policy {
    dead_after: Duration,
    ping_after: Option<Duration>,
    jitter: Duration,
}

impl Policy {
    /// A peer is dead after this much silence. `Duration::MAX` means never.
    pub const fn dead_after(silence: Duration) -> Self {
        Self { dead_after: silence, ping_after: None, jitter: Duration::ZERO }
    }

    /// A peer is pinged after this much silence, which must be less than `dead_after`. It then has
    /// the whole difference to answer, however late the ping was delivered.
    pub const fn ping_after(self, silence: Duration) -> Self {
        Self { ping_after: Some(silence), ..self }
    }

    /// Adds a per-watch amount, at most `up_to`, to the idle timeout, so that peers that connected
    /// together are not all pinged or closed together.
    pub const fn jitter(self, up_to: Duration) -> Self {
        Self { jitter: up_to, ..self }
    }

    pub(crate) fn validate(self) -> Result<ValidPolicy, BuildError> {
        let (idle_timeout, response_timeout) = match self.ping_after {
            Some(ping) if ping >= self.dead_after => return Err(BuildError::PingAfter(ping)),
            Some(ping) => (ping, self.dead_after - ping),
            None => (self.dead_after, Duration::ZERO),
        };
        let timeouts = Timeouts {
            idle_timeout: idle_timeout.into(),
            response_timeout: response_timeout.into(),
        };
        Ok(ValidPolicy { timeouts, jitter: self.jitter.into() })
    }
}

/// A valid policy, in nanoseconds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ValidPolicy {
    pub(crate) timeouts: Timeouts,
    jitter: Nanos,
}

impl ValidPolicy {
    /// Returns the timeouts with a pseudo-random jitter derived from `seed`.
    #[inline]
    pub(crate) fn apply_jitter(self, seed: u64) -> Timeouts {
        let idle_timeout = self.timeouts.idle_timeout + Nanos(hash_to_range(seed, self.jitter.0));
        Timeouts { idle_timeout, ..self.timeouts }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Timeouts {
    /// The time from the last beat to the first event.
    pub(crate) idle_timeout: Nanos,
    /// The time from the ping to death, or zero if there is no ping.
    pub(crate) response_timeout: Nanos,
}

impl Timeouts {
    pub(crate) fn total(self) -> Nanos {
        self.idle_timeout + self.response_timeout
    }

    /// Whether a peer that stays silent is next pinged, and not declared dead.
    pub(crate) fn is_ping_next(self, is_pinged: bool) -> bool {
        self.response_timeout > Nanos::ZERO && !is_pinged
    }
}

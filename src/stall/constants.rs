//! Every number in the stall rule.

use crate::util::Nanos;

/// An interval between two polls is a stall if it is longer than this. The value is above the
/// 15.6 ms timer resolution of Windows.
pub(super) const STALL_THRESHOLD: Nanos = Nanos::from_millis(20);
/// After a stall, a reader gets this multiple of the stall's length to clear its backlog. That is
/// enough at up to 88% utilization.
pub(super) const RECOVERY_FACTOR: u64 = 8;
/// At most `timeout / MAX_STALLS_PER_TIMEOUT` of each stall counts as running time.
pub(super) const MAX_STALLS_PER_TIMEOUT: u64 = 4;
/// The default `max_hold`, unless the timeout is longer.
const DEFAULT_MAX_HOLD: Nanos = Nanos::from_millis(30_000);

/// A read that takes this long has blocked, which shows that no input was queued.
pub(super) const MIN_IDLE_WAIT: Nanos = Nanos(20_000);
/// A mio loop that was caught up at most this long ago counts as idle as soon as it polls.
pub(super) const MAX_IDLE_LAG: Nanos = Nanos::from_millis(1);

/// The shortest period at which readers are sampled while no timeout is deferred.
pub(super) const MIN_SAMPLE_PERIOD: Nanos = Nanos::from_millis(10);
/// The shortest sleep between two checks of the deferred timers.
pub(super) const MIN_RETRY_PERIOD: Nanos = Nanos(250_000);
/// The period of a runtime's probe task is `shortest_timeout / PROBES_PER_TIMEOUT`, clamped between
/// `MIN_SAMPLE_PERIOD` and `MAX_PROBE_PERIOD`.
#[cfg_attr(not(feature = "tokio"), allow(dead_code))]
pub(super) const PROBES_PER_TIMEOUT: u64 = 32;
pub(super) const MAX_PROBE_PERIOD: Nanos = Nanos::from_millis(100);

/// How long a timeout of `timeout` may be deferred in total, given the `configured` limit.
pub(super) fn resolve_max_hold(configured: Option<Nanos>, timeout: Nanos) -> Nanos {
    configured.unwrap_or(timeout.max(DEFAULT_MAX_HOLD))
}

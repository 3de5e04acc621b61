//! The process-wide log of when each timer fired on the real clock.
//!
//! Any thread may call [`record`]. The main thread only polls individual cells for a change, so
//! every access is `Relaxed`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::handles::HandleArray;
use super::traits::SharedTimer;
use crate::case::{Faults, LOSS_TIMEOUT};

static EXPIRY_LOG: OnceLock<ExpiryLog> = OnceLock::new();

const NOT_FIRED: u64 = u64::MAX;

pub struct ExpiryLog {
    origin: Instant,
    /// Nanoseconds from the origin, by id.
    fired_at: Box<[AtomicU64]>,
    doubled: AtomicU64,
}

/// Records that timer `id` fired at the current time.
#[inline]
pub fn record(id: u64) {
    let expiry_log = EXPIRY_LOG.get().expect("ExpiryLog::open is called before any timer fires");
    let now = expiry_log.origin.elapsed().as_nanos() as u64;
    if expiry_log.fired_at[id as usize].swap(now, Relaxed) != NOT_FIRED {
        expiry_log.doubled.fetch_add(1, Relaxed);
    }
}

impl ExpiryLog {
    pub fn open(timers: u32) -> &'static Self {
        EXPIRY_LOG.get_or_init(|| Self {
            origin: Instant::now(),
            fired_at: (0..timers).map(|_| AtomicU64::new(NOT_FIRED)).collect(),
            doubled: AtomicU64::new(0),
        })
    }

    fn fired_at(&self, id: u64) -> Option<Instant> {
        let nanos = self.fired_at[id as usize].load(Relaxed);
        (nanos != NOT_FIRED).then(|| self.origin + Duration::from_nanos(nanos))
    }

    /// Waits until the ids `0..due` have fired, or until [`LOSS_TIMEOUT`] after `last_deadline`.
    pub fn wait_for_expiries(&self, due: u64, last_deadline: Instant) {
        thread::sleep(last_deadline - Instant::now());
        for cell in &self.fired_at[..due as usize] {
            while cell.load(Relaxed) == NOT_FIRED && last_deadline.elapsed() < LOSS_TIMEOUT {
                thread::sleep(Duration::from_millis(2));
            }
        }
    }

    /// Returns the faults and the lateness of each expiry. Only the ids `0..due` are expected to
    /// fire.
    pub fn check_expiries(
        &self,
        due: u64,
        deadline: impl Fn(u64) -> Instant,
    ) -> (Faults, Vec<Duration>) {
        let mut faults = Faults { doubled: self.doubled.load(Relaxed), ..Faults::default() };
        let mut lateness = Vec::new();
        for id in 0..self.fired_at.len() as u64 {
            match (self.fired_at(id), id < due) {
                (Some(at), true) => {
                    faults.early += u64::from(at < deadline(id));
                    lateness.push(at - deadline(id));
                }
                (Some(_), false) => faults.early += 1,
                (None, true) => faults.lost += 1,
                (None, false) => {}
            }
        }
        (faults, lateness)
    }

    /// Checks `timer` after a workload in which nothing was due. No timer may have fired, and up to
    /// 1,000 timers are reset to 5 ms from now and must fire.
    pub fn check_pending_timers<C: SharedTimer>(
        &self,
        timer: &C,
        handles: &mut HandleArray<C::Handle>,
    ) -> Faults {
        let mut slice = handles.as_slice();
        let sample = slice.len().min(1_000);
        let deadline = Instant::now() + Duration::from_millis(5);
        timer.with_context(|| {
            for index in 0..sample {
                let (id, handle) = slice.get(index);
                if self.fired_at(id).is_none() {
                    timer.reset_at(id, handle, deadline);
                }
            }
        });
        self.wait_for_expiries(sample.into(), deadline);
        self.check_expiries(sample.into(), |_| deadline).0
    }
}

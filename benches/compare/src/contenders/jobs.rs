//! shardwheel's `Scheduler`, with default settings. Each job is a closure that holds its id.

use std::pin::Pin;
use std::time::{Duration, Instant};

use shardwheel::{Builder, Key, Scheduler, SchedulerEngine};

use super::expiry_log;
use super::traits::{SharedConfig, SharedTimer};
use crate::aging;

pub struct ShardwheelScheduler(SchedulerEngine);

impl SharedTimer for ShardwheelScheduler {
    type Handle = Key;

    fn start(config: SharedConfig) -> Self {
        let this = Self(
            Scheduler::spawn(Builder::new().tick(config.tick))
                .expect("the builder settings are valid"),
        );
        if let Some(delay) = config.page_release_delay {
            aging::run_on_each_shard(|| {
                aging::age_slots(
                    &mut (),
                    config.timers,
                    |(), id| this.schedule(id, aging::LONG_DELAY),
                    |(), key| assert!(this.0.scheduler().cancel(key)),
                );
            });
            aging::wait_for_page_release(delay, || ());
        }
        this
    }

    #[inline]
    fn schedule(&self, id: u64, delay: Duration) -> Key {
        self.0
            .scheduler()
            .run_after(delay, move || expiry_log::record(id))
            .expect("the timer capacity is not exhausted")
    }

    #[inline]
    fn schedule_at(&self, id: u64, deadline: Instant) -> Key {
        self.0
            .scheduler()
            .run_at(deadline, move || expiry_log::record(id))
            .expect("the timer capacity is not exhausted")
    }

    #[inline]
    fn cancel(&self, _id: u64, key: Pin<&mut Key>) -> bool {
        self.0.scheduler().cancel(*key)
    }

    #[inline]
    fn reset_at(&self, _id: u64, key: Pin<&mut Key>, deadline: Instant) -> bool {
        self.0.scheduler().reschedule_at(*key, deadline)
    }

    fn stop(self) -> Option<usize> {
        Some(self.0.shutdown().len())
    }
}

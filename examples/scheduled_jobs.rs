//! Simulates four days of an order service's scheduled jobs on a `ManualClock`.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use croner::Cron;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use shardwheel::{Builder, ManualClock, Repeat, Scheduler};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);
const POLL_PERIOD: Duration = Duration::from_secs(30);

/// Prints events with the local time at which they happen.
#[derive(Clone)]
struct Logger {
    scheduler: Scheduler,
    zone: TimeZone,
}

impl Logger {
    fn format_local_time(&self, time: SystemTime) -> String {
        let time = Timestamp::try_from(time).expect("the time is in range");
        time.to_zoned_datetime(self.zone.clone()).strftime("%a %d %b %H:%M:%S %Z").to_string()
    }

    fn log_event(&self, event: &str) {
        println!("{:<26}{event}", self.format_local_time(self.scheduler.system_time()));
    }

    fn create_job(&self, event: &'static str) -> impl FnOnce() + use<> {
        let logger = self.clone();
        move || logger.log_event(event)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    // Daylight saving time starts on the Sunday, so Monday's backup is 23 hours after Sunday's.
    let start_time: ZonedDateTime = "2026-03-27T09:00[Europe/Berlin]".parse()?;
    let clock = ManualClock::new();
    clock.set_system_time(start_time.timestamp().try_into()?);
    let advance_clock = |duration: Duration, step: Duration| {
        (0..duration.as_secs() / step.as_secs()).for_each(|_| clock.advance(step));
    };

    let engine = Scheduler::spawn(Builder::new().shards(1).clock(clock.clone()))?;
    let scheduler = engine.scheduler();
    let logger = Logger { scheduler: scheduler.clone(), zone: start_time.time_zone().clone() };

    let (schedule, zone) = ("0 1 * * *".parse::<Cron>()?, logger.zone.clone());
    let next_backup_time = move |time| {
        let local = Timestamp::try_from(time).ok()?.to_zoned_datetime(zone.clone());
        schedule.iter_after(local).next()?.try_into().ok()
    };
    let backup_logger = logger.clone();
    scheduler.repeat(Repeat::calendar(next_backup_time), move |_, _| {
        backup_logger.log_event("backup")
    })?;

    let poll_count = Arc::new(AtomicU64::new(0));
    let job_poll_count = Arc::clone(&poll_count);
    scheduler.repeat(Repeat::fixed_rate(POLL_PERIOD), move |_, _| {
        job_poll_count.fetch_add(1, Relaxed);
    })?;

    scheduler.run_after(21 * SECOND, logger.create_job("ready check, 21 s after the start"))?;

    logger.log_event("orders 1 and 2 are placed, to be paid within 12 h");
    let first_order =
        scheduler.run_after(12 * HOUR, logger.create_job("order 1 is cancelled: unpaid"))?;
    let second_order =
        scheduler.run_after(12 * HOUR, logger.create_job("order 2 is cancelled: unpaid"))?;
    // `cancel` resolves the race between a payment and its deadline: it returns `true` only if the
    // job will not run.
    let pay_order = |number: u32, order| match scheduler.cancel(order) {
        true => logger.log_event(&format!("order {number} is paid")),
        false => logger.log_event(&format!(
            "the payment for order {number} is rejected: the deadline has passed"
        )),
    };

    advance_clock(HOUR, SECOND);
    pay_order(1, first_order);
    advance_clock(12 * HOUR, POLL_PERIOD);
    pay_order(2, second_order);
    advance_clock(59 * HOUR, POLL_PERIOD);

    logger.log_event("the machine is suspended for a day, and misses a backup");
    clock.set_system_time(clock.system_time() + 24 * HOUR);
    advance_clock(POLL_PERIOD, SECOND);

    logger.log_event(&format!("shutting down, after {} polls", poll_count.load(Relaxed)));
    for timer in engine.shutdown() {
        match timer.value.system_time() {
            Some(time) => logger.log_event(&format!(
                "pending at shutdown: a job for {}",
                logger.format_local_time(time)
            )),
            None => logger.log_event(&format!(
                "pending at shutdown: a job in {:?}",
                timer.deadline - clock.now()
            )),
        }
    }
    Ok(())
}

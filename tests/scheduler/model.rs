//! Random calls, stalls and steps of the system clock, against a model in whole milliseconds.

use fastrand::Rng;
use shardwheel::MissedTickBehavior::{self, Burst, Delay, Skip};
use shardwheel::{Job, Key, Repeat};

use crate::fixture::{Fixture, RunLog, wall_time};
use crate::support::ms;

#[derive(Clone, Copy, Debug)]
enum JobKind {
    Once,
    Rate(MissedTickBehavior),
    FixedDelay,
    WallOnce,
    Calendar(MissedTickBehavior),
}

/// Every period and clock step is a multiple of this. It exceeds both the tolerance for a late run
/// and the smallest system clock step that the scheduler follows.
const UNIT_MS: u64 = 20;

#[derive(Debug)]
struct JobModel {
    kind: JobKind,
    period: u64,
    /// The next run on the engine's clock. If it is `None`, the job runs at `time_of_day`.
    deadline: Option<u64>,
    time_of_day: u64,
    pending: bool,
    runs: Vec<u64>,
}

impl JobModel {
    fn catch_up(&mut self, now: u64, wall: u64) {
        while self.pending && self.deadline.map_or(self.time_of_day <= wall, |due| due <= now) {
            self.runs.push(now);
            let (due, period) = (self.deadline.take().unwrap_or(0), self.period);
            let first_after =
                |from: u64, time: u64| from + (time.saturating_sub(from) / period + 1) * period;
            match self.kind {
                JobKind::Once | JobKind::WallOnce => self.pending = false,
                JobKind::Rate(Burst) => self.deadline = Some(due + period),
                JobKind::Rate(Skip) => self.deadline = Some(first_after(due, now)),
                JobKind::Rate(Delay) | JobKind::FixedDelay => self.deadline = Some(now + period),
                JobKind::Calendar(Burst) => self.time_of_day += period,
                JobKind::Calendar(_) => self.time_of_day = first_after(self.time_of_day, wall),
            }
        }
    }
}

fn add_job(
    fixture: &Fixture,
    random: &mut Rng,
    now: u64,
    time_of_day: u64,
) -> (Key, RunLog, JobModel) {
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let (period, missed) = (UNIT_MS * random.u64(1..12), [Skip, Delay, Burst][random.usize(..3)]);
    let kinds = [
        JobKind::Once,
        JobKind::Rate(missed),
        JobKind::FixedDelay,
        JobKind::WallOnce,
        JobKind::Calendar(missed),
    ];
    let (kind, time_of_day) = (kinds[random.usize(..kinds.len())], time_of_day + period);
    let times = (time_of_day..).step_by(period as usize).map(|time| wall_time(ms(time)));
    let key = match kind {
        JobKind::Once => jobs.run_after(ms(period), log.one_shot_job()),
        JobKind::Rate(_) => {
            jobs.repeat(Repeat::fixed_rate(ms(period)).on_missed(missed), log.repeating_job())
        }
        JobKind::FixedDelay => jobs.repeat(Repeat::fixed_delay(ms(period)), log.repeating_job()),
        JobKind::WallOnce => {
            jobs.run_at_system_time(wall_time(ms(time_of_day)), log.one_shot_job())
        }
        JobKind::Calendar(_) => {
            jobs.repeat(Repeat::at_times(times).on_missed(missed), log.repeating_job())
        }
    };
    let deadline =
        (!matches!(kind, JobKind::WallOnce | JobKind::Calendar(_))).then_some(now + period);
    let model = JobModel { kind, period, deadline, time_of_day, pending: true, runs: Vec::new() };
    (key.unwrap(), log, model)
}

/// `run_queued` runs what the executor has been given, and returns whether there was anything.
fn check_against_model(seed: u64, fixture: Fixture, mut run_queued: impl FnMut() -> bool) {
    let mut random = Rng::with_seed(seed);
    let (mut now, mut time_of_day) = (0, 1_000_000);
    fixture.clock.set_system_time(wall_time(ms(time_of_day)));
    let mut all = vec![add_job(&fixture, &mut random, now, time_of_day)];
    for _ in 0..300 {
        let (recent, span) = (all.len().saturating_sub(12), UNIT_MS * random.u64(1..15));
        let job_index = random.usize(recent..all.len());
        let (key, _, model) = &mut all[job_index];
        match random.u8(..10) {
            0..=1 => all.push(add_job(&fixture, &mut random, now, time_of_day)),
            2 => assert_eq!(fixture.scheduler.cancel(*key), std::mem::take(&mut model.pending)),
            3..=4 => {
                assert_eq!(
                    fixture.scheduler.reschedule(*key, ms(span)),
                    model.pending,
                    "seed {seed}"
                );
                model.deadline = Some(now + span);
            }
            action => {
                if action < 7 {
                    time_of_day = if action == 5 { time_of_day + span } else { time_of_day - span };
                    fixture.clock.set_system_time(wall_time(ms(time_of_day)));
                }
                let by = UNIT_MS * random.u64(1..8);
                (now, time_of_day) = (now + by, time_of_day + by);
                fixture.clock.advance(ms(by));
                while run_queued() {
                    fixture.clock.advance(ms(0));
                }
                for (_, log, model) in &mut all {
                    model.catch_up(now, time_of_day);
                    assert_eq!(log.runs(), model.runs, "seed {seed}, at {now}: {model:?}");
                    assert_eq!(log.clone_count(), usize::from(model.pending), "seed {seed}");
                }
            }
        }
    }
    let mut pending: Vec<_> = all.iter().filter(|job| job.2.pending).map(|job| job.0).collect();
    assert_eq!((fixture.scheduler.len(), fixture.scheduler.stats().panics()), (pending.len(), 0));
    let mut returned: Vec<_> = fixture.engine.shutdown().iter().map(|timer| timer.key).collect();
    pending.sort();
    returned.sort();
    assert_eq!(returned, pending, "seed {seed}");
}

#[test]
fn calls_agree_with_model_on_shard() {
    (0..30).for_each(|seed| check_against_model(seed, Fixture::new(), || false));
}

#[test]
fn calls_agree_with_model_on_executor() {
    for seed in 100..120 {
        let (fixture, due) = Fixture::with_queue();
        check_against_model(seed, fixture, || due.try_iter().map(Job::run).count() > 0);
    }
}

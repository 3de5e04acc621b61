//! Runs the planned cases in rounds until all are done or `--budget` is exhausted.
//!
//! Every case is measured once before any is repeated, so an exhausted budget drops repeats first.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::contenders::Role;
use crate::jvm::Jvm;
use crate::options::Options;
use crate::plan::PlannedCase;
use crate::process::Process;
use crate::results::{CaseResult, Results};
use crate::workloads::RunMode;

const DEFAULT_RUNS: u32 = 3;
/// A peer this many times worse than the best one is not run again, unless `--runs` is given.
const MAX_REPEAT_RATIO: f64 = 1.2;
/// The number of cases whose processes age their slots concurrently before they are measured.
const AGING_GROUP_SIZE: usize = 36;

/// The contenders that one process measures, as indices into `PlannedCase::contenders`.
struct ProcessJob {
    indices: Vec<usize>,
    /// The process, if it was started early to age its slots.
    started_process: Option<Result<Process>>,
}

/// Runs `plan`. Saves the results after each case, so that an interrupted run keeps them.
pub fn run(mut plan: Vec<PlannedCase>, options: &Options) -> Result<Results> {
    let started = Instant::now();
    let jvm = Jvm::prepare_for(&mut plan, options)?;
    let mut results = Results::new(jvm.as_ref().map(|jvm| jvm.version.as_str()));
    results.case_results = plan.iter().map(CaseResult::new).collect();
    let runner = Runner { options, jvm, started };

    let rounds = options.runs.unwrap_or(if options.quick { 1 } else { DEFAULT_RUNS });
    let indexed_plan: Vec<_> = plan.iter().enumerate().collect();
    for round in 0..rounds {
        let due = indexed_plan.iter().map(|&(case_index, planned)| {
            (
                case_index,
                planned,
                runner.build_jobs(planned, &results.case_results[case_index], round),
            )
        });
        let mut due: Vec<_> = due.filter(|(.., jobs)| !jobs.is_empty()).collect();
        for group in due.chunks_mut(AGING_GROUP_SIZE) {
            if runner.is_within_budget() {
                runner.age_group(group);
            }
            for (case_index, planned, jobs) in
                group.iter_mut().take_while(|_| runner.is_within_budget())
            {
                let case_started = Instant::now();
                eprint!(
                    "[round {}] {}, {} ",
                    round + 1,
                    planned.workload.name,
                    planned.case.format_parameters()
                );
                runner.run_case(
                    planned,
                    std::mem::take(jobs),
                    &mut results.case_results[*case_index],
                );
                eprintln!(" {:.1} s", case_started.elapsed().as_secs_f64());
                results.save(&options.out.join("results.json"))?;
            }
            // Kills the processes that were started but not measured within the budget.
            group.iter_mut().for_each(|(.., jobs)| jobs.clear());
        }
    }
    let entries = results.case_results.iter_mut().flat_map(|case_result| &mut case_result.entries);
    for entry in entries.filter(|entry| entry.samples.is_empty()) {
        entry.failure.get_or_insert_with(|| "not run within the budget".to_owned());
    }
    results.save(&options.out.join("results.json"))?;
    eprintln!("Measured in {:.0} s", started.elapsed().as_secs_f64());
    Ok(results)
}

struct Runner<'a> {
    options: &'a Options,
    jvm: Option<Jvm>,
    started: Instant,
}

impl Runner<'_> {
    fn is_within_budget(&self) -> bool {
        self.options.budget.is_none_or(|budget| self.started.elapsed().as_secs() < budget)
    }

    fn time_limit(&self) -> Duration {
        Duration::from_secs(self.options.time_limit)
    }

    fn build_jobs(
        &self,
        planned: &PlannedCase,
        case_result: &CaseResult,
        round: u32,
    ) -> Vec<ProcessJob> {
        let job = |indices| ProcessJob { indices, started_process: None };
        let due: Vec<usize> = (0..planned.contenders.len())
            .filter(|&index| round == 0 || self.should_repeat(planned, case_result, index))
            .collect();
        if planned.workload.run_mode == RunMode::Interleaved && !due.is_empty() {
            vec![job(due)]
        } else {
            due.into_iter().map(|index| job(vec![index])).collect()
        }
    }

    fn should_repeat(&self, planned: &PlannedCase, case_result: &CaseResult, index: usize) -> bool {
        let entry = &case_result.entries[index];
        let is_near_best = || {
            case_result.ranked_columns().any(|column| {
                let Some(own) = entry.median(column) else { return false };
                let peers = case_result.with_role(Role::Peer, entry.class);
                let mut others = peers.filter_map(|peer| peer.median(column));
                others.all(|other| own <= other * MAX_REPEAT_RATIO)
            })
        };
        match entry.role {
            _ if entry.failure.is_some() => false,
            _ if self.options.runs.is_some() => true,
            _ if planned.workload.run_mode != RunMode::Repeated => false,
            Role::Ours | Role::Reference => true,
            Role::Peer => is_near_best(),
            Role::Unranked | Role::Control => false,
        }
    }

    /// Starts the processes that must age their slots, and waits until all of them are idle.
    fn age_group(&self, group: &mut [(usize, &PlannedCase, Vec<ProcessJob>)]) {
        for (_, planned, jobs) in group.iter_mut() {
            for job in jobs.iter_mut().filter(|job| planned.needs_real_time_aging(&job.indices)) {
                job.started_process =
                    Some(Process::start(planned, &job.indices, self.jvm.as_ref()));
            }
        }
        let deadline = Instant::now() + self.time_limit();
        for job in group.iter_mut().flat_map(|(.., jobs)| jobs) {
            job.started_process =
                job.started_process.take().map(|process| process?.wait_until_ready(deadline));
        }
    }

    fn run_case(
        &self,
        planned: &PlannedCase,
        mut jobs: Vec<ProcessJob>,
        case_result: &mut CaseResult,
    ) {
        let concurrency =
            if planned.workload.run_mode == RunMode::Concurrent { usize::MAX } else { 1 };
        for group in jobs.chunks_mut(concurrency) {
            let release = |job: &mut ProcessJob| {
                let start = || Process::start(planned, &job.indices, self.jvm.as_ref());
                job.started_process.take().unwrap_or_else(start).map(Process::release)
            };
            let processes: Vec<_> = group.iter_mut().map(release).collect();
            let deadline = Instant::now() + self.time_limit();
            for (ProcessJob { indices, .. }, process) in group.iter().zip(processes) {
                let samples = process.and_then(|process| process.finish(indices.len(), deadline));
                eprint!("{}", if samples.is_ok() { '.' } else { '!' });
                for (position, &index) in indices.iter().enumerate() {
                    let entry = &mut case_result.entries[index];
                    match &samples {
                        Ok(samples) => entry.samples.push(samples[position].clone()),
                        Err(error) => entry.failure = Some(format!("{error:#}")),
                    }
                }
            }
        }
    }
}

//! Selects the cases to run from the command-line options.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::case::Case;
use crate::contenders::{Contender, EntryPoint, Role};
use crate::options::Options;
use crate::workloads::{Aging, Threads, Workload};

const QUICK_TIMERS: u32 = 10_000;
/// The largest timer count at which the default run includes `Workload::small_sizes_only`.
const MAX_SMALL_SIZE: u32 = 10_000;

/// A case and the contenders selected for it.
pub struct PlannedCase<'a> {
    pub workload: &'a Workload,
    pub case: Case,
    pub contenders: Vec<Contender>,
}

impl PlannedCase<'_> {
    /// Whether the process that measures the contenders at `indices` must age its slots.
    pub fn needs_aging(&self, indices: &[usize]) -> bool {
        self.case.aged && indices.iter().any(|&index| self.contenders[index].role == Role::Ours)
    }

    /// Whether that process ages on the real clock, and then waits for the runner to resume it.
    pub fn needs_real_time_aging(&self, indices: &[usize]) -> bool {
        self.needs_aging(indices) && self.workload.aging == Aging::RealTime
    }
}

pub fn select_cases<'a>(
    catalog: &'a [Workload],
    options: &Options,
) -> Result<Vec<PlannedCase<'a>>> {
    let contenders = catalog.iter().flat_map(|workload| &workload.contenders);
    check_names("workload", &options.workload, catalog.iter().map(|workload| workload.name))?;
    check_names("contender", &options.contender, contenders.map(|contender| contender.name))?;

    let is_selected = |name: &str, named: &[String], is_default: bool| match named {
        [] => is_default || options.all || options.quick,
        named => named.iter().any(|candidate| candidate == name),
    };
    let mut plan = Vec::new();
    // A JVM is slow to start, so a quick run checks each of its programs only once.
    let mut checked = BTreeSet::new();
    for workload in catalog {
        if !is_selected(workload.name, &options.workload, workload.is_default) {
            continue;
        }
        for (threads, timers) in select_parameters(workload, options) {
            let mut contenders = workload.contenders.clone();
            contenders.retain(|Contender { name, role, program, .. }| {
                let too_slow = timers > MAX_SMALL_SIZE && workload.small_sizes_only.contains(name);
                let is_default = !too_slow && !workload.opt_in.contains(name);
                let is_included =
                    *role == Role::Control || is_selected(name, &options.contender, is_default);
                is_included
                    && match *program {
                        EntryPoint::Jvm(_) if options.no_jvm => false,
                        EntryPoint::Jvm(job) if options.quick => checked.insert((*name, job)),
                        _ => true,
                    }
            });
            if contenders.iter().all(|contender| contender.role == Role::Control) {
                continue;
            }
            ensure!(
                timers >= threads,
                "{threads} threads need at least as many timers, not {timers}"
            );
            let mut case = Case {
                workload: workload.name.to_owned(),
                timers,
                threads,
                tick: workload.tick,
                window: Duration::from_millis(options.window),
                quick: options.quick,
                aged: !options.fresh && workload.aging != Aging::Never,
            };
            case.window = case.scale_duration(case.window);
            plan.push(PlannedCase { workload, case, contenders });
        }
    }
    ensure!(!plan.is_empty(), "no workload matches the filters; --list --all shows every case");
    Ok(plan)
}

/// Returns the (threads, timers) pairs: the workload's defaults, unless `options` overrides them.
fn select_parameters(workload: &Workload, options: &Options) -> BTreeSet<(u32, u32)> {
    let requested_or = |requested: &[u32], default| {
        if requested.is_empty() { vec![default] } else { requested.to_vec() }
    };
    let mut parameters = BTreeSet::new();
    for &(timers, threads) in &workload.parameters {
        let timers = if options.quick { timers.min(QUICK_TIMERS) } else { timers };
        for threads in requested_or(&options.threads, threads) {
            if [Threads::Any, Threads::Exactly(threads)].contains(&workload.threads) {
                let sizes = requested_or(&options.size, timers);
                parameters.extend(sizes.into_iter().map(|timers| (threads, timers)));
            }
        }
    }
    parameters
}

fn check_names<'a>(
    kind: &str,
    requested: &[String],
    known: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let known: BTreeSet<_> = known.collect();
    if let Some(unknown) = requested.iter().find(|name| !known.contains(name.as_str())) {
        bail!("unknown {kind} {unknown:?}; expected one of: {}", Vec::from_iter(known).join(", "));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::workloads::build_catalog;

    fn plan_cases(arguments: &str) -> Result<Vec<(String, usize)>> {
        let options = Options::parse_from(format!("compare {arguments}").split(' '));
        let catalog = build_catalog();
        let describe =
            |planned: PlannedCase| (planned.case.format_parameters(), planned.contenders.len());
        Ok(select_cases(&catalog, &options)?.into_iter().map(describe).collect())
    }

    #[test]
    fn select_cases_includes_named_opt_in_contenders() {
        let plan = plan_cases("-w reset-at -c jdk,tokio -s 10M -t 3").unwrap();
        assert_eq!(plan, [("10M timers, 3 threads".to_owned(), 2)]);
    }

    #[test]
    fn select_cases_keeps_server_controls() {
        assert_eq!(
            plan_cases("-w loop-reset -c tokio -s 10k").unwrap(),
            [("10k timers".to_owned(), 3)]
        );
    }

    #[test]
    fn select_cases_rejects_filters_without_matches() {
        assert!(plan_cases("-w rest").unwrap_err().to_string().contains("\"rest\""));
        assert!(plan_cases("-w rpc -s 1 -t 2").is_err());
        assert!(plan_cases("-w heartbeat -t 2").is_err());
        assert!(plan_cases("-w heartbeat -c tokio").is_err());
    }

    #[test]
    fn build_catalog_has_unique_and_known_names() {
        let catalog = build_catalog();
        let names: BTreeSet<_> = catalog.iter().map(|workload| workload.name).collect();
        assert_eq!(names.len(), catalog.len());
        for workload in &catalog {
            for name in workload.opt_in.iter().chain(workload.small_sizes_only) {
                assert!(
                    workload.contenders.iter().any(|contender| contender.name == *name),
                    "{name}"
                );
            }
        }
    }
}

//! The saved results of a run, and the ratios computed from them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::case::{Case, Metric, Sample};
use crate::contenders::{Class, Role};
use crate::plan::PlannedCase;
use crate::process_stats;

#[derive(Serialize, Deserialize)]
pub struct Results {
    /// The arguments of each run that went into these results.
    pub commands: Vec<Vec<String>>,
    pub machine: String,
    pub compilers: String,
    /// Whether tokio was built with `--cfg tokio_unstable`.
    pub tokio_unstable: bool,
    #[serde(rename = "contests")]
    pub case_results: Vec<CaseResult>,
}

/// One case and the result of each contender in it.
#[derive(Serialize, Deserialize)]
pub struct CaseResult {
    pub case: Case,
    #[serde(rename = "about")]
    pub description: String,
    pub columns: Vec<Column>,
    pub entries: Vec<ContenderResult>,
}

#[derive(Serialize, Deserialize)]
pub struct Column {
    pub key: String,
    pub label: String,
    pub ranked: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ContenderResult {
    pub contender: String,
    pub class: Class,
    pub role: Role,
    pub samples: Vec<Sample>,
    /// The error message of a run that produced no sample.
    pub failure: Option<String>,
}

/// A comparison of the medians of a shardwheel contender and one competitor.
pub struct Ratio<'a> {
    pub column: &'a Column,
    pub ours: &'a ContenderResult,
    pub competitor: &'a ContenderResult,
    pub comparison: Comparison,
}

/// The competitor's value divided by shardwheel's. Above 1, shardwheel is better.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparison {
    /// The two value ranges overlap. Reports print this as "level".
    WithinNoise,
    Factor(f64),
    /// A lower bound: shardwheel's range includes zero, so the top of that range is the divisor.
    AtLeast(f64),
}

impl Comparison {
    pub fn is_loss(self) -> bool {
        matches!(self, Self::Factor(ratio) if ratio < 1.0)
    }
}

/// The relative uncertainty assumed for a value from a single run without a noise estimate.
const SINGLE_RUN_SPREAD: f64 = 0.05;

impl Results {
    pub fn new(java: Option<&str>) -> Self {
        let cpu = process_stats::read_proc_field("/proc/cpuinfo", "model name");
        let cpu = cpu.unwrap_or_else(|| std::env::consts::ARCH.to_owned());
        let compilers = [read_command_output("rustc", "-V"), java.map(str::to_owned)];
        let system =
            read_command_output("uname", "-sr").unwrap_or_else(|| std::env::consts::OS.to_owned());
        Self {
            commands: vec![std::env::args().skip(1).collect()],
            machine: format!("{cpu}, {} cores, {system}", process_stats::count_cores()),
            compilers: compilers.into_iter().flatten().collect::<Vec<_>>().join(", "),
            tokio_unstable: cfg!(tokio_unstable),
            case_results: Vec::new(),
        }
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_string_pretty(self)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Merges the files at `paths`. A case in a later file replaces the whole earlier case, so that
    /// no ratio compares values from different runs.
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let read = |path: &PathBuf| {
            let parse = || anyhow::Ok(serde_json::from_str::<Self>(&fs::read_to_string(path)?)?);
            parse().with_context(|| format!("cannot read results from {}", path.display()))
        };
        let (first, rest) = paths.split_first().context("--from needs at least one path")?;
        let mut all = read(first)?;
        for path in rest {
            let later = read(path)?;
            ensure!(later.machine == all.machine, "{} is from another machine", path.display());
            all.commands.extend(later.commands);
            later.case_results.into_iter().for_each(|case_result| all.insert_case(case_result));
        }
        Ok(all)
    }

    /// Inserts or replaces a case. A workload's cases stay adjacent, sorted by threads, then
    /// timers.
    fn insert_case(&mut self, new: CaseResult) {
        let workload = new.case.workload.clone();
        let parameter_pair =
            |case_result: &CaseResult| (case_result.case.threads, case_result.case.timers);
        let is_same_workload = |old: &CaseResult| old.case.workload == workload;
        let start =
            self.case_results.iter().position(is_same_workload).unwrap_or(self.case_results.len());
        self.case_results
            .retain(|old| !is_same_workload(old) || parameter_pair(old) != parameter_pair(&new));
        let before = self
            .case_results
            .iter()
            .filter(|old| is_same_workload(old) && parameter_pair(old) < parameter_pair(&new));
        self.case_results.insert(start + before.count(), new);
    }

    pub fn group_by_workload(&self) -> impl Iterator<Item = &[CaseResult]> {
        self.case_results.chunk_by(|a, b| a.case.workload == b.case.workload)
    }

    /// Returns one line for each case in which a shardwheel contender crashed or failed a check.
    pub fn list_shardwheel_failures(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for CaseResult { case, entries, .. } in &self.case_results {
            for entry in entries.iter().filter(|entry| entry.role == Role::Ours) {
                let name = &entry.contender;
                let line = |failure| {
                    format!("{name} in {}, {}: {failure}", case.workload, case.format_parameters())
                };
                lines.extend(entry.describe_failure().map(line));
            }
        }
        lines
    }
}

fn read_command_output(program: &str, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

impl CaseResult {
    pub fn new(planned: &PlannedCase) -> Self {
        let column = |metric: &Metric, ranked| Column {
            key: metric.key.to_owned(),
            label: metric.label.to_owned(),
            ranked,
        };
        let ranked = planned.workload.ranked.iter().map(|metric| column(metric, true));
        let unranked = planned.workload.unranked.iter().map(|metric| column(metric, false));
        let entries = planned.contenders.iter().map(|contender| ContenderResult {
            contender: contender.name.to_owned(),
            class: contender.class,
            role: contender.role,
            samples: Vec::new(),
            failure: None,
        });
        Self {
            case: planned.case.clone(),
            description: planned.workload.description.to_owned(),
            columns: ranked.chain(unranked).collect(),
            entries: entries.collect(),
        }
    }

    pub fn ranked_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.ranked)
    }

    pub fn with_role(&self, role: Role, class: Class) -> impl Iterator<Item = &ContenderResult> {
        self.entries.iter().filter(move |entry| entry.role == role && entry.class == class)
    }

    /// Returns the peer with the lowest median. Peers that failed a check are included, because
    /// excluding them would favor shardwheel.
    pub fn find_best_peer(&self, class: Class, column: &Column) -> Option<&ContenderResult> {
        let peers = self.with_role(Role::Peer, class);
        let measured = peers.filter_map(|peer| Some((peer, peer.median(column)?)));
        measured.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(peer, _)| peer)
    }

    /// Compares each shardwheel contender with the best peer and the references of its class, in
    /// each ranked column.
    pub fn compute_ratios(&self) -> Vec<Ratio<'_>> {
        let mut ratios = Vec::new();
        for ours in self.entries.iter().filter(|entry| entry.role == Role::Ours) {
            for column in self.ranked_columns() {
                let references = self.with_role(Role::Reference, ours.class);
                for competitor in
                    self.find_best_peer(ours.class, column).into_iter().chain(references)
                {
                    let comparison = ours.compare_with(competitor, column);
                    ratios.extend(comparison.map(|comparison| Ratio {
                        column,
                        ours,
                        competitor,
                        comparison,
                    }));
                }
            }
        }
        ratios
    }
}

impl ContenderResult {
    /// The value from each run, in ascending order.
    pub fn sorted_values(&self, column: &Column) -> Vec<f64> {
        let values = self.samples.iter().filter_map(|sample| sample.values.get(&column.key));
        let mut values: Vec<f64> = values.copied().collect();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median(&self, column: &Column) -> Option<f64> {
        let values = self.sorted_values(column);
        let last = values.len().checked_sub(1)?;
        Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
    }

    /// The minimum and maximum over all runs, each widened by the noise.
    pub fn value_range(&self, column: &Column) -> Option<(f64, f64)> {
        let values = self.sorted_values(column);
        let (min, max) = (*values.first()?, *values.last()?);
        let noises = self.samples.iter().filter_map(|sample| sample.noise.get(&column.key));
        let assumed = if values.len() == 1 { min.abs() * SINGLE_RUN_SPREAD } else { 0.0 };
        let noise = noises.copied().reduce(f64::max).unwrap_or(assumed);
        Some((min - noise, max + noise))
    }

    pub fn compare_with(&self, competitor: &Self, column: &Column) -> Option<Comparison> {
        let ((min, max), other_range) =
            (self.value_range(column)?, competitor.value_range(column)?);
        let other_median = competitor.median(column)?.max(0.0);
        Some(if min <= other_range.1 && other_range.0 <= max {
            Comparison::WithinNoise
        } else if min <= 0.0 {
            // The true cost is not negative, so the upper bound is at least half the range's width.
            Comparison::AtLeast(other_median / max.max((max - min) / 2.0))
        } else {
            Comparison::Factor(other_median / self.median(column)?)
        })
    }

    /// Returns the process failure if there was one, or else the faults of the worst run.
    pub fn describe_failure(&self) -> Option<String> {
        let faults = self.samples.iter().map(|sample| sample.faults).filter(|faults| faults.any());
        let worst = faults.max_by_key(|faults| (faults.lost, faults.doubled, faults.early));
        self.failure.clone().or(worst.map(|faults| faults.to_string()))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::case::Faults;

    pub fn build_example_results() -> Results {
        let metric = Metric::new("wall_ns", "ns per op");
        let entry = |name: &str, class, role, values: &[f64]| ContenderResult {
            contender: name.to_owned(),
            class,
            role,
            samples: values.iter().map(|&ns| Sample::default().with(metric, ns)).collect(),
            failure: None,
        };
        let case_result = CaseResult {
            case: Case::new_small(),
            description: "An example.".into(),
            columns: vec![Column {
                key: metric.key.into(),
                label: metric.label.into(),
                ranked: true,
            }],
            entries: vec![
                entry("ours", Class::OneThread, Role::Ours, &[9.0, 25.0, 10.0]),
                entry("a|<b>", Class::OneThread, Role::Peer, &[80.0]),
                entry("fast", Class::OneThread, Role::Peer, &[30.0, 50.0]),
                entry("crashed", Class::OneThread, Role::Peer, &[]),
                entry("heap", Class::OneThread, Role::Reference, &[5.0]),
                entry("sweep", Class::OneThread, Role::Unranked, &[1.0]),
                entry("other class", Class::ThreadSafe, Role::Peer, &[2.0]),
            ],
        };
        let (machine, compilers) = ("a machine".into(), "a compiler".into());
        Results {
            commands: vec![vec![]],
            machine,
            compilers,
            tokio_unstable: false,
            case_results: vec![case_result],
        }
    }

    #[test]
    fn compute_ratios_uses_best_peer_of_class_and_references() {
        let results = build_example_results();
        let ratios = results.case_results[0].compute_ratios();
        let ratios: Vec<_> =
            ratios.iter().map(|r| (r.competitor.contender.as_str(), r.comparison)).collect();
        assert_eq!(ratios, [("fast", Comparison::Factor(4.0)), ("heap", Comparison::Factor(0.5))]);
    }

    #[test]
    fn compare_with_noise_gives_tie_or_lower_bound() {
        let compare = |noise| {
            let mut case_result = build_example_results().case_results.remove(0);
            let metric = Metric::new("wall_ns", "");
            case_result.entries[0].samples =
                vec![Sample::default().with(metric, 5.0).with_noise(metric, noise)];
            case_result.compute_ratios()[0].comparison
        };
        assert_eq!(compare(1.0), Comparison::Factor(8.0));
        assert_eq!(compare(15.0), Comparison::AtLeast(2.0));
        assert_eq!(compare(26.0), Comparison::WithinNoise);
    }

    #[test]
    fn list_shardwheel_failures_ignores_peer_faults() {
        let mut results = build_example_results();
        let early = Faults { early: 2, ..Faults::default() };
        results.case_results[0].entries[1].samples[0].faults = early;
        assert!(results.list_shardwheel_failures().is_empty());
        results.case_results[0].entries[0].samples[2].faults = early;
        assert_eq!(results.list_shardwheel_failures(), ["ours in test, 1k timers: 2 early"]);
    }

    #[test]
    fn insert_case_replaces_equal_case_and_groups_by_workload() {
        let mut results = build_example_results();
        for (workload, timers) in [("other", 5), ("test", 10), ("test", 1_000)] {
            let mut case_result = build_example_results().case_results.remove(0);
            (case_result.case.workload, case_result.case.timers) = (workload.into(), timers);
            results.insert_case(case_result);
        }
        let sizes: Vec<_> =
            results.case_results.iter().map(|case_result| case_result.case.timers).collect();
        assert_eq!(sizes, [10, 1_000, 5]);
    }
}

//! The summary tables of the README and `docs/performance.md`, with one row per operation and one
//! column per timer count.

use std::collections::BTreeSet;

use super::format::{format_comparison, format_value};
use super::tables::Style;
use crate::case::format_count;
use crate::contenders::Role;
use crate::results::{CaseResult, Column, Comparison, Ratio, Results};

#[derive(Clone, Copy)]
pub struct SummaryRow {
    /// Markdown.
    pub label: &'static str,
    workload: &'static str,
    contender: &'static str,
    threads: u32,
    /// The index into the workload's metrics.
    metric: usize,
    unit: &'static str,
    /// The contender to compare with. `None` selects the best peer.
    competitor: Option<&'static str>,
}

const fn new_row(
    label: &'static str,
    workload: &'static str,
    contender: &'static str,
) -> SummaryRow {
    SummaryRow { label, workload, contender, threads: 1, metric: 0, unit: "ns", competitor: None }
}

const TASK_TIMEOUT: SummaryRow =
    new_row("tokio task: `timeout` around each read", "task-timeout", "time");
const TASK_RESET: SummaryRow =
    new_row("tokio task: a `Sleep` reset in `select!`", "task-reset", "time");
const KEEPALIVE: SummaryRow = new_row("tokio task: `Keepalive`", "task-reset", "Keepalive");
const BEAT_PREFETCH: SummaryRow =
    new_row("Event loop: `beat`, with `prefetch`", "loop-reset", "beat-prefetch");
const TOUCH: SummaryRow = new_row("Event loop: `TimerMap::touch`", "loop-map", "TimerMap");
const RESET: SummaryRow = new_row("Tight loop: reset", "reset", "Timers");
const RPC: SummaryRow = new_row("Tight loop: cancel and schedule", "rpc", "Timers");
const RPC_PREFETCH: SummaryRow =
    new_row("Tight loop: the same, with `prefetch`", "rpc-prefetch", "Timers");
const LATENESS: SummaryRow =
    new_row("p99 lateness, at a 1 ms tick", "lateness", "Timers").with_unit("ms");
const BYTES: SummaryRow = new_row("Memory for each timer", "memory", "Timers").with_unit("bytes");

pub const HEADLINE: &[SummaryRow] = &[
    TASK_TIMEOUT,
    TASK_TIMEOUT.with_two_threads("tokio task: the same, on two workers"),
    TASK_RESET,
    KEEPALIVE,
    BEAT_PREFETCH,
    TOUCH,
    RESET,
    RPC,
    RPC_PREFETCH,
    LATENESS,
    BYTES,
];

#[rustfmt::skip]
const TABLES: &[(&str, &[SummaryRow])] = &[
    ("headline", HEADLINE),
    ("tasks", &[
        TASK_TIMEOUT.with_label("`timeout` around each read"),
        TASK_TIMEOUT.with_two_threads("The same, on two workers"),
        TASK_RESET.with_label("`Sleep::reset_after` in a `select!`"),
        TASK_RESET.with_two_threads("The same, on two workers"),
        TASK_RESET.with_label("On one worker, against a hand-written timestamp").with_competitor("timestamp"),
        KEEPALIVE.with_label("`Keepalive`"),
        new_row("`IdleStream`", "task-reset", "IdleStream"),
    ]),
    ("event-loop", &[
        new_row("`beat`", "loop-reset", "beat"),
        BEAT_PREFETCH.with_label("`beat`, with `prefetch`"),
        new_row("`beat_many`", "loop-reset", "beat-many"),
        new_row("`beat`, under a watch's own policy", "loop-reset", "beat-own-policy"),
        new_row("`Timers::reset_at`", "loop-reset", "Timers"),
        new_row("`Timers::reset_at`, with `prefetch`", "loop-reset", "Timers-prefetch"),
        new_row("`Wheel::reset_at`, with `prefetch`", "loop-reset", "Wheel-prefetch"),
        new_row("`IdleReaper::touch`", "loop-reset", "IdleReaper"),
        new_row("Reference: a timestamp in the connection", "loop-reset", "timestamp"),
        TOUCH.with_label("`TimerMap::touch`"),
        new_row("`TimerMap::touch_many`", "loop-map", "TimerMap-many"),
        new_row("Reference: a timestamp in a `DashMap`", "loop-map", "dashmap-timestamp"),
    ]),
    ("tight-loops", &[
        RESET.with_label("Reset"),
        RESET.with_two_threads("Reset, from two threads"),
        new_row("Reset, 64 at a time", "reset-many", "Timers"),
        RPC.with_label("Cancel and schedule"),
        RPC.with_two_threads("The same, from two threads"),
        RPC_PREFETCH.with_label("Cancel and schedule, with `prefetch`"),
        new_row("The same, with mixed timeouts", "rpc-prefetch-mixed", "Timers"),
        new_row("`Scheduler`: cancel and add a job", "job", "Scheduler"),
        new_row("Drop a `timeout`, and make and arm another", "timeout", "time"),
        new_row("The same, oldest first", "timeout-in-order", "time"),
    ]),
    ("age", &[
        new_row("Reset", "age-reset", "Timers").with_competitor("fresh"),
        new_row("Reset, with 2,000 idle threads", "age-reset-threads", "Timers").with_competitor("fresh"),
        new_row("Cancel and schedule", "age-rpc", "Timers").with_competitor("fresh"),
        new_row("Cancel and schedule, with 2,000 idle threads", "age-rpc-threads", "Timers").with_competitor("fresh"),
    ]),
    ("one-thread", &[
        new_row("`Wheel`: heartbeats", "heartbeat", "Wheel"),
        new_row("`Wheel`: cancel and schedule", "local-rpc", "Wheel"),
        new_row("`Wheel`: the same, with mixed timeouts", "local-rpc-mixed", "Wheel"),
        new_row("`Wheel`: schedule and fire", "expire", "Wheel"),
        new_row("`Wheel`: longest pause in a burst", "burst", "Wheel").with_unit("ms"),
        new_row("`DelayQueue`: remove and insert", "queue-rpc", "DelayQueue"),
        new_row("`DelayQueue`: insert and expire", "queue-expire", "DelayQueue"),
    ]),
    ("firing", &[
        LATENESS,
        new_row("CPU for each fired timer, one shard", "lateness", "Timers-1-shard").with_metric(1),
        new_row("The same, a shard on each core", "lateness", "Timers").with_metric(1),
        new_row("CPU for a tokio task that sleeps and wakes", "sleep-tasks", "time"),
    ]),
    ("memory", &[
        BYTES.with_label("`Timers`, with a `u64` value"),
        new_row("`Wheel`, with a `u64` value", "local-memory", "Wheel").with_unit("bytes"),
        new_row("A `Sleep` with its timer", "sleep-memory", "time").with_unit("bytes"),
        new_row("`Heartbeats`, for each watch", "watch-memory", "Heartbeats").with_unit("bytes"),
        new_row("`IdleReaper`, for each token", "watch-memory", "IdleReaper").with_unit("bytes"),
        new_row("`TimerMap<u64, u64>`, for each entry", "map-memory", "TimerMap").with_unit("bytes"),
    ]),
];

impl SummaryRow {
    const fn with_label(self, label: &'static str) -> Self {
        Self { label, ..self }
    }

    const fn with_two_threads(self, label: &'static str) -> Self {
        Self { label, threads: 2, ..self }
    }

    const fn with_metric(self, metric: usize) -> Self {
        Self { metric, ..self }
    }

    const fn with_unit(self, unit: &'static str) -> Self {
        Self { unit, ..self }
    }

    const fn with_competitor(self, competitor: &'static str) -> Self {
        Self { competitor: Some(competitor), ..self }
    }

    fn filter_cases<'a>(&self, results: &'a Results) -> impl Iterator<Item = &'a CaseResult> {
        let case_results = results.case_results.iter();
        case_results.filter(|CaseResult { case, .. }| {
            case.workload == self.workload && case.threads == self.threads
        })
    }

    pub fn find_case<'a>(&self, results: &'a Results, timers: u32) -> Option<&'a CaseResult> {
        self.filter_cases(results).find(|case_result| case_result.case.timers == timers)
    }

    fn get_column<'a>(&self, case_result: &'a CaseResult) -> &'a Column {
        &case_result.columns[self.metric]
    }

    pub fn find_ratio<'a>(&self, case_result: &'a CaseResult) -> Option<Ratio<'a>> {
        case_result.compute_ratios().into_iter().find(
            |Ratio { ours, competitor, column, .. }| {
                let is_competitor = self
                    .competitor
                    .map_or(competitor.role == Role::Peer, |name| competitor.contender == name);
                is_competitor
                    && ours.contender == self.contender
                    && column.key == self.get_column(case_result).key
            },
        )
    }

    fn format_cell(&self, case_result: &CaseResult) -> Option<String> {
        let entry = case_result.entries.iter().find(|entry| entry.contender == self.contender)?;
        let column = self.get_column(case_result);
        let value_text =
            entry.median(column).zip(entry.value_range(column)).map(|(median, (min, max))| {
                if min < 0.0 {
                    format!("under {} {}", format_value(max.max((max - min) / 2.0)), self.unit)
                } else {
                    format!("{} {}", format_value(median), self.unit)
                }
            });
        let comparison = self.find_ratio(case_result).map(|ratio| {
            let with = if ratio.comparison == Comparison::WithinNoise { " with" } else { "" };
            format!("{}{with} {}", format_comparison(ratio.comparison), ratio.competitor.contender)
        });
        let parts: Vec<_> =
            [value_text, comparison, entry.describe_failure()].into_iter().flatten().collect();
        Some(Style::Markdown.escape(&parts.join(", ")))
    }
}

/// Formats the table called `name`, or returns `None` if [`TABLES`] has no such entry.
pub fn format_table(name: &str, results: &Results) -> Option<String> {
    let (_, rows) = TABLES.iter().find(|(known, _)| *known == name)?;
    let case_results = rows.iter().flat_map(|row| row.filter_cases(results));
    let mut sizes: BTreeSet<_> = case_results.map(|case_result| case_result.case.timers).collect();
    if name == "headline" {
        sizes.retain(|&timers| timers >= 10_000);
    }
    let line = |first: &str, cell: &dyn Fn(u32) -> String| {
        sizes
            .iter()
            .fold(format!("| {first} |"), |line, &timers| format!("{line} {} |", cell(timers)))
    };
    let mut lines = vec![
        line("", &|timers| format!("{} timers", format_count(timers))),
        format!("|{}", "---|".repeat(sizes.len() + 1)),
    ];
    lines.extend(rows.iter().map(|row| {
        let cell = |timers| {
            row.find_case(results, timers).and_then(|case_result| row.format_cell(case_result))
        };
        line(row.label, &|timers| cell(timers).unwrap_or_default())
    }));
    Some(lines.join("\n"))
}

/// Formats a paragraph that lists every case in which a peer beats shardwheel by more than the
/// noise.
pub fn format_losses(results: &Results) -> String {
    let mut losses = Vec::new();
    for case_result in &results.case_results {
        for Ratio { ours, competitor, column, comparison } in case_result.compute_ratios() {
            if competitor.role == Role::Peer && comparison.is_loss() {
                let (case, ours, competitor) =
                    (&case_result.case, &ours.contender, &competitor.contender);
                let (workload, parameter_pair, ratio_text) =
                    (&case.workload, case.format_parameters(), format_comparison(comparison));
                let measure = if case_result.ranked_columns().count() > 1 {
                    format!(", {}", column.label)
                } else {
                    String::new()
                };
                losses.push(format!(
                    "{ours} in {workload} ({parameter_pair}{measure}), {ratio_text} {competitor}"
                ));
            }
        }
    }
    if losses.is_empty() {
        return "In this run no peer was ahead by more than the spreads.".to_owned();
    }
    Style::Markdown.escape(&format!("Behind a peer in this run: {}.", losses.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::build_example_results;
    use crate::workloads::build_catalog;

    #[test]
    fn build_catalog_covers_every_summary_row_by_default() {
        let catalog = build_catalog();
        for row in TABLES.iter().flat_map(|(_, rows)| *rows) {
            let workload = catalog.iter().find(|workload| workload.name == row.workload);
            let workload = workload.filter(|workload| workload.is_default).expect(row.label);
            assert!(
                workload.parameters.iter().any(|parameter_pair| parameter_pair.1 == row.threads),
                "{}",
                row.label
            );
            assert!(row.metric < workload.ranked.len(), "{}", row.label);
            for name in [row.contender].into_iter().chain(row.competitor) {
                assert!(
                    workload.contenders.iter().any(|contender| contender.name == name),
                    "{name}"
                );
                assert!(!workload.opt_in.contains(&name), "{name}");
            }
        }
    }

    #[test]
    fn format_cell_shows_tie_and_failure() {
        let mut case_result = build_example_results().case_results.remove(0);
        let row = new_row("", "test", "ours");
        assert_eq!(row.format_cell(&case_result).unwrap(), "10.0 ns, 4.0x fast");
        case_result.entries[0].samples[1].values.insert("wall_ns".into(), 31.0);
        case_result.entries[0].failure = Some("crashed".into());
        assert_eq!(row.format_cell(&case_result).unwrap(), "10.0 ns, level with fast, crashed");
    }
}

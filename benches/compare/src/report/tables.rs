//! The tables, for a terminal or for Markdown.

use comfy_table::{Table, presets};

use super::format::{format_comparison, format_value};
use crate::contenders::Role;
use crate::plan::PlannedCase;
use crate::results::{CaseResult, Column, ContenderResult, Results};

#[derive(Clone, Copy)]
pub enum Style {
    Terminal,
    Markdown,
}

impl Style {
    /// Escapes `text` so that it renders literally.
    pub fn escape(self, text: &str) -> String {
        let mut escaped = String::new();
        for character in text.chars() {
            if matches!(self, Self::Markdown) && r"\|<>[]*_`&".contains(character) {
                escaped.push('\\');
            }
            escaped.push(if character.is_control() { ' ' } else { character });
        }
        escaped
    }

    pub fn format_table<'a>(
        self,
        header: impl IntoIterator<Item = &'a str>,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> String {
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN);
        table.set_header(header.into_iter().map(|cell| self.escape(cell)));
        for row in rows {
            table.add_row(row.iter().map(|cell| self.escape(cell)));
        }
        table.to_string()
    }
}

pub fn format_plan_table(plan: &[PlannedCase]) -> String {
    let names = |planned: &PlannedCase| {
        Vec::from_iter(planned.contenders.iter().map(|contender| contender.name))
    };
    let have_same_contenders = |a: &PlannedCase, b: &PlannedCase| {
        a.workload.name == b.workload.name && names(a) == names(b)
    };
    let rows = plan.chunk_by(have_same_contenders).map(|plan| {
        let parameters: Vec<_> =
            plan.iter().map(|planned| planned.case.format_parameters()).collect();
        vec![plan[0].workload.name.to_owned(), parameters.join("; "), names(&plan[0]).join(",")]
    });
    Style::Terminal.format_table(["workload", "cases", "contenders"], rows)
}

/// Formats the measurements of every contender in one case.
pub fn format_case_table(case_result: &CaseResult, style: Style) -> String {
    let labels = case_result.columns.iter().map(|column| column.label.as_str());
    let header = ["contender"].into_iter().chain(labels).chain(["runs", "checks"]);
    let rows = case_result.entries.iter().map(|entry| {
        let mut row = vec![entry.contender.clone()];
        row.extend(case_result.columns.iter().map(|column| format_cell(entry, column)));
        row.push(entry.samples.len().to_string());
        row.push(entry.describe_failure().unwrap_or_else(|| "ok".to_owned()));
        row
    });
    style.format_table(header, rows)
}

pub fn format_ratio_table(results: &Results, style: Style) -> Option<String> {
    let name = |entry: &ContenderResult| {
        let role = if entry.role == Role::Reference { " (reference)" } else { "" };
        let failure =
            entry.describe_failure().map(|failure| format!(" ({failure})")).unwrap_or_default();
        format!("{}{role}{failure}", entry.contender)
    };
    let mut rows = Vec::new();
    for case_result in &results.case_results {
        rows.extend(case_result.compute_ratios().iter().map(|ratio| {
            vec![
                case_result.case.workload.clone(),
                case_result.case.format_parameters(),
                ratio.column.label.clone(),
                name(ratio.ours),
                format_cell(ratio.ours, ratio.column),
                name(ratio.competitor),
                format_cell(ratio.competitor, ratio.column),
                format_comparison(ratio.comparison),
            ]
        }));
    }
    let header = ["workload", "case", "measure", "ours", "figure", "competitor", "figure", "ratio"];
    (!rows.is_empty()).then(|| style.format_table(header, rows))
}

fn format_cell(entry: &ContenderResult, column: &Column) -> String {
    let (Some(median), Some((min, max))) = (entry.median(column), entry.value_range(column)) else {
        return "-".to_owned();
    };
    let has_noise = entry.samples.iter().any(|sample| sample.noise.contains_key(&column.key));
    if has_noise || entry.samples.len() > 1 {
        format!("{} ±{}", format_value(median), format_value((max - min) / 2.0))
    } else {
        format_value(median)
    }
}

//! Bar charts: one for each workload, and one of the headline ratios.

use std::collections::BTreeMap;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::format::{format_comparison, format_value};
use super::summary;
use crate::contenders::{Class, Role};
use crate::results::{CaseResult, Column, Comparison, Results};

/// SVG text by chart name.
pub type Charts = BTreeMap<String, String>;

pub const RATIOS: &str = "ratios";
/// The size that the chart of ratios is drawn for.
const HEADLINE_TIMERS: u32 = 1_000_000;

const WIDTH: u32 = 900;
const ROW_HEIGHT: u32 = 22;
const TITLE_HEIGHT: u32 = 40;
const SHARDWHEEL_COLOR: RGBColor = RGBColor(0x1f, 0x6f, 0xd0);
const PEER_COLOR: RGBColor = RGBColor(0x8a, 0x93, 0x9e);
const UNRANKED_COLOR: RGBColor = RGBColor(0xd0, 0xd5, 0xdb);
const LOSS_COLOR: RGBColor = RGBColor(0xd9, 0x73, 0x1a);
const TEXT_COLOR: RGBColor = RGBColor(0x24, 0x29, 0x2f);

struct Panel {
    title: String,
    bars: Vec<Bar>,
    /// The value at which to draw a vertical line.
    reference_line: Option<f64>,
}

struct Bar {
    name: String,
    value: f64,
    label: String,
    color: RGBColor,
}

pub fn file_name(chart: &str) -> String {
    chart.replace(|character: char| !character.is_ascii_alphanumeric(), "-") + ".svg"
}

pub fn draw_charts(results: &Results) -> Result<Charts> {
    let mut charts = Charts::new();
    let mut add = |name: &str, mut panels: Vec<Panel>, columns| {
        panels.retain(|panel| !panel.bars.is_empty());
        if !panels.is_empty() {
            charts.insert(name.to_owned(), render(&panels, columns)?);
        }
        anyhow::Ok(())
    };
    add(RATIOS, vec![build_ratio_panel(results)], 1)?;
    for case_results in results.group_by_workload() {
        let panels = case_results.iter().flat_map(|case_result| {
            // A workload with a single case has space for a second metric's panel.
            let count = if case_results.len() == 1 && case_result.ranked_columns().count() != 1 {
                2
            } else {
                1
            };
            case_result
                .columns
                .iter()
                .take(count)
                .map(|column| build_case_panel(case_result, column))
        });
        add(&case_results[0].case.workload, panels.collect(), 2)?;
    }
    Ok(charts)
}

fn build_case_panel(case_result: &CaseResult, column: &Column) -> Panel {
    let has_both_classes =
        case_result.entries.array_windows().any(|[one, next]| one.class != next.class);
    let bars = case_result.entries.iter().filter(|entry| entry.role != Role::Control).filter_map(
        |entry| {
            let value = entry.median(column)?;
            let needs_class_label =
                has_both_classes && entry.class == Class::ThreadSafe && entry.role == Role::Ours;
            let class = if needs_class_label { " (thread-safe)" } else { "" };
            let failure =
                entry.describe_failure().map(|failure| format!(" ({failure})")).unwrap_or_default();
            let color = match entry.role {
                Role::Ours => SHARDWHEEL_COLOR,
                Role::Peer | Role::Reference => PEER_COLOR,
                Role::Unranked | Role::Control => UNRANKED_COLOR,
            };
            let name = format!("{}{class}", entry.contender);
            Some(Bar { name, value: value.max(0.0), label: format_value(value) + &failure, color })
        },
    );
    let mut bars: Vec<_> = bars.collect();
    bars.sort_by(|a, b| a.value.total_cmp(&b.value));
    let title = format!(
        "{}, {}: {}",
        case_result.case.workload,
        case_result.case.format_parameters(),
        column.label
    );
    Panel { title, bars, reference_line: None }
}

fn build_ratio_panel(results: &Results) -> Panel {
    let bars = summary::HEADLINE.iter().filter_map(|row| {
        let ratio = row.find_ratio(row.find_case(results, HEADLINE_TIMERS)?)?;
        let (value, color) = match ratio.comparison {
            Comparison::WithinNoise => (1.0, PEER_COLOR),
            Comparison::Factor(ratio) if ratio < 1.0 => (ratio, LOSS_COLOR),
            Comparison::Factor(ratio) | Comparison::AtLeast(ratio) => (ratio, SHARDWHEEL_COLOR),
        };
        let label =
            format!("{} ({})", format_comparison(ratio.comparison), ratio.competitor.contender);
        Some(Bar { name: row.label.replace('`', ""), value, label, color })
    });
    let bars = bars.collect();
    let title = "Times better than the best peer, at 1M timers (the line is 1x)".to_owned();
    Panel { title, bars, reference_line: Some(1.0) }
}

fn render(panels: &[Panel], columns: usize) -> Result<String> {
    let columns = columns.min(panels.len());
    let rows = panels.len().div_ceil(columns);
    let max_bar_count = panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0) as u32;
    let height = (TITLE_HEIGHT + ROW_HEIGHT * (max_bar_count + 1)) * rows as u32;
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        root.fill(&WHITE)?;
        for (area, panel) in root.split_evenly((rows, columns)).iter().zip(panels) {
            draw_panel(area, panel, max_bar_count)?;
        }
        root.present()?;
    }
    Ok(svg)
}

fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel, rows: u32) -> Result<()> {
    let font = |size: u32, anchor| {
        ("sans-serif", size).into_font().color(&TEXT_COLOR).pos(Pos::new(anchor, VPos::Center))
    };
    let widest = |text: fn(&Bar) -> &String| {
        let widths = panel.bars.iter().map(|bar| text(bar).chars().count() as u32 * 7);
        (widths.max().unwrap_or(0) + 20).min(area.dim_in_pixel().0 * 2 / 5)
    };
    area.draw_text(&panel.title, &font(17, HPos::Left), (12, TITLE_HEIGHT as i32 / 2))?;

    let end = compute_axis_end(panel);
    let mut chart = ChartBuilder::on(area)
        .margin_top(TITLE_HEIGHT)
        .margin_bottom(ROW_HEIGHT)
        .margin_left(widest(|bar| &bar.name))
        .margin_right(widest(|bar| &bar.label))
        .build_cartesian_2d(0.0..end, f64::from(rows)..0.0)?;
    if let Some(at) = panel.reference_line {
        let line = vec![(at, 0.0), (at, f64::from(rows))];
        chart.draw_series([PathElement::new(line, PEER_COLOR)])?;
    }
    for (row, bar) in (0u32..).zip(&panel.bars) {
        let (top, length) = (f64::from(row), bar.value.min(end));
        let label = if bar.value > end { format!("» {}", bar.label) } else { bar.label.clone() };
        let text = |text: String, at: f64, offset: i32, anchor| {
            EmptyElement::at((at, top + 0.5)) + Text::new(text, (offset, 0), font(14, anchor))
        };
        let corners = [(0.0, top + 0.15), (length, top + 0.85)];
        chart.draw_series([Rectangle::new(corners, bar.color.filled())])?;
        chart.draw_series([
            text(bar.name.clone(), 0.0, -8, HPos::Right),
            text(label, length.max(panel.reference_line.unwrap_or(0.0)), 6, HPos::Left),
        ])?;
    }
    Ok(())
}

/// Limits the axis to six times the median bar, so that short bars stay readable. Longer bars are
/// truncated and marked "»".
fn compute_axis_end(panel: &Panel) -> f64 {
    let mut values: Vec<f64> = panel.bars.iter().map(|bar| bar.value).collect();
    values.sort_by(f64::total_cmp);
    let (middle, longest) = (values[values.len() / 2], values[values.len() - 1]);
    let end = if middle > 0.0 { longest.min(middle * 6.0) } else { longest };
    end.max(panel.reference_line.unwrap_or(f64::EPSILON))
}

//! Results as text, Markdown and charts.

mod charts;
mod format;
mod summary;
mod tables;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::results::Results;
use charts::Charts;
pub use tables::format_plan_table;
use tables::{Style, format_case_table, format_ratio_table};

/// A block's opening marker is this prefix, the block's name and [`NAME_END`].
const BLOCK_START: &str = "<!-- compare:";
const NAME_END: &str = " -->";
const BLOCK_END: &str = "<!-- compare:end -->";

pub fn format_terminal(results: &Results) -> String {
    let mut parts = Vec::new();
    for case_result in &results.case_results {
        let table = format_case_table(case_result, Style::Terminal);
        parts.push(format!(
            "{}, {}\n{table}",
            case_result.case.workload,
            case_result.case.format_parameters()
        ));
    }
    parts.extend(format_ratio_table(results, Style::Terminal));
    parts.join("\n\n")
}

/// Writes `results.md` and `charts/` into `directory`.
pub fn write_page(results: &Results, directory: &Path) -> Result<()> {
    let page = format!("{BLOCK_START}all{NAME_END}{BLOCK_END}\n");
    publish_page(results, &directory.join("results.md"), &page)
}

/// Fills the blocks of `page`, and writes the charts that they show into `charts/` beside it.
pub fn insert_page(results: &Results, page: &Path) -> Result<()> {
    publish_page(results, page, &read_page(page)?)
}

/// Returns an error if [`insert_page`] could not fill `page`. Called before any measurement.
pub fn check_page(page: &Path) -> Result<()> {
    let filled = fill(&read_page(page)?, &Results::new(None), &Charts::new());
    filled.map(drop).with_context(|| format!("cannot fill {}", page.display()))
}

fn read_page(page: &Path) -> Result<String> {
    fs::read_to_string(page).with_context(|| format!("cannot read {}", page.display()))
}

fn publish_page(results: &Results, page: &Path, template: &str) -> Result<()> {
    let write = || {
        let charts = charts::draw_charts(results)?;
        let text = fill(template, results, &charts)?;
        let directory = page.with_file_name("charts");
        for (name, svg) in charts.iter().filter(|(name, _)| text.contains(&format_image(name))) {
            fs::create_dir_all(&directory)?;
            fs::write(directory.join(charts::file_name(name)), svg)?;
        }
        anyhow::Ok(fs::write(page, text)?)
    };
    write().with_context(|| format!("cannot write {} and its charts", page.display()))
}

/// Returns `page` with the contents of each block regenerated.
fn fill(page: &str, results: &Results, charts: &Charts) -> Result<String> {
    anyhow::ensure!(
        page.contains(BLOCK_START),
        "the page has no {BLOCK_START}NAME{NAME_END} marker"
    );
    let (mut filled, mut rest) = (String::new(), page);
    while let Some((before, block)) = rest.split_once(BLOCK_START) {
        let (name, block) =
            block.split_once(NAME_END).context("a block marker has no closing `-->`")?;
        let (_, after) = block
            .split_once(BLOCK_END)
            .filter(|(old, _)| !old.contains(BLOCK_START))
            .with_context(|| format!("block {name:?} has no {BLOCK_END}"))?;
        let text = match (name, name.strip_prefix("chart ")) {
            (_, Some(chart)) if charts.contains_key(chart) => format_image(chart),
            (_, Some(_)) => String::new(),
            ("all", _) => format_markdown(results, charts),
            ("setup", _) => format_setup(results),
            ("losses", _) => summary::format_losses(results),
            _ => summary::format_table(name, results)
                .with_context(|| format!("unknown block name {name:?}"))?,
        };
        filled += &format!("{before}{BLOCK_START}{name}{NAME_END}\n{text}\n{BLOCK_END}");
        rest = after;
    }
    Ok(filled + rest)
}

fn format_image(chart: &str) -> String {
    format!("![Chart: {}](charts/{})", Style::Markdown.escape(chart), charts::file_name(chart))
}

fn format_setup(results: &Results) -> String {
    let flags = if results.tokio_unstable { "RUSTFLAGS='--cfg tokio_unstable' " } else { "" };
    let commands = results.commands.iter().map(|arguments| {
        let separator = if arguments.is_empty() { "" } else { " -- " };
        let arguments = arguments.join(" ").replace('\n', " ");
        format!("    {flags}cargo run --release -p shardwheel-compare{separator}{arguments}")
    });
    let [machine, compilers] =
        [&results.machine, &results.compilers].map(|text| Style::Markdown.escape(text));
    format!(
        "Measured on {machine}, with {compilers}:\n\n{}",
        commands.collect::<Vec<_>>().join("\n")
    )
}

fn format_markdown(results: &Results, charts: &Charts) -> String {
    let text = |text: &str| Style::Markdown.escape(text);
    let format_image = |name: &str| charts.contains_key(name).then(|| format_image(name));
    let mut parts = vec![
        "## Setup".to_owned(),
        format_setup(results),
        "Lower is better in every figure. Each is the median of its runs. ± is half their range, \
         or in a server workload the noise that the controls show."
            .to_owned(),
    ];
    if let Some(table) = format_ratio_table(results, Style::Markdown) {
        parts.push("## Ratios".to_owned());
        parts.push(
            "Each competitor is the best peer of the same class (one thread, or thread-safe) in the \
             same run, or else is marked as a reference. Below 1x, shardwheel loses. \
             Where the two spreads overlap, they are level."
                .to_owned(),
        );
        parts.extend(format_image(charts::RATIOS));
        parts.push(table);
    }
    for case_results in results.group_by_workload() {
        let workload = &case_results[0].case.workload;
        parts.extend([format!("## {}", text(workload)), text(&case_results[0].description)]);
        parts.extend(format_image(workload));
        for case_result in case_results {
            parts.push(format!("**{}**", case_result.case.format_parameters()));
            parts.push(format_case_table(case_result, Style::Markdown));
        }
    }
    parts.join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::build_example_results;

    #[test]
    fn format_markdown_and_draw_escape_names() {
        let results = build_example_results();
        let charts = charts::draw_charts(&results).unwrap();
        assert!(charts["test"].contains("a|&lt;b&gt;"));
        assert!(format_markdown(&results, &charts).contains(r"| a\|\<b\>"));
        assert_eq!(charts::file_name("../x y"), "---x-y.svg");
    }

    #[test]
    fn fill_replaces_only_block_contents() {
        let results = build_example_results();
        let fill = |page: &str| fill(page, &results, &charts::draw_charts(&results).unwrap());
        let page = |text| format!("a <!-- compare:chart test -->{text}<!-- compare:end --> z");
        let filled = fill(&page("old").repeat(2)).unwrap();
        assert_eq!(filled, page("\n![Chart: test](charts/test.svg)\n").repeat(2));
        assert_eq!(fill(&filled).unwrap(), filled);

        let unclosed = format!("<!-- compare:setup --> prose {}", page(""));
        for bad in ["no block", "<!-- compare:nonsense --><!-- compare:end -->", &unclosed] {
            assert!(fill(bad).is_err(), "{bad}");
        }
    }
}

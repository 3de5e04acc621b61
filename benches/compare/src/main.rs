//! Times shardwheel beside other timers. `README.md` describes the method.

mod aging;
mod case;
mod contenders;
mod jvm;
mod options;
mod plan;
mod prefetch;
mod process;
mod process_stats;
mod random;
mod report;
mod results;
mod runner;
mod server;
mod workloads;

use std::fs;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use options::Options;
use results::Results;

fn main() -> Result<()> {
    let options = Options::parse();
    let catalog = workloads::build_catalog();
    if let Some(request) = &options.measure {
        return process::serve_request(&catalog, request);
    }
    if options.list {
        println!("{}", report::format_plan_table(&plan::select_cases(&catalog, &options)?));
        return Ok(());
    }

    options.into.iter().try_for_each(|page| report::check_page(page))?;
    fs::create_dir_all(&options.out)
        .with_context(|| format!("cannot create {}", options.out.display()))?;
    let results = if options.from.is_empty() {
        runner::run(plan::select_cases(&catalog, &options)?, &options)?
    } else {
        Results::load(&options.from)?
    };
    println!("{}", report::format_terminal(&results));
    report::write_page(&results, &options.out)?;
    eprintln!("Markdown and charts are in {}", options.out.display());
    for page in &options.into {
        report::insert_page(&results, page)?;
    }

    let failures = results.list_shardwheel_failures();
    ensure!(failures.is_empty(), "shardwheel failed its checks:\n{}", failures.join("\n"));
    Ok(())
}

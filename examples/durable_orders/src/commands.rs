//! The command interpreter: one command per line. Each response is printed after its transaction
//! commits.

use std::io::BufRead;

use crate::service::OrderService;
use crate::store::{OrderId, Result};

/// Executes commands until `input` ends or a command fails.
pub fn serve_commands(service: &OrderService, input: impl BufRead) -> Result<()> {
    for (line_number, line) in (1..).zip(input.lines()) {
        let line = line.map_err(|error| format!("line {line_number}: {error}"))?;
        execute_command(service, &line)
            .map_err(|error| format!("line {line_number}, {line:?}: {error}"))?;
    }
    Ok(())
}

fn execute_command(service: &OrderService, line: &str) -> Result<()> {
    let line = line.trim_start_matches('\u{feff}');
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [] => {}
        ["place", id, ref payment_timeout @ ..] => {
            let (id, time) =
                (parse_order_id(id)?, humantime::parse_duration(&payment_timeout.join(" "))?);
            match service.place_order(id, time)? {
                true => println!("placed {id}"),
                false => println!("refused {id}: the order id already exists"),
            }
        }
        ["pay", id] => match service.pay_order(parse_order_id(id)?)? {
            true => println!("paid {id}"),
            false => println!("refused {id}: no such order is waiting for payment"),
        },
        ["status"] => {
            let (unpaid_count, timer_count) = service.count_orders_and_timers()?;
            let memory =
                memory_stats::memory_stats().ok_or("cannot read the resident memory size")?;
            let mib = memory.physical_mem as f64 / f64::from(1 << 20);
            println!("{unpaid_count} unpaid, {timer_count} with a timer, {mib:.1} MiB resident");
        }
        _ => {
            return Err(
                "unknown command: expected \"place ID TIME\", \"pay ID\" or \"status\"".into()
            );
        }
    }
    Ok(())
}

fn parse_order_id(text: &str) -> Result<OrderId> {
    Ok(text.parse().map_err(|_| format!("the order id must be an integer, but is {text:?}"))?)
}

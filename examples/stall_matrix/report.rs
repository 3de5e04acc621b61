//! Formats the results as a Markdown table.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::TIMEOUT;
use crate::cell::Cell;
use crate::event_log::{EventLog, Outcome};
use crate::server::{Host, Layer};

#[derive(Default)]
struct Row {
    false_expiry_count: usize,
    /// The worst lateness in each column. `None` if a silent peer was not reported.
    max_lateness: Vec<Option<Duration>>,
}

#[derive(Default)]
pub struct Report {
    columns: Vec<String>,
    rows: BTreeMap<(Host, Layer), Row>,
    reported_count: usize,
    unreported_count: usize,
    early_expiry_count: usize,
    sender_delayed_count: usize,
}

impl Report {
    /// Every host must add its cells in the same order.
    pub fn add_cell(&mut self, cell: Cell, event_log: &EventLog) {
        let column = cell.describe_conditions();
        if !self.columns.contains(&column) {
            self.columns.push(column);
        }
        for layer in cell.host.layers() {
            let row = self.rows.entry((cell.host, layer)).or_default();
            let mut max_lateness = Some(Duration::ZERO);
            for peer in event_log.peers.iter().filter(|peer| peer.layer == layer) {
                match event_log.classify_peer(peer) {
                    Outcome::Survived => {}
                    Outcome::Reported { lateness } => {
                        self.reported_count += 1;
                        max_lateness = max_lateness.map(|max| max.max(lateness));
                    }
                    Outcome::Unreported => {
                        self.unreported_count += 1;
                        max_lateness = None;
                    }
                    Outcome::SenderDelayed => self.sender_delayed_count += 1,
                    Outcome::FalseExpiry => row.false_expiry_count += 1,
                    Outcome::EarlyExpiry => self.early_expiry_count += 1,
                }
            }
            row.max_lateness.push(max_lateness);
        }
    }

    pub fn has_failures(&self) -> bool {
        self.early_expiry_count > 0
            || self.unreported_count > 0
            || self.rows.values().any(|row| row.false_expiry_count > 0)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Worst lateness in ms by CPU load, excluding stalls. Timeout: {TIMEOUT:?}.\n")?;
        writeln!(f, "| Host | Layer | False expiries | {} |", self.columns.join(" | "))?;
        writeln!(f, "|---|---|--:|{}", "--:|".repeat(self.columns.len()))?;
        for ((host, layer), row) in &self.rows {
            write!(f, "| {host} | `{layer}` | {} |", row.false_expiry_count)?;
            for lateness in &row.max_lateness {
                match lateness {
                    Some(lateness) => write!(f, " {:.0} |", lateness.as_secs_f64() * 1e3)?,
                    None => write!(f, " unreported |")?,
                }
            }
            writeln!(f)?;
        }
        writeln!(
            f,
            "\nSilent peers: {} reported, {} unreported. Early expiries: {}. \
             Expiries caused by a delayed sender: {}.",
            self.reported_count,
            self.unreported_count,
            self.early_expiry_count,
            self.sender_delayed_count,
        )
    }
}

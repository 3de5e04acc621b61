//! Formatting of measured values and ratios.

use crate::results::Comparison;

/// Three significant digits, and no more than three decimals.
pub fn format_value(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        0.9995.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

pub fn format_comparison(comparison: Comparison) -> String {
    let multiple = |ratio: f64| match ratio {
        ..1.995 => format!("{ratio:.2}x"),
        ..9.95 => format!("{ratio:.1}x"),
        _ => format!("{ratio:.0}x"),
    };
    match comparison {
        Comparison::WithinNoise => "level".to_owned(),
        Comparison::Factor(ratio) => multiple(ratio),
        Comparison::AtLeast(ratio) => format!("over {}", multiple(ratio)),
    }
}

//! Prints the results of a case as Markdown: a table of metrics and a table of targets.

use comfy_table::{Table, presets::ASCII_MARKDOWN};

use crate::metrics::{Bound, Sample, Target};

pub fn print_report(rows: &[(&str, Sample)], targets: &[Target]) {
    let mut columns = vec![""];
    for (metric, _) in rows.iter().flat_map(|(_, sample)| &sample.0) {
        if !columns.contains(&metric.as_str()) {
            columns.push(metric);
        }
    }
    let metric_rows = rows.iter().map(|(name, sample)| {
        let cells = columns[1..].iter().map(|metric| sample.get(metric).map(format_number));
        [name.to_string()].into_iter().chain(cells.map(Option::unwrap_or_default)).collect()
    });
    print_table(&columns, metric_rows);
    let target_rows = targets.iter().filter_map(|target| format_target(target, rows));
    print_table(&["", "metric", "measured", "target", "result"], target_rows);
}

fn format_target(target: &Target, rows: &[(&str, Sample)]) -> Option<Vec<String>> {
    let value = target.compute_value(rows)?;
    let (relation, bound, is_met) = match target.bound {
        Bound::AtLeast(bound) => ("at least", bound, value >= bound),
        Bound::AtMost(bound) => ("at most", bound, value <= bound),
    };
    let (unit, reference) = target.reference.map_or(("", ""), |reference| ("× ", reference));
    Some(vec![
        target.row.to_owned(),
        target.metric.to_owned(),
        format!("{}{unit}", format_number(value)),
        format!("{relation} {}{unit}{reference}", format_number(bound)),
        if is_met { "met" } else { "MISSED" }.to_owned(),
    ])
}

fn print_table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(header).add_rows(rows);
    if !table.is_empty() {
        println!("{table}\n");
    }
}

/// Rounds to three significant digits, or to an integer if that has more.
fn format_number(value: f64) -> String {
    let decimal_count = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0);
    let scale = 10_f64.powi(decimal_count as i32);
    ((value * scale).round() / scale).to_string()
}

//! The measurements of a row, and the targets that they are compared with.

/// A column heading, including its unit.
pub type Metric = &'static str;

pub const RATE: Metric = "calls/s";
pub const P50: Metric = "p50 ms";
pub const P99: Metric = "p99 ms";
pub const MAX_LATENCY: Metric = "max ms";
pub const SERVER_CPU: Metric = "server µs/call";
pub const REDIS_CPU: Metric = "Redis µs/call";
pub const PEAK_MEMORY: Metric = "server peak MB";

/// The metrics and values of one run of one row, in column order.
#[derive(Debug, Default, Clone)]
pub struct Sample(pub Vec<(String, f64)>);

impl Sample {
    pub fn new<'a>(values: impl IntoIterator<Item = (&'a str, f64)>) -> Self {
        Self::default().with_values(values)
    }

    /// Returns the median of each metric. `rounds` must not be empty.
    pub fn from_medians(rounds: &[Self]) -> Self {
        Self::new(rounds[0].0.iter().map(|(metric, _)| {
            let mut values: Vec<_> = rounds.iter().filter_map(|round| round.get(metric)).collect();
            values.sort_by(f64::total_cmp);
            (metric.as_str(), values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]))
        }))
    }

    pub fn with_values<'a>(mut self, values: impl IntoIterator<Item = (&'a str, f64)>) -> Self {
        self.0.extend(values.into_iter().map(|(metric, value)| (metric.to_owned(), value)));
        self
    }

    pub fn get(&self, metric: &str) -> Option<f64> {
        self.0.iter().find(|(name, _)| name == metric).map(|(_, value)| *value)
    }
}

pub struct Target {
    pub row: &'static str,
    pub metric: Metric,
    pub bound: Bound,
    /// Makes `bound` a multiple of the best value among the rows whose names have this prefix.
    pub reference: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub fn at_least(row: &'static str, metric: Metric, bound: f64) -> Self {
        Self { row, metric, bound: Bound::AtLeast(bound), reference: None }
    }

    pub fn at_most(row: &'static str, metric: Metric, bound: f64) -> Self {
        Self { row, metric, bound: Bound::AtMost(bound), reference: None }
    }

    pub fn relative_to(self, row_prefix: &'static str) -> Self {
        Self { reference: Some(row_prefix), ..self }
    }

    /// Returns the value or ratio to compare with `bound`, or `None` if a row has no sample.
    pub fn compute_value(&self, rows: &[(&str, Sample)]) -> Option<f64> {
        let value = rows.iter().find(|(name, _)| *name == self.row)?.1.get(self.metric)?;
        let Some(prefix) = self.reference else { return Some(value) };
        let references = rows.iter().filter(|(name, _)| name.starts_with(prefix));
        let values = references.filter_map(|(_, sample)| sample.get(self.metric));
        let best = match self.bound {
            Bound::AtLeast(_) => values.reduce(f64::max),
            Bound::AtMost(_) => values.reduce(f64::min),
        };
        Some(value / best?)
    }
}

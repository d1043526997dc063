//! Reads the totals of jobs from the embedded database.

use std::{collections::BTreeMap, ops::Index};

use foldhash::HashMap;

use super::{
    Staleness, Store, StoreError,
    failover::Feed,
    protocol::{JOB_ACTIVITY_FIELD, JOB_WIDTH, JobColumn},
};
use crate::domain::Micros;

/// The rows of one job, which `lua/rules/jobs.lua` writes.
#[derive(Debug, Default)]
pub struct JobReport {
    pub name: String,
    pub first_call_at_us: i64,
    pub last_call_at_us: i64,
    pub budget: Option<Micros>,
    pub providers: BTreeMap<String, JobCounts>,
}

/// Units are thousandths, and costs are micros.
#[derive(Debug, Clone, Copy, Default)]
pub struct JobCounts([i64; JOB_WIDTH]);

impl JobCounts {
    fn add_columns(&mut self, columns: &[i64]) {
        for (total, amount) in self.0.iter_mut().zip(columns) {
            *total = total.saturating_add(*amount);
        }
    }
}

impl Index<JobColumn> for JobCounts {
    type Output = i64;

    fn index(&self, column: JobColumn) -> &i64 {
        &self.0[column as usize]
    }
}

impl JobReport {
    pub fn sum_providers(&self) -> JobCounts {
        let mut sum = JobCounts::default();
        self.providers.values().for_each(|counts| sum.add_columns(&counts.0));
        sum
    }

    fn add_row(&mut self, field: &str, columns: &[i64], only_consumer: Option<&str>) {
        let get_column = |index: usize| columns.get(index).copied().unwrap_or_default();
        if field == JOB_ACTIVITY_FIELD {
            (self.first_call_at_us, self.last_call_at_us) = (get_column(1), get_column(2));
            self.budget = (get_column(3) > 0).then(|| Micros(get_column(3) - 1));
        } else if let Some((provider, consumer)) = field.split_once(' ')
            && only_consumer.is_none_or(|name| name == consumer)
        {
            self.providers.entry(provider.to_owned()).or_default().add_columns(columns);
        }
    }
}

impl Store {
    /// Returns the job `name` or, with `is_prefix`, all whose names begin with it, in no order.
    pub async fn read_jobs(
        &self,
        name: &str,
        is_prefix: bool,
        consumer: Option<String>,
    ) -> Result<(Vec<JobReport>, Option<Staleness>), StoreError> {
        // A job's key has only printable ASCII characters.
        let start = self.keys.build_job_key(name);
        let end = format!("{start}{}", if is_prefix { '\x7f' } else { ' ' });
        let staleness =
            self.refresh_mirror(Feed::Counters, vec![(start.clone(), end.clone())]).await?;
        let keys = self.keys.clone();
        let reports = self.embedded.read_snapshot(move |snapshot| {
            let mut reports: HashMap<String, JobReport> = HashMap::default();
            snapshot.scan_rows(&start, &end, |key, field, row| {
                let columns: Vec<i64> = serde_json::from_str(row).unwrap_or_default();
                let report = reports.entry(key.to_owned()).or_default();
                report.add_row(field, &columns, consumer.as_deref());
            })?;
            let reports = reports.into_iter().filter(|(_, report)| !report.providers.is_empty());
            let decode_name = |key: &str| keys.parse_job_key(key).unwrap_or_default();
            Ok(reports.map(|(key, rows)| JobReport { name: decode_name(&key), ..rows }).collect())
        });
        Ok((reports.await?, staleness))
    }
}

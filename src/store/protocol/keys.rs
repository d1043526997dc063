//! The names of keys, and when they expire. `lua/runtime/keys.lua` names those that only Lua uses.

use chrono::{DateTime, Days, NaiveDate, NaiveTime, TimeDelta, Utc};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::key_names::{AUDIT, BALANCES, JOB, LEDGER, LOG, META, SKUS, TOTALS, WINDOW};
use crate::domain::{Period, Window};

/// These are escaped in a job's key, so that it cannot resemble a key of another kind.
const JOB_ESCAPES: &AsciiSet = &CONTROLS.add(b'%').add(b' ').add(b'{').add(b'}');

/// The keys of one namespace.
#[derive(Debug, Clone, Default)]
pub struct Keys {
    pub namespace: String,
    /// `{NAMESPACE}:`. The braces make Redis Cluster keep the namespace on one shard.
    pub prefix: String,
    /// The one key that every script is given.
    pub meta: String,
}

impl Keys {
    pub fn new(namespace: &str) -> Self {
        let prefix = format!("{{{namespace}}}:");
        Self { namespace: namespace.to_owned(), meta: format!("{prefix}{META}"), prefix }
    }

    pub fn build_key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.prefix)
    }

    /// With an empty `provider`, returns the prefix of every ledger key of that date.
    pub fn build_ledger_key(&self, date: NaiveDate, provider: &str) -> String {
        self.build_key(format_args!("{LEDGER}{date}:{provider}"))
    }

    /// Like `build_ledger_key`, for the split of the ledger by SKU.
    pub fn build_skus_key(&self, date: NaiveDate, provider: &str) -> String {
        self.build_key(format_args!("{SKUS}{date}:{provider}"))
    }

    /// A prefix of `job` gives a prefix of its key.
    pub fn build_job_key(&self, job: &str) -> String {
        self.build_key(format_args!("{JOB}{}", utf8_percent_encode(job, JOB_ESCAPES)))
    }

    /// Returns `None` if `key` is not that of a job.
    pub fn parse_job_key(&self, key: &str) -> Option<String> {
        let name = key.strip_prefix(&self.prefix)?.strip_prefix(JOB)?;
        Some(percent_decode_str(name).decode_utf8_lossy().into())
    }

    pub fn build_totals_key(&self, date: NaiveDate) -> String {
        self.build_key(format_args!("{TOTALS}{date}"))
    }

    pub fn build_log_key(&self, log_id: &str) -> String {
        self.build_key(format_args!("{LOG}{log_id}"))
    }

    pub fn build_audit_key(&self, date: NaiveDate) -> String {
        self.build_key(format_args!("{AUDIT}{date}"))
    }

    /// Returns the key of all counters of one window, and its expiry in seconds, or 0 for never.
    pub(super) fn build_window_key(
        &self,
        period: Period,
        window: Option<Window>,
        history_days: u32,
    ) -> (String, i64) {
        let Some(Window { start, .. }) = window else { return (self.build_key(BALANCES), 0) };
        let key = self.build_key(format_args!("{WINDOW}{period}:{}", start.format("%FT%RZ")));
        let extra_days = match period {
            Period::Week => 7,
            Period::Month { .. } => 31,
            Period::Day => 0,
            _ => return (key, (start + TimeDelta::hours(2)).timestamp()),
        };
        (key, compute_day_expiry(start.date_naive(), history_days + extra_days))
    }
}

/// Returns the UTC midnight that ends the retention of `date`, in seconds.
pub(super) fn compute_day_expiry(date: NaiveDate, history_days: u32) -> i64 {
    get_midnight(date + Days::new(u64::from(history_days) + 1)).timestamp()
}

pub(super) fn get_midnight(date: NaiveDate) -> DateTime<Utc> {
    date.and_time(NaiveTime::MIN).and_utc()
}

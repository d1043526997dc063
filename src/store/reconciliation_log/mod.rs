//! The reconciliation log, which holds the grants and records made without Redis as JSON Lines.

mod reader;
mod refunds;
mod replayer;
mod writer;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

pub use reader::LogReader;
pub use refunds::{insert_refunds, list_refunds};
pub use replayer::{LogReplayer, MIN_BATCH_ENTRIES, ReplaySummary};
pub use writer::LogWriter;

use crate::{
    domain::{
        Job, Micros, PermitClaims, ProviderFeedback, RemainingQuota, SkuPart, Units, UsageRecord,
        check_name,
    },
    store::protocol::{Fence, Grant, INFINITY},
};

const FORMAT: &str = "quotakeeper-log";

/// Each line after the header.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum LogEntry {
    Grant(Grant),
    Record(UsageRecord),
    Fence(Fence),
    Undelivered(UndeliveredRecord),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogHeader {
    pub format: String,
    pub version: u32,
    /// The store keeps the log's committed offset under this id.
    pub id: String,
    /// A client's log has neither a namespace nor a replica id.
    pub namespace: Option<String>,
    #[serde(rename = "replica")]
    pub replica_id: Option<String>,
}

impl LogHeader {
    /// Returns whether the store recognizes a replayed entry even without the log's offset.
    fn has_sequence_numbers(&self) -> bool {
        self.version > 1 && self.replica_id.is_some()
    }
}

/// A record that a client could not deliver.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UndeliveredRecord {
    #[serde(rename = "at")]
    pub recorded_at: DateTime<Utc>,
    pub request: quotakeeper_proto::RecordSpendRequest,
}

impl LogEntry {
    /// Checks names and ranges, because a file can be damaged and the scripts trust their input.
    pub fn validate_fields(&self) -> Result<(), String> {
        let is_in_range = match self {
            Self::Grant(Grant { permit, lease_us, repetition_position, .. }) => {
                validate_names([&permit.provider, &permit.consumer])?;
                is_valid_time(permit.granted_at)
                    && permit.job.as_deref().is_none_or(Job::is_valid)
                    && permit.sku.as_deref().is_none_or(SkuPart::is_valid)
                    && is_valid_permit(permit.claims)
                    && repetition_position.is_none_or(|position| {
                        is_valid_position(position) && permit.claims.serial.is_some()
                    })
                    && lease_us.is_none_or(is_valid_number)
            }
            Self::Record(record) => {
                validate_names([&record.provider, &record.consumer])?;
                is_valid_time(record.called_at)
                    && record.job.as_deref().is_none_or(Job::is_valid)
                    && record.sku.as_deref().is_none_or(SkuPart::is_valid)
                    && is_valid_charge(record.units, record.cost.unwrap_or_default())
                    && record.permit.is_none_or(is_valid_permit)
                    && record.log_position.is_none_or(is_valid_position)
                    && is_valid_feedback(&record.feedback)
            }
            Self::Undelivered(record) => is_valid_time(record.recorded_at),
            Self::Fence(_) => true,
        };
        is_in_range
            .then_some(())
            .ok_or_else(|| "a time, an amount, a job or a SKU is out of range".to_owned())
    }
}

fn validate_names(names: [&str; 2]) -> Result<(), String> {
    names.into_iter().try_for_each(check_name).map_err(|rule| format!("a name {rule}"))
}

/// The sum of two valid numbers is exact in Lua.
fn is_valid_number(number: i64) -> bool {
    (0..INFINITY / 2).contains(&number)
}

fn is_valid_position((writer_id, number): (u64, u64)) -> bool {
    writer_id.max(number) < 1 << 48
}

fn is_valid_time(time: DateTime<Utc>) -> bool {
    is_valid_number(time.timestamp_micros())
}

fn is_valid_charge(units: Units, cost: Micros) -> bool {
    (0..=Units::MAX_PER_CALL.0).contains(&units.0) && is_valid_number(cost.0)
}

fn is_valid_permit(claims: PermitClaims) -> bool {
    is_valid_charge(claims.units, claims.cost)
        && claims.serial.is_none_or(|serial| serial.is_valid())
}

fn is_valid_feedback(feedback: &ProviderFeedback) -> bool {
    feedback.retry_after.is_none_or(|retry_after| is_valid_time(retry_after.until))
        && feedback.remaining_quotas.iter().all(|quota| match *quota {
            RemainingQuota::Limit { remaining, .. } => is_valid_number(remaining.0),
            RemainingQuota::Until { until, calls, .. } => {
                is_valid_time(until) && is_valid_number(calls)
            }
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_time_in_an_entry_is_validated() {
        for line in [
            r#"{"type":"undelivered","at":"TIME","sent":true,"request":{"provider":"p"}}"#,
            r#"{"type":"record","at":"2027-01-15T08:00:00Z","provider":"p","consumer":"c",
                "outcome":"billed","units_milli":1000,"fingerprint":1,
                "lesson":{"verdict":"spent","wait":{"until":"TIME","capped":false}}}"#,
        ] {
            let validate_line = |time| {
                serde_json::from_str::<LogEntry>(&line.replace("TIME", time))
                    .unwrap()
                    .validate_fields()
            };
            assert_eq!(validate_line("2027-01-15T09:00:00Z"), Ok(()));
            assert!(validate_line("+262142-12-31T23:59:59Z").unwrap_err().contains("out of range"));
        }
    }
}

//! The callers' own record: every request that they sent, and its result.

use std::ops::{Add, Mul};

use chrono::{DateTime, NaiveDate, Utc};

use crate::store::simulated::ProcessId;

/// One call to a provider, with all of its requests to the replicas.
#[derive(Debug)]
pub struct Call {
    pub request_id: String,
    pub provider: &'static str,
    pub consumer: &'static str,
    pub estimate: Usage,
    /// The times of an earlier call under the same request id that was granted in an outage, and
    /// then refunded. Empty if there is none.
    pub logged_twin_times: Vec<DateTime<Utc>>,
    /// The attempts of that earlier call, if this one has received its refunded permit.
    pub inherited_attempts: Vec<Attempt>,
    /// A later call under the same request id was denied, and Redis may have repeated this permit for it.
    pub has_denied_successor: bool,
    pub acquisitions: Vec<Attempt>,
    /// The grant that the caller has received and uses.
    pub grant: Option<Grant>,
    /// In the order of their first attempts.
    pub records: Vec<Record>,
}

#[derive(Debug, Clone)]
pub struct Grant {
    pub permit: String,
    /// The index into `Call::acquisitions`.
    pub attempt_index: usize,
}

#[derive(Debug)]
pub struct Record {
    pub usage: Usage,
    /// False for the outcome `unknown`, which leaves the permit open.
    pub settles: bool,
    pub attempts: Vec<Attempt>,
}

/// One request to one replica. Its result is known even if the caller never received it.
#[derive(Debug, Clone)]
pub struct Attempt {
    pub process: ProcessId,
    /// The number of scripts that had been sent to Redis when the attempt began, and when it ended.
    pub start_index: usize,
    pub end_index: Option<usize>,
    /// The `cold_start_index` of the replica's directory when the attempt began.
    pub cold_start_index: usize,
    pub result: AttemptResult,
    /// The time, the writer id and the sequence number of the permit that was granted.
    pub permit_number: Option<(DateTime<Utc>, u64, u64)>,
    pub is_degraded: bool,
    /// The times at which the request may have been decided, or the ends of their range.
    pub times: Vec<DateTime<Utc>>,
    /// Whether the replica's clock differed from Redis's by more than an id lasts.
    pub is_skewed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AttemptResult {
    /// The attempt is in flight, or its replica has stopped.
    NoResponse,
    /// The call was granted, or the record was accepted.
    Accepted,
    Refused,
}

/// Units are whole, and the cost is in micros at the flat price.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Usage {
    pub calls: i64,
    pub units: i64,
    pub cost: i64,
}

impl Usage {
    /// Applies `combine` to each pair of corresponding fields.
    pub fn combine_fields(self, other: Self, combine: impl Fn(i64, i64) -> i64) -> Self {
        Self {
            calls: combine(self.calls, other.calls),
            units: combine(self.units, other.units),
            cost: combine(self.cost, other.cost),
        }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine_fields(other, i64::add)
    }
}

impl Mul<usize> for Usage {
    type Output = Self;

    fn mul(self, factor: usize) -> Self {
        self.combine_fields(self, |amount, _| amount * factor as i64)
    }
}

impl Call {
    pub fn list_attempts(&self) -> impl Iterator<Item = &Attempt> + Clone {
        self.acquisitions.iter().chain(self.records.iter().flat_map(|record| &record.attempts))
    }

    /// Returns the attempts that may have charged the grant. A record does so if it reaches Redis
    /// before the replay of a logged grant.
    pub fn list_charging_attempts(&self) -> impl Iterator<Item = &Attempt> {
        let is_logged = self.acquisitions.iter().any(|attempt| attempt.is_degraded);
        let count = if is_logged { usize::MAX } else { self.acquisitions.len() };
        self.list_attempts().take(count).chain(&self.inherited_attempts)
    }

    /// Returns the UTC dates to which the call may be booked. It may repeat a date.
    pub fn list_dates(&self) -> impl Iterator<Item = NaiveDate> {
        let record_attempts = self.records.iter().flat_map(|record| &record.attempts);
        // A record without a permit belongs to the date of its own attempt.
        let attempts =
            self.acquisitions.iter().chain(record_attempts.filter(|_| self.grant.is_none()));
        attempts.flat_map(|attempt| attempt.times.iter().map(DateTime::date_naive))
    }
}

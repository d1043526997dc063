//! The input of a batch: its header, and the input of each module in `lua/operations/`.

use std::{collections::BTreeMap, ops::Not};

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{CacheCounts, HashRows, PollQueuesRequest, QueuePosition};
use crate::domain::{Fingerprint, Micros, Outcome, ResponseClass, Units};

/// When, where and for whom a batch is decided. The embedded store sets neither `sender` nor
/// `outage`.
#[derive(Clone, Copy, Default)]
pub struct BatchHeader<'a> {
    pub now_us: i64,
    /// The longest TTL that the memory cap allows for a new idempotency record.
    pub max_ttl_ms: u32,
    /// The writer of the batch's new permits.
    pub writer_id: u64,
    /// Set if the batch runs in Redis.
    pub sender: Option<SenderContext<'a>>,
    /// Set if the batch runs on the mirror of a disconnected replica.
    pub outage: Option<OutageContext<'a>>,
    /// Set if the batch replays a reconciliation log.
    pub log_range: Option<LogRange<'a>>,
    /// The response must list the batch's postings, for the call log.
    pub logs_calls: bool,
}

/// Identifies the sender of a batch, and the state that it expects Redis to have.
#[skip_serializing_none]
#[derive(Clone, Copy, Serialize)]
pub struct SenderContext<'a> {
    pub replica_id: &'a str,
    pub epoch: &'a str,
    /// The highest change sequence number that the replica has seen. Each written key raises it.
    pub seen_sequence: i64,
    /// The number of this batch among the writer's batches, from 1. `None` in a replay, where the
    /// log's committed offset makes the batch idempotent.
    pub sequence_number: Option<u64>,
}

impl<'a> SenderContext<'a> {
    pub fn for_replay(epoch: &'a str, seen_sequence: i64) -> Self {
        Self { replica_id: "", epoch, seen_sequence, sequence_number: None }
    }
}

/// What a disconnected replica may grant.
#[skip_serializing_none]
#[derive(Clone, Copy, Serialize)]
pub struct OutageContext<'a> {
    pub replica_id: &'a str,
    /// Zero if the replica has never reached Redis.
    pub deployment_id: u64,
    /// `None` if the replica has only the cold-start allowance.
    pub reservation: Option<&'a Reservation>,
    /// The fields of the counters that the reservation does not cover.
    pub unreserved_fields: &'a [String],
    pub allowance: AllowanceParameters,
    pub log_full: bool,
}

/// A replica's part of every quota and budget. The mirror's checkpoint stores it as JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    /// In parts of [`super::FRACTION_SCALE`].
    pub fraction: u32,
    /// The change sequence number up to which the mirror had every counter when this was taken.
    pub acknowledged: i64,
    pub expires_at_us: i64,
    pub other_holders: Vec<Holder>,
}

/// Another replica's reservation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub id: String,
    pub fraction: u32,
    pub acknowledged: i64,
    pub expires_at_us: i64,
}

/// What a disconnected replica last knew of the fleet, by which it divides each `rate`, `rolling`
/// and `concurrent` limit. The mirror's checkpoint stores it as JSON.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllowanceParameters {
    #[serde(alias = "replicas")]
    pub replica_count: usize,
    /// This replica may use 1/`divisor` of a rate, and of what remains of the other two kinds.
    #[serde(alias = "parts")]
    pub divisor: usize,
}

/// The batch holds the entries `start_offset..end_offset` of a reconciliation log.
#[derive(Clone, Copy, Serialize)]
pub struct LogRange<'a> {
    /// The key that stores the log's committed offset.
    pub key: &'a str,
    pub expires_at_s: i64,
    pub start_offset: u64,
    pub end_offset: u64,
    /// Otherwise a client's record with a permit of an unknown deployment fails the batch.
    pub skips_unknown_permits: bool,
}

/// An index counts from 1 in a table of the batch.
#[skip_serializing_none]
#[derive(Serialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub enum OperationInput<'a> {
    Acquire {
        #[serde(flatten)]
        routing: &'a RoutingInput<'a>,
        first_id_index: u32,
        /// The id of each part but the first, if the call may have several.
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        extra_id_indexes: &'a [u32],
        count: usize,
        fingerprint: Fingerprint,
        lease_us: Option<i64>,
        #[serde(skip_serializing_if = "Not::not")]
        is_anonymous: bool,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        has_recall_timed_out: bool,
        /// Set if the call may wait.
        owner_id: Option<&'a str>,
    },
    Select(RoutingInput<'a>),
    Plan {
        #[serde(flatten)]
        routing: RoutingInput<'a>,
        call_count: i64,
        preceding: Vec<(RoutingInput<'a>, i64)>,
    },
    Record(&'a RecordInput),
    ReplayGrant {
        provider_index: u32,
        scope_index: u32,
        job_index: Option<u32>,
        #[serde(flatten)]
        part: Option<PartInput>,
        id_index: u32,
        granted_at_us: i64,
        writer_id: u64,
        sequence: u64,
        lease_us: Option<i64>,
        repetition_position: Option<(u64, u64)>,
        #[serde(flatten)]
        estimate: Estimate,
    },
    Fence {
        writer_id: u64,
        acknowledged_sequence: u64,
        is_final: bool,
    },
    FindGrant {
        id_indexes: Vec<u32>,
    },
    Status {
        provider_index: Option<u32>,
        scope_index: Option<u32>,
        consumer_index: u32,
        units: Units,
        cost_micros: Micros,
    },
    SampleUsage {
        groups: Vec<super::sampled_counters::SampledCounters>,
    },
    ListPauses {},
    CountCacheResults {
        id_index: u32,
        provider_index: u32,
        scope_index: u32,
        job_index: u32,
        counts: CacheCounts,
    },
    PollQueues {
        owner_id: &'a str,
        #[serde(flatten)]
        request: &'a PollQueuesRequest,
    },
    ListFlows {},
    RetainRepeated {
        id_index: u32,
        granted_at_us: i64,
    },
    Admin {
        id_index: u32,
        fingerprint: Fingerprint,
        audit: AuditInput<'a>,
        action: ActionInput,
    },
    Lock {
        id_index: u32,
        ttl_ms: Option<u64>,
    },
}

/// The fields by which `lua/rules/routing.lua` chooses a provider.
#[skip_serializing_none]
#[derive(Serialize)]
pub struct RoutingInput<'a> {
    pub provider_indexes: Vec<u32>,
    pub scope_index: u32,
    pub job_index: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub excluded_providers: Vec<&'a str>,
    pub units: Units,
    /// If set, it has an entry for each provider, by name, which replaces `units`.
    pub usages: Option<BTreeMap<String, UsageInput>>,
    #[serde(skip_serializing_if = "Not::not")]
    pub prefers_cheapest: bool,
    /// This and the other durations exclude the time that the caller has already waited.
    pub max_wait_us: i64,
    pub fallback_timeout_us: i64,
    pub position: Option<PositionInput<'a>>,
}

#[derive(Serialize)]
pub struct PositionInput<'a> {
    #[serde(flatten)]
    pub position: &'a QueuePosition,
    pub provider_index: u32,
    /// False if a reload has removed the provider from the waiter's route.
    pub is_candidate: bool,
    /// These two replace those of the request for that provider.
    pub max_wait_us: i64,
    pub fallback_timeout_us: i64,
}

/// The two lists have one item for each SKU, and are empty for the provider's own price.
#[derive(Serialize)]
pub struct UsageInput {
    pub units: Units,
    pub sku_indexes: Vec<u32>,
    pub sku_units: Vec<Units>,
}

#[derive(Serialize)]
pub struct PartInput {
    pub sku_index: u32,
    pub part_index: u8,
}

/// The claims that similar permits share.
#[skip_serializing_none]
#[derive(Serialize)]
pub struct Estimate {
    pub units: Units,
    pub cost_micros: Micros,
    pub price_version: u32,
    pub ttl_ms: u32,
    pub deployment_id: u64,
    /// The fingerprint of the acquisition.
    pub fingerprint: Fingerprint,
    pub is_anonymous: bool,
    pub is_degraded: bool,
    /// The id that marks a version-1 permit as settled.
    pub settlement_index: Option<u32>,
}

#[skip_serializing_none]
#[derive(Serialize)]
pub struct RecordInput {
    pub provider_index: u32,
    pub scope_index: u32,
    pub job_index: Option<u32>,
    #[serde(flatten)]
    pub part: Option<PartInput>,
    #[serde(skip_serializing_if = "Not::not")]
    pub follows_permit: bool,
    /// The ledger counts the call as matched or not, according to `response_class`.
    #[serde(skip_serializing_if = "Not::not")]
    pub counts_match: bool,
    pub count: usize,
    pub outcome: Outcome,
    pub units: Units,
    pub cost_micros: Option<Micros>,
    pub estimate: Option<Estimate>,
    #[serde(skip_serializing_if = "Not::not")]
    pub is_undelivered: bool,
    /// The record gets no idempotency record if its grant has none.
    #[serde(skip_serializing_if = "Not::not")]
    pub is_sent_once: bool,
    pub repetition_count: Option<u64>,
    pub deadline_us: Option<i64>,
    /// The batch that carried these records and got no response. If it ran, they are settled.
    pub lost_writer_id: Option<u64>,
    pub lost_sequence_number: Option<u64>,
    pub response_class: ResponseClass,
    pub pause_until_us: Option<i64>,
    pub is_pause_capped: Option<bool>,
    /// These two are set if the response is a failure and the provider has a circuit breaker.
    pub failure_threshold: Option<u32>,
    pub cooldown_us: Option<i64>,
    /// The first pause, which is set if the provider rejects the fleet's key.
    pub key_cooldown_us: Option<i64>,
    #[serde(flatten)]
    pub columns: RecordColumns,
}

/// One item per record. Parallel columns cost Lua far less than a table per record.
#[derive(Default, Serialize)]
pub struct RecordColumns {
    /// The id of the permit or else of the record, or 0 if it has neither.
    pub id_indexes: Vec<u32>,
    pub fingerprints: Vec<Fingerprint>,
    pub times_us: Vec<i64>,
    /// The permit's serial number, the record's position in a log, or zeros.
    pub writer_ids: Vec<u64>,
    pub sequences: Vec<u64>,
    #[serde(skip_serializing_if = "QuotaColumns::is_empty")]
    pub remaining_quotas: QuotaColumns,
}

/// One item per remaining quota that the provider reported.
#[derive(Default, Serialize)]
pub struct QuotaColumns {
    /// For each record, the index of its last item in the other columns.
    pub last_indexes: Vec<usize>,
    /// The SKU to which the quota applies, or 0 for the whole provider.
    pub sku_indexes: Vec<u32>,
    /// The index among that scope's limits, or 0 for a limit that the policy does not have.
    pub limit_indexes: Vec<usize>,
    pub amounts: Vec<i64>,
    pub reset_times_us: Vec<i64>,
}

impl QuotaColumns {
    fn is_empty(&self) -> bool {
        self.amounts.is_empty()
    }
}

#[derive(Serialize)]
pub struct AuditInput<'a> {
    pub key: String,
    pub field: String,
    pub expires_at_s: i64,
    pub entry_json: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ActionInput {
    /// Sets an override or a pause. An `until_us` of 0 ends it.
    Override {
        field: String,
        until_us: i64,
        extra: i64,
        resumed_provider_index: Option<u32>,
        resumed_sku_indexes: Vec<u32>,
    },
    Adjustment {
        provider_index: u32,
        scope_index: u32,
        #[serde(flatten)]
        part: Option<PartInput>,
        calls: i64,
        units: Units,
        cost_micros: Option<Micros>,
        /// These two are in days since 1970.
        day: i32,
        opening_since_day: Option<i32>,
    },
    /// A backup's totals of one price period, and the account to which their repricing is posted.
    Totals {
        provider_index: u32,
        scope_index: u32,
        #[serde(flatten)]
        part: Option<PartInput>,
        occurred_at_us: i64,
        origin: u64,
        has_repricing: bool,
        hashes: Vec<HashRows>,
    },
    Release {
        replica_id: String,
    },
    Purge {
        field: String,
        until_us: i64,
    },
    AuditOnly {},
}

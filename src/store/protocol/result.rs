//! The results of operations. Units are thousandths, and costs are micros.

use std::sync::Arc;

use chrono::NaiveDate;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_bytes::ByteBuf;

use super::{FlowSummary, PollQueuesResult, Queued, datetime_from_micros};
use crate::domain::{
    IdempotencyKey, Job, Micros, Outcome, Permit, PermitClaims, PermitSerial, SkuPart, Units,
    UsageRecord,
    denial::{Denial, PauseCause, Scope},
    status::UsageSamples,
};

/// The result of any operation. The operations of a group share one result through its `Arc`.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OperationResult {
    Granted(Granted),
    Queued(Arc<Queued>),
    Recalling(Arc<Denial>),
    Denied(Arc<Denied>),
    Selected(SelectResult),
    Planned(PlanResult),
    Recorded(Arc<RecordResult>),
    Status(Box<StatusResult>),
    Pauses(Vec<PausedScope>),
    Polled(PollQueuesResult),
    Flows(Vec<FlowSummary>),
    Admin(AdminResult),
    Lock(LockResult),
    OpenGrants(Vec<OpenGrant>),
    /// A fence, a replayed grant or a count has taken effect.
    Applied,
    /// The store already had the replayed grant.
    Duplicate,
    Rejected(Rejection),
}

/// Returns one result per operation, from the body of the script's response and the operations that
/// [`super::BatchEncoder::get_rejections`] lists.
pub fn decode_results(
    body: &[u8],
    rejections: &[(usize, Rejection)],
) -> Result<Vec<OperationResult>, rmp_serde::decode::Error> {
    let (shared, counts, mut sequence): (Vec<OperationResult>, Vec<usize>, u64) =
        rmp_serde::from_slice(body)?;
    let mut results = Vec::with_capacity(counts.iter().sum());
    for (result, count) in shared.into_iter().zip(counts) {
        results.extend(std::iter::repeat_n(result, count));
    }
    for result in &mut results {
        if let OperationResult::Granted(granted) = result
            && granted.idempotency_record.is_some()
        {
            (granted.sequence, sequence) =
                (sequence, sequence + 1 + granted.extra_parts.len() as u64);
        }
    }
    for (index, rejection) in rejections {
        results.insert(*index, OperationResult::Rejected(rejection.clone()));
    }
    Ok(results)
}

/// Returns the postings that follow the first value of a response's `body`.
pub fn decode_postings(mut body: &[u8]) -> Result<Vec<Posting>, rmp_serde::decode::Error> {
    rmp_serde::from_read::<_, IgnoredAny>(&mut body)?;
    rmp_serde::from_slice(body)
}

/// One change of the ledger, for `count` equal calls.
#[derive(Debug, Deserialize)]
pub struct Posting {
    /// The first call's position among the script's requests, from 1. `None` if the posting belongs
    /// to an earlier batch, whose response was lost.
    pub request_number: Option<usize>,
    pub count: usize,
    pub kind: PostingKind,
    pub time_us: i64,
    /// The ledger's UTC day.
    pub date: NaiveDate,
    pub provider: String,
    pub consumer: String,
    pub job: Option<String>,
    pub sku: Option<String>,
    pub calls: i64,
    pub units: i64,
    pub cost_micros: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PostingKind {
    Grant,
    Record,
    Adjustment,
}

/// Why an operation had no effect. A denial is not a rejection.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Rejection {
    /// The request id or the permit was already used with other contents.
    Conflict,
    /// Another deployment has issued the permit.
    UnknownPermit,
    /// A total would exceed [`super::MAX_TOTAL`].
    Overflow,
    /// An adjustment subtracts more than a current window or the price period has used.
    NegativeUsage,
    /// A current window already contains an opening balance of the same account.
    OpeningExists(Box<OpeningBalance>),
    /// Redis is unreachable and the reconciliation log is full.
    LogFull,
    /// Redis is unreachable, and the operation must reach the whole fleet.
    RedisRequired,
    /// The policy lacks a provider, route or consumer that the operation names. Holds the error message.
    #[serde(skip)]
    NotFound(String),
}

/// An opening balance, including the later adjustments on its date.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct OpeningBalance {
    pub provider: String,
    pub consumer: String,
    pub sku: Option<String>,
    pub date: NaiveDate,
    pub calls: i64,
    pub units: Units,
    /// `None` if the price list gave the whole cost.
    pub cost_micros: Option<Micros>,
}

#[derive(Debug, Clone)]
pub enum AcquireResult {
    Granted(Granted),
    Queued(Arc<Queued>),
    /// The call fits once other replicas have lowered their reservations, so it should be repeated
    /// shortly. Holds its denial if it is not.
    Recalling(Arc<Denial>),
    Denied(Arc<Denied>),
}

#[derive(Debug, Clone, Deserialize, derive_more::Deref)]
#[serde(from = "GrantTerms")]
pub struct Granted {
    #[deref(forward)]
    pub terms: Arc<GrantTerms>,
    /// Zero for a version-1 permit.
    pub sequence: u64,
}

impl From<GrantTerms> for Granted {
    fn from(mut terms: GrantTerms) -> Self {
        terms.sku = Label::split_off(&mut terms.provider).sku;
        Self { sequence: terms.repeated_sequence, terms: terms.into() }
    }
}

/// What follows the provider in a grant's label, which is `PROVIDER[/SKU[/PART_INDEX]][ JOB]`.
struct Label {
    sku: Option<Arc<SkuPart>>,
    job_name: Option<String>,
}

impl Label {
    /// Leaves only the provider in `label`.
    fn split_off(label: &mut String) -> Self {
        let mut split_at = |separator| Some(label.split_off(label.find(separator)?).split_off(1));
        let (job_name, part) = (split_at(' '), split_at('/'));
        let sku = part.and_then(|part| {
            let (name, index) = part.split_once('/').unwrap_or((&part, "0"));
            Some(Arc::new(SkuPart { name: name.to_owned(), index: index.parse().ok()? }))
        });
        Self { sku, job_name }
    }
}

/// What the grants of a group have in common.
#[derive(Debug, Deserialize)]
pub struct GrantTerms {
    pub provider: String,
    /// If the call has SKUs, these terms are those of the first.
    #[serde(skip)]
    pub sku: Option<Arc<SkuPart>>,
    #[serde(default)]
    pub extra_parts: Vec<Granted>,
    pub units: Option<Units>,
    pub granted_at_us: i64,
    pub ttl_ms: u32,
    pub price_version: u32,
    pub deployment_id: u64,
    pub writer_id: u64,
    #[serde(default, rename = "sequence")]
    repeated_sequence: u64,
    pub cost_micros: i64,
    #[serde(default)]
    pub degraded: bool,
    /// The grant holds a concurrency slot or is a probe, so other calls wait for its record.
    #[serde(default)]
    pub record_promptly: bool,
    #[serde(default)]
    pub denials: Vec<Denial>,
    /// The request was a retry of a grant that has no final record yet.
    #[serde(default)]
    pub is_open_repetition: bool,
    /// `None` if the request was a retry of an earlier grant. It lacks the sequence number.
    pub idempotency_record: Option<IdempotencyRecord>,
}

/// A grant that its caller never received.
#[derive(Debug, Clone, Deserialize)]
pub struct OpenGrant {
    id: IdempotencyKey,
    granted_at_us: i64,
    provider: String,
    /// The store does not know the consumer of a grant that it finds by its id.
    #[serde(default)]
    consumer: String,
    units: Units,
    cost_micros: Micros,
    price_version: u32,
    ttl_ms: u32,
    deployment_id: u64,
    writer_id: u64,
    /// Zero for a version-1 permit.
    sequence: u64,
    /// Another record has settled it since.
    #[serde(default)]
    is_settled: bool,
}

impl OpenGrant {
    /// Returns the refund, if one is due, of a grant that was found by the `unanswered_acquisition`
    /// of `record`. An unknown outcome must leave the call open, so such a record takes the grant's
    /// permit instead. A record without a job takes the grant's.
    pub fn replace_with(self, record: &mut UsageRecord) -> Option<UsageRecord> {
        let (consumer, is_settled) = (record.consumer.clone(), self.is_settled);
        let mut refund = UsageRecord { consumer, ..self.into_refund() };
        if refund.provider == record.provider {
            refund.pools.clone_from(&record.pools);
        }
        record.job = record.job.take().or(refund.job.clone());
        if record.outcome == Outcome::Unknown
            && (&record.provider, &record.sku, &record.job)
                == (&refund.provider, &refund.sku, &refund.job)
        {
            (record.permit, record.called_at) = (refund.permit, refund.called_at);
            (record.unanswered_acquisition, record.log_position) = (None, None);
            return None;
        }
        (!is_settled).then_some(refund)
    }

    pub fn into_refund(mut self) -> UsageRecord {
        let Label { sku, job_name } = Label::split_off(&mut self.provider);
        let Self { id, units, price_version, ttl_ms, deployment_id, writer_id, sequence, .. } =
            self;
        let serial = PermitSerial { deployment_id, writer_id, sequence, ..PermitSerial::default() };
        let (cost, serial) = (self.cost_micros, (sequence > 0).then_some(serial));
        let degraded = serial.is_some() && super::OUTAGE_WRITER_IDS.contains(&writer_id);
        let record = UsageRecord::from_permit(Permit {
            granted_at: datetime_from_micros(self.granted_at_us),
            provider: self.provider,
            consumer: self.consumer,
            job: job_name.map(|name| Arc::new(Job { name, budget: None })),
            sku,
            pools: Vec::new(),
            day_offset: None,
            extra_parts: Vec::new(),
            claims: PermitClaims { id, units, cost, price_version, ttl_ms, degraded, serial },
        });
        UsageRecord { outcome: Outcome::NotSent, is_undelivered: true, deadline: None, ..record }
    }
}

#[derive(Debug, Deserialize)]
pub struct Denied {
    pub denials: Vec<Denial>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct SelectResult {
    pub provider: Option<String>,
    pub cost_micros: i64,
    pub denials: Vec<Denial>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct PlanResult {
    pub allocations: Vec<PlanAllocation>,
    pub unallocated_calls: i64,
    pub denials: Vec<Denial>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct PlanAllocation {
    pub provider: String,
    pub calls: i64,
    pub cost_micros: i64,
    pub finish_at_us: i64,
}

#[derive(Debug, Deserialize)]
pub struct RecordResult {
    pub cost_micros: i64,
    pub day_totals: DayTotals,
    pub status: RecordStatus,
    /// For a refund in an outage, how many repetitions of its permit the mirror has.
    #[serde(default)]
    pub repetition_count: u64,
    /// Set for a new record that has a request id and no permit.
    pub idempotency_record: Option<IdempotencyRecord>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RecordStatus {
    Applied,
    /// The store cannot tell whether the permit was open, so the record has lowered no total.
    Unverified,
    /// The store already had the record.
    Duplicate,
    /// The permit has expired, so the record changed nothing.
    TooLate,
}

/// The stored value of an id, without its leading fingerprint. See `lua/runtime/idempotency.lua`.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "ByteBuf")]
pub struct IdempotencyRecord(pub Arc<[u8]>);

impl From<ByteBuf> for IdempotencyRecord {
    fn from(bytes: ByteBuf) -> Self {
        Self(bytes.into_vec().into())
    }
}

/// A provider's totals for one UTC day.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
pub struct DayTotals {
    pub calls: i64,
    pub units: i64,
    pub cost_micros: i64,
}

#[derive(Debug, Clone, Deserialize)]
pub struct StatusResult {
    pub now_us: i64,
    /// Why the request's call would be denied.
    pub denial: Option<Denial>,
    /// The cost of that call, unless no price tier has room for it.
    pub cost_micros: Option<Micros>,
    /// The reset time and the remaining calls of each limit that the provider has reported.
    #[serde(default)]
    pub upstream_limits: Vec<(i64, i64)>,
    /// The samples of a provider's calls in the UTC day.
    #[serde(default)]
    pub call_samples: UsageSamples,
    /// In the order of the policy.
    pub limits: Vec<LimitUsage>,
    pub pause: Option<Pause>,
    #[serde(default)]
    pub day_totals: DayTotals,
    /// Some of today's calls were posted to [`super::OVERFLOW_CONSUMER`]. Only for a provider.
    #[serde(default)]
    pub has_consumer_overflow: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct LimitUsage {
    /// The size of the limit, including any override.
    pub size: i64,
    /// The maximum of `used`, if that is not `size`: a rate limit's burst.
    pub capacity: Option<i64>,
    pub used: i64,
    pub unattributed: i64,
    /// The amount reserved for unreachable replicas.
    pub withheld: i64,
    /// The id of each replica that has a fraction of a quota or budget, and what it holds.
    pub reservations: Vec<(String, i64)>,
    pub reset_at_us: Option<i64>,
    pub override_until_us: Option<i64>,
    pub paced_size: Option<i64>,
    /// Why this limit alone would deny the request's call.
    pub denial: Option<Denial>,
    pub samples: UsageSamples,
}

#[derive(Debug, Clone, Deserialize)]
pub struct PausedScope {
    pub scope: Scope,
    pub until_us: Option<i64>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Pause {
    pub cause: PauseCause,
    pub until_us: Option<i64>,
    /// The provider asked for a pause longer than its `max_pause`.
    #[serde(default)]
    pub capped: bool,
}

#[derive(Debug, Clone, Copy, Deserialize)]
pub struct AdminResult {
    /// The cost of an adjustment, and zero for other commands.
    pub cost_micros: i64,
    /// The number of rows that an import of totals has written.
    #[serde(default)]
    pub merged_row_count: u64,
}

#[derive(Debug, Clone, Copy, Deserialize)]
pub struct LockResult {
    pub acquired: bool,
}

/// The status of a whole script. After any status but `Ok`, it has written nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ScriptStatus {
    #[default]
    Ok,
    /// The writer is fenced, or Redis has another epoch than the request.
    Stale,
    /// Redis has lost data. The body is a key that is missing, or empty.
    #[strum(serialize = "lost")]
    DataLost,
    /// This replica must not use the namespace. The body says why.
    Refused,
    /// The batch does not start at its log's committed offset. The body is that offset.
    OffsetMismatch,
}

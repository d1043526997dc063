//! The operations of a batch, and the trait that links each request type to its result type.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    AcquireResult, AdminCommand, AdminResult, FlowSummary, Granted, ListFlowsRequest, LockResult,
    OpenGrant, OperationResult, PausedScope, PlanResult, PollQueuesRequest, QueuePosition,
    RecordResult, Rejection, RetainRepeated, SelectResult, StatusResult, datetime_from_micros,
};
use crate::domain::{
    CallTrace, DEFAULT_FALLBACK_TIMEOUT, Fingerprint, IdempotencyKey, Job, Micros, OnNoMatch,
    Permit, PermitClaims, PermitSerial, Policy, ProviderIndex, Route, Strategy, Units, Usage,
    UsageRecord, denial::Scope, suggest_name,
};

/// Each variant has a module in `lua/operations/`.
#[derive(Debug, derive_more::From)]
pub enum Operation {
    Acquire(AcquireRequest),
    Select(SelectRequest),
    Plan(PlanRequest),
    Record(UsageRecord),
    ReplayGrant(Grant),
    Fence(Fence),
    /// Deletes a fenced writer, once the grants of its last batch are refunded.
    #[from(skip)]
    RetireWriter(Fence),
    FindGrant(FindGrantRequest),
    Status(StatusRequest),
    SampleUsage(SampleUsageRequest),
    ListPauses(ListPausesRequest),
    CountCacheResults(CacheResults),
    PollQueues(PollQueuesRequest),
    ListFlows(ListFlowsRequest),
    RetainRepeated(RetainRepeated),
    Admin(AdminCommand),
    Lock(LockRequest),
}

impl Operation {
    /// Returns whether the two operations differ so little that one script operation covers both.
    pub(super) fn can_group_with(&self, next: &Self) -> bool {
        fn get_shared_fields(record: &UsageRecord) -> impl PartialEq {
            let minute = record.called_at.timestamp().div_euclid(60);
            let estimate = record.permit.map(|claims| {
                let serial = claims
                    .serial
                    .map(|serial| (serial.deployment_id, serial.fingerprint, serial.anonymous));
                // A version-1 permit has a settlement key of its own.
                let settlement_key = claims.get_settlement_key(record.called_at);
                let price = (claims.units, claims.cost, claims.price_version);
                (price, claims.ttl_ms, claims.degraded, serial, settlement_key)
            });
            let costs = (record.cost, record.logged_cost);
            let origin = (record.is_undelivered, record.is_sent_once, record.repetition_count);
            let usage = (record.outcome, record.units, costs, origin);
            let feedback = (
                record.feedback.class,
                record.feedback.retry_after,
                record.feedback.is_key_rejected,
            );
            let account = (
                &record.provider,
                &record.consumer,
                &record.job,
                &record.sku,
                (&record.pools, record.day_offset),
                record.follows_permit,
                record.feedback.has_no_result,
            );
            (minute, estimate, usage, feedback, record.unacknowledged_batch, account)
        }
        match (self, next) {
            (Self::Acquire(first), Self::Acquire(next)) => {
                first.parameters == next.parameters && first.parameters.count_extra_parts() == 0
            }
            (Self::Record(first), Self::Record(next)) => {
                get_shared_fields(first) == get_shared_fields(next)
            }
            _ => false,
        }
    }

    /// Returns a hash that is equal for operations that are likely to form a group.
    pub(crate) fn compute_group_key(&self) -> Fingerprint {
        match self {
            Self::Acquire(AcquireRequest { parameters, .. }) => {
                parameters.fingerprint.add_bytes(&parameters.consumer)
            }
            Self::Record(record) => Fingerprint(record.outcome as u32)
                .add_bytes(&record.provider)
                .add_bytes(&record.consumer)
                .add_bytes(record.job.as_ref().map_or("", |job| &job.name)),
            _ => Fingerprint::default(),
        }
    }
}

/// A request that has a result type of its own.
pub trait Request: Into<Operation> {
    type Result;

    /// Returns `None` if the operation or the result belongs to another request type.
    fn downcast_pair(operation: Operation, result: OperationResult)
    -> Option<(Self, Self::Result)>;
}

/// Implements [`Request`], given the [`Operation`] variant and the [`OperationResult`] variants.
macro_rules! impl_request {
    ($variant:ident($request:ty) -> $result:ty { $($pattern:pat => $value:expr),+ }) => {
        impl Request for $request {
            type Result = $result;

            fn downcast_pair(operation: Operation, result: OperationResult) -> Option<(Self, $result)> {
                use OperationResult::*;
                match (operation, result) {
                    $((Operation::$variant(request), $pattern) => Some((request, $value)),)+
                    _ => None,
                }
            }
        }
    };
}

impl_request!(Acquire(AcquireRequest) -> AcquireResult {
    Granted(granted) => AcquireResult::Granted(granted),
    Queued(queued) => AcquireResult::Queued(queued),
    Recalling(denial) => AcquireResult::Recalling(denial),
    Denied(denied) => AcquireResult::Denied(denied)
});
impl_request!(Select(SelectRequest) -> SelectResult { Selected(result) => result });
impl_request!(Plan(PlanRequest) -> PlanResult { Planned(result) => result });
impl_request!(Record(UsageRecord) -> Arc<RecordResult> { Recorded(result) => result });
impl_request!(FindGrant(FindGrantRequest) -> Vec<OpenGrant> { OpenGrants(grants) => grants });
impl_request!(Status(StatusRequest) -> StatusResult { Status(result) => *result });
impl_request!(SampleUsage(SampleUsageRequest) -> () { Applied => () });
impl_request!(ListPauses(ListPausesRequest) -> Vec<PausedScope> { Pauses(pauses) => pauses });
impl_request!(CountCacheResults(CacheResults) -> () { Applied => () });
impl_request!(ListFlows(ListFlowsRequest) -> Vec<FlowSummary> { Flows(flows) => flows });
impl_request!(Admin(AdminCommand) -> AdminResult { Admin(result) => result });
impl_request!(Lock(LockRequest) -> LockResult { Lock(result) => result });

/// A request and its result.
pub struct Decision<R: Request> {
    pub request: R,
    pub result: R::Result,
    /// The request was decided without Redis.
    pub degraded: bool,
}

impl<R: Request> Decision<R> {
    /// `operation` must have been converted from an `R`, and `result` must be its result.
    pub fn new(
        operation: Operation,
        result: OperationResult,
        degraded: bool,
    ) -> Result<Self, Rejection> {
        if let OperationResult::Rejected(rejection) = result {
            return Err(rejection);
        }
        let (request, result) = R::downcast_pair(operation, result)
            .expect("each operation returns its own result type");
        Ok(Self { request, result, degraded })
    }
}

#[derive(Debug, Clone)]
pub struct AcquireRequest {
    pub id: IdempotencyKey,
    pub parameters: AcquireParameters,
    pub trace: Option<Box<CallTrace>>,
}

impl AcquireRequest {
    pub fn build_permit<'a>(&'a self, granted: &'a Granted, policy: &Policy) -> Permit<&'a str> {
        let build_claims = |part: &Granted| PermitClaims {
            id: part.sku.as_ref().map_or(self.id, |sku| self.id.derive_part(sku.index)),
            units: part.units.unwrap_or(self.parameters.units),
            cost: Micros(part.cost_micros),
            price_version: part.price_version,
            ttl_ms: granted.ttl_ms,
            degraded: granted.degraded,
            serial: (part.sequence > 0).then_some(PermitSerial {
                deployment_id: granted.deployment_id,
                writer_id: part.writer_id,
                sequence: part.sequence,
                fingerprint: self.parameters.fingerprint,
                anonymous: self.parameters.anonymous,
            }),
        };
        // A version-1 permit has no pools, and its text is part of its records' fingerprints.
        let pools = policy.list_pools(&granted.provider).filter(|_| granted.sequence > 0);
        let granted_at = datetime_from_micros(granted.granted_at_us);
        let build_part = |part: &Granted| Some((part.sku.clone()?, build_claims(part)));
        Permit {
            granted_at,
            provider: &granted.provider,
            consumer: &self.parameters.consumer,
            job: self.parameters.job.clone(),
            sku: granted.sku.clone(),
            pools: pools.map(str::to_owned).collect(),
            day_offset: policy
                .find_day_offset(&granted.provider, granted_at)
                .filter(|_| granted.sequence > 0),
            claims: build_claims(granted),
            extra_parts: granted.extra_parts.iter().filter_map(build_part).collect(),
        }
    }
}

/// Asks which provider an acquisition would get, and charges nothing.
#[derive(Debug)]
pub struct SelectRequest(pub AcquireParameters);

/// Asks how `call_count` acquisitions would be split among providers, and charges nothing.
#[derive(Debug)]
pub struct PlanRequest {
    pub parameters: AcquireParameters,
    pub call_count: i64,
    /// Calls that count as already made: the total usage at one provider, and the call count.
    pub preceding: Vec<(AcquireParameters, i64)>,
}

/// Asks for the grant of a request id, if it is still open.
#[derive(Debug)]
pub struct FindGrantRequest(pub IdempotencyKey);

/// Asks for the usage of a scope's limits, and for the decision that one call would get.
#[derive(Debug)]
pub struct StatusRequest {
    pub scope: Scope,
    pub units: Units,
    /// The call's cost for a pool or a consumer, which have no price.
    pub cost: Micros,
}

impl StatusRequest {
    pub fn new(scope: Scope) -> Self {
        Self { scope, units: Units::ONE, cost: Micros(0) }
    }
}

/// Adds the current usage of these scopes to the samples from which forecasts are computed.
#[derive(Debug)]
pub struct SampleUsageRequest(pub Vec<Scope>);

/// Asks for the pools, consumers and jobs that an operator has paused.
#[derive(Debug)]
pub struct ListPausesRequest;

/// Adds to a job's totals, once for each `id`.
#[derive(Debug, Clone)]
pub struct CacheResults {
    pub id: IdempotencyKey,
    pub job: Arc<Job>,
    pub provider: String,
    pub consumer: String,
    pub counts: CacheCounts,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct CacheCounts {
    pub hit_count: i64,
    pub miss_count: i64,
    pub saved_micros: i64,
}

/// Acquires a fleet-wide lock that expires after `ttl`, or releases it if `ttl` is `None`.
#[derive(Debug)]
pub struct LockRequest {
    pub id: IdempotencyKey,
    pub ttl: Option<Duration>,
}

/// Adjacent acquisitions with equal parameters are decided as one group.
#[derive(Debug, Clone, PartialEq)]
pub struct AcquireParameters {
    pub fingerprint: Fingerprint,
    pub target: Target,
    pub excluded_providers: Vec<String>,
    pub consumer: String,
    pub job: Option<Arc<Job>>,
    pub units: Units,
    /// Replaces `units` for the providers that it names.
    pub usages: Option<Arc<[(String, Usage)]>>,
    pub lease: Option<Duration>,
    /// The caller gave no request id, so the grant needs no idempotency record.
    pub anonymous: bool,
    pub max_wait: Duration,
    /// How much of `max_wait` has elapsed.
    pub waited: Duration,
    /// Set if the call is a waiter.
    pub queue_position: Option<Box<QueuePosition>>,
    /// The call cannot be held for a recall any longer, so what is still reserved denies it.
    pub has_recall_timed_out: bool,
}

impl AcquireParameters {
    /// Returns the parameters of an anonymous call that does not wait.
    pub fn new(
        fingerprint: Fingerprint,
        target: Target,
        excluded_providers: Vec<String>,
        consumer: String,
        units: Units,
    ) -> Self {
        Self {
            fingerprint,
            target,
            excluded_providers,
            consumer,
            job: None,
            usages: None,
            units,
            lease: None,
            anonymous: true,
            max_wait: Duration::ZERO,
            waited: Duration::ZERO,
            queue_position: None,
            has_recall_timed_out: false,
        }
    }

    pub fn with_usages(mut self, mut usages: Vec<(String, Usage)>) -> Self {
        usages.retain(|(_, usage)| !usage.skus.is_empty() || usage.units != self.units);
        for (provider, usage) in &usages {
            let hash = self.fingerprint.add_bytes(provider).add_integer(usage.units.0);
            self.fingerprint = (usage.skus.iter())
                .fold(hash, |hash, (name, units)| hash.add_bytes(name).add_integer(units.0));
        }
        if let (Target::Provider(_), [(_, usage)]) = (&self.target, &usages[..]) {
            self.units = usage.units;
            usages.retain(|(_, usage)| !usage.skus.is_empty());
        }
        Self { usages: (!usages.is_empty()).then(|| usages.into()), ..self }
    }

    /// Returns the most SKUs beyond the first that the call has on any provider.
    pub fn count_extra_parts(&self) -> u8 {
        let usages = self.usages.iter().flat_map(|usages| usages.iter());
        usages.map(|(_, usage)| usage.skus.len().saturating_sub(1) as u8).max().unwrap_or(0)
    }

    /// A retry may change the job's budget, so only its name is hashed.
    pub fn with_job(self, job: Option<Arc<Job>>) -> Self {
        let fingerprint = job.iter().fold(self.fingerprint, |hash, job| hash.add_bytes(&job.name));
        Self { fingerprint, job, ..self }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Target {
    Provider(String),
    Route(String),
    List(Vec<String>),
}

impl Target {
    /// Returns the target as a route, or an error message that names what the policy lacks.
    pub fn resolve_route(&self, policy: &Policy) -> Result<Route, String> {
        let names = match self {
            Self::Provider(name) => std::slice::from_ref(name),
            Self::List(names) => names,
            Self::Route(name) => {
                return policy.routes.get(name).cloned().ok_or_else(|| {
                    format!("unknown route `{name}`; {}", suggest_name(name, policy.routes.keys()))
                });
            }
        };
        let providers = names.iter().map(|name| find_provider(policy, name));
        Ok(Route {
            providers: providers.collect::<Result<_, _>>()?,
            strategy: Strategy::Priority,
            fallback_timeout: DEFAULT_FALLBACK_TIMEOUT,
            on_no_match: OnNoMatch::Stop,
        })
    }
}

pub fn find_provider(policy: &Policy, name: &str) -> Result<ProviderIndex, String> {
    policy.providers.get_index_of(name).ok_or_else(|| {
        format!("unknown provider `{name}`; {}", suggest_name(name, policy.providers.keys()))
    })
}

/// A grant that was made without Redis. The reconciliation log stores it as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grant {
    pub permit: Permit,
    /// Set if a retry has received an earlier grant: the writer id and the number of this entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repetition_position: Option<(u64, u64)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_us: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<Box<CallTrace>>,
    /// A version-1 entry has these two in place of the permit's serial number.
    #[serde(default, skip_serializing)]
    pub fingerprint: Fingerprint,
    #[serde(default, skip_serializing)]
    pub anonymous: bool,
}

/// Closes a writer whose last batch got no response, and lists the grants of that batch. The
/// reconciliation log stores it as JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    #[serde(rename = "lane")]
    pub writer_id: u64,
    /// The sequence number of the writer's last batch that got a response.
    #[serde(rename = "acknowledged")]
    pub acknowledged_sequence: u64,
}

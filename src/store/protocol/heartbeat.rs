//! The request and the response of `lua/entry/heartbeat.lua`.

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    HEARTBEAT, Reservation, Script, ScriptRequest, convert_to_micros, generate_deployment_id,
    policy_snapshot::{LimitSizes, RollingLimits},
};
use crate::{
    config::RedisSettings,
    domain::{LimitKind, Period, Policy},
};

#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct HeartbeatRequest<'a> {
    /// `None` for a CLI command, which does not join the fleet.
    pub member: Option<MemberReport<'a>>,
    pub now_us: i64,
    /// Unless this is empty, Redis's time must be near one of these.
    pub expected_times_us: Vec<i64>,
    pub currency: &'a str,
    /// The mirror's epoch. If Redis is behind this or the next three fields, it has lost data.
    pub epoch: &'a str,
    /// The deployment id of the mirror.
    pub origin: Option<u64>,
    pub seen_sequence: i64,
    /// The id and the last acknowledged sequence number of each of the replica's writers.
    pub writers: Vec<(u64, u64)>,
    /// The deployment id to use if neither Redis nor the mirror has one.
    pub new_origin: u64,
    /// A key that a script reported as lost.
    pub missing_key: Option<String>,
    pub known_members: Option<&'a MemberList>,
    /// This is the replica's first heartbeat after an outage.
    pub reconnecting: bool,
    /// A replica to unregister, which ends its reservations.
    pub leaving_replica_id: Option<&'a str>,
    /// The replica stays registered if it has a later incarnation.
    pub leaving_incarnation: Option<i64>,
    /// The keys of the offsets of logs that the replica has replayed and deleted.
    pub finished_log_keys: &'a [String],
    /// Where the scan for evicted keys continues, from the previous response.
    pub scan_cursor: u64,
    /// Redis's configuration is known, and lets it evict no key.
    pub has_no_eviction: bool,
    /// A replica is unreachable after this long without a heartbeat.
    pub heartbeat_timeout_ms: u64,
    pub grace_ms: u64,
    pub reservation_ttl_us: i64,
    /// No window of a quota or budget is longer. `None` if the policy has a balance.
    pub longest_window_us: Option<i64>,
    pub include_memory_info: bool,
}

#[skip_serializing_none]
#[derive(Serialize)]
pub struct MemberReport<'a> {
    pub id: &'a str,
    /// Rises with each start of a process on the replica's data directory.
    pub incarnation: i64,
    pub heartbeat_number: u64,
    /// A [`ReplicaMetadata`].
    pub metadata_json: String,
    /// Redis has everything that this replica has decided.
    pub synchronized: bool,
    /// The reservation on the replica's disk. It takes no other but the one in the response.
    pub reservation: Option<&'a Reservation>,
    /// The replica's mirror cannot follow the counters, so it could not lower a reservation.
    pub declines_reservation: bool,
    /// In hexadecimal, as in a batch.
    pub policy_digest: String,
    /// These two are set until a response has shown that Redis has them.
    pub rolling_limits: Option<RollingLimits>,
    pub limit_sizes: Option<LimitSizes>,
}

impl<'a> HeartbeatRequest<'a> {
    pub fn new(settings: &RedisSettings, policy: &'a Policy, now_us: i64) -> Self {
        Self {
            now_us,
            currency: &policy.currency,
            new_origin: generate_deployment_id(),
            // A replica that waits for a few commands to time out must not count as unreachable.
            heartbeat_timeout_ms: (4 * settings.timeout.as_millis() as u64).max(3000),
            grace_ms: settings.grace.as_millis() as u64,
            reservation_ttl_us: convert_to_micros(settings.reservation_ttl),
            longest_window_us: count_longest_window_days(policy).map(|days| days * 86_400_000_000),
            ..Self::default()
        }
    }
}

/// The count allows for a change of the time zone's offset.
fn count_longest_window_days(policy: &Policy) -> Option<i64> {
    let mut limits = (policy.providers.values().flat_map(|provider| &provider.limits))
        .chain(policy.pools.values().flat_map(|pool| &pool.limits))
        .chain(policy.consumers.values().flat_map(|consumer| &consumer.limits));
    limits.try_fold(0, |days, limit| match limit.kind {
        LimitKind::Calendar(Period::Ever) => None,
        LimitKind::Calendar(Period::Month { .. }) => Some(32),
        LimitKind::Calendar(Period::Week) => Some(days.max(8)),
        LimitKind::Calendar(_) => Some(days.max(2)),
        _ => Some(days),
    })
}

impl ScriptRequest for HeartbeatRequest<'_> {
    const SCRIPT: &'static LazyLock<Script> = &HEARTBEAT;
    type Response = HeartbeatResponse;
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct HeartbeatResponse {
    pub now_us: i64,
    /// `now_us` is near none of the expected times. Nothing was written, and no other field is set.
    pub has_clock_jumped: bool,
    pub change_sequence: i64,
    pub epoch: String,
    /// The deployment id.
    pub origin: u64,
    /// `epoch` has everything that the mirror's epoch had.
    pub continues_mirror: bool,
    /// Redis is waiting for some replica to merge its mirror.
    pub restoring: bool,
    /// Redis has restarted or failed over, and some member has yet to say whether it lost data.
    pub awaits_members: bool,
    /// A process that started later has the sender's replica id.
    pub is_superseded: bool,
    pub last_loss_ms: Option<i64>,
    pub replicas: Vec<Peer>,
    /// The fraction that the sender may take once its mirror has reached `change_sequence`.
    pub fraction: Option<u32>,
    /// Some call is waiting for the holders to acknowledge this change sequence number.
    pub recall_sequence: i64,
    /// Some replica may have made grants since this time that Redis lacks.
    pub pending_since_us: Option<i64>,
    /// These two are the sender's [`super::AllowanceParameters`].
    pub replica_count: usize,
    pub divisor: usize,
    /// Redis has the `rolling_limits` and the `limit_sizes` of the sender's policy.
    pub has_policy: bool,
    pub scan_cursor: u64,
    /// The number of idempotency records in Redis.
    pub id_count: u64,
    /// Some of them have expired.
    pub has_due_ids: bool,
    pub max_memory: Option<i64>,
    pub used_memory: Option<i64>,
    pub eviction_policy: Option<String>,
}

/// The members that Redis had at a change sequence number of an epoch.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MemberList {
    pub epoch: String,
    pub sequence: i64,
    /// Sorted by id.
    pub peers: Arc<[Peer]>,
}

/// A registered replica. The mirror's checkpoint stores it as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    pub id: String,
    #[serde(alias = "seen_ms")]
    pub last_seen_ms: i64,
    #[serde(alias = "absent")]
    pub unreachable: bool,
    #[serde(alias = "about")]
    pub metadata_json: String,
    /// These three are as in [`Reservation`].
    pub fraction: u32,
    pub acknowledged: i64,
    pub expires_at_us: i64,
}

impl Peer {
    pub fn parse_metadata(&self) -> ReplicaMetadata {
        serde_json::from_str(&self.metadata_json).unwrap_or_default()
    }
}

/// What status shows about a replica. Redis stores it as JSON.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaMetadata {
    pub host: String,
    pub address: String,
    pub version: String,
    #[serde(rename = "policy")]
    pub policy_digest: String,
    pub backlog: u64,
    pub cache: CacheReport,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheReport {
    /// "disk" or a bucket's URL. Empty if the replica caches nothing.
    pub location: String,
    /// The digest of the purges that the replica applies.
    pub purge_digest: u64,
}

impl ReplicaMetadata {
    /// Describes this process.
    pub fn new(policy_digest: u64, backlog: u64, cache: CacheReport, address: String) -> Self {
        Self {
            address,
            host: gethostname::gethostname().to_string_lossy().into_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            policy_digest: format!("{policy_digest:016x}"),
            backlog,
            cache,
        }
    }
}

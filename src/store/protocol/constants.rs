//! The constants that Rust and Lua share. Lua reads them from the module `runtime/constants`.

use std::{ops::Range, time::Duration};

use itertools::Itertools;
use serde_json::{Value, json};
use strum::VariantNames;

use super::{RecordStatus, Rejection, ScriptStatus};
use crate::domain::{
    IdempotencyKey, MAX_LEASE, OVERFLOW_JOB, OnOutage, Outcome, ResponseClass, Units,
    denial::{DenialReason, PauseCause},
    generate_id,
    status::{SAMPLE_HORIZON, SAMPLE_INTERVAL},
};

/// Lua numbers are exact up to this value, so it stands for a wait, time or count without an end.
pub const INFINITY: i64 = 1 << 53;
/// The largest total, chosen so that the sum of two totals is still exact in Lua.
pub const MAX_TOTAL: i64 = 4_000_000_000_000_000;
/// Replicas follow a jump of Redis's clock up to this size at once. A row that is dated further
/// ahead was written while some clock was wrong.
const MAX_CLOCK_JUMP: Duration = Duration::from_secs(10);
/// The expiry time, in seconds, that stands for none in the index of keys.
pub const NO_EXPIRY_S: i64 = 100_000_000_000;
/// How long the idempotency record of a grant outlives its lease.
pub const ID_TTL_AFTER_LEASE: Duration = Duration::from_mins(15);
/// The TTL of the idempotency record of an admin command.
const COMMAND_ID_TTL: Duration = Duration::from_mins(17);
/// The TTL of the idempotency record of a call that had no permit.
const RECORD_ID_TTL: Duration = Duration::from_hours(24);
/// How long after its grant a permit can be recorded.
pub const PERMIT_TTL: Duration = Duration::from_hours(7 * 24);
/// Once this many consumers have called in a UTC day, new undeclared consumers share a ledger row.
pub const MAX_DAILY_CONSUMERS: u32 = 5000;
/// The ledger's name for those consumers. No consumer can have this name, or the next two.
pub const OVERFLOW_CONSUMER: &str = "(other)";
/// The ledger's name for the part of a refund that exceeds what its call was charged.
pub const REFUND_CONSUMER: &str = "(refunds)";
/// The ledger's name for the cost of repricing the calls that an import has added.
pub const IMPORT_CONSUMER: &str = "(imports)";
/// The consumer for which status checks availability. It can have neither limits nor a pause.
pub const PROBE_CONSUMER: &str = "(any)";

/// A job is kept for this many days after the UTC day of its last call.
pub const JOB_HISTORY_DAYS: u32 = 35;
/// Once this many jobs were active in a UTC day, new jobs without a budget share their totals. At
/// twice this number, new jobs with a budget are denied.
pub const MAX_DAILY_JOBS: u32 = 5000;

/// The version of the keys in Redis, of the SQLite files, of logs and of exports.
pub const FORMAT_VERSION: u32 = 2;
/// The deployment id of all data and permits that version 1 created.
pub const VERSION1_DEPLOYMENT_ID: u64 = 1;
pub const MAX_DEPLOYMENT_ID: u64 = (1 << 48) - 1;
/// The ids from which a writer picks its own, in Redis or in the embedded store.
pub const WRITER_IDS: Range<u64> = 2..1 << 47;
/// The ids from which a replica picks the one for its grants without Redis.
pub const OUTAGE_WRITER_IDS: Range<u64> = WRITER_IDS.end..1 << 48;

/// A replica's fraction of each quota and budget is an integer, in parts of this number.
pub const FRACTION_SCALE: u32 = 10_000;
/// Redis raises no reservation of a limit for this long after a recall.
pub const RAISE_DELAY: Duration = Duration::from_secs(1);
/// The largest `max_wait`.
pub const MAX_WAIT: Duration = Duration::from_hours(1);
/// The waiters of a replica that has not been heard from for this long no longer delay anyone.
pub const WAIT_LEASE: Duration = Duration::from_secs(1);
/// The end of an outage is unknown, so a denied caller is told to retry after this interval.
const OUTAGE_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The columns of a ledger row, in stored order. A totals row ends after `BilledUnits`.
#[derive(Debug, Clone, Copy, strum::EnumCount, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum LedgerColumn {
    Version,
    Calls,
    Units,
    Cost,
    BilledUnits,
    UnconfirmedCalls,
    UnconfirmedCost,
    DegradedCalls,
    DegradedCost,
    AdjustedUnits,
    AdjustedCost,
    WouldDenyCalls,
    MatchedCalls,
    NoMatchCalls,
}

/// The columns of a job's row for one provider and consumer, in stored order.
#[derive(Debug, Clone, Copy, strum::EnumCount, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum JobColumn {
    Version,
    Calls,
    Units,
    Cost,
    CacheHits,
    CacheMisses,
    ThrottledCalls,
    SavedCost,
}

/// The fields of a job's two other rows. They have no space, unlike `PROVIDER CONSUMER`.
pub const JOB_COST_FIELD: &str = "cost";
pub const JOB_ACTIVITY_FIELD: &str = "activity";

/// The number of summed columns in a row of a job, of the ledger, of the totals, and of a counter.
pub const JOB_WIDTH: usize = <JobColumn as strum::EnumCount>::COUNT;
pub const LEDGER_WIDTH: usize = <LedgerColumn as strum::EnumCount>::COUNT;
pub const TOTALS_WIDTH: usize = LedgerColumn::BilledUnits as usize + 1;
pub const COUNTER_WIDTH: usize = 7;

/// The names of keys after the namespace prefix. A name that ends in `:` takes a suffix.
pub mod key_names {
    pub const META: &str = "meta";
    pub const IDS: &str = "ids";
    pub const STATE: &str = "state";
    pub const ROLLING: &str = "rolling";
    pub const CONCURRENT: &str = "concurrent";
    pub const BASELINES: &str = "baselines";
    pub const BALANCES: &str = "balances";
    pub const OVERRIDES: &str = "controls";
    pub const PURGES: &str = "purges";
    pub const SAMPLES: &str = "samples";
    pub const OPENINGS: &str = "openings";
    pub const ZONES: &str = "zones";
    pub const POOL: &str = "pool:";
    pub const MEMBERSHIPS: &str = "memberships:";
    pub const WINDOW: &str = "window:";
    pub const SLOTS: &str = "slots:";
    pub const LEDGER: &str = "ledger:";
    pub const SKUS: &str = "skus:";
    pub const TOTALS: &str = "totals:";
    pub const AUDIT: &str = "audit:";
    pub const JOB: &str = "job:";
    pub const LOG: &str = "log:";
    pub const PERMITS: &str = "permits:";
    pub const DEPLOYMENTS: &str = "deployments";
    /// Only a mirror has this key.
    pub const OUTAGE_USAGE: &str = "outage_usage";
}

/// Returns the id of a new deployment. It is even: see `lua/replication/deployments.lua`.
pub fn generate_deployment_id() -> u64 {
    2 * generate_id(1..MAX_DEPLOYMENT_ID / 2)
}

/// Returns the source of the Lua module `runtime/constants`.
pub(super) fn generate_lua_constants() -> String {
    let by_name =
        |names: &[&str]| Value::from_iter(names.iter().map(|&name| (name.to_uppercase(), name)));
    let by_index =
        |names: &[&str]| Value::from_iter(names.iter().map(|name| name.to_uppercase()).zip(1..));
    let numbers = json!({
        "INFINITY": INFINITY,
        "MAX_TOTAL": MAX_TOTAL,
        "MAX_CLOCK_JUMP_US": MAX_CLOCK_JUMP.as_micros(),
        "NO_EXPIRY_S": NO_EXPIRY_S,
        "ONE_UNIT": Units::ONE,
        "MAX_LEASE_S": MAX_LEASE.as_secs(),
        "ID_TTL_AFTER_LEASE_MS": ID_TTL_AFTER_LEASE.as_millis(),
        "ID_LENGTH": IdempotencyKey::LEN,
        "COMMAND_ID_TTL_MS": COMMAND_ID_TTL.as_millis(),
        "RECORD_ID_TTL_MS": RECORD_ID_TTL.as_millis(),
        "PERMIT_TTL_S": PERMIT_TTL.as_secs(),
        "MAX_DAILY_CONSUMERS": MAX_DAILY_CONSUMERS,
        "OVERFLOW_CONSUMER": OVERFLOW_CONSUMER,
        "REFUND_CONSUMER": REFUND_CONSUMER,
        "FORMAT_VERSION": FORMAT_VERSION.to_string(),
        "VERSION1_DEPLOYMENT_ID": VERSION1_DEPLOYMENT_ID,
        "MIN_OUTAGE_WRITER_ID": OUTAGE_WRITER_IDS.start,
        "FRACTION_SCALE": FRACTION_SCALE,
        "RAISE_DELAY_US": RAISE_DELAY.as_micros(),
        "MAX_WAIT_US": MAX_WAIT.as_micros(),
        "WAIT_LEASE_US": WAIT_LEASE.as_micros(),
        "OUTAGE_RETRY_US": OUTAGE_RETRY_INTERVAL.as_micros(),
        "SAMPLE_INTERVAL_S": SAMPLE_INTERVAL.as_secs(),
        "SAMPLE_HORIZON_S": SAMPLE_HORIZON.as_secs(),
        "LEDGER_WIDTH": LEDGER_WIDTH,
        "TOTALS_WIDTH": TOTALS_WIDTH,
        "COUNTER_WIDTH": COUNTER_WIDTH,
    });
    let tables = json!({
        "LedgerColumn": by_index(LedgerColumn::VARIANTS),
        "JobColumn": by_index(JobColumn::VARIANTS),
        "Job": {
            "WIDTH": JOB_WIDTH,
            "COST_FIELD": JOB_COST_FIELD, "ACTIVITY_FIELD": JOB_ACTIVITY_FIELD,
            "MAX_DAILY_COUNT": MAX_DAILY_JOBS, "OVERFLOW_NAME": OVERFLOW_JOB,
        },
        "Status": {
            "OK": <&str>::from(ScriptStatus::Ok), "STALE": <&str>::from(ScriptStatus::Stale),
            "DATA_LOST": <&str>::from(ScriptStatus::DataLost),
            "REFUSED": <&str>::from(ScriptStatus::Refused),
            "OFFSET_MISMATCH": <&str>::from(ScriptStatus::OffsetMismatch),
        },
        "Rejection": by_name(Rejection::VARIANTS),
        "RecordStatus": by_name(&[RecordStatus::VARIANTS, Rejection::VARIANTS].concat()),
        "Reason": by_name(DenialReason::VARIANTS),
        "PauseCause": by_name(PauseCause::VARIANTS),
        "OnOutage": { "ALLOW": OnOutage::Allow, "DENY": OnOutage::Deny },
        "Outcome": {
            "BILLED": Outcome::Billed, "UNBILLED": Outcome::Unbilled,
            "NOT_SENT": Outcome::NotSent, "UNKNOWN": Outcome::Unknown,
        },
        "ResponseClass": {
            "HEALTHY": ResponseClass::Healthy, "THROTTLED": ResponseClass::Throttled,
            "EXHAUSTED": ResponseClass::Exhausted, "NO_MATCH": ResponseClass::NoMatch,
        },
        "KeyName": {
            "META": key_names::META, "IDS": key_names::IDS, "STATE": key_names::STATE,
            "LEDGER": key_names::LEDGER, "TOTALS": key_names::TOTALS,
            "OVERRIDES": key_names::OVERRIDES, "WINDOW": key_names::WINDOW,
            "BALANCES": key_names::BALANCES, "PERMITS": key_names::PERMITS,
            "DEPLOYMENTS": key_names::DEPLOYMENTS, "OUTAGE_USAGE": key_names::OUTAGE_USAGE,
            "JOB": key_names::JOB, "SKUS": key_names::SKUS, "CONCURRENT": key_names::CONCURRENT,
            "BASELINES": key_names::BASELINES, "PURGES": key_names::PURGES,
            "SAMPLES": key_names::SAMPLES, "LOG": key_names::LOG,
            "OPENINGS": key_names::OPENINGS, "ZONES": key_names::ZONES, "POOL": key_names::POOL,
            "SLOTS": key_names::SLOTS, "ROLLING": key_names::ROLLING,
            "MEMBERSHIPS": key_names::MEMBERSHIPS,
        },
    });
    let constants = [numbers, tables].into_iter().filter_map(|group| group.as_object().cloned());
    format!("return {}\n", format_lua_value(&constants.flatten().collect()))
}

fn format_lua_value(value: &Value) -> String {
    let Value::Object(fields) = value else { return value.to_string() };
    let mut fields =
        fields.iter().map(|(name, value)| format!("{name} = {}", format_lua_value(value)));
    format!("{{ {} }}", fields.join(", "))
}

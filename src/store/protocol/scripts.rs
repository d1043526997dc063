//! Links the files under `lua/` into scripts, and defines what every script returns.

use std::sync::LazyLock;

use serde::{Serialize, de::DeserializeOwned};

use super::{ScriptStatus, generate_lua_constants};

macro_rules! include_lua {
    ($name:literal) => {
        include_str!(concat!("../../../lua/", $name, ".lua"))
    };
}

macro_rules! include_modules {
    ($($name:literal)*) => {
        &[$(($name, include_lua!($name))),*]
    };
}

/// The name and the source of each module that a script can `require`.
pub(in crate::store) const MODULES: &[(&str, &str)] = include_modules!(
    "runtime/batch_context" "runtime/commands" "runtime/date" "runtime/idempotency"
    "runtime/integer_math" "runtime/keys" "runtime/policy_cache" "runtime/row_cache"
    "runtime/change_set" "runtime/retained_rows" "runtime/row_history" "runtime/version1_grant"
    "rules/accounts" "rules/circuit_breaker" "rules/grants" "rules/ledger" "rules/overrides"
    "rules/permits" "rules/pricing" "rules/routing" "rules/settlement" "rules/upstream_limits"
    "rules/limits/calendar" "rules/limits/concurrent" "rules/limits/interface" "rules/limits/rate"
    "rules/limits/rolling" "rules/limits/reported_usage" "rules/pool_members"
    "runtime/postings" "rules/jobs" "rules/limit_sets" "rules/skus" "rules/usage_samples"
    "rules/counter_rebuild" "rules/opening_balances" "rules/zone_changes"
    "rules/limits/pacing" "operations/count_cache_results" "operations/list_pauses"
    "rules/repeated_grants" "rules/waiting/backlog" "rules/waiting/directory" "rules/waiting/flows"
    "rules/waiting/order" "rules/waiting/queues"
    "operations/list_flows" "operations/poll_queues" "operations/retain_repeated"
    "replication/allowance" "replication/baselines" "replication/rolling_windows"
    "replication/change_feed" "replication/consistency" "replication/limit_sizes"
    "replication/deployments" "replication/epochs" "replication/holders" "replication/late_grants"
    "replication/local_reservation" "replication/membership" "replication/permit_settlement"
    "replication/imported_slices" "replication/imported_totals"
    "replication/pins" "replication/allowance_fractions"
    "replication/repeated_refunds" "replication/repeated_replays"
    "replication/revocations" "replication/repeated_permits" "replication/independent_rows"
    "replication/reservation_steps" "replication/reservations" "replication/row_merge"
    "replication/bulk_settlement" "replication/server_identity" "replication/writers"
    "migration/last_batch" "migration/namespace" "migration/permits"
    "operations/acquire" "operations/admin" "operations/fence" "operations/find_grant"
    "operations/lock" "operations/plan" "operations/record" "operations/replay_grant"
    "operations/sample_usage" "operations/select" "operations/status"
);

pub static DECIDE: LazyLock<Script> =
    LazyLock::new(|| Script::new_function("decide", include_lua!("entry/decide")));
pub static HEARTBEAT: LazyLock<Script> =
    LazyLock::new(|| Script::new_function("heartbeat", include_lua!("entry/heartbeat")));
pub static LIST_CHANGES: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_lua!("entry/list_changes"), ""));
pub static READ_HASHES: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_lua!("entry/read_hashes"), ""));
pub static MERGE_ROWS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_lua!("entry/merge_rows"), ""));
pub static EXPIRE_IDS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_lua!("entry/expire_ids"), " flags=allow-oom"));

pub struct Script {
    /// The linked modules and entry script, for the embedded store.
    pub source: String,
    pub eval_source: String,
    pub sha: String,
    pub function: Option<RedisFunction>,
}

/// A library of one Redis function. Both are named after a hash of the code, so that replicas of
/// two releases can share a Redis.
pub struct RedisFunction {
    pub name: String,
    pub library: String,
}

impl Script {
    fn new(entry: &str, flags: &str) -> Self {
        let source = link_selected_modules(entry, list_required_modules(entry));
        Self::from_parts(&source, flags, source.clone())
    }

    /// For an entry script that returns a function of the input, which can be called repeatedly.
    fn new_function(entry_name: &str, entry: &str) -> Self {
        let source = link_modules(entry);
        let loader = format!("local function load_entry(KEYS)\n{source}end\n");
        let script =
            Self::from_parts(&format!("{loader}return load_entry(KEYS)(ARGV[1])"), "", source);
        let body = loader + include_lua!("entry/redis_function");
        let name = format!("quotakeeper_{entry_name}_{}", redis::Script::new(&body).get_hash());
        let library = format!("#!lua name={name}\nlocal FUNCTION_NAME = \"{name}\"\n{body}");
        Self { function: Some(RedisFunction { name, library }), ..script }
    }

    fn from_parts(eval_body: &str, flags: &str, source: String) -> Self {
        // With a shebang, a full or read-only Redis refuses the script before it starts, never
        // partway. Redis treats a function without flags in the same way.
        let eval_source = format!("#!lua{flags}\n{eval_body}");
        let sha = redis::Script::new(&eval_source).get_hash().to_owned();
        Self { source, eval_source, sha, function: None }
    }
}

/// Returns the modules that `entry` can load. Redis blocks while it compiles a script, so one that is
/// compiled at its first use has no others. A computed module name can be any.
fn list_required_modules(entry: &str) -> Vec<&'static (&'static str, &'static str)> {
    let (mut required, mut unread_sources) = (Vec::new(), vec![entry]);
    while let Some(source) = unread_sources.pop() {
        for arguments in source.split("require(").skip(1) {
            let name = arguments.strip_prefix('"').and_then(|text| text.split_once("\")"));
            match MODULES.iter().find(|module| name.is_some_and(|(name, _)| name == module.0)) {
                Some(module) if required.contains(&module) => {}
                Some(module) => {
                    required.push(module);
                    unread_sources.push(module.1);
                }
                None if arguments.starts_with("\"runtime/constants\")") => {}
                None => return MODULES.iter().collect(),
            }
        }
    }
    required
}

/// Returns `entry`, preceded by a `require` that knows every module.
pub(in crate::store) fn link_modules(entry: &str) -> String {
    link_selected_modules(entry, MODULES.iter().collect())
}

fn link_selected_modules(entry: &str, modules: Vec<&(&str, &str)>) -> String {
    let constants = generate_lua_constants();
    let mut source =
        format!("{}function run_module(module_name)\n", include_lua!("runtime/loader"));
    for (name, body) in [("runtime/constants", &*constants)].iter().chain(modules) {
        source.extend(["if module_name == \"", name, "\" then\n", body, "end\n"]);
    }
    source + "end\n" + entry
}

/// The input of an entry script other than [`DECIDE`], whose input [`super::BatchEncoder`] builds.
pub trait ScriptRequest: Serialize {
    const SCRIPT: &'static LazyLock<Script>;
    /// The type that the response's body encodes.
    type Response: DeserializeOwned;
}

/// What every entry script returns: a status, then up to two strings.
#[derive(Debug, Default)]
pub struct ScriptResponse {
    pub status: ScriptStatus,
    pub body: Vec<u8>,
    /// An encoded [`super::ChangeSet`] for the mirror, or empty.
    pub changes: Vec<u8>,
}

impl FromIterator<Vec<u8>> for ScriptResponse {
    fn from_iter<I: IntoIterator<Item = Vec<u8>>>(parts: I) -> Self {
        let mut parts = parts.into_iter();
        let [status, body, changes] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        Self { status: String::from_utf8_lossy(&status).parse().unwrap_or_default(), body, changes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn script_has_only_the_modules_that_it_can_load() {
        let list_names =
            |entry| Vec::from_iter(list_required_modules(entry).iter().map(|module| module.0));
        assert_eq!(list_names(r#"require("runtime/keys")"#), ["runtime/keys"]);
        assert!(list_names(r#"require("rules/grants")"#).contains(&"runtime/commands"));
        assert_eq!(list_names(r#"require("operations/" .. name)"#).len(), MODULES.len());
        assert!(!READ_HASHES.source.contains("operations/acquire"));
    }
}

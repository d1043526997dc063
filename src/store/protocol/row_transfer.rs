//! The requests and responses of the scripts that read, merge and expire stored data in bulk.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{
    EXPIRE_IDS, LIST_CHANGES, MERGE_ROWS, READ_HASHES, Script, ScriptRequest,
    policy_snapshot::RollingLimits,
};

/// Some or all rows of one hash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HashRows<Text = String> {
    pub key: Text,
    /// Zero if the key never expires.
    pub expires_at_s: i64,
    /// Alternates each field and its encoded row.
    pub fields_and_rows: Vec<Text>,
}

/// The input of `lua/entry/list_changes.lua`.
#[derive(Serialize)]
pub struct ListChangesRequest<'a> {
    pub epoch: &'a str,
    pub seen_sequence: i64,
    /// Selects the ledger's feed, rather than that of all other hashes.
    pub is_ledger: bool,
    /// The change sequence number up to which the feed has been listed.
    pub cursor: i64,
}

#[derive(Deserialize)]
pub struct ChangedKeys {
    pub keys: Vec<String>,
    /// It equals `change_sequence` at the end of the feed.
    pub cursor: i64,
    pub change_sequence: i64,
}

impl ScriptRequest for ListChangesRequest<'_> {
    const SCRIPT: &'static LazyLock<Script> = &LIST_CHANGES;
    type Response = ChangedKeys;
}

/// The input of `lua/entry/read_hashes.lua`. The response is the number of hashes read.
#[derive(Serialize)]
pub struct ReadHashesRequest<'a> {
    pub epoch: &'a str,
    pub seen_sequence: i64,
    pub now_us: i64,
    pub keys: &'a [String],
}

impl ReadHashesRequest<'_> {
    pub const MAX_KEYS: usize = 500;
}

impl ScriptRequest for ReadHashesRequest<'_> {
    const SCRIPT: &'static LazyLock<Script> = &READ_HASHES;
    type Response = usize;
}

/// The input of `lua/entry/merge_rows.lua`. The response is the number of rows written.
#[derive(Serialize)]
pub struct MergeRowsRequest<'a> {
    pub now_us: i64,
    /// The store is Redis, whose change feeds must list the merged hashes.
    pub is_replicated: bool,
    /// The last epoch of the mirror that the rows come from, which a later restoration can merge
    /// again. `None` for a backup.
    pub mirror_epoch: Option<&'a str>,
    /// The deployment id of the store that the rows come from.
    pub origin: u64,
    /// Set if the store is embedded and empty, so that it inherits `origin`. It is a new id.
    pub new_origin: Option<u64>,
    /// For a backup, these two tell what each deployment has contributed to a `rolling` limit.
    pub rolling_limits: &'a RollingLimits,
    pub deployment_rows: &'a [String],
    /// Zero for a mirror.
    pub exported_at_us: i64,
    pub hashes: &'a [HashRows],
}

impl ScriptRequest for MergeRowsRequest<'_> {
    const SCRIPT: &'static LazyLock<Script> = &MERGE_ROWS;
    type Response = u64;
}

/// The input of `lua/entry/expire_ids.lua`. The response is the number of ids examined.
#[derive(Serialize)]
pub struct ExpireIdsRequest {
    pub now_us: i64,
    /// The script stops reading expiry buckets once it has this many ids.
    pub max_count: u64,
    /// Grants that have no usage record are kept beyond their expiry.
    pub has_spare_memory: bool,
}

impl ScriptRequest for ExpireIdsRequest {
    const SCRIPT: &'static LazyLock<Script> = &EXPIRE_IDS;
    type Response = u64;
}

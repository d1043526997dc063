//! An operator's commands, which `lua/operations/admin.lua` applies.

use chrono::{DateTime, NaiveDate, Utc};

use super::HashRows;
use crate::domain::{
    CacheFilter, Fingerprint, IdempotencyKey, Micros, SkuPart, Units, denial::Scope,
};

#[derive(Debug)]
pub struct AdminCommand {
    pub id: IdempotencyKey,
    pub fingerprint: Fingerprint,
    pub action: AdminAction,
    pub audit_entry_json: String,
}

#[derive(Debug)]
pub enum AdminAction {
    /// Without `until`, the pause lasts until `Resume`.
    Pause {
        scope: Scope,
        until: Option<DateTime<Utc>>,
    },
    Resume {
        scope: Scope,
    },
    Override {
        scope: Scope,
        limit: String,
        extra: i64,
        until: DateTime<Utc>,
    },
    Adjust {
        provider: String,
        sku: Option<SkuPart>,
        consumer: String,
        occurred_at: DateTime<Utc>,
        calls: i64,
        units: Units,
        cost: Option<Micros>,
        /// The provider's date at `occurred_at`.
        date: NaiveDate,
        /// Set for an opening balance, which conflicts with another one from this date on.
        opening_since: Option<NaiveDate>,
    },
    /// Merges a backup's totals of one price period, and reprices the calls that they add.
    ImportTotals {
        provider: String,
        /// Set if the price is that of a SKU.
        sku: Option<SkuPart>,
        /// A time in the period, at which the change of its cost is posted.
        occurred_at: DateTime<Utc>,
        /// The deployment id of the backup.
        origin: u64,
        /// An earlier import has repriced calls in the backup.
        has_repricing: bool,
        hashes: Vec<HashRows>,
    },
    /// Only writes the audit entry, for a balance of `scope` that has replaced another.
    Rename {
        scope: String,
    },
    /// Only writes the audit entry, for a change of the configuration.
    Reload {
        scope: String,
    },
    /// Invalidates the cache entries that the filter selects.
    Purge(CacheFilter),
    /// Ends the reservations of a replica, and removes it from the fleet.
    Release {
        replica_id: String,
    },
}

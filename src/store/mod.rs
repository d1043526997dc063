//! Stores the counters and runs the Lua scripts on them, in Redis or in the embedded store.

mod batcher;
mod cache_purges;
mod call_log;
mod clock;
mod commands;
mod context;
mod directory_lock;
mod embedded;
mod executor;
mod failover;
mod jobs;
mod ledger;
mod line_reader;
#[cfg(test)]
mod lua_tests;
mod maintenance;
pub mod protocol;
mod reconciliation_log;
mod redis;
mod reserved_excess;
mod retention;
#[cfg(test)]
pub(crate) mod simulated;
mod totals;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;

pub(crate) use batcher::{BatchResponse, Batcher, UndeliveredSender};
pub use clock::Clock;
pub use commands::{ImportSummary, ReconcileOptions, export_backup, import_backup, reconcile_logs};
pub use executor::StoreError;
pub(crate) use failover::{Staleness, StoreHealth};
pub(crate) use jobs::{JobCounts, JobReport};
pub(crate) use ledger::{LedgerRow, LedgerTotals};
pub(crate) use protocol::datetime_from_micros;
pub use reconciliation_log::{LogEntry, LogReader, ReplaySummary, UndeliveredRecord};
pub(crate) use reserved_excess::{Reservations, format_amount};
pub(crate) use totals::TotalsQuery;

use self::{
    call_log::CallLog,
    context::StoreContext,
    embedded::{DatabaseRole, EmbeddedStore, LuaRuntime, WriteFailure},
    executor::ScriptExecutor,
    failover::{Failover, Feed, RedisWriter, generate_replica_id, list_new_records},
    maintenance::Maintenance,
    protocol::{
        BatchEncoder, CacheReport, DECIDE, Keys, OUTAGE_WRITER_IDS, Operation, OperationResult,
        WRITER_IDS, decode_results,
    },
    retention::Retention,
};
use crate::{
    config::{Config, DEFAULT_NAMESPACE, StoreSettings},
    domain::{generate_id, status::StoreState},
};

/// A replica's store, which decides batches in the configured backend.
#[derive(derive_more::Deref)]
pub(crate) struct Store {
    #[deref(forward)]
    context: Arc<StoreContext>,
    /// `None` for the embedded store.
    failover: Option<Arc<Failover>>,
    maintenance: Maintenance,
}

impl Store {
    /// Succeeds without Redis, but fails if Redis rejects the credentials or the scripts.
    pub async fn open(config: &Config, clock: Clock) -> anyhow::Result<Arc<Self>> {
        let (server, keys) = (&config.server, Keys::new(get_namespace(config)));
        let (role, writer_ids, redis) = match &config.store {
            StoreSettings::Embedded => (DatabaseRole::Embedded, WRITER_IDS, None),
            StoreSettings::Redis(redis) => (DatabaseRole::Mirror, OUTAGE_WRITER_IDS, Some(redis)),
        };
        let embedded = EmbeddedStore::open(&server.data_dir, role, &keys).await?;
        if redis.is_none() {
            let currency = config.policy.currency.clone();
            let ledger_prefix = keys.build_key(protocol::key_names::LEDGER);
            embedded
                .run_task(move |runtime| claim_currency(runtime, &currency, &ledger_prefix))
                .await?;
        }
        let context = Arc::new(StoreContext {
            clock,
            policy: ArcSwap::from_pointee(config.policy.clone()),
            replica_id: ArcSwap::from_pointee(embedded.run_task(load_replica_id).await?),
            local_writer_id: generate_id(writer_ids).into(),
            keys,
            embedded,
            retention: Retention::new(server.id_memory).into(),
            call_log: CallLog::open(server)?,
            http_address: Default::default(),
            cache_report: CacheReport { location: config.describe_cache(), purge_digest: 0 }.into(),
        });
        let supervisor = match redis {
            Some(redis) => Some(Failover::open(context.clone(), redis, server).await?),
            None => None,
        };
        let failover = supervisor.as_ref().map(|supervisor| supervisor.failover.clone());
        let maintenance = Maintenance::start(context.clone(), supervisor).await?;
        let store = Self { context, failover, maintenance };
        if let Some(StoreHealth { state: StoreState::Broken, detail, .. }) = store.get_health() {
            store.close().await;
            anyhow::bail!(detail);
        }
        Ok(Arc::new(store))
    }

    /// Leaves the fleet, so that nothing stays reserved for this replica, and closes its files.
    pub async fn close(&self) {
        self.maintenance.stop().await;
        self.embedded.close();
    }

    /// Returns `None` for the embedded store.
    pub fn get_health(&self) -> Option<StoreHealth> {
        self.failover.as_deref().map(Failover::get_health)
    }

    /// Returns why the embedded store cannot write. A mirror's failure is in [`StoreHealth`].
    pub fn get_write_failure(&self) -> Option<WriteFailure> {
        self.embedded.get_write_failure().filter(|_| self.failover.is_none())
    }

    /// Reads a value that belongs to this data directory, not to the fleet.
    pub async fn load_metadata(&self, name: &'static str) -> Result<Option<String>, StoreError> {
        self.embedded.run_task(|runtime| Ok(runtime.borrow_keyspace().get_metadata(name)?)).await
    }

    pub async fn save_metadata(&self, name: &'static str, value: String) -> Result<(), StoreError> {
        let save =
            move |runtime: &LuaRuntime| Ok(runtime.borrow_keyspace().set_metadata(name, &value)?);
        self.embedded.run_task(save).await
    }

    /// Returns the reconciliation logs that Redis still lacks.
    pub fn list_pending_logs(&self) -> Vec<std::path::PathBuf> {
        self.failover.as_ref().map_or_default(|failover| failover.log.list_paths())
    }

    /// Returns the number of idempotency records, and the longest TTL that a new one may have.
    pub fn get_retention(&self) -> (u64, Duration) {
        let retention = self.lock_retention();
        (retention.count_ids(), Duration::from_millis(retention.compute_max_ttl_ms().into()))
    }

    /// Returns one result per operation, and whether they were decided without Redis.
    async fn decide_batch(
        &self,
        encoder: &mut BatchEncoder,
        writer: &mut RedisWriter,
        operations: &mut Vec<Operation>,
    ) -> Result<(Vec<OperationResult>, bool), StoreError> {
        let (results, degraded) = match &self.failover {
            Some(failover) => failover.decide_batch(encoder, writer, operations).await?,
            None => {
                let input =
                    encoder.encode_batch(operations, &self.policy.load(), self.build_header());
                let response = self.embedded.execute_script(&DECIDE, &input).await?;
                let results = decode_results(&response.body, encoder.get_rejections())?;
                self.call_log.log_batch(operations, &results, &response.body).await?;
                (results, false)
            }
        };
        let sizes = list_new_records(operations, &results).map(|(_, record)| record.0.len());
        self.lock_retention().add_records(sizes);
        Ok((results, degraded))
    }

    /// Updates the keys of `feed` in `key_ranges` for a report. Returns the mirror's staleness if
    /// Redis is unreachable.
    async fn refresh_mirror(
        &self,
        feed: Feed,
        key_ranges: Vec<(String, String)>,
    ) -> Result<Option<Staleness>, StoreError> {
        let Some(failover) = self.failover.clone() else { return Ok(None) };
        // Heartbeats reuse the pool's connections, so a busy event loop must not drive any of them.
        let refresh = async move { failover.refresh_mirror(feed, &key_ranges).await };
        let task = self.maintenance.runtime.spawn(refresh);
        task.await.map_err(|_| StoreError::shutting_down())?
    }
}

/// Returns the data directory's replica id, which is generated at the first start.
fn load_replica_id(runtime: &LuaRuntime) -> anyhow::Result<String> {
    let keyspace = runtime.borrow_keyspace();
    let stored_id = keyspace.get_metadata("replica")?;
    let id = stored_id.unwrap_or_else(generate_replica_id);
    keyspace.set_metadata("replica", &id)?;
    Ok(id)
}

/// Saves the embedded store's `currency`. Fails if its ledger is in another one.
fn claim_currency(runtime: &LuaRuntime, currency: &str, ledger_prefix: &str) -> anyhow::Result<()> {
    let keyspace = runtime.borrow_keyspace();
    match keyspace.get_metadata("currency")? {
        Some(stored) if stored == currency => Ok(()),
        Some(stored) if keyspace.has_key_with_prefix(ledger_prefix)? => anyhow::bail!(
            "the embedded store counts in {stored}, and `currency` is {currency}; correct it, or \
             use a new `server.data_dir`"
        ),
        _ => Ok(keyspace.set_metadata("currency", currency)?),
    }
}

pub(crate) fn get_namespace(config: &Config) -> &str {
    match &config.store {
        StoreSettings::Embedded => DEFAULT_NAMESPACE,
        StoreSettings::Redis(redis) => &redis.namespace,
    }
}

//! What the CLI commands do on a store, without a replica in between.

mod backup;
mod batches;
mod export_format;
mod recall;
mod reconcile;
mod repricing;

use std::time::Duration;

use anyhow::ensure;
use tokio::time::Instant;

pub use backup::{ImportSummary, export_backup, import_backup};
pub use reconcile::{ReconcileOptions, reconcile_logs};

use super::{
    Clock,
    embedded::{DatabaseRole, EmbeddedStore},
    executor::{ScriptExecutor, execute_request},
    protocol::{HeartbeatRequest, HeartbeatResponse, Keys},
    redis::ConnectionPool,
};
use crate::config::{Config, RedisSettings, StoreSettings};

/// No call waits for a command, so its scripts may take longer than `redis.timeout`.
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(10);

/// Redis needs no data directory. The embedded store opens only while no replica has it open.
async fn open_executor(config: &Config, keys: &Keys) -> anyhow::Result<Box<dyn ScriptExecutor>> {
    let StoreSettings::Redis(settings) = &config.store else {
        let data_dir = &config.server.data_dir;
        return Ok(Box::new(EmbeddedStore::open(data_dir, DatabaseRole::Embedded, keys).await?));
    };
    let settings = RedisSettings { timeout: SCRIPT_TIMEOUT, ..settings.clone() };
    Ok(Box::new(ConnectionPool::connect(&settings).await?.check_out_connection().await?))
}

#[derive(Default)]
struct CommandRequest<'a> {
    /// A replica to unregister.
    reconciled_id: Option<&'a str>,
    reconciled_incarnation: Option<i64>,
    /// The deployment id that a namespace inherits if it does not exist yet.
    imported_origin: Option<u64>,
}

/// Sends a heartbeat that does not join the fleet, and synchronizes `clock`. Returns `None` for the
/// embedded store.
async fn send_heartbeat(
    executor: &dyn ScriptExecutor,
    config: &Config,
    clock: &Clock,
    request: CommandRequest<'_>,
) -> anyhow::Result<Option<HeartbeatResponse>> {
    let StoreSettings::Redis(settings) = &config.store else { return Ok(None) };
    let request = HeartbeatRequest {
        leaving_replica_id: request.reconciled_id,
        leaving_incarnation: request.reconciled_incarnation,
        origin: request.imported_origin,
        ..HeartbeatRequest::new(settings, &config.policy, clock.now_us())
    };
    let sent_at = Instant::now();
    let (response, _) = execute_request(executor, request).await?;
    ensure!(
        !(response.restoring || response.awaits_members),
        "the replicas are restoring Redis; try again in a moment"
    );
    clock.adopt_store_time(response.now_us, sent_at.elapsed());
    Ok(Some(response))
}

//! Opens and pools the connections to one Redis primary or Cluster.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use arc_swap::ArcSwap;
use deadpool_redis::{Manager, Pool, PoolError};
use futures_util::{FutureExt, future::try_join_all};
use redis::{
    AsyncConnectionConfig, ConnectionInfo, IntoConnectionInfo, cluster::ClusterClient,
    cluster_async::ClusterConnection,
};

use super::{
    connection::{RedisConnection, Transport, run_with_timeout},
    credentials::{
        add_login, connect_with_credentials, convert_certificates, create_client,
        create_tcp_settings,
    },
    sentinel::SentinelGroup,
    tls_probe::check_client_certificate,
};
#[cfg(test)]
use crate::store::simulated::{ProcessId, SimulatedConnection};
use crate::{
    config::{CredentialSource, RedisCredentials, RedisSettings, Secret, Topology},
    store::{StoreError, protocol::Keys},
};

/// No call waits for a new connection, so connecting may take longer than a script.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The supervisor and the reports each use one connection at a time.
const POOL_SIZE: usize = 2;

/// Heartbeats, reports and CLI commands check connections out. A checkout costs a `PING`, so batch
/// writers open dedicated connections. After a failure, or when the primary changes, the owner
/// drops the whole pool and connects again.
pub struct ConnectionPool {
    endpoint: Endpoint,
    credentials: CredentialSource,
    meta_key: Arc<str>,
    functions_refused: Arc<AtomicBool>,
    timeout: Duration,
    last_checked_out: ArcSwap<Transport>,
}

/// Each variant has the addresses to which dedicated connections are opened.
enum Endpoint {
    /// The pool is replaced when Redis no longer accepts its credentials.
    Single(Box<ConnectionInfo>, ArcSwap<Pool>, Option<Box<SentinelGroup>>),
    /// The connection holds a socket for each node, and is shared. `deadpool_redis::cluster` pings
    /// every shard at each checkout, so the failure of an unrelated shard would cause an outage.
    Cluster(Vec<ConnectionInfo>, ClusterConnection),
    #[cfg(test)]
    Simulated(SimulatedConnection),
}

impl ConnectionPool {
    /// Resolves the primary, opens a first connection and loads the functions.
    pub async fn connect(settings: &RedisSettings) -> Result<Self, StoreError> {
        let (endpoint, transport) =
            run_with_timeout(CONNECT_TIMEOUT, Endpoint::resolve(settings)).await?;
        let pool = Self {
            endpoint,
            credentials: settings.credentials.clone(),
            meta_key: Keys::new(&settings.namespace).meta.into(),
            functions_refused: Arc::default(),
            timeout: settings.timeout,
            last_checked_out: ArcSwap::from_pointee(transport),
        };
        let connection = pool.share_connection();
        run_with_timeout(CONNECT_TIMEOUT, connection.probe_functions().map(Ok)).await?;
        Ok(pool)
    }

    /// The task that drives a new connection runs on the caller's runtime.
    pub async fn check_out_connection(&self) -> Result<RedisConnection, StoreError> {
        let connection = match &self.endpoint {
            Endpoint::Single(primary, pool, _) => {
                let pooled = self.check_out_pooled(primary, pool).await?;
                let connection = self.wrap_transport(Transport::Single(pooled.clone()));
                RedisConnection { _checkout: Some(Arc::new(pooled)), ..connection }
            }
            Endpoint::Cluster(_, shared) => self.wrap_transport(Transport::Cluster(shared.clone())),
            #[cfg(test)]
            Endpoint::Simulated(first) => {
                self.wrap_transport(Transport::Simulated(first.recycle().await?))
            }
        };
        self.last_checked_out.store(Arc::new(connection.transport.clone()));
        Ok(connection)
    }

    async fn check_out_pooled(
        &self,
        primary: &ConnectionInfo,
        shared_pool: &ArcSwap<Pool>,
    ) -> Result<deadpool_redis::Connection, StoreError> {
        let pool = shared_pool.load_full();
        // The PING on an idle connection must detect a silent Redis as fast as a script.
        let is_idle = pool.status().available > 0;
        let timeout = if is_idle { self.timeout } else { CONNECT_TIMEOUT };
        match run_with_timeout(timeout, async { Ok(pool.get().await?) }).await {
            Err(StoreError::Broken(_)) => {
                let open = |credentials| open_pool(primary, credentials);
                let opening = connect_with_credentials(&self.credentials, open);
                let (pool, pooled) = run_with_timeout(CONNECT_TIMEOUT, opening).await?;
                shared_pool.store(pool.into());
                Ok(pooled)
            }
            result => result,
        }
    }

    /// Multiplexes the connection that was last checked out, which costs no round trip.
    pub fn share_connection(&self) -> RedisConnection {
        self.wrap_transport(Arc::unwrap_or_clone(self.last_checked_out.load_full()))
    }

    /// Opens a connection outside the pool, driven by a task on the caller's runtime.
    pub async fn open_dedicated_connection(self: Arc<Self>) -> Result<RedisConnection, StoreError> {
        let open = |credentials| self.endpoint.open_transport(credentials);
        let opening = connect_with_credentials(&self.credentials, open);
        Ok(self.wrap_transport(run_with_timeout(CONNECT_TIMEOUT, opening).await?))
    }

    /// Fails if Sentinel has replaced the primary, which then still accepts writes for a while.
    pub async fn check_primary(&self) -> Result<(), StoreError> {
        if let Endpoint::Single(primary, _, Some(group)) = &self.endpoint
            && let Ok(named) =
                run_with_timeout(self.timeout, group.resolve_primary(Some(primary.addr()))).await
            && named.addr() != primary.addr()
        {
            return Err(StoreError::Unavailable("Sentinel has named a new primary".to_owned()));
        }
        Ok(())
    }

    fn wrap_transport(&self, transport: Transport) -> RedisConnection {
        let (meta_key, functions_refused) = (self.meta_key.clone(), self.functions_refused.clone());
        let timeout = self.timeout;
        RedisConnection { transport, meta_key, functions_refused, timeout, _checkout: None }
    }
}

impl Endpoint {
    /// Also returns the first connection.
    async fn resolve(settings: &RedisSettings) -> Result<(Self, Transport), StoreError> {
        #[cfg(test)]
        if let Some(process) = ProcessId::get_current() {
            let first = SimulatedConnection::connect(process).await?;
            let transport = Transport::Simulated(first.recycle().await?);
            return Ok((Self::Simulated(first), transport));
        }
        let source = &settings.credentials;
        let parse_url = |url: &Secret| url.expose().into_connection_info();
        let parse_urls =
            |urls: &[Secret]| urls.iter().map(parse_url).collect::<Result<Vec<_>, _>>();
        let (primary, group) = match &settings.topology {
            Topology::Standalone(url) => (parse_url(url)?, None),
            Topology::Sentinel { urls, master, tls } => {
                let group = SentinelGroup::new(parse_urls(urls)?, master, *tls, settings);
                (group.resolve_primary(None).await?, Some(group.into()))
            }
            Topology::Cluster(urls) => {
                let nodes = parse_urls(urls)?;
                let open = |credentials| open_cluster(&nodes, credentials);
                let connection = connect_with_credentials(source, open).await?;
                return Ok((
                    Self::Cluster(nodes, connection.clone()),
                    Transport::Cluster(connection),
                ));
            }
        };
        let open = |credentials| open_pool(&primary, credentials);
        let (pool, pooled) = connect_with_credentials(source, open).await?;
        let endpoint = Self::Single(primary.into(), ArcSwap::from_pointee(pool), group);
        Ok((endpoint, Transport::Single(pooled.clone())))
    }

    async fn open_transport(&self, credentials: RedisCredentials) -> Result<Transport, StoreError> {
        Ok(match self {
            Self::Single(primary, ..) => {
                check_client_certificate(primary, &credentials).await?;
                let client = create_client(primary, &credentials)?;
                let config = build_config();
                Transport::Single(
                    client.get_multiplexed_async_connection_with_config(&config).await?,
                )
            }
            Self::Cluster(nodes, _) => Transport::Cluster(open_cluster(nodes, credentials).await?),
            #[cfg(test)]
            Self::Simulated(first) => Transport::Simulated(first.recycle().await?),
        })
    }
}

/// Returns a new pool, and its first connection.
async fn open_pool(
    primary: &ConnectionInfo,
    credentials: RedisCredentials,
) -> Result<(Pool, deadpool_redis::Connection), StoreError> {
    check_client_certificate(primary, &credentials).await?;
    // The pool of `deadpool_redis::sentinel` hides the primary's address, and would keep
    // recycling connections to a replaced primary.
    let client = create_client(primary, &credentials)?;
    let manager = Manager::new_with_config(client.get_connection_info().clone(), build_config())?;
    let pool = Pool::builder(manager).max_size(POOL_SIZE).build().map_err(anyhow::Error::from)?;
    let pooled = pool.get().await?;
    Ok((pool, pooled))
}

async fn open_cluster(
    nodes: &[ConnectionInfo],
    credentials: RedisCredentials,
) -> Result<ClusterConnection, StoreError> {
    let builder = ClusterClient::builder(nodes.iter().map(|node| add_login(node, &credentials)));
    let builder = convert_certificates(&credentials)
        .into_iter()
        .fold(builder, |builder, certificates| builder.certs(certificates));
    // The client follows redirections and resends commands that may have run. That is safe: a
    // script is idempotent, and never starts on a half-migrated slot. One retry lets a batch
    // follow a redirection without outwaiting a failover.
    let builder = builder.tcp_settings(create_tcp_settings()).retries(1);
    let result = builder.min_retry_wait(1).max_retry_wait(10).build()?.get_async_connection().await;
    if result.is_err() {
        try_join_all(nodes.iter().map(|node| check_client_certificate(node, &credentials))).await?;
    }
    Ok(result?)
}

/// Disables the library's timeouts, because `run_with_timeout` bounds every operation.
fn build_config() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None)
}

impl From<PoolError> for StoreError {
    fn from(error: PoolError) -> Self {
        match error {
            PoolError::Backend(error) => error.into(),
            error => Self::Unavailable(format!("Redis is unavailable: {error}")),
        }
    }
}

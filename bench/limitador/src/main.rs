//! Serves the `limitador` crate with Redis storage and three limits, in its fastest configuration.

#[path = "../../src/servers/grpc_stub.rs"]
mod grpc_stub;

use std::sync::Arc;

use anyhow::bail;
use limitador::{
    AsyncRateLimiter,
    limit::{Context, Limit, Namespace},
    storage::redis::AsyncRedisStorage,
};
use redis::{IntoConnectionInfo, aio::ConnectionManagerConfig, io::tcp::TcpSettings};
use tonic::Status;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [address, thread_count, redis_url, limit] = &arguments[..] else {
        bail!("usage: limitador-peer ADDRESS THREAD_COUNT REDIS_URL LIMIT");
    };
    grpc_stub::build_runtime(thread_count.parse()?)?.block_on(async {
        let limiter =
            AsyncRateLimiter::new_with_storage(Box::new(connect_storage(redis_url).await?));
        // Limits with equal windows would be merged. An id selects the short binary keys, and
        // without conditions or variables no expression is evaluated.
        for (id, seconds) in [("rate", 1), ("daily", 86_400), ("spend", 30 * 86_400)] {
            limiter.add_limit(Limit::with_id(id, "plain", limit.parse()?, seconds, [], []));
        }
        // Creating a context registers the whole expression library, so all calls share one.
        let (limiter, namespace, context) =
            &*Box::leak(Box::new((limiter, Namespace::from("plain"), Context::default())));
        grpc_stub::serve_acquire(address.parse()?, move || async move {
            match limiter.check_rate_limited_and_update(namespace, context, 1).await {
                Ok(result) => Ok(!result.limited),
                Err(error) => Err(Status::internal(error.to_string())),
            }
        })
        .await
    })
}

/// Connects with `TCP_NODELAY`, as Quotakeeper does, and without a response timeout.
async fn connect_storage(url: &str) -> anyhow::Result<AsyncRedisStorage> {
    let tcp_settings = TcpSettings::default().set_nodelay(true);
    let client = redis::Client::open(url.into_connection_info()?.set_tcp_settings(tcp_settings))?;
    let config = ConnectionManagerConfig::new().set_response_timeout(None);
    let connection = client.get_connection_manager_with_config(config).await?;
    let storage = AsyncRedisStorage::from_provider(Arc::new(connection));
    storage.preload_scripts().await?;
    Ok(storage)
}

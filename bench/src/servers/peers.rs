//! Starts the gRPC servers that Quotakeeper is compared with.

use anyhow::Result;

use super::process::{Process, resolve_repository_path};
use super::{Stack, redis::Redis};

/// `limit` is the size of each of Limitador's three limits.
pub async fn start_limitador(redis: Redis, thread_count: usize, limit: u32) -> Result<Stack> {
    let binary = resolve_repository_path("bench/limitador/target/release/limitador-peer");
    let arguments = [thread_count.to_string(), redis.get_url(), limit.to_string()];
    let server = Process::start(binary, |command, address| {
        command.arg(address.to_string()).args(arguments);
    });
    Ok(Stack { servers: vec![server.await?], redis: Some(redis) })
}

pub async fn start_throttlecrab() -> Result<Stack> {
    let binary = resolve_repository_path("bench/target/peers/bin/throttlecrab-server");
    let server = Process::start(binary, |command, address| {
        // Environment variables could enable its other transports.
        command.env_clear().args(["--grpc", "--grpc-host", "127.0.0.1"]);
        command.args(["--grpc-port", &address.port().to_string()]);
    });
    Ok(Stack { servers: vec![server.await?], redis: None })
}

/// Starts a single-threaded tonic handler that grants every call.
pub async fn start_noop_server() -> Result<Stack> {
    let server = Process::start(std::env::current_exe()?, |command, address| {
        command.args(["--noop-server", &address.to_string()]);
    });
    Ok(Stack { servers: vec![server.await?], redis: None })
}

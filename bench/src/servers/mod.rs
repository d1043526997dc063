//! The servers under test. Each measurement starts its own, and kills them on drop.

pub mod delay_proxy;
pub mod grpc_stub;
pub mod nginx;
pub mod peers;
pub mod process;
pub mod quotakeeper;
pub mod redis;

use std::time::Duration;

use anyhow::Result;

use crate::load::grpc::{Channel, Shape};
use process::Process;
use redis::Redis;

/// The processes whose CPU time and memory a row reports.
pub struct Stack {
    pub servers: Vec<Process>,
    pub redis: Option<Redis>,
}

impl Stack {
    /// Returns one channel per caller. The connections are distributed round-robin.
    pub async fn open_channels(&self, shape: Shape, token: Option<&str>) -> Result<Vec<Channel>> {
        let mut channels = vec![];
        for server in self.servers.iter().cycle().take(shape.connections) {
            channels.push(Channel::open(server.address, token).await?);
        }
        Ok(channels.into_iter().cycle().take(shape.callers).collect())
    }

    /// Returns the cumulative CPU time of the servers, and that of Redis.
    pub fn read_cpu_times(&self) -> Result<(Duration, Duration)> {
        let servers = self.servers.iter().map(Process::read_cpu_time).sum::<Result<_>>()?;
        let redis = self.redis.iter().map(|redis| redis.process.read_cpu_time());
        Ok((servers, redis.sum::<Result<_>>()?))
    }
}

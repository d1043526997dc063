//! Binds the listening sockets, and assigns each connection to the least loaded event loop.

use std::{
    fmt::Display,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use itertools::Itertools;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;

use super::{Protocol, ServerState, event_loop::EventLoop};
use crate::config::Config;

const BACKLOG: u32 = 4096;
const MIN_WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// `accept` usually fails for lack of file descriptors, so an immediate retry would spin.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);

/// A gateway request has its client's socket, the provider's socket and a temporary file.
const FILES_PER_GATEWAY_CONNECTION: u64 = 3;

/// Leaves a tenth of the connections and of the open files to the API and the store.
pub(super) fn count_gateway_permits(max_connections: usize, max_open_files: u64) -> usize {
    let max_by_files = (max_open_files - max_open_files / 10) / FILES_PER_GATEWAY_CONNECTION;
    (max_connections - max_connections / 10).min(max_by_files as usize)
}

/// With fewer connections on each event loop, a further one costs more in batches than it saves.
const MIN_CONNECTIONS_FOR_SPARE: usize = 16;

/// Returns the index of the least loaded event loop. Those from `first_spare_index` on are spares.
fn select_event_loop(task_counts: impl Iterator<Item = usize>, first_spare_index: usize) -> usize {
    let loads = task_counts.enumerate().map(|(index, count)| {
        let min_load = if index < first_spare_index { 0 } else { MIN_CONNECTIONS_FOR_SPARE };
        count.max(min_load)
    });
    loads.position_min().expect("there is an event loop")
}

pub(crate) struct Listeners {
    pub grpc: Listener,
    pub http: Listener,
    /// `None` if no provider has an upstream.
    pub gateway: Option<Listener>,
}

pub(crate) struct Listener {
    protocol: Protocol,
    /// The bound address, which has the assigned port if the configured port is 0.
    pub address: SocketAddr,
    socket: TcpListener,
}

impl Listeners {
    pub fn bind(Config { server, gateway, .. }: &Config) -> anyhow::Result<Self> {
        let bind_gateway = || Listener::bind(Protocol::Gateway, server.gateway);
        Ok(Self {
            grpc: Listener::bind(Protocol::Grpc, server.grpc)?,
            http: Listener::bind(Protocol::Http, server.http)?,
            gateway: gateway.is_enabled().then(bind_gateway).transpose()?,
        })
    }

    /// Returns whether any listener has a non-loopback address.
    pub fn is_exposed(&self) -> bool {
        let mut listeners = [&self.grpc, &self.http].into_iter().chain(&self.gateway);
        listeners.any(|listener| !listener.address.ip().to_canonical().is_loopback())
    }
}

impl Listener {
    fn bind(protocol: Protocol, address: SocketAddr) -> anyhow::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let socket = socket.and_then(|socket| {
            // A restart must not wait for the previous process's connections to leave TIME_WAIT.
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        });
        let socket = socket.with_context(|| {
            format!("cannot listen on {address}; free the port, or change `server.{protocol}`")
        })?;
        Ok(Self { protocol, address: socket.local_addr()?, socket })
    }

    pub(super) async fn accept_connections(
        self,
        loops: Arc<[EventLoop]>,
        state: Arc<ServerState>,
        stop: CancellationToken,
    ) {
        let mut last_warning: Option<Instant> = None;
        let mut log_warning = |error: &dyn Display| {
            if last_warning.is_none_or(|time| time.elapsed() > MIN_WARNING_INTERVAL) {
                tracing::warn!(address = %self.address, %error, "refusing connections");
                last_warning = Some(Instant::now());
            }
        };
        while let Some(result) = stop.run_until_cancelled(self.socket.accept()).await {
            // `into_std` deregisters the stream from this runtime, so only its event loop polls it.
            let result = result.and_then(|(stream, _)| stream.into_std());
            let Ok(stream) = result.inspect_err(|error| log_warning(error)) else {
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let gateway_permit = (self.protocol == Protocol::Gateway)
                .then(|| state.gateway_permits.clone().try_acquire_owned());
            let Ok(gateway_permit) = gateway_permit.transpose() else {
                log_warning(
                    &"the gateway's part of `server.max_connections` or `ulimit -n` is used",
                );
                continue;
            };
            let Ok(permit) = state.connection_permits.clone().try_acquire_owned() else {
                log_warning(&"`server.max_connections` connections are open");
                continue;
            };
            let task_counts = loops.iter().map(EventLoop::count_tasks);
            let index = select_event_loop(task_counts, state.startup_config.server.threads);
            loops[index].spawn_connection(self.protocol, stream, (permit, gateway_permit));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spare_event_loop_gets_connections_only_when_the_others_have_many() {
        for (connection_count, expected) in [(8, [4, 4, 0]), (34, [17, 17, 0]), (90, [30; 3])] {
            let mut counts = [0; 3];
            for _ in 0..connection_count {
                counts[select_event_loop(counts.into_iter(), 2)] += 1;
            }
            assert_eq!(counts, expected);
        }
    }

    #[test]
    fn gateway_leaves_connections_and_files_to_the_api() {
        for (max_connections, max_open_files, expected) in
            [(10_000, u64::MAX, 9000), (10_000, 20_000, 6000), (1, 1024, 1)]
        {
            assert_eq!(count_gateway_permits(max_connections, max_open_files), expected);
        }
    }
}

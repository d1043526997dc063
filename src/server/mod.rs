//! Runs a replica's listeners, event loops and background tasks, from startup to shutdown.

mod connection;
mod drain;
mod event_loop;
mod inline_executor;
mod listeners;
mod pending_responses;
mod reload;
mod tls;

use std::{path::Path, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use futures_util::future::OptionFuture;
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

pub use self::tls::install_crypto;
use self::{event_loop::EventLoop, listeners::Listener, reload::Reloader};
pub(crate) use self::{listeners::Listeners, tls::Tls};
use crate::{
    config::{Config, ConfigSummary},
    gateway::{CacheManager, GatewayState},
    observability::{
        alerts::{self, AlertManager},
        sampler::sample_usage,
        tracing::Tracer,
    },
    service::{Clock, Replica},
    transport::Api,
};

const CACHE_RESULTS_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Server {
    state: Arc<ServerState>,
    event_loops: Arc<[EventLoop]>,
    /// Each of these tasks ends when the drain begins.
    tasks: JoinSet<()>,
}

/// Identifies a listener. It displays as its key in `[server]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Protocol {
    Grpc,
    Http,
    Gateway,
}

/// The state that all event loops and background tasks share.
struct ServerState {
    /// Stays in effect for the settings that a reload cannot change.
    startup_config: Config,
    replica: Replica,
    /// The service in this `Api` runs on the main runtime. Each event loop creates its own.
    api: Api,
    /// `None` if no provider had an upstream at startup.
    gateway: Option<Arc<GatewayState>>,
    cache_manager: Option<Arc<CacheManager>>,
    alert_settings: alerts::Settings,
    config_summary: watch::Sender<ConfigSummary>,
    tls: Option<Tls>,
    connection_permits: Arc<Semaphore>,
    /// A connection to the gateway needs one of these too.
    gateway_permits: Arc<Semaphore>,
    draining: CancellationToken,
}

impl Server {
    /// Opens the store and starts the event loops. Connections queue until [`Server::run`].
    pub async fn start(config: &Config, clock: Clock) -> anyhow::Result<Self> {
        install_crypto();
        let tls = config.server.tls.as_ref().map(Tls::load).transpose()?;
        let replica = Replica::start(config, clock).await?;
        let gateway = config.gateway.is_enabled().then(|| GatewayState::open(config, &replica));
        let gateway = gateway.transpose()?;
        let cache_manager = CacheManager::open(config, &replica, gateway.as_deref()).await?;
        let draining = CancellationToken::new();
        let (max_open_files, _) = rlimit::Resource::NOFILE.get()?;
        let gateway_permits =
            listeners::count_gateway_permits(config.server.max_connections, max_open_files);
        let state = Arc::new(ServerState {
            api: Api::new(config, &replica, Tracer::start(&replica).await, draining.clone())?,
            startup_config: config.clone(),
            replica,
            gateway,
            cache_manager,
            alert_settings: Arc::new(ArcSwap::from_pointee(config.alerts.clone())),
            config_summary: watch::Sender::new(config.create_summary()),
            tls,
            connection_permits: Arc::new(Semaphore::new(config.server.max_connections)),
            gateway_permits: Arc::new(Semaphore::new(gateway_permits)),
            draining,
        });
        let event_loops = (0..config.server.threads + config.server.spare_threads)
            .map(|index| EventLoop::start(index, &state))
            .collect::<anyhow::Result<_>>()?;
        Ok(Self { state, event_loops, tasks: JoinSet::new() })
    }

    /// Reloads the configuration on SIGHUP, and whenever the file at `path` changes.
    pub fn watch_config_file(&mut self, path: &Path) -> anyhow::Result<()> {
        self.tasks.spawn(Reloader::new(path, self.state.clone())?.watch_files());
        Ok(())
    }

    pub fn replica(&self) -> &Replica {
        &self.state.replica
    }

    /// Serves until `shutdown` resolves, then drains the connections and closes the store.
    pub async fn run(self, listeners: Listeners, shutdown: impl Future<Output = ()>) {
        let Self { state, event_loops, mut tasks } = self;
        state.replica.set_http_address(listeners.http.address);
        let accept_connections = |listener: Listener, stop: &CancellationToken| {
            listener.accept_connections(event_loops.clone(), state.clone(), stop.clone())
        };
        tasks.spawn(accept_connections(listeners.grpc, &state.draining));
        // These listeners stay open during the drain, so that `/readyz` can report it.
        let (drained, mut http_listeners) = (CancellationToken::new(), JoinSet::new());
        for listener in listeners.gateway.into_iter().chain([listeners.http]) {
            http_listeners.spawn(accept_connections(listener, &drained));
        }
        let Api { service, metrics, builtin_services, .. } = state.api.clone();
        tasks.spawn(service.clone().watch_balance_renames(state.draining.clone()));
        let summaries = state.config_summary.subscribe();
        tasks.spawn(service.clone().watch_config_changes(summaries, state.draining.clone()));
        if let Some(manager) = state.cache_manager.clone() {
            tasks.spawn(manager.run(state.draining.clone()));
        }
        tasks.spawn(sample_usage(service.clone(), state.draining.clone()));
        let alerts = AlertManager::new(service, state.alert_settings.clone(), metrics);
        tasks.spawn(alerts.run(state.draining.clone()));
        tasks.spawn(builtin_services.report_health(state.replica.clone(), state.draining.clone()));

        shutdown.await;
        state.draining.cancel();
        tracing::info!("draining");
        state.replica.stop_waiting();
        let drain_timeout = state.startup_config.server.drain_timeout;
        tokio::join!(
            drain::drain_api(&event_loops, tasks),
            drain::drain_gateway(&event_loops, drain_timeout)
        );
        let flush = state.api.service.flush_cache_results();
        if tokio::time::timeout(CACHE_RESULTS_FLUSH_TIMEOUT, flush).await != Ok(true) {
            tracing::warn!("the totals of some jobs lack their latest cache hits and misses");
        }
        drained.cancel();
        http_listeners.join_all().await;
        drain::finish_refusals(&event_loops).await;
        let flush_spans = OptionFuture::from(state.api.tracer.clone().map(Tracer::shutdown));
        tokio::join!(state.replica.shutdown(), flush_spans);
        tracing::info!("stopped");
    }
}

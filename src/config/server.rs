//! Parses `[server]`, the settings of one replica.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZero,
    path::PathBuf,
    time::Duration,
};

use super::{Environment, Node, Result, Tls};

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub const DEFAULT_GRPC_ADDRESS: SocketAddr = SocketAddr::new(LOCALHOST, 50051);
const DEFAULT_HTTP_ADDRESS: SocketAddr = SocketAddr::new(LOCALHOST, 8080);
pub const DEFAULT_GATEWAY_ADDRESS: SocketAddr = SocketAddr::new(LOCALHOST, 8081);
/// Each of the call log's files must hold its longest line.
const MIN_CALL_LOG_SIZE: u64 = 100_000;
const MIN_PROVIDER_MEMORY: u64 = 1_000_000;
/// Leaves the store time to close within the 30 s that Kubernetes allows by default.
const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(25);
const MAX_DEFAULT_THREADS: usize = 8;
const KEYS: &str = "grpc http gateway data_dir threads id_memory max_log_size max_waiters \
                    max_connections tls allow_unauthenticated allowed_hosts log_format call_log \
                    max_call_log_size drain_timeout provider_memory provider_disk";

#[derive(Debug, Clone, PartialEq)]
pub struct ServerSettings {
    pub grpc: SocketAddr,
    pub http: SocketAddr,
    pub gateway: SocketAddr,
    pub data_dir: PathBuf,
    /// The number of event loops, each of which has its own batcher.
    pub threads: usize,
    /// The number of further event loops, which serve only while the others have many connections.
    pub spare_threads: usize,
    /// The maximum bytes that idempotency keys may occupy in the store.
    pub id_memory: u64,
    /// The maximum bytes of reconciliation log on disk.
    pub max_log_size: u64,
    /// The maximum number of calls in this replica's wait queue.
    pub max_waiters: usize,
    pub max_connections: usize,
    /// How long the gateway's calls may continue after the signal to stop.
    pub drain_timeout: Duration,
    /// The maximum bytes of bodies that the gateway holds in memory, for each provider or route.
    pub provider_memory: u64,
    /// The maximum bytes of temporary files for the bodies that exceed `provider_memory`.
    pub provider_disk: u64,
    pub tls: Option<Tls>,
    /// Whether a listener may bind a non-loopback address when no tokens are configured.
    pub allow_unauthenticated: bool,
    /// Additional host names that browsers may use, in lowercase and without a port.
    pub allowed_hosts: Vec<String>,
    pub log_format: LogFormat,
    pub call_log: bool,
    pub max_call_log_size: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

pub fn parse_server(
    node: &Node,
    env: &Environment,
    requires_tokens: bool,
) -> Result<ServerSettings> {
    node.check_keys(KEYS)?;
    let get_override = |key: &str| env.get_variable(&format!("QUOTAKEEPER_{}", key.to_uppercase()));
    let allow_unauthenticated = node.parse_or("allow_unauthenticated", false, Node::parse_bool)?;
    let parse_listener = |key, default| {
        // The file's value is validated even if a variable overrides it.
        node.parse_optional(key, parse_address)?;
        let Some(node) = get_override(key).or(node.get(key).cloned()) else { return Ok(default) };
        let address = parse_address(&node)?;
        node.ensure_value(
            address.ip().to_canonical().is_loopback() || requires_tokens || allow_unauthenticated,
            "lets other hosts spend your budgets without a token; add a [tokens.NAME] table, or \
             set `allow_unauthenticated = true` in [server]",
        )?;
        Ok(address)
    };
    let data_dir = node.parse_optional("data_dir", |path| env.resolve_path(path))?;
    let log_format = node.parse_or("log_format", LogFormat::Text, Node::parse_enum)?;
    let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
    let default_threads = (core_count / 2).clamp(1, MAX_DEFAULT_THREADS);
    let threads = node.parse_optional("threads", |n| n.parse_integer(1..=256))?;
    Ok(ServerSettings {
        grpc: parse_listener("grpc", DEFAULT_GRPC_ADDRESS)?,
        http: parse_listener("http", DEFAULT_HTTP_ADDRESS)?,
        gateway: parse_listener("gateway", DEFAULT_GATEWAY_ADDRESS)?,
        data_dir: match get_override("data_dir") {
            Some(path) => path.as_str()?.into(),
            None => data_dir.unwrap_or_else(|| env.directory.join("data")),
        },
        threads: threads.unwrap_or(default_threads),
        spare_threads: threads.map_or(core_count.min(MAX_DEFAULT_THREADS) - default_threads, |_| 0),
        id_memory: node.parse_or("id_memory", 512 << 20, Node::parse_byte_size)?,
        max_log_size: node.parse_or("max_log_size", 1 << 30, Node::parse_byte_size)?,
        call_log: node.parse_or("call_log", false, Node::parse_bool)?,
        max_call_log_size: node.parse_or("max_call_log_size", 1 << 30, parse_call_log_size)?,
        max_waiters: node.parse_or("max_waiters", 20_000, |n| n.parse_integer(0..=1_000_000))?,
        max_connections: node
            .parse_or("max_connections", 10_000, |n| n.parse_integer(1..=1_000_000))?,
        drain_timeout: node.parse_or("drain_timeout", DEFAULT_DRAIN_TIMEOUT, |n| {
            n.parse_duration(Duration::ZERO..=Duration::from_hours(1))
        })?,
        provider_memory: node.parse_or("provider_memory", 192 << 20, parse_provider_memory)?,
        provider_disk: node.parse_or("provider_disk", 8 << 30, Node::parse_byte_size)?,
        tls: node.parse_optional("tls", |tls| parse_tls(tls, env))?,
        allow_unauthenticated,
        allowed_hosts: node.parse_items("allowed_hosts", parse_host)?,
        log_format: get_override("log_format").map_or(Ok(log_format), |n| n.parse_enum())?,
    })
}

fn parse_call_log_size(node: &Node) -> Result<u64> {
    let byte_count = node.parse_byte_size()?;
    node.ensure_value(byte_count >= MIN_CALL_LOG_SIZE, "must be at least 100 kB")?;
    Ok(byte_count)
}

fn parse_provider_memory(node: &Node) -> Result<u64> {
    let byte_count = node.parse_byte_size()?;
    node.ensure_value(byte_count >= MIN_PROVIDER_MEMORY, "must be at least 1 MB")?;
    Ok(byte_count)
}

fn parse_address(node: &Node) -> Result<SocketAddr> {
    let text = node.as_str()?.to_lowercase();
    let port = text.strip_prefix("localhost:").unwrap_or(&text).parse::<u16>();
    (port.map(|port| (LOCALHOST, port).into()).or_else(|_| text.parse()))
        .map_err(|_| node.reject_value("is not an IP address and port, like \"127.0.0.1:8080\""))
}

fn parse_tls(node: &Node, env: &Environment) -> Result<Tls> {
    node.check_keys("cert key")?;
    Tls::parse(node, env)
}

fn parse_host(node: &Node) -> Result<String> {
    let host = url::Host::parse(node.as_str()?).ok().map(|host| host.to_string());
    host.filter(|host| !host.contains('*')).ok_or_else(|| {
        node.reject_value("must be a host name with no scheme, port or `*`, like \"example.org\"")
    })
}

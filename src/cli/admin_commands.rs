//! The operator commands: `pause`, `resume`, `override`, `adjust`, `release` and `audit`.

use std::time::Duration;

use chrono::Utc;
use quotakeeper_proto::{self as pb, override_limit_request::Change};

use super::{
    connection::{Client, ConnectionOptions, check_response},
    format::{format_table, format_time},
    output::OutputFormat,
    parse::{parse_count, parse_date, parse_duration, parse_instant, parse_money, parse_units},
};
use crate::domain::{Micros, Period, TimeZone};

#[derive(clap::Args)]
#[command(after_help = "Without --for or --until, the pause lasts until `resume`.

Examples:
  quotakeeper pause google --for 2h --reason 'key leaked'
  quotakeeper pause job:nightly/2027-01-06 --reason 'endless loop'")]
pub(crate) struct PauseCommand {
    /// A provider, pool:NAME, consumer:NAME or job:NAME
    scope: String,
    #[command(flatten)]
    expiry: ExpiryOptions,
    #[command(flatten)]
    options: AdminOptions,
}

impl PauseCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.options.connection.connect().await?;
        let (provider, scope) = split_paused_scope(&self.scope);
        let request = pb::PauseProviderRequest {
            request_id: self.options.request_id.unwrap_or_default(),
            duration: self.expiry.duration.map(Into::into),
            until: self.expiry.resolve_end_time(&client, &self.scope).await?,
            provider,
            scope,
            reason: self.options.reason.unwrap_or_default(),
        };
        let response = check_response(client.admin_service().pause_provider(request).await)?;
        self.options.format.print_result(&response, || format_entries(response.entry.as_slice()))
    }
}

#[derive(clap::Args)]
#[command(after_help = "This also ends a pause caused by the provider or the circuit breaker.

Examples:
  quotakeeper resume google --reason 'key replaced'
  quotakeeper resume consumer:analyst")]
pub(crate) struct ResumeCommand {
    /// A provider, pool:NAME, consumer:NAME or job:NAME
    scope: String,
    #[command(flatten)]
    options: AdminOptions,
}

impl ResumeCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.options.connection.connect().await?;
        let (provider, scope) = split_paused_scope(&self.scope);
        let request = pb::ResumeProviderRequest {
            request_id: self.options.request_id.unwrap_or_default(),
            provider,
            scope,
            reason: self.options.reason.unwrap_or_default(),
        };
        let response = check_response(client.admin_service().resume_provider(request).await)?;
        self.options.format.print_result(&response, || format_entries(response.entry.as_slice()))
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true))]
#[command(after_help = "An override replaces the limit's previous override.
Without --for or --until, it ends with the limit's window, or at midnight.

Examples:
  quotakeeper override mapbox spend --extra 50 --until midnight
  quotakeeper override pool:geocoding total --size 500 --for 3d
  quotakeeper override mapbox spend --extra 0     ends the override")]
pub(crate) struct OverrideCommand {
    /// A provider, pool:NAME, consumer:NAME or sku:PROVIDER/NAME
    scope: String,
    /// The limit's name
    limit: String,
    /// Add this to the configured size: money for a budget, otherwise calls or units
    #[arg(long, group = "change", value_parser = parse_limit_size, allow_hyphen_values = true)]
    extra: Option<String>,
    /// Replace the configured size
    #[arg(long, group = "change", value_parser = parse_limit_size, allow_hyphen_values = true)]
    size: Option<String>,
    #[command(flatten)]
    expiry: ExpiryOptions,
    #[command(flatten)]
    options: AdminOptions,
}

impl OverrideCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.options.connection.connect().await?;
        let request = pb::OverrideLimitRequest {
            request_id: self.options.request_id.unwrap_or_default(),
            duration: self.expiry.duration.map(Into::into),
            until: self.expiry.resolve_end_time(&client, &self.scope).await?,
            scope: self.scope,
            limit: self.limit,
            change: self.extra.map(Change::Extra).or(self.size.map(Change::Size)),
            reason: self.options.reason.unwrap_or_default(),
        };
        let response = check_response(client.admin_service().override_limit(request).await)?;
        print_warning(&response.warning);
        self.options.format.print_result(&response, || format_entries(response.entry.as_slice()))
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
#[command(mut_arg("reason", |reason| reason.required(true)), after_help = "Examples:
  quotakeeper adjust google --opening --units 84000 --reason 'usage before the migration'
  quotakeeper adjust mapbox --cost -12.50 --date 2027-01-17 --reason 'credit note'")]
pub(crate) struct AdjustCommand {
    provider: String,
    /// Units to add or subtract. They count toward the price tiers [default: --calls]
    #[arg(long, group = "change", value_parser = parse_units, allow_hyphen_values = true)]
    units: Option<f64>,
    /// Calls to add or subtract
    #[arg(long, group = "change", value_parser = parse_count, allow_hyphen_values = true)]
    calls: Option<i64>,
    /// Cost to add or subtract [default: the list price of --units]
    #[arg(long, group = "change", value_parser = parse_money, allow_hyphen_values = true)]
    cost: Option<Micros>,
    /// The date, in the provider's time zone [default: today]
    #[arg(long)]
    date: Option<String>,
    /// An opening balance, which counts toward this month's tiers and limits but not today's.
    /// A second one is refused
    #[arg(long, conflicts_with = "date")]
    opening: bool,
    /// The SKU whose price, tiers and limits apply
    #[arg(long)]
    sku: Option<String>,
    /// The consumer to charge [default: "default"]
    #[arg(long)]
    consumer: Option<String>,
    #[command(flatten)]
    options: AdminOptions,
}

impl AdjustCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.options.connection.connect().await?;
        let today = Period::get_local_date(Utc::now(), client.get_time_zone(&self.provider).await?);
        let date = self.date.map(|date| parse_date(&date, today)).transpose()?;
        let request = pb::AdjustSpendRequest {
            request_id: self.options.request_id.unwrap_or_default(),
            provider: self.provider,
            consumer: self.consumer.unwrap_or_default(),
            date: date.map_or_default(|date| date.to_string()),
            sku: self.sku.unwrap_or_default(),
            calls: self.calls.unwrap_or_default(),
            units: self.units,
            cost_micros: self.cost.map(|cost| cost.0),
            opening: self.opening,
            reason: self.options.reason.unwrap_or_default(),
        };
        let response = check_response(client.admin_service().adjust_spend(request).await)?;
        print_warning(&response.warning);
        self.options.format.print_result(&response, || format_entries(response.entry.as_slice()))
    }
}

#[derive(clap::Args)]
#[command(mut_arg("reason", |reason| reason.required(true)))]
#[command(
    after_help = "Use this only for a replica whose data directory is lost. Whatever it granted without Redis
is missing from the counters, and can be granted again. If the directory still exists, start the
replica on it or run `reconcile` on it instead.

Example:
  quotakeeper release 3f9c21ab --reason 'the disk of web-2 failed'"
)]
pub(crate) struct ReleaseCommand {
    /// The replica's id as `status` shows it, or a unique prefix of it
    replica: String,
    #[command(flatten)]
    options: AdminOptions,
}

impl ReleaseCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.options.connection.connect().await?;
        let request = pb::ReleaseReplicaRequest {
            request_id: self.options.request_id.unwrap_or_default(),
            replica: self.replica,
            reason: self.options.reason.unwrap_or_default(),
        };
        let response = check_response(client.admin_service().release_replica(request).await)?;
        self.options.format.print_result(&response, || format_entries(response.entry.as_slice()))
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  quotakeeper audit --limit 10")]
pub(crate) struct AuditCommand {
    /// The maximum number of entries, newest first
    #[arg(short = 'n', long, default_value_t = 100)]
    limit: u32,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl AuditCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.connection.connect().await?;
        let request = pb::ListAuditRequest { limit: self.limit };
        let response = check_response(client.admin_service().list_audit(request).await)?;
        self.format.print_result(&response, || format_entries(&response.entries))
    }
}

#[derive(clap::Args)]
pub(super) struct AdminOptions {
    /// The reason to store in the audit trail
    #[arg(long)]
    pub reason: Option<String>,
    /// An idempotency key: repeating the command with the same key has no further effect
    #[arg(long, value_name = "ID")]
    pub request_id: Option<String>,
    #[command(flatten)]
    pub format: OutputFormat,
    #[command(flatten)]
    pub connection: ConnectionOptions,
}

#[derive(clap::Args)]
struct ExpiryOptions {
    /// The duration, such as 2h
    #[arg(long = "for", alias = "duration", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// The end time: midnight, 18:00, a date or RFC 3339, in the scope's time zone by default
    #[arg(long, conflicts_with = "duration", value_name = "TIME")]
    until: Option<String>,
}

impl ExpiryOptions {
    async fn resolve_end_time(
        &self,
        client: &Client,
        scope: &str,
    ) -> anyhow::Result<Option<pb::Timestamp>> {
        let Some(until) = &self.until else { return Ok(None) };
        let zone = get_scope_time_zone(client, scope).await?;
        Ok(Some(parse_instant(until, Utc::now(), zone)?.into()))
    }
}

async fn get_scope_time_zone(client: &Client, scope: &str) -> anyhow::Result<TimeZone> {
    let (kind, name) = scope.split_once(':').unwrap_or(("provider", scope));
    let groups = match kind {
        "provider" | "sku" => {
            let provider = name.split_once('/').map_or(name, |(provider, _)| provider);
            return client.get_time_zone(provider).await;
        }
        "pool" => client.get_status("").await?.pools,
        "consumer" => client.get_status("").await?.consumers,
        _ => Vec::new(),
    };
    let group = groups.iter().find(|group| group.name == name);
    Ok(group.and_then(|group| TimeZone::from_name(&group.timezone)).unwrap_or(TimeZone::UTC))
}

/// Returns the `provider` and the `scope` of a pause or resume request, one of which is empty.
fn split_paused_scope(text: &str) -> (String, String) {
    match text.contains(':') {
        true => (String::new(), text.to_owned()),
        false => (text.to_owned(), String::new()),
    }
}

/// Tries an integer first, because a quota may exceed the maximum amount of money.
fn parse_limit_size(text: &str) -> Result<String, String> {
    let count = parse_count(text).map(|count| count.to_string());
    count.or_else(|_| parse_money(text).map(|amount| amount.to_string()))
}

pub(super) fn format_entries(entries: &[pb::AuditEntry]) -> String {
    if entries.is_empty() {
        return "The audit trail is empty.".to_owned();
    }
    let rows = entries.iter().cloned().map(|entry| {
        let time = format_time(entry.time);
        [time, entry.actor, entry.action, entry.scope, entry.detail, entry.reason]
    });
    format_table(["TIME", "ACTOR", "ACTION", "SCOPE", "DETAIL", "REASON"], rows)
}

fn print_warning(warning: &str) {
    if !warning.is_empty() {
        eprintln!("warning: {warning}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_size_is_a_count_or_an_amount_of_money() {
        for (text, expected) in [("5000m", "5000000000"), ("$1,200.5", "1200.50"), ("-3", "-3")] {
            assert_eq!(parse_limit_size(text).unwrap(), expected);
        }
        assert!(parse_limit_size("1,5").is_err());
    }
}

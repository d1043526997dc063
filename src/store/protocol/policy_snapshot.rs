//! Policy snapshots: the limits and the price of a scope, with their keys for one minute.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Not,
};

use chrono::{DateTime, NaiveDate, TimeDelta, Utc};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::{
    INFINITY, JOB_COST_FIELD, JOB_HISTORY_DAYS, Keys, MAX_TOTAL, compute_day_expiry,
    convert_to_micros, get_midnight, key_names,
    tables::EncodedSnapshot,
    zone_totals::{TotalsSources, build_zone_field},
};
use crate::domain::{
    Fingerprint, Job, Limit, LimitKind, Measure, OnOutage, Period, Policy, Price, Provider,
    TimeZone, Window, denial::Scope,
};

const CALENDAR_MODULE: &str = "rules/limits/calendar";

/// Builds snapshots that are valid for the minute of `time`, since no window is shorter.
pub struct SnapshotBuilder<'a> {
    keys: &'a Keys,
    policy: &'a Policy,
    time: DateTime<Utc>,
}

/// What a permit says of the policy that granted it: see [`crate::domain::Permit::day_offset`].
#[derive(Clone, Copy, Default)]
pub struct GrantTerms<'a> {
    pub pools: &'a [String],
    pub day_offset: Option<i8>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct ProviderSnapshot<'a> {
    name: &'a str,
    scope: &'a str,
    utc_date: NaiveDate,
    local_date: NaiveDate,
    /// The provider's other day that overlaps the UTC day.
    other_local_date: Option<NaiveDate>,
    zone_id: Option<u32>,
    ledger_key: String,
    totals_key: String,
    expires_at_s: i64,
    lease_us: i64,
    /// `None` for `OnOutage::Share`.
    on_outage: Option<OnOutage>,
    #[serde(skip_serializing_if = "Not::not")]
    observe_only: bool,
    price: Option<PriceSnapshot>,
    /// The provider's own limits, then those of its pools.
    limits: Vec<LimitSnapshot<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pool_scopes: Vec<String>,
    /// The policy has a pool of which it is not a member.
    #[serde(skip_serializing_if = "Not::not")]
    has_other_pools: bool,
    /// The fields of its totals as a member of its pools, and in their time zones.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    totals_fields: BTreeSet<String>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct SkuSnapshot<'a> {
    name: &'a str,
    scope: &'a str,
    ledger_key: String,
    /// `None` if the provider's price applies.
    price: Option<PriceSnapshot>,
    limits: Vec<LimitSnapshot<'a>>,
}

/// It is valid for one UTC day. `limit` counts the job's cost, and has the key of all of its rows.
#[skip_serializing_none]
#[derive(Serialize)]
struct JobSnapshot<'a> {
    name: &'a str,
    budget_micros: Option<i64>,
    limit: LimitSnapshot<'a>,
    /// The key that counts the jobs of the day.
    totals_key: String,
    totals_expires_at_s: i64,
}

/// The snapshot of a consumer or a pool.
#[derive(Serialize)]
struct ScopeSnapshot<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Not::not")]
    declared: bool,
    #[serde(skip_serializing_if = "Not::not")]
    may_use_reserve: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<i32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    limits: Vec<LimitSnapshot<'a>>,
    /// The field of a consumer's totals in its time zone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    totals_fields: Vec<String>,
}

#[derive(Serialize)]
struct PriceSnapshot {
    #[serde(flatten)]
    counter: Counter,
    divisor: i64,
    /// Alternates each tier's end and its price for `divisor` thousandths of a unit.
    tiers: Vec<i64>,
    version: u32,
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
struct LimitSnapshot<'a> {
    /// The Lua module that enforces the limit.
    kind: &'static str,
    name: &'a str,
    #[serde(flatten)]
    counter: Counter,
    /// For a SKU's limit, the field of a call with several SKUs that holds this SKU's amount.
    amount_field: Option<String>,
    configured_size: i64,
    reserve: Option<i64>,
    burst: Option<i64>,
    /// A calendar limit has this only if its window is shorter than a day.
    window_us: Option<i64>,
    starts_at_us: Option<i64>,
    ends_at_us: Option<i64>,
    zone_id: Option<u32>,
    /// For an hourly window, the key and expiry of each that overlaps it in another time zone.
    shifted_windows: Option<Vec<(String, i64)>>,
    /// A paced limit has these two. The second is the length of its next window.
    pacing_lead_us: Option<i64>,
    next_window_us: Option<i64>,
    /// The counter has been charged for every call of its scope, whatever the policy was.
    #[serde(skip_serializing_if = "Not::not")]
    has_all_calls: bool,
    /// No replica has a reservation or an allowance of this limit.
    #[serde(skip_serializing_if = "Not::not")]
    is_exempt: bool,
}

/// Where a count is stored and, for a window of whole days, how to rebuild it from the totals.
#[skip_serializing_none]
#[derive(Default, Serialize)]
struct Counter {
    scope: String,
    /// The field of a call that holds its amount.
    measure: &'static str,
    key: String,
    field: String,
    expires_at_s: Option<i64>,
    /// The window's first date, in days since 1970.
    first_day: Option<i32>,
    day_count: Option<i64>,
    /// Without this, `scope` is summed by local day.
    #[serde(flatten)]
    sources: Option<TotalsSources>,
}

impl<'a> SnapshotBuilder<'a> {
    pub fn new(keys: &'a Keys, policy: &'a Policy, time: DateTime<Utc>) -> Self {
        Self { keys, policy, time }
    }

    /// The snapshot has the date of `terms`, and the limits that have counted a call with them.
    pub fn encode_provider(
        &self,
        name: &str,
        provider: &Provider,
        terms: GrantTerms<'_>,
    ) -> EncodedSnapshot {
        let scope = Scope::Provider(name.to_owned()).to_string();
        let (zone, utc_date) = (provider.timezone, self.time.date_naive());
        let on_outage = Some(provider.on_outage).filter(|mode| *mode != OnOutage::Share);
        let mut limits = self.build_limits(&provider.limits, &scope, zone, None);
        let is_exempt = on_outage.is_some() || provider.observe_only;
        limits.iter_mut().for_each(|limit| limit.is_exempt = is_exempt);
        let index = self.policy.providers.get_index_of(name);
        let (mut pool_scopes, mut totals_fields) = (Vec::new(), BTreeSet::new());
        let local_date = match terms.day_offset {
            Some(offset) => utc_date + TimeDelta::days(offset.into()),
            None => Period::get_local_date(self.time, zone),
        };
        for (pool_name, pool) in &self.policy.pools {
            let is_member = index.is_some_and(|index| pool.providers.contains(&index));
            let was_member =
                terms.pools.contains(pool_name) || is_member && terms.day_offset.is_none();
            if is_member || was_member {
                let pool_scope = Scope::Pool(pool_name.clone()).to_string();
                // A provider that joins brings its earlier calls only into windows of whole days.
                let pool_limits = self.build_pool_limits(pool_name).into_iter();
                limits.extend(
                    pool_limits.filter(|limit| was_member || limit.counter.day_count.is_some()),
                );
                totals_fields.insert(format!("{pool_scope} {scope} {local_date}"));
                totals_fields.extend(build_zone_field(&scope, zone, pool.timezone, self.time));
                pool_scopes.extend(is_member.then_some(pool_scope));
            }
        }
        let local_dates = list_local_dates(utc_date, zone);
        EncodedSnapshot::new(&ProviderSnapshot {
            name,
            scope: &scope,
            utc_date,
            local_date,
            other_local_date: local_dates.into_iter().find(|date| *date != local_date),
            zone_id: compute_zone_id(zone),
            ledger_key: self.keys.build_ledger_key(utc_date, name),
            totals_key: self.keys.build_totals_key(utc_date),
            expires_at_s: compute_day_expiry(utc_date, self.policy.history_days),
            lease_us: convert_to_micros(provider.lease),
            on_outage,
            observe_only: provider.observe_only,
            price: provider.price.as_ref().map(|price| self.build_price(price, &scope, zone)),
            limits,
            has_other_pools: pool_scopes.len() < self.policy.pools.len(),
            pool_scopes,
            totals_fields,
        })
    }

    /// A SKU that the policy lacks still has a ledger, and no price of its own.
    pub fn encode_sku(&self, provider_name: &str, name: &str) -> EncodedSnapshot {
        let scope = Scope::Sku(provider_name.to_owned(), name.to_owned()).to_string();
        let (mut limits, mut price) = (Vec::new(), None);
        if let Some(provider) = self.policy.providers.get(provider_name)
            && let Some(sku) = provider.skus.get(name)
        {
            limits = self.build_limits(&sku.limits, &scope, provider.timezone, None);
            for limit in &mut limits {
                limit.is_exempt = provider.on_outage != OnOutage::Share || provider.observe_only;
                limit.amount_field = Some(limit.counter.field.clone());
            }
            price =
                sku.price.as_ref().map(|price| self.build_price(price, &scope, provider.timezone));
        }
        let ledger_key = self.keys.build_skus_key(self.time.date_naive(), provider_name);
        EncodedSnapshot::new(&SkuSnapshot { name, scope: &scope, ledger_key, price, limits })
    }

    pub fn encode_job(&self, job: &Job) -> EncodedSnapshot {
        let (date, budget_micros) = (self.time.date_naive(), job.budget.map(|budget| budget.0));
        let counter = Counter {
            scope: Scope::Job(job.name.clone()).to_string(),
            measure: "cost_micros",
            key: self.keys.build_job_key(&job.name),
            field: JOB_COST_FIELD.to_owned(),
            expires_at_s: Some(compute_day_expiry(date, JOB_HISTORY_DAYS)),
            ..Counter::default()
        };
        let limit = LimitSnapshot {
            kind: CALENDAR_MODULE,
            name: "budget",
            counter,
            configured_size: budget_micros.unwrap_or(MAX_TOTAL),
            has_all_calls: true,
            is_exempt: budget_micros.is_none(),
            ..LimitSnapshot::default()
        };
        EncodedSnapshot::new(&JobSnapshot {
            name: &job.name,
            budget_micros,
            limit,
            totals_key: self.keys.build_totals_key(date),
            totals_expires_at_s: compute_day_expiry(date, self.policy.history_days),
        })
    }

    pub fn encode_consumer(&self, name: &str) -> EncodedSnapshot {
        let consumer = self.policy.consumers.get(name);
        let (limits, totals_fields) = consumer.map_or_default(|consumer| {
            let (scope, zone) = (Scope::Consumer(name.to_owned()).to_string(), consumer.timezone);
            let sources = TotalsSources::new([(scope.clone(), TimeZone::UTC)], zone);
            let zone_field = build_zone_field(&scope, TimeZone::UTC, zone, self.time);
            let limits = self.build_limits(&consumer.limits, &scope, zone, Some(&sources));
            (limits, Vec::from_iter(zone_field))
        });
        let declared = consumer.is_some();
        let may_use_reserve = consumer.is_some_and(|consumer| consumer.may_use_reserve);
        let priority = consumer.map(|consumer| consumer.priority);
        EncodedSnapshot::new(&ScopeSnapshot {
            name,
            declared,
            may_use_reserve,
            priority,
            limits,
            totals_fields,
        })
    }

    pub fn encode_pool(&self, name: &str) -> EncodedSnapshot {
        let (declared, limits) = (true, self.build_pool_limits(name));
        EncodedSnapshot::new(&ScopeSnapshot {
            name,
            declared,
            may_use_reserve: false,
            priority: None,
            limits,
            totals_fields: Vec::new(),
        })
    }

    fn build_pool_limits(&self, name: &str) -> Vec<LimitSnapshot<'a>> {
        let Some(pool) = self.policy.pools.get(name) else { return Vec::new() };
        let members = (pool.providers.iter())
            .filter_map(|&index| self.policy.providers.get_index(index))
            .map(|(name, provider)| (Scope::Provider(name.clone()).to_string(), provider.timezone));
        let sources = TotalsSources::new(members, pool.timezone);
        let scope = Scope::Pool(name.to_owned()).to_string();
        self.build_limits(&pool.limits, &scope, pool.timezone, Some(&sources))
    }

    fn build_limits<'l>(
        &self,
        limits: &'l [Limit],
        scope: &str,
        zone: TimeZone,
        sources: Option<&TotalsSources>,
    ) -> Vec<LimitSnapshot<'l>> {
        let build_limit = |limit: &'l Limit| {
            let stored_measure: &str = limit.measure.into();
            let field = build_limit_field(scope, limit);
            let measure =
                if limit.measure == Measure::Cost { "cost_micros" } else { stored_measure };
            let mut counter =
                Counter { scope: scope.to_owned(), measure, field, ..Counter::default() };
            let mut snapshot = LimitSnapshot {
                name: &limit.name,
                configured_size: limit.max_amount,
                reserve: Some(limit.reserve).filter(|reserve| *reserve > 0),
                ..LimitSnapshot::default()
            };
            snapshot.kind = match limit.kind {
                LimitKind::Calendar(period) => {
                    let window = period.get_window(self.time, zone);
                    snapshot.starts_at_us = window.map(|window| window.start.timestamp_micros());
                    snapshot.ends_at_us = window.map(|window| window.end.timestamp_micros());
                    snapshot.window_us = window
                        .filter(|window| window.dates.is_none())
                        .and_then(|window| (window.end - window.start).num_microseconds());
                    snapshot.zone_id = compute_zone_id(zone);
                    snapshot.shifted_windows = (window.filter(|_| period == Period::Hour))
                        .map(|window| self.list_shifted_hours(window));
                    counter.sources = sources.cloned();
                    self.set_window(&mut counter, period, zone);
                    snapshot.pacing_lead_us = limit.pacing_lead.map(convert_to_micros);
                    snapshot.next_window_us = (limit.pacing_lead.and(window))
                        .and_then(|window| period.get_window(window.end, zone))
                        .and_then(|window| (window.end - window.start).num_microseconds());
                    CALENDAR_MODULE
                }
                LimitKind::Rate { window, burst } => {
                    counter.key = self.keys.build_key(key_names::STATE);
                    (snapshot.window_us, snapshot.burst) =
                        (Some(convert_to_micros(window)), Some(burst));
                    "rules/limits/rate"
                }
                LimitKind::Rolling { window } => {
                    counter.key = self.keys.build_key(key_names::ROLLING);
                    snapshot.window_us = Some(convert_to_micros(window));
                    "rules/limits/rolling"
                }
                LimitKind::Concurrent => {
                    counter.key = self.keys.build_key(key_names::SLOTS) + &counter.field;
                    "rules/limits/concurrent"
                }
            };
            LimitSnapshot { counter, ..snapshot }
        };
        limits.iter().map(build_limit).collect()
    }

    /// Every UTC offset is a multiple of 15 minutes.
    fn list_shifted_hours(&self, window: Window) -> Vec<(String, i64)> {
        let build_key = |minutes| {
            let start = window.start + TimeDelta::minutes(minutes);
            self.keys.build_window_key(Period::Hour, Some(Window { start, ..window }), 0)
        };
        [-45, -30, -15, 15, 30, 45].map(build_key).into()
    }

    fn build_price(&self, price: &Price, scope: &str, zone: TimeZone) -> PriceSnapshot {
        let (measure, field) = ("billed_units", format!("{scope}:billed"));
        let mut counter = Counter { scope: scope.to_owned(), measure, field, ..Counter::default() };
        self.set_window(&mut counter, price.period, zone);
        // With the fractions in lowest terms, the script's products nearly always fit a double.
        let gcd = price.tiers.iter().map(|tier| tier.amount.0).fold(price.per_units.0, compute_gcd);
        let tiers: Vec<_> = (price.tiers.iter())
            .flat_map(|tier| [tier.up_to.map_or(INFINITY, |end| end.0), tier.amount.0 / gcd])
            .collect();
        let divisor = price.per_units.0 / gcd;
        let seed =
            Fingerprint::default().add_bytes(<&str>::from(price.period)).add_integer(divisor);
        // Version 0 means that the provider has no price.
        let version = tiers.iter().fold(seed, |hash, number| hash.add_integer(*number)).0.max(1);
        PriceSnapshot { counter, divisor, tiers, version }
    }

    fn set_window(&self, counter: &mut Counter, period: Period, zone: TimeZone) {
        let (window, history_days) = (period.get_window(self.time, zone), self.policy.history_days);
        let (key, expires_at_s) = self.keys.build_window_key(period, window, history_days);
        (counter.key, counter.expires_at_s) = (key, Some(expires_at_s));
        if let Some((first_date, end_date)) = window.and_then(|window| window.dates) {
            counter.first_day = Some(first_date.to_epoch_days());
            counter.day_count = Some((end_date - first_date).num_days());
        }
    }
}

/// Returns the dates in `zone` at the start and at the end of a UTC day.
pub(super) fn list_local_dates(utc_date: NaiveDate, zone: TimeZone) -> [NaiveDate; 2] {
    let midnight = get_midnight(utc_date);
    let last_second = midnight + TimeDelta::days(1) - TimeDelta::seconds(1);
    [midnight, last_second].map(|time| Period::get_local_date(time, zone))
}

/// Returns `None` for UTC.
fn compute_zone_id(zone: TimeZone) -> Option<u32> {
    (zone != TimeZone::UTC).then(|| Fingerprint::default().add_bytes(zone.name()).0)
}

/// Returns the hash field of a limit's row.
pub(super) fn build_limit_field(scope: &str, limit: &Limit) -> String {
    format!("{scope}:{}:{}", limit.name, <&str>::from(limit.measure))
}

/// Maps the field of each `rolling` limit to its window in microseconds and its size.
pub type RollingLimits = BTreeMap<String, (i64, i64)>;
/// Maps the field of each `quota` and `budget` to its size.
pub type LimitSizes = BTreeMap<String, i64>;

pub fn list_rolling_limits(policy: &Policy) -> RollingLimits {
    let rolling_limits = list_limits(policy).filter_map(|(field, limit)| match limit.kind {
        LimitKind::Rolling { window } => {
            Some((field, (convert_to_micros(window), limit.max_amount)))
        }
        _ => None,
    });
    rolling_limits.collect()
}

pub fn list_limit_sizes(policy: &Policy) -> LimitSizes {
    (list_limits(policy).filter(|(_, limit)| matches!(limit.kind, LimitKind::Calendar(_))))
        .map(|(field, limit)| (field, limit.max_amount))
        .collect()
}

/// Returns each limit of `policy`, with its field.
pub fn list_limits(policy: &Policy) -> impl Iterator<Item = (String, &Limit)> {
    let scopes = policy.list_limit_scopes();
    scopes.flat_map(|(scope, limits)| {
        limits.iter().map(move |limit| (build_limit_field(&scope.to_string(), limit), limit))
    })
}

fn compute_gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { compute_gcd(b, a % b) }
}

//! `AdjustSpend`: posts an opening balance or a correction to the ledger.

use std::ops::RangeInclusive;

use chrono::{DateTime, Days, NaiveDate, NaiveTime, TimeDelta, Utc};
use futures_util::future::join_all;
use itertools::Itertools;
use quotakeeper_proto as pb;

use super::{Error, Result, Service, audit::AuditContext, error::invalid, validate};
use crate::{
    domain::{
        LimitKind, Micros, Period, Policy, Provider, ProviderIndex, Sku, SkuPart, TimeZone, Units,
        denial::Scope, suggest_name,
    },
    store::protocol::{AdminAction, OpeningBalance},
};

const MAX_ADJUSTED_CALLS: u64 = 1_000_000_000;

impl Service {
    pub async fn adjust_spend(
        &self,
        request: pb::AdjustSpendRequest,
        actor: &str,
    ) -> Result<pb::AdjustSpendResponse> {
        let pb::AdjustSpendRequest { request_id, reason, .. } = &request;
        let (policy, now) = (self.replica.policy(), self.replica.clock().now());
        let provider_index = validate::find_provider(&policy, &request.provider)?;
        let provider = &policy.providers[provider_index];
        let sku = find_sku(provider, &request.sku)?;
        let price = sku.and_then(|sku| sku.price.as_ref()).or(provider.price.as_ref());
        let (today, days) = (Period::get_local_date(now, provider.timezone), policy.history_days);
        let (date, opening_since) =
            match (validate::parse_date("date", &request.date)?, request.opening) {
                (Some(_), true) => return Err(invalid!("give `date` or `opening`, not both")),
                (None, true) => {
                    let starts =
                        find_window_starts(provider, sku, request.cost_micros.is_some(), now)?;
                    (*starts.end(), Some(*starts.start()))
                }
                (date, false) => (date.unwrap_or(today), None),
            };
        let (calls, cost) =
            (request.calls, validate::parse_cost(request.cost_micros, -Micros::MAX.0)?);
        let units = Units::from_f64(request.units.unwrap_or(calls as f64))
            .filter(|_| calls.unsigned_abs() <= MAX_ADJUSTED_CALLS)
            .ok_or_else(|| invalid!("`calls` and `units` must be within ±{MAX_ADJUSTED_CALLS}"))?;
        if date > today {
            let (zone, local_time) = (provider.timezone, provider.timezone.to_local(now));
            return Err(invalid!(
                "`date` {date} has not begun in the provider's time zone, {zone}, where it is {}",
                local_time.format("%F %R")
            ));
        } else if date <= today - Days::new(days.into()) {
            return Err(invalid!("`date` must be in the provider's last {days} days, not {date}"));
        } else if reason.trim().is_empty() {
            return Err(invalid!("an adjustment needs a `reason`"));
        } else if calls == 0 && units.0 == 0 && cost.is_none_or(|cost| cost.0 == 0) {
            return Err(invalid!("give a non-zero `calls`, `units` or `cost_micros`"));
        } else if (sku.is_none() && price.is_none() && cost.is_none())
            && provider.skus.values().any(|sku| sku.price.is_some())
        {
            return Err(invalid!(
                "only this provider's SKUs have prices; give `sku` or `cost_micros`"
            ));
        }
        let consumer = validate::parse_charged_consumer(&policy, request.consumer.clone())?;
        let zones = list_scope_zones(&policy, provider_index, &consumer);
        let occurred_at =
            if date == today { now } else { find_posting_time(date, provider.timezone, &zones) };
        let prefix = if request.opening { "opening balance of " } else { "" };
        let sku = sku.map(|_| SkuPart { name: request.sku.clone(), index: 0 });
        let of_sku = sku.as_ref().map_or_default(|sku| format!(" of `{}`", sku.name));
        let detail =
            format!("{prefix}{calls} calls and {units} units{of_sku} for `{consumer}` on {date}");
        let mut scopes =
            vec![Scope::Provider(request.provider.clone()), Scope::Consumer(consumer.clone())];
        scopes.extend(policy.list_pools(&request.provider).map(|name| Scope::Pool(name.into())));
        scopes.extend(sku.iter().map(|sku| Scope::Sku(request.provider.clone(), sku.name.clone())));
        let action = AdminAction::Adjust {
            provider: request.provider.clone(),
            sku,
            consumer,
            occurred_at,
            calls,
            units,
            cost,
            date,
            opening_since,
        };
        let context = AuditContext { request: &request, request_id, reason, actor };
        let (entry, Micros(cost_micros)) =
            self.execute_admin_action(context, action, detail).await?;
        let warning = self.list_reservation_warnings(&policy, &scopes).await.join("; ");
        Ok(pb::AdjustSpendResponse { entry: Some(entry), cost_micros, warning })
    }

    /// Calls [`Self::wait_for_reservations`] for each quota and budget of `scopes`.
    async fn list_reservation_warnings(&self, policy: &Policy, scopes: &[Scope]) -> Vec<String> {
        let mut waits = Vec::new();
        for (scope, limits) in
            policy.list_limit_scopes().filter(|(scope, _)| scopes.contains(scope))
        {
            for (index, limit) in limits.iter().enumerate() {
                if let LimitKind::Calendar(_) = limit.kind {
                    let subject = format!("the limit `{}` of `{scope}`", limit.name);
                    let wait = self.wait_for_reservations(scope.clone(), index, limit.measure);
                    waits.push(async move { Some(format!("{subject} {}", wait.await?)) });
                }
            }
        }
        join_all(waits).await.into_iter().flatten().collect()
    }
}

fn find_sku<'a>(provider: &'a Provider, name: &str) -> Result<Option<&'a Sku>> {
    if name.is_empty() {
        return Ok(None);
    }
    provider.skus.get(validate::check_name("sku", name)?).map(Some).ok_or_else(|| {
        Error::NotFound(format!(
            "unknown SKU `{name}`; {}",
            suggest_name(name, provider.skus.keys())
        ))
    })
}

/// Returns the range of the first dates of the current windows of the price tiers and the monthly
/// limits, so its end lies in all of them. Without any of those, the billing month applies.
fn find_window_starts(
    provider: &Provider,
    sku: Option<&Sku>,
    has_cost: bool,
    now: DateTime<Utc>,
) -> Result<RangeInclusive<NaiveDate>> {
    let price = sku.and_then(|sku| sku.price.as_ref()).or(provider.price.as_ref());
    let tier_period = price.filter(|price| price.tiers.len() > 1).map(|price| price.period);
    if tier_period == Some(Period::Day) && !has_cost {
        return Err(invalid!(
            "this provider's tiers reset daily, so an opening balance needs its cost in `cost_micros`"
        ));
    }
    let limits = provider.limits.iter().chain(sku.iter().flat_map(|sku| &sku.limits));
    let limit_periods = limits.filter_map(|limit| match limit.kind {
        LimitKind::Calendar(period @ Period::Month { .. }) => Some(period),
        _ => None,
    });
    let periods = limit_periods.chain(tier_period.filter(|period| *period != Period::Day));
    let billing_month = match price.map(|price| price.period) {
        Some(month @ Period::Month { .. }) => month,
        _ => Period::Month { anchor_day: 1 },
    };
    let get_first_date = |period: Period| Some(period.get_window(now, provider.timezone)?.dates?.0);
    let bounds = periods.filter_map(get_first_date).minmax().into_option();
    let bounds = bounds.or_else(|| get_first_date(billing_month).map(|date| (date, date)));
    let (earliest, latest) = bounds.expect("a month consists of whole days");
    Ok(earliest..=latest)
}

/// Returns the zones of the consumer and of the provider's pools.
fn list_scope_zones(policy: &Policy, provider: ProviderIndex, consumer: &str) -> Vec<TimeZone> {
    let pools = policy.pools.values().filter(|pool| pool.providers.contains(&provider));
    let consumer_zone = policy.get_time_zone(&Scope::Consumer(consumer.to_owned()));
    pools.map(|pool| pool.timezone).chain([consumer_zone]).collect()
}

/// Returns a time that has `date` in `zone` and, if there is such a time, in UTC and `other_zones`.
fn find_posting_time(date: NaiveDate, zone: TimeZone, other_zones: &[TimeZone]) -> DateTime<Utc> {
    let utc_noon = date.and_time(NaiveTime::MIN).and_utc() + TimeDelta::hours(12);
    other_zones.iter().chain([&zone]).fold(utc_noon, |time, &zone| {
        let last_second = Period::get_day_start(date + Days::new(1), zone) - TimeDelta::seconds(1);
        time.max(Period::get_day_start(date, zone)).min(last_second)
    })
}

/// Explains how to replace `balance`. Without `--cost`, the price list gives the exact refund.
pub(super) fn describe_opening_conflict(balance: &OpeningBalance) -> String {
    let OpeningBalance { provider, consumer, sku, date, calls, units, cost_micros } = balance;
    let sku_option = sku.as_ref().map_or_default(|sku| format!(" --sku {sku}"));
    let cost_option = cost_micros.map_or_default(|cost| format!(" --cost {}", Micros(-cost.0)));
    format!(
        "`{provider}` already has an opening balance for `{consumer}` on {date}; to replace it, \
         remove it with `quotakeeper adjust {provider}{sku_option} --consumer {consumer} \
         --date {date} --calls {} --units {}{cost_option} --reason replaced` and repeat this \
         request, or post only the difference on that date",
        -calls,
        Units(-units.0),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn posting_time_has_the_same_date_in_every_zone() {
        for (zone, other_zone, expected) in [
            ("UTC", "UTC", "2027-01-06T12:00:00Z"),
            ("Pacific/Kiritimati", "UTC", "2027-01-06T09:59:59Z"),
            ("Pacific/Pago_Pago", "UTC", "2027-01-06T12:00:00Z"),
            ("UTC", "Pacific/Auckland", "2027-01-06T10:59:59Z"),
            // These two days do not overlap, so the provider's date applies.
            ("Pacific/Pago_Pago", "Pacific/Kiritimati", "2027-01-06T11:00:00Z"),
        ] {
            let [zone, other] = [zone, other_zone].map(|name| TimeZone::from_name(name).unwrap());
            let time = find_posting_time("2027-01-06".parse().unwrap(), zone, &[other]);
            assert_eq!(time, expected.parse::<DateTime<Utc>>().unwrap());
        }
    }
}

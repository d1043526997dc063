//! An operator's temporary overrides of the policy: `PauseProvider`, `ResumeProvider` and
//! `OverrideLimit`.

use std::time::Duration;

use chrono::{DateTime, Utc};
use quotakeeper_proto::{self as pb, override_limit_request::Change};

use super::{Error, Result, Service, audit::AuditContext, error::invalid, validate};
use crate::{
    domain::{
        Limit, LimitKind, Measure, Micros, Period, Policy, TimeZone, Units, check_job_name,
        denial::Scope, suggest_name,
    },
    store::format_amount,
    store::protocol::{AdminAction, StatusRequest},
};

const MAX_DURATION: Duration = Duration::from_hours(366 * 24);
const RFC_3339_FORMAT: &str = "%FT%TZ";

impl Service {
    pub async fn pause_provider(
        &self,
        request: pb::PauseProviderRequest,
        actor: &str,
    ) -> Result<pb::PauseProviderResponse> {
        let pb::PauseProviderRequest { request_id, provider, scope, reason, .. } = &request;
        let scope = parse_paused_scope(&self.replica.policy(), provider, scope, false)?;
        let until = parse_end_time(request.duration, request.until, self.replica.clock().now())?;
        let detail = match until {
            Some(until) => format!("until {}", until.format(RFC_3339_FORMAT)),
            None => "until resumed".to_owned(),
        };
        let action = AdminAction::Pause { scope, until };
        let context = AuditContext { request: &request, request_id, reason, actor };
        let (entry, _) = self.execute_admin_action(context, action, detail).await?;
        Ok(pb::PauseProviderResponse { entry: Some(entry) })
    }

    pub async fn resume_provider(
        &self,
        request: pb::ResumeProviderRequest,
        actor: &str,
    ) -> Result<pb::ResumeProviderResponse> {
        let pb::ResumeProviderRequest { request_id, provider, scope, reason } = &request;
        let scope = parse_paused_scope(&self.replica.policy(), provider, scope, true)?;
        let action = AdminAction::Resume { scope };
        let context = AuditContext { request: &request, request_id, reason, actor };
        let (entry, _) = self.execute_admin_action(context, action, String::new()).await?;
        Ok(pb::ResumeProviderResponse { entry: Some(entry) })
    }

    pub async fn override_limit(
        &self,
        request: pb::OverrideLimitRequest,
        actor: &str,
    ) -> Result<pb::OverrideLimitResponse> {
        let pb::OverrideLimitRequest { request_id, reason, .. } = &request;
        let (policy, now) = (self.replica.policy(), self.replica.clock().now());
        let (scope, (limit_index, limit), zone) =
            find_limit(&policy, &request.scope, &request.limit)?;
        let measure = limit.measure;
        let format_size = |size| format_amount(size, measure, &policy);
        let extra = match &request.change {
            Some(Change::Extra(text)) => parse_amount("extra", text, limit.measure)?,
            Some(Change::Size(text)) => {
                parse_amount("size", text, limit.measure)? - limit.max_amount
            }
            None => return Err(invalid!("give `extra` or `size`")),
        };
        let is_rate = matches!(limit.kind, LimitKind::Rate { .. });
        let Units(max_size) = if is_rate { Units::MAX_PER_CALL } else { Units::MAX };
        let [new, max] = [limit.max_amount + extra, max_size].map(format_size);
        if !(0..=max_size).contains(&(limit.max_amount + extra)) {
            return Err(invalid!("the limit's size must stay from 0 to {max}, and would be {new}"));
        }
        let default_period = match limit.kind {
            LimitKind::Calendar(period @ (Period::Week | Period::Month { .. })) => period,
            _ => Period::Day,
        };
        let default_end =
            default_period.get_window(now, zone).expect("only `Ever` has no window").end;
        let until = parse_end_time(request.duration, request.until, now)?.unwrap_or(default_end);
        let usages = self.decide(StatusRequest::new(scope.clone())).await?.result.limits;
        let old = format_size(usages.get(limit_index).map_or(limit.max_amount, |usage| usage.size));
        let (limit, end) = (limit.name.clone(), until.format(RFC_3339_FORMAT).to_string());
        // The sizes are also equal for a retry, which finds the override already applied.
        let detail = match (extra, old == new) {
            (0, true) => format!("`{limit}` back to {new}"),
            (0, false) => format!("`{limit}` from {old} back to {new}"),
            (_, true) => format!("`{limit}` at {new} until {end}"),
            _ => format!("`{limit}` from {old} to {new} until {end}"),
        };
        let action = AdminAction::Override { scope: scope.clone(), limit, extra, until };
        let context = AuditContext { request: &request, request_id, reason, actor };
        let (entry, _) = self.execute_admin_action(context, action, detail).await?;
        let warning = self.wait_for_reservations(scope, limit_index, measure).await;
        let warning = warning.map_or_default(|warning| format!("the limit {warning}"));
        Ok(pb::OverrideLimitResponse { entry: Some(entry), warning })
    }
}

/// A pause must be able to affect some call. A scope that the policy has since lost can be resumed.
fn parse_paused_scope(
    policy: &Policy,
    provider: &str,
    scope: &str,
    is_resume: bool,
) -> Result<Scope> {
    let scope = match (provider, scope) {
        (_, "") => Scope::Provider(provider.to_owned()),
        ("", _) => Scope::try_from(scope.to_owned()).map_err(|rule| invalid!("`scope` {rule}"))?,
        _ => return Err(invalid!("give `provider` or `scope`, not both")),
    };
    let unknown_name = match &scope {
        Scope::Provider(name) => validate::find_provider(policy, name).map(|_| None)?,
        Scope::Sku(..) => {
            return Err(invalid!("a SKU cannot be paused; override one of its limits to 0"));
        }
        Scope::Job(name) => {
            check_job_name(name).map_err(|rule| invalid!("the job of `scope` {rule}"))?;
            None
        }
        Scope::Consumer(name) => policy.check_consumer(validate::check_name("scope", name)?).err(),
        Scope::Pool(name) => {
            let is_declared = policy.pools.contains_key(validate::check_name("scope", name)?);
            let hint = suggest_name(name, policy.pools.keys());
            (!is_declared).then(|| format!("unknown pool `{name}`; {hint}"))
        }
    };
    unknown_name.filter(|_| !is_resume).map_or(Ok(scope), |message| Err(Error::NotFound(message)))
}

/// Returns micros for [`Measure::Cost`], and otherwise thousandths.
fn parse_amount(field: &str, text: &str, measure: Measure) -> Result<i64> {
    let amount = match measure {
        Measure::Cost => text.parse().map(|Micros(micros)| micros),
        Measure::Calls | Measure::Units => text.parse().map(|Units(thousandths)| thousandths),
    };
    amount.map_err(|error| invalid!("`{field}` {error}"))
}

/// Returns the parsed `scope`, its limit `name` with that limit's index, and its time zone.
fn find_limit<'a>(
    policy: &'a Policy,
    scope: &str,
    name: &str,
) -> Result<(Scope, (usize, &'a Limit), TimeZone)> {
    let (kind, owner) = scope.split_once(':').unwrap_or(("provider", scope));
    owner.splitn(2, '/').try_for_each(|name| validate::check_name("scope", name).map(drop))?;
    let name = validate::check_name("limit", name)?;
    let scope_error = || {
        invalid!(
            "`scope` must be NAME, provider:NAME, pool:NAME, consumer:NAME or sku:PROVIDER/NAME"
        )
    };
    let scope = Scope::try_from(format!("{kind}:{owner}")).map_err(|_| scope_error())?;
    let found = match &scope {
        Scope::Sku(provider, sku) => {
            let provider = &policy.providers[validate::find_provider(policy, provider)?];
            (provider.skus.get(sku).map(|sku| (&sku.limits, provider.timezone)))
                .ok_or_else(|| suggest_name(sku, provider.skus.keys()))
        }
        Scope::Job(_) => return Err(scope_error()),
        Scope::Provider(_) => {
            let provider = &policy.providers[validate::find_provider(policy, owner)?];
            Ok((&provider.limits, provider.timezone))
        }
        Scope::Pool(_) => (policy.pools.get(owner).map(|pool| (&pool.limits, pool.timezone)))
            .ok_or_else(|| suggest_name(owner, policy.pools.keys())),
        Scope::Consumer(_) => (policy.consumers.get(owner))
            .map(|consumer| (&consumer.limits, consumer.timezone))
            .ok_or_else(|| suggest_name(owner, policy.consumers.keys())),
    };
    let (limits, zone) =
        found.map_err(|hint| Error::NotFound(format!("unknown {kind} `{owner}`; {hint}")))?;
    let limit =
        limits.iter().enumerate().find(|(_, limit)| limit.name == name).ok_or_else(|| {
            let hint = suggest_name(name, limits.iter().map(|limit| &limit.name));
            Error::NotFound(format!("{kind} `{owner}` has no limit `{name}`; {hint}"))
        })?;
    Ok((scope, limit, zone))
}

fn parse_end_time(
    duration: Option<pb::Duration>,
    until: Option<pb::Timestamp>,
    now: DateTime<Utc>,
) -> Result<Option<DateTime<Utc>>> {
    let range = Duration::from_millis(1)..=MAX_DURATION;
    let duration = validate::parse_duration("duration", duration, range)?;
    match (duration, validate::parse_time("until", until)?) {
        (Some(_), Some(_)) => Err(invalid!("give `duration` or `until`, not both")),
        (_, Some(until)) if until <= now || until > now + MAX_DURATION => {
            Err(invalid!("`until` must be in the future and within a year, not {until}"))
        }
        (duration, until) => Ok(until.or(duration.map(|duration| now + duration))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn end_time_comes_from_duration_or_until() {
        let parse = |duration: Option<i64>, until: Option<i64>| {
            let duration = duration.map(|seconds| pb::Duration { seconds, nanos: 0 });
            let until = until.map(|seconds| pb::Timestamp { seconds, nanos: 0 });
            let end = parse_end_time(duration, until, DateTime::from_timestamp(100, 0).unwrap());
            end.map(|end| end.map(|end| end.timestamp())).map_err(drop)
        };
        assert_eq!(parse(None, None), Ok(None));
        assert_eq!(parse(Some(60), None), Ok(Some(160)));
        assert_eq!(parse(None, Some(101)), Ok(Some(101)));
        assert_eq!(parse(None, Some(100)), Err(()));
        assert_eq!(parse(None, Some(101 + 366 * 86_400)), Err(()));
        assert_eq!(parse(Some(60), Some(160)), Err(()));
    }
}

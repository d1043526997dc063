//! Validates a `RecordSpendRequest`, and derives the call's outcome and usage from its response.

use std::collections::HashMap;

use chrono::{DateTime, TimeDelta, Utc};
use quotakeeper_proto as pb;

use super::{
    Error, Result,
    error::invalid,
    expression_inputs::{is_outdated, parse_request},
    replica::compute_checksum_seed,
    usage::parse_usage,
    validate,
};
use crate::{
    config::Config,
    domain::{
        BodyExtent, Call, CallTrace, ClassSource, DeclaredUsage, ExpressionFailure, Fingerprint,
        Outcome, ParsedRequest, Permit, Policy, Provider, Response, ResponseAnalysis,
        ResponseClass, Units, Usage, UsageError, UsageRecord,
    },
    store::UndeliveredRecord,
};

/// How far a worker's clock may be ahead of the replica's.
const MAX_CLOCK_SKEW: TimeDelta = TimeDelta::minutes(5);

/// Returns a parser for the records in a client's file of undelivered records. It validates each
/// one as the service would have at the time when the client made it.
pub fn create_undelivered_parser(
    config: &Config,
) -> impl Fn(UndeliveredRecord) -> Result<UsageRecord, String> {
    move |UndeliveredRecord { recorded_at, request }| {
        let trace = Some(add_status(CallTrace::new(recorded_at, &request.request_id), &request));
        let record =
            parse_record(request, &config.policy, compute_checksum_seed(config), recorded_at);
        Ok(UsageRecord { trace, ..record.map_err(|error| error.to_string())?.0 })
    }
}

pub(super) fn add_status(
    mut trace: Box<CallTrace>,
    request: &pb::RecordSpendRequest,
) -> Box<CallTrace> {
    let status = request.response.as_ref().map_or(0, |response| response.status);
    trace.status = status.try_into().ok().filter(|status| *status > 0);
    trace
}

/// Also returns the expressions that failed.
pub(super) fn parse_record(
    mut request: pb::RecordSpendRequest,
    policy: &Policy,
    checksum_seed: u64,
    now: DateTime<Utc>,
) -> Result<(UsageRecord, Vec<ExpressionFailure>)> {
    let mut occurred_at = validate::parse_time("occurred_at", request.occurred_at)?;
    let mut record = if request.permit.is_empty() {
        parse_unpermitted_call(&request, occurred_at.unwrap_or(now), policy, now)?
    } else {
        occurred_at = None;
        UsageRecord::from_permit(parse_permit(&request, checksum_seed)?)
    };
    // A permit remains valid after its provider is removed from the policy.
    let removed_provider;
    let provider = match policy.providers.get(&record.provider) {
        Some(provider) => provider,
        None => {
            removed_provider = Provider::default();
            &removed_provider
        }
    };
    let usage = parse_declared_usage(&record, std::mem::take(&mut request.usage), provider)?;
    let permit_part_count = record.permit.map(|_| record.extra_parts.len());
    let failures = apply_report(&mut record, &request, &usage, provider, now)?;
    // A SKU that the permit lacks is booked once, so no later record could correct it.
    if record.outcome == Outcome::Unknown
        && permit_part_count.is_some_and(|count| count < record.extra_parts.len())
    {
        if request.outcome() == pb::Outcome::Unknown {
            return Err(invalid!(
                "`usage` names a SKU that the permit lacks, so `outcome` cannot be unknown"
            ));
        }
        record.outcome = Outcome::Billed;
    }
    record.cost = validate::parse_cost(request.cost_micros, 0)?
        .filter(|_| matches!(record.outcome, Outcome::Billed | Outcome::Unknown));
    record.id = validate::parse_request_id("record", &record.consumer, &request.request_id)?;
    record.unanswered_acquisition =
        validate::parse_request_id("acquire", &record.consumer, &request.acquire_request_id)?
            .filter(|_| record.permit.is_none());
    // Fingerprints are stored, so the order of the hashed fields must not change. Two replicas'
    // permits for one request id have the same records, so only a version-1 permit is hashed.
    let has_serial = record.permit.is_some_and(|claims| claims.serial.is_some());
    let permit = if has_serial { "" } else { &request.permit };
    record.fingerprint = (Fingerprint::default().add_bytes(permit).add_bytes(&record.provider))
        .add_integer(record.units.0)
        .add_integer(record.cost.map_or(-1, |cost| cost.0))
        .add_integer(record.outcome as i64)
        .add_integer(occurred_at.map_or(0, |time| time.timestamp_micros()));
    if let Some(job) = record.job.as_ref().filter(|_| record.permit.is_none()) {
        record.fingerprint = record.fingerprint.add_bytes(&job.name);
    }
    if record.sku.is_some() || !record.extra_parts.is_empty() {
        record.fingerprint = (record.get_usage().skus.into_iter())
            .fold(record.fingerprint, |hash, (name, units)| {
                hash.add_bytes(name).add_integer(units.0)
            });
    }
    Ok((record, failures))
}

/// Returns the entries of `usage`. A SKU of the permit stays valid after it has left the policy.
fn parse_declared_usage(
    record: &UsageRecord,
    mut usage: HashMap<String, f64>,
    provider: &Provider,
) -> Result<Vec<(String, Units)>> {
    let mut skus = Vec::new();
    if usage.is_empty() {
        return Ok(skus);
    }
    for (name, _) in record.get_usage().skus {
        skus.extend(validate::parse_units(usage.remove(&name))?.map(|units| (name, units)));
    }
    skus.extend(parse_usage(usage, std::iter::once(provider))?);
    Ok(skus)
}

fn parse_permit(request: &pb::RecordSpendRequest, checksum_seed: u64) -> Result<Permit> {
    let permit = Permit::decode(&request.permit, checksum_seed).ok_or_else(|| {
        Error::NotFound("unknown permit; pass the `permit` of a grant unchanged".to_owned())
    })?;
    for (field, given, granted) in [
        ("provider", &request.provider, &*permit.provider),
        ("consumer", &request.consumer, &permit.consumer),
        ("job", &request.job, permit.job.as_ref().map_or("", |job| &job.name)),
    ] {
        if !given.is_empty() && given != granted {
            return Err(invalid!("this permit was granted for another `{field}`"));
        }
    }
    Ok(permit)
}

fn parse_unpermitted_call(
    request: &pb::RecordSpendRequest,
    occurred_at: DateTime<Utc>,
    policy: &Policy,
    now: DateTime<Utc>,
) -> Result<UsageRecord> {
    if request.provider.is_empty() {
        return Err(invalid!("give `permit`, or `provider` for a call that had no permit"));
    }
    validate::find_provider(policy, &request.provider)?;
    let days = policy.history_days;
    if !(now - TimeDelta::days(days.into())..=now + MAX_CLOCK_SKEW).contains(&occurred_at) {
        return Err(invalid!("`occurred_at` must be in the last {days} days, not {occurred_at}"));
    }
    let consumer = validate::parse_charged_consumer(policy, request.consumer.clone())?;
    let record = UsageRecord::new(occurred_at.min(now), request.provider.clone(), consumer);
    Ok(UsageRecord { job: validate::parse_job(request.job.clone(), None)?, ..record })
}

/// Sets the record's usage, feedback and outcome. What the caller gives in `units` or `skus` takes
/// precedence over the provider's expressions. Returns those that failed.
fn apply_report(
    record: &mut UsageRecord,
    request: &pb::RecordSpendRequest,
    mut skus: &[(String, Units)],
    provider: &Provider,
    now: DateTime<Utc>,
) -> Result<Vec<ExpressionFailure>> {
    let mut units = validate::parse_units(request.units)?.filter(|_| skus.is_empty());
    let description = request.request.as_ref().filter(|parts| !is_outdated(provider, parts));
    let (parsed, mut failures) = (parse_request(provider, description), Vec::new());
    let (mut is_billed, mut is_unpriced, mut is_unconfirmed) = (true, false, false);
    if record.permit.is_none() {
        let estimate_usage =
            |parsed| provider.estimate_usage(parsed, DeclaredUsage { units, skus });
        let no_description = ParsedRequest::default();
        // The caller knows what the call has used, so its `skus` are not raised to an estimate.
        let is_described = skus.is_empty() || request.units_are_estimated;
        let mut estimate = estimate_usage(if is_described { &parsed } else { &no_description });
        // The money is spent, so a call that cannot be estimated is booked as an undescribed one.
        is_unconfirmed = request.request.is_some() && description.is_none();
        if let Err(UsageError::Expression(failure)) = estimate {
            failures.push(failure);
            (estimate, is_unconfirmed) = (estimate_usage(&no_description), true);
        }
        match estimate {
            Ok(mut estimate) => {
                record.set_usage(&estimate.usage);
                failures.append(&mut estimate.failures);
            }
            Err(UsageError::NoSku) => is_unpriced = true,
            Err(error) => return Err(invalid!("{error}")),
        }
        if request.units_are_estimated && !is_unpriced {
            (units, skus) = (None, &[]);
        }
    }
    if let Some(response) = &request.response {
        let call = Call { request: &parsed, estimate: &record.get_usage() };
        let mut analysis = analyze_response(provider, call, response, now)?;
        failures.append(&mut analysis.failures);
        analysis.actual.iter().for_each(|actual| record.set_usage(actual));
        is_unconfirmed = analysis.is_unconfirmed || is_unconfirmed && analysis.actual.is_none();
        record.is_classified_by_rule = matches!(analysis.source, ClassSource::Rule(_));
        (is_billed, record.feedback) = (analysis.billed, analysis.feedback);
    }
    is_unconfirmed &= units.is_none() && skus.is_empty() && request.cost_micros.is_none();
    match units {
        Some(units) if record.extra_parts.is_empty() => record.units = units,
        Some(units) if units != record.get_usage().units => {
            return Err(invalid!(
                "this call has several SKUs, so give `usage` in place of `units`"
            ));
        }
        None if !skus.is_empty() => record.set_usage(&Usage::from_skus(skus.to_vec())),
        _ => {}
    }
    apply_outcome(record, request, is_billed, is_unconfirmed)?;
    let has_price = matches!(record.outcome, Outcome::Billed | Outcome::Unknown);
    if is_unpriced && has_price && request.cost_micros.is_none() {
        return Err(invalid!("{}", UsageError::NoSku));
    }
    Ok(failures)
}

fn analyze_response(
    provider: &Provider,
    call: Call,
    pb::ProviderResponse { status, headers, body, body_complete }: &pb::ProviderResponse,
    now: DateTime<Utc>,
) -> Result<ResponseAnalysis> {
    let status = match status {
        0 | 100..=999 => *status as u16,
        _ => return Err(invalid!("`response.status` must be an HTTP status, not {status}")),
    };
    let headers: Vec<_> = headers.iter().map(|(name, value)| (&**name, &**value)).collect();
    let extent = match body_complete {
        None => BodyExtent::Unknown,
        Some(true) => BodyExtent::Complete,
        Some(false) => BodyExtent::Partial,
    };
    let response = Response { status, headers: &headers, body: body.as_bytes(), extent };
    let mut analysis = provider.analyze_response(call, &response, now);
    // Some geocoders report no match as an error in a 200. That must not open the breaker of a
    // caller which sends bodies only for the rules, and so omits `body_complete`.
    if body_complete.is_none() && matches!(analysis.source, ClassSource::ErrorBody) {
        analysis.feedback.class = ResponseClass::Healthy;
    }
    Ok(analysis)
}

/// An unspecified `outcome` is derived from `failed`, `response` and `cost_micros`.
fn apply_outcome(
    record: &mut UsageRecord,
    request: &pb::RecordSpendRequest,
    is_billed: bool,
    is_unconfirmed: bool,
) -> Result<()> {
    let has_cost = request.cost_micros.is_some_and(|micros| micros > 0);
    record.outcome = match pb::Outcome::try_from(request.outcome) {
        Err(_) => return Err(invalid!("`outcome` has the unknown value {}", request.outcome)),
        Ok(pb::Outcome::Unspecified) if request.failed || is_billed && is_unconfirmed => {
            Outcome::Unknown
        }
        Ok(pb::Outcome::Unspecified) if is_billed || has_cost => Outcome::Billed,
        Ok(pb::Outcome::Billed) => Outcome::Billed,
        Ok(pb::Outcome::Unknown) => Outcome::Unknown,
        _ if has_cost => return Err(invalid!("an unbilled or unsent call has no `cost_micros`")),
        Ok(pb::Outcome::Unspecified | pb::Outcome::Unbilled) => Outcome::Unbilled,
        Ok(pb::Outcome::NotSent) => Outcome::NotSent,
    };
    if request.failed {
        record.feedback.class = ResponseClass::Failed;
    }
    infer_health(record);
    Ok(())
}

/// A billed call shows that its provider is healthy, unless the response shows otherwise.
pub(super) fn infer_health(record: &mut UsageRecord) {
    if record.outcome == Outcome::Billed && record.feedback.class == ResponseClass::Unknown {
        record.feedback.class = ResponseClass::Healthy;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::{IdempotencyKey, Micros, PermitClaims};

    const SEED: u64 = 7;
    const NOW: DateTime<Utc> = DateTime::from_timestamp(1_800_000_000, 0).unwrap();

    fn parse(request: pb::RecordSpendRequest) -> Result<UsageRecord> {
        let providers = [("a".to_owned(), Provider::default())].into();
        let policy = Policy { providers, history_days: 10, ..Policy::default() };
        parse_record(request, &policy, SEED, NOW).map(|(record, _)| record)
    }

    fn build_request() -> pb::RecordSpendRequest {
        pb::RecordSpendRequest { provider: "a".to_owned(), ..Default::default() }
    }

    fn encode_permit(checksum_seed: u64) -> String {
        let claims = PermitClaims {
            id: IdempotencyKey::random(),
            units: Units(2500),
            cost: Micros(10),
            price_version: 1,
            ttl_ms: 1000,
            degraded: false,
            serial: None,
        };
        Permit {
            granted_at: NOW,
            provider: "removed",
            consumer: "job",
            job: None,
            sku: None,
            claims,
            pools: Vec::new(),
            day_offset: None,
            extra_parts: Vec::new(),
        }
        .encode(checksum_seed)
    }

    #[test]
    fn unspecified_outcome_follows_the_response() {
        for (status, failed, cost_micros, expected) in [
            (None, false, None, (Outcome::Billed, ResponseClass::Healthy)),
            (None, true, None, (Outcome::Unknown, ResponseClass::Failed)),
            (Some(401), false, None, (Outcome::Unbilled, ResponseClass::Unknown)),
            (Some(429), false, None, (Outcome::Unbilled, ResponseClass::Throttled)),
            (Some(500), false, Some(1), (Outcome::Billed, ResponseClass::Failed)),
        ] {
            let response = status.map(|status| pb::ProviderResponse { status, ..<_>::default() });
            let request =
                pb::RecordSpendRequest { response, failed, cost_micros, ..build_request() };
            let record = parse(request).unwrap();
            assert_eq!((record.outcome, record.feedback.class), expected, "{status:?}");
        }
    }

    #[test]
    fn unsent_call_with_a_cost_is_rejected() {
        let (outcome, cost_micros) = (pb::Outcome::NotSent.into(), Some(1));
        let result = parse(pb::RecordSpendRequest { outcome, cost_micros, ..build_request() });
        assert_eq!(result, Err(invalid!("an unbilled or unsent call has no `cost_micros`")));
    }

    #[test]
    fn occurred_at_is_bounded_by_history_and_clock_skew() {
        let ten_days = 10 * 86_400;
        for (offset, expected) in
            [(-ten_days - 1, None), (-ten_days, Some(-ten_days)), (300, Some(0)), (301, None)]
        {
            let occurred_at = Some((NOW + TimeDelta::seconds(offset)).into());
            let record = parse(pb::RecordSpendRequest { occurred_at, ..build_request() }).ok();
            assert_eq!(record.map(|record| (record.called_at - NOW).num_seconds()), expected);
        }
    }

    #[test]
    fn permit_supplies_the_defaults_even_for_a_removed_provider() {
        let permit = encode_permit(SEED);
        let record = parse(pb::RecordSpendRequest { permit, ..Default::default() }).unwrap();
        assert_eq!((&*record.provider, &*record.consumer), ("removed", "job"));
        assert_eq!(record.units, Units(2500));
        assert_eq!(record.deadline, Some(NOW + TimeDelta::seconds(1)));
    }

    #[test]
    fn permit_of_another_namespace_or_provider_is_rejected() {
        let foreign = pb::RecordSpendRequest { permit: encode_permit(8), ..Default::default() };
        assert!(matches!(parse(foreign), Err(Error::NotFound(_))));
        let mismatched = pb::RecordSpendRequest { permit: encode_permit(SEED), ..build_request() };
        assert!(matches!(parse(mismatched), Err(Error::Invalid(_))));
    }
}

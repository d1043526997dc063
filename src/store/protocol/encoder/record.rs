//! Encodes a group of usage records, and the claims of their permits.

use chrono::{DateTime, Utc};

use super::{BatchEncoder, GrantTerms};
use crate::{
    domain::{
        PermitClaims, PermitSerial, Policy, Provider, RemainingQuota, ResponseClass, Units,
        UsageRecord,
    },
    store::protocol::{
        INFINITY, Operation, VERSION1_DEPLOYMENT_ID, convert_to_micros,
        input::{Estimate, QuotaColumns, RecordColumns, RecordInput},
    },
};

impl BatchEncoder {
    /// Adds the remaining quotas of one record, except those of limits that the policy lacks.
    fn add_quotas(
        &mut self,
        columns: &mut QuotaColumns,
        record: &UsageRecord,
        provider: Option<&Provider>,
    ) {
        for quota in &record.feedback.remaining_quotas {
            let (RemainingQuota::Limit { sku, .. } | RemainingQuota::Until { sku, .. }) = quota;
            let limits = provider.and_then(|provider| match sku {
                Some(name) => provider.skus.get(name).map(|sku| &sku.limits),
                None => Some(&provider.limits),
            });
            let (limit_index, amount, reset_at_us) = match quota {
                RemainingQuota::Limit { name, remaining, .. } => {
                    let mut limits = limits.into_iter().flatten();
                    let Some(index) = limits.position(|limit| limit.name == *name) else {
                        continue;
                    };
                    (index + 1, remaining.0.min(Units::MAX.0), 0)
                }
                RemainingQuota::Until { until, calls, .. } => {
                    (0, INFINITY.min(*calls), until.timestamp_micros())
                }
            };
            let intern_sku = |name| self.intern_sku(&record.provider, name, record.called_at);
            columns.sku_indexes.push(sku.as_deref().map_or(0, intern_sku));
            columns.limit_indexes.push(limit_index);
            columns.amounts.push(amount);
            columns.reset_times_us.push(reset_at_us);
        }
        columns.last_indexes.push(columns.amounts.len());
    }

    /// The fields that the whole group shares come from its `first` record.
    pub(super) fn build_records(
        &mut self,
        first: &UsageRecord,
        group: &[Operation],
        policy: &Policy,
    ) -> RecordInput {
        let provider = policy.providers.get(&first.provider);
        let mut columns = RecordColumns::default();
        for operation in group {
            let Operation::Record(record) = operation else { continue };
            let id = record.permit.map(|claims| claims.id).or(record.id);
            let serial = record.permit.and_then(|claims| claims.serial);
            let position = serial.map(|serial| (serial.writer_id, serial.sequence));
            let (writer_id, sequence) = position.or(record.log_position).unwrap_or_default();
            columns.id_indexes.push(id.map_or(0, |id| self.ids.intern_id(id)));
            columns.fingerprints.push(record.fingerprint);
            columns.times_us.push(record.called_at.timestamp_micros());
            columns.writer_ids.push(writer_id);
            columns.sequences.push(sequence);
            self.add_quotas(&mut columns.remaining_quotas, record, provider);
        }
        let (feedback, breaker) = (&first.feedback, provider.map(|provider| provider.breaker));
        let key_breaker = breaker.filter(|_| feedback.is_key_rejected);
        let breaker = breaker.filter(|breaker| {
            breaker.failure_threshold > 0 && feedback.class == ResponseClass::Failed
        });
        let (lost_writer_id, lost_sequence_number) = first.unacknowledged_batch.unzip();
        let is_configured = provider.is_some_and(|provider| {
            first.sku.as_ref().is_none_or(|sku| provider.skus.contains_key(&sku.name))
        });
        RecordInput {
            provider_index: self.intern_granted_provider(
                &first.provider,
                GrantTerms { pools: &first.pools, day_offset: first.day_offset },
                first.called_at,
            ),
            scope_index: self.intern_consumer(&first.consumer, first.called_at),
            job_index: first.job.as_ref().map(|job| self.intern_job(job)),
            part: self.build_part(&first.provider, first.sku.as_deref(), first.called_at),
            follows_permit: first.follows_permit,
            counts_match: feedback.class == ResponseClass::NoMatch
                || feedback.class == ResponseClass::Healthy
                    && !feedback.has_no_result
                    && provider.is_some_and(can_have_no_match),
            count: group.len(),
            outcome: first.outcome,
            units: first.units,
            cost_micros: first.cost.or(first.logged_cost.filter(|_| !is_configured)),
            estimate: first.permit.map(|claims| {
                let deployment_id = VERSION1_DEPLOYMENT_ID;
                let serial =
                    claims.serial.unwrap_or(PermitSerial { deployment_id, ..<_>::default() });
                self.build_estimate(&claims, serial, first.called_at)
            }),
            is_undelivered: first.is_undelivered,
            is_sent_once: first.is_sent_once || first.is_undelivered,
            repetition_count: first.repetition_count.map(u64::from),
            deadline_us: first.deadline.map(|time| time.timestamp_micros()),
            lost_writer_id,
            lost_sequence_number,
            response_class: feedback.class,
            pause_until_us: feedback.retry_after.map(|pause| pause.until.timestamp_micros()),
            is_pause_capped: feedback.retry_after.map(|pause| pause.capped),
            failure_threshold: breaker.map(|breaker| breaker.failure_threshold),
            cooldown_us: breaker.map(|breaker| convert_to_micros(breaker.cooldown)),
            key_cooldown_us: key_breaker.map(|breaker| convert_to_micros(breaker.cooldown)),
            columns,
        }
    }

    pub(super) fn build_estimate(
        &mut self,
        claims: &PermitClaims,
        serial: PermitSerial,
        granted_at: DateTime<Utc>,
    ) -> Estimate {
        Estimate {
            units: claims.units,
            cost_micros: claims.cost,
            price_version: claims.price_version,
            ttl_ms: claims.ttl_ms,
            deployment_id: serial.deployment_id,
            fingerprint: serial.fingerprint,
            is_anonymous: serial.anonymous,
            is_degraded: claims.degraded,
            settlement_index: claims
                .get_settlement_key(granted_at)
                .map(|id| self.ids.intern_id(id)),
        }
    }
}

/// A 404 that a rule calls healthy is a no-match too.
fn can_have_no_match(provider: &Provider) -> bool {
    provider.rules.iter().any(|rule| match rule.class {
        Some(ResponseClass::Healthy) => rule.statuses.iter().any(|range| range.contains(&404)),
        class => class == Some(ResponseClass::NoMatch),
    })
}

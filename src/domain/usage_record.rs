//! The actual usage of one call to a provider. The reconciliation log stores it as JSON.

use std::{num::NonZeroU64, sync::Arc};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{
    Fingerprint, IdempotencyKey, Job, Micros, Permit, PermitClaims, ProviderFeedback, SkuPart,
    Units, Usage,
};

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UsageRecord {
    /// The time of the call. If it has a permit, this is the time of the grant.
    #[serde(rename = "at")]
    pub called_at: DateTime<Utc>,
    pub provider: String,
    pub consumer: String,
    pub job: Option<Arc<Job>>,
    /// If the call has SKUs, `units` and `permit` are those of this one.
    pub sku: Option<Arc<SkuPart>>,
    /// The pools of `provider` at the time of the grant or, if those are not known, of logging.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<String>,
    /// See [`Permit::day_offset`].
    pub day_offset: Option<i8>,
    /// The call's other SKUs. The store gets a record for each, from [`Self::into_parts`].
    #[serde(skip)]
    pub extra_parts: Vec<RecordPart>,
    /// This part is a SKU that its call's permit lacks.
    #[serde(skip)]
    pub follows_permit: bool,
    pub outcome: Outcome,
    #[serde(rename = "units_milli")]
    pub units: Units,
    /// A cost that the caller supplied, which overrides the price list.
    #[serde(rename = "cost_micros")]
    pub cost: Option<Micros>,
    /// The cost of a logged record without a permit, for a policy that has since lost its price.
    #[serde(rename = "logged_cost_micros")]
    pub logged_cost: Option<Micros>,
    pub permit: Option<PermitClaims>,
    #[serde(rename = "lesson")]
    pub feedback: ProviderFeedback,
    /// One of the provider's rules gave the class in `feedback`.
    #[serde(skip)]
    pub is_classified_by_rule: bool,
    pub id: Option<IdempotencyKey>,
    pub fingerprint: Fingerprint,
    /// The writer id and sequence number of a batch that carried this record to Redis and got no
    /// response. If that batch was committed, the record is already in the ledger.
    #[serde(rename = "unanswered")]
    pub unacknowledged_batch: Option<(u64, u64)>,
    /// The writer id and the number of a logged record that has no permit. The numbers rise, so the
    /// store can tell whether it has replayed the record.
    #[serde(rename = "position")]
    pub log_position: Option<(u64, u64)>,
    /// For a logged refund, how many repetitions of its permit the replica knew of.
    pub repetition_count: Option<NonZeroU64>,
    /// After this time, the store cannot tell whether a version-1 permit is settled.
    #[serde(skip)]
    pub deadline: Option<DateTime<Utc>>,
    /// The id of an acquisition of this call that got no response. Its grant must be refunded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unanswered_acquisition: Option<IdempotencyKey>,
    /// The grant of `unanswered_acquisition` was looked up on a mirror, which may lack it.
    #[serde(skip)]
    pub has_degraded_lookup: bool,
    /// This record refunds a grant that its caller never received.
    #[serde(skip)]
    pub is_undelivered: bool,
    /// No caller can retry this record, so the store need not keep its result.
    #[serde(skip)]
    pub is_sent_once: bool,
    pub trace: Option<Box<CallTrace>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RecordPart {
    sku: Arc<SkuPart>,
    units: Units,
    permit: Option<PermitClaims>,
}

/// What only the call log needs to know of a request.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallTrace {
    #[serde(rename = "at")]
    pub received_at: DateTime<Utc>,
    pub request_id: Option<String>,
    /// The HTTP status of the provider's response.
    pub status: Option<u16>,
    /// The gateway's cache status.
    pub cache: Option<String>,
}

impl CallTrace {
    pub fn new(received_at: DateTime<Utc>, request_id: &str) -> Box<Self> {
        let request_id = (!request_id.is_empty()).then(|| request_id.to_owned());
        Box::new(Self { received_at, request_id, status: None, cache: None })
    }
}

impl UsageRecord {
    /// Returns the record of a billed call of one unit.
    pub fn new(called_at: DateTime<Utc>, provider: String, consumer: String) -> Self {
        Self {
            called_at,
            provider,
            consumer,
            job: None,
            sku: None,
            pools: Vec::new(),
            day_offset: None,
            extra_parts: Vec::new(),
            follows_permit: false,
            outcome: Outcome::Billed,
            units: Units::ONE,
            cost: None,
            logged_cost: None,
            permit: None,
            feedback: ProviderFeedback::default(),
            is_classified_by_rule: false,
            id: None,
            fingerprint: Fingerprint::default(),
            unacknowledged_batch: None,
            log_position: None,
            repetition_count: None,
            deadline: None,
            unanswered_acquisition: None,
            has_degraded_lookup: false,
            is_undelivered: false,
            is_sent_once: false,
            trace: None,
        }
    }

    /// Returns the record of a billed call that used the permit's estimate.
    pub fn from_permit(permit: Permit) -> Self {
        Self {
            deadline: permit.claims.serial.is_none().then(|| permit.get_expiry()),
            units: permit.claims.units,
            permit: Some(permit.claims),
            job: permit.job,
            sku: permit.sku,
            pools: permit.pools,
            day_offset: permit.day_offset,
            extra_parts: (permit.extra_parts.into_iter())
                .map(|(sku, claims)| RecordPart { sku, units: claims.units, permit: Some(claims) })
                .collect(),
            ..Self::new(permit.granted_at, permit.provider, permit.consumer)
        }
    }

    pub fn get_usage(&self) -> Usage {
        let Some(first) = &self.sku else { return Usage::from_units(self.units) };
        let extra = self.extra_parts.iter().map(|part| (part.sku.name.clone(), part.units));
        Usage::from_skus([(first.name.clone(), self.units)].into_iter().chain(extra).collect())
    }

    /// Sets the units of each SKU that `usage` has, and keeps those of the others. A `usage`
    /// without SKUs sets the units of the first part.
    pub fn set_usage(&mut self, usage: &Usage) {
        match (usage.skus.first(), &self.sku, self.permit) {
            (None, ..) => self.units = usage.units,
            (Some((name, _)), None, None) => {
                self.sku = Some(SkuPart { name: name.clone(), index: 0 }.into());
            }
            // The estimate had the provider's own price, which a call with SKUs does not have.
            (Some(_), None, Some(_)) => self.units = Units(0),
            (Some(_), Some(_), _) => {}
        }
        for (name, units) in &usage.skus {
            let index = self.extra_parts.len() as u8 + 1;
            let extra_part = self.extra_parts.iter_mut().find(|part| part.sku.name == *name);
            match extra_part {
                Some(part) => part.units = *units,
                None if self.sku.as_ref().is_some_and(|sku| sku.name == *name) => {
                    self.units = *units
                }
                None => {
                    let sku = SkuPart { name: name.clone(), index }.into();
                    self.extra_parts.push(RecordPart { sku, units: *units, permit: None });
                }
            }
        }
    }

    /// Returns one record for each part. They must reach the store together, and in this order.
    /// The first has the response's class, and all of any cost that the caller has given.
    pub fn into_parts(mut self) -> Vec<Self> {
        let extra_parts = std::mem::take(&mut self.extra_parts).into_iter();
        let is_made = |part: &RecordPart| part.permit.is_some() || self.outcome != Outcome::NotSent;
        let build_part = |RecordPart { sku, units, permit }| {
            let id = match self.permit {
                Some(first) => {
                    let scope =
                        [&self.called_at.timestamp_micros().to_le_bytes(), sku.name.as_bytes()];
                    Some(IdempotencyKey::from_request_id(
                        "sku",
                        &scope.concat(),
                        first.id.as_bytes(),
                    ))
                }
                None => self.id.map(|id| id.derive_part(sku.index)),
            };
            Self {
                follows_permit: permit.is_none() && self.permit.is_some(),
                sku: Some(sku),
                cost: self.cost.map(|_| Micros(0)),
                feedback: ProviderFeedback::default(),
                unanswered_acquisition: None,
                units,
                permit,
                id,
                ..self.clone()
            }
        };
        let mut parts: Vec<_> = extra_parts.filter(is_made).map(build_part).collect();
        // A remaining quota includes the whole call, so it applies once every part is corrected.
        if let Some(last) = parts.last_mut() {
            last.feedback.remaining_quotas = std::mem::take(&mut self.feedback.remaining_quotas);
        }
        parts.insert(0, self);
        parts
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Billed,
    Unbilled,
    NotSent,
    Unknown,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn json_matches_released_format() {
        let time = "2027-01-05T10:00:00Z";
        let minimal = json!({
            "at": time, "provider": "p", "consumer": "c", "outcome": "not_sent",
            "units_milli": 1500, "lesson": {"verdict": "silent"}, "fingerprint": 7,
        });
        let complete = json!({
            "at": time, "provider": "p", "consumer": "c", "outcome": "billed",
            "units_milli": 1500, "cost_micros": 5, "id": "abcdefghijklmn", "fingerprint": 7,
            "unanswered": [3, 4],
            "permit": {
                "id": "ABCDEFGHIJKLMN", "units_milli": 1000, "cost_micros": 2, "price": 77,
                "keep_ms": 9, "degraded": false,
            },
            "lesson": {
                "verdict": "spent",
                "wait": {"until": time, "capped": true},
                "remainders": [
                    {"limit": {"name": "daily", "remaining": 12_000}},
                    {"until": {"until": time, "calls": 3}},
                ],
            },
        });
        for expected in [minimal, complete] {
            let record: UsageRecord = serde_json::from_value(expected.clone()).unwrap();
            let actual: Value = serde_json::to_value(record).unwrap();
            assert_eq!(actual, expected);
        }
    }
}

//! Groups a backup's totals by price period, so that each is merged and repriced in one step.

use std::collections::BTreeMap;

use chrono::{DateTime, Days, NaiveDate, TimeDelta, Utc};
use quotakeeper_proto as pb;

use crate::{
    domain::{Fingerprint, IdempotencyKey, Period, Policy, SkuPart, denial::Scope},
    store::protocol::{
        AdminAction, AdminCommand, HashRows, IMPORT_CONSUMER, Keys, key_names::TOTALS,
    },
};

/// The totals of one price in one period.
#[derive(Default)]
struct PeriodTotals {
    hashes: Vec<HashRows>,
    /// The end of the last day that has totals.
    end: DateTime<Utc>,
}

pub(super) struct PricePeriods<'a> {
    policy: &'a Policy,
    key_prefix: String,
    now: DateTime<Utc>,
    has_repricing: bool,
    /// Keyed by the provider, the SKU if it has its own price, and the period's first date.
    periods: BTreeMap<(String, Option<String>, NaiveDate), PeriodTotals>,
}

impl<'a> PricePeriods<'a> {
    pub fn new(policy: &'a Policy, keys: &Keys, now: DateTime<Utc>) -> Self {
        let key_prefix = keys.build_key(TOTALS);
        Self { policy, key_prefix, now, has_repricing: false, periods: BTreeMap::new() }
    }

    pub fn add_hash(&mut self, hash: &HashRows) {
        if hash.key.starts_with(&self.key_prefix) {
            for row in hash.fields_and_rows.as_chunks::<2>().0 {
                self.has_repricing |= row[0].contains(IMPORT_CONSUMER);
                if let Some(period) = self.find_period(&row[0]) {
                    let (key, expires_at_s) = (hash.key.clone(), hash.expires_at_s);
                    period.hashes.push(HashRows { key, expires_at_s, fields_and_rows: row.into() });
                }
            }
        }
    }

    /// Returns `None` if `field` has no price, or the first totals of its period have expired.
    fn find_period(&mut self, field: &str) -> Option<&mut PeriodTotals> {
        let (scope, date) = field.split_once(' ')?;
        let (name, sku) = match scope.to_owned().try_into().ok()? {
            Scope::Provider(name) => (name, None),
            Scope::Sku(name, sku) => (name, Some(sku)),
            _ => return None,
        };
        let provider = self.policy.providers.get(&name)?;
        let price = match &sku {
            Some(sku) => provider.skus.get(sku)?.price.as_ref()?,
            None => provider.price.as_ref()?,
        };
        let (date, zone): (NaiveDate, _) = (date.parse().ok()?, provider.timezone);
        let window = price.period.get_window(Period::get_day_start(date, zone), zone)?;
        if window.start <= self.now - Days::new(self.policy.history_days.into()) {
            return None;
        }
        let period = self.periods.entry((name, sku, window.dates?.0)).or_default();
        period.end = period.end.max(Period::get_day_start(date + Days::new(1), zone));
        Some(period)
    }

    /// `origin` is the backup's deployment id.
    pub fn into_commands(self, origin: u64) -> impl Iterator<Item = AdminCommand> {
        let Self { now, has_repricing, .. } = self;
        self.periods.into_iter().map(move |((provider, sku, first_date), totals)| {
            let of_sku = sku.as_ref().map_or_default(|sku| format!(" of `{sku}`"));
            let entry = pb::AuditEntry {
                time: Some(now.into()),
                actor: "import".to_owned(),
                action: "adjust".to_owned(),
                scope: Scope::Provider(provider.clone()).to_string(),
                detail: format!(
                    "repriced the imported calls{of_sku} of the period from {first_date}"
                ),
                reason: "merged backup".to_owned(),
            };
            AdminCommand {
                id: IdempotencyKey::random(),
                fingerprint: Fingerprint::default(),
                audit_entry_json: serde_json::to_string(&entry).expect("an entry is serializable"),
                action: AdminAction::ImportTotals {
                    provider,
                    sku: sku.map(|name| SkuPart { name, index: 0 }),
                    occurred_at: now.min(totals.end - TimeDelta::seconds(1)),
                    origin,
                    has_repricing,
                    hashes: totals.hashes,
                },
            }
        })
    }
}

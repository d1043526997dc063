//! The scopes of a policy that can have limits.

use chrono::{DateTime, Utc};
use itertools::chain;

use super::{Limit, Policy};
use crate::domain::{Period, TimeZone, denial::Scope};

impl Policy {
    /// Returns the zone of the calendar windows of `scope`, which is UTC for an undeclared one.
    pub fn get_time_zone(&self, scope: &Scope) -> TimeZone {
        let zone = match scope {
            Scope::Provider(name) | Scope::Sku(name, _) => {
                self.providers.get(name).map(|provider| provider.timezone)
            }
            Scope::Pool(name) => self.pools.get(name).map(|pool| pool.timezone),
            Scope::Consumer(name) => self.consumers.get(name).map(|consumer| consumer.timezone),
            Scope::Job(_) => None,
        };
        zone.unwrap_or(TimeZone::UTC)
    }

    /// Returns the date of the provider `name` at `time`, less the UTC date.
    pub fn find_day_offset(&self, name: &str, time: DateTime<Utc>) -> Option<i8> {
        let date = Period::get_local_date(time, self.providers.get(name)?.timezone);
        Some(date.cmp(&time.date_naive()) as i8)
    }

    pub fn list_limit_scopes(&self) -> impl Iterator<Item = (Scope, &[Limit])> {
        let Self { providers, pools, consumers, .. } = self;
        let skus = providers.iter().flat_map(|(provider_name, provider)| {
            let build_scope = |name: &String| Scope::Sku(provider_name.clone(), name.clone());
            provider.skus.iter().map(move |(name, sku)| (build_scope(name), &*sku.limits))
        });
        chain!(
            providers.iter().map(|(name, own)| (Scope::Provider(name.clone()), &*own.limits)),
            skus,
            pools.iter().map(|(name, own)| (Scope::Pool(name.clone()), &*own.limits)),
            consumers.iter().map(|(name, own)| (Scope::Consumer(name.clone()), &*own.limits)),
        )
    }
}

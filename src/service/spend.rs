//! `GetSpend`: filters the ledger, and sums it by the requested columns.

use chrono::{DateTime, Days, Utc};
use foldhash::{HashMap, fast::RandomState};
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use quotakeeper_proto as pb;

use super::{Result, Service, convert, error::invalid, validate};
use crate::{
    domain::status::{CurrentDates, InvoiceCalendar, ReportZone, Status},
    store::{
        LedgerRow, LedgerTotals, TotalsQuery,
        protocol::{IMPORT_CONSUMER, OVERFLOW_CONSUMER, REFUND_CONSUMER},
    },
};

const MAX_ROWS: usize = 1_000_000;
const MAX_DAYS: i64 = 3700;
const GROUP_COLUMNS: [&str; 4] = ["date", "provider", "consumer", "sku"];

impl Service {
    pub async fn get_spend(&self, request: pb::GetSpendRequest) -> Result<pb::GetSpendResponse> {
        let (policy, now) = (self.replica.policy(), self.replica.clock().now());
        let zone = parse_zone(&request.zone)?;
        let uses_provider_zone = zone == ReportZone::Provider;
        let mut is_grouped = parse_group_by(&request.group_by)?;
        let by_sku = request.by_sku || is_grouped[3];
        is_grouped[3] = by_sku;
        let parse_filter = |field, name: String| {
            (!name.is_empty()).then(|| validate::check_name(field, name)).transpose()
        };
        let provider = parse_filter("provider", request.provider)?;
        let consumer = match &*request.consumer {
            IMPORT_CONSUMER | OVERFLOW_CONSUMER | REFUND_CONSUMER => Some(request.consumer),
            _ => parse_filter("consumer", request.consumer)?,
        };
        let from = validate::parse_date("from", &request.from)?;
        let to = validate::parse_date("to", &request.to)?;

        let resolve_dates = |CurrentDates { today, last_date }| {
            [from.or(to).unwrap_or(today), to.unwrap_or(last_date)]
        };
        let [first, last] = resolve_dates(CurrentDates::in_utc(now));
        // The ledger is keyed by UTC date, and a provider's date may be one day before or after it.
        let margin = Days::new(if uses_provider_zone { 2 } else { 0 });
        if (to.is_some() && first > last) || first > last + margin {
            return Err(invalid!("`from` ({first}) is after `to` ({last}, by default today)"));
        } else if (last - first).num_days() > MAX_DAYS {
            return Err(invalid!("`from` and `to` may be at most {MAX_DAYS} days apart"));
        }
        // The dates of ledger rows are ISO 8601 strings, so they are compared without parsing.
        let format_bounds = |dates| resolve_dates(dates).map(|date| date.to_string());
        let utc_bounds = format_bounds(CurrentDates::in_utc(now));
        let calendar = self.read_invoice_calendar(zone, provider.as_deref(), now).await?;
        let configured = policy.providers.keys().filter(|_| uses_provider_zone);
        let mut provider_bounds = HashMap::default();
        for name in configured.chain(calendar.list_providers()).unique() {
            let time_zone = policy.providers.get(name).map(|provider| provider.timezone);
            provider_bounds
                .insert(name.clone(), format_bounds(calendar.get_dates(name, time_zone, now)));
        }

        let [from, to] = provider
            .as_ref()
            .and_then(|name| provider_bounds.get(name))
            .unwrap_or(&utc_bounds)
            .clone();
        let file_name =
            build_file_name([provider.as_deref(), consumer.as_deref()], zone, [&from, &to]);

        let only_consumer = consumer.clone();
        let add_row = move |aggregator: &mut SpendAggregator, row: LedgerRow<'_>| {
            let date = if uses_provider_zone { row.provider_date } else { row.utc_date };
            let [first, last] = provider_bounds.get(row.provider).unwrap_or(&utc_bounds);
            let is_included = (&**first..=&**last).contains(&date)
                && only_consumer.as_ref().is_none_or(|consumer| consumer == row.consumer);
            if is_included && !row.totals.is_empty() {
                let build_key = |sku| {
                    let names = [date, row.provider, row.consumer, sku];
                    std::array::from_fn(|index| if is_grouped[index] { names[index] } else { "" })
                };
                aggregator.add_row(build_key(row.sku), &row.totals);
                if !row.sku.is_empty() {
                    aggregator.add_row(build_key(""), &row.totals.negate());
                }
            }
        };
        let (dates, aggregator) = ((first - margin, last + margin), SpendAggregator::default());
        let (rows, staleness) = (self.replica.store)
            .fold_ledger(dates, provider.clone(), by_sku, aggregator, add_row, move |sum| {
                sum.into_rows(by_sku)
            })
            .await?;
        let ((rows, total), mut hint) = (rows?, None);
        if let Some(provider) = provider.filter(|_| rows.is_empty()) {
            self.check_reportable_provider(&provider).await?;
        }
        if let Some(consumer) = consumer.filter(|_| rows.is_empty()) {
            hint = self.suggest_consumer(&consumer).await?;
        }
        let fleet =
            Status { degraded: staleness.is_some(), ..self.build_local_status(&policy, now) };
        Ok(pb::GetSpendResponse {
            total_cost_micros: total.cost_micros,
            total: Some(total),
            from,
            to,
            zone: zone.to_string(),
            incomplete: fleet.is_incomplete(),
            missing_replicas: fleet.list_missing_replicas(),
            file_name,
            hint: hint.unwrap_or_default(),
            rows,
            currency: policy.currency.clone(),
            degraded: staleness.is_some(),
            age: convert::to_age(staleness.and_then(|staleness| staleness.0), now),
            mirror_lag_keys: match staleness {
                // With Redis, the report has read the days that the mirror lacked.
                None => 0,
                Some(_) => fleet.store.mirror_lag_keys as i64,
            },
        })
    }

    /// Returns an empty calendar for UTC days. If `provider` is set, reads only its rows.
    pub(super) async fn read_invoice_calendar(
        &self,
        zone: ReportZone,
        provider: Option<&str>,
        now: DateTime<Utc>,
    ) -> Result<InvoiceCalendar> {
        let calendar = InvoiceCalendar::default();
        if zone == ReportZone::Utc {
            return Ok(calendar);
        }
        let query = TotalsQuery {
            first_date: now.date_naive() - Days::new(1),
            last_date: now.date_naive(),
            provider: provider.map(str::to_owned),
            includes_skus: false,
            first_consumer_date: None,
        };
        Ok(self.replica.store.fold_totals(query, calendar, InvoiceCalendar::add_row).await?.0)
    }
}

pub(super) fn parse_zone(zone: &str) -> Result<ReportZone> {
    let zone = if zone.is_empty() { Ok(ReportZone::Utc) } else { zone.parse() };
    zone.map_err(|_| invalid!("`zone` must be `utc` or `provider`"))
}

/// Returns `spend-PROVIDER[-CONSUMER]-ZONE-FROM-to-TO.csv`. Validated names need no escaping.
fn build_file_name(
    [provider, consumer]: [Option<&str>; 2],
    zone: ReportZone,
    [from, to]: [&str; 2],
) -> String {
    let names = [provider.unwrap_or("all")].into_iter().chain(consumer).join("-");
    let days = if zone == ReportZone::Provider { "invoice" } else { "utc" };
    format!("spend-{names}-{days}-{from}-to-{to}.csv")
}

/// Returns, for each of `GROUP_COLUMNS`, whether `group_by` lists it. An empty list means all but the SKU.
fn parse_group_by(group_by: &str) -> Result<[bool; 4]> {
    let is_default = group_by.trim().is_empty();
    let mut is_grouped = [is_default, is_default, is_default, false];
    for name in group_by.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let index = GROUP_COLUMNS.iter().position(|column| column.eq_ignore_ascii_case(name));
        let error =
            || invalid!("`group_by` takes `date`, `provider`, `consumer` and `sku`, with commas");
        is_grouped[index.ok_or_else(error)?] = true;
    }
    Ok(is_grouped)
}

/// Sums ledger rows by date, provider, consumer and SKU.
#[derive(Default)]
struct SpendAggregator {
    /// A year has many rows and few distinct names, so the names are interned.
    names: IndexSet<String, RandomState>,
    /// Keyed by indexes into `names`. Insertion order is nearly sorted, which makes sorting cheap.
    rows: IndexMap<[u32; 4], LedgerTotals, RandomState>,
    is_truncated: bool,
}

impl SpendAggregator {
    fn add_row(&mut self, names: [&str; 4], totals: &LedgerTotals) {
        self.is_truncated |= self.rows.len() > MAX_ROWS;
        if !self.is_truncated {
            let key = names.map(|name| {
                let index = self.names.get_index_of(name);
                index.unwrap_or_else(|| self.names.insert_full(name.to_owned()).0) as u32
            });
            self.rows.entry(key).or_default().add(totals);
        }
    }

    /// Returns the rows, sorted by date, provider, consumer and SKU, and their sum.
    /// In a split `by_sku`, nothing may remain for the calls without a SKU.
    fn into_rows(self, by_sku: bool) -> Result<(Vec<pb::SpendRow>, pb::SpendRow)> {
        if self.is_truncated {
            return Err(invalid!(
                "over {MAX_ROWS} rows match; request fewer days, or use `group_by`"
            ));
        }
        let sorted_names: IndexSet<_, RandomState> = self.names.iter().sorted().collect();
        let ranks: Vec<_> =
            self.names.iter().filter_map(|name| sorted_names.get_index_of(&name)).collect();
        let rows = (self.rows.iter().filter(|(_, totals)| !(by_sku && totals.is_empty())))
            .map(|(key, totals)| (key.map(|index| ranks[index as usize] as u32), totals))
            .sorted_by_key(|(key, _)| *key)
            .map(|(key, totals)| {
                convert::to_spend_row(key.map(|rank| sorted_names[rank as usize].clone()), totals)
            });
        let mut sum = LedgerTotals::default();
        self.rows.values().for_each(|totals| sum.add(totals));
        Ok((rows.collect(), convert::to_spend_row(<_>::default(), &sum)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn group_by_ignores_case_and_spaces() {
        assert_eq!(parse_group_by(" "), Ok([true, true, true, false]));
        assert_eq!(parse_group_by("Consumer, SKU,"), Ok([false, false, true, true]));
        assert!(parse_group_by("month").is_err());
    }

    #[test]
    fn rows_are_merged_and_sorted() {
        let mut aggregator = SpendAggregator::default();
        for [date, provider, consumer] in
            [["2", "b", "x"], ["1", "b", "y"], ["2", "a", "x"], ["2", "b", "x"]]
        {
            aggregator.add_row([date, provider, consumer, ""], &LedgerTotals::default());
        }
        let rows = aggregator.into_rows(false).unwrap().0.into_iter();
        let keys: Vec<_> = rows.map(|row| row.date + &row.provider + &row.consumer).collect();
        assert_eq!(keys, ["1by", "2ax", "2bx"]);
    }
}

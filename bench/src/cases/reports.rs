//! Measures the largest queries: a year of spend, and a plan for ten million calls.

use std::time::Instant;

use anyhow::{Result, ensure};
use chrono::{Days, Utc};
use quotakeeper_proto as pb;

use super::policy;
use crate::load::grpc::{GET_SPEND, PLAN, RECORD_BATCH};
use crate::load::{http::Connection, rpc};
use crate::metrics::{Metric, PEAK_MEMORY, Sample, Target};
use crate::runner::{Case, Row};
use crate::servers::quotakeeper::Fleet;

const GRPC: Metric = "gRPC ms";
const JSON: Metric = "JSON ms";
const CSV: Metric = "CSV ms";
const PROVIDER_COUNT: usize = 50;
const CONSUMER_COUNT: usize = 20;

pub fn build_reports_case() -> Case {
    const YEAR: &str = "spend of 365 days";
    Case {
        name: "reports",
        title: "50 providers and 20 consumers, each active every day (median of five requests)",
        rows: vec![
            Row::new("spend of 36 days", async |_| measure_spend_report(36).await),
            Row::new(YEAR, async |_| measure_spend_report(365).await),
            Row::new("plan of ten million calls", async |_| measure_plan().await),
        ],
        targets: [GRPC, JSON, CSV].map(|metric| Target::at_most(YEAR, metric, 500.0)).into(),
        is_single_round: true,
        ..Case::default()
    }
}

async fn measure_spend_report(day_count: u64) -> Result<Sample> {
    let policy = policy::build_many_providers(PROVIDER_COUNT);
    let Fleet { stack, http, channel, .. } = Fleet::start(&policy, 1).await?;
    let first_day = Utc::now() - Days::new(day_count - 1);
    for day in 0..day_count {
        let seconds = (first_day + Days::new(day)).timestamp();
        let build_record = |index| pb::RecordSpendRequest {
            provider: format!("p{}", index / CONSUMER_COUNT),
            consumer: format!("c{}", index % CONSUMER_COUNT),
            occurred_at: Some(pb::Timestamp { seconds, nanos: 0 }),
            ..Default::default()
        };
        let requests = (0..PROVIDER_COUNT * CONSUMER_COUNT).map(build_record).collect();
        let batch = pb::BatchRecordSpendRequest { requests };
        let response: pb::BatchRecordSpendResponse =
            channel.call_rpc(&RECORD_BATCH, &batch).await?;
        response.results.iter().try_for_each(rpc::check_record)?;
    }

    let from = first_day.date_naive().to_string();
    let expected = day_count as usize * PROVIDER_COUNT * CONSUMER_COUNT;
    let request = pb::GetSpendRequest { from: from.clone(), ..Default::default() };
    let (grpc_ms, grpc) =
        time_median(async || channel.call_rpc(&GET_SPEND, &request).await).await?;
    let pb::GetSpendResponse { rows, degraded, .. } = grpc;
    ensure!(rows.len() == expected && !degraded, "{} rows of {expected} over gRPC", rows.len());

    let mut connection = Connection::open(http).await?;
    let path = format!("/v1/spend?from={from}");
    let (json_ms, json) = time_median(async || connection.get(&path).await).await?;
    let json: pb::GetSpendResponse = serde_json::from_slice(&json)?;
    ensure!(json.rows == rows, "JSON and gRPC differ");

    let path = format!("{path}&format=csv");
    let (csv_ms, csv) = time_median(async || connection.get(&path).await).await?;
    let line_count = str::from_utf8(&csv)?.lines().count();
    ensure!(line_count == expected + 1, "{line_count} CSV lines for a header and {expected} rows");
    Ok(Sample::new([(GRPC, grpc_ms), (JSON, json_ms), (CSV, csv_ms)])
        .with_values([("rows", expected as f64), (PEAK_MEMORY, stack.servers[0].read_peak_mb()?)]))
}

async fn measure_plan() -> Result<Sample> {
    let fleet = Fleet::start(&policy::build_route(2_000_000), 1).await?;
    let calls = 10_000_000;
    let request = pb::PlanBatchRequest { route: "spread".into(), calls, ..Default::default() };
    let (plan_ms, plan): (_, pb::PlanBatchResponse) =
        time_median(async || fleet.channel.call_rpc(&PLAN, &request).await).await?;
    let planned: i64 = plan.split.iter().map(|share| share.calls).sum();
    ensure!(plan.fits && planned == calls && !plan.degraded, "unexpected response: {plan:?}");
    Ok(Sample::new([(GRPC, plan_ms)]))
}

/// Calls `send` five times. Returns the median time in milliseconds, and that call's response.
async fn time_median<T>(mut send: impl AsyncFnMut() -> Result<T>) -> Result<(f64, T)> {
    let mut results = vec![];
    for _ in 0..5 {
        let start = Instant::now();
        let response = send().await?;
        results.push((start.elapsed().as_secs_f64() * 1e3, response));
    }
    results.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(results.swap_remove(2))
}

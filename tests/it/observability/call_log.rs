//! The call log has a line for each grant and record, and its lines add up to the ledger.

use std::{collections::BTreeMap, fs, path::Path};

use itertools::Itertools;
use quotakeeper_proto::{self as pb, Outcome};
use serde_json::{Value, json};

use crate::support::{
    in_process_cluster::*, process_cluster::ProcessCluster, proxy::NetworkFault, wait::wait_until,
};

/// The first ten units are free, and each further one costs $1.
const POLICY: &str = "server.call_log = true
    providers.p.price = { per = 'month', tiers = [{ up_to = 10, amount = 0 }, { amount = 1 }] }\n";

fn read_lines(data_dir: &Path) -> Vec<Value> {
    let paths = fs::read_dir(data_dir.join("calls")).unwrap().map(|entry| entry.unwrap().path());
    let text = paths.sorted().map(|path| fs::read_to_string(path).unwrap()).join("");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that the calls, units and cost of `lines` equal the ledger's for each consumer.
fn assert_lines_match_ledger(lines: &[Value], ledger: &[pb::SpendRow]) {
    type Sums = BTreeMap<String, [f64; 3]>;
    let add = |mut sums: Sums, (consumer, amounts): (&str, [f64; 3])| {
        let sum = sums.entry(consumer.to_owned()).or_default();
        *sum = std::array::from_fn(|index| sum[index] + amounts[index]);
        sums
    };
    let logged = lines.iter().map(|line| {
        let amounts = ["calls", "units", "cost_micros"].map(|name| line[name].as_f64().unwrap());
        (line["consumer"].as_str().unwrap(), amounts)
    });
    let booked = ledger
        .iter()
        .map(|row| (&*row.consumer, [row.calls as f64, row.units, row.cost_micros as f64]));
    assert_eq!(logged.fold(Sums::new(), add), booked.fold(Sums::new(), add), "{lines:#?}");
}

on_both_backends! {
    async fn grant_and_record_each_have_one_line_without_the_response(backend) {
        let cluster = InProcessCluster::start(backend, POLICY).await;
        let request = pb::AcquireTokenRequest { request_id: "row-1".into(), job: "a \"b\"".into(), units: Some(12.0), ..build_consumer_request("p", "nightly") };
        let permit = cluster.acquire_permit(request.clone()).await;
        cluster.acquire_permit(request).await;
        cluster.advance("1s");
        let response = Some(pb::ProviderResponse { status: 200, body: "secret".into(), ..Default::default() });
        let record = pb::RecordSpendRequest { request_id: "done-1".into(), permit, units: Some(14.5), response, ..Default::default() };
        for _ in 0..2 {
            cluster.record(record.clone()).await.unwrap();
        }

        let lines = read_lines(&cluster.directory.path().join("0"));
        let call_id = lines[0]["call_id"].as_str().unwrap();
        let grant = json!({
            "version": 1, "time": NOON, "type": "grant", "call_id": call_id, "request_id": "row-1",
            "job": "a \"b\"", "consumer": "nightly", "provider": "p", "date": "2060-01-15",
            "calls": 1, "units": 12.0, "cost_micros": 2_000_000,
        });
        let record = json!({
            "version": 1, "time": "2060-01-15T12:00:01Z", "type": "record", "call_id": call_id, "request_id": "done-1",
            "job": "a \"b\"", "consumer": "nightly", "provider": "p", "date": "2060-01-15",
            "calls": 0, "units": 2.5, "cost_micros": 2_500_000, "outcome": "billed", "status": 200,
        });
        assert_eq!(lines, [grant, record]);
    }

    async fn lines_of_batches_refunds_and_adjustments_add_up_to_the_ledger(backend) {
        let cluster = InProcessCluster::start(backend, POLICY).await;
        let requests = (0..30).map(|index| pb::AcquireTokenRequest {
            request_id: index.to_string(),
            ..build_consumer_request(if index == 3 { "unknown" } else { "p" }, if index < 20 { "a" } else { "b" })
        });
        let batch = pb::BatchAcquireTokensRequest { requests: requests.collect() };
        let mut grants = cluster.services[0].acquire_batch(batch).await.unwrap().results;
        grants.remove(3);
        let outcomes = [Outcome::NotSent, Outcome::Billed, Outcome::Billed, Outcome::Unbilled, Outcome::Unknown];
        let requests = grants.iter().zip(outcomes.iter().cycle()).map(|(grant, outcome)| build_record_request(&grant.permit, *outcome));
        cluster.services[0].record_batch(pb::BatchRecordSpendRequest { requests: requests.collect() }).await.unwrap();
        let adjustment = pb::AdjustSpendRequest { provider: "p".into(), calls: 3, reason: "invoice".into(), ..Default::default() };
        cluster.services[0].adjust_spend(adjustment, "ops").await.unwrap();

        let lines = read_lines(&cluster.directory.path().join("0"));
        let ledger = cluster.get_spend(Default::default()).await;
        assert_eq!(ledger[0].consumer, "(refunds)");
        assert_lines_match_ledger(&lines, &ledger);
        let list_lines = |kind| lines.iter().filter(move |line| line["type"] == kind && line["consumer"] != "(refunds)");
        let ids: Vec<_> = list_lines("grant").map(|line| line["request_id"].as_str().unwrap().parse::<u32>().unwrap()).collect();
        assert_eq!(ids, (0..30).filter(|index| *index != 3).collect::<Vec<_>>());
        assert_eq!((list_lines("record").count(), list_lines("adjustment").count()), (29, 1));
    }
}

#[tokio::test]
async fn lines_add_up_to_the_ledger_after_lost_responses_and_repricing() {
    // Only the batches of this consumer's call contain its name.
    const CONSUMER: &str = "loses-responses";
    let cluster = ProcessCluster::start(2, POLICY).await;
    let [replica, other] = &cluster.replicas[..] else { unreachable!() };
    cluster.proxies[0].set_fault(NetworkFault::LosesReplyTo(CONSUMER.as_bytes()));
    let request =
        pb::AcquireTokenRequest { consumer: CONSUMER.into(), ..build_units_request("p", 8.0) };
    let permit = replica.acquire(request).await.permit;
    other.acquire(build_units_request("p", 20.0)).await;
    cluster.proxies[0].set_fault(NetworkFault::LosesReplyTo(CONSUMER.as_bytes()));
    wait_until("Redis has the replayed grant", async || {
        other.get_total().await.degraded_calls == 1
    })
    .await;
    cluster.reconnect_replicas().await;

    cluster.proxies[0].set_fault(NetworkFault::LosesReplyTo(CONSUMER.as_bytes()));
    let record = build_record_request(&permit, Outcome::Billed);
    replica.record(pb::RecordSpendRequest { units: Some(9.0), ..record }).await;
    let request = build_consumer_request("p", "offline");
    assert!(replica.acquire(request.clone()).await.degraded);
    cluster.reconnect_replicas().await;

    let lines = [replica, other].map(|replica| read_lines(&replica.data_directory())).concat();
    assert_eq!(other.get_total().await.cost_micros, 20_000_000);
    assert_lines_match_ledger(&lines, &other.get_ledger("").await.rows);
    let replayed = lines.iter().find(|line| line["consumer"] == "offline").unwrap();
    assert_eq!(replayed["request_id"], *request.request_id);
}

#[tokio::test]
async fn call_log_is_off_by_default() {
    let cluster = InProcessCluster::start(Backend::Embedded, "providers.p = {}").await;
    cluster.acquire_permit(build_acquire_request("p")).await;
    assert!(!cluster.directory.path().join("0/calls").exists());
}

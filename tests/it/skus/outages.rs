//! SKUs are as exact as providers in partitions, after lost responses and after a data loss.

use quotakeeper_proto::Outcome;

use super::*;
use crate::support::{process_cluster::ProcessCluster, proxy::NetworkFault};

#[tokio::test]
async fn partitioned_fleet_grants_exactly_a_skus_quota_and_replays_every_part() {
    let mut cluster = InProcessCluster::start_with_proxies(2, POLICY).await;
    let request = build_llm_request(2.0, 1.0);
    let early_permit = cluster.acquire_on(1, request.clone()).await.permit;
    cluster.wait_until_synchronized().await;
    cluster.partition_replica(1).await;
    assert_eq!(cluster.acquire_on(1, request.clone()).await.permit, early_permit);
    let permit = cluster.acquire_on(1, build_llm_request(2.0, 1.0)).await.permit;
    assert_eq!(cluster.count_grants_on(0, request.clone(), 60).await, 39);
    // The repeated permit has also taken from the reservation.
    assert_eq!(cluster.count_grants_on(1, request.clone(), 60).await, 8);
    // One record precedes the replay of its grant, and the other is logged.
    cluster.services[0].record_spend(build_usage_record(&permit, &[("input", 5.0)])).await.unwrap();
    assert!(
        cluster
            .record(build_usage_record(&early_permit, &[("input", 1.0)]))
            .await
            .unwrap()
            .degraded
    );
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.count_grants(request, 4).await, 1);
    let expected = ["input 50 102 102 96", "output 0 50 500 480"];
    assert_eq!(list_sku_rows(&cluster).await, expected);
    cluster.restart_redis_empty().await;
    assert_eq!(list_sku_rows(&cluster).await, expected);
    assert_eq!(cluster.count_grants(build_llm_request(2.0, 1.0), 4).await, 0);
}

#[tokio::test]
async fn request_that_is_granted_on_both_sides_of_a_partition_is_charged_once() {
    let cluster = InProcessCluster::start_with_proxies(2, POLICY).await;
    let request = build_llm_request(2.0, 5.0);
    cluster.partition_replica(1).await;
    let permit = cluster.acquire_on(1, request.clone()).await.permit;
    cluster.acquire_on(0, request).await;
    cluster.reconnect_replicas().await;
    cluster.record(build_usage_record(&permit, &[("output", 1.0)])).await.unwrap();
    assert_eq!(list_sku_rows(&cluster).await, ["input 1 2 2 0", "output 0 1 10 0"]);
}

on_both_backends! {
    async fn record_of_a_caller_that_failed_open_replaces_every_part_of_its_grant(backend) {
        let cluster = InProcessCluster::start(backend, POLICY).await;
        let request = build_llm_request(2.0, 5.0);
        cluster.acquire_permit(request.clone()).await;
        let record = pb::RecordSpendRequest {
            provider: "llm".into(),
            acquire_request_id: request.request_id,
            ..build_usage_record("", &[("input", 3.0), ("output", 1.0)])
        };
        cluster.record(record).await.unwrap();
        assert_eq!(list_sku_rows(&cluster).await, ["input 1 3 3 0", "output 0 1 10 0"]);
    }
}

#[tokio::test]
async fn fence_refunds_every_part_of_a_grant_whose_response_was_lost() {
    let cluster = ProcessCluster::start(1, POLICY).await;
    let replica = &cluster.replicas[0];
    cluster.set_network_fault(NetworkFault::LosesReplyTo(b"sku:llm/output"));
    let request =
        pb::AcquireTokenRequest { request_id: String::new(), ..build_llm_request(2.0, 5.0) };
    let grant = replica.acquire(request).await;
    assert!(grant.degraded);
    cluster.reconnect_replicas().await;
    replica.record(build_record_request(&grant.permit, Outcome::Billed)).await;
    let rows = replica.get_ledger("sku").await.rows;
    let rows: Vec<_> = rows
        .iter()
        .map(|row| (&*row.sku, row.calls, row.cost_micros, row.unconfirmed_cost_micros))
        .collect();
    assert_eq!(rows, [("input", 1, 2_000_000, 0), ("output", 0, 50_000_000, 0)]);
}

//! A request id that is repeated on the other side of a partition from its refund gets the same
//! permit, and its call is still counted against the limits and booked.

use quotakeeper::service::Error;
use quotakeeper_proto::{self as pb, Outcome, Reason};

use crate::support::{in_process_cluster::*, proxy::NetworkFault, wait::wait_until};

const POLICY: &str = "providers.p = { price.amount = 1, limits.day = { quota = 10, per = 'day' } }";

async fn refund_on(cluster: &InProcessCluster, index: usize, permit: &str) {
    let refund = build_record_request(permit, Outcome::NotSent);
    cluster.services[index].record_spend(refund).await.unwrap();
}

/// Replica 1 makes a grant and is then partitioned. Returns the fleet and the repeated permit.
async fn refund_and_repeat(
    refunding_index: usize,
    repeating_index: usize,
) -> (InProcessCluster, String) {
    let cluster = InProcessCluster::start_with_proxies(2, POLICY).await;
    let request = build_acquire_request("p");
    let permit = cluster.acquire_on(1, request.clone()).await.permit;
    cluster.partition_replica(1).await;
    refund_on(&cluster, refunding_index, &permit).await;
    assert_eq!(cluster.acquire_on(repeating_index, request).await.permit, permit);
    (cluster, permit)
}

fn build_billed_record(permit: &str) -> pb::RecordSpendRequest {
    let record = build_record_request(permit, Outcome::Billed);
    pb::RecordSpendRequest { cost_micros: Some(250_000_000), ..record }
}

/// Returns the ledger's calls, unconfirmed calls and cost in dollars.
async fn get_totals(cluster: &InProcessCluster) -> (i64, i64, i64) {
    let total = cluster.get_total().await;
    (total.calls, total.unconfirmed_calls, total.cost_micros / 1_000_000)
}

/// The open `permit` must hold one unit of the quota until its record, which is booked once.
async fn assert_open(cluster: &InProcessCluster, permit: &str) {
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 20).await, 9);
    for service in &cluster.services {
        let response = service.record_spend(build_billed_record(permit)).await.unwrap();
        assert_eq!(response.cost_micros, 250_000_000);
        assert_eq!(get_totals(cluster).await, (10, 9, 259));
    }
}

#[tokio::test]
async fn permit_stays_charged_whichever_side_has_its_refund() {
    for (refunding_index, repeating_index) in [(1, 0), (0, 1)] {
        let (cluster, permit) = refund_and_repeat(refunding_index, repeating_index).await;
        cluster.reconnect_replicas().await;
        assert_open(&cluster, &permit).await;
    }
}

#[tokio::test]
async fn permit_stays_charged_whichever_log_is_replayed_first() {
    for (first_index, repeating_index) in [(0, 0), (1, 0), (2, 2)] {
        let cluster = InProcessCluster::start_with_proxies(3, POLICY).await;
        let request = build_acquire_request("p");
        cluster.partition_all_replicas().await;
        let permit = cluster.acquire_on(0, request.clone()).await.permit;
        refund_on(&cluster, 1, &permit).await;
        let permit = cluster.acquire_on(repeating_index, request).await.permit;
        for index in [first_index, 0, 1] {
            cluster.proxies[index].set_fault(NetworkFault::Open);
            let replica = cluster.services[index].replica();
            wait_until("the replay", async || replica.get_store_status().state == "ok").await;
        }
        cluster.reconnect_replicas().await;
        assert_open(&cluster, &permit).await;
    }
}

#[tokio::test]
async fn record_that_precedes_the_replay_of_its_repetition_is_booked() {
    for (refunding_index, repeating_index) in [(1, 0), (0, 1)] {
        let (cluster, permit) = refund_and_repeat(refunding_index, repeating_index).await;
        let service = &cluster.services[refunding_index];
        let result = service.record_spend(build_billed_record(&permit)).await;
        // Redis cannot know of a logged repetition yet.
        assert_eq!(matches!(result, Err(Error::Conflict(_))), refunding_index == 0, "{result:?}");
        cluster.reconnect_replicas().await;
        assert_eq!(get_totals(&cluster).await, (1, 0, 250));
    }
}

#[tokio::test]
async fn rejected_record_of_a_repeated_permit_reaches_its_job() {
    for (outcome, expected_micros) in [(Outcome::Billed, 1_000_000), (Outcome::Unbilled, 0)] {
        let cluster = InProcessCluster::start_with_proxies(2, POLICY).await;
        let request = pb::AcquireTokenRequest { job: "j".into(), ..build_acquire_request("p") };
        cluster.partition_replica(1).await;
        let permit = cluster.acquire_on(1, request.clone()).await.permit;
        refund_on(&cluster, 0, &permit).await;
        cluster.acquire_on(1, request).await;
        cluster.advance("1s");
        let other = pb::AcquireTokenRequest { job: "j".into(), ..build_acquire_request("p") };
        refund_on(&cluster, 0, &cluster.acquire_permit(other).await).await;
        let result = cluster.services[0].record_spend(build_record_request(&permit, outcome)).await;
        assert!(matches!(result, Err(Error::Conflict(_))), "{result:?}");
        cluster.reconnect_replicas().await;
        let jobs = cluster.services[0].list_jobs(Default::default()).await.unwrap().jobs;
        assert_eq!((jobs.len(), jobs[0].calls, jobs[0].cost_micros), (1, 1, expected_micros));
        assert_eq!(get_totals(&cluster).await, (1, 0, expected_micros / 1_000_000));
    }
}

#[tokio::test]
async fn disconnected_replica_repeats_a_permit_only_within_its_reservation() {
    let cluster = InProcessCluster::start_with_proxies(2, POLICY).await;
    let requests = [(); 2].map(|()| build_acquire_request("p"));
    let mut permits = Vec::new();
    for request in &requests {
        permits.push(cluster.acquire_on(1, request.clone()).await.permit);
    }
    cluster.partition_replica(1).await;
    assert!(cluster.acquire_on(1, build_acquire_request("p")).await.granted);
    for _ in 0..2 {
        assert_eq!(cluster.acquire_on(1, requests[0].clone()).await.permit, permits[0]);
    }
    let denials = cluster.acquire_on(1, requests[1].clone()).await.denials;
    assert_eq!(denials[0].reason(), Reason::Outage);
}

#[tokio::test]
async fn mirror_that_has_a_permit_as_settled_also_has_its_refund() {
    let cluster = InProcessCluster::start_with_proxies(2, POLICY).await;
    let request = build_acquire_request("p");
    let permit = cluster.acquire_on(1, request.clone()).await.permit;
    let other_permit = cluster.acquire_on(1, build_acquire_request("p")).await.permit;
    refund_on(&cluster, 0, &permit).await;
    // The response carries the row of both permits' settled bits to the mirror.
    cluster.record(build_record_request(&other_permit, Outcome::Billed)).await.unwrap();
    cluster.partition_replica(1).await;
    let new_permit = cluster.acquire_on(1, request).await.permit;
    assert!(!new_permit.is_empty() && new_permit != permit);
}

#[tokio::test]
async fn logged_refund_applies_if_its_replica_knew_of_every_repetition() {
    let cluster = InProcessCluster::start_with_proxies(2, POLICY).await;
    let request = build_acquire_request("p");
    let permit = cluster.acquire_on(1, request.clone()).await.permit;
    assert_eq!(cluster.acquire_on(1, request.clone()).await.permit, permit);
    cluster.partition_replica(1).await;
    assert_eq!(cluster.acquire_on(1, request).await.permit, permit);
    refund_on(&cluster, 1, &permit).await;
    cluster.reconnect_replicas().await;
    assert_eq!(get_totals(&cluster).await, (0, 0, 0));
}

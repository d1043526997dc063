//! A call is booked once, in whatever order its grant and its records reach Redis.

use quotakeeper::service::Clock;
use quotakeeper_proto::{self as pb, Outcome};

use crate::support::{
    in_process_cluster::*,
    process_cluster::{ProcessCluster, build_budget_policy},
    proxy::{ANY_BATCH, NetworkFault},
    redis::Redis,
    server_process::ServerProcess,
    wait::wait_until,
};

const ONE_DOLLAR_POLICY: &str = "providers.p.price.amount = 1";

async fn wait_for_two_heartbeats(cluster: &InProcessCluster) {
    let redis = cluster.redis.as_ref().unwrap();
    let read_members = || redis.query::<Vec<Vec<u8>>>(&["HVALS", "{quotakeeper}:replicas"]);
    for _ in 0..2 {
        let previous = read_members();
        wait_until("the next heartbeat", async || read_members() != previous).await;
    }
}

/// Replica 1 grants 50 calls without Redis and is killed. Replica 0 then receives their records.
async fn record_grants_of_a_killed_replica() -> ProcessCluster {
    let mut cluster = ProcessCluster::start(2, ONE_DOLLAR_POLICY).await;
    cluster.partition_replica(1).await;
    let grants = cluster.replicas[1].acquire_many(build_acquire_request("p"), 50).await;
    cluster.replicas[1].kill();
    for (index, grant) in grants.iter().enumerate() {
        let outcome = if index % 5 == 0 { Outcome::NotSent } else { Outcome::Billed };
        cluster.replicas[0].record(build_record_request(&grant.permit, outcome)).await;
    }
    cluster
}

#[tokio::test]
async fn records_book_the_grants_of_a_lost_log_and_a_late_replay_adds_nothing() {
    let mut cluster = record_grants_of_a_killed_replica().await;
    let total = cluster.replicas[0].get_total().await;
    assert_eq!((total.calls, total.unconfirmed_calls, total.cost_micros), (40, 0, 40_000_000));
    cluster.replicas[1].restart();
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.replicas[0].get_total().await, total);
}

#[tokio::test]
async fn request_id_granted_on_both_sides_of_a_long_partition_is_charged_once() {
    for outcome in [None, Some(Outcome::Billed)] {
        let cluster = InProcessCluster::start_with_proxies(2, ONE_DOLLAR_POLICY).await;
        // Heartbeats time out by Redis's clock, but a reconnection marks replica 1 as unreachable.
        cluster.partition_all_replicas().await;
        cluster.proxies[0].set_fault(NetworkFault::Open);
        let replica = cluster.services[0].replica();
        wait_until("replica 0 is online", async || replica.get_store_status().state == "ok").await;
        let request = build_acquire_request("p");
        assert!(cluster.acquire_on(1, request.clone()).await.granted);
        let permit = cluster.acquire_permit(request).await;
        if let Some(outcome) = outcome {
            cluster.services[0].record_spend(build_record_request(&permit, outcome)).await.unwrap();
        }
        cluster.advance("20m");
        // Expired ids are removed after each heartbeat.
        wait_for_two_heartbeats(&cluster).await;
        cluster.reconnect_replicas().await;
        let total = cluster.get_total().await;
        assert_eq!((total.calls, total.cost_micros), (1, 1_000_000), "{outcome:?}");
    }
}

#[tokio::test]
async fn refunds_retried_after_an_empty_restart_change_nothing() {
    let mut cluster = InProcessCluster::start_with_proxies(2, ONE_DOLLAR_POLICY).await;
    let mut refunds = Vec::new();
    for _ in 0..10 {
        let permit = cluster.acquire_permit(build_acquire_request("p")).await;
        cluster
            .record(refunds.push_mut(build_record_request(&permit, Outcome::NotSent)).clone())
            .await
            .unwrap();
    }
    cluster.restart_redis_empty().await;
    for refund in refunds {
        for service in &cluster.services {
            service.record_spend(refund.clone()).await.unwrap();
        }
    }
    let total = cluster.get_total().await;
    assert_eq!((total.calls, total.cost_micros), (0, 0));
}

#[tokio::test]
async fn refund_that_is_repeated_while_its_only_mirror_is_absent_counts_once() {
    let policy = "providers.p.skus.input.price.amount = 1
        providers.p.skus.output.price.amount = 1
        pools.all = { providers = ['p'], limits.balance = { budget = 1000, per = 'ever' } }";
    let mut cluster = ProcessCluster::start_with_redis(Redis::start(), 2, policy, "timeout = '1s'");
    cluster.wait_until_synchronized().await;
    let usage = [("input".to_owned(), 40.0), ("output".to_owned(), 50.0)].into();
    let request = pb::AcquireTokenRequest { usage, job: "j".into(), ..build_acquire_request("p") };
    let permit = cluster.replicas[0].acquire(request).await.permit;
    let usage = [("output".to_owned(), 1.0)].into();
    let record = pb::RecordSpendRequest { usage, ..build_record_request(&permit, Outcome::Billed) };
    cluster.wait_until_synchronized().await;
    cluster.redis.query::<()>(&["SAVE"]);
    cluster.partition_replica(1).await;
    cluster.replicas[0].record(record.clone()).await;
    cluster.partition_replica(0).await;
    cluster.redis.restart();
    cluster.proxies[1].set_fault(NetworkFault::Open);
    cluster.replicas[1].wait_for_store_state("ok").await;
    cluster.replicas[1].record(record).await;
    cluster.reconnect_replicas().await;

    let replica = &cluster.replicas[1];
    let total = replica.get_total().await;
    assert_eq!((total.calls, total.unconfirmed_calls, total.cost_micros), (1, 0, 41_000_000));
    assert_eq!(replica.get_status().await.pools[0].limits[0].used, 41_000_000.0);
    assert_eq!(replica.get("/v1/jobs").await.1["jobs"][0]["cost_micros"], "41000000");
}

#[tokio::test]
async fn call_that_failed_open_after_a_lost_reply_is_charged_once() {
    let cluster = InProcessCluster::start_with_proxies(2, ONE_DOLLAR_POLICY).await;
    let request = build_acquire_request("p");
    cluster.proxies[1].set_fault(NetworkFault::LosesReplyTo(ANY_BATCH));
    assert!(cluster.acquire_on(1, request.clone()).await.degraded);
    let record = pb::RecordSpendRequest {
        provider: "p".into(),
        acquire_request_id: request.request_id,
        ..pb::RecordSpendRequest::default()
    };
    cluster.services[0].record_spend(record).await.unwrap();
    cluster.reconnect_replicas().await;
    let total = cluster.get_total().await;
    assert_eq!((total.calls, total.cost_micros), (1, 1_000_000));
}

#[tokio::test]
async fn grant_that_two_unanswered_batches_returned_is_refunded_by_the_later_fence() {
    let policy = "providers.p = { price.amount = 1, on_outage = 'deny' }";
    let cluster = InProcessCluster::start_with_proxies(2, policy).await;
    cluster.acquire_permit(build_acquire_request("p")).await;
    cluster.wait_until_synchronized().await;
    let request = build_acquire_request("p");
    for index in 0..2 {
        cluster.proxies[index].set_fault(NetworkFault::LosesReplyTo(ANY_BATCH));
        assert!(!cluster.acquire_on(index, request.clone()).await.granted);
    }
    cluster.proxies[0].set_fault(NetworkFault::Open);
    let replica = cluster.services[0].replica();
    wait_until("replica 0 is online", async || replica.get_store_status().state == "ok").await;
    wait_for_two_heartbeats(&cluster).await;
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.get_total().await.calls, 1);
}

#[tokio::test]
async fn fenced_batch_across_a_price_tier_charges_its_consumer_the_price_list() {
    let policy = "providers.p.price = { per = 'month', tiers = [{ up_to = 10, amount = 0 }, { amount = 1 }] }";
    let cluster = InProcessCluster::start_with_proxies(1, policy).await;
    cluster.proxies[0].set_fault(NetworkFault::LosesReplyTo(ANY_BATCH));
    let requests = Vec::from_iter((0..20).map(|_| build_consumer_request("p", "c")));
    cluster.services[0].acquire_batch(pb::BatchAcquireTokensRequest { requests }).await.unwrap();
    cluster.reconnect_replicas().await;
    let request = pb::GetSpendRequest { consumer: "c".into(), ..<_>::default() };
    let rows = cluster.get_spend(request).await;
    assert_eq!((rows[0].calls, rows[0].cost_micros), (20, 10_000_000));
}

#[tokio::test]
async fn permit_that_was_open_at_an_empty_restart_is_settled_once() {
    let mut cluster = InProcessCluster::start_with_proxies(2, ONE_DOLLAR_POLICY).await;
    let permit = cluster.acquire_permit(build_acquire_request("p")).await;
    cluster.restart_redis_empty().await;
    let record = pb::RecordSpendRequest {
        units: Some(3.0),
        ..build_record_request(&permit, Outcome::Billed)
    };
    for service in &cluster.services {
        service.record_spend(record.clone()).await.unwrap();
    }
    let total = cluster.get_total().await;
    assert_eq!((total.calls, total.unconfirmed_calls, total.cost_micros), (1, 0, 3_000_000));
}

#[tokio::test]
async fn record_that_precedes_the_replay_of_its_grant_releases_the_slot() {
    let cluster =
        ProcessCluster::start_with_one_partitioned("providers.p.limits.slots.concurrent = 40")
            .await;
    assert_eq!(cluster.replicas[0].count_grants(build_acquire_request("p"), 10).await, 10);
    let permit = cluster.replicas[1].acquire(build_acquire_request("p")).await.permit;
    cluster.replicas[0].record(build_record_request(&permit, Outcome::Billed)).await;
    cluster.set_network_fault(NetworkFault::Open);
    cluster.wait_until_synchronized().await;
    assert_eq!(cluster.replicas[0].get_status().await.providers[0].limits[0].used, 10.0);
}

#[tokio::test]
async fn caller_cost_is_kept_whenever_its_grant_is_replayed() {
    let cluster = ProcessCluster::start_with_one_partitioned("providers.p.price = { per = 'month', tiers = [{ up_to = 10, amount = 0 }, { amount = 5 }] }").await;
    assert_eq!(cluster.replicas[0].count_grants(build_acquire_request("p"), 10).await, 10);
    let granted = cluster.replicas[1].acquire_many(build_acquire_request("p"), 3).await;
    assert_eq!(granted[0].cost_micros, 0);
    let build_priced_record = |index: usize| pb::RecordSpendRequest {
        cost_micros: Some(7),
        ..build_record_request(&granted[index].permit, Outcome::Billed)
    };
    cluster.replicas[0].record(build_priced_record(0)).await;
    cluster.replicas[1].record(build_priced_record(1)).await;
    cluster.set_network_fault(NetworkFault::Open);
    cluster.wait_until_synchronized().await;
    assert_eq!(cluster.replicas[0].record(build_priced_record(2)).await.cost_micros, 7);
    let total = cluster.replicas[0].get_total().await;
    assert_eq!((total.cost_micros, total.unconfirmed_cost_micros), (21, 0));
}

#[tokio::test]
async fn a_permit_and_its_record_may_reach_redis_in_either_order() {
    for first_reconnected in [0, 1] {
        let policy = "providers.p.price = { per = 'month', tiers = [{ up_to = 1, amount = 3 }, { amount = 1 }] }";
        let cluster = ProcessCluster::start(2, policy).await;
        cluster.set_network_fault(NetworkFault::Cut);
        let permits = cluster.replicas[0].acquire_many(build_acquire_request("p"), 2).await;
        cluster.replicas[1]
            .record(build_record_request(&permits[0].permit, Outcome::NotSent))
            .await;
        cluster.replicas[1]
            .record(pb::RecordSpendRequest {
                units: Some(4.0),
                ..build_record_request(&permits[1].permit, Outcome::Billed)
            })
            .await;
        cluster.proxies[first_reconnected].set_fault(NetworkFault::Open);
        cluster.replicas[first_reconnected].wait_for_store_state("ok").await;
        cluster.set_network_fault(NetworkFault::Open);
        cluster.wait_until_synchronized().await;
        let total = cluster.replicas[0].get_total().await;
        assert_eq!((total.calls, total.units, total.cost_micros), (1, 4.0, 6_000_000));
        assert_eq!(
            (total.unconfirmed_calls, total.unconfirmed_cost_micros, total.degraded_cost_micros),
            (0, 0, 6_000_000)
        );
    }
}

#[tokio::test]
async fn refund_made_without_redis_is_not_applied_again_after_its_replay() {
    let cluster = InProcessCluster::start_with_proxies(2, ONE_DOLLAR_POLICY).await;
    cluster.partition_all_replicas().await;
    let permit = cluster.acquire_permit(build_acquire_request("p")).await;
    let refund = build_record_request(&permit, Outcome::NotSent);
    cluster.record(refund.clone()).await.unwrap();
    cluster.reconnect_replicas().await;
    cluster.advance("1h");
    cluster.record(refund).await.unwrap();
    let total = cluster.get_total().await;
    assert_eq!((total.calls, total.cost_micros), (0, 0));
}

on_both_backends! {
    async fn undelivered_record_that_was_sent_is_booked_once_after_its_id_ttl(backend) {
        let redis = (backend == Backend::Redis).then(Redis::start);
        // `reconcile` runs on the real clock, so the permits are granted in the past.
        let granted_at = chrono::Utc::now() - chrono::TimeDelta::minutes(30);
        let policy = build_budget_policy(100_000);
        let cluster = InProcessCluster::start_with_redis(redis, 1, Clock::manual(granted_at), &policy).await;
        let mut records = Vec::new();
        for _ in 0..2 {
            let permit = cluster.acquire_permit(build_acquire_request("p")).await;
            let record = pb::RecordSpendRequest { cost_micros: Some(250_000_000), ..build_record_request(&permit, Outcome::Billed) };
            records.push((granted_at, true, record));
        }
        cluster.record(records[0].2.clone()).await.unwrap();
        cluster.services[0].replica().shutdown().await;

        let store = cluster.redis.as_ref().map_or("store = 'embedded'".into(), |redis| format!("redis = {{ url = '{}', timeout = '10s' }}", redis.url()));
        let mut replica = ServerProcess::start(&format!("server.data_dir = {:?}\n{store}\n{policy}", cluster.directory.path().join("0")));
        replica.send_signal("TERM");
        replica.wait_for_exit();
        let report = replica.run_reconcile(&replica.write_undelivered_records(&records), &[]).unwrap();
        assert_eq!([&report["records"], &report["duplicates"]], [1, 1], "{report}");
        replica.restart();
        assert_eq!(replica.get_total().await.cost_micros, 500_000_000);
    }
}

//! Limits that change while permits are open or a replica is partitioned give no extra capacity.

use quotakeeper_proto::{self as pb, Outcome};

use crate::support::{
    in_process_cluster::*,
    process_cluster::{ProcessCluster, build_budget_policy},
    proxy::NetworkFault,
    wait::wait_until,
};

fn build_policy(name: &str, size: u32, per: &str) -> String {
    format!(
        "providers.p = {{ price.amount = 1, limits.{name} = {{ quota = {size}, per = '{per}' }} }}"
    )
}

#[tokio::test]
async fn limit_renamed_in_a_partition_has_only_the_cold_start_allowance() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_policy("old", 100, "day")).await;
    cluster.partition_replica(1).await;
    assert_eq!(cluster.count_grants_on(0, build_acquire_request("p"), 100).await, 80);
    assert_eq!(cluster.count_grants_on(1, build_acquire_request("p"), 100).await, 20);
    cluster.reload(&build_policy("new", 100, "day"));
    assert_eq!(cluster.count_grants_on(0, build_acquire_request("p"), 100).await, 0);
    assert_eq!(cluster.count_grants_on(1, build_acquire_request("p"), 100).await, 1);
}

#[tokio::test]
async fn change_of_zone_in_a_partition_does_not_renew_a_reservation() {
    for per in ["month", "day", "hour"] {
        let policy = build_policy("all", 100, per);
        let cluster = InProcessCluster::start_with_proxies(2, &policy).await;
        cluster.partition_replica(1).await;
        assert_eq!(cluster.count_grants_on(1, build_acquire_request("p"), 100).await, 20);
        cluster.reload(&policy.replace("price", "timezone = 'Asia/Kolkata', price"));
        assert_eq!(cluster.count_grants_on(1, build_acquire_request("p"), 100).await, 0, "{per}");
        assert_eq!(cluster.count_grants_on(0, build_acquire_request("p"), 100).await, 80, "{per}");
    }
}

#[tokio::test]
async fn calls_that_a_provider_brings_into_a_pool_in_a_partition_use_its_reservation() {
    let build_pool = |members| {
        format!(
            "providers = {{ p = {{}}, q = {{}} }}
            pools.all = {{ providers = [{members}], limits.l = {{ quota = 100, per = 'day' }} }}"
        )
    };
    let cluster = InProcessCluster::start_with_proxies(2, &build_pool("'q'")).await;
    cluster.partition_replica(1).await;
    assert_eq!(cluster.count_grants_on(1, build_acquire_request("p"), 15).await, 15);
    cluster.reload(&build_pool("'p', 'q'"));
    assert_eq!(cluster.count_grants_on(0, build_acquire_request("q"), 100).await, 80);
    assert_eq!(cluster.count_grants_on(1, build_acquire_request("q"), 100).await, 5);
}

#[tokio::test]
async fn limit_lowered_in_a_partition_leaves_room_for_the_earlier_reservation() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_policy("all", 100, "day")).await;
    cluster.partition_replica(1).await;
    assert_eq!(cluster.count_grants_on(1, build_acquire_request("p"), 100).await, 20);
    cluster.reload(&build_policy("all", 50, "day"));
    assert_eq!(cluster.count_grants_on(0, build_acquire_request("p"), 100).await, 30);
    // The partitioned replica might not have the new policy in a later window either.
    cluster.advance("1d");
    assert_eq!(cluster.count_grants_on(0, build_acquire_request("p"), 100).await, 30);

    cluster.advance("1d");
    cluster.reconnect_replicas().await;
    let redis = cluster.redis.as_ref().unwrap();
    wait_until("Redis has only the new size", async || {
        redis.query::<Vec<i64>>(&["HVALS", "{quotakeeper}:sizes"]) == [50_000]
    })
    .await;
}

#[tokio::test]
async fn waiter_for_a_withheld_reservation_does_not_block_calls_that_fit() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_policy("all", 100, "day")).await;
    cluster.partition_all_replicas().await;
    cluster.proxies[0].set_fault(NetworkFault::Open);
    let service = &cluster.services[0];
    wait_until("replica 0 is online", async || service.replica().get_store_status().state == "ok")
        .await;
    let max_wait = parse_proto_duration("10m");
    let large =
        service.acquire(pb::AcquireTokenRequest { max_wait, ..build_units_request("p", 90.0) });
    let acquire_small = async {
        wait_until("the large call waits", async || {
            !service.get_status(<_>::default()).await.unwrap().wait_queues.is_empty()
        })
        .await;
        cluster.acquire_on(0, build_consumer_request("p", "other")).await
    };
    tokio::select! {
        response = large => panic!("{response:?}"),
        response = acquire_small => assert!(response.granted, "{response:?}"),
    }
}

#[tokio::test]
async fn override_warns_of_a_reservation_that_exceeds_the_new_size() {
    let cluster = ProcessCluster::start(2, &build_budget_policy(100)).await;
    let [connected, partitioned] = &cluster.replicas[..] else { unreachable!() };
    let override_size = |size| {
        let output = connected.run_cli(&["override", "p", "cents", "--size", size]);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    cluster.partition_replica(1).await;
    assert_eq!(override_size("0.20"), "");
    let expected = format!(
        "warning: the limit can still be exceeded by up to 0.15 USD, because these unreachable \
         replicas keep their reservations: {}\n",
        partitioned.get_replica_id().await
    );
    assert_eq!(override_size("0.05"), expected);
    assert_eq!(connected.count_grants(build_acquire_request("p"), 100).await, 0);
    assert_eq!(partitioned.count_grants(build_acquire_request("p"), 100).await, 20);
}

#[tokio::test]
async fn override_does_not_warn_of_a_reachable_replica() {
    let cluster = ProcessCluster::start(2, &build_budget_policy(100)).await;
    let output = cluster.replicas[0].run_cli(&["override", "p", "cents", "--size", "0.05"]);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[tokio::test]
async fn adjustment_lowers_the_reachable_reservations_and_warns_of_the_others() {
    let cluster = ProcessCluster::start(3, &build_budget_policy(300)).await;
    cluster.partition_replica(2).await;
    let output = cluster.replicas[0].run_cli(&["adjust", "p", "--calls", "300", "--reason", "r"]);
    cluster.set_network_fault(NetworkFault::Cut);
    let expected = format!(
        "warning: the limit `cents` of `provider:p` can still be exceeded by up to 0.3999 USD, \
         because these unreachable replicas keep their reservations: {}\n",
        cluster.replicas[2].get_replica_id().await
    );
    assert_eq!(String::from_utf8(output.stderr).unwrap(), expected);
    for (replica, expected_count) in cluster.replicas.iter().zip([0, 0, 39]) {
        assert_eq!(replica.count_grants(build_acquire_request("p"), 100).await, expected_count);
    }
}

#[tokio::test]
async fn logged_calls_reach_a_pool_that_their_provider_has_left_before_the_replay() {
    let build_pool = |providers, member| {
        format!(
            "providers = {{ {providers} }}
            pools.all.providers = ['{member}']
            pools.all.limits.balance = {{ quota = 1000, per = 'ever' }}
            pools.all.limits.hourly = {{ quota = 1000, per = 'hour' }}
            pools.all.limits.monthly = {{ quota = 1000, per = 'month' }}"
        )
    };
    for remaining_providers in ["p = {}, q = {}", "q = {}"] {
        let cluster =
            InProcessCluster::start_with_proxies(2, &build_pool("p = {}, q = {}", "p")).await;
        cluster.acquire_on(0, build_units_request("p", 1.0)).await;
        cluster.wait_until_synchronized().await;
        cluster.partition_replica(1).await;
        cluster.acquire_on(1, build_units_request("p", 2.0)).await;
        let permit = cluster.acquire_on(1, build_units_request("p", 50.0)).await.permit;
        let with_permit = build_record_request(&permit, Outcome::Billed);
        let without_permit = pb::RecordSpendRequest { provider: "p".into(), ..<_>::default() };
        for (record, units) in [(with_permit, 4.0), (without_permit, 8.0)] {
            let record = pb::RecordSpendRequest { units: Some(units), ..record };
            assert!(cluster.services[1].record_spend(record).await.unwrap().degraded);
        }
        cluster.reload(&build_pool(remaining_providers, "q"));
        cluster.acquire_on(0, build_units_request("q", 16.0)).await;
        cluster.reconnect_replicas().await;
        let limits = cluster.get_status().await.pools.remove(0).limits;
        assert_eq!(limits.iter().map(|limit| limit.used).collect::<Vec<_>>(), [31.0; 3]);
    }
}

#[tokio::test]
async fn records_keep_their_price_after_their_provider_is_removed() {
    let remaining = "providers.other.price.amount = 1";
    let policy = format!("{remaining}\nproviders.p.price.amount = 1");
    let cluster = InProcessCluster::start_with_proxies(1, &policy).await;
    cluster.partition_replica(0).await;
    let permit = cluster.acquire_permit(build_acquire_request("p")).await;
    let with_permit = build_record_request(&permit, Outcome::Billed);
    let without_permit = pb::RecordSpendRequest { provider: "p".into(), ..<_>::default() };
    for record in [with_permit, without_permit] {
        cluster.record(pb::RecordSpendRequest { units: Some(50.0), ..record }).await.unwrap();
    }
    cluster.reload(remaining);
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.get_total().await.cost_micros, 100_000_000);
}

on_both_backends! {
    async fn record_keeps_the_price_of_a_sku_that_was_renamed_after_its_grant(backend) {
        let cluster = InProcessCluster::start(backend, "providers.p.skus.old.price.amount = 10").await;
        let build_usage = |units| [("old".to_owned(), units)].into();
        let request = pb::AcquireTokenRequest { usage: build_usage(5.0), ..build_acquire_request("p") };
        let record = build_record_request(&cluster.acquire_permit(request).await, Outcome::Billed);
        cluster.reload("providers.p.skus.new.price.amount = 10");
        cluster.record(pb::RecordSpendRequest { usage: build_usage(25.0), ..record }).await.unwrap();
        assert_eq!(cluster.get_total().await.cost_micros, 250_000_000);
    }

    async fn refund_does_not_reach_a_pool_that_its_provider_joined_after_the_grant(backend) {
        let build_pool = |members| format!("providers = {{ p = {{}}, q = {{}} }}
            pools.all = {{ providers = [{members}], limits.l = {{ quota = 100, per = 'ever' }} }}");
        let cluster = InProcessCluster::start(backend, &build_pool("'p'")).await;
        cluster.acquire_permit(build_acquire_request("p")).await;
        let old_permit = cluster.acquire_permit(build_units_request("q", 50.0)).await;
        cluster.advance("1s");
        cluster.reload(&build_pool("'p', 'q'"));
        let new_permit = cluster.acquire_permit(build_units_request("q", 5.0)).await;
        for (permit, expected) in [(old_permit, 6.0), (new_permit, 1.0)] {
            cluster.record(build_record_request(&permit, Outcome::NotSent)).await.unwrap();
            assert_eq!(cluster.get_status().await.pools[0].limits[0].used, expected);
        }
    }

    async fn refund_does_not_reach_a_limit_that_was_added_after_its_grant(backend) {
        for (kind, per) in [("quota", "ever"), ("quota", "hour"), ("rolling", "1h")] {
            let cluster = InProcessCluster::start(backend, &build_policy("old", 20, "day")).await;
            let old_permit = cluster.acquire_permit(build_units_request("p", 10.0)).await;
            cluster.advance("1s");
            cluster.reload(&build_policy("new", 20, per).replace("quota", kind));
            let new_permit = cluster.acquire_permit(build_units_request("p", 15.0)).await;
            for (permit, expected) in [(old_permit, 15.0), (new_permit, 0.0)] {
                cluster.record(build_record_request(&permit, Outcome::NotSent)).await.unwrap();
                assert_eq!(cluster.get_limit("new").await.used, expected, "{per}");
            }
        }
    }

    async fn refund_of_a_call_that_an_adjustment_has_subtracted_lowers_nothing(backend) {
        let cluster = InProcessCluster::start(backend, &build_policy("daily", 100, "day")).await;
        let permit = cluster.acquire_permit(build_units_request("p", 10.0)).await;
        let adjustment = pb::AdjustSpendRequest {
            provider: "p".into(),
            units: Some(-10.0),
            reason: "not sent".into(),
            ..Default::default()
        };
        cluster.services[0].adjust_spend(adjustment, "operator").await.unwrap();
        cluster.record(build_record_request(&permit, Outcome::NotSent)).await.unwrap();
        assert_eq!(cluster.get_limit("daily").await.used, 0.0);
    }
}

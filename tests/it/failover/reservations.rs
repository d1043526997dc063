//! A disconnected replica grants only its reservation, which Redis grants to no other replica.
//!
//! The replicas' fractions total 40%, so each of two replicas reserves a fifth of an unused limit.

use std::time::Duration;

use quotakeeper_proto::{self as pb, Outcome, Reason};

use crate::support::{
    in_process_cluster::*,
    process_cluster::{ProcessCluster, build_budget_policy},
    proxy::NetworkFault,
    redis::Redis,
    wait::wait_until,
};

/// Provider `p` costs $1 a call.
fn build_window_policy(budget: u32, per: &str) -> String {
    format!(
        "providers.p = {{ price.amount = 1, limits.spend = {{ budget = {budget}, per = '{per}' }} }}"
    )
}

async fn count_grants_on(cluster: &InProcessCluster, index: usize, count: usize) -> usize {
    cluster.count_grants_on(index, build_acquire_request("p"), count).await
}

async fn get_denial_reason(cluster: &InProcessCluster, index: usize) -> Reason {
    cluster.acquire_on(index, build_acquire_request("p")).await.denials[0].reason()
}

#[tokio::test]
async fn partitioned_and_connected_replicas_together_grant_exactly_the_budget() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_window_policy(60, "day")).await;
    cluster.partition_replica(1).await;
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 48);
    assert_eq!(get_denial_reason(&cluster, 0).await, Reason::Outage);
    assert_eq!(count_grants_on(&cluster, 1, 100).await, 12);

    cluster.reconnect_replicas().await;
    for index in 0..2 {
        assert_eq!(get_denial_reason(&cluster, index).await, Reason::Budget);
    }
    assert_eq!(cluster.get_total().await.cost_micros, 60_000_000);
}

#[tokio::test]
async fn unspent_reservation_is_granted_after_its_holder_rejoins() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_window_policy(60, "day")).await;
    cluster.partition_replica(1).await;
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 48);
    assert_eq!(count_grants_on(&cluster, 1, 5).await, 5);
    cluster.reconnect_replicas().await;
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 7);
    assert_eq!(cluster.get_total().await.cost_micros, 60_000_000);
}

#[tokio::test]
async fn idle_replicas_that_poll_still_respond_to_a_recall() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_window_policy(60, "day")).await;
    let redis = cluster.redis.as_ref().unwrap();
    wait_until("a replica polls instead of sending a heartbeat", async || {
        redis.query::<String>(&["CLIENT", "LIST"]).contains(" cmd=hmget ")
    })
    .await;
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 60);
    assert_eq!(cluster.get_total().await.degraded_calls, 0);
}

#[tokio::test]
async fn reservation_outlasts_a_partition_of_several_days() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_window_policy(60, "month")).await;
    cluster.partition_replica(1).await;
    assert_eq!(count_grants_on(&cluster, 1, 100).await, 12);
    cluster.advance("5d");
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 48);
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, 0);
    assert_eq!(cluster.get_total().await.cost_micros, 60_000_000);
}

#[tokio::test]
async fn reservation_outlasts_the_grace_period() {
    let settings = "timeout = '1s'\ngrace = '0s'";
    let cluster =
        ProcessCluster::start_with_redis(Redis::start(), 2, &build_budget_policy(60), settings);
    cluster.wait_until_synchronized().await;
    cluster.partition_replica(1).await;
    let [connected, partitioned] = &cluster.replicas[..] else { unreachable!() };
    wait_until("the grace period has ended", async || {
        connected.get_status().await.replicas.iter().any(|peer| peer.absent && !peer.is_self)
    })
    .await;
    assert_eq!(connected.count_grants(build_acquire_request("p"), 100).await, 48);
    assert_eq!(connected.get_first_limit().await.withheld, 120_000.0);
    assert_eq!(partitioned.count_grants(build_acquire_request("p"), 100).await, 12);
}

#[tokio::test]
async fn redis_stall_after_a_batch_took_the_whole_budget_grants_nothing_more() {
    let policy = build_budget_policy(300);
    let cluster = ProcessCluster::start_with_redis(Redis::start(), 3, &policy, "timeout = '1s'");
    cluster.wait_until_synchronized().await;
    assert_eq!(cluster.replicas[0].count_grants(build_acquire_request("p"), 300).await, 300);
    cluster.redis.send_signal("STOP");
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 300).await, 0);
    cluster.redis.send_signal("CONT");
    cluster.wait_until_synchronized().await;
    assert_eq!(cluster.replicas[1].get_total().await.calls, 300);
}

#[tokio::test]
async fn race_for_the_last_units_is_exact_and_has_no_false_denial() {
    const LIMIT: usize = 90;
    let cluster = ProcessCluster::start(3, &build_budget_policy(LIMIT as u32)).await;
    // Exactly `LIMIT` calls race, so any denial is false.
    let callers = cluster.replicas.iter().cycle().take(9).map(async |replica| {
        for _ in 0..LIMIT / 9 {
            let response = replica.acquire(build_acquire_request("p")).await;
            assert!(response.granted && !response.degraded, "{response:?}");
        }
    });
    futures_util::future::join_all(callers).await;
    for replica in &cluster.replicas {
        let response = replica.acquire(build_acquire_request("p")).await;
        assert_eq!(response.denials[0].reason(), Reason::Budget);
    }
    assert_eq!(cluster.replicas[0].get_total().await.calls, LIMIT as i64);
}

#[tokio::test]
async fn call_is_held_for_a_recall_that_a_slow_network_prolongs() {
    let cluster = ProcessCluster::start(2, &build_budget_policy(10)).await;
    cluster.set_network_fault(NetworkFault::Slow);
    let response = cluster.replicas[0].acquire(build_units_request("p", 10.0)).await;
    assert!(response.granted && !response.degraded, "{response:?}");
}

#[tokio::test]
async fn one_call_can_take_the_whole_limit_on_any_replica() {
    let cluster = InProcessCluster::start_with_proxies(3, &build_window_policy(90, "day")).await;
    for index in 0..3 {
        let response = cluster.acquire_on(index, build_units_request("p", 90.0)).await;
        assert!(response.granted && !response.degraded, "{response:?}");
        cluster.record(build_record_request(&response.permit, Outcome::NotSent)).await.unwrap();
    }
}

#[tokio::test]
async fn reservations_total_a_third_to_a_half_of_the_remainder() {
    let policy = build_window_policy(100_000, "day");
    let cluster = InProcessCluster::start_with_proxies(3, &policy).await;
    let mut last_permit = String::new();
    for units in [0.0, 5000.0, 15_000.0, 30_000.0, 1.0, 40_000.0, 9000.0, -9000.0] {
        if units >= 0.0 {
            last_permit = cluster.acquire_permit(build_units_request("p", units)).await;
        } else {
            cluster.record(build_record_request(&last_permit, Outcome::NotSent)).await.unwrap();
        }
        // Redis raises no reservation within a second of a recall.
        cluster.advance("1s");
        wait_until(&format!("the reservations follow a change of {units}"), async || {
            let pb::LimitStatus { remaining, reservations, .. } = cluster.get_limit("spend").await;
            let total: f64 = reservations.iter().map(|reservation| reservation.amount).sum();
            assert!(total <= remaining, "{total} is reserved of a remainder of {remaining}");
            reservations.len() == 3 && (remaining / 3.0..=remaining / 2.0).contains(&total)
        })
        .await;
    }
}

#[tokio::test]
async fn restart_in_an_outage_does_not_renew_a_reservation() {
    let mut cluster = ProcessCluster::start(2, &build_budget_policy(100)).await;
    cluster.set_network_fault(NetworkFault::Cut);
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 8).await, 16);
    for expected_count in [24, 0] {
        cluster.replicas[0].restart();
        cluster.replicas[1].send_signal("TERM");
        cluster.replicas[1].wait_for_exit();
        cluster.replicas[1].restart();
        assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, expected_count);
    }
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, 60);
    assert!(cluster.replicas.iter().all(|replica| replica.list_logs().is_empty()));
}

#[tokio::test]
async fn reconnected_replica_keeps_reservations_of_unreplayed_logs() {
    let cluster = InProcessCluster::start_with_proxies(4, &build_window_policy(100, "day")).await;
    cluster.partition_all_replicas().await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 16).await, 16);
    cluster.proxies[0].set_fault(NetworkFault::Open);
    let replica = cluster.services[0].replica();
    wait_until("the replay", async || replica.get_store_status().state == "ok").await;
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 66);
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, 18);
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.get_total().await.calls, 100);
}

#[tokio::test]
async fn joining_replica_does_not_reduce_the_reservation_of_a_partitioned_one() {
    let mut cluster = ProcessCluster::start(2, &build_budget_policy(60)).await;
    cluster.partition_replica(1).await;
    let joined = cluster.add_replica(NetworkFault::Open, None);
    joined.wait_for_store_state("ok").await;
    assert_eq!(joined.count_grants(build_acquire_request("p"), 100).await, 48);
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, 12);
}

#[tokio::test]
async fn window_that_begins_in_a_partition_is_reserved_too() {
    let cluster = InProcessCluster::start_with_proxies(2, &build_window_policy(60, "day")).await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, 60);
    cluster.partition_replica(1).await;
    assert_eq!(count_grants_on(&cluster, 1, 100).await, 0);
    cluster.advance_to("2060-01-16T00:00:00Z");
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 48);
    assert_eq!(count_grants_on(&cluster, 1, 100).await, 12);
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.get_limit("spend").await.used, 60e6);
}

#[tokio::test]
async fn reservation_ttl_ends_grants_and_reservations_of_later_windows() {
    let policy = format!("redis.reservation_ttl = '2h'\n{}", build_window_policy(60, "day"));
    let cluster = InProcessCluster::start_with_proxies(2, &policy).await;
    cluster.partition_replica(1).await;
    cluster.clock.advance(Duration::from_mins(119));
    assert_eq!(count_grants_on(&cluster, 1, 5).await, 5);
    cluster.advance("2m");
    assert_eq!(get_denial_reason(&cluster, 1).await, Reason::Outage);
    // Redis cannot know how much of the reservation was spent before the TTL ended.
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 48);

    cluster.advance_to("2060-01-16T00:00:00Z");
    assert_eq!(count_grants_on(&cluster, 1, 100).await, 0);
    assert_eq!(count_grants_on(&cluster, 0, 100).await, 60);
}

//! A Redis that loses data is restored from the replicas' mirrors.

use quotakeeper_proto as pb;

use crate::support::{
    in_process_cluster::*,
    process_cluster::{ProcessCluster, build_budget_policy},
    proxy::{ACQUIRE_OPERATION, NetworkFault},
    redis::Redis,
    server_process::ServerProcess,
    wait::wait_until,
};

/// Spends $7 of $10 on three replicas, without waiting for their mirrors to synchronize.
async fn start_and_spend_seven_dollars() -> ProcessCluster {
    let cluster = ProcessCluster::start(3, &(build_budget_policy(1000) + "providers.q = {}")).await;
    cluster.replicas[0]
        .admin_client()
        .pause_provider(pb::PauseProviderRequest { provider: "q".into(), ..Default::default() })
        .await
        .unwrap();
    for (replica, calls) in cluster.replicas.iter().zip([400, 200, 100]) {
        assert_eq!(replica.count_grants(build_acquire_request("p"), calls).await, calls);
    }
    cluster
}

async fn assert_restored(cluster: &ProcessCluster) {
    for replica in &cluster.replicas {
        wait_until("the loss is reported", async || {
            replica.get_store_status().await.last_loss.is_some()
        })
        .await;
    }
    cluster.wait_until_synchronized().await;
    assert_eq!(cluster.replicas[1].get_total().await.cost_micros, 7_000_000);
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 500).await, 300);
    assert_eq!(cluster.count_grants(build_acquire_request("q"), 1).await, 0);
}

#[tokio::test]
async fn empty_redis_restart_does_not_reset_the_budget() {
    let mut cluster = start_and_spend_seven_dollars().await;
    cluster.redis.restart();
    assert_restored(&cluster).await;
}

#[tokio::test]
async fn flush_with_open_connections_is_detected_by_the_next_call() {
    let cluster = start_and_spend_seven_dollars().await;
    cluster.wait_until_synchronized().await;
    cluster.redis.query::<()>(&["FLUSHALL"]);
    let granted = cluster.count_grants(build_acquire_request("p"), 500).await;
    cluster.wait_until_synchronized().await;
    assert_eq!(granted + cluster.count_grants(build_acquire_request("p"), 500).await, 300);
}

#[tokio::test]
async fn evicted_keys_are_restored() {
    let cluster = start_and_spend_seven_dollars().await;
    let keys: Vec<String> = cluster.redis.query(&["KEYS", "*"]);
    // Evict every key with a TTL, as `volatile-*` may, and one without, as `allkeys-*` may.
    for key in keys
        .iter()
        .filter(|key| cluster.redis.query::<i64>(&["TTL", key]) > 0 || key.ends_with("balances"))
    {
        cluster.redis.query::<()>(&["DEL", key]);
    }
    assert_restored(&cluster).await;
}

#[tokio::test]
async fn key_evicted_during_a_restore_is_not_replaced_by_an_older_copy() {
    const BALANCES: &str = "{quotakeeper}:balances";
    for evicted_keys in [&[BALANCES][..], &[BALANCES, "{quotakeeper}:keys"]] {
        let cluster = ProcessCluster::start(2, &build_budget_policy(100)).await;
        let [current, outdated] = &cluster.replicas[..] else { unreachable!() };
        assert_eq!(outdated.count_grants(build_acquire_request("p"), 10).await, 10);
        cluster.partition_replica(1).await;
        assert_eq!(current.count_grants(build_acquire_request("p"), 30).await, 30);
        cluster.redis.query::<()>(&["DEL", BALANCES]);
        // The restore lasts until the partitioned replica has merged its mirror too.
        current.wait_for_log("restored Redis");
        cluster.redis.query::<()>(&[&["DEL"], evicted_keys].concat());
        cluster.reconnect_replicas().await;
        assert_eq!(current.get_first_limit().await.used, 400_000.0, "{evicted_keys:?}");
    }
}

#[tokio::test]
async fn counters_evicted_with_their_index_are_restored() {
    let cluster = start_and_spend_seven_dollars().await;
    cluster.wait_until_synchronized().await;
    cluster.redis.query::<()>(&["DEL", "{quotakeeper}:keys", "{quotakeeper}:balances"]);
    let granted = cluster.count_grants(build_acquire_request("p"), 500).await;
    cluster.wait_until_synchronized().await;
    assert_eq!(granted + cluster.count_grants(build_acquire_request("p"), 500).await, 300);
    let index_query = ["ZSCORE", "{quotakeeper}:keys", "{quotakeeper}:controls"];
    assert!(cluster.redis.query::<Option<String>>(&index_query).is_some());
}

#[tokio::test]
async fn stale_snapshot_is_updated_from_the_mirrors() {
    let mut cluster = ProcessCluster::start(
        3,
        &(build_budget_policy(1000) + "providers.q.limits.none = { quota = 0, per = 'day' }"),
    )
    .await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, 300);
    cluster.redis.query::<()>(&["SAVE"]);
    assert_eq!(cluster.replicas[2].count_grants(build_acquire_request("p"), 400).await, 400);
    cluster.redis.restart();
    assert_restored(&cluster).await;
}

#[tokio::test]
async fn stale_snapshot_does_not_reopen_released_slots() {
    let policy = "providers.p = { lease = '1h', limits.slots.concurrent = 10 }";
    let mut cluster = InProcessCluster::start_with_proxies(2, policy).await;
    let mut permits = Vec::new();
    for lease in ["1h"; 9].into_iter().chain(["1m"]) {
        let lease = parse_proto_duration(lease);
        let request = pb::AcquireTokenRequest { lease, ..build_acquire_request("p") };
        permits.push(cluster.acquire_permit(request).await);
    }
    cluster.redis.as_ref().unwrap().query::<()>(&["SAVE"]);
    let open_permit = permits.pop().unwrap();
    for permit in permits {
        cluster.record(build_record_request(&permit, pb::Outcome::Billed)).await.unwrap();
    }
    cluster.partition_all_replicas().await;
    cluster.redis.as_mut().unwrap().restart();
    cluster.reconnect_replicas().await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 20).await, 9);
    // The restored slot's record releases it even after its lease.
    cluster.advance("61s");
    cluster.record(build_record_request(&open_permit, pb::Outcome::Billed)).await.unwrap();
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 20).await, 1);
}

#[tokio::test]
async fn mirrors_restore_redis_after_every_process_was_down() {
    let mut cluster = start_and_spend_seven_dollars().await;
    cluster.wait_until_synchronized().await;
    cluster.replicas.iter_mut().for_each(ServerProcess::kill);
    cluster.redis.restart();
    cluster.replicas.iter_mut().for_each(ServerProcess::restart);
    assert_restored(&cluster).await;
}

#[tokio::test]
async fn flushed_scripts_are_reloaded_transparently() {
    let cluster = ProcessCluster::start(1, &build_budget_policy(100)).await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 60).await, 60);
    cluster.redis.query::<()>(&["SCRIPT", "FLUSH"]);
    let responses = cluster.replicas[0].acquire_many(build_acquire_request("p"), 60).await;
    assert_eq!(responses.iter().filter(|response| response.granted).count(), 40);
    assert!(responses.iter().all(|response| !response.degraded && response.error.is_none()));
}

#[tokio::test]
async fn every_window_key_has_a_ttl_despite_connection_failures() {
    let policy = "[providers.p.limits]
        minute = { quota = 100_000, per = 'minute' }
        day = { quota = 100_000, per = 'day' }
        slots.concurrent = 100_000";
    let cluster = ProcessCluster::start(1, policy).await;
    let (mut rng, mut client) = (fastrand::Rng::with_seed(1), cluster.replicas[0].quota_client());
    for call in 0..1000 {
        if call % 200 == 0 {
            cluster.wait_until_synchronized().await;
        }
        let faults = [
            NetworkFault::Cut,
            NetworkFault::LosesReplyTo(ACQUIRE_OPERATION),
            NetworkFault::Holds(ACQUIRE_OPERATION),
        ];
        cluster
            .set_network_fault(faults.get(rng.usize(..300)).copied().unwrap_or(NetworkFault::Open));
        assert!(
            client.acquire_token(build_acquire_request("p")).await.unwrap().into_inner().granted
        );
        cluster.set_network_fault(NetworkFault::Open);
    }
    cluster.wait_until_synchronized().await;
    assert_eq!(cluster.replicas[0].get_total().await.calls, 1000);
    let keys: Vec<String> = cluster.redis.query(&["KEYS", "*"]);
    let persistent_keys = keys.iter().filter(|key| cluster.redis.query::<i64>(&["TTL", key]) == -1);
    let mut persistent_keys: Vec<_> =
        persistent_keys.map(|key| key.trim_start_matches("{quotakeeper}:")).collect();
    // `baselines` exists only if a call was made while Redis listed a replica as unreachable, and
    // `samples` only if the calls took longer than the sampling interval.
    persistent_keys
        .retain(|key| !key.starts_with("ids") && !["baselines", "samples"].contains(key));
    persistent_keys.sort();
    assert_eq!(
        persistent_keys,
        ["changes", "changes:ledger", "concurrent", "keys", "meta", "replicas", "sizes", "zones"]
    );
}

#[tokio::test]
async fn spend_of_a_new_epoch_is_added_to_that_of_a_mirror_that_returns_later() {
    let mut cluster = ProcessCluster::start(2, &build_budget_policy(100)).await;
    cluster.replicas[0].send_signal("TERM");
    cluster.replicas[0].wait_for_exit();
    for _ in 0..2 {
        assert!(cluster.replicas[1].acquire(build_units_request("p", 50.0)).await.granted);
    }
    cluster.replicas[1].send_signal("TERM");
    cluster.replicas[1].wait_for_exit();
    cluster.redis.restart();

    cluster.replicas[0].restart();
    cluster.replicas[0].wait_for_store_state("ok").await;
    for _ in 0..10 {
        assert!(cluster.replicas[0].acquire(build_acquire_request("p")).await.granted);
    }
    cluster.replicas[1].restart();
    cluster.wait_until_synchronized().await;
    for replica in &cluster.replicas {
        let total = replica.get_total().await;
        assert_eq!((total.calls, total.cost_micros), (12, 1_100_000));
        assert_eq!(replica.get_first_limit().await.used, 1_100_000.0);
    }
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 100).await, 0);
}

#[tokio::test]
async fn reservation_of_a_partitioned_replica_survives_an_empty_restart() {
    // A restore waits four timeouts for the mirror of an unreachable replica.
    let mut cluster = ProcessCluster::start_with_redis(
        Redis::start(),
        2,
        &build_budget_policy(60),
        "timeout = '1s'",
    );
    cluster.wait_until_synchronized().await;
    cluster.partition_replica(1).await;
    cluster.redis.restart();
    let [connected, partitioned] = &cluster.replicas[..] else { unreachable!() };
    wait_until("Redis is restored", async || {
        let store = connected.get_store_status().await;
        store.state == "ok" && store.last_loss.is_some()
    })
    .await;
    assert_eq!(connected.count_grants(build_acquire_request("p"), 100).await, 48);
    assert_eq!(partitioned.count_grants(build_acquire_request("p"), 100).await, 12);
    cluster.reconnect_replicas().await;
    assert_eq!(connected.get_total().await.calls, 60);
}

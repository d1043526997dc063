//! When Redis stalls or dies, every call is answered promptly and each grant is counted once.

use std::{cell::Cell, collections::HashSet, time::Duration};

use quotakeeper_proto as pb;

use crate::support::{
    in_process_cluster::*,
    load_generator::{LoadGenerator, Workload},
    process_cluster::{ProcessCluster, build_budget_policy, wait_until_synchronized},
    proxy::{ACQUIRE_OPERATION, NetworkFault},
    redis::Redis,
    wait::{WAIT_TIMEOUT, wait_until},
};

/// Tokio's clock is paused, so a call that waits for any timer beyond the ones advanced here fails.
#[tokio::test]
async fn call_in_flight_waits_one_timeout_and_later_calls_do_not_wait() {
    let cluster = InProcessCluster::start(Backend::Redis, &build_budget_policy(1000)).await;
    cluster.acquire_permit(build_acquire_request("p")).await;
    cluster.redis.as_ref().unwrap().send_signal("STOP");
    // A paused clock advances by itself when the runtime is idle, unless a blocking task runs.
    // This one ends before the replica's heartbeat, which is on the real clock, can time out.
    let (_sender, receiver) = std::sync::mpsc::channel::<()>();
    let watchdog = tokio::task::spawn_blocking(move || receiver.recv_timeout(REDIS_TIMEOUT / 2));
    tokio::time::pause();

    let service = cluster.services[0].clone();
    let in_flight = tokio::spawn(async move { service.acquire(build_acquire_request("p")).await });
    for step in [Duration::ZERO, REDIS_TIMEOUT - Duration::from_millis(1)] {
        tokio::time::advance(step).await;
        // The batcher runs on this thread, so yielding lets it send the batch and check its timer.
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
        assert!(!in_flight.is_finished(), "the call did not wait for Redis");
    }
    tokio::time::advance(Duration::from_millis(2)).await;
    let timed_out_at = tokio::time::Instant::now();

    let mut responses = vec![in_flight.await.unwrap().unwrap()];
    for _ in 0..20 {
        responses.push(cluster.acquire(build_acquire_request("p")).await);
    }
    assert!(responses.iter().all(|response| response.granted && response.degraded));
    assert_eq!(timed_out_at.elapsed(), Duration::ZERO);
    assert!(!watchdog.is_finished(), "a call waited for Redis on another thread");
}

/// Runs eight callers, each of whose calls must be granted within `call_timeout`. Redis fails in
/// `inject_fault`, and returns in `repair_fault`. Returns the grants, and those that were degraded.
async fn run_callers_through_outage(
    cluster: &mut ProcessCluster,
    call_timeout: Duration,
    inject_fault: impl FnOnce(&mut Redis),
    repair_fault: impl FnOnce(&mut Redis),
) -> (i64, i64) {
    cluster.wait_until_synchronized().await;
    let ProcessCluster { replicas, redis, .. } = cluster;
    let (grant_count, degraded_count, is_done) = (Cell::new(0), Cell::new(0), Cell::new(false));
    let callers = replicas.iter().cycle().take(8).map(async |replica| {
        let mut client = replica.quota_client();
        while !is_done.get() {
            let call = client.acquire_token(build_acquire_request("p"));
            let response =
                tokio::time::timeout(call_timeout, call).await.unwrap().unwrap().into_inner();
            assert!(response.granted, "{response:?}");
            grant_count.update(|count| count + 1);
            degraded_count.update(|count| count + i64::from(response.degraded));
        }
    });
    let faults = async {
        wait_until("calls are granted", async || grant_count.get() > 100).await;
        inject_fault(redis);
        let target_count = degraded_count.get() + 200;
        wait_until("calls are answered without Redis", async || {
            degraded_count.get() > target_count
        })
        .await;
        repair_fault(redis);
        wait_until_synchronized(replicas).await;
        is_done.set(true);
    };
    tokio::join!(futures_util::future::join_all(callers), faults);
    cluster.wait_until_synchronized().await;
    (grant_count.get(), degraded_count.get())
}

#[tokio::test]
async fn unresponsive_redis_fails_no_call_and_each_grant_counts_once() {
    let policy = build_budget_policy(10_000_000);
    let mut cluster =
        ProcessCluster::start_with_redis(Redis::start(), 2, &policy, "timeout = '500ms'");
    let counts = run_callers_through_outage(
        &mut cluster,
        WAIT_TIMEOUT,
        |redis| redis.send_signal("STOP"),
        |redis| redis.send_signal("CONT"),
    )
    .await;
    let total = cluster.replicas[0].get_total().await;
    assert_eq!((total.calls, total.degraded_calls), counts);
}

/// A call that waited for `redis.timeout` would exceed its own timeout.
#[tokio::test]
async fn killed_redis_stalls_no_caller_and_each_grant_counts_once() {
    let redis = Redis::start_with(&["--appendonly", "yes", "--appendfsync", "no"]);
    let policy = build_budget_policy(10_000_000);
    let mut cluster = ProcessCluster::start_with_redis(redis, 3, &policy, "timeout = '1m'");
    let counts = run_callers_through_outage(
        &mut cluster,
        Duration::from_secs(30),
        Redis::kill,
        Redis::restart,
    )
    .await;
    let total = cluster.replicas[0].get_total().await;
    assert_eq!((total.calls, total.degraded_calls), counts);
}

#[tokio::test]
async fn replica_rejoins_a_slow_redis_under_load() {
    let cluster = ProcessCluster::start_with_redis(
        Redis::start(),
        1,
        "providers.open.price.amount = 1",
        "timeout = '2s'",
    );
    let replica = &cluster.replicas[0];
    cluster.wait_until_synchronized().await;
    cluster.set_network_fault(NetworkFault::Cut);
    let logged = cluster.count_grants(build_acquire_request("open"), 1000).await as i64;
    let workload = Workload { open: "open".into(), limited: None };
    let callers = LoadGenerator::start(&[replica.open_channel()], workload, 1);
    wait_until("the log grows", async || replica.get_store_status().await.backlog > 1200).await;
    cluster.set_network_fault(NetworkFault::Slow);
    let select = pb::SelectProviderRequest { provider: "open".into(), ..Default::default() };
    wait_until("Redis decides again", async || {
        !replica.quota_client().select_provider(select.clone()).await.unwrap().get_ref().degraded
    })
    .await;
    let record = callers.finish().await.open;

    cluster.wait_until_synchronized().await;
    let (total, units) = (replica.get_total().await, logged + record.units.min);
    assert_eq!(
        (total.calls, total.units, total.cost_micros),
        (logged + record.calls.min, units as f64, units * 1_000_000)
    );
    assert!(replica.list_logs().is_empty());
}

#[tokio::test]
async fn outages_leave_no_keys_behind_once_their_logs_are_replayed() {
    let policy = format!("server.threads = 1\n{}", build_budget_policy(1000));
    let cluster = ProcessCluster::start(2, &policy).await;
    let list_keys = |pattern| cluster.redis.query::<Vec<String>>(&["KEYS", pattern]);
    // The usage sampler becomes one more writer after 30 s, whose batches have no grants.
    let has_grants = |key: &String| {
        let grants = cluster.redis.query::<Option<Vec<u8>>>(&["HGET", key, "grants"]);
        grants.is_some_and(|grants| !grants.is_empty())
    };
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 1).await, 2);
    let mut fenced_keys = HashSet::new();
    for _ in 0..5 {
        cluster.set_network_fault(NetworkFault::LosesReplyTo(ACQUIRE_OPERATION));
        assert_eq!(cluster.count_grants(build_acquire_request("p"), 1).await, 2);
        fenced_keys.extend(list_keys("{quotakeeper}:lane:*").into_iter().filter(has_grants));
        cluster.reconnect_replicas().await;
    }
    assert!(!fenced_keys.is_empty());
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 1).await, 2);
    wait_until("the keys of the outages are removed", async || {
        list_keys("{quotakeeper}:log:*").is_empty()
            && !list_keys("{quotakeeper}:lane:*").iter().any(|key| fenced_keys.contains(key))
    })
    .await;
    assert_eq!(cluster.replicas[0].get_total().await.calls, 14);
}

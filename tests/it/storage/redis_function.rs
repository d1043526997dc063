//! How the Redis functions are loaded, and that their caches change no decision.

use std::path::Path;

use quotakeeper::{
    config::Config,
    service::{Clock, Replica},
};
use quotakeeper_proto as pb;
use redis::FromRedisValue;

use crate::support::{
    in_process_cluster::*, process_cluster::build_budget_policy, redis::Redis, wait::wait_until,
};

async fn start_cluster(redis: Redis, policy: &str) -> InProcessCluster {
    InProcessCluster::start_with_redis(Some(redis), 1, Clock::manual(parse_time(NOON)), policy)
        .await
}

/// Returns the number after `name` in Redis's `INFO`, or 0.
fn get_info_number(cluster: &InProcessCluster, name: &str) -> u64 {
    let info: String = cluster.redis.as_ref().unwrap().query(&["INFO", "everything"]);
    let after = info.split_once(name).map_or("0", |(_, after)| after);
    after.split(|char: char| !char.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn flushed_function_is_reloaded_transparently() {
    let cluster = InProcessCluster::start(Backend::Redis, &build_budget_policy(100)).await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 60).await, 60);
    cluster.redis.as_ref().unwrap().query::<()>(&["FUNCTION", "FLUSH"]);
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 60).await, 40);
    wait_until("both functions are loaded", async || {
        get_info_number(&cluster, "number_of_functions:") == 2
    })
    .await;
    assert_eq!(cluster.get_total().await.degraded_calls, 0);
}

#[tokio::test]
async fn redis_that_rejects_functions_runs_scripts() {
    let user = ["--user", "default", "on", "nopass", "~*", "&*", "+@all"];
    let restrictions = [
        [&user[..], &["-fcall"]].concat(),
        [&user[..], &["-function"]].concat(),
        vec!["--rename-command", "FCALL", ""],
        vec!["--rename-command", "FUNCTION", ""],
    ];
    for arguments in restrictions {
        let cluster = start_cluster(Redis::start_with(&arguments), &build_budget_policy(100)).await;
        assert_eq!(cluster.count_grants(build_acquire_request("p"), 60).await, 60, "{arguments:?}");
        assert_eq!(cluster.count_grants(build_acquire_request("p"), 60).await, 40, "{arguments:?}");
        let total = cluster.get_total().await;
        assert_eq!((total.calls, total.degraded_calls), (100, 0), "{arguments:?}");
        assert_eq!(get_info_number(&cluster, "number_of_functions:"), 0, "{arguments:?}");
    }
}

#[tokio::test]
async fn revoked_fcall_permission_falls_back_to_scripts() {
    let cluster = InProcessCluster::start(Backend::Redis, &build_budget_policy(100)).await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 60).await, 60);
    cluster.redis.as_ref().unwrap().query::<()>(&["ACL", "SETUSER", "default", "-fcall"]);
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 60).await, 40);
    assert_eq!(cluster.get_total().await.degraded_calls, 0);
}

#[tokio::test]
async fn heartbeat_reads_the_run_id_once_the_acl_allows_info() {
    let user = ["--user", "default", "on", "nopass", "~*", "&*", "+@all", "-info"];
    let cluster = start_cluster(Redis::start_with(&user), &build_budget_policy(1)).await;
    let redis = cluster.redis.as_ref().unwrap();
    let get_run_id = || redis.query::<Option<String>>(&["HGET", "{quotakeeper}:meta", "server"]);
    cluster.acquire_permit(build_acquire_request("p")).await;
    assert_eq!(get_run_id(), None);
    redis.query::<()>(&["ACL", "SETUSER", "default", "+info"]);
    wait_until("a heartbeat stores the run id", async || get_run_id().is_some()).await;
    let info: String = redis.query(&["INFO", "server"]);
    assert!(info.contains(&format!("\nrun_id:{}\r", get_run_id().unwrap())), "{info}");
}

#[tokio::test]
async fn namespaces_that_share_the_function_keep_their_own_counts() {
    let cluster = InProcessCluster::start(Backend::Redis, &build_budget_policy(3)).await;
    let mut config = cluster.build_config(1, &build_budget_policy(5));
    if let quotakeeper::config::StoreSettings::Redis(redis) = &mut config.store {
        redis.namespace = "other".to_owned();
    }
    let replica = Replica::start(&config, cluster.clock.clone()).await.unwrap();
    let services = [cluster.services[0].clone(), replica.create_service()];
    let mut granted = [0, 0];
    for _ in 0..8 {
        let request = build_acquire_request("p");
        for (service, granted) in services.iter().zip(&mut granted) {
            let response = service.acquire(request.clone()).await.unwrap();
            assert!(!response.degraded);
            *granted += u32::from(response.granted);
        }
    }
    assert_eq!(granted, [3, 5]);
    replica.shutdown().await;
}

#[tokio::test]
async fn failed_batch_leaves_no_state_for_the_next() {
    let policy = build_budget_policy(3) + "providers.bad.limits.all = { rolling = 5, per = '1h' }";
    let cluster = InProcessCluster::start(Backend::Redis, &policy).await;
    cluster.acquire_permit(build_acquire_request("p")).await;
    cluster.redis.as_ref().unwrap().query::<()>(&["SET", "{quotakeeper}:rolling", "not a hash"]);
    let requests =
        vec![build_acquire_request("p"), build_acquire_request("p"), build_acquire_request("bad")];
    let batch = pb::BatchAcquireTokensRequest { requests };
    assert!(cluster.services[0].acquire_batch(batch).await.is_err());
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 5).await, 2);
    assert_eq!(cluster.get_total().await.calls, 3);
}

#[tokio::test]
async fn retained_rows_are_not_used_after_a_script_has_written() {
    let cluster = InProcessCluster::start(Backend::Redis, &build_budget_policy(10)).await;
    let redis = cluster.redis.as_ref().unwrap();
    redis.query::<()>(&["ACL", "SETUSER", "scripts", "on", ">secret", "~*", "+@all", "-fcall"]);
    let (port, policy) = (redis.port, build_budget_policy(10));
    let text = format!(
        "redis.url = 'redis://scripts:secret@127.0.0.1:{port}'
         redis.timeout = '{REDIS_TIMEOUT:?}'
         {policy}"
    );
    let mut config = Config::parse(&text, Path::new("test.toml"), &|_| None).unwrap();
    config.server.data_dir = cluster.build_config(1, &policy).server.data_dir;
    let replica = Replica::start(&config, cluster.clock.clone()).await.unwrap();
    let services = [cluster.services[0].clone(), replica.create_service()];
    let mut granted = Vec::new();
    for index in 0..12 {
        let response = services[index / 2 % 2].acquire(build_acquire_request("p")).await.unwrap();
        granted.push(response.granted && !response.degraded);
    }
    assert_eq!(granted, [&[true; 10][..], &[false; 2]].concat());
    assert_eq!(cluster.get_total().await.calls, 10);
    replica.shutdown().await;
}

#[tokio::test]
async fn each_write_after_a_report_reaches_the_other_replica() {
    let clock = Clock::manual(parse_time(NOON));
    let cluster =
        InProcessCluster::start_many(Backend::Redis, 2, clock, &build_budget_policy(100)).await;
    for call_count in (2..=10).step_by(2) {
        for _ in 0..2 {
            assert!(cluster.services[1].acquire(build_acquire_request("p")).await.unwrap().granted);
        }
        assert_eq!(cluster.get_total().await.calls, call_count);
    }
}

async fn count_batch_grants(
    cluster: &InProcessCluster,
    requests: impl Iterator<Item = pb::AcquireTokenRequest>,
) -> usize {
    let batch = pb::BatchAcquireTokensRequest { requests: requests.collect() };
    let results = cluster.services[0].acquire_batch(batch).await.unwrap().results;
    results.iter().filter(|result| result.granted).count()
}

/// Allows 4 MiB for `decide`, and 2 MiB for the heartbeat's library, because Lua lets garbage grow
/// to the size of the live memory.
fn assert_memory_is_bounded(cluster: &InProcessCluster) {
    let bytes = get_info_number(cluster, "used_memory_vm_functions:");
    assert!((1..6 << 20).contains(&bytes), "the functions take {bytes} bytes");
}

#[tokio::test]
async fn policy_cache_is_bounded() {
    let limit = "limits.minute = { quota = 1, per = 'minute' }";
    let policy: String = (0..20).map(|n| format!("providers.p{n}.{limit}\n")).collect();
    let cluster = InProcessCluster::start(Backend::Redis, &policy).await;
    // Each minute has its own policy snapshots.
    for _ in 0..200 {
        assert_eq!(
            count_batch_grants(
                &cluster,
                (0..40).map(|n| build_acquire_request(&format!("p{}", n % 20)))
            )
            .await,
            20
        );
        cluster.advance("1m");
    }
    assert_memory_is_bounded(&cluster);
}

#[tokio::test]
async fn function_retains_no_batch_state() {
    let limits = "limits = { day = { quota = 1000, per = 'day' }, slots.concurrent = 1000 }";
    let policy: String = (0..20).map(|n| format!("providers.p{n}.{limits}\n")).collect();
    let cluster = InProcessCluster::start(Backend::Redis, &policy).await;
    for provider in (0..20).map(|n| format!("p{n}")) {
        let requests = (0..1000).map(|n| build_consumer_request(&provider, &format!("c{n}")));
        assert_eq!(count_batch_grants(&cluster, requests).await, 1000);
        assert_memory_is_bounded(&cluster);
    }
}

#[tokio::test]
async fn namespace_cache_is_bounded() {
    let cluster = InProcessCluster::start(Backend::Redis, &build_budget_policy(1)).await;
    cluster.acquire_permit(build_acquire_request("p")).await;
    let redis = cluster.redis.as_ref().unwrap();
    // A batch of no operations, from a sender that is an empty table.
    let input = b"\xa0\x01\xa0\xa0\x00\x00\x00\x80\xc0\xc0\xc2\x90\x90\x90\x90";
    let [library]: [Vec<redis::Value>; 1] =
        redis.query(&["FUNCTION", "LIST", "LIBRARYNAME", "quotakeeper_decide_*"]);
    let name = library.iter().filter_map(|value| String::from_redis_value_ref(value).ok());
    let name = name.into_iter().find(|text| text.starts_with("quotakeeper_")).unwrap();
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    for meta in (0..1000).map(|n| format!("{{n{n}}}:meta")) {
        let mut call = redis::cmd("FCALL");
        let reply = call.arg(&name).arg(1).arg(meta).arg(input).query(&mut connection);
        assert_eq!(reply, Ok(["lost".to_owned(), String::new()]));
    }
    assert_memory_is_bounded(&cluster);
}

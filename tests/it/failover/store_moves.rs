//! A deployment moves between the two stores through a backup, and shares no namespace.

use std::fs;

use quotakeeper::service::Replica;
use quotakeeper_proto as pb;

use crate::support::{
    in_process_cluster::*,
    process_cluster::{ProcessCluster, build_budget_policy},
    redis::Redis,
    server_process::{ServerProcess, build_command, build_serve_command},
};

#[tokio::test]
async fn a_backup_moves_the_embedded_store_to_redis_and_back() {
    let policy =
        build_budget_policy(100) + "providers.p2.limits.month = { rolling = 5, per = '30d' }\n";
    let embedded = ServerProcess::start(&format!("store = 'embedded'\n{policy}"));
    assert_eq!(
        embedded.count_grants(build_acquire_request("p"), 70).await
            + embedded.count_grants(build_acquire_request("p2"), 3).await,
        73
    );
    let adjust = pb::AdjustSpendRequest {
        provider: "p".into(),
        calls: 1,
        units: Some(0.0),
        reason: "by hand".into(),
        ..Default::default()
    };
    embedded.admin_client().adjust_spend(adjust).await.unwrap();
    let backup = embedded.directory().join("backup.jsonl");
    assert!(embedded.run_cli(&["export", "backup.jsonl"]).status.success());
    let import = |replica: &ServerProcess, flags: &[&str]| {
        replica.run_cli(&[&["import", backup.to_str().unwrap()], flags].concat())
    };

    let cluster = ProcessCluster::start_with_redis(
        Redis::start(),
        1,
        &policy,
        "timeout = '10s'\nnamespace = 'moved'",
    );
    let moved = &cluster.replicas[0];
    cluster.wait_until_synchronized().await;
    assert!(import(moved, &[]).status.success() && import(moved, &[]).status.success());
    assert_eq!(moved.get_ledger("").await.rows, embedded.get_ledger("").await.rows);
    assert_eq!(
        moved
            .admin_client()
            .list_audit(pb::ListAuditRequest::default())
            .await
            .unwrap()
            .into_inner()
            .entries
            .len(),
        1
    );
    assert_eq!(
        (
            moved.count_grants(build_acquire_request("p"), 50).await,
            moved.count_grants(build_acquire_request("p2"), 50).await
        ),
        (30, 2)
    );

    // The store has newer spend, so the old backup is rejected, or merged without effect.
    assert!(String::from_utf8_lossy(&import(moved, &[]).stderr).contains("--merge"));
    assert!(import(moved, &["--merge"]).status.success());
    assert_eq!(moved.get_total().await.calls, 106);

    let text = String::from_utf8(moved.run_cli(&["export"]).stdout).unwrap();
    let directory = tempfile::tempdir().unwrap();
    fs::copy(embedded.config_path(), directory.path().join("quotakeeper.toml")).unwrap();
    let import_text = |text: &str| {
        fs::write(&backup, text).unwrap();
        build_command(directory.path()).arg("import").arg(&backup).output().unwrap()
    };
    let truncated = import_text(text.trim_end().rsplit_once('\n').unwrap().0);
    assert!(String::from_utf8_lossy(&truncated.stderr).contains("cut short"));
    assert!(import_text(&text).status.success());
    assert_eq!(
        ServerProcess::start_in(directory, &[]).get_ledger("").await.rows,
        moved.get_ledger("").await.rows
    );
}

#[tokio::test]
async fn replica_moved_to_redis_without_an_import_does_not_start() {
    let (redis, policy) = (Redis::start(), build_budget_policy(100));
    let mut replica = ServerProcess::start(&format!("store = 'embedded'\n{policy}"));
    assert_eq!(replica.count_grants(build_acquire_request("p"), 70).await, 70);
    for (file, is_written) in [("backup", true), ("backup", true), ("quotakeeper.toml", false)] {
        assert_eq!(replica.run_cli(&["export", file]).status.success(), is_written, "{file}");
    }
    replica.kill();
    let on_redis = format!("redis = {{ url = '{}', timeout = '10s' }}\n{policy}", redis.url());
    fs::write(replica.config_path(), on_redis).unwrap();
    let output = build_serve_command(replica.directory()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("has spend that Redis lacks"));

    assert!(replica.run_cli(&["import", "backup"]).status.success());
    replica.restart();
    assert_eq!(replica.count_grants(build_acquire_request("p"), 50).await, 30);
}

on_both_backends! {
    async fn deployment_in_another_currency_does_not_start(backend) {
        let policy = "providers.p.price.amount = 1";
        let cluster = InProcessCluster::start(backend, policy).await;
        cluster.acquire_permit(build_acquire_request("p")).await;
        // Only the data directory of the first replica holds the embedded store.
        let index = usize::from(backend == Backend::Redis);
        cluster.services[0].replica().shutdown().await;
        let config = cluster.build_config(index, &format!("currency = 'JPY'\n{policy}"));
        let error = Replica::start(&config, cluster.clock.clone()).await.err().unwrap();
        let message = format!("{error:#}");
        assert!(message.contains("USD") && message.contains("JPY"), "{message}");
    }
}

#[tokio::test]
async fn backup_with_open_slots_in_a_partition_can_be_imported() {
    let policy = "providers.p.limits.slots.concurrent = 10";
    let cluster = ProcessCluster::start_with_one_partitioned(policy).await;
    let replica = &cluster.replicas[0];
    assert!(replica.acquire(build_acquire_request("p")).await.granted);
    let exists = ["EXISTS", "{quotakeeper}:concurrent", "{quotakeeper}:baselines"];
    assert_eq!(cluster.redis.query::<u32>(&exists), 2);
    for command in ["export", "import"] {
        let output = replica.run_cli(&[command, "backup.jsonl"]);
        assert!(output.status.success(), "{output:?}");
    }
}

//! `import --merge` adds the spend of another deployment to a store.

use quotakeeper_proto as pb;

use crate::support::{
    in_process_cluster::*,
    process_cluster::{ProcessCluster, build_budget_policy},
    proxy::NetworkFault,
    server_process::ServerProcess,
};

fn start_embedded(policy: &str) -> ServerProcess {
    ServerProcess::start(&format!("store = 'embedded'\n{policy}"))
}

/// Returns the standard error of the import.
fn merge_store(source: &ServerProcess, target: &ServerProcess) -> String {
    let path = source.directory().join("backup.jsonl");
    let path = path.to_str().unwrap();
    let outputs = [source.run_cli(&["export", path]), target.run_cli(&["import", "--merge", path])];
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    String::from_utf8_lossy(&outputs[1].stderr).into()
}

async fn acquire_units(replica: &ServerProcess, units: f64) {
    assert!(replica.acquire(build_units_request("p", units)).await.granted);
}

#[tokio::test]
async fn permit_refunded_on_two_merged_deployments_is_refunded_once() {
    let policy = build_budget_policy(100);
    let clusters =
        [ProcessCluster::start(1, &policy).await, ProcessCluster::start(1, &policy).await];
    let [own, other] = clusters.each_ref().map(|cluster| &cluster.replicas[0]);
    assert_eq!(own.count_grants(build_acquire_request("p"), 10).await, 10);
    let grants = other.acquire_many(build_acquire_request("p"), 7).await;
    merge_store(other, own);
    for replica in [own, other] {
        replica.record(build_record_request(&grants[0].permit, pb::Outcome::NotSent)).await;
    }
    assert_eq!(own.get_total().await.calls, 17);
    merge_store(other, own);
    assert_eq!((own.get_total().await.calls, own.get_first_limit().await.used), (16, 160_000.0));
}

#[tokio::test]
async fn merged_backup_adds_to_rolling_usage_and_ends_no_pause() {
    let policy = "providers = { p.limits.hour = { rolling = 60, per = '1h' }, q = {} }";
    let other = start_embedded(policy);
    for _ in 0..5 {
        assert!(other.acquire(build_acquire_request("p")).await.granted);
    }
    for command in ["pause", "resume"] {
        assert!(other.run_cli(&[command, "q"]).status.success());
    }
    let cluster = ProcessCluster::start(1, policy).await;
    let replica = &cluster.replicas[0];
    assert!(replica.acquire(build_units_request("p", 50.0)).await.granted);
    assert!(replica.run_cli(&["pause", "q"]).status.success());
    for _ in 0..2 {
        merge_store(&other, replica);
    }
    assert_eq!(replica.count_grants(build_acquire_request("p"), 20).await, 5);
    assert!(!replica.acquire(build_acquire_request("q")).await.granted);
}

#[tokio::test]
async fn later_backup_adds_only_its_new_rolling_usage() {
    let policy = "providers.p.limits.month = { rolling = 500, per = '30d' }";
    let (other, cluster) = (start_embedded(policy), ProcessCluster::start(1, policy).await);
    let own = &cluster.replicas[0];
    for (other_units, own_units, expected) in
        [(25.0, 1.0, 26.0), (10.0, 2.0, 38.0), (4.0, 8.0, 50.0)]
    {
        acquire_units(&other, other_units).await;
        merge_store(&other, own);
        acquire_units(own, own_units).await;
        merge_store(&other, own);
        assert_eq!(own.get_first_limit().await.used, expected);
    }
}

#[tokio::test]
async fn merged_calls_are_priced_at_the_tiers_of_both_deployments() {
    for (first_price, second_price, expected_costs) in [(0, 2, [40, 60, 68]), (2, 1, [80, 90, 94])]
    {
        let policy = format!(
            "[providers.p]
            limits.balance = {{ budget = 1000, per = 'ever' }}
            price.per = 'month'
            price.tiers = [{{ up_to = 30, amount = {first_price} }}, {{ amount = {second_price} }}]"
        );
        let clusters =
            [ProcessCluster::start(1, &policy).await, ProcessCluster::start(1, &policy).await];
        let [own, other] = clusters.each_ref().map(|cluster| &cluster.replicas[0]);
        let check_cost = async |replica: &ServerProcess, expected: i32| {
            assert_eq!(replica.get_total().await.cost_micros, i64::from(expected) * 1_000_000);
            assert_eq!(replica.get_first_limit().await.used, f64::from(expected) * 1e6);
        };
        acquire_units(own, 25.0).await;
        for (units, expected) in [25.0, 10.0].into_iter().zip(expected_costs) {
            acquire_units(other, units).await;
            for _ in 0..2 {
                merge_store(other, own);
                check_cost(own, expected).await;
            }
        }
        acquire_units(own, 4.0).await;
        merge_store(own, other);
        for replica in [own, other] {
            check_cost(replica, expected_costs[2]).await;
        }
    }
}

#[tokio::test]
async fn import_lowers_the_reachable_reservations_and_warns_of_the_others() {
    let policy = build_budget_policy(300);
    let (other, cluster) = (start_embedded(&policy), ProcessCluster::start(3, &policy).await);
    acquire_units(&other, 300.0).await;
    cluster.partition_replica(2).await;
    let stderr = merge_store(&other, &cluster.replicas[0]);
    cluster.set_network_fault(NetworkFault::Cut);
    let expected = format!(
        "warning: the limit `cents` of `provider:p` can still be exceeded by up to 0.3999 USD, \
         because these unreachable replicas keep their reservations: {}\n",
        cluster.replicas[2].get_replica_id().await
    );
    assert_eq!(stderr, expected);
    for (replica, expected_count) in cluster.replicas.iter().zip([0, 0, 39]) {
        assert_eq!(replica.count_grants(build_acquire_request("p"), 100).await, expected_count);
    }
}

#[tokio::test]
async fn import_lowers_the_reservations_of_a_job_budget() {
    let policy = "providers.p.price.amount = 1";
    let (other, cluster) = (start_embedded(policy), ProcessCluster::start(2, policy).await);
    let request = pb::AcquireTokenRequest {
        job: "night run".into(),
        job_budget_micros: Some(100_000_000),
        ..build_acquire_request("p")
    };
    assert_eq!(other.count_grants(request.clone(), 94).await, 94);
    assert_eq!(cluster.replicas[0].count_grants(request.clone(), 1).await, 1);
    assert_eq!(merge_store(&other, &cluster.replicas[0]), "");
    cluster.set_network_fault(NetworkFault::Cut);
    let mut grant_count = 0;
    for replica in &cluster.replicas {
        grant_count += replica.count_grants(request.clone(), 50).await;
    }
    assert!(grant_count <= 5, "{grant_count}");
}

#[tokio::test]
async fn deployments_that_merge_each_other_count_each_call_once() {
    for (tiers, expected_cost) in
        [("amount = 5 }, { amount = 1", 120), ("amount = 0 }, { amount = 2", 40)]
    {
        let policy = format!(
            "[providers.p]
            limits.month = {{ rolling = 500, per = '30d' }}
            price = {{ per = 'month', tiers = [{{ up_to = 20, {tiers} }}] }}"
        );
        let clusters =
            [ProcessCluster::start(1, &policy).await, ProcessCluster::start(1, &policy).await];
        let replicas @ [own, other] = clusters.each_ref().map(|cluster| &cluster.replicas[0]);
        let mut permits = Vec::new();
        for replica in replicas {
            permits.push(replica.acquire(build_units_request("p", 20.0)).await.permit);
            assert!(replica.run_cli(&["export", "first.jsonl"]).status.success());
        }
        for (source, target) in [(own, other), (other, own)] {
            let path = source.directory().join("first.jsonl");
            assert!(
                target.run_cli(&["import", "--merge", path.to_str().unwrap()]).status.success()
            );
        }
        for (source, target) in [(other, own), (own, other)] {
            merge_store(source, target);
            assert_eq!(target.get_total().await.cost_micros, expected_cost * 1_000_000);
            assert_eq!(target.get_first_limit().await.used, 40.0);
        }
        other.record(build_record_request(&permits[1], pb::Outcome::NotSent)).await;
        merge_store(other, own);
        assert_eq!(own.get_first_limit().await.used, 20.0);
    }
}

#[tokio::test]
async fn hourly_budget_is_charged_for_the_repricing() {
    let policy = "[providers.p]
        limits.hour = { budget = 50, per = 'hour' }
        price = { per = 'month', tiers = [{ up_to = 20, amount = 0 }, { amount = 2 }] }";
    let (other, cluster) = (start_embedded(policy), ProcessCluster::start(1, policy).await);
    let own = &cluster.replicas[0];
    acquire_units(&other, 20.0).await;
    acquire_units(own, 20.0).await;
    merge_store(&other, own);
    assert_eq!(own.count_grants(build_acquire_request("p"), 30).await, 5);
}

#[tokio::test]
async fn calls_that_a_backup_has_dated_in_another_zone_count_in_the_day() {
    let build_policy = |zone| {
        format!(
            "providers.p = {{ timezone = '{zone}', limits.day = {{ quota = 100, per = 'day' }} }}"
        )
    };
    // These two zones never have the same date.
    let other = start_embedded(&build_policy("Pacific/Pago_Pago"));
    let cluster = ProcessCluster::start(1, &build_policy("Pacific/Kiritimati")).await;
    let own = &cluster.replicas[0];
    acquire_units(&other, 30.0).await;
    acquire_units(own, 20.0).await;
    merge_store(&other, own);
    assert_eq!(own.get_first_limit().await.used, 50.0);
}

//! Without Redis a replica applies the same rules, and Redis later books its calls in their days.

use quotakeeper::service::Error;
use quotakeeper_proto::{self as pb, Outcome, Reason};

use crate::support::{
    in_process_cluster::*,
    process_cluster::{ProcessCluster, build_budget_policy},
    proxy::NetworkFault,
};

#[tokio::test]
async fn routes_pauses_prices_and_on_outage_apply_without_redis() {
    let policy = "providers.paused = {}
        providers.closed.on_outage = 'deny'
        providers.open = { on_outage = 'allow', price.amount = 2, limits.day = { quota = 1, per = 'day' } }
        routes.r.providers = ['paused', 'closed', 'open']";
    let cluster = InProcessCluster::start_with_proxies(2, policy).await;
    let pause = pb::PauseProviderRequest { provider: "paused".into(), ..Default::default() };
    cluster.services[1].pause_provider(pause, "ops").await.unwrap();
    cluster.partition_all_replicas().await;
    let granted = cluster.acquire(build_route_request("r")).await;
    assert_eq!(
        (&*granted.provider, granted.cost_micros, granted.degraded),
        ("open", 2_000_000, true)
    );
    assert!(granted.denials.iter().map(pb::Denial::reason).eq([Reason::Paused, Reason::Outage]));
    assert_eq!(cluster.count_grants(build_acquire_request("open"), 50).await, 50);
    let resume = cluster.services[0].resume_provider(
        pb::ResumeProviderRequest { provider: "paused".into(), ..Default::default() },
        "ops",
    );
    assert!(matches!(resume.await, Err(Error::Unavailable(_))));
}

#[tokio::test]
async fn denials_status_and_reports_are_marked_as_degraded() {
    let policy =
        build_budget_policy(100) + "providers.spent.limits.all = { quota = 3, per = 'ever' }";
    let cluster = InProcessCluster::start_with_proxies(2, &policy).await;
    assert_eq!(cluster.count_grants(build_acquire_request("spent"), 5).await, 3);
    cluster.partition_all_replicas().await;
    assert_eq!(cluster.count_grants_on(0, build_acquire_request("p"), 100).await, 20);
    for (provider, reason) in [("p", Reason::Outage), ("spent", Reason::Quota)] {
        let denied = cluster.acquire(build_acquire_request(provider)).await;
        assert_eq!((denied.degraded, denied.denials[0].reason()), (true, reason));
    }

    let status = cluster.get_status().await;
    assert!(status.degraded && status.age.is_some());
    let store = status.store.unwrap();
    assert!(store.state == "outage" && store.backlog >= 20, "{store:?}");
    let spend = cluster.services[0].get_spend(Default::default()).await.unwrap();
    assert!(spend.degraded && spend.age.is_some());
    assert_eq!(spend.total_cost_micros, 200_000);
}

#[tokio::test]
async fn long_outage_is_replayed_into_its_days() {
    let policy = "providers.p = { price.amount = 1, limits.day = { quota = 30, per = 'day' } }";
    let mut cluster = InProcessCluster::start_with_proxies(2, policy).await;
    cluster.partition_all_replicas().await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 8).await, 8);
    cluster.advance("13h");
    let permit = cluster.acquire_permit(build_acquire_request("p")).await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 90).await, 11);
    cluster.record(build_record_request(&permit, Outcome::Unbilled)).await.unwrap();
    cluster.advance("40d");
    cluster.redis.as_mut().unwrap().restart();
    cluster.reconnect_replicas().await;
    let request = pb::GetSpendRequest { from: "2060-01-01".into(), ..Default::default() };
    let rows = cluster.get_spend(request).await;
    let days: Vec<_> = rows
        .iter()
        .map(|row| (&*row.date, row.calls, row.degraded_calls, row.cost_micros))
        .collect();
    assert_eq!(days, [("2060-01-15", 8, 8, 8_000_000), ("2060-01-16", 12, 12, 11_000_000)]);
}

#[tokio::test]
async fn request_id_is_idempotent_on_its_replica_before_during_and_after_an_outage() {
    let mut cluster = ProcessCluster::start(1, &build_budget_policy(100)).await;
    let (before, during) = (build_acquire_request("p"), build_acquire_request("p"));
    let first = cluster.replicas[0].acquire(before.clone()).await.permit;
    let refund = build_record_request(
        &cluster.replicas[0].acquire(build_acquire_request("p")).await.permit,
        Outcome::NotSent,
    );
    cluster.replicas[0].record(refund.clone()).await;
    cluster.set_network_fault(NetworkFault::Cut);
    assert_eq!(cluster.replicas[0].acquire(before).await.permit, first);
    cluster.replicas[0].record(refund).await;
    let second = cluster.replicas[0].acquire(during.clone()).await.permit;
    assert_eq!(cluster.replicas[0].get_total().await.calls, 2);
    cluster.replicas[0].restart();
    assert_eq!(cluster.replicas[0].acquire(during.clone()).await.permit, second);
    cluster.set_network_fault(NetworkFault::Open);
    cluster.wait_until_synchronized().await;
    assert_eq!(cluster.replicas[0].acquire(during).await.permit, second);
    assert_eq!(cluster.replicas[0].get_total().await.calls, 2);
}

#[tokio::test]
async fn remaining_quota_that_includes_a_pending_log_counts_its_calls_once() {
    let cluster = ProcessCluster::start_with_one_partitioned(
        "providers.p.limits.all = { quota = 100, per = 'ever' }",
    )
    .await;
    assert_eq!(cluster.replicas[0].count_grants(build_acquire_request("p"), 10).await, 10);
    let permits = cluster.replicas[1].acquire_many(build_acquire_request("p"), 15).await;
    let headers = [("X-RateLimit-Limit", "100"), ("X-RateLimit-Remaining", "75")];
    let headers = headers.map(|(name, value)| (name.into(), value.into())).into();
    let response = Some(pb::ProviderResponse {
        status: 200,
        headers,
        body: String::new(),
        body_complete: None,
    });
    cluster.replicas[0]
        .record(pb::RecordSpendRequest {
            response,
            ..build_record_request(&permits[0].permit, Outcome::Billed)
        })
        .await;
    let limit = &cluster.replicas[0].get_status().await.providers[0].limits[0];
    assert_eq!((limit.used, limit.unattributed), (25.0, 14.0));
    cluster.set_network_fault(NetworkFault::Open);
    cluster.wait_until_synchronized().await;
    let limit = &cluster.replicas[0].get_status().await.providers[0].limits[0];
    assert_eq!((limit.used, limit.unattributed), (25.0, 0.0));
}

//! A pool keeps exactly the calls that a provider made before it left.

use quotakeeper_proto::{self as pb, Outcome};

use crate::support::in_process_cluster::*;

const LIMITS: &str = "day = { quota = 1000, per = 'day' }, month = { quota = 1000, per = 'month' }";

fn build_policy(members: &str, zone: &str, limits: &str) -> String {
    format!(
        "providers = {{ p.timezone = '{zone}', q = {{}} }}
        pools.all = {{ providers = [{members}], timezone = '{zone}', limits = {{ {limits} }} }}"
    )
}

async fn list_usage(cluster: &InProcessCluster) -> Vec<f64> {
    cluster.get_status().await.pools[0].limits.iter().map(|limit| limit.used).collect()
}

on_both_backends! {
    async fn record_corrects_a_pool_that_its_provider_has_left(backend) {
        let limits = format!("{LIMITS}, rest = {{ quota = 1000, per = 'ever' }},
            rolling = {{ rolling = 1000, per = '1h' }}, slots.concurrent = 1000");
        for (outcome, units, expected) in [(Outcome::Billed, Some(9.0), 9.0), (Outcome::NotSent, None, 0.0)] {
            let cluster = InProcessCluster::start(backend, &build_policy("'p', 'q'", "UTC", &limits)).await;
            let permit = cluster.acquire_permit(build_units_request("p", 5.0)).await;
            cluster.reload(&build_policy("'q'", "UTC", &limits));
            assert_eq!(list_usage(&cluster).await[..4], [5.0; 4]);
            cluster.record(pb::RecordSpendRequest { units, ..build_record_request(&permit, outcome) }).await.unwrap();
            assert_eq!(list_usage(&cluster).await, [expected, expected, expected, expected, 0.0]);
            cluster.reload(&build_policy("'q'", "UTC", LIMITS));
            assert_eq!(list_usage(&cluster).await, [expected; 2]);
        }
    }

    async fn pool_gets_the_corrections_of_the_calls_that_a_former_member_has_brought(backend) {
        for (zone, delay) in [("UTC", "1s"), ("UTC", "1d"), ("America/Los_Angeles", "1s")] {
            let cluster = InProcessCluster::start(backend, &build_policy("'q'", zone, LIMITS)).await;
            let mut permits = Vec::new();
            for _ in 0..4 {
                permits.push(cluster.acquire_permit(build_units_request("p", 2.0)).await);
            }
            cluster.advance(delay);
            cluster.reload(&build_policy("'p', 'q'", zone, LIMITS));
            cluster.acquire_permit(build_units_request("q", 1.0)).await;
            cluster.reload(&build_policy("'q'", zone, LIMITS));
            cluster.advance("1ms");
            permits.push(cluster.acquire_permit(build_units_request("p", 2.0)).await);
            cluster.advance("1h");
            let expect_usage = |used| [if delay == "1d" { 1.0 } else { used }, used];
            assert_eq!(list_usage(&cluster).await, expect_usage(9.0));

            cluster.record(build_record_request(&permits[0], Outcome::NotSent)).await.unwrap();
            assert_eq!(list_usage(&cluster).await, expect_usage(7.0));
            let requests = permits[1..].iter().map(|permit| pb::RecordSpendRequest { units: Some(20.0), ..build_record_request(permit, Outcome::Billed) });
            cluster.services[0].record_batch(pb::BatchRecordSpendRequest { requests: requests.collect() }).await.unwrap();
            assert_eq!(list_usage(&cluster).await, expect_usage(61.0), "{zone} {delay}");
        }
    }

    async fn call_from_outside_a_pool_never_changes_its_other_limits(backend) {
        let limits = "rest = { quota = 1000, per = 'ever' }, hour = { quota = 1000, per = 'hour' },
            rolling = { rolling = 1000, per = '1h' }";
        let cluster = InProcessCluster::start(backend, &build_policy("'p', 'q'", "UTC", limits)).await;
        cluster.acquire_permit(build_units_request("p", 90.0)).await;
        cluster.reload(&build_policy("'q'", "UTC", limits));
        for (outcome, units) in [(Outcome::NotSent, None), (Outcome::Billed, Some(500.0))] {
            let permit = cluster.acquire_permit(build_units_request("p", 80.0)).await;
            cluster.reload(&build_policy("'p', 'q'", "UTC", limits));
            cluster.record(pb::RecordSpendRequest { units, ..build_record_request(&permit, outcome) }).await.unwrap();
            assert_eq!(list_usage(&cluster).await, [90.0; 3]);
            cluster.reload(&build_policy("'q'", "UTC", limits));
        }
    }

    async fn refund_lowers_an_hourly_pool_whose_window_has_shifted(backend) {
        let limits = "hour = { quota = 100, per = 'hour' }";
        let cluster = InProcessCluster::start(backend, &build_policy("'p'", "UTC", limits)).await;
        let permit = cluster.acquire_permit(build_units_request("p", 10.0)).await;
        cluster.reload(&build_policy("'p'", "Asia/Kolkata", limits));
        assert_eq!(list_usage(&cluster).await, [10.0]);
        cluster.record(build_record_request(&permit, Outcome::NotSent)).await.unwrap();
        assert_eq!(list_usage(&cluster).await, [0.0]);
    }

    async fn rebuilt_pool_has_no_call_from_after_its_provider_left(backend) {
        for zone in ["UTC", "America/Los_Angeles"] {
            let cluster = InProcessCluster::start(backend, &build_policy("'q'", zone, LIMITS)).await;
            cluster.acquire_permit(build_units_request("p", 1.0)).await;
            // In Los Angeles this is still the same day.
            cluster.advance("14h");
            cluster.acquire_permit(build_units_request("p", 2.0)).await;
            cluster.advance("10h");
            cluster.reload(&build_policy("'p', 'q'", zone, LIMITS));
            cluster.acquire_permit(build_units_request("p", 4.0)).await;
            cluster.reload(&build_policy("'q'", zone, LIMITS));
            cluster.advance("1ms");
            cluster.acquire_permit(build_units_request("p", 8.0)).await;
            assert_eq!(list_usage(&cluster).await, [if zone == "UTC" { 6.0 } else { 4.0 }, 7.0]);

            cluster.advance("1d");
            cluster.acquire_permit(build_units_request("p", 16.0)).await;
            cluster.reload(&build_policy("'q'", zone, &format!("{LIMITS}, week = {{ quota = 1000, per = 'week' }}")));
            assert_eq!(list_usage(&cluster).await, [0.0, 7.0, 7.0]);
        }
    }
}

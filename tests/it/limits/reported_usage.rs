//! A provider's remaining quota includes the calls before it, in whatever order they are recorded.

use quotakeeper_proto::{self as pb, Outcome};

use crate::support::in_process_cluster::*;

const POLICIES: [&str; 2] = [
    "providers.p.limits.day = { quota = 1000, per = 'day' }",
    "providers.p.limits.day = { rolling = 1000, per = '1d' }",
];

fn build_report(permit: &str, units: f64, used: u32) -> pb::RecordSpendRequest {
    let headers = [("X-RateLimit-Limit", 1000), ("X-RateLimit-Remaining", 1000 - used)];
    let headers = headers.map(|(name, value)| (name.into(), value.to_string())).into();
    pb::RecordSpendRequest {
        units: Some(units),
        response: Some(pb::ProviderResponse { status: 200, headers, ..Default::default() }),
        ..build_record_request(permit, Outcome::Billed)
    }
}

async fn acquire_permits(cluster: &InProcessCluster, count: usize) -> Vec<String> {
    let mut permits = Vec::new();
    for _ in 0..count {
        permits.push(cluster.acquire_permit(build_units_request("p", 10.0)).await);
    }
    permits
}

/// Returns the limit's usage, and the unattributed part of it.
async fn get_usage(cluster: &InProcessCluster) -> (f64, f64) {
    let limit = cluster.get_limit("day").await;
    (limit.used, limit.unattributed)
}

on_both_backends! {
    async fn corrections_that_a_report_includes_count_once(backend) {
        for policy in POLICIES {
            let cluster = InProcessCluster::start(backend, policy).await;
            let permits = acquire_permits(&cluster, 5).await;
            let reports = permits.iter().zip((1..6).rev()).map(|(permit, count)| build_report(permit, 100.0, 100 * count));
            cluster.services[0].record_batch(pb::BatchRecordSpendRequest { requests: reports.collect() }).await.unwrap();
            assert_eq!(get_usage(&cluster).await, (500.0, 0.0), "{policy}");
        }
    }

    async fn only_calls_before_a_report_change_its_unattributed_usage(backend) {
        for policy in POLICIES {
            let cluster = InProcessCluster::start(backend, policy).await;
            let permits = acquire_permits(&cluster, 2).await;
            cluster.record(build_report(&permits[0], 10.0, 100)).await.unwrap();
            assert_eq!(get_usage(&cluster).await, (100.0, 80.0), "{policy}");
            let unpermitted = pb::RecordSpendRequest { provider: "p".into(), units: Some(30.0), ..Default::default() };
            cluster.record(unpermitted.clone()).await.unwrap();
            assert_eq!(get_usage(&cluster).await, (100.0, 50.0), "{policy}");
            cluster.advance("1s");
            cluster.record(unpermitted).await.unwrap();
            cluster.record(build_record_request(&permits[1], Outcome::NotSent)).await.unwrap();
            assert_eq!(get_usage(&cluster).await, (130.0, 60.0), "{policy}");
        }
    }

    async fn edited_window_keeps_the_unattributed_usage_until_its_next_report(backend) {
        let build_policy = |zone, period| {
            format!("providers.p = {{ timezone = '{zone}', limits.day = {{ quota = 1000, per = '{period}' }} }}")
        };
        for (period, zone, new_period, expected) in [
            ("day", "Europe/Berlin", "day", 80.0),
            ("month", "America/Chicago", "month", 80.0),
            ("hour", "Asia/Kolkata", "hour", 80.0),
            ("hour", "UTC", "day", 80.0),
            ("day", "UTC", "month", 80.0),
            ("month", "UTC", "day", 0.0),
        ] {
            let cluster = InProcessCluster::start(backend, &build_policy("UTC", period)).await;
            let permits = acquire_permits(&cluster, 2).await;
            cluster.record(build_report(&permits[0], 10.0, 100)).await.unwrap();
            cluster.advance("1s");
            cluster.reload(&build_policy(zone, new_period));
            assert_eq!(get_usage(&cluster).await, (20.0 + expected, expected), "{zone} {new_period}");
            cluster.record(build_report(&permits[1], 10.0, 50)).await.unwrap();
            assert_eq!(get_usage(&cluster).await, (50.0, 30.0), "{zone} {new_period}");
            cluster.advance("31d");
            assert_eq!(get_usage(&cluster).await, (0.0, 0.0));
        }
    }

    async fn correction_in_another_time_zone_does_not_change_the_reported_total(backend) {
        let build_policy = |zone| format!("providers.p.timezone = '{zone}'\n{}", POLICIES[0]);
        for (outcome, units, unattributed) in [(Outcome::NotSent, None, 50.0), (Outcome::Billed, Some(45.0), 5.0)] {
            let cluster = InProcessCluster::start(backend, &build_policy("UTC")).await;
            let permits = acquire_permits(&cluster, 2).await;
            cluster.record(build_report(&permits[0], 10.0, 60)).await.unwrap();
            cluster.reload(&build_policy("Asia/Tokyo"));
            cluster.record(pb::RecordSpendRequest { units, ..build_record_request(&permits[1], outcome) }).await.unwrap();
            cluster.reload(&build_policy("UTC"));
            assert_eq!(get_usage(&cluster).await, (60.0, unattributed));
        }
    }

    async fn refunds_do_not_lower_a_quota_below_a_report_that_open_estimates_exceeded(backend) {
        let cluster = InProcessCluster::start(backend, POLICIES[0]).await;
        let permits = acquire_permits(&cluster, 5).await;
        cluster.record(build_report(&permits[0], 10.0, 40)).await.unwrap();
        for permit in &permits[1..] {
            cluster.record(build_record_request(permit, Outcome::NotSent)).await.unwrap();
        }
        assert_eq!(get_usage(&cluster).await, (40.0, 30.0));
    }
}

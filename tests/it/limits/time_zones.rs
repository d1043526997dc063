//! The windows of limits that have a `timezone`, and what a change of that zone keeps.

use quotakeeper_proto::{self as pb, Reason, override_limit_request::Change};

use crate::support::in_process_cluster::*;

/// In January, its day begins at 08:00 UTC.
const LOS_ANGELES: &str = "America/Los_Angeles";
/// Its day begins at 15:00 UTC.
const TOKYO: &str = "Asia/Tokyo";

/// Each `size` also adds another provider, so that the counters are rebuilt.
fn build_policy(provider_zones: [&str; 2], zone: &str, size: u32) -> String {
    let [first_zone, second_zone] = provider_zones;
    format!(
        "providers.p.timezone = '{first_zone}'
        providers.q.timezone = '{second_zone}'
        providers.unused{size} = {{}}
        [pools.all]
        providers = ['p', 'q']
        timezone = '{zone}'
        limits.pool_day = {{ quota = {size}, per = 'day' }}
        limits.pool_month = {{ quota = 10_000, per = 'month' }}
        [consumers.team]
        timezone = '{zone}'
        limits.team_day = {{ quota = {size}, per = 'day' }}
        limits.team_month = {{ quota = 10_000, per = 'month' }}"
    )
}

fn build_request(provider: &str, units: f64) -> pb::AcquireTokenRequest {
    pb::AcquireTokenRequest { consumer: "team".into(), ..build_units_request(provider, units) }
}

/// Returns the usage of the pool's day and month, and then of the consumer's.
async fn list_usages(cluster: &InProcessCluster) -> Vec<f64> {
    let status = cluster.get_status().await;
    let groups = status.pools.iter().chain(&status.consumers);
    groups.flat_map(|group| &group.limits).map(|limit| limit.used).collect()
}

on_both_backends! {
    async fn pool_and_consumer_reset_at_their_own_midnight(backend) {
        let cluster = InProcessCluster::start(backend, &build_policy(["UTC"; 2], LOS_ANGELES, 10)).await;
        cluster.acquire_permit(build_request("p", 10.0)).await;
        assert_eq!(cluster.get_denial(build_request("q", 1.0)).await, (Reason::Quota, parse_duration("20h")));
        for (scope, limit) in [("pool:all", "pool_day"), ("consumer:team", "team_day")] {
            let change = Some(Change::Extra("0.5".into()));
            let request = pb::OverrideLimitRequest { scope: scope.into(), limit: limit.into(), change, ..Default::default() };
            let detail = cluster.services[0].override_limit(request, "ops").await.unwrap().entry.unwrap().detail;
            assert!(detail.ends_with("until 2060-01-16T08:00:00Z"), "{detail}");
        }
        cluster.advance_to("2060-01-16T07:59:00Z");
        assert_eq!(cluster.get_denial(build_request("q", 1.0)).await, (Reason::Quota, parse_duration("1m")));
        cluster.advance("1m");
        cluster.acquire_permit(build_request("q", 10.0)).await;
    }

    async fn rebuilt_counters_are_exact_in_every_combination_of_zones(backend) {
        for (provider_zones, zone, expected_day_usages) in [
            ([LOS_ANGELES, LOS_ANGELES], LOS_ANGELES, [1.0, 3.0, 7.0, 8.0, 24.0]),
            (["UTC", TOKYO], LOS_ANGELES, [1.0, 3.0, 7.0, 8.0, 24.0]),
            ([LOS_ANGELES, TOKYO], TOKYO, [1.0, 2.0, 6.0, 14.0, 16.0]),
            ([LOS_ANGELES, TOKYO], "UTC", [1.0, 3.0, 4.0, 12.0, 28.0]),
        ] {
            let cluster = InProcessCluster::start(backend, &build_policy(provider_zones, zone, 100)).await;
            let times = ["15T14:59", "15T15:00", "16T07:59", "16T08:00", "16T15:00"];
            for (index, time) in (0..).zip(times) {
                cluster.advance_to(&format!("2060-01-{time}:00Z"));
                let units = f64::from(1 << index);
                cluster.acquire_permit(build_request(["p", "q"][index as usize % 2], units)).await;
                let expected = [expected_day_usages[index as usize], 2.0 * units - 1.0].repeat(2);
                assert_eq!(list_usages(&cluster).await, expected, "{zone} at {time}");
                cluster.reload(&build_policy(provider_zones, zone, 101 + index));
                assert_eq!(list_usages(&cluster).await, expected, "{zone} at {time}, rebuilt");
            }
        }
    }

    async fn stored_usage_counts_after_a_change_of_time_zone(backend) {
        let provider_zones = [LOS_ANGELES; 2];
        let cluster = InProcessCluster::start(backend, &build_policy(provider_zones, "UTC", 100)).await;
        for (time, units) in [("15T12:00", 1.0), ("16T07:00", 2.0), ("16T09:00", 4.0)] {
            cluster.advance_to(&format!("2060-01-{time}:00Z"));
            cluster.acquire_permit(build_request("p", units)).await;
        }
        // The consumer's earlier calls have only a UTC date, so those of 07:00 count too.
        cluster.reload(&build_policy(provider_zones, LOS_ANGELES, 100));
        assert_eq!(list_usages(&cluster).await, [4.0, 7.0, 6.0, 7.0]);
        cluster.acquire_permit(build_request("q", 8.0)).await;
        cluster.reload(&build_policy(provider_zones, "UTC", 100));
        assert_eq!(list_usages(&cluster).await, [14.0, 15.0, 14.0, 15.0]);
    }

    async fn provider_keeps_its_usage_when_its_date_changes_with_its_zone(backend) {
        let build_policy = |zone: &str, limits: &str| format!("[providers.p]\ntimezone = '{zone}'\n{limits}");
        let limits = "limits.day = { quota = 10, per = 'day' }";
        for (old_zone, old_limits, zone, next_midnight) in [
            ("UTC", limits, TOKYO, "16T15:00"),
            ("UTC", "", TOKYO, "16T15:00"),
            (TOKYO, limits, "UTC", "16T00:00"),
            (TOKYO, limits, LOS_ANGELES, "16T08:00"),
        ] {
            let cluster = InProcessCluster::start(backend, &build_policy(old_zone, old_limits)).await;
            cluster.advance_to("2060-01-15T20:00:00Z");
            cluster.acquire_permit(build_request("p", 7.0)).await;
            cluster.reload(&build_policy(zone, limits));
            assert_eq!(cluster.count_grants(build_acquire_request("p"), 10).await, 3, "{old_zone} to {zone}");
            cluster.advance_to(&format!("2060-01-{next_midnight}:00Z"));
            assert_eq!(cluster.count_grants(build_acquire_request("p"), 11).await, 10, "{old_zone} to {zone}");
        }
    }

    async fn record_corrects_the_date_of_its_grant_after_a_change_of_zone(backend) {
        let build_policy = |zone: &str| format!("providers.p = {{ timezone = '{zone}', price.amount = 1,
            limits.month = {{ quota = 100, per = 'month' }} }}");
        for (old_zone, zone) in [("UTC", TOKYO), (TOKYO, "UTC"), (TOKYO, LOS_ANGELES)] {
            let cluster = InProcessCluster::start(backend, &build_policy(old_zone)).await;
            cluster.advance_to("2060-01-15T20:00:00Z");
            let permit = cluster.acquire_permit(build_request("p", 90.0)).await;
            cluster.reload(&build_policy(zone));
            let later_permit = cluster.acquire_permit(build_request("p", 10.0)).await;
            cluster.record(build_record_request(&permit, pb::Outcome::NotSent)).await.unwrap();
            cluster.record(pb::RecordSpendRequest { units: Some(4.0), ..build_record_request(&later_permit, pb::Outcome::Billed) }).await.unwrap();
            let (used, total) = (cluster.get_limit("month").await.used, cluster.get_total().await);
            assert_eq!((used, total.cost_micros, total.unconfirmed_calls), (4.0, 4_000_000, 0), "{old_zone} to {zone}");
        }
    }

    async fn hourly_limit_counts_each_call_once_while_its_zone_alternates(backend) {
        let build_policy = |zone: &str| format!("providers.p = {{ timezone = '{zone}', limits.hour = {{ quota = 100, per = 'hour' }} }}");
        let cluster = InProcessCluster::start(backend, &build_policy("UTC")).await;
        cluster.advance("10m");
        let zones = ["UTC", "Asia/Kolkata", "UTC", "Asia/Kolkata", "Asia/Kathmandu", "UTC"];
        for (zone, count) in zones.into_iter().zip(1..) {
            cluster.reload(&build_policy(zone));
            cluster.acquire_permit(build_request("p", 10.0)).await;
            assert_eq!(cluster.get_limit("hour").await.used, f64::from(10 * count), "{zone}");
        }
    }

    async fn hourly_limit_keeps_its_usage_when_a_zone_shifts_its_window(backend) {
        let build_policy = |zone: &str| format!("providers.p = {{}}
            consumers.team = {{ timezone = '{zone}', limits.hour = {{ quota = 10, per = 'hour' }} }}");
        let cluster = InProcessCluster::start(backend, &build_policy("UTC")).await;
        cluster.advance("10m");
        cluster.acquire_permit(build_request("p", 7.0)).await;
        cluster.reload(&build_policy("Asia/Kolkata"));
        assert_eq!(cluster.count_grants(build_request("p", 1.0), 10).await, 3);
        cluster.advance("20m");
        assert_eq!(cluster.count_grants(build_request("p", 1.0), 11).await, 10);
    }
}

//! Graduated prices, and plans compared with real runs.

use quotakeeper_proto::{self as pb, Outcome, Reason};

use crate::support::in_process_cluster::*;

const GOOGLE: &str = "providers.google = { preset = 'google-geocoding', limits = false }";

/// Ten free a day, then a dollar each up to twenty, then ten cents.
const TIERED: &str = "[providers.p.price]
    per = 'day'
    tiers = [{ up_to = 10, amount = 0 }, { up_to = 20, amount = 1 }, { amount = '0.10' }]\n";

const ROUTE: &str = "
    providers.free.limits = { day = { quota = 30, per = 'day' }, pace = { rate = 1, per = '1s', burst = 1000 } }
    providers.flat = { price.amount = '0.30', limits.spend = { budget = 12, per = 'day' } }
    providers.tiered.price = { per = 'month', tiers = [
        { up_to = 25, amount = 0 }, { up_to = 60, amount = '0.50' }, { amount = '0.07' }] }
    pools.paid = { providers = ['flat', 'tiered'], limits.total = { budget = 33, per = 'day' } }
    routes.priority.providers = ['free', 'flat', 'tiered']
    routes.cheapest = { providers = ['flat', 'tiered', 'free'], strategy = 'cheapest' }";

fn build_plan_request(route: &str, calls: i64) -> pb::PlanBatchRequest {
    pb::PlanBatchRequest { route: route.into(), calls, ..Default::default() }
}

on_both_backends! {
    async fn google_price_list_is_exact_to_the_micro(backend) {
        let cluster = InProcessCluster::start(backend, GOOGLE).await;
        for (added_units, dollars) in [(100_000, 450), (400_000, 2050), (2_500_000, 6550)] {
            // These amounts end in the middle of tiers.
            for units in [f64::from(added_units) - 3333.333, 3333.0, 0.333] {
                cluster.acquire_permit(build_units_request("google", units)).await;
            }
            assert_eq!(cluster.get_total().await.cost_micros, dollars * 1_000_000);
        }
        cluster.advance_to("2060-02-01T08:00:00Z");
        assert_eq!(cluster.acquire(build_acquire_request("google")).await.cost_micros, 0);
    }

    async fn prices_below_one_micro_accumulate(backend) {
        let cluster = InProcessCluster::start(backend, "providers.p.price = { amount = '0.000001', per_units = 3 }").await;
        cluster.count_grants(build_acquire_request("p"), 1000).await;
        assert_eq!(cluster.get_total().await.cost_micros, 333);
    }

    async fn largest_amounts_are_exact_or_denied(backend) {
        let cluster = InProcessCluster::start(backend, "providers.p.price = { amount = '1999999.999999', per_units = 999_999.997 }").await;
        let units = 987_654_321_987_u128;
        let response = cluster.acquire(build_units_request("p", units as f64 / 1000.0)).await;
        assert_eq!(response.cost_micros as u128, units * 1_999_999_999_999 / 999_999_997);
        cluster.acquire_permit(build_units_request("p", 1e9)).await;
        assert_eq!(cluster.get_denial(build_units_request("p", 1e9)).await, (Reason::TooLarge, None));
    }

    async fn refund_is_priced_at_the_highest_tier(backend) {
        let cluster = InProcessCluster::start(backend, TIERED).await;
        let free = cluster.acquire_permit(build_units_request("p", 8.0)).await;
        assert_eq!(cluster.acquire(build_units_request("p", 17.0)).await.cost_micros, 10_500_000);
        assert_eq!(cluster.record(build_record_request(&free, Outcome::NotSent)).await.unwrap().cost_micros, 0);
        assert_eq!(cluster.get_total().await.cost_micros, 7_000_000);
    }

    async fn call_that_is_corrected_down_leaves_a_tier_that_only_estimates_had_reached(backend) {
        for (outcome, units, dollars) in [(Outcome::Billed, Some(2.0), 0), (Outcome::NotSent, None, 0), (Outcome::Billed, None, 6)] {
            let cluster = InProcessCluster::start(backend, TIERED).await;
            let first = cluster.acquire_permit(build_units_request("p", 8.0)).await;
            let second = cluster.acquire_permit(pb::AcquireTokenRequest { job: "j".into(), consumer: "c".into(), ..build_units_request("p", 8.0) }).await;
            cluster.record(pb::RecordSpendRequest { units: Some(1.0), ..build_record_request(&first, Outcome::Billed) }).await.unwrap();
            let response = cluster.record(pb::RecordSpendRequest { units, ..build_record_request(&second, outcome) }).await.unwrap();
            let rows = cluster.get_spend(pb::GetSpendRequest { consumer: "c".into(), ..Default::default() }).await;
            let jobs = cluster.services[0].list_jobs(Default::default()).await.unwrap().jobs;
            let consumer_micros = rows.iter().map(|row| row.cost_micros).sum();
            assert_eq!([response.cost_micros, consumer_micros, jobs[0].cost_micros], [dollars * 1_000_000; 3]);
            assert_eq!(cluster.get_total().await.cost_micros, 0);
        }
    }

    async fn refund_of_a_free_call_at_a_higher_tier_reaches_every_budget(backend) {
        let limits = "{ rest = { budget = 99, per = 'ever' }, hourly = { budget = 99, per = 'hour' } }";
        let policy = format!("providers.p.limits = {limits}\npools.all = {{ providers = ['p'], limits = {limits} }}\n{TIERED}");
        let cluster = InProcessCluster::start(backend, &policy).await;
        let free = cluster.acquire_permit(build_units_request("p", 10.0)).await;
        cluster.advance("1s");
        cluster.acquire_permit(build_units_request("p", 10.0)).await;
        cluster.record(build_record_request(&free, Outcome::Unbilled)).await.unwrap();
        let status = cluster.get_status().await;
        let limits = status.providers[0].limits.iter().chain(&status.pools[0].limits);
        assert_eq!(limits.map(|limit| limit.used).collect::<Vec<_>>(), [0.0; 4]);
    }

    async fn units_that_the_caller_prices_still_advance_the_tiers(backend) {
        let cluster = InProcessCluster::start(backend, TIERED).await;
        let permit = cluster.acquire_permit(build_acquire_request("p")).await;
        let own_price = pb::RecordSpendRequest { units: Some(10.0), cost_micros: Some(5), ..build_record_request(&permit, Outcome::Billed) };
        assert_eq!(cluster.record(own_price).await.unwrap().cost_micros, 5);
        assert_eq!(cluster.acquire(build_acquire_request("p")).await.cost_micros, 1_000_000);
    }

    async fn a_price_edit_does_not_rewrite_what_was_charged(backend) {
        let cluster = InProcessCluster::start(backend, "providers.p.price.amount = 1").await;
        let (billed, refunded) = (cluster.acquire_permit(build_acquire_request("p")).await, cluster.acquire_permit(build_acquire_request("p")).await);
        cluster.reload("providers.p.price.amount = 5");
        cluster.acquire_permit(build_acquire_request("p")).await;
        cluster.record(build_record_request(&billed, Outcome::Billed)).await.unwrap();
        cluster.record(build_record_request(&refunded, Outcome::NotSent)).await.unwrap();
        assert_eq!(cluster.get_total().await.cost_micros, 6_000_000);
    }

    async fn invoice_days_use_the_provider_time_zone(backend) {
        let cluster = InProcessCluster::start(backend, GOOGLE).await;
        for time in ["2060-01-16T07:59:00Z", "2060-01-16T08:00:00Z", "2060-01-17T01:00:00Z"] {
            cluster.advance_to(time);
            cluster.acquire_permit(build_acquire_request("google")).await;
        }
        let list_days = async |zone: &str, from: &str| {
            let rows = cluster.get_spend(pb::GetSpendRequest { zone: zone.into(), from: from.into(), ..Default::default() });
            rows.await.iter().map(|row| format!("{} {}", &row.date[8..], row.calls)).collect::<Vec<_>>()
        };
        assert_eq!(list_days("", "2060-01-01").await, ["16 2", "17 1"]);
        assert_eq!(list_days("provider", "2060-01-01").await, ["15 1", "16 2"]);
        assert_eq!(list_days("provider", "").await, ["16 2"]);
    }

    async fn run_costs_what_its_plan_predicted(backend) {
        for (route, calls) in [("priority", 100), ("priority", 400), ("cheapest", 70), ("cheapest", 400)] {
            let cluster = InProcessCluster::start(backend, ROUTE).await;
            cluster.count_grants(build_acquire_request("tiered"), 5).await;
            let plan = cluster.services[0].plan_batch(build_plan_request(route, calls)).await.unwrap();
            assert_eq!(cluster.get_total().await.calls, 5, "a plan charges nothing");

            let run = pb::AcquireTokenRequest { consumer: "run".into(), ..build_route_request(route) };
            assert_eq!(cluster.count_grants(run, calls as usize).await as i64, calls - plan.unplaced_calls);
            assert_eq!(plan.fits, calls < 400);
            let rows = cluster.get_spend(pb::GetSpendRequest { consumer: "run".into(), ..Default::default() }).await;
            let mut planned: Vec<_> = plan.split.iter().map(|part| (&part.provider, part.calls, part.cost_micros)).collect();
            planned.sort();
            assert_eq!(planned, rows.iter().map(|row| (&row.provider, row.calls, row.cost_micros)).collect::<Vec<_>>());
        }
    }

    async fn plan_of_ten_million_calls_has_exact_cost_and_finish_time(backend) {
        let cluster = InProcessCluster::start(backend, "
            providers.opencage.preset = 'opencage'
            providers.google.preset = 'google-geocoding'
            routes.geocode.providers = ['opencage', 'google']").await;
        let plan = cluster.services[0].plan_batch(build_plan_request("geocode", 10_002_500)).await.unwrap();
        // $6,550 for three million, then two million at $1.50 and five at $0.38 a thousand.
        assert_eq!(plan.cost_micros, 11_450_000_000);
        let seconds = |part: &pb::PlanShare| part.finish_time.unwrap().seconds - parse_time(NOON).timestamp();
        let split: Vec<_> = plan.split.iter().map(|part| (part.calls, seconds(part))).collect();
        assert_eq!(split, [(2500, 2499), (10_000_000, (10_000_000 - 50) * 60 / 2950)]);
        assert_eq!(plan.finish_time, plan.split[1].finish_time);
    }
}

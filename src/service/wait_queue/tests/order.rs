//! Priority, fairness and arrival order, across replicas and for every kind of limit.

use super::*;

const CONSUMERS: &str = "consumers.high.priority = 1\nconsumers.low.priority = -1\n";

/// Policies in which something limits the provider `p`, and a time in which each grants at least 60
/// calls after its first burst.
const LIMITED_PROVIDERS: [(&str, Duration); 7] = [
    ("providers.p.limits.l = { rate = 50, per = '1s' }", Duration::from_secs(2)),
    ("providers.p.limits.l = { rolling = 20, per = '1s' }", Duration::from_secs(5)),
    ("providers.p.limits.l = { concurrent = 2 }", Duration::from_secs(2)),
    (
        "providers.p = { price.amount = 1, limits.l = { budget = 1800, per = 'minute', pacing_lead = '1s' } }",
        Duration::from_secs(3),
    ),
    (
        "providers.p = {}\npools.all = { providers = ['p'], limits.l = { rate = 50, per = '1s' } }",
        Duration::from_secs(2),
    ),
    (
        "providers.p.limits = { a = { rate = 50, per = '1s' }, b = { concurrent = 3 } }",
        Duration::from_secs(2),
    ),
    (
        "providers.p.limits.a = { rate = 50, per = '1s' }
        pools.all = { providers = ['p'], limits.b = { concurrent = 3 } }",
        Duration::from_secs(2),
    ),
];

fn assert_similar(policy: &str, [first, second]: [usize; 2]) {
    let is_similar = first + second >= 60 && first.abs_diff(second) * 10 <= first + second;
    assert!(is_similar, "{first} and {second} grants under {policy}");
}

#[test]
fn higher_priority_passes_1000_waiters_within_two_slots_on_any_replica() {
    let policy = format!("{CONSUMERS}providers.p.limits.l = {{ rate = 1, per = '1s' }}");
    run_scenario(&policy, async |fleet| {
        fleet.spawn_callers([1001, 0], &build_request("p", "batch", HOUR));
        for (index, delay_ms) in [(0, 1300), (1, 100), (1, 990), (0, 1001)] {
            sleep(delay_ms * MILLISECOND).await;
            assert_eq!(fleet.count_waiters(index).await, 1001);
            fleet.grants.take();
            assert!(fleet.acquire(index, build_request("p", "high", 2 * SECOND)).await.granted);
            assert!(fleet.grants.take().len() <= 2);
        }
    });
}

#[test]
fn higher_priority_takes_every_grant_of_each_limit_kind() {
    for (policy, duration) in LIMITED_PROVIDERS {
        run_scenario(&format!("{CONSUMERS}{policy}"), async |fleet| {
            fleet.spawn_callers([50, 50], &build_request("p", "low", HOUR));
            sleep(SECOND / 2).await;
            let high_callers = fleet.spawn_callers([0, 40], &build_request("p", "high", HOUR));
            sleep(SECOND / 10).await;
            let [high_count, low_count] = fleet.count_grants(duration, ["high", "low"]).await;
            assert!(high_count >= 60 && low_count == 0, "{high_count}, {low_count}: {policy}");
            drop(high_callers);
        });
    }
}

#[test]
fn consumers_share_each_limit_kind_equally_however_many_waiters_they_have() {
    for (index, (policy, duration)) in LIMITED_PROVIDERS.into_iter().enumerate() {
        let spreads = [([5, 0], [0, 500]), ([0, 5], [250, 250]), ([3, 2], [500, 0])];
        for (few, many) in
            spreads.into_iter().cycle().skip(index).take(if index == 0 { 3 } else { 1 })
        {
            // A window that frees 20 calls at once can be shared only with 10 waiters.
            let few = few.map(|count| if policy.contains("rolling") { 2 * count } else { count });
            run_scenario(policy, async |fleet| {
                fleet.spawn_callers(many, &build_request("p", "many", HOUR));
                fleet.spawn_callers(few, &build_request("p", "few", HOUR));
                sleep(SECOND / 2).await;
                assert_similar(policy, fleet.count_grants(duration, ["few", "many"]).await);
            });
        }
    }
}

#[test]
fn either_consumer_takes_the_whole_rate_when_it_is_alone() {
    for (stopped_index, expected) in [(0, [0, 50]), (1, [50, 0])] {
        run_scenario(LIMITED_PROVIDERS[0].0, async |fleet| {
            let callers = [
                fleet.spawn_callers([5, 0], &build_request("p", "few", HOUR)),
                fleet.spawn_callers([250, 250], &build_request("p", "many", HOUR)),
            ];
            sleep(510 * MILLISECOND).await;
            callers[stopped_index].iter().for_each(AbortHandle::abort);
            assert_eq!(fleet.count_grants(SECOND, ["few", "many"]).await, expected);
        });
    }
}

#[test]
fn new_window_of_a_quota_goes_to_the_higher_priority_and_then_in_equal_parts() {
    let policy = format!("{CONSUMERS}providers.p.limits.l = {{ quota = 70, per = 'minute' }}");
    run_scenario(&policy, async |fleet| {
        fleet.spawn_callers([200, 100], &build_request("p", "many", HOUR));
        sleep(50 * SECOND).await;
        for (index, consumer, count) in [(1, "few", 40), (0, "low", 5), (1, "high", 10)] {
            (0..count)
                .for_each(|_| _ = fleet.spawn_call(index, build_request("p", consumer, HOUR)));
        }
        let counts = fleet.count_grants(10 * SECOND, ["high", "many", "few", "low"]).await;
        assert_eq!(counts, [10, 30, 30, 0]);
    });
}

#[test]
fn probe_and_ramp_after_a_pause_go_to_the_higher_priority() {
    run_scenario(&format!("{CONSUMERS}providers.p = {{}}"), async |fleet| {
        fleet.record(0, fleet.acquire(0, build_request("p", "c", HOUR)).await.permit, 429).await;
        fleet.grants.take();
        let mut calls = Vec::new();
        for (index, consumer) in
            [(0, "low"), (0, "a"), (0, "a"), (1, "b"), (1, "high"), (1, "high")]
        {
            let (fleet, request) = (fleet.clone(), build_request("p", consumer, HOUR));
            calls.push(spawn_local(async move {
                let permit = fleet.acquire(index, request).await.permit;
                fleet.record(index, permit, 200).await;
            }));
            sleep(10 * MILLISECOND).await;
        }
        futures_util::future::try_join_all(calls).await.unwrap();
        // The probe is one call, and the ramp has two in its first second.
        let mut consumers: Vec<_> = fleet.grants.take().into_iter().map(|grant| grant.1).collect();
        consumers[1..3].sort();
        consumers[3..].sort();
        assert_eq!(consumers, ["high", "a", "high", "a", "b", "low"]);
    });
}

#[test]
fn call_that_does_not_wait_passes_only_waiters_of_a_lower_priority() {
    for (policy, _) in &LIMITED_PROVIDERS[..5] {
        run_scenario(&format!("{CONSUMERS}{policy}"), async |fleet| {
            fleet.spawn_callers([300, 0], &build_request("p", "waiter", HOUR));
            sleep(SECOND / 10).await;
            let started_at = Instant::now();
            while started_at.elapsed() < 11 * SECOND / 10 {
                for consumer in ["waiter", "other", "low"] {
                    let request = build_request("p", consumer, Duration::ZERO);
                    assert!(!fleet.acquire(1, request).await.granted, "{consumer}: {policy}");
                }
                sleep(3 * MILLISECOND).await;
            }
        });
    }
    // The first waiter is too large for the one unit that is free.
    let policy = "providers.p.limits.l = { concurrent = 2, counts = 'units' }";
    run_scenario(&format!("{CONSUMERS}{policy}"), async |fleet| {
        fleet.acquire(0, build_request("p", "waiter", HOUR)).await;
        let request = build_request("p", "waiter", HOUR);
        fleet.spawn_call(0, pb::AcquireTokenRequest { units: Some(2.0), ..request });
        sleep(SECOND).await;
        for (consumer, expected) in [("other", false), ("high", true)] {
            let response = fleet.acquire(1, build_request("p", consumer, Duration::ZERO)).await;
            assert_eq!(response.granted, expected);
        }
    });
}

#[test]
fn consumers_calls_are_granted_in_arrival_order_across_replicas_and_jobs() {
    for limit in ["rate = 1, per = '100ms'", "rolling = 1, per = '100ms'"] {
        run_scenario(&format!("providers.p.limits.l = {{ {limit} }}"), async |fleet| {
            let order = Rc::new(RefCell::new(Vec::new()));
            for number in 0..20 {
                let (index, job) = (usize::from(number % 3 == 0), format!("j{}", number % 2));
                let request = pb::AcquireTokenRequest { job, ..build_request("p", "c", HOUR) };
                let (call, order) = (fleet.spawn_call(index, request), order.clone());
                spawn_local(async move {
                    assert!(call.await.unwrap().granted);
                    order.borrow_mut().push(number);
                });
                sleep(5 * MILLISECOND).await;
            }
            sleep(5 * SECOND).await;
            assert_eq!(order.take(), Vec::from_iter(0..20));
        });
    }
}

#[test]
fn waiters_that_their_own_scope_blocks_delay_nobody_else() {
    let policy = "providers.p = { price.amount = 1, limits.l = { rate = 50, per = '1s' } }
        consumers.capped = { priority = 1, limits.own = { rate = 5, per = '1s' } }
        consumers.high.priority = 1";
    run_scenario(policy, async |fleet| {
        fleet.spawn_callers([0, 300], &build_request("p", "capped", HOUR));
        // These would be denied if the 300 waiters counted toward their wait.
        fleet.spawn_callers([10, 0], &build_request("p", "other", SECOND));
        sleep(510 * MILLISECOND).await;
        let [capped_count, other_count] = fleet.count_grants(2 * SECOND, ["capped", "other"]).await;
        assert!((9..=10).contains(&capped_count), "{capped_count}");
        assert_eq!(capped_count + other_count, 100);

        for scope in ["job:paused", "consumer:high"] {
            let duration = Some((100 * SECOND).into());
            let pause =
                pb::PauseProviderRequest { scope: scope.into(), duration, ..<_>::default() };
            fleet.services[0].pause_provider(pause, "operator").await.unwrap();
            let job = scope.strip_prefix("job:").unwrap_or_default().to_owned();
            let request = pb::AcquireTokenRequest { job, ..build_request("p", "high", HOUR) };
            fleet.spawn_callers([100, 100], &request);
            let [high_count, capped_count, other_count] =
                fleet.count_grants(SECOND, ["high", "capped", "other"]).await;
            assert_eq!((high_count, capped_count + other_count), (0, 50));
        }
    });
}

#[test]
fn waiters_beyond_their_jobs_budget_delay_nobody_else() {
    let policy = "providers.p = { price.amount = 1, limits.l = { rate = 10, per = '1s' } }";
    run_scenario(&format!("{CONSUMERS}{policy}"), async |fleet| {
        fleet.spawn_callers([3, 0], &build_request("p", "other", 2 * SECOND));
        sleep(SECOND / 20).await;
        let (job, job_budget_micros) = ("j".to_owned(), Some(3_000_000));
        let request =
            pb::AcquireTokenRequest { job, job_budget_micros, ..build_request("p", "high", HOUR) };
        (0..200).for_each(|_| _ = fleet.spawn_call(1, request.clone()));
        assert_eq!(fleet.count_grants(3 * SECOND, ["high", "other"]).await, [3, 27]);
        assert_eq!(fleet.count_waiters(0).await, 3);
    });
}

#[test]
fn waiters_for_one_provider_leave_its_pool_to_the_others() {
    let policy = "providers.p.limits.l = { rate = 5, per = '1s' }\nproviders.q = {}
        pools.all = { providers = ['p', 'q'], limits.l = { rate = 50, per = '1s' } }";
    run_scenario(&format!("{CONSUMERS}{policy}"), async |fleet| {
        fleet.spawn_callers([0, 300], &build_request("p", "high", HOUR));
        fleet.spawn_callers([10, 0], &build_request("q", "other", SECOND));
        sleep(510 * MILLISECOND).await;
        let [high_count, other_count] = fleet.count_grants(2 * SECOND, ["high", "other"]).await;
        assert!((9..=10).contains(&high_count), "{high_count}");
        assert_eq!(high_count + other_count, 100);
    });
}

#[test]
fn waiters_that_may_not_use_a_reserve_do_not_keep_others_from_it() {
    let policy = "providers.p.limits.l = { quota = 5, per = 'minute', reserve = 2 }
        consumers.trusted.may_use_reserve = true";
    run_scenario(policy, async |fleet| {
        fleet.spawn_callers([10, 0], &build_request("p", "other", HOUR));
        sleep(2 * SECOND).await;
        for expected in [true, true, false] {
            let response = fleet.acquire(1, build_request("p", "trusted", Duration::ZERO)).await;
            assert_eq!(response.granted, expected);
        }
    });
}

#[test]
fn waiter_that_is_too_large_for_this_window_leaves_its_rest_to_others_and_is_first_in_the_next() {
    run_scenario("providers.p.limits.l = { quota = 10, per = 'minute' }", async |fleet| {
        let build_units = |consumer, units, max_wait| pb::AcquireTokenRequest {
            units: Some(units),
            ..build_request("p", consumer, max_wait)
        };
        assert!(fleet.acquire(0, build_units("small", 6.0, SECOND)).await.granted);
        let large = fleet.spawn_call(0, build_units("large", 8.0, HOUR));
        sleep(SECOND).await;
        fleet.spawn_callers([0, 3], &build_units("small", 1.0, HOUR));
        assert_eq!(fleet.count_grants(10 * SECOND, ["large", "small"]).await, [0, 4]);
        assert_eq!(fleet.count_grants(60 * SECOND, ["large", "small"]).await, [1, 2]);
        assert!(large.await.unwrap().granted);
    });
}

#[test]
fn waiters_of_a_job_stop_counting_as_soon_as_it_is_paused() {
    run_scenario("providers.p.limits.l = { rate = 1, per = '1s' }", async |fleet| {
        let request = pb::AcquireTokenRequest { job: "j".into(), ..build_request("p", "a", HOUR) };
        (0..40).for_each(|_| _ = fleet.spawn_call(0, request.clone()));
        sleep(SECOND / 2).await;
        let pause = pb::PauseProviderRequest { scope: "job:j".into(), ..<_>::default() };
        fleet.services[1].pause_provider(pause, "operator").await.unwrap();
        assert!(fleet.acquire(1, build_request("p", "a", SECOND)).await.granted);
    });
}

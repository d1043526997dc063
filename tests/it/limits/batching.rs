//! Which calls the batcher coalesces into one batch.

use std::{future::poll_fn, task::Poll, time::Duration};

use crate::support::{in_process_cluster::*, process_cluster::build_budget_policy};

#[tokio::test]
async fn concurrent_calls_share_one_batch() {
    let cluster = InProcessCluster::start(Backend::Redis, &build_budget_policy(100)).await;
    assert_eq!(cluster.count_grants(build_acquire_request("p"), 25).await, 25);
    let redis = cluster.redis.as_ref().unwrap();
    let [writer_key]: [String; 1] = redis.query(&["KEYS", "*:lane:*"]);
    assert_eq!(redis.query::<u64>(&["HGET", &writer_key, "number"]), 1);
}

#[tokio::test]
async fn steady_arrivals_on_a_busy_event_loop_do_not_delay_a_batch() {
    let policy = "providers.p.limits.day = { quota = 1, per = 'day' }";
    let cluster = InProcessCluster::start(Backend::Embedded, policy).await;
    cluster.acquire_permit(build_acquire_request("p")).await;
    let (service, clock) = (cluster.services[0].clone(), cluster.clock.clone());
    let producer = tokio::spawn(async move {
        // Each iteration of the event loop adds one call, advances the clock 1 s and blocks.
        let mut calls = Vec::new();
        poll_fn(|context| {
            let service = service.clone();
            calls.push(tokio::spawn(
                async move { service.acquire(build_acquire_request("p")).await },
            ));
            clock.advance(Duration::from_secs(1));
            std::thread::sleep(Duration::from_micros(500));
            context.waker().wake_by_ref();
            if calls.len() < 600 { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        calls.remove(0).await
    });
    let first = producer.await.unwrap().unwrap().unwrap();
    // `retry_after` runs to midnight, so it gives the iteration that decided the first call.
    let iteration_count = 12 * 3600 - first.retry_after.unwrap().seconds;
    assert!(iteration_count < 200, "the first batch was sent after {iteration_count} iterations");
}

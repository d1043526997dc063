//! Runs the simulation.

use std::{
    env,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use strum::VariantArray;

use super::{faults::Fault, history::run_history};
use crate::store::{
    protocol::DECIDE,
    simulated::{Mutation, set_mutations},
};

const HISTORIES_VARIABLE: &str = "QUOTAKEEPER_SIMULATION_HISTORIES";
const SEED_VARIABLE: &str = "QUOTAKEEPER_SIMULATION_SEED";
const DEFAULT_HISTORY_COUNT: u64 = 20;
const MAX_MUTANT_SEEDS: u64 = 500;

/// The binary's allocator, which makes a history a fifth faster.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Returns each seed of `seeds` whose history fails, with its message.
fn find_failures(seeds: Range<u64>) -> Vec<(u64, String)> {
    let (next_seed, failures) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let seed = next_seed.fetch_add(1, Relaxed)
                    && seeds.contains(&seed)
                {
                    let failure = run_history(seed, Fault::VARIANTS, false).failure;
                    failures.lock().unwrap().extend(failure.map(|message| (seed, message)));
                }
            });
        }
    });
    let mut failures = failures.into_inner().unwrap();
    failures.sort();
    failures
}

#[test]
fn guarantees_hold_in_every_history() {
    let read_variable = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let first_seed = read_variable(SEED_VARIABLE).unwrap_or(0);
    let history_count = read_variable(HISTORIES_VARIABLE).unwrap_or(DEFAULT_HISTORY_COUNT);
    if history_count == 1 {
        println!("{}", run_history(first_seed, Fault::VARIANTS, true).trace.join("\n"));
    }
    let failures = find_failures(first_seed..first_seed + history_count);
    for (seed, message) in &failures {
        println!("seed {seed}: {message}");
    }
    assert!(
        failures.is_empty(),
        "{} of {history_count} histories failed; to trace the first, run this test with \
         {SEED_VARIABLE}={} {HISTORIES_VARIABLE}=1",
        failures.len(),
        failures[0].0
    );
}

#[test]
fn seed_determines_the_trace() {
    for seed in 0..3 {
        // The new thread has other interpreters, and other seeds for its hash maps.
        let expected =
            thread::spawn(move || run_history(seed, Fault::VARIANTS, true)).join().unwrap();
        let actual = run_history(seed, Fault::VARIANTS, true);
        assert!(!actual.trace.is_empty());
        for (actual_line, expected_line) in actual.trace.iter().zip(&expected.trace) {
            assert_eq!(actual_line, expected_line, "seed {seed}");
        }
        assert_eq!(actual.trace.len(), expected.trace.len(), "seed {seed}");
    }
}

/// Asserts that, with `mutations` in the scripts, some history with `faults` breaks `guarantee`.
/// `first_seed` is one that did so when the test was written, which usually saves the search.
fn assert_detected(
    mutations: &'static [Mutation],
    faults: &'static [Fault],
    guarantee: &str,
    first_seed: u64,
) {
    for (text, _) in mutations {
        assert!(DECIDE.source.contains(text), "no Lua module contains `{text}`");
    }
    set_mutations(mutations);
    let is_detected = |seed: &u64| {
        run_history(*seed, faults, false)
            .failure
            .is_some_and(|failure| failure.starts_with(guarantee))
    };
    let seed = (first_seed..first_seed + MAX_MUTANT_SEEDS)
        .find(is_detected)
        .expect("no history detects the fault");
    let original = thread::spawn(move || run_history(seed, faults, false)).join().unwrap();
    assert_eq!(original.failure, None, "seed {seed} fails without the mutations too");
    println!("seed {seed} detects the fault");
}

#[test]
fn detects_outage_shares_that_redis_does_not_reserve() {
    let mutations = &[("reservations.restrict_batch(context, holders,", "type(context, holders,")];
    assert_detected(mutations, &[Fault::Partition], "overspend", 231);
}

#[test]
fn detects_a_store_that_forgets_its_grants() {
    let mutations =
        &[("permit.granted_at_us + constants.PERMIT_TTL_S * 1e6", "permit.granted_at_us + 1020e6")];
    assert_detected(mutations, &[Fault::Pause], "lost cost", 0);
}

#[test]
fn detects_a_store_that_believes_a_permit() {
    let mutations = &[
        ("permit.sequence > permits.get_last_sequence(context, permit)", "false"),
        ("not ledger.has_unconfirmed_call(account, charge.cost_micros, refunded_units)", "false"),
    ];
    assert_detected(mutations, &[Fault::Partition, Fault::LostDisk], "negative total", 35);
}

#[test]
fn detects_a_restoration_that_keeps_only_the_row_with_more_changes() {
    let mutations = &[(
        "return merge_sums(stored, incoming, width,",
        "return take_later_copy(stored, incoming, width,",
    )];
    assert_detected(mutations, &[Fault::LongOutage], "lost cost", 43);
}

#[test]
fn detects_a_reservation_that_is_charged_at_the_mirrors_price_tier() {
    let mutations = &[("price and price.tiers[3] and", "false and")];
    assert_detected(mutations, &[Fault::Partition], "overspend", 43);
}

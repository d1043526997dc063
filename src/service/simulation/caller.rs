//! A worker that makes one call: it acquires a permit, records the outcome, and retries on any replica.

use std::rc::Rc;

use quotakeeper_proto as pb;
use tokio::time::sleep;

use super::{
    Simulation,
    bounds::with_evidence,
    calls::{AttemptResult, Call, Grant, Record, Usage},
    choose_bool, choose_duration, choose_number,
    policy::{FLAT_PROVIDER, UNIT_PRICE},
};
use crate::store::simulated::spawn_checked;

const MAX_ACQUIRE_ATTEMPTS: usize = 3;
/// The percentage of responses that do not reach the caller.
const LOST_RESPONSE_PERCENT: usize = 8;

/// The percentage of callers that make their call without a permit when they get no response.
const FAIL_OPEN_PERCENT: usize = 25;

impl Simulation {
    /// Returns the index of the new call.
    pub fn add_call(&self, provider: &'static str, consumer: &'static str, units: i64) -> usize {
        let mut calls = self.calls.borrow_mut();
        let index = calls.len();
        calls.push(Call {
            request_id: format!("call-{index}"),
            provider,
            consumer,
            estimate: build_usage(units),
            logged_twin_times: Vec::new(),
            inherited_attempts: Vec::new(),
            has_denied_successor: false,
            acquisitions: Vec::new(),
            grant: None,
            records: Vec::new(),
        });
        index
    }

    /// Makes the call at `index`, first through the replica of `directory_index`.
    pub async fn run_call(self: Rc<Self>, index: usize, directory_index: usize) {
        let mut response = None;
        for attempt_index in 0..MAX_ACQUIRE_ATTEMPTS {
            let directory_index = (attempt_index == 0).then_some(directory_index);
            if choose_bool(LOST_RESPONSE_PERCENT) {
                let simulation = self.clone();
                spawn_checked(async move {
                    drop(simulation.send_acquire(index, directory_index).await)
                });
                sleep(choose_duration(200)).await;
                if choose_bool(FAIL_OPEN_PERCENT) {
                    return self.run_unpermitted_call(index).await;
                }
            } else if let received @ Some(_) = self.send_acquire(index, directory_index).await {
                response = received;
                break;
            }
        }
        let Some((attempt_index, response)) = response.filter(|(_, response)| response.granted)
        else {
            return;
        };
        self.use_grant(index, attempt_index, &response);
        if choose_bool(10) {
            self.repeat_acquire(index, &response).await;
        }
        sleep(choose_duration(if choose_bool(70) { 50 } else { 800 })).await;
        self.record_outcome(index).await;
    }

    pub fn use_grant(
        &self,
        index: usize,
        attempt_index: usize,
        response: &pb::AcquireTokenResponse,
    ) {
        self.calls.borrow_mut()[index].grant =
            Some(Grant { permit: response.permit.clone(), attempt_index });
        self.check_no_overspend(index);
    }

    /// Records a call that was made without a permit.
    pub async fn run_unpermitted_call(self: Rc<Self>, index: usize) {
        let usage = self.calls.borrow()[index].estimate;
        self.deliver_record(index, pb::Outcome::Billed, usage).await;
    }

    /// Retries a granted request, which must return the same grant.
    async fn repeat_acquire(self: &Rc<Self>, index: usize, first: &pb::AcquireTokenResponse) {
        sleep(choose_duration(100)).await;
        let Some((_, second)) = self.send_acquire(index, None).await else { return };
        let (fleet, attempts) = (self.fleet.borrow(), &self.calls.borrow()[index].acquisitions);
        let is_exact = attempts
            .iter()
            .all(|attempt| !attempt.is_degraded && attempt.result != AttemptResult::NoResponse)
            && fleet.pause_indexes.iter().all(|&pause_index| pause_index < attempts[0].start_index)
            && !with_evidence(&fleet, |evidence| evidence.may_have_lost_id(attempts.iter()));
        assert!(
            !is_exact || second.permit == first.permit,
            "idempotency: call {index} got {first:?}, and its retry got {second:?}"
        );
    }

    async fn record_outcome(self: &Rc<Self>, index: usize) {
        let Call { estimate, provider, .. } = self.calls.borrow()[index];
        if choose_bool(10) {
            self.deliver_record(index, pb::Outcome::Unknown, estimate).await;
        }
        let (outcome, usage) = match choose_number(..100) {
            0..10 => return,
            10..30 => (pb::Outcome::NotSent, Usage::default()),
            30..45 => (
                pb::Outcome::Billed,
                build_usage(choose_number(1..=estimate.units as usize + 2) as i64),
            ),
            45..50 if provider == FLAT_PROVIDER => {
                (pb::Outcome::Unbilled, Usage { cost: 0, ..estimate })
            }
            50..55 if provider == FLAT_PROVIDER => (
                pb::Outcome::Billed,
                Usage { cost: choose_number(1..5_000_000) as i64, ..estimate },
            ),
            _ => (pb::Outcome::Billed, estimate),
        };
        self.deliver_record(index, outcome, usage).await;
        if outcome == pb::Outcome::NotSent && choose_bool(40) {
            self.reuse_request_id(index).await;
        } else if choose_bool(10) && self.fleet.borrow().is_stable() {
            // The permit is settled, so this record must change nothing.
            self.deliver_record(index, pb::Outcome::Billed, build_usage(estimate.units + 3)).await;
        }
    }

    /// Makes a new call under the id of the refunded call at `refunded_index`.
    async fn reuse_request_id(self: &Rc<Self>, refunded_index: usize) {
        let Call { provider, consumer, estimate, .. } = self.calls.borrow()[refunded_index];
        if self.calls.borrow()[refunded_index].acquisitions.len() > 1 {
            return;
        }
        let index = self.add_call(provider, consumer, estimate.units);
        self.calls.borrow_mut()[index].request_id = format!("call-{refunded_index}");
        let refunded_times = self.calls.borrow()[refunded_index].acquisitions[0].times.clone();
        if self.calls.borrow()[refunded_index].acquisitions[0].is_degraded {
            self.calls.borrow_mut()[index].logged_twin_times.clone_from(&refunded_times);
        }
        let Some((attempt_index, response)) = self.send_acquire(index, None).await else { return };
        self.calls.borrow_mut()[refunded_index].has_denied_successor =
            !response.granted && response.degraded;
        let get_number = |index: usize| self.calls.borrow()[index].acquisitions[0].permit_number;
        if get_number(index) == get_number(refunded_index) {
            // Only an outage can hide the refund from the replica, which then sees a retry.
            let calls = &mut *self.calls.borrow_mut();
            let attempts =
                || calls[refunded_index].list_attempts().chain(&calls[index].acquisitions);
            assert!(
                attempts().any(|attempt| attempt.is_degraded)
                    || self.fleet.borrow().id_loss_indexes.last()
                        >= Some(&calls[refunded_index].acquisitions[0].start_index),
                "idempotency: call {index} got the refunded permit of call {refunded_index}"
            );
            // The new call depends on every write of that permit.
            let attempts: Vec<_> = calls[refunded_index].list_attempts().cloned().collect();
            calls[index].inherited_attempts = attempts;
        }
        if response.granted {
            // If the grant reaches Redis before the refund, the refunded grant bears its charge.
            self.calls.borrow_mut()[index].acquisitions[0].times.extend(refunded_times);
            self.use_grant(index, attempt_index, &response);
            sleep(choose_duration(if choose_bool(50) { 50 } else { 3000 })).await;
            self.deliver_record(index, pb::Outcome::Billed, estimate).await;
        }
    }

    /// Sends the record until the caller has a response.
    pub async fn deliver_record(self: &Rc<Self>, index: usize, outcome: pb::Outcome, usage: Usage) {
        let (request, record_index) = {
            let call = &mut self.calls.borrow_mut()[index];
            call.records.push(Record {
                usage,
                settles: outcome != pb::Outcome::Unknown,
                attempts: Vec::new(),
            });
            let has_own_cost =
                outcome == pb::Outcome::Billed && usage.cost != usage.units * UNIT_PRICE;
            let request = pb::RecordSpendRequest {
                request_id: format!("record-{index}-{}", call.records.len()),
                permit: call.grant.as_ref().map(|grant| grant.permit.clone()).unwrap_or_default(),
                provider: call.provider.to_owned(),
                consumer: call.consumer.to_owned(),
                units: (usage.calls > 0).then_some(usage.units as f64),
                acquire_request_id: call
                    .acquisitions
                    .first()
                    .filter(|_| call.grant.is_none())
                    .map_or_default(|_| call.request_id.clone()),
                cost_micros: has_own_cost.then_some(usage.cost),
                outcome: outcome.into(),
                ..Default::default()
            };
            (request, call.records.len() - 1)
        };
        while !self.send_record(index, record_index, request.clone()).await
            || choose_bool(LOST_RESPONSE_PERCENT)
        {
            sleep(choose_duration(400)).await;
        }
    }
}

fn build_usage(units: i64) -> Usage {
    Usage { calls: 1, units, cost: units * UNIT_PRICE }
}

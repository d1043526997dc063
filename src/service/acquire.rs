//! `AcquireToken`, its batch form, and the typed form that the gateway calls.

use std::{ops::RangeInclusive, slice, time::Duration};

use futures_util::future::{Either, TryFutureExt, join_all, ready};
use quotakeeper_proto as pb;
use tokio::time::{Instant, timeout_at};

use super::{
    Deadline, Event, MAX_WAIT, Result, Rpc, Service, convert,
    expression_inputs::get_inputs_version, undelivered::PendingDecision, validate,
};
use crate::{
    domain::{Acquisition, IdempotencyKey, MAX_LEASE, Policy, denial::Denial},
    store::protocol::{AcquireParameters, AcquireRequest, AcquireResult, Decision},
};

const WAIT_RANGE: RangeInclusive<Duration> = Duration::ZERO..=MAX_WAIT;
const LEASE_RANGE: RangeInclusive<Duration> = Duration::from_millis(1)..=MAX_LEASE;
const DEFAULT_WAIT: Duration = Duration::from_secs(1);

/// When a request arrived, and when its caller stops listening, if it has said so.
#[derive(Clone, Copy)]
struct Timing {
    arrival: Instant,
    deadline: Option<Deadline>,
}

/// How the wait of a call has ended.
struct WaitOutcome {
    /// `None` if the call has ended with `last_result`.
    decision: Option<PendingDecision>,
    /// The result with which the call began to wait.
    last_result: AcquireResult,
    degraded: bool,
}

impl Service {
    pub async fn acquire(
        &self,
        request: pb::AcquireTokenRequest,
    ) -> Result<pb::AcquireTokenResponse> {
        self.acquire_before(request, None).await
    }

    /// A call that cannot be granted before `deadline` is denied before it. The request is parsed
    /// at once, so that the future need not hold it.
    pub fn acquire_before(
        &self,
        request: pb::AcquireTokenRequest,
        deadline: Option<Deadline>,
    ) -> impl Future<Output = Result<pb::AcquireTokenResponse>> {
        let timing = Timing { arrival: Instant::now(), deadline };
        if let Some(response) = self.check_inputs_version(&request) {
            return Either::Left(ready(Ok(response)));
        }
        let version = get_inputs_version(&request);
        let request = self.parse_acquire_request(request, timing);
        Either::Right(self.execute_acquire(request, timing).map_ok(move |acquisition| {
            let response = convert::to_acquire_response(acquisition, self.replica.checksum_seed);
            self.add_inputs(response, version.as_deref())
        }))
    }

    /// `max_wait` must be at most [`MAX_WAIT`], and `lease` at most [`MAX_LEASE`].
    pub(crate) async fn acquire_permit(&self, call: AcquireParameters) -> Result<Acquisition> {
        let timing = Timing { arrival: Instant::now(), deadline: None };
        self.execute_acquire(Ok(self.build_acquire_request(None, call)), timing).await
    }

    pub async fn acquire_batch(
        &self,
        batch: pb::BatchAcquireTokensRequest,
    ) -> Result<pb::BatchAcquireTokensResponse> {
        self.acquire_batch_before(batch, None).await
    }

    pub async fn acquire_batch_before(
        &self,
        batch: pb::BatchAcquireTokensRequest,
        deadline: Option<Deadline>,
    ) -> Result<pb::BatchAcquireTokensResponse> {
        validate::check_batch_size(batch.requests.len())?;
        let (mut requests, mut versions, mut undecided) = (Vec::new(), Vec::new(), Vec::new());
        for (index, request) in batch.requests.into_iter().enumerate() {
            if let Some(response) = self.check_inputs_version(&request) {
                undecided.push((index, response));
            } else {
                versions.push(get_inputs_version(&request));
                requests.push(request);
            }
        }
        let results = self.acquire_all(requests, deadline).await?.into_iter().zip(versions);
        let mut results: Vec<_> =
            results.map(|(result, version)| self.add_inputs(result, version.as_deref())).collect();
        undecided.into_iter().for_each(|(index, response)| results.insert(index, response));
        Ok(pb::BatchAcquireTokensResponse { results })
    }

    async fn acquire_all(
        &self,
        requests: Vec<pb::AcquireTokenRequest>,
        deadline: Option<Deadline>,
    ) -> Result<Vec<pb::AcquireTokenResponse>> {
        let timing = Timing { arrival: Instant::now(), deadline };
        let parse = |request| self.parse_acquire_request(request, timing);
        let decisions = self.decide_batch(requests, parse).await;
        self.replica.notify_observers(Event::Decided(Rpc::AcquireBatch, timing.arrival.elapsed()));
        let decisions: Vec<_> =
            decisions.inspect_err(|error| self.report_failure(error))?.collect();
        let respond = |result| match self.report_acquisition(result) {
            Ok(acquisition) => {
                convert::to_acquire_response(acquisition, self.replica.checksum_seed)
            }
            Err(error) => pb::AcquireTokenResponse { error: Some(error.into()), ..<_>::default() },
        };
        let (has_waiter, decisions) =
            (!decisions.iter().flatten().all(is_final), decisions.into_iter());
        let results = if !has_waiter {
            decisions
                .map(|result| {
                    respond(result.map(|decision| {
                        build_acquisition(decision, &[], &self.replica.store.policy.load())
                    }))
                })
                .collect()
        } else {
            // No grant reaches the caller until every wait has ended, so all of them stay pending.
            let waits = decisions.map(|result| {
                let result = result.map(|decision| PendingDecision::new(self, decision));
                async move { self.wait_for_decision(result?, timing).await }
            });
            let outcomes = join_all(waits).await.into_iter();
            let policy = self.replica.policy();
            outcomes
                .map(|outcome| respond(outcome.map(|outcome| outcome.deliver(&policy))))
                .collect()
        };
        Ok(results)
    }

    fn parse_acquire_request(
        &self,
        request: pb::AcquireTokenRequest,
        timing: Timing,
    ) -> Result<AcquireRequest> {
        let target = validate::parse_target(request.provider, request.route, request.providers)?;
        let units = validate::parse_units(request.units)?;
        let call = validate::build_parameters(target, request.exclude, request.consumer, units)?
            .with_job(validate::parse_job(request.job, request.job_budget_micros)?);
        let mut call = self.apply_usage(call, units, request.usage, request.request.as_deref())?;
        let id = validate::parse_request_id("acquire", &call.consumer, &request.request_id)?;
        let max_wait = validate::parse_duration("max_wait", request.max_wait, WAIT_RANGE)?;
        call.max_wait = max_wait.unwrap_or(DEFAULT_WAIT);
        if let Some(deadline) = timing.deadline {
            call.max_wait = call.max_wait.min(deadline.compute_max_wait(timing.arrival));
        }
        call.lease = validate::parse_duration("lease", request.lease, LEASE_RANGE)?;
        let trace = self.create_trace(&request.request_id);
        Ok(AcquireRequest { trace, ..self.build_acquire_request(id, call) })
    }

    fn build_acquire_request(
        &self,
        id: Option<IdempotencyKey>,
        mut parameters: AcquireParameters,
    ) -> AcquireRequest {
        parameters.anonymous = id.is_none();
        if let Some(lease) = parameters.lease {
            parameters.fingerprint = parameters.fingerprint.add_integer(lease.as_micros() as i64);
        }
        if !self.replica.wait_queue.has_capacity() {
            parameters.max_wait = Duration::ZERO;
        }
        AcquireRequest { id: id.unwrap_or_else(IdempotencyKey::random), parameters, trace: None }
    }

    /// `request` may be a validation error, so that it is reported like any other failure.
    async fn execute_acquire(
        &self,
        request: Result<AcquireRequest>,
        timing: Timing,
    ) -> Result<Acquisition> {
        let report_failure = |error: &_| self.report_failure(error);
        let request = request.inspect_err(report_failure)?;
        let decision = self.decide(request).await;
        self.replica.notify_observers(Event::Decided(Rpc::Acquire, timing.arrival.elapsed()));
        let decision = decision.inspect_err(report_failure)?;
        self.report_acquisition(if is_final(&decision) {
            Ok(build_acquisition(decision, &[], &self.replica.store.policy.load()))
        } else {
            // Boxed, so that the futures of the many calls that never wait stay small.
            let wait = self.wait_for_decision(PendingDecision::new(self, decision), timing);
            Box::pin(wait).await.map(|outcome| outcome.deliver(&self.replica.policy()))
        })
    }

    /// Holds the call for a recall, and then in the wait queue, as far as `decision` requires.
    async fn wait_for_decision(
        &self,
        mut decision: PendingDecision,
        timing: Timing,
    ) -> Result<WaitOutcome> {
        let mut outcome = WaitOutcome::new(&decision);
        if !is_final(&decision) {
            self.replica.notify_observers(Event::WaitStarted(get_denials(&decision.result)));
        }
        if let AcquireResult::Recalling(_) = decision.result {
            let hold = Box::pin(self.hold_for_recall(decision.deliver()));
            let Some(result) = timing.run_until_deadline(hold).await else { return Ok(outcome) };
            decision = PendingDecision::new(self, result?);
            outcome = WaitOutcome::new(&decision);
        }
        if is_final(&decision) {
            return Ok(WaitOutcome { decision: Some(decision), ..outcome });
        }
        let (wait_queue, has_deadline) = (&self.replica.wait_queue, timing.deadline.is_some());
        if let Some(mut waiter) = wait_queue.try_enter(self, decision, timing.arrival, has_deadline)
        {
            let result = timing.run_until_deadline(&mut waiter.receiver).await;
            outcome.decision = result.and_then(Result::ok).transpose()?;
            self.replica.notify_observers(Event::Waited(timing.arrival.elapsed()));
        }
        Ok(outcome)
    }

    fn report_acquisition(&self, result: Result<Acquisition>) -> Result<Acquisition> {
        match &result {
            Ok(acquisition) => self.replica.notify_observers(Event::Acquired(acquisition)),
            Err(error) => self.report_failure(error),
        }
        result
    }
}

impl Timing {
    async fn run_until_deadline<T>(self, future: impl Future<Output = T>) -> Option<T> {
        match self.deadline {
            Some(deadline) => timeout_at(deadline.respond_at, future).await.ok(),
            None => Some(future.await),
        }
    }
}

impl WaitOutcome {
    fn new(decision: &Decision<AcquireRequest>) -> Self {
        Self { decision: None, last_result: decision.result.clone(), degraded: decision.degraded }
    }

    fn deliver(self, policy: &Policy) -> Acquisition {
        let denials = get_denials(&self.last_result);
        match self.decision {
            Some(decision) => build_acquisition(decision.deliver(), denials, policy),
            None => build_denied_acquisition(denials, self.degraded),
        }
    }
}

fn is_final(decision: &Decision<AcquireRequest>) -> bool {
    matches!(decision.result, AcquireResult::Granted(_) | AcquireResult::Denied(_))
}

fn get_denials(result: &AcquireResult) -> &[Denial] {
    match result {
        AcquireResult::Granted(granted) => &granted.denials,
        AcquireResult::Queued(queued) => &queued.denials,
        AcquireResult::Recalling(denial) => slice::from_ref(denial),
        AcquireResult::Denied(denied) => &denied.denials,
    }
}

fn build_denied_acquisition(denials: &[Denial], degraded: bool) -> Acquisition {
    Acquisition { permit: None, record_promptly: false, denials: denials.to_vec(), degraded }
}

/// A waiter's grant may have no denials of its own, and then reports `earlier_denials`.
fn build_acquisition(
    decision: Decision<AcquireRequest>,
    earlier_denials: &[Denial],
    policy: &Policy,
) -> Acquisition {
    let Decision { request, result, degraded } = decision;
    let AcquireResult::Granted(granted) = &result else {
        return build_denied_acquisition(get_denials(&result), degraded);
    };
    let (provider, consumer) = (granted.provider.clone(), request.parameters.consumer.clone());
    let denials = if granted.denials.is_empty() { earlier_denials } else { &granted.denials };
    let denials = denials.iter().filter(|denial| denial.provider != provider).cloned().collect();
    let permit = Some(request.build_permit(granted, policy).with_names(provider, consumer));
    let (record_promptly, degraded) = (granted.record_promptly, degraded || granted.degraded);
    Acquisition { permit, record_promptly, denials, degraded }
}

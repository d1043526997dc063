//! Sends one request to one replica, checks its response, and adds it to the callers' record.

use std::{rc::Rc, time::Duration};

use quotakeeper_proto as pb;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Simulation,
    bounds::with_evidence,
    calls::{Attempt, AttemptResult, Call},
    choose_item,
    fleet::get_script_count,
    trace,
};
use crate::{
    domain::{Permit, PermitClaims},
    service::{Error, Result, Service},
    store::{
        protocol::ID_TTL_AFTER_LEASE,
        simulated::{ProcessId, with_environment},
    },
};

/// A recall of 2 s, a batch in flight, a blocked replay and the call's own batch, with their timeouts.
const MAX_RESPONSE_TIME: Duration = Duration::from_millis(3500);

/// The replica that receives an attempt.
struct Target {
    service: Service,
    process: ProcessId,
}

impl Simulation {
    /// Sends one attempt to the replica of `directory_index`, or to any. Returns the attempt's index
    /// and its response, if there is one.
    pub async fn send_acquire(
        self: &Rc<Self>,
        index: usize,
        directory_index: Option<usize>,
    ) -> Option<(usize, pb::AcquireTokenResponse)> {
        let target = self.choose_target(directory_index)?;
        let (request, attempt_index) = {
            let call = &mut self.calls.borrow_mut()[index];
            call.acquisitions.push(self.begin_attempt(&target));
            let request = pb::AcquireTokenRequest {
                request_id: call.request_id.clone(),
                provider: call.provider.to_owned(),
                consumer: call.consumer.to_owned(),
                units: Some(call.estimate.units as f64),
                max_wait: Some(Default::default()),
                ..Default::default()
            };
            (request, call.acquisitions.len() - 1)
        };
        trace!(
            "call {index} to {}: acquire {} {} {} {:?}",
            target.process, request.request_id, request.provider, request.consumer, request.units
        );
        let (service, denial_check) =
            (target.service.clone(), self.begin_denial_check(&target.service));
        let response =
            self.send_request(&target, async move { service.acquire(request).await }).await;
        let response = response.map(|result| {
            result.unwrap_or_else(|error| panic!("fail open: call {index}: {error:?}"))
        });
        trace!(
            "call {index} from {}: {:?}",
            target.process,
            response.as_ref().map(|response| describe_response(response, &target))
        );
        {
            let attempt = &mut self.calls.borrow_mut()[index].acquisitions[attempt_index];
            end_attempt(
                attempt,
                &target,
                response.as_ref().map(|response| (response.granted, response.degraded)),
            );
            if let Some(response) = response.as_ref().filter(|response| response.granted) {
                let permit = Permit::decode(&response.permit, target.service.replica.checksum_seed);
                // Before an outage's grant, Redis may have run the same request on an earlier date.
                attempt.times.truncate(usize::from(response.degraded));
                let Permit { granted_at, claims, .. } = permit.unwrap();
                attempt.times.push(granted_at);
                attempt.permit_number =
                    claims.serial.map(|serial| (granted_at, serial.writer_id, serial.sequence));
            }
        }
        if let Some(response) = response.as_ref().filter(|response| !response.granted) {
            self.check_denial(index, response, denial_check, &target.service);
        }
        Some((attempt_index, response?))
    }

    /// Returns whether the replica responded.
    pub async fn send_record(
        self: &Rc<Self>,
        index: usize,
        record_index: usize,
        request: pb::RecordSpendRequest,
    ) -> bool {
        let Some(target) = self.choose_target(None) else { return false };
        self.calls.borrow_mut()[index].records[record_index]
            .attempts
            .push(self.begin_attempt(&target));
        trace!(
            "call {index} to {}: record {:?} {:?} {:?}",
            target.process,
            request.outcome(),
            request.units,
            request.cost_micros
        );
        let service = target.service.clone();
        let result =
            self.send_request(&target, async move { service.record_spend(request).await }).await;
        let description = result.as_ref().map(|result| {
            result.as_ref().map(|response| (response.cost_micros, response.degraded))
        });
        trace!("call {index} from {}: cost and degraded: {description:?}", target.process);
        let Call { records, inherited_attempts, acquisitions, .. } =
            &mut self.calls.borrow_mut()[index];
        let awaits_repetition = !inherited_attempts.is_empty() && acquisitions[0].is_degraded;
        let is_second_settlement = records[..record_index].iter().any(|record| record.settles);
        // A mirror may have kept only some rows of an earlier attempt.
        let is_incomplete = || {
            with_evidence(&self.fleet.borrow(), |evidence| {
                evidence.has_unmirrored_write(&records[record_index].attempts)
            })
        };
        let summary = result.map(|result| match result {
            Ok(response) if !response.too_late => (true, response.degraded),
            Err(Error::Conflict(_)) if is_second_settlement || is_incomplete() => (false, false),
            // Redis keeps the record, and books it once a log shows that the permit was repeated.
            Err(Error::Conflict(_)) if awaits_repetition => (true, false),
            Err(Error::NotFound(_))
                if with_environment(|environment| environment.deployment_ids.len() > 1) =>
            {
                (false, false)
            }
            result => panic!("lost cost: the record of call {index} got {result:?}"),
        });
        end_attempt(records[record_index].attempts.last_mut().unwrap(), &target, summary);
        summary.is_some()
    }

    /// Runs `request` in the target's process. Returns `None` if the process stops first.
    async fn send_request<T: 'static>(
        &self,
        target: &Target,
        request: impl Future<Output = Result<T>> + 'static,
    ) -> Option<Result<T>> {
        let (sender, receiver) = oneshot::channel();
        let (sent_at, pause_count) = (Instant::now(), self.fleet.borrow().pause_indexes.len());
        target.process.spawn_task(async move { drop(sender.send(request.await)) });
        let result = receiver.await.ok()?;
        let (fleet, elapsed) = (self.fleet.borrow(), sent_at.elapsed());
        assert!(
            elapsed <= MAX_RESPONSE_TIME || fleet.pause_indexes.len() > pause_count,
            "fail open: {} responded after {elapsed:?}",
            target.process
        );
        let directory = &fleet.directories[fleet.get_directory_index(target.process)];
        let is_stopping = directory.get_service().is_none() || !target.process.is_running();
        (!(is_stopping && matches!(result, Err(Error::Unavailable(_))))).then_some(result)
    }

    fn choose_target(&self, directory_index: Option<usize>) -> Option<Target> {
        let fleet = self.fleet.borrow();
        let directory =
            &fleet.directories[directory_index.or_else(|| choose_item(&fleet.list_serving()))?];
        Some(Target { service: directory.get_service()?, process: directory.process? })
    }

    fn begin_attempt(&self, target: &Target) -> Attempt {
        let fleet = self.fleet.borrow();
        Attempt {
            process: target.process,
            start_index: get_script_count(),
            end_index: None,
            cold_start_index: fleet.directories[fleet.get_directory_index(target.process)]
                .cold_start_index,
            result: AttemptResult::NoResponse,
            permit_number: None,
            is_degraded: false,
            is_skewed: is_skewed(target),
            times: vec![target.service.replica.clock().now()],
        }
    }
}

/// `response` holds whether the request was accepted, and whether it was decided without Redis.
fn end_attempt(attempt: &mut Attempt, target: &Target, response: Option<(bool, bool)>) {
    attempt.end_index = Some(get_script_count());
    attempt.is_skewed |= is_skewed(target);
    attempt.times.push(target.service.replica.clock().now());
    if let Some((is_accepted, is_degraded)) = response {
        attempt.result = if is_accepted { AttemptResult::Accepted } else { AttemptResult::Refused };
        attempt.is_degraded = is_degraded;
    }
}

fn describe_response(response: &pb::AcquireTokenResponse, target: &Target) -> String {
    let Some(permit) = Permit::decode(&response.permit, target.service.replica.checksum_seed)
    else {
        let denial = &response.denials[0];
        return format!(
            "denied: {:?} of {}, degraded: {}",
            denial.reason(),
            denial.limit,
            response.degraded
        );
    };
    let (PermitClaims { id, cost, .. }, serial) = (permit.claims, permit.claims.serial.unwrap());
    format!(
        "granted {id:?} as {}/{} at {} for {}, degraded: {}",
        serial.writer_id, serial.sequence, permit.granted_at, cost.0, response.degraded
    )
}

fn is_skewed(target: &Target) -> bool {
    let redis_time = with_environment(|environment| environment.get_redis_time());
    (target.service.replica.clock().now() - redis_time).abs().to_std().unwrap() > ID_TTL_AFTER_LEASE
}

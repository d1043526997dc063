//! Reverts the decisions whose callers have gone: refunds their grants, and ends their waits.

use itertools::Itertools;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Replica, Service};
use crate::{
    domain::{Outcome, UsageRecord},
    store::{
        Batcher, UndeliveredSender,
        protocol::{
            AcquireRequest, AcquireResult, Decision, Operation, PollQueuesRequest, RetainRepeated,
        },
    },
};

/// Each refund takes two operations of a batch.
const MAX_BATCH_DECISIONS: usize = 500;

/// A decision that its caller has not received. It is reverted if it is dropped.
pub(super) struct PendingDecision {
    decision: Option<Decision<AcquireRequest>>,
    sender: Option<UndeliveredSender>,
}

impl PendingDecision {
    pub fn new(service: &Service, decision: Decision<AcquireRequest>) -> Self {
        Self { decision: Some(decision), sender: service.batcher.undelivered_sender.clone() }
    }

    pub fn deliver(mut self) -> Decision<AcquireRequest> {
        self.decision.take().expect("only `deliver` and `drop` take the decision")
    }
}

impl std::ops::Deref for PendingDecision {
    type Target = Decision<AcquireRequest>;

    fn deref(&self) -> &Self::Target {
        self.decision.as_ref().expect("only `deliver` and `drop` take the decision")
    }
}

impl Drop for PendingDecision {
    fn drop(&mut self) {
        if let (Some(decision), Some(sender)) = (self.decision.take(), &self.sender) {
            drop(sender.send(decision));
        }
    }
}

/// Runs until every sender is dropped. The channel is bounded by the calls that were in progress.
pub(super) async fn revert_decisions(
    replica: Replica,
    batcher: Batcher,
    mut receiver: UnboundedReceiver<Decision<AcquireRequest>>,
) {
    let mut decisions = Vec::new();
    while receiver.recv_many(&mut decisions, MAX_BATCH_DECISIONS).await > 0 {
        let (mut operations, mut refunds, mut flows) = (Vec::new(), Vec::new(), Vec::new());
        for Decision { request, result, .. } in decisions.drain(..) {
            match result {
                // A repeated grant belongs to the caller that it was first made for.
                AcquireResult::Granted(granted) if granted.idempotency_record.is_some() => {
                    let granted_at_us = granted.granted_at_us;
                    for part in
                        request.build_permit(&granted, &replica.policy()).into_owned().into_parts()
                    {
                        operations
                            .push(RetainRepeated { id: part.claims.id, granted_at_us }.into());
                        refunds.push(Operation::Record(UsageRecord {
                            outcome: Outcome::NotSent,
                            is_undelivered: true,
                            trace: request.trace.clone(),
                            ..UsageRecord::from_permit(part)
                        }));
                    }
                }
                AcquireResult::Queued(queued) if !replica.wait_queue.recount_flow(&queued) => {
                    flows.push((queued.queue_name.clone(), queued.flow_id.clone()));
                }
                _ => {}
            }
        }
        operations.append(&mut refunds);
        if !flows.is_empty() {
            let removed_flows = flows.into_iter().unique().collect();
            operations.push(PollQueuesRequest { removed_flows, ..<_>::default() }.into());
        }
        if !operations.is_empty() {
            // The batcher logs a failure. The grants then stay charged, as unconfirmed.
            drop(batcher.execute_operations(operations).await);
            replica.wait_queue.wake_queues(|_| true);
        }
    }
}

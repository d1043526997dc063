//! The API's use cases, independent of the transport.
//!
//! An RPC method validates its protobuf request into domain types (`validate`), has the store decide
//! it, and converts the result to a protobuf response (`convert`).

mod acquire;
mod adjust;
mod audit;
mod balance_renames;
mod cache_admin;
mod cache_purges;
mod cache_results;
mod cache_storage;
mod callers;
mod config_changes;
mod convert;
mod deadline;
mod dry_run;
mod error;
mod expression_inputs;
mod health;
mod jobs;
mod observer;
mod overrides;
mod peer_watch;
mod plan;
mod recall;
mod record;
mod record_request;
mod release;
mod replica;
mod report_names;
mod reserved_excess;
#[cfg(test)]
mod simulation;
mod spend;
mod status;
mod undelivered;
mod usage;
mod validate;
mod wait_queue;

use std::time::Duration;

use futures_util::FutureExt;

pub(crate) use cache_storage::{CacheStorage, EntryPage, EntrySummary};
pub use deadline::Deadline;
pub(crate) use dry_run::DryRunDecision;
pub use error::{Error, ErrorKind, Result};
pub(crate) use observer::{Event, Observer, Rpc};
pub use record_request::create_undelivered_parser;
pub use replica::Replica;
pub(crate) use status::{StatusAccess, StatusQuery};
pub(crate) use validate::{MAX_BATCH_SIZE, build_parameters, check_batch_size};

pub use crate::store::Clock;
pub(crate) use crate::store::protocol::{CacheCounts, MAX_DAILY_CONSUMERS, MAX_WAIT};
use crate::{
    domain::{CallTrace, IdempotencyKey},
    store::{
        Batcher,
        protocol::{Decision, LockRequest, Request},
    },
};

/// One event loop's handle to a replica. Every method is cancellation-safe.
#[derive(Clone)]
pub struct Service {
    replica: Replica,
    batcher: Batcher,
    /// Sends the wait queue's rounds, so that no other call's batch has to wait for their work.
    round_batcher: Batcher,
}

impl Service {
    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    /// Returns true for only one caller in the fleet, until `ttl` elapses or the lock is released.
    pub async fn try_lock(&self, name: &str, ttl: Duration) -> Result<bool> {
        Ok(self.decide(build_lock_request(name, Some(ttl))).await?.result.acquired)
    }

    pub async fn unlock(&self, name: &str) -> Result<()> {
        self.decide(build_lock_request(name, None)).await.map(drop)
    }

    /// Returns `None` unless the call log is on.
    pub(crate) fn create_trace(&self, request_id: &str) -> Option<Box<CallTrace>> {
        let store = &self.replica.store;
        store.call_log.is_enabled().then(|| CallTrace::new(store.clock.now(), request_id))
    }

    /// `request` moves to the heap at once, so that the future holds no copy of it.
    fn decide<R: Request>(&self, request: R) -> impl Future<Output = Result<Decision<R>>> {
        let response = self.batcher.execute_operations(vec![request.into()]);
        response.map(|response| {
            let (mut operations, mut results, degraded) = response?;
            Ok(Decision::new(operations.remove(0), results.remove(0), degraded)?)
        })
    }

    /// Returns one result per message. The messages that `parse` accepts are decided in one batch,
    /// and the others keep their validation errors.
    async fn decide_batch<Message, R: Request>(
        &self,
        messages: Vec<Message>,
        parse: impl Fn(Message) -> Result<R>,
    ) -> Result<impl Iterator<Item = Result<Decision<R>>>> {
        check_batch_size(messages.len())?;
        let mut requests = Vec::with_capacity(messages.len());
        let validations: Vec<_> = (messages.into_iter())
            .map(|message| parse(message).map(|request| requests.push(request)))
            .collect();
        let mut decisions = self.batcher.execute_all(requests).await?;
        Ok(validations.into_iter().map(move |validation| {
            validation?;
            Ok(decisions.next().expect("each valid request has a result")?)
        }))
    }

    fn report_failure(&self, error: &Error) {
        self.replica.notify_observers(Event::Failed(error.into()));
    }
}

fn build_lock_request(name: &str, ttl: Option<Duration>) -> LockRequest {
    LockRequest { id: IdempotencyKey::from_request_id("claim", b"", name.as_bytes()), ttl }
}

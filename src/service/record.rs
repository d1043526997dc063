//! `RecordSpend`, its batch form, and the typed form that the gateway calls.

use std::{sync::Arc, time::Instant};

use futures_util::FutureExt;
use itertools::Itertools;
use quotakeeper_proto as pb;

use super::{
    Error, Event, Result, Rpc, Service, check_batch_size,
    record_request::{add_status, infer_health, parse_record},
};
use crate::{
    domain::{Micros, UsageRecord},
    store::protocol::{Decision, FindGrantRequest, RecordResult, RecordStatus, Rejection},
};

impl Service {
    pub async fn record_spend(
        &self,
        request: pb::RecordSpendRequest,
    ) -> Result<pb::RecordSpendResponse> {
        let record = self.parse_record_request(request);
        let mut record = record.inspect_err(|error| self.report_failure(error))?;
        self.replace_unanswered_grant(&mut record).await?;
        Ok(self.execute_record(record).await?.into())
    }

    /// Returns the corrected cost of the call. `record` needs no fingerprint, because a permit that
    /// is never encoded is recorded only once.
    pub(crate) async fn record_usage(&self, mut record: Box<UsageRecord>) -> Result<Micros> {
        infer_health(&mut record);
        Ok(Micros(self.execute_record(*record).await?.result.cost_micros))
    }

    pub async fn record_batch(
        &self,
        batch: pb::BatchRecordSpendRequest,
    ) -> Result<pb::BatchRecordSpendResponse> {
        let (arrival, parse) = (Instant::now(), |request| self.parse_record_request(request));
        check_batch_size(batch.requests.len())?;
        let mut records: Vec<_> = batch.requests.into_iter().map(parse).collect();
        for record in records.iter_mut().flatten() {
            self.replace_unanswered_grant(record).await?;
        }
        let decisions = self.decide_records(records).await;
        self.replica.notify_observers(Event::Decided(Rpc::RecordBatch, arrival.elapsed()));
        let decisions = decisions.inspect_err(|error| self.report_failure(error))?;
        let results = decisions.into_iter().map(|result| match self.report_record(result) {
            Ok(decision) => decision.into(),
            Err(error) => pb::RecordSpendResponse { error: Some(error.into()), ..<_>::default() },
        });
        Ok(pb::BatchRecordSpendResponse { results: results.collect() })
    }

    pub(super) fn parse_record_request(
        &self,
        request: pb::RecordSpendRequest,
    ) -> Result<UsageRecord> {
        let store = &self.replica.store;
        let trace = self.create_trace(&request.request_id).map(|trace| add_status(trace, &request));
        let (seed, now) = (self.replica.checksum_seed, store.clock.now());
        let (record, failures) = parse_record(request, &store.policy.load(), seed, now)?;
        self.count_expression_failures(&record.provider, &failures);
        Ok(UsageRecord { trace, ..record })
    }

    /// A caller that failed open records its call without a permit, so a grant that it never
    /// received must not stay charged.
    pub(super) async fn replace_unanswered_grant(&self, record: &mut UsageRecord) -> Result<()> {
        let Some(id) = record.unanswered_acquisition else { return Ok(()) };
        let lookup = self.decide(FindGrantRequest(id)).await?;
        record.has_degraded_lookup = lookup.degraded;
        for grant in lookup.result {
            if let Some(refund) = grant.replace_with(record) {
                // A rejection means that the grant has been settled meanwhile.
                drop(self.batcher.execute(refund).await?);
            }
        }
        Ok(())
    }

    /// An `async fn` would keep two copies of `record` in its future.
    fn execute_record(
        &self,
        record: UsageRecord,
    ) -> impl Future<Output = Result<Decision<UsageRecord>>> {
        let arrival = Instant::now();
        let decision = if record.extra_parts.is_empty() {
            self.decide(record).left_future()
        } else {
            self.decide_records(vec![Ok(record)]).map(|results| results?.remove(0)).right_future()
        };
        decision.map(move |result| {
            self.replica.notify_observers(Event::Decided(Rpc::Record, arrival.elapsed()));
            self.report_record(result)
        })
    }

    /// Decides the parts of all valid `records` in one batch, and returns one result per record.
    async fn decide_records(
        &self,
        records: Vec<Result<UsageRecord>>,
    ) -> Result<Vec<Result<Decision<UsageRecord>>>> {
        let mut parts = Vec::with_capacity(records.len());
        let add_parts = |record: UsageRecord| {
            let start = parts.len();
            match record.extra_parts.is_empty() {
                true => parts.push(record),
                false => parts.extend(record.into_parts()),
            }
            parts.len() - start
        };
        let part_counts: Vec<_> = records.into_iter().map_ok(add_parts).collect();
        let mut decisions = self.batcher.execute_all(parts).await?;
        let results = part_counts.into_iter().map(|part_count| {
            let decision = decisions.by_ref().take(part_count?).reduce(add_part);
            decision.expect("each record has a part").map_err(Error::from)
        });
        Ok(results.collect())
    }

    fn report_record(
        &self,
        result: Result<Decision<UsageRecord>>,
    ) -> Result<Decision<UsageRecord>> {
        if let Ok(decision) = &result {
            self.replica.notify_record(&decision.request);
        }
        self.replica.notify_observers(match &result {
            Ok(decision) => {
                Event::Recorded { too_late: decision.result.status == RecordStatus::TooLate }
            }
            Err(error) => Event::Failed(error.into()),
        });
        result
    }
}

type PartResult = Result<Decision<UsageRecord>, Rejection>;

/// The first part decides whether the call was already recorded with other contents.
fn add_part(call: PartResult, part: PartResult) -> PartResult {
    let (call, part) = match (call?, part) {
        (call, Err(Rejection::Conflict)) => return Ok(call),
        (call, part) => (call, part?.result),
    };
    let result = Arc::new(RecordResult {
        cost_micros: call.result.cost_micros + part.cost_micros,
        day_totals: part.day_totals,
        status: call.result.status,
        repetition_count: 0,
        idempotency_record: None,
    });
    Ok(Decision { result, ..call })
}

//! Decides a batch without Redis: with the same script, on the mirror, within the reservation.

use std::{collections::VecDeque, num::NonZeroU64, sync::Arc};

use itertools::{Either, Itertools};

use super::Failover;
use crate::{
    domain::{Fingerprint, IdempotencyKey, Micros, Permit, Policy, UsageRecord},
    store::{
        StoreError,
        embedded::LuaRuntime,
        protocol::{
            BatchEncoder, BatchHeader, DECIDE, Grant, IdempotencyRecord, Operation,
            OperationResult, OutageContext, RecordStatus, decode_results, encode_msgpack,
        },
        reconciliation_log::LogEntry,
    },
};

/// A replica takes this many of its latest idempotency records into an outage.
const MAX_RECENT_RECORDS: usize = 200_000;

pub async fn decide_batch(
    failover: &Arc<Failover>,
    encoder: &mut BatchEncoder,
    operations: &mut Vec<Operation>,
) -> Result<Vec<OperationResult>, StoreError> {
    let mut log_full = false;
    loop {
        let replica_id = failover.context.replica_id.load_full();
        let reservation = failover.mirror.get_usable_reservation();
        let policy = failover.context.policy.load_full();
        let unreserved_fields = failover.mirror.list_unreserved_fields(&policy);
        let outage = Some(OutageContext {
            replica_id: &replica_id,
            deployment_id: failover.mirror.get_position().origin.unwrap_or_default(),
            reservation: reservation.as_deref(),
            unreserved_fields: if reservation.is_some() { &unreserved_fields } else { &[] },
            allowance: failover.snapshot.borrow().membership.get_allowance(),
            log_full,
        });
        let header = BatchHeader { outage, ..failover.context.build_header() };
        let input = encoder.encode_batch(operations, &policy, header);
        let writer_id = header.writer_id;
        let (batch, rejections) = (std::mem::take(operations), encoder.get_rejections().to_vec());
        let (embedded, failover) = (&failover.context.embedded, failover.clone());
        let attempt = embedded.run_task(move |runtime| {
            if failover.mirror.get_usable_reservation() != reservation {
                return Ok((batch, Attempt::ReservationChanged));
            } else if failover.mirror.count_pending_changes() > 0 {
                failover.mirror.write_pending(runtime, None);
            }
            failover.recent_records.lock().unwrap().import_records(runtime);
            runtime.run_uncommitted(|| {
                let response = runtime.run_script(&DECIDE, &input)?;
                let results = decode_results(&response.body, &rejections)?;
                let entry_count = failover.log.status.lock().unwrap().entry_count;
                let entries: Vec<_> = (batch.iter().zip(&results))
                    .flat_map(|decision| build_entries(decision, &policy))
                    .zip(entry_count + 1..)
                    .map(|(entry, number)| set_position(entry, (writer_id, number)))
                    .collect();
                // The log is written before the commit and the reply, so a crash loses no grant.
                let commit = || runtime.borrow_keyspace().commit_transaction();
                let is_final = log_full || failover.log.append_entries(&entries, commit).is_ok();
                if !entries.is_empty() {
                    failover.mirror.refresh_marker();
                }
                Ok((batch, if is_final { Attempt::Decided(results) } else { Attempt::LogFull }))
            })
        });
        let attempt = attempt.await?;
        *operations = attempt.0;
        match attempt.1 {
            Attempt::Decided(results) => return Ok(results),
            // What cannot be logged must not be granted, so the batch is decided again as denied.
            Attempt::LogFull => log_full = true,
            Attempt::ReservationChanged => {}
        }
    }
}

enum Attempt {
    Decided(Vec<OperationResult>),
    LogFull,
    ReservationChanged,
}

/// Returns the log entries for an operation that changed something.
fn build_entries(decision: (&Operation, &OperationResult), policy: &Policy) -> Vec<LogEntry> {
    match decision {
        (Operation::Acquire(request), OperationResult::Granted(granted))
            if granted.idempotency_record.is_some() || granted.is_open_repetition =>
        {
            let build_entry = |permit: Permit| {
                LogEntry::Grant(Grant {
                    permit,
                    repetition_position: granted.is_open_repetition.then_some((0, 0)),
                    lease_us: request.parameters.lease.map(|lease| lease.as_micros() as i64),
                    trace: request.trace.clone(),
                    fingerprint: request.parameters.fingerprint,
                    anonymous: request.parameters.anonymous,
                })
            };
            let parts = request.build_permit(granted, policy).into_owned().into_parts();
            parts.into_iter().map(build_entry).collect()
        }
        (Operation::Record(record), OperationResult::Recorded(result))
            if matches!(result.status, RecordStatus::Applied | RecordStatus::Unverified) =>
        {
            let logged_cost = record.permit.is_none().then_some(Micros(result.cost_micros));
            let pools = record.pools.iter().map(String::as_str);
            let current =
                policy.list_pools(&record.provider).filter(|_| record.day_offset.is_none());
            let pools = pools.chain(current).unique();
            vec![LogEntry::Record(UsageRecord {
                logged_cost,
                pools: pools.map(str::to_owned).collect(),
                repetition_count: NonZeroU64::new(result.repetition_count),
                ..record.clone()
            })]
        }
        _ => Vec::new(),
    }
}

fn set_position(mut entry: LogEntry, position: (u64, u64)) -> LogEntry {
    match &mut entry {
        LogEntry::Record(record) if record.permit.is_none() => record.log_position = Some(position),
        LogEntry::Grant(Grant { repetition_position: Some(unset), .. }) => *unset = position,
        _ => {}
    }
    entry
}

/// The idempotency records that Redis last stored for this replica, oldest first. With them, a
/// retry has no second effect even if an outage has begun since the first attempt.
#[derive(Default)]
pub struct RecentRecords {
    records: VecDeque<(NewRecord, IdempotencyRecord)>,
    /// How many of the newest records the embedded store lacks.
    unimported_count: usize,
}

impl RecentRecords {
    pub fn add_records(&mut self, operations: &[Operation], results: &[OperationResult]) {
        for (new_record, record) in list_new_records(operations, results) {
            if self.records.len() == MAX_RECENT_RECORDS {
                self.records.pop_front();
            }
            self.records.push_back((new_record, record.clone()));
            self.unimported_count += 1;
        }
    }

    fn import_records(&mut self, runtime: &LuaRuntime) {
        let start = self.records.len().saturating_sub(std::mem::take(&mut self.unimported_count));
        let imported = &mut runtime.borrow_keyspace().idempotency.imported;
        for (NewRecord { id, fingerprint, sequence }, record) in self.records.range(start..) {
            let sequence = sequence.map_or_default(|sequence| encode_msgpack(&sequence));
            let encoded = [&encode_msgpack(fingerprint), &*record.0, &sequence].concat();
            imported.insert(*id.as_bytes(), encoded.into());
        }
    }

    /// Frees the embedded store's copies after an outage.
    pub fn discard_imported(&mut self, runtime: &LuaRuntime) {
        runtime.borrow_keyspace().idempotency.imported = Default::default();
        self.unimported_count = self.records.len();
    }
}

/// The parts of an id's stored value that its [`IdempotencyRecord`] lacks.
pub struct NewRecord {
    id: IdempotencyKey,
    fingerprint: Fingerprint,
    /// The last field of a grant's record.
    sequence: Option<NonZeroU64>,
}

/// Returns the idempotency records that a batch has created.
pub fn list_new_records<'a>(
    operations: &'a [Operation],
    results: &'a [OperationResult],
) -> impl Iterator<Item = (NewRecord, &'a IdempotencyRecord)> {
    operations.iter().zip(results).flat_map(|decision| match decision {
        (Operation::Acquire(request), OperationResult::Granted(granted))
            if !request.parameters.anonymous =>
        {
            let parts = std::iter::once(granted).chain(&granted.extra_parts).zip(0..);
            Either::Left(parts.filter_map(|(part, index)| {
                let id = if index == 0 { request.id } else { request.id.derive_part(index) };
                let (fingerprint, sequence) =
                    (request.parameters.fingerprint, NonZeroU64::new(part.sequence));
                Some((NewRecord { id, fingerprint, sequence }, part.idempotency_record.as_ref()?))
            }))
        }
        (Operation::Record(record), OperationResult::Recorded(result)) => {
            let fingerprint = record.fingerprint;
            let new_record = record.id.map(|id| NewRecord { id, fingerprint, sequence: None });
            Either::Right(new_record.zip(result.idempotency_record.as_ref()).into_iter())
        }
        _ => Either::Right(None.into_iter()),
    })
}

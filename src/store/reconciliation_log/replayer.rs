//! Replays one log file in batches, each of which the store applies at most once.
//!
//! The store keeps each log's committed offset, and accepts only a batch that starts there.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use serde::Serialize;

use super::{LogEntry, LogReader, UndeliveredRecord, insert_refunds};
use crate::{
    domain::{Policy, SkuPart, UsageRecord},
    store::{
        call_log::CallLog,
        executor::ScriptExecutor,
        protocol::{
            BatchEncoder, BatchHeader, DECIDE, Keys, LogRange, Operation, OperationResult,
            RecordStatus, ScriptStatus, decode_results,
        },
    },
};

/// A batch of this many entries blocks Redis for a few milliseconds.
pub const MIN_BATCH_ENTRIES: u64 = 500;
/// A client's log or a version-1 log depends on its committed offset, which therefore outlives any
/// history. The offset of any other log only saves time, because each entry has a sequence number.
const OFFSET_TTL_DAYS: [i64; 2] = [4000, 35];

pub struct LogReplayer {
    pub summary: ReplaySummary,
    /// The number of the log's entries that the store has.
    pub committed_offset: u64,
    pub reader: LogReader,
    /// As in [`LogRange`].
    pub skips_unknown_permits: bool,
    path: PathBuf,
    offset_key: String,
    encoder: BatchEncoder,
    operations: Vec<Operation>,
}

/// The outcomes of a log's entries, as `reconcile --json` prints them.
#[derive(Debug, Default, Clone, Serialize)]
pub struct ReplaySummary {
    /// Entries that an earlier replay committed.
    pub earlier: u64,
    pub grants: u64,
    pub records: u64,
    /// The cost that the grants were charged when they were made.
    pub granted_micros: i64,
    /// Calls that had already reached the store by another path.
    pub duplicates: u64,
    /// Records whose permits the store cannot verify. They may have raised totals, and lowered none.
    pub uncertain: u64,
    /// Records that conflict with another record of their permit, or would overflow a total.
    pub refused: u64,
    pub damaged: u64,
    /// The log ends in an incomplete line.
    pub torn: bool,
    /// The replicas whose reservations have ended, because their logs are complete.
    pub released: Vec<String>,
}

impl LogReplayer {
    /// The outcomes are added to `summary`.
    pub fn open(path: &Path, keys: &Keys, summary: ReplaySummary) -> anyhow::Result<Self> {
        let reader = open_reader(path)?;
        Ok(Self {
            summary,
            committed_offset: 0,
            skips_unknown_permits: false,
            path: path.to_owned(),
            offset_key: keys.build_log_key(&reader.header.id),
            reader,
            encoder: BatchEncoder::new(keys.clone()),
            operations: Vec::new(),
        })
    }

    /// Reads the next batch from the first `max_bytes` of the file. Returns false if it is empty.
    /// `handle_damaged` gets the line number and the problem, and skips the line by returning `Ok`.
    pub fn read_batch(
        &mut self,
        max_entries: u64,
        max_bytes: u64,
        parse_undelivered: impl Fn(UndeliveredRecord) -> Result<UsageRecord, String>,
        handle_damaged: impl Fn(u64, &str) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        self.operations.clear();
        self.reader.lines.discard_read_ahead()?;
        while self.reader.entry_count < self.committed_offset + max_entries
            && self.reader.get_byte_offset() < max_bytes
            && let Some(entry) = self.reader.read_entry()?
        {
            let operation = entry.and_then(|entry| match entry {
                LogEntry::Grant(grant) => Ok(grant.into()),
                LogEntry::Record(record) => Ok(record.into()),
                LogEntry::Fence(fence) => Ok(fence.into()),
                LogEntry::Undelivered(record) => parse_undelivered(record).map(Operation::Record),
            });
            match operation {
                Ok(Operation::Record(record)) if !record.extra_parts.is_empty() => {
                    self.operations.extend(record.into_parts().into_iter().map(Operation::Record));
                }
                Ok(operation) => self.operations.push(operation),
                Err(problem) => {
                    handle_damaged(self.reader.lines.line_number, &problem)?;
                    self.summary.damaged += 1;
                }
            }
        }
        self.summary.torn |= self.reader.is_torn;
        Ok(self.reader.entry_count > self.committed_offset)
    }

    /// Sends the batch that was read last, or seeks to the committed offset if the batch does not
    /// start there. Returns the encoded changes, and an estimate of the ids that were stored.
    pub async fn commit_batch(
        &mut self,
        executor: &dyn ScriptExecutor,
        policy: &Arc<Policy>,
        header: BatchHeader<'_>,
        call_log: &CallLog,
    ) -> anyhow::Result<(Vec<u8>, usize)> {
        let operations = std::mem::take(&mut self.operations);
        self.operations =
            insert_refunds(operations, executor, &mut self.encoder, policy, header).await?;
        let ttl_days = OFFSET_TTL_DAYS[usize::from(self.reader.header.has_sequence_numbers())];
        let log_range = Some(LogRange {
            key: &self.offset_key,
            expires_at_s: header.now_us / 1_000_000 + ttl_days * 86_400,
            start_offset: self.committed_offset,
            end_offset: self.reader.entry_count,
            skips_unknown_permits: self.skips_unknown_permits,
        });
        // With a writer id, the store books the permits of any deployment. A replica has accepted its
        // log's records, and a Redis that has lost data may not know their deployment yet.
        let writer_id = header.writer_id.max(self.reader.header.replica_id.is_some().into());
        let logs_calls = call_log.is_enabled();
        let header = BatchHeader { log_range, logs_calls, writer_id, ..header };
        let input = self.encoder.encode_batch(&self.operations, policy, header);
        let position = (self.offset_key.clone(), self.reader.entry_count);
        let was_unanswered = call_log.set_replay_unanswered(&position, true);
        let response = executor.execute_script(&DECIDE, &input).await?;
        let is_mismatch = response.status == ScriptStatus::OffsetMismatch;
        call_log.set_replay_unanswered(&position, was_unanswered && is_mismatch);
        // Only the embedded store returns this status, which is an error from Redis.
        let is_refused = response.status == ScriptStatus::Refused;
        ensure!(!is_refused, "{}", String::from_utf8_lossy(&response.body));
        if is_mismatch {
            let offset: u64 = rmp_serde::from_slice(&response.body)?;
            if call_log.set_replay_unanswered(&(self.offset_key.clone(), offset), false) {
                call_log.log_batch(&[], &[], &response.body).await?;
            }
            self.summary.earlier += offset.saturating_sub(self.committed_offset);
            (self.committed_offset, self.reader) = (offset, open_reader(&self.path)?);
            self.reader.skip_entries(offset)?;
            return Ok((response.changes, 0));
        }
        let results = decode_results(&response.body, &[])?;
        call_log.log_batch(&self.operations, &results, &response.body).await?;
        self.count_batch(&results);
        Ok((response.changes, self.operations.len()))
    }

    /// Adds the batch to the summary and moves past it. An entry without a result counts as applied.
    pub fn count_batch(&mut self, results: &[OperationResult]) {
        use OperationResult::{Duplicate, Recorded};
        let summary = &mut self.summary;
        // A call is counted by its first part.
        let is_extra = |sku: &Option<Arc<SkuPart>>| sku.as_ref().is_some_and(|sku| sku.index > 0);
        for (index, operation) in self.operations.iter().enumerate() {
            match (operation, results.get(index)) {
                (Operation::Fence(_) | Operation::RetireWriter(_), _) => {}
                (Operation::ReplayGrant(grant), _) if grant.repetition_position.is_some() => {}
                (Operation::Record(record), _)
                    if record.is_undelivered || is_extra(&record.sku) => {}
                (Operation::ReplayGrant(grant), Some(Duplicate)) if is_extra(&grant.permit.sku) => {
                }
                (_, Some(Recorded(result))) if result.status == RecordStatus::Unverified => {
                    summary.uncertain += 1;
                }
                (_, Some(Recorded(result))) if result.status == RecordStatus::Duplicate => {
                    summary.duplicates += 1;
                }
                (_, Some(Duplicate)) => summary.duplicates += 1,
                (Operation::ReplayGrant(grant), _) => {
                    let cost_micros = grant.permit.claims.cost.0;
                    summary.granted_micros = summary.granted_micros.saturating_add(cost_micros);
                    summary.grants += u64::from(!is_extra(&grant.permit.sku));
                }
                (_, Some(Recorded(_)) | None) => summary.records += 1,
                _ => summary.refused += 1,
            }
        }
        self.committed_offset = self.reader.entry_count;
    }
}

fn open_reader(path: &Path) -> anyhow::Result<LogReader> {
    let reader = LogReader::open(path).and_then(|reader| reader.context("it has no header"));
    reader.with_context(|| format!("cannot read {}", path.display()))
}

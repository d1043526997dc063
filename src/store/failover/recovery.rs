//! Performs the steps that restore Redis from the mirror and replay the log into it.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{Failover, mirror::MirrorPosition, state_machine::Event};
use crate::{
    domain::generate_id,
    store::{
        StoreError,
        embedded::{Page, Section},
        executor::{ScriptExecutor, execute_request},
        protocol::{
            BatchEncoder, BatchHeader, DECIDE, MergeRowsRequest, OUTAGE_WRITER_IDS, Operation,
            SenderContext, decode_results, key_names,
        },
        reconciliation_log::{LogReplayer, ReplaySummary, insert_refunds},
    },
};

/// During a long replay, the mirror is flushed when it has queued this many change sets.
const MAX_PENDING_CHANGES: usize = 50;

/// The progress of one attempt. Every step is idempotent, so an attempt can always start over.
#[derive(Default)]
pub struct Recovery {
    last_restored_page: Page,
    section: Section,
    restored_row_count: u64,
    segment_index: usize,
    replayer: Option<LogReplayer>,
    /// The number of entries in the segments before `segment_index`.
    finished_entry_count: u64,
    damaged_paths: Vec<PathBuf>,
}

impl Recovery {
    /// Merges the mirror's next page into Redis.
    pub async fn restore_page(
        &mut self,
        failover: &Failover,
        executor: &dyn ScriptExecutor,
    ) -> Result<Event, StoreError> {
        let context = &failover.context;
        let (keys, previous) = (context.keys.clone(), std::mem::take(&mut self.last_restored_page));
        let mut section = self.section;
        let page = context.embedded.read_snapshot(move |mirror| {
            let mut page = mirror.read_page(&keys, &previous, Some(section))?;
            while page.hashes.is_empty()
                && let Some(next_section) = section.get_next()
            {
                section = next_section;
                page = mirror.read_page(&keys, &Page::default(), Some(section))?;
            }
            Ok((page, section))
        });
        (self.last_restored_page, self.section) = page.await?;
        let (now_us, Page { origin, hashes }) = (context.clock.now_us(), &self.last_restored_page);
        let position = failover.mirror.get_position();
        let origin = origin.or(position.origin).unwrap_or_default();
        let request = MergeRowsRequest {
            now_us,
            is_replicated: true,
            mirror_epoch: Some(&position.epoch),
            origin,
            new_origin: None,
            rolling_limits: &<_>::default(),
            deployment_rows: &[],
            exported_at_us: 0,
            hashes,
        };
        let (row_count, _) = execute_request(executor, request).await?;
        self.restored_row_count += row_count;
        if !hashes.is_empty() {
            return Ok(Event::PageRestored);
        }
        tracing::warn!(rows = self.restored_row_count, "restored Redis from this replica's mirror");
        // The next heartbeat may show another loss, whose restoration must begin with the first page.
        *self = Self::default();
        Ok(Event::MirrorRestored)
    }

    /// Replays one batch. Returns the bytes that remain, or `None` if another segment follows. Only
    /// a step that finds nothing to replay returns zero.
    pub async fn replay_batch(
        &mut self,
        failover: &Failover,
        executor: &dyn ScriptExecutor,
        max_entries: u64,
    ) -> Result<Option<u64>, StoreError> {
        let (context, log) = (&failover.context, &failover.log);
        // A segment is final only if its successor existed before its length was read.
        let is_last = log.get_segment(self.segment_index + 1).is_none();
        let Some(segment) = log.get_segment(self.segment_index) else { return Ok(Some(0)) };
        let path = &segment.path;
        let replayer = match &mut self.replayer {
            Some(replayer) => replayer,
            None if !path.exists() => {
                tracing::error!(
                    ?path,
                    "a reconciliation log was removed, and its entries are lost"
                );
                self.segment_index += 1;
                return Ok(None);
            }
            none => none.insert(LogReplayer::open(path, &context.keys, ReplaySummary::default())?),
        };
        let reject_undelivered = |_| Err("only a client's log has undelivered records".to_owned());
        let skip_damaged = |line: u64, problem: &str| {
            tracing::error!(?path, line, "skipping a damaged log entry: {problem}");
            Ok(())
        };
        let has_entries = replayer.read_batch(
            max_entries,
            segment.byte_count,
            reject_undelivered,
            skip_damaged,
        )?;
        if replayer.summary.damaged > 0 && !self.damaged_paths.contains(path) {
            self.damaged_paths.push(path.clone());
        }
        if !has_entries {
            if !is_last {
                self.finished_entry_count += replayer.committed_offset;
                (self.segment_index, self.replayer) = (self.segment_index + 1, None);
            }
            return Ok(is_last.then_some(0));
        }
        let (position, policy) = (failover.mirror.get_position(), context.policy.load_full());
        let header = build_replay_header(failover, &position);
        let (changes, id_count) =
            replayer.commit_batch(executor, &policy, header, &context.call_log).await?;
        failover.mirror.enqueue_changes(changes)?;
        context.lock_retention().add_ids(id_count);
        let replayed_count = self.finished_entry_count + replayer.committed_offset;
        log.status.lock().unwrap().replayed_count = replayed_count;
        if failover.mirror.count_pending_changes() > MAX_PENDING_CHANGES {
            failover.mirror.flush_pending().await;
        }
        let byte_count = log.get_segment(self.segment_index).unwrap_or(segment).byte_count;
        Ok(is_last.then(|| byte_count.saturating_sub(replayer.reader.get_byte_offset()).max(1)))
    }

    /// Replays the rest of the log, and then the fences that could not be logged.
    pub async fn replay_tail(
        &mut self,
        failover: &Failover,
        executor: &dyn ScriptExecutor,
        max_entries: u64,
    ) -> Result<(), StoreError> {
        while self.replay_batch(failover, executor, max_entries).await? != Some(0) {}
        let fences: Vec<_> =
            failover.log.list_pending_fences().into_iter().map(Operation::Fence).collect();
        if !fences.is_empty() {
            let (context, position) = (&failover.context, failover.mirror.get_position());
            let header = build_replay_header(failover, &position);
            let mut encoder = BatchEncoder::new(context.keys.clone());
            let policy = context.policy.load_full();
            let operations =
                insert_refunds(fences, executor, &mut encoder, &policy, header).await?;
            let input = encoder.encode_batch(&operations, &policy, header);
            let response = executor.execute_script(&DECIDE, &input).await?;
            failover.mirror.enqueue_changes(response.changes)?;
            let results = decode_results(&response.body, &[])?;
            context.call_log.log_batch(&operations, &results, &response.body).await?;
        }
        Ok(())
    }

    /// Deletes the log and the outage's local changes, all of which Redis has. Returns the keys of
    /// the offsets that Redis no longer needs.
    pub async fn clear_outage_data(self, failover: &Arc<Failover>) -> Vec<String> {
        let shared = failover.clone();
        let clear = failover.context.embedded.run_task(move |runtime| {
            // The mirror must have the replayed rows before the overlay is deleted.
            shared.mirror.write_pending(runtime, None);
            shared.recent_records.lock().unwrap().discard_imported(runtime);
            // What was used of the reservation stays used until the replica takes the next one.
            let usage_key = shared.context.keys.build_key(key_names::OUTAGE_USAGE);
            // The overlay has the last sequence number of the writer's permits.
            shared.context.local_writer_id.store(generate_id(OUTAGE_WRITER_IDS), Relaxed);
            runtime.run_transaction(|| Ok(runtime.borrow_keyspace().clear_overlay(&usage_key)?))
        });
        if let Err(error) = clear.await {
            tracing::error!("cannot clear the outage's changes from the mirror: {error}");
        }
        failover.writers.remove_fenced();
        let log_ids = failover.log.delete_segments(&self.damaged_paths);
        log_ids.iter().map(|id| failover.context.keys.build_log_key(id)).collect()
    }
}

fn build_replay_header<'a>(failover: &Failover, position: &'a MirrorPosition) -> BatchHeader<'a> {
    let sender = Some(SenderContext::for_replay(&position.epoch, position.seen_sequence));
    BatchHeader { sender, ..failover.context.build_header() }
}

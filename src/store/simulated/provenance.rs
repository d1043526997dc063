//! Tracks which scripts' writes Redis and each mirror have, to tell which writes were really lost.
//!
//! It follows only the messages. It never reads the result of a merge, so a merge that drops a
//! write cannot excuse itself.

use std::time::Duration;

use redis::{RedisResult, Value};
use tokio::time::Instant;

use super::{Environment, ProcessId, ScriptSet};
use crate::store::protocol::{
    ChangeSet, DECIDE, HEARTBEAT, MERGE_ROWS, Script, ScriptResponse, ScriptStatus,
};

/// Stands for the list of members, which heartbeats write and return.
const MEMBERS_KEY: &str = "members";
/// A disconnected replica sends its next heartbeat within this time.
const RECONNECT_TIME: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ScriptKind {
    Decide,
    Heartbeat,
    MergeRows,
    Other,
}

/// One script that a process sent. The network may run it any number of times.
pub struct ScriptRun {
    pub process: ProcessId,
    pub kind: ScriptKind,
    /// The process was online when it sent the script, so Redis had its whole log.
    pub was_online: bool,
    /// The mirrored keys that the script changed. A merge has none, as it makes no write of its own.
    written_keys: Vec<String>,
    pub is_answered: bool,
    /// The script is a heartbeat of a replica that has taken a reservation.
    pub reports_reservation: bool,
    /// For the empty page that ends a merge, the mirror's writes. Earlier pages have parts of them.
    merged_writes: ScriptSet,
}

/// What a response carries to a mirror: the effect of `writes` on `keys`.
#[derive(Default)]
pub(super) struct Transfer {
    keys: Vec<String>,
    writes: ScriptSet,
}

impl ScriptRun {
    pub fn is_write(&self) -> bool {
        !self.written_keys.is_empty()
    }
}

impl Environment {
    /// Returns the script's index, or `None` if `command` runs no script.
    pub(super) fn add_script_run(&mut self, id: ProcessId, command: &[Vec<u8>]) -> Option<usize> {
        // An empty input only probes for a function.
        let [_, code, _, _, _, input] = command else { return None };
        if input.is_empty() {
            return None;
        }
        let is_script = |script: &Script| {
            let function_name = script.function.as_ref().map_or("", |function| &function.name);
            [&*script.sha, &script.eval_source, function_name].map(str::as_bytes).contains(&&**code)
        };
        let kinds = [
            (&DECIDE, ScriptKind::Decide),
            (&HEARTBEAT, ScriptKind::Heartbeat),
            (&MERGE_ROWS, ScriptKind::MergeRows),
        ];
        let kind = kinds.into_iter().find(|(script, _)| is_script(script));
        let kind = kind.map_or(ScriptKind::Other, |(_, kind)| kind);
        let process = &self.processes[id.0];
        self.script_runs.push(ScriptRun {
            process: id,
            kind,
            was_online: process.is_online(),
            written_keys: Vec::new(),
            is_answered: false,
            reports_reservation: kind == ScriptKind::Heartbeat
                && memchr::memmem::find(command.last()?, b"other_holders").is_some(),
            merged_writes: match kind {
                ScriptKind::MergeRows if command.last()?.ends_with(b"hashes\x90") => {
                    process.persisted_writes.clone()
                }
                _ => ScriptSet::new(),
            },
        });
        Some(self.script_runs.len() - 1)
    }

    pub(super) fn execute_command(
        &mut self,
        command: &[Vec<u8>],
        script_index: Option<usize>,
    ) -> (RedisResult<Value>, Transfer) {
        let now_us = self.get_redis_time().timestamp_micros();
        let Some(index) = script_index else {
            return (self.redis.execute_command(command, now_us), Transfer::default());
        };
        let (redis, run, meta_key) = (&mut self.redis, &mut self.script_runs[index], &command[3]);
        let previous_sequence = redis.get_meta_field(meta_key, "sequence");
        let reply = redis.execute_command(command, now_us);
        let parts: Vec<Vec<u8>> = reply.as_ref().map_or(Vec::new(), |reply| {
            reply
                .as_sequence()
                .unwrap()
                .iter()
                .map(|part| redis::from_redis_value_ref(part).unwrap())
                .collect()
        });
        let response = ScriptResponse::from_iter(parts);
        if memchr::memmem::find(&response.body, b"has_clock_jumped").is_some() {
            // The replica refuses Redis's time, so it is not live until it tries again.
            let process = &mut self.processes[run.process.0];
            process.delayed_until = process.delayed_until.max(Instant::now() + RECONNECT_TIME);
            self.update_unmirrored_writes();
            return (reply, Transfer::default());
        }
        if reply.is_err() && run.kind == ScriptKind::Heartbeat {
            // Redis lacked the script, so this was no heartbeat.
            run.kind = ScriptKind::Other;
        }
        let is_success = reply.is_ok() && response.status == ScriptStatus::Ok;
        let keys = match ChangeSet::<String>::decode(&response.changes) {
            Ok(changes) => changes.hashes.into_iter().map(|hash| hash.key).collect(),
            Err(_) if is_success && run.kind == ScriptKind::Heartbeat => {
                vec![MEMBERS_KEY.to_owned()]
            }
            Err(_) => Vec::new(),
        };
        if run.kind == ScriptKind::MergeRows && is_success {
            redis.writes.extend(&run.merged_writes);
        } else if redis.get_meta_field(meta_key, "sequence") != previous_sequence {
            run.written_keys.clone_from(&keys);
            redis.writes.insert(index);
        }
        if run.kind == ScriptKind::Decide && run.is_write() || run.kind == ScriptKind::MergeRows {
            let row = redis.find_negative_row();
            self.failure = self
                .failure
                .take()
                .or(row.map(|row| format!("negative total: script {index} wrote {row}")));
        }
        // A batch returns only the rows that it wrote, and the other scripts return whole hashes.
        let writes = match run.kind {
            ScriptKind::Decide => [index].into(),
            _ if keys.is_empty() => ScriptSet::new(),
            _ => &redis.writes - &self.processes[run.process.0].mirrored_writes,
        };
        if let Some(origin) = redis.get_meta_field(meta_key, "origin") {
            // A replica without a mirror has found Redis empty, and cannot know that it lost data.
            if self.deployment_ids.last().is_some_and(|last| *last != origin) {
                self.mark_missing_writes_unmirrored();
            }
            self.deployment_ids.push(origin);
            self.deployment_ids.dedup();
        }
        (reply, Transfer { keys, writes })
    }

    pub(super) fn accept_response(&mut self, script_index: usize, transfer: Transfer) {
        self.script_runs[script_index].is_answered = true;
        let process = &mut self.processes[self.script_runs[script_index].process.0];
        for key in transfer.keys {
            process.writes_by_key.entry(key).or_default().extend(&transfer.writes);
        }
        for index in &transfer.writes - &process.mirrored_writes {
            let has_write =
                |key| process.writes_by_key.get(key).is_some_and(|writes| writes.contains(&index));
            if self.script_runs[index].written_keys.iter().all(has_write) {
                process.mirrored_writes.insert(index);
            }
        }
    }

    /// Must follow every event after which Redis has fewer writes, or fewer replicas are live.
    pub(super) fn update_unmirrored_writes(&mut self) {
        let live_ids = (0..self.processes.len()).filter(|&index| self.is_live(ProcessId(index)));
        let mirrors: Vec<_> =
            live_ids.map(|index| &self.processes[index].mirrored_writes).collect();
        let is_lost = |index: &usize| {
            self.script_runs[*index].is_write()
                && !self.redis.writes.contains(index)
                && !mirrors.iter().any(|writes| writes.contains(index))
        };
        let lost: Vec<_> = (0..self.script_runs.len()).filter(is_lost).collect();
        self.unmirrored_writes.extend(lost);
    }

    /// For an event after which Redis does not wait for the live replicas' mirrors.
    fn mark_missing_writes_unmirrored(&mut self) {
        let indexes =
            (0..self.script_runs.len()).filter(|index| self.script_runs[*index].is_write());
        self.unmirrored_writes.extend(indexes.filter(|index| !self.redis.writes.contains(index)));
    }

    /// Returns whether Redis has the write of the script at `index`.
    pub fn has_write(&self, index: usize) -> bool {
        self.redis.writes.contains(&index)
    }
}

//! Decides a replica's failover. It performs no I/O, takes no lock and reads no clock.

mod messages;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};

pub use messages::{Action, Effect, Event, HeartbeatFlags, Holding, Observation};

use super::membership::{Membership, build_reservation};
use crate::{
    domain::status::StoreState,
    store::{StoreError, protocol::HeartbeatResponse, reconciliation_log::MIN_BATCH_ENTRIES},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// The interval while the replica is not online.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);
/// The interval while the mirror lags, and for `RECALL_DURATION` after a recall, which is often
/// followed by another.
const URGENT_INTERVAL: Duration = Duration::from_millis(20);
const RECALL_DURATION: Duration = Duration::from_secs(1);
/// Once the fleet has changed nothing for this long, a poll replaces every second heartbeat.
const MIN_IDLE_TIME: Duration = Duration::from_secs(2);
/// Heartbeats during a recovery are rarer, so that slow ones leave time for the work.
const RECOVERY_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const PRIMARY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Ids are expired after each heartbeat that shows some as due. The ids of open grants and those
/// that no bucket lists are expired at this interval.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(2);
/// Pulls are spaced to average this rate, but by no more than `MAX_PULL_DELAY`.
const PULL_BYTES_PER_SECOND: f64 = 400_000.0;
const MAX_PULL_DELAY: Duration = Duration::from_millis(750);
/// Replay batches grow to this size while the log grows nearly as fast, as with a distant Redis.
const MAX_BATCH_ENTRIES: u64 = 4000;
/// Few log entries are shorter.
const ENTRY_BYTES: u64 = 240;

pub struct StateMachine {
    pub snapshot: Snapshot,
    task: Task,
    is_connected: bool,
    /// The next heartbeat must report these two.
    is_reconnecting: bool,
    missing_key: Option<String>,
    batch_entries: u64,
    /// What the last heartbeat reported, and the last recall that a response has named.
    reported: Holding,
    recall_sequence: i64,
    /// The change sequence number in the last heartbeat response.
    change_sequence: i64,
    /// These six are values of [`Observation::uptime`].
    last_activity_at: Duration,
    urgent_until: Duration,
    last_heartbeat_at: Duration,
    next_primary_check_at: Duration,
    next_pull_at: Duration,
    next_expiry_at: Duration,
    effects: Vec<Effect>,
}

/// The part of the state that batchers and health checks read.
#[derive(Clone)]
pub struct Snapshot {
    pub state: StoreState,
    pub detail: String,
    /// When the replica last entered or left `Online`.
    pub since: DateTime<Utc>,
    /// The number of failures so far. Each one invalidates all connections.
    pub generation: u64,
    pub membership: Membership,
}

#[derive(Debug, PartialEq)]
enum Task {
    /// Sends heartbeats and, while online, pulls changes.
    Monitor,
    /// Merges the mirror into a Redis that has begun `epoch`.
    Restore { epoch: Arc<str>, origin: u64 },
    /// Replays the log while calls are still decided locally, and blocks the batchers for the tail.
    Replay { remaining_bytes: Option<u64> },
    /// A replica that stops during an outage stays registered, because its log is pending.
    Leave,
}

impl StateMachine {
    /// The first event must be `TimerExpired`.
    pub fn new(membership: Membership, has_backlog: bool, now: DateTime<Utc>) -> Self {
        let (state, detail) = (StoreState::Outage, "connecting to Redis".to_owned());
        Self {
            snapshot: Snapshot { state, detail, since: now, generation: 0, membership },
            task: Task::Monitor,
            is_connected: false,
            is_reconnecting: has_backlog,
            missing_key: None,
            batch_entries: MIN_BATCH_ENTRIES,
            reported: Holding::default(),
            recall_sequence: 0,
            change_sequence: 0,
            last_activity_at: Duration::ZERO,
            urgent_until: Duration::ZERO,
            last_heartbeat_at: Duration::ZERO,
            next_primary_check_at: Duration::ZERO,
            next_pull_at: Duration::ZERO,
            next_expiry_at: Duration::ZERO,
            effects: Vec::new(),
        }
    }

    /// The caller must publish `snapshot`, then apply the effects in order, then run the action.
    pub fn handle_event(&mut self, event: Event, now: &Observation) -> (Vec<Effect>, Action) {
        let action = self.select_action(event, now);
        (std::mem::take(&mut self.effects), action)
    }

    fn select_action(&mut self, event: Event, now: &Observation) -> Action {
        let (is_online, must_report) = (self.is_online(), self.must_report(now.holding));
        match (event, &mut self.task) {
            (Event::ShutdownRequested, _) => {
                self.task = Task::Leave;
                Action::BlockBatchers
            }
            (Event::Failed(error), _) => self.handle_failure(error, now),
            (Event::TimerExpired, _) if !self.is_connected => Action::Connect,
            (Event::TimerExpired, _) if now.uptime >= self.next_primary_check_at => {
                self.next_primary_check_at = now.uptime + PRIMARY_CHECK_INTERVAL;
                Action::CheckPrimary
            }
            (Event::TimerExpired | Event::Connected, _) => {
                self.is_connected = true;
                self.start_heartbeat(now)
            }
            (Event::HeartbeatReceived(response), _) => self.handle_heartbeat(&response, now),
            (Event::ChangesPulled { .. }, _) if must_report => {
                self.next_pull_at = now.uptime;
                self.start_heartbeat(now)
            }
            (Event::ChangesPulled { is_lagging: true, .. }, _) => Action::Sleep(URGENT_INTERVAL),
            (Event::ChangesPulled { byte_count, .. }, _) => {
                let delay = Duration::from_secs_f64(byte_count as f64 / PULL_BYTES_PER_SECOND);
                self.next_pull_at = now.uptime + delay.min(MAX_PULL_DELAY);
                self.select_sleep(now)
            }
            (Event::BatchersBlocked, Task::Restore { .. }) => {
                // The batches that were in flight have queued their rows, which the restore needs.
                self.effects.extend([Effect::UnblockBatchers, Effect::SaveMirror]);
                Action::RestorePage
            }
            (Event::BatchersBlocked, Task::Replay { .. }) => Action::ReplayTail(self.batch_entries),
            (Event::BatchersBlocked, _) if is_online => {
                self.effects.push(Effect::RevokeReservation);
                self.start_heartbeat(now)
            }
            (Event::BatchersBlocked, _) => self.save_and_stop(),
            (Event::PageRestored, _) => self.continue_recovery(Action::RestorePage, now),
            (Event::MirrorRestored, Task::Restore { epoch, origin }) => {
                let (epoch, origin) = (epoch.clone(), *origin);
                self.effects.push(Effect::AdoptEpoch { epoch, origin, continues: false });
                self.task = Task::Monitor;
                self.start_heartbeat(now)
            }
            (Event::BatchReplayed(remaining), Task::Replay { remaining_bytes }) => {
                let previous = std::mem::replace(remaining_bytes, remaining);
                match self.adapt_batch_size(previous, remaining) {
                    false => self.continue_recovery(Action::ReplayBatch(self.batch_entries), now),
                    true => Action::BlockBatchers,
                }
            }
            (Event::TailReplayed, _) => Action::ClearOutageData,
            (Event::TailTimedOut, _) => {
                self.effects.push(Effect::UnblockBatchers);
                self.finish_round(now)
            }
            (Event::OutageDataCleared, _) => {
                self.enter_state(StoreState::Online, "", now);
                (self.task, self.batch_entries) = (Task::Monitor, MIN_BATCH_ENTRIES);
                self.effects.push(Effect::UnblockBatchers);
                self.start_heartbeat(now)
            }
            (event, task) => unreachable!("no action of {task:?} produces {event:?}"),
        }
    }

    fn handle_heartbeat(&mut self, response: &HeartbeatResponse, now: &Observation) -> Action {
        // A failure would have cancelled the heartbeat, so it has reported the current values.
        (self.is_reconnecting, self.missing_key) = (false, None);
        let is_online = self.is_online();
        self.snapshot.membership.apply_heartbeat(response, is_online);
        let has_changed = response.change_sequence != self.change_sequence;
        if has_changed || !is_online || now.is_retention_shortened {
            (self.change_sequence, self.last_activity_at) = (response.change_sequence, now.uptime);
        }
        if response.is_superseded && self.task != Task::Leave {
            self.effects.push(Effect::ReplaceReplicaId);
            return self.start_heartbeat(now);
        }
        let (expected_epoch, next_step) = match &self.task {
            Task::Monitor => return self.select_task(response, now),
            Task::Restore { epoch, .. } => (epoch, Action::RestorePage),
            Task::Replay { .. } => (&now.mirror.epoch, Action::ReplayBatch(self.batch_entries)),
            Task::Leave => {
                (self.snapshot.state, self.snapshot.membership.allowance) =
                    (StoreState::Outage, None);
                return self.save_and_stop();
            }
        };
        if **expected_epoch != *response.epoch {
            let error = StoreError::Unavailable("Redis has lost data again".to_owned());
            return self.handle_failure(error, now);
        }
        self.effects.extend(now.is_retention_shortened.then_some(Effect::ExpireIds));
        next_step
    }

    /// Compares Redis with the mirror, and starts whatever brings them in line.
    fn select_task(&mut self, response: &HeartbeatResponse, now: &Observation) -> Action {
        let is_expiry_due = now.uptime >= self.next_expiry_at || now.is_retention_shortened;
        if response.has_due_ids || is_expiry_due && response.id_count > 0 {
            self.next_expiry_at = now.uptime + EXPIRY_INTERVAL;
            self.effects.push(Effect::ExpireIds);
        }
        if response.recall_sequence > self.recall_sequence {
            (self.recall_sequence, self.next_pull_at) = (response.recall_sequence, now.uptime);
            self.urgent_until = now.uptime + RECALL_DURATION;
        }
        let (epoch, origin) = (Arc::<str>::from(&*response.epoch), response.origin);
        let (is_new_epoch, continues) = (now.mirror.epoch != epoch, response.continues_mirror);
        // Even an empty mirror is merged if it has another origin, which the replica's permits name.
        let is_empty =
            now.mirror.seen_sequence == 0 && now.mirror.origin.is_none_or(|own| own == origin);
        if response.awaits_members && !response.restoring {
            // Redis refuses every batch until this replica adopts the new epoch.
            self.enter_state(StoreState::Outage, "Redis has restarted", now);
            self.finish_round(now)
        } else if is_new_epoch && (is_empty || continues) {
            // The mirror has nothing that Redis lacks.
            self.effects.push(Effect::AdoptEpoch { epoch, origin, continues });
            self.start_heartbeat(now)
        } else if is_new_epoch {
            self.enter_state(StoreState::Restoring, "Redis has lost data", now);
            self.task = Task::Restore { epoch, origin };
            Action::BlockBatchers
        } else if response.restoring {
            self.enter_state(StoreState::Restoring, "Redis has lost data", now);
            self.finish_round(now)
        } else if !self.is_online() {
            if now.log_entry_count > 0 {
                self.enter_state(StoreState::Replaying, "replaying the reconciliation log", now);
            }
            self.task = Task::Replay { remaining_bytes: None };
            Action::ReplayBatch(self.batch_entries)
        } else if now.uptime >= self.next_pull_at {
            let reservation = build_reservation(response, &now.replica_id);
            Action::PullChanges { sequence: response.change_sequence, reservation }
        } else {
            self.finish_round(now)
        }
    }

    /// Returns whether some call or replica is waiting for what the next heartbeat would report.
    fn must_report(&self, holding: Holding) -> bool {
        let (reported, recall_sequence) = (self.reported, self.recall_sequence);
        holding.accepts_reservation && !reported.accepts_reservation
            || holding.fraction < reported.fraction
            || reported.acknowledged < recall_sequence && holding.acknowledged >= recall_sequence
    }

    fn handle_failure(&mut self, error: StoreError, now: &Observation) -> Action {
        let (was_online, was_connected) =
            (self.is_online(), std::mem::take(&mut self.is_connected));
        self.snapshot.generation += 1;
        // If only a recovery step has failed, the fleet already knows that the replica is back.
        self.is_reconnecting |= was_online || self.task == Task::Monitor;
        let state = match &error {
            StoreError::Unavailable(_) | StoreError::OutOfMemory(_) => StoreState::Outage,
            StoreError::Broken(_) => StoreState::Broken,
            StoreError::DataLost { missing_key } => {
                self.missing_key = Some(missing_key.clone());
                StoreState::Restoring
            }
        };
        self.enter_state(state, &error.to_string(), now);
        if self.task == Task::Leave {
            return Action::BlockBatchers;
        }
        // A Redis that is full refuses heartbeats, and may accept them after expired ids are removed.
        let is_full = was_connected && matches!(error, StoreError::OutOfMemory(_));
        self.effects.push(Effect::UnblockBatchers);
        self.effects.extend(is_full.then_some(Effect::ExpireIds));
        self.effects.push(Effect::Disconnect);
        let sleep = self.finish_round(now);
        if was_online { Action::Sleep(Duration::ZERO) } else { sleep }
    }

    /// Doubles the batch size if the last batch hardly shrank the log. Returns true once little is
    /// left, or once the largest batch covers the rest and the log shrinks no further.
    fn adapt_batch_size(
        &mut self,
        previous_bytes: Option<u64>,
        remaining_bytes: Option<u64>,
    ) -> bool {
        let Some(remaining_bytes) = remaining_bytes else { return false };
        let batch_bytes = self.batch_entries * ENTRY_BYTES;
        let is_slow = previous_bytes.is_some_and(|bytes| bytes < remaining_bytes + batch_bytes / 2);
        let is_at_limit = is_slow && self.batch_entries == MAX_BATCH_ENTRIES;
        if remaining_bytes
            <= if is_at_limit { batch_bytes } else { MIN_BATCH_ENTRIES * ENTRY_BYTES }
        {
            return true;
        } else if is_slow {
            self.batch_entries = (2 * self.batch_entries).min(MAX_BATCH_ENTRIES);
        }
        false
    }

    /// Returns `next_step`, unless a heartbeat is due first.
    fn continue_recovery(&mut self, next_step: Action, now: &Observation) -> Action {
        let is_due = now.uptime >= self.last_heartbeat_at + RECOVERY_HEARTBEAT_INTERVAL;
        if is_due { self.start_heartbeat(now) } else { next_step }
    }

    fn start_heartbeat(&mut self, now: &Observation) -> Action {
        (self.last_heartbeat_at, self.reported) = (now.uptime, now.holding);
        let is_first_connection = self.snapshot.generation == 0;
        Action::SendHeartbeat(HeartbeatFlags {
            synchronized: (self.is_online() || is_first_connection) && now.log_entry_count == 0,
            reconnecting: self.is_reconnecting,
            leaving: self.task == Task::Leave,
            missing_key: self.missing_key.clone(),
        })
    }

    fn finish_round(&mut self, now: &Observation) -> Action {
        self.task = Task::Monitor;
        self.effects.push(Effect::SaveMirror);
        self.select_sleep(now)
    }

    fn select_sleep(&self, now: &Observation) -> Action {
        let is_idle = now.uptime >= self.last_activity_at + MIN_IDLE_TIME;
        match self.is_online() {
            false => Action::Sleep(RECONNECT_INTERVAL),
            true if now.uptime < self.urgent_until => Action::Sleep(URGENT_INTERVAL),
            true if is_idle => Action::SleepWhileIdle(HEARTBEAT_INTERVAL),
            true => Action::Sleep(HEARTBEAT_INTERVAL),
        }
    }

    fn save_and_stop(&mut self) -> Action {
        self.effects.push(Effect::SaveMirror);
        Action::Stop
    }

    fn enter_state(&mut self, state: StoreState, detail: &str, now: &Observation) {
        if (state == StoreState::Online) != self.is_online() {
            self.snapshot.since = now.time;
        }
        (self.snapshot.state, self.snapshot.detail) = (state, detail.to_owned());
    }

    fn is_online(&self) -> bool {
        self.snapshot.state == StoreState::Online
    }
}

//! Sends a replica's heartbeats, and removes expired ids from Redis.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Failover, state_machine::HeartbeatFlags};
use crate::store::{
    StoreError,
    executor::execute_request,
    protocol::{
        ExpireIdsRequest, HeartbeatRequest, HeartbeatResponse, MemberReport, list_limit_sizes,
        list_rolling_limits,
    },
    redis::RedisConnection,
};

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Expiring this many ids in one script hardly delays Redis's other clients.
const MIN_IDS_PER_SCRIPT: u64 = 1000;
const MAX_EXPIRY_TIME: Duration = Duration::from_millis(250);
/// A write, a recall, a data loss or a replica's return changes one of these fields of `meta`.
const POLLED_FIELDS: [&str; 3] = ["sequence", "epoch", "round"];

/// What one heartbeat passes on to the next.
#[derive(Default)]
pub struct Heartbeats {
    sent_count: u64,
    scan_cursor: u64,
    has_no_eviction: bool,
    memory_checked_at: Option<Instant>,
    pending_since_us: Option<i64>,
    /// The last heartbeat got no response. If ids are then expired, Redis is out of memory.
    has_failed: bool,
    /// The digest of the policy whose limits Redis has.
    registered_digest: Option<u64>,
    /// The values of `POLLED_FIELDS` at the last poll, which a heartbeat has followed.
    polled_values: Vec<Option<String>>,
    pub finished_log_keys: Vec<String>,
}

impl Heartbeats {
    pub async fn send_heartbeat(
        &mut self,
        failover: &Arc<Failover>,
        connection: RedisConnection,
        flags: HeartbeatFlags,
    ) -> Result<HeartbeatResponse, StoreError> {
        let (Failover { context, settings, .. }, shared) = (&**failover, failover.clone());
        // Only the embedded store's thread changes the reservation or adds to the log, and a task of
        // a cancelled action may still be queued there.
        let read_state = move |_: &_| Ok((shared.mirror.get_status(), shared.has_empty_log()));
        let (mirror, has_empty_log) = context.embedded.run_task(read_state).await?;
        let (position, policy) = (failover.mirror.get_position(), context.policy.load_full());
        let identity = failover.identity.lock().unwrap().clone();
        let members = failover.snapshot.borrow().membership.members.clone();
        let metadata = context.build_replica_metadata(policy.digest, failover.get_health().backlog);
        let include_memory_info =
            self.memory_checked_at.is_none_or(|time| time.elapsed() >= MEMORY_CHECK_INTERVAL);
        (self.sent_count, self.has_failed) = (self.sent_count + 1, true);
        let is_new_policy = self.registered_digest != Some(policy.digest);
        let request = HeartbeatRequest {
            member: Some(MemberReport {
                id: &identity.replica_id,
                incarnation: identity.incarnation,
                heartbeat_number: self.sent_count,
                metadata_json: serde_json::to_string(&metadata).map_err(anyhow::Error::from)?,
                synchronized: flags.synchronized && has_empty_log,
                reservation: mirror.reservation.as_deref(),
                declines_reservation: !mirror.accepts_reservation,
                policy_digest: format!("{:016x}", policy.digest),
                rolling_limits: is_new_policy.then(|| list_rolling_limits(&policy)),
                limit_sizes: is_new_policy.then(|| list_limit_sizes(&policy)),
            }),
            expected_times_us: context.clock.list_expected_times(),
            epoch: &position.epoch,
            origin: position.origin,
            seen_sequence: position.seen_sequence,
            writers: failover.writers.list_writers(&position.epoch),
            missing_key: flags.missing_key,
            known_members: Some(&members),
            reconnecting: flags.reconnecting,
            leaving_replica_id: (flags.leaving && has_empty_log).then_some(&identity.replica_id),
            finished_log_keys: &self.finished_log_keys,
            scan_cursor: self.scan_cursor,
            has_no_eviction: self.has_no_eviction,
            include_memory_info,
            ..HeartbeatRequest::new(settings, &policy, context.clock.now_us())
        };
        let (sent_at, connection) = (Instant::now(), connection.with_timeout(settings.timeout));
        let (response, _) = execute_request(&connection, request).await?;
        if response.has_clock_jumped {
            context.clock.record_jump();
            return Err(describe_clock_jump(response.now_us - context.clock.now_us()));
        }
        context.clock.adopt_store_time(response.now_us, sent_at.elapsed());
        context.lock_retention().set_counts(response.id_count, response.replica_count);
        (self.scan_cursor, self.pending_since_us) =
            (response.scan_cursor, response.pending_since_us);
        self.registered_digest = response.has_policy.then_some(policy.digest);
        self.has_failed = false;
        self.finished_log_keys.clear();
        if include_memory_info {
            self.memory_checked_at = Some(sent_at);
            apply_memory_info(failover, &response);
            self.has_no_eviction = response.max_memory.is_some()
                && failover.eviction_warning.lock().unwrap().is_none();
        }
        Ok(response)
    }

    /// Polls Redis, and waits for `duration` in all unless Redis has changed since the last poll.
    /// An error also ends the wait, and the heartbeat that follows reports it if it persists.
    pub async fn wait_if_unchanged(&mut self, connection: &RedisConnection, duration: Duration) {
        let deadline = Instant::now() + duration;
        match timeout_at(deadline, connection.read_meta_fields(&POLLED_FIELDS)).await {
            Ok(Ok(values)) if values == self.polled_values => sleep_until(deadline).await,
            Ok(Ok(values)) => self.polled_values = values,
            Ok(Err(_)) | Err(_) => {}
        }
    }

    /// Removes expired ids in small steps, faster than this replica adds new ones.
    pub async fn expire_ids(
        &self,
        Failover { context, settings, .. }: &Failover,
        connection: RedisConnection,
    ) -> Result<(), StoreError> {
        let connection = connection.with_timeout(settings.timeout);
        let (ids_per_second, has_spare_memory) = {
            let retention = context.lock_retention();
            (retention.estimate_ids_per_second(), retention.has_spare_memory() && !self.has_failed)
        };
        // A pending log may hold a second grant of any id that was valid when that log began.
        let max_time_us = self.pending_since_us.filter(|_| has_spare_memory).unwrap_or(i64::MAX);
        let mut remaining_count = ids_per_second as u64 + 10 * MIN_IDS_PER_SCRIPT;
        let (started_at, mut max_count) = (Instant::now(), MIN_IDS_PER_SCRIPT);
        while remaining_count > 0 && started_at.elapsed() < MAX_EXPIRY_TIME {
            let (sent_at, now_us) = (Instant::now(), context.clock.now_us().min(max_time_us));
            let request = ExpireIdsRequest { now_us, max_count, has_spare_memory };
            let (count, _) = execute_request(&connection, request).await?;
            if count < max_count {
                break;
            }
            remaining_count = remaining_count.saturating_sub(count);
            // The longer a round trip takes, the more ids each script must remove.
            let required_count = 4.0 * ids_per_second * sent_at.elapsed().as_secs_f64();
            max_count = (required_count as u64).clamp(MIN_IDS_PER_SCRIPT, 20 * MIN_IDS_PER_SCRIPT);
        }
        Ok(())
    }
}

fn describe_clock_jump(jump_us: i64) -> StoreError {
    let size = Duration::from_secs((jump_us.unsigned_abs() + 500_000) / 1_000_000);
    let (size, direction) =
        (humantime::format_duration(size), if jump_us > 0 { "ahead" } else { "back" });
    StoreError::Unavailable(format!(
        "Redis's clock has jumped {size} {direction}, and this host's clock has not"
    ))
}

fn apply_memory_info(failover: &Failover, response: &HeartbeatResponse) {
    let max_memory = response.max_memory.filter(|bytes| *bytes > 0);
    let free_bytes = max_memory.zip(response.used_memory).map(|(max, used)| max - used);
    failover.context.lock_retention().set_free_memory(free_bytes);
    let policy = max_memory.and(response.eviction_policy.as_deref());
    let warning = policy.filter(|policy| *policy != "noeviction").map(|policy| {
        format!("Redis may evict the counters ({policy}); set maxmemory-policy to noeviction")
    });
    let mut current = failover.eviction_warning.lock().unwrap();
    if *current != warning {
        warning.iter().for_each(|warning| tracing::warn!("{warning}"));
        *current = warning;
    }
}

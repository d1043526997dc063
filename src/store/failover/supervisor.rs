//! The task that owns the failover state machine and performs its actions.

use std::sync::Arc;

use tokio::{
    sync::{OwnedRwLockWriteGuard, mpsc},
    time::Instant,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Failover,
    heartbeat::Heartbeats,
    recovery::Recovery,
    state_machine::{Action, Effect, Event, Holding, Observation, Snapshot, StateMachine},
};
use crate::{
    domain::status::StoreState,
    store::{
        StoreError,
        protocol::Reservation,
        redis::{ConnectionPool, RedisConnection},
    },
};

pub struct Supervisor {
    pub failover: Arc<Failover>,
    pub(super) machine: StateMachine,
    pub(super) inbox: mpsc::UnboundedReceiver<Event>,
}

impl Supervisor {
    /// Runs until `stop` is cancelled and the replica has left the fleet. Drops `ready` once the
    /// first attempt to connect has succeeded or failed.
    pub async fn run_until_stopped(self, stop: &CancellationToken, ready: DropGuard) {
        let Self { failover, mut machine, mut inbox } = self;
        let mut runner = ActionRunner { ready: Some(ready), ..ActionRunner::default() };
        let (started_at, mut event, mut is_stopping) = (Instant::now(), Event::TimerExpired, false);
        loop {
            let mirror = failover.mirror.get_status();
            let reservation = mirror.reservation.unwrap_or_default();
            let observation = Observation {
                uptime: started_at.elapsed(),
                time: chrono::Utc::now(),
                mirror: failover.mirror.get_position(),
                replica_id: failover.context.replica_id.load_full(),
                holding: Holding {
                    accepts_reservation: mirror.accepts_reservation,
                    fraction: reservation.fraction,
                    acknowledged: reservation.acknowledged,
                },
                log_entry_count: failover.log.status.lock().unwrap().entry_count,
                is_retention_shortened: failover.context.lock_retention().is_shortened(),
            };
            let actions = machine.handle_event(event, &observation);
            let previous = failover.snapshot.send_replace(machine.snapshot.clone());
            if !is_stopping {
                log_transition(&previous, &machine.snapshot, observation.log_entry_count);
            }
            // An external event cancels the actions, or replaces their result if they have ended.
            event = tokio::select! {
                biased;
                Some(event) = inbox.recv() => event,
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    Event::ShutdownRequested
                }
                result = runner.run_actions(&failover, actions) => match result {
                    Ok(None) => return,
                    Ok(Some(event)) => inbox.try_recv().unwrap_or(event),
                    Err(error) => Event::Failed(error),
                },
            };
        }
    }
}

fn log_transition(previous: &Snapshot, current: &Snapshot, log_entry_count: u64) {
    let Snapshot { state, detail, generation, .. } = current;
    // A replica starts in `Outage`, so its first failure changes only the detail.
    if *state == previous.state && (*generation != 1 || *detail == previous.detail) {
        return;
    }
    match state {
        StoreState::Online if *generation == 0 => tracing::debug!("connected to Redis"),
        StoreState::Online => {
            tracing::info!("Redis is back, and has every decision made without it")
        }
        StoreState::Outage => tracing::warn!("{detail}; deciding from this replica's reservation"),
        StoreState::Restoring => tracing::error!("{detail}; restoring it from the mirrors"),
        StoreState::Replaying => tracing::info!(entries = log_entry_count, "{detail}"),
        StoreState::Broken => tracing::error!("{detail}"),
    }
}

/// The resources that actions hold.
#[derive(Default)]
struct ActionRunner {
    ready: Option<DropGuard>,
    /// Checked out at its first use, and returned to the pool before each sleep.
    connection: Option<RedisConnection>,
    exclusive_lock: Option<OwnedRwLockWriteGuard<()>>,
    recovery: Recovery,
    heartbeats: Heartbeats,
}

impl ActionRunner {
    /// Returns the resulting event, or `None` after `Stop`.
    async fn run_actions(
        &mut self,
        failover: &Arc<Failover>,
        (effects, action): (Vec<Effect>, Action),
    ) -> Result<Option<Event>, StoreError> {
        for effect in effects {
            self.apply_effect(failover, effect).await?;
        }
        Ok(Some(match action {
            Action::Stop => return Ok(None),
            Action::Sleep(duration) | Action::SleepWhileIdle(duration) => {
                (self.connection, self.recovery, self.ready) = Default::default();
                tokio::time::sleep(duration).await;
                if let Action::SleepWhileIdle(_) = action {
                    let connection = get_pool(failover).share_connection();
                    self.heartbeats.wait_if_unchanged(&connection, duration).await;
                }
                Event::TimerExpired
            }
            Action::Connect => {
                let pool = ConnectionPool::connect(&failover.settings).await?;
                failover.pool.store(Some(Arc::new(pool)));
                Event::Connected
            }
            Action::CheckPrimary => {
                get_pool(failover).check_primary().await.map(|()| Event::Connected)?
            }
            Action::SendHeartbeat(flags) => {
                let connection = self.get_connection(failover).await?;
                let response = self.heartbeats.send_heartbeat(failover, connection, flags).await?;
                Event::HeartbeatReceived(Box::new(response))
            }
            Action::PullChanges { sequence, reservation } => {
                let connection = self.get_connection(failover).await?;
                pull_changes(failover, &connection, sequence, reservation).await?
            }
            Action::RestorePage => {
                let connection = self.get_connection(failover).await?;
                self.recovery.restore_page(failover, &connection).await?
            }
            Action::ReplayBatch(max_entries) => {
                let connection = self.get_connection(failover).await?;
                let replay = self.recovery.replay_batch(failover, &connection, max_entries);
                Event::BatchReplayed(replay.await?)
            }
            Action::BlockBatchers if self.exclusive_lock.is_some() => Event::BatchersBlocked,
            Action::BlockBatchers => {
                self.exclusive_lock = Some(failover.recovery_lock.clone().write_owned().await);
                Event::BatchersBlocked
            }
            Action::ReplayTail(max_entries) => {
                let connection = self.get_connection(failover).await?;
                let replay = self.recovery.replay_tail(failover, &connection, max_entries);
                match tokio::time::timeout(2 * failover.settings.timeout, replay).await {
                    Ok(result) => result.map(|()| Event::TailReplayed)?,
                    Err(_) => Event::TailTimedOut,
                }
            }
            Action::ClearOutageData => {
                let keys = std::mem::take(&mut self.recovery).clear_outage_data(failover).await;
                self.heartbeats.finished_log_keys.extend(keys);
                Event::OutageDataCleared
            }
        }))
    }

    async fn apply_effect(
        &mut self,
        failover: &Arc<Failover>,
        effect: Effect,
    ) -> Result<(), StoreError> {
        match effect {
            Effect::Disconnect => {
                self.connection = None;
                failover.pool.store(None);
            }
            Effect::UnblockBatchers => self.exclusive_lock = None,
            Effect::AdoptEpoch { epoch, origin, continues } => {
                failover.mirror.adopt_epoch(epoch, origin, continues);
            }
            Effect::RevokeReservation => revoke_reservation(failover).await?,
            Effect::ReplaceReplicaId => {
                tracing::warn!(
                    "a copy of this data directory has this replica's id; taking another"
                );
                revoke_reservation(failover).await?;
                let mut identity = failover.identity.lock().unwrap();
                *identity = identity.clone().replace_id(&failover.data_dir)?;
                failover.context.replica_id.store(identity.replica_id.clone().into());
            }
            Effect::ExpireIds => {
                let connection = self.get_connection(failover).await?;
                self.heartbeats.expire_ids(failover, connection).await?;
            }
            Effect::SaveMirror => {
                failover.mirror.set_membership(failover.snapshot.borrow().membership.clone());
                failover.mirror.flush_pending().await;
            }
        }
        Ok(())
    }

    /// The returned connection has the timeout of bulk scripts.
    async fn get_connection(&mut self, failover: &Failover) -> Result<RedisConnection, StoreError> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(get_pool(failover).check_out_connection().await?),
        };
        Ok(connection.clone().with_timeout(failover.get_bulk_timeout()))
    }
}

/// Pulls the counters, takes the reservation if the mirror then has them all, and continues with the
/// history. A replica whose mirror cannot be written gives its reservation up.
async fn pull_changes(
    failover: &Arc<Failover>,
    connection: &RedisConnection,
    sequence: i64,
    reservation: Option<Reservation>,
) -> Result<Event, StoreError> {
    let (mirror, shared) = (&failover.mirror, failover.clone());
    mirror.set_membership(failover.snapshot.borrow().membership.clone());
    let mut pull = mirror.start_pull(connection);
    let has_counters = pull.pull_counters(sequence).await?;
    let is_listed = has_counters && pull.pull_history(sequence).await?;
    let write = failover.context.embedded.run_task(move |runtime| {
        // A batch may have failed meanwhile, and then used some of the old reservation.
        let reservation = reservation.filter(|_| has_counters && shared.has_empty_log());
        shared.mirror.write_pending(runtime, reservation.map(Arc::new));
        Ok(())
    });
    write.await?;
    let status = mirror.get_status();
    if status.write_error.is_some() {
        // If even that fails, Redis goes on counting the reservation.
        let _ = revoke_reservation(failover).await;
    }
    let is_lagging = status.write_error.is_none() && (!is_listed || status.lag > 0);
    Ok(Event::ChangesPulled { byte_count: pull.byte_count, is_lagging })
}

async fn revoke_reservation(failover: &Arc<Failover>) -> Result<(), StoreError> {
    let mirror = failover.mirror.clone();
    failover.context.embedded.run_task(move |_| Ok(mirror.revoke_reservation()?)).await
}

fn get_pool(failover: &Failover) -> Arc<ConnectionPool> {
    failover.pool.load_full().expect("the state machine uses Redis only after `Connect`")
}

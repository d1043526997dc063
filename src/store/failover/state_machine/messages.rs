//! The inputs and outputs of the failover state machine.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};

use crate::store::{
    StoreError,
    failover::mirror::MirrorPosition,
    protocol::{HeartbeatResponse, Reservation},
};

/// Each event but the first two is the result of the pending [`Action`].
#[derive(Debug)]
pub enum Event {
    /// A batch, an effect or the pending action has failed. It cancels the pending action.
    Failed(StoreError),
    /// It cancels the pending action.
    ShutdownRequested,
    TimerExpired,
    Connected,
    HeartbeatReceived(Box<HeartbeatResponse>),
    ChangesPulled {
        byte_count: usize,
        /// The mirror is still catching up with the history.
        is_lagging: bool,
    },
    PageRestored,
    MirrorRestored,
    /// Holds the number of bytes left in the log, or `None` if another segment follows.
    BatchReplayed(Option<u64>),
    BatchersBlocked,
    TailReplayed,
    TailTimedOut,
    OutageDataCleared,
}

/// The clocks and the other data that the machine does not own, read when an event arrives.
#[derive(Default)]
pub struct Observation {
    /// Monotonic time.
    pub uptime: Duration,
    pub time: DateTime<Utc>,
    pub mirror: MirrorPosition,
    pub replica_id: Arc<String>,
    pub holding: Holding,
    pub log_entry_count: u64,
    pub is_retention_shortened: bool,
}

/// What a heartbeat reports about the replica's reservation.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Holding {
    pub accepts_reservation: bool,
    /// These two are as in [`Reservation`], or zero.
    pub fraction: u32,
    pub acknowledged: i64,
}

/// Work that produces an event. Exactly one action is pending at any time.
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Returns the connection to the pool, discards any recovery progress, and waits.
    Sleep(Duration),
    /// Like `Sleep`, but then polls Redis, and waits as long again if nothing has changed there.
    SleepWhileIdle(Duration),
    Connect,
    /// Asks Sentinel whether the primary has changed. Produces `Connected` if it has not.
    CheckPrimary,
    SendHeartbeat(HeartbeatFlags),
    /// Pulls the changes up to `sequence`, and takes the reservation once the mirror has them.
    PullChanges {
        sequence: i64,
        reservation: Option<Reservation>,
    },
    RestorePage,
    /// Holds the maximum number of entries, as does `ReplayTail`.
    ReplayBatch(u64),
    /// Takes the recovery lock exclusively, which waits for the batches in flight.
    BlockBatchers,
    /// Replays the rest of the log. Calls wait meanwhile, so it is limited to two Redis timeouts.
    ReplayTail(u64),
    ClearOutageData,
    Stop,
}

/// Work that precedes an [`Action`], and produces an event only if it fails.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// Drops the connection pool.
    Disconnect,
    UnblockBatchers,
    /// The mirror keeps its cursors if the epoch `continues` its last one.
    AdoptEpoch {
        epoch: Arc<str>,
        origin: u64,
        continues: bool,
    },
    RevokeReservation,
    /// Gives up the replica id, which another process has.
    ReplaceReplicaId,
    /// Writes the mirror's pending rows and the current membership to disk.
    SaveMirror,
    ExpireIds,
}

/// The fields of a heartbeat request that the machine decides.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HeartbeatFlags {
    pub synchronized: bool,
    pub reconnecting: bool,
    pub leaving: bool,
    pub missing_key: Option<String>,
}

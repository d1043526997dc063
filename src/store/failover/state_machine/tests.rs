//! Tests every transition of the state machine, and its invariants on a seeded random walk.

use std::collections::HashSet;

use super::{Action::*, Effect::*, Event::*, StoreState::*, *};
use crate::store::failover::membership::tests::build_response;

const SHORT_SLEEP: Action = Sleep(RECONNECT_INTERVAL);
const PULL: Action = PullChanges { sequence: 5, reservation: None };

struct Fixture {
    machine: StateMachine,
    now: Observation,
}

impl Fixture {
    /// Starts with a mirror that is current for [`build_heartbeat`].
    fn new(log_entry_count: u64) -> Self {
        let mut now = Observation { log_entry_count, ..Observation::default() };
        (now.mirror.epoch, now.mirror.seen_sequence, now.mirror.cursors) = ("1".into(), 5, [5; 2]);
        let machine = StateMachine::new(Membership::default(), log_entry_count > 0, now.time);
        Self { machine, now }
    }

    fn start_replay(log_entry_count: u64) -> Self {
        let mut fixture = Self::new(log_entry_count);
        fixture.send_events([TimerExpired, Connected, build_heartbeat(|_| {})]);
        fixture
    }

    /// Returns a machine whose pending action is `ReplayTail`.
    fn start_tail() -> Self {
        let mut fixture = Self::start_replay(0);
        fixture.send_events([BatchReplayed(Some(0)), BatchersBlocked]);
        fixture
    }

    /// Returns an online machine whose pending action is `SendHeartbeat`.
    fn start_online() -> Self {
        let mut fixture = Self::start_tail();
        fixture.send_events([TailReplayed, OutageDataCleared]);
        fixture
    }

    fn send_events<const N: usize>(&mut self, events: [Event; N]) {
        for event in events {
            self.machine.handle_event(event, &self.now);
        }
    }

    #[track_caller]
    fn assert_step(&mut self, event: Event, state: StoreState, effects: &[Effect], action: Action) {
        let actual = self.machine.handle_event(event, &self.now);
        assert_eq!((self.machine.snapshot.state, actual), (state, (effects.to_vec(), action)));
    }

    fn advance_time(&mut self, milliseconds: u64) {
        self.now.uptime += Duration::from_millis(milliseconds);
        self.now.time += Duration::from_millis(milliseconds);
    }
}

fn build_heartbeat(modify: impl FnOnce(&mut HeartbeatResponse)) -> Event {
    let mut response = build_response(&[("self", false), ("peer", false)]);
    modify(&mut response);
    HeartbeatReceived(Box::new(response))
}

fn build_new_epoch(epoch: &str) -> Event {
    build_heartbeat(|response| response.epoch = epoch.to_owned())
}

fn build_send_action(synchronized: bool, reconnecting: bool) -> Action {
    SendHeartbeat(HeartbeatFlags { synchronized, reconnecting, ..HeartbeatFlags::default() })
}

fn build_adoption(epoch: &str, continues: bool) -> Effect {
    AdoptEpoch { epoch: epoch.into(), origin: 0, continues }
}

fn build_pulled(byte_count: usize) -> Event {
    ChangesPulled { byte_count, is_lagging: false }
}

fn build_timeout() -> Event {
    Failed(StoreError::Unavailable("timeout".to_owned()))
}

#[test]
fn first_start_adopts_the_epoch_and_goes_online() {
    let mut fixture = Fixture::new(0);
    fixture.now.mirror = Default::default();
    let send = build_send_action(true, false);
    fixture.assert_step(TimerExpired, Outage, &[], Connect);
    fixture.assert_step(Connected, Outage, &[], send.clone());
    fixture.assert_step(build_new_epoch("1"), Outage, &[build_adoption("1", false)], send.clone());
    fixture.now.mirror.epoch = "1".into();
    fixture.assert_step(build_new_epoch("1"), Outage, &[], ReplayBatch(500));
    fixture.assert_step(BatchReplayed(Some(0)), Outage, &[], BlockBatchers);
    fixture.assert_step(BatchersBlocked, Outage, &[], ReplayTail(500));
    fixture.assert_step(TailReplayed, Outage, &[], ClearOutageData);
    fixture.advance_time(40);
    fixture.assert_step(OutageDataCleared, Online, &[UnblockBatchers], send);
    assert_eq!(fixture.machine.snapshot.since, fixture.now.time);
    assert_eq!(fixture.machine.snapshot.membership.allowance, None);
    fixture.send_events([build_heartbeat(|_| {})]);
    assert_eq!(fixture.machine.snapshot.membership.get_allowance().divisor, 2);
}

#[test]
fn start_with_a_backlog_reports_a_reconnection_and_replays() {
    let mut fixture = Fixture::new(3);
    fixture.send_events([TimerExpired]);
    fixture.assert_step(Connected, Outage, &[], build_send_action(false, true));
    fixture.assert_step(build_heartbeat(|_| {}), Replaying, &[], ReplayBatch(500));
}

#[test]
fn poll_replaces_a_heartbeat_only_after_two_seconds_without_a_change() {
    let mut fixture = Fixture::start_online();
    let (active, idle) = (Sleep(HEARTBEAT_INTERVAL), SleepWhileIdle(HEARTBEAT_INTERVAL));
    for (elapsed_ms, sequence, is_retention_shortened, expected) in [
        (1999, 5, false, &active),
        (1, 5, false, &idle),
        (500, 6, false, &active),
        (1999, 6, false, &active),
        (1, 6, false, &idle),
        (500, 6, true, &active),
    ] {
        fixture.advance_time(elapsed_ms);
        fixture.now.is_retention_shortened = is_retention_shortened;
        fixture.send_events([build_heartbeat(|response| response.change_sequence = sequence)]);
        fixture.assert_step(build_pulled(0), Online, &[], expected.clone());
    }
}

#[test]
fn online_round_checks_the_primary_once_a_second() {
    let (mut fixture, sleep) = (Fixture::start_online(), Sleep(HEARTBEAT_INTERVAL));
    fixture.assert_step(build_heartbeat(|_| {}), Online, &[], PULL);
    fixture.assert_step(build_pulled(0), Online, &[], sleep.clone());
    fixture.assert_step(TimerExpired, Online, &[], CheckPrimary);
    fixture.assert_step(Connected, Online, &[], build_send_action(true, false));
    let heartbeat = build_heartbeat(|response| response.id_count = 1);
    fixture.assert_step(heartbeat, Online, &[ExpireIds], PULL);
    let lagging = ChangesPulled { byte_count: 1 << 30, is_lagging: true };
    fixture.assert_step(lagging, Online, &[], Sleep(URGENT_INTERVAL));
    fixture.advance_time(999);
    fixture.assert_step(TimerExpired, Online, &[], build_send_action(true, false));
    fixture.send_events([build_heartbeat(|_| {}), build_pulled(0)]);
    fixture.advance_time(1);
    fixture.assert_step(TimerExpired, Online, &[], CheckPrimary);
}

#[test]
fn ids_are_expired_when_some_are_due_and_otherwise_at_an_interval() {
    let mut fixture = Fixture::start_online();
    let steps = [(0, false, true), (1999, false, false), (1, false, true), (0, true, true)];
    for (delay_ms, has_due_ids, is_expired) in steps {
        fixture.advance_time(delay_ms);
        let heartbeat = build_heartbeat(|response| {
            (response.id_count, response.has_due_ids) = (5000, has_due_ids)
        });
        fixture.assert_step(heartbeat, Online, is_expired.then_some(ExpireIds).as_slice(), PULL);
    }
}

#[test]
fn pulls_are_spaced_by_their_size() {
    for (byte_count, delay_ms) in [(200_000, 500), (9_000_000, 750)] {
        let (mut fixture, sleep) = (Fixture::start_online(), Sleep(HEARTBEAT_INTERVAL));
        fixture.assert_step(build_heartbeat(|_| {}), Online, &[], PULL);
        fixture.assert_step(build_pulled(byte_count), Online, &[], sleep.clone());
        fixture.advance_time(delay_ms - 1);
        fixture.send_events([TimerExpired, Connected]);
        fixture.assert_step(build_heartbeat(|_| {}), Online, &[SaveMirror], sleep);
        fixture.advance_time(1);
        fixture.send_events([TimerExpired]);
        fixture.assert_step(build_heartbeat(|_| {}), Online, &[], PULL);
    }
}

#[test]
fn recall_is_pulled_and_acknowledged_at_once_and_shortens_the_interval_for_a_second() {
    let (mut fixture, send) = (Fixture::start_online(), build_send_action(true, false));
    let build_recall = || build_heartbeat(|response| response.recall_sequence = 5);
    fixture.send_events([
        build_heartbeat(|_| {}),
        build_pulled(9_000_000),
        TimerExpired,
        Connected,
    ]);
    fixture.assert_step(build_recall(), Online, &[], PULL);
    fixture.now.holding.acknowledged = 5;
    fixture.assert_step(build_pulled(0), Online, &[], send);
    fixture.assert_step(build_recall(), Online, &[], PULL);
    fixture.assert_step(build_pulled(0), Online, &[], Sleep(URGENT_INTERVAL));
    fixture.advance_time(1000);
    fixture.send_events([TimerExpired, Connected, build_recall()]);
    fixture.assert_step(build_pulled(0), Online, &[], Sleep(HEARTBEAT_INTERVAL));
}

#[test]
fn complete_mirror_and_lowered_fraction_are_reported_at_once() {
    let (mut fixture, send) = (Fixture::start_online(), build_send_action(true, false));
    for (fraction, expected) in
        [(4000, send.clone()), (2000, send), (3000, Sleep(HEARTBEAT_INTERVAL))]
    {
        fixture.send_events([build_heartbeat(|_| {})]);
        fixture.now.holding = Holding { accepts_reservation: true, fraction, acknowledged: 5 };
        fixture.assert_step(build_pulled(0), Online, &[], expected);
    }
}

#[test]
fn continued_epoch_needs_no_restoration_and_a_superseded_id_is_replaced() {
    let (mut fixture, send) = (Fixture::start_online(), build_send_action(true, false));
    let continued = build_heartbeat(|response| {
        (response.epoch, response.continues_mirror) = ("2".into(), true);
    });
    fixture.assert_step(continued, Online, &[build_adoption("2", true)], send.clone());
    let superseded = build_heartbeat(|response| response.is_superseded = true);
    fixture.assert_step(superseded, Online, &[ReplaceReplicaId], send);
}

#[test]
fn failure_invalidates_connections_and_only_the_first_is_retried_at_once() {
    let missing_key = "balances".to_owned();
    for (error, state, expected_key) in [
        (StoreError::Unavailable("timeout".to_owned()), Outage, None),
        (StoreError::Broken("wrong password".to_owned()), Broken, None),
        (StoreError::DataLost { missing_key: missing_key.clone() }, Restoring, Some(missing_key)),
    ] {
        let mut fixture = Fixture::start_online();
        let effects = [UnblockBatchers, Disconnect, SaveMirror];
        fixture.advance_time(10);
        let failed_at = fixture.now.time;
        fixture.assert_step(Failed(error.clone()), state, &effects, Sleep(Duration::ZERO));
        fixture.advance_time(10);
        fixture.assert_step(Failed(error.clone()), state, &effects, SHORT_SLEEP);
        let Snapshot { generation, since, detail, .. } = fixture.machine.snapshot.clone();
        assert_eq!((generation, since, detail), (2, failed_at, error.to_string()));

        fixture.assert_step(TimerExpired, state, &[], Connect);
        let flags = HeartbeatFlags { reconnecting: true, ..HeartbeatFlags::default() };
        let send = SendHeartbeat(HeartbeatFlags { missing_key: expected_key, ..flags });
        fixture.assert_step(Connected, state, &[], send);
        fixture.assert_step(build_heartbeat(|_| {}), state, &[], ReplayBatch(500));
        fixture.advance_time(1000);
        fixture.assert_step(BatchReplayed(None), state, &[], build_send_action(false, false));
    }
}

#[test]
fn full_redis_has_its_ids_expired_once_per_connection() {
    let mut fixture = Fixture::start_online();
    let build_failure = || Failed(StoreError::OutOfMemory("full".to_owned()));
    let effects = [UnblockBatchers, ExpireIds, Disconnect, SaveMirror];
    fixture.assert_step(build_failure(), Outage, &effects, Sleep(Duration::ZERO));
    let effects = [UnblockBatchers, Disconnect, SaveMirror];
    fixture.assert_step(build_failure(), Outage, &effects, SHORT_SLEEP);
}

#[test]
fn new_epoch_is_adopted_only_after_the_mirror_is_restored() {
    let mut fixture = Fixture::start_online();
    fixture.now.log_entry_count = 1;
    let send = build_send_action(false, false);
    fixture.assert_step(build_new_epoch("2"), Restoring, &[], BlockBatchers);
    fixture.assert_step(BatchersBlocked, Restoring, &[UnblockBatchers, SaveMirror], RestorePage);
    fixture.assert_step(PageRestored, Restoring, &[], RestorePage);
    fixture.advance_time(1000);
    fixture.assert_step(PageRestored, Restoring, &[], send.clone());
    fixture.now.is_retention_shortened = true;
    fixture.assert_step(build_new_epoch("2"), Restoring, &[ExpireIds], RestorePage);
    fixture.assert_step(MirrorRestored, Restoring, &[build_adoption("2", false)], send);

    fixture.now.mirror.epoch = "2".into();
    let awaiting_peers =
        build_heartbeat(|response| (response.epoch, response.restoring) = ("2".into(), true));
    fixture.assert_step(awaiting_peers, Restoring, &[SaveMirror], SHORT_SLEEP);
    fixture.send_events([TimerExpired, Connected]);
    fixture.assert_step(build_new_epoch("2"), Replaying, &[], ReplayBatch(500));
}

#[test]
fn another_loss_aborts_a_recovery_without_a_second_reconnection() {
    let mut restoring = Fixture::start_online();
    restoring.send_events([build_new_epoch("2"), BatchersBlocked]);
    let replaying = Fixture::start_replay(1);
    for (mut fixture, event) in [(restoring, PageRestored), (replaying, BatchReplayed(None))] {
        fixture.advance_time(1000);
        fixture.send_events([event]);
        let effects = [UnblockBatchers, Disconnect, SaveMirror];
        fixture.assert_step(build_new_epoch("3"), Outage, &effects, SHORT_SLEEP);
        fixture.send_events([TimerExpired]);
        fixture.assert_step(Connected, Outage, &[], build_send_action(false, false));
    }
}

#[test]
fn replay_batches_grow_while_the_log_hardly_shrinks() {
    let mut fixture = Fixture::start_replay(1);
    for (remaining_bytes, expected) in [
        (2_000_000, ReplayBatch(500)),
        (1_940_000, ReplayBatch(500)),
        (1_880_001, ReplayBatch(1000)),
        (1_900_000, ReplayBatch(2000)),
        (1_900_000, ReplayBatch(4000)),
        (1_900_000, ReplayBatch(4000)),
        (900_000, ReplayBatch(4000)),
        (900_000, BlockBatchers),
    ] {
        fixture.assert_step(BatchReplayed(Some(remaining_bytes)), Replaying, &[], expected);
    }
    fixture.send_events([BatchersBlocked, TailReplayed, OutageDataCleared]);
    assert_eq!(fixture.machine.batch_entries, 500);

    let mut fixture = Fixture::start_replay(1);
    fixture.assert_step(BatchReplayed(Some(120_001)), Replaying, &[], ReplayBatch(500));
    fixture.assert_step(BatchReplayed(Some(120_000)), Replaying, &[], BlockBatchers);
}

#[test]
fn tail_timeout_unblocks_the_batchers_and_keeps_the_connection() {
    let mut fixture = Fixture::start_tail();
    fixture.assert_step(TailTimedOut, Outage, &[UnblockBatchers, SaveMirror], SHORT_SLEEP);
    fixture.assert_step(TimerExpired, Outage, &[], CheckPrimary);
}

#[test]
fn replica_leaves_only_if_it_is_online_once_the_batchers_are_blocked() {
    let start_leaving = || {
        let mut fixture = Fixture::start_online();
        fixture.send_events([build_heartbeat(|_| {})]);
        fixture.assert_step(ShutdownRequested, Online, &[], BlockBatchers);
        fixture
    };
    let mut fixture = start_leaving();
    let flags = HeartbeatFlags { synchronized: true, leaving: true, ..HeartbeatFlags::default() };
    fixture.assert_step(BatchersBlocked, Online, &[RevokeReservation], SendHeartbeat(flags));
    fixture.assert_step(build_heartbeat(|_| {}), Outage, &[SaveMirror], Stop);
    assert_eq!(fixture.machine.snapshot.membership.allowance, None);

    let mut fixture = start_leaving();
    fixture.assert_step(build_timeout(), Outage, &[], BlockBatchers);
    fixture.assert_step(BatchersBlocked, Outage, &[SaveMirror], Stop);
    assert_eq!(fixture.machine.snapshot.membership.get_allowance().divisor, 2);
}

/// Plays Redis, the batchers and the supervisor around the machine.
struct Simulation {
    fixture: Fixture,
    rng: fastrand::Rng,
    redis_epoch: u64,
    is_connected: bool,
    are_batchers_blocked: bool,
    has_faults: bool,
}

impl Simulation {
    fn roll_fault(&mut self, one_in: u32) -> bool {
        self.has_faults && self.rng.u32(..one_in) == 0
    }

    /// Handles `event`, asserts the invariants, and returns the next action.
    fn handle_event(&mut self, event: Event) -> Action {
        let Fixture { machine, now } = &mut self.fixture;
        let before = machine.snapshot.clone();
        let (is_failure, is_cleared) =
            (matches!(event, Failed(_)), matches!(event, OutageDataCleared));
        let (effects, action) = machine.handle_event(event, now);
        let after = &machine.snapshot;
        if after.state == Online && before.state != Online {
            assert!(is_cleared && self.are_batchers_blocked && now.log_entry_count == 0);
        }
        if is_failure {
            assert!(after.state != Online && after.generation == before.generation + 1);
        }
        if before.state != Online {
            assert_eq!(after.membership.allowance, before.membership.allowance);
        }
        for effect in effects {
            match effect {
                Disconnect => self.is_connected = false,
                UnblockBatchers => self.are_batchers_blocked = false,
                AdoptEpoch { epoch, .. } => now.mirror.epoch = epoch,
                ExpireIds => assert!(self.is_connected && !self.are_batchers_blocked),
                RevokeReservation => assert!(self.are_batchers_blocked && now.log_entry_count == 0),
                ReplaceReplicaId | SaveMirror => {}
            }
        }
        assert!(self.is_connected || after.state != Online);
        match &action {
            Connect => assert!(!self.is_connected),
            Sleep(_) | SleepWhileIdle(_) | CheckPrimary | PullChanges { .. } => {
                assert!(!self.are_batchers_blocked)
            }
            RestorePage | ReplayBatch(_) => {
                assert!(self.is_connected && !self.are_batchers_blocked && after.state != Online);
            }
            ReplayTail(_) | ClearOutageData | Stop => assert!(self.are_batchers_blocked),
            SendHeartbeat(flags) => {
                assert!(self.is_connected && flags.leaving == self.are_batchers_blocked);
                assert!(!flags.synchronized || now.log_entry_count == 0);
                assert!(!flags.leaving || flags.synchronized);
            }
            BlockBatchers => {}
        }
        action
    }

    fn run_action(&mut self, action: Action) -> Event {
        self.fixture.advance_time(self.rng.u64(..400));
        self.redis_epoch += u64::from(self.roll_fault(100));
        if !self.are_batchers_blocked && self.fixture.machine.snapshot.state != Online {
            self.fixture.now.log_entry_count += self.rng.u64(..2);
        }
        if action != ClearOutageData && self.roll_fault(25) {
            let errors = [
                StoreError::Unavailable("timeout".to_owned()),
                StoreError::OutOfMemory("full".to_owned()),
                StoreError::DataLost { missing_key: String::new() },
                StoreError::Broken("bug".to_owned()),
            ];
            return Failed(self.rng.choice(errors).unwrap());
        }
        match action {
            Sleep(_) | SleepWhileIdle(_) => TimerExpired,
            Connect | CheckPrimary => {
                self.is_connected = true;
                Connected
            }
            SendHeartbeat(_) => build_heartbeat(|response| {
                response.epoch = self.redis_epoch.to_string();
                response.restoring = self.roll_fault(20);
                (response.change_sequence, response.id_count) =
                    (self.rng.i64(5..7), self.rng.u64(..2));
                response.divisor = self.rng.usize(1..9);
            }),
            PullChanges { .. } => build_pulled(self.rng.usize(..500_000)),
            RestorePage if self.rng.bool() => PageRestored,
            RestorePage => MirrorRestored,
            ReplayBatch(_) => BatchReplayed(self.rng.bool().then(|| self.rng.u64(..200_000))),
            BlockBatchers => {
                self.are_batchers_blocked = true;
                BatchersBlocked
            }
            ReplayTail(_) if self.roll_fault(4) => TailTimedOut,
            ReplayTail(_) => TailReplayed,
            ClearOutageData => {
                self.fixture.now.log_entry_count = 0;
                OutageDataCleared
            }
            Stop => unreachable!("the caller ends the simulation"),
        }
    }
}

#[test]
fn random_walk_keeps_the_invariants_and_recovers_once_faults_end() {
    let mut visited_states = HashSet::new();
    for seed in 0..200 {
        let mut simulation = Simulation {
            fixture: Fixture::new(seed % 2),
            rng: fastrand::Rng::with_seed(seed),
            redis_epoch: 1,
            is_connected: false,
            are_batchers_blocked: false,
            has_faults: true,
        };
        let mut event = TimerExpired;
        // Half of the walks shut down amid faults, and the others after 200 steps without any.
        let ends_healthy = seed % 4 < 2;
        for step in 0..700 {
            simulation.has_faults = step < 500 || !ends_healthy;
            let action = simulation.handle_event(event);
            visited_states.insert(simulation.fixture.machine.snapshot.state.to_string());
            event = simulation.run_action(action);
        }
        assert!(!ends_healthy || simulation.fixture.machine.is_online(), "seed {seed}");
        let mut action = simulation.handle_event(ShutdownRequested);
        while action != Stop {
            let event = simulation.run_action(action);
            action = simulation.handle_event(event);
        }
        assert!(!simulation.fixture.machine.is_online(), "seed {seed}");
    }
    assert_eq!(visited_states.len(), 5);
}

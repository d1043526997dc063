//! Derives what the store must and may hold of a call, from its attempts and the writes that were lost.

use chrono::{DateTime, Utc};
use itertools::Itertools;

use super::{
    calls::{Attempt, AttemptResult, Call, Record, Usage},
    fleet::{Directory, DirectoryState, Fleet},
};
use crate::store::simulated::{Environment, ScriptKind, ScriptRun, ScriptSet, with_environment};

/// Of two grants of one id, a record corrects the other only within the same quarter of an hour.
const QUARTER_HOUR_S: i64 = 900;

/// A view of the scripts that the fleet has sent so far.
pub struct Evidence<'a> {
    fleet: &'a Fleet,
    environment: &'a Environment,
    /// The writes on the disks of the serving replicas.
    mirrored_writes: ScriptSet,
}

/// The exception to the guarantee of no overspend under which a grant falls.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exception {
    /// Identifies the allowance by its directory, and the time since which that has been cold.
    ColdStart(usize, usize),
    Released,
    LostWrite,
}

pub fn with_evidence<T>(fleet: &Fleet, inspect: impl FnOnce(&Evidence<'_>) -> T) -> T {
    let serving = fleet
        .directories
        .iter()
        .filter(|directory| matches!(directory.state, DirectoryState::Serving(_)));
    let mirrored_writes = serving.flat_map(|directory| directory.get_persisted_writes()).collect();
    with_environment(|environment| inspect(&Evidence { fleet, environment, mirrored_writes }))
}

fn is_same_quarter<'a>(times: impl Iterator<Item = &'a DateTime<Utc>>) -> bool {
    times.map(|time| time.timestamp() / QUARTER_HOUR_S).all_equal()
}

fn has_outage(call: &Call) -> bool {
    (call.list_attempts())
        .any(|attempt| attempt.is_degraded || attempt.result == AttemptResult::NoResponse)
}

impl Evidence<'_> {
    /// Returns the least and the most that the store may hold of `call`, while the fleet is stable.
    /// They are equal unless an attempt got no response, or a write or a disk was lost.
    pub fn compute_bounds(&self, call: &Call) -> (Usage, Usage) {
        let mut possible_usages = Vec::new();
        let mut is_settled = false;
        for record in call.records.iter().filter(|record| record.settles) {
            if !is_settled {
                possible_usages.push(record.usage);
                is_settled = self.is_certain(&record.attempts);
            } else if possible_usages[0].calls == 0 && has_outage(call) {
                // The other side of a partition may have repeated the refunded grant.
                possible_usages.push(record.usage);
            }
        }
        let charge_count = self.count_possible_charges(call);
        if !is_settled {
            possible_usages.extend((charge_count > 0).then_some(call.estimate));
            possible_usages.extend(
                (!self.is_certain(&call.acquisitions)
                    || call.grant.is_none() && !call.records.is_empty())
                .then_some(Usage::default()),
            );
        }
        if self.may_keep_estimate(call) {
            possible_usages.push(call.estimate);
        }
        // A mirror may have kept the writer's row of a lost grant, which its record then cannot charge.
        let mut writes =
            call.list_charging_attempts().flat_map(|attempt| self.list_writes(attempt));
        if writes.any(|index| !self.has_write(index)) {
            possible_usages.push(Usage::default());
        }
        let [mut lower, mut upper] = [i64::min, i64::max].map(|combine| {
            possible_usages.iter().copied().reduce(|a, b| a.combine_fields(b, combine)).unwrap()
        });
        let extra_count = match (&call.grant, call.records.first()) {
            (None, Some(record)) => {
                self.count_repeated_records(call, record)
                    + self.count_unrefunded_grants(call, record)
            }
            // A record charges its grant again if Redis lacks that, and a mirror may restore it later.
            (Some(_), Some(_)) => {
                charge_count - 1
                    + usize::from(
                        self.has_unmirrored_write(&call.acquisitions)
                            || call
                                .records
                                .iter()
                                .any(|record| self.has_unmirrored_write(&record.attempts)),
                    )
            }
            (_, None) => charge_count.saturating_sub(1),
        };
        upper = upper + call.estimate * extra_count;
        // A correction that Redis has lost may be made again, and also be restored from a mirror.
        for record in
            call.records.iter().filter(|record| self.has_unmirrored_write(&record.attempts))
        {
            let correction =
                record.usage.combine_fields(call.estimate, |actual, estimate| actual - estimate);
            lower = lower + correction.combine_fields(Usage::default(), i64::min);
            upper = upper + correction.combine_fields(Usage::default(), i64::max);
        }
        (lower, upper)
    }

    /// Returns the exception that covers the grant which `attempt` received, if any.
    pub fn find_exception(&self, call: &Call, attempt: &Attempt) -> Option<Exception> {
        if self.has_unmirrored_write(call.list_charging_attempts()) {
            return Some(Exception::LostWrite);
        }
        // The response to a retry repeats the grant of an earlier attempt.
        let inherited = call.inherited_attempts.first();
        let origins = call.acquisitions.iter().chain(inherited);
        let origins = origins.filter(|other| other.result != AttemptResult::Refused);
        let origins = origins.filter(|other| {
            other.start_index <= attempt.end_index.unwrap()
                && (other.is_degraded || other.result == AttemptResult::NoResponse)
        });
        origins.filter_map(|origin| self.find_outage_exception(origin)).next()
    }

    fn find_outage_exception(&self, attempt: &Attempt) -> Option<Exception> {
        let directory_index = self.fleet.get_directory_index(attempt.process);
        let directory = &self.fleet.directories[directory_index];
        let commit_index = self.find_commit_index(attempt).unwrap_or(usize::MAX);
        let heartbeats: Vec<_> = (self.list_runs(0, attempt.end_index.unwrap_or(usize::MAX)))
            .filter(|(_, run)| run.kind == ScriptKind::Heartbeat)
            .filter(|(_, run)| self.fleet.get_directory_index(run.process) == directory_index)
            .collect();
        let last_online = heartbeats.iter().rfind(|(_, run)| run.was_online && run.is_answered);
        let online_index = last_online.map_or(0, |(index, _)| *index);
        if directory
            .release_ranges
            .iter()
            .any(|&(start, end)| start <= commit_index && end >= online_index)
        {
            Some(Exception::Released)
        } else if heartbeats
            .iter()
            .any(|(index, _)| self.environment.unmirrored_writes.contains(index))
        {
            // The write that was lost made the replica's reservation.
            Some(Exception::LostWrite)
        } else if !heartbeats
            .iter()
            .any(|(index, run)| run.reports_reservation && *index >= attempt.cold_start_index)
        {
            Some(Exception::ColdStart(directory_index, attempt.cold_start_index))
        } else {
            None
        }
    }

    /// Returns whether some attempt was accepted, and none has lost its effect.
    pub fn is_certain(&self, attempts: &[Attempt]) -> bool {
        attempts.iter().any(|attempt| attempt.result == AttemptResult::Accepted)
            && !attempts.iter().any(|attempt| self.is_lost(attempt))
    }

    /// Returns whether neither Redis nor a serving replica has some write.
    pub fn has_lost_writes(&self) -> bool {
        self.list_runs(0, usize::MAX).any(|(index, run)| run.is_write() && !self.has_write(index))
    }

    /// Returns whether Redis may have forgotten an id between the start of `attempts` and their commit.
    pub fn may_have_lost_id<'a>(
        &self,
        attempts: impl Iterator<Item = &'a Attempt> + Clone,
    ) -> bool {
        let is_skewed = attempts.clone().any(|attempt| attempt.is_skewed);
        let start_index = attempts.clone().map(|attempt| attempt.start_index).min().unwrap_or(0);
        let commit_indexes =
            attempts.map(|attempt| self.find_commit_index(attempt).unwrap_or(usize::MAX));
        let range = start_index..=commit_indexes.max().unwrap_or(0);
        is_skewed || self.fleet.id_loss_indexes.iter().any(|index| range.contains(index))
    }

    /// Returns whether Redis may have a second grant of `call` that no record can lower.
    fn may_keep_estimate(&self, call: &Call) -> bool {
        let times = call.acquisitions.iter().flat_map(|attempt| &attempt.times);
        let is_distant = !is_same_quarter(times.clone());
        let (unanswered, others): (Vec<_>, Vec<_>) = (call.acquisitions.iter())
            .partition(|attempt| self.list_unanswered_batches(attempt).next().is_some());
        // A second attempt pins the grant of an unanswered batch, and so do the replay of a twin and
        // an `unknown` record. Such a pin remains if the pins, a fence or a refund are lost.
        let unknown_count = call.records.iter().filter(|record| !record.settles).count();
        let has_logged_twin = !call.logged_twin_times.is_empty()
            || others.iter().any(|attempt| attempt.is_degraded && attempt.permit_number.is_some());
        let pin_count = unanswered.len() + usize::from(has_logged_twin) + unknown_count;
        let is_destroyed =
            |directory: &Directory| matches!(directory.state, DirectoryState::Destroyed);
        let may_keep_pin = self.may_have_lost_id(call.list_attempts())
            || call.list_attempts().any(|attempt| self.is_lost(attempt))
            || !call.logged_twin_times.is_empty()
                && (!is_same_quarter(times.chain(&call.logged_twin_times))
                    || !self.fleet.id_loss_indexes.is_empty()
                    || self.fleet.directories.iter().any(is_destroyed));
        // A refund does not apply if the other side of a partition has repeated its permit.
        let is_refunded = call.records.iter().any(|record| record.usage.calls == 0);
        is_refunded
            && (call.acquisitions.len() > 1 || call.has_denied_successor)
            && has_outage(call)
            || is_distant && call.acquisitions.iter().any(|attempt| attempt.is_degraded)
            || !unanswered.is_empty() && pin_count > 1 && may_keep_pin
    }

    fn list_unanswered_batches(&self, attempt: &Attempt) -> impl Iterator<Item = &ScriptRun> {
        let runs = self.list_runs(attempt.start_index, attempt.end_index.unwrap_or(usize::MAX));
        runs.map(|(_, run)| run).filter(|run| {
            (run.process, run.kind) == (attempt.process, ScriptKind::Decide) && !run.is_answered
        })
    }

    fn spans_pause(&self, attempts: &[Attempt]) -> bool {
        let end_indexes = attempts.iter().map(|attempt| attempt.end_index.unwrap_or(usize::MAX));
        let range =
            attempts.first().map_or(0, |first| first.start_index)..=end_indexes.max().unwrap_or(0);
        self.fleet.pause_indexes.iter().any(|index| range.contains(index))
    }

    /// Returns how many times the estimate of `call` may have been charged.
    fn count_possible_charges(&self, call: &Call) -> usize {
        let attempts = &call.acquisitions;
        let grant_count =
            attempts.iter().filter(|attempt| attempt.result != AttemptResult::Refused).count();
        // A refund ends the id, so a request that arrives later is a new call.
        let is_id_ended = self.may_have_lost_id(attempts.iter())
            || self.spans_pause(attempts)
            || call.records.iter().any(|record| record.usage.calls == 0 || call.grant.is_none());
        let unfenced_count =
            attempts.iter().filter(|attempt| self.may_be_unfenced(attempt)).count();
        let late_count = attempts.iter().filter(|attempt| self.may_outlast_id(attempt)).count();
        unfenced_count + if is_id_ended { grant_count } else { grant_count.min(1 + late_count) }
    }

    /// Returns whether Redis may have expired the id of `attempt` before its replay. Redis keeps
    /// expired ids only for the logs of its members, and only an exception lets another replica grant.
    fn may_outlast_id(&self, attempt: &Attempt) -> bool {
        let range = attempt.start_index..=self.find_commit_index(attempt).unwrap_or(usize::MAX);
        attempt.is_degraded
            && attempt.result == AttemptResult::Accepted
            && self.fleet.pause_indexes.iter().any(|index| range.contains(index))
            && self.find_outage_exception(attempt).is_some()
    }

    /// Returns how many more times than once a record without a permit may have been booked.
    fn count_repeated_records(&self, call: &Call, record: &Record) -> usize {
        if !self.may_have_lost_id(call.list_attempts()) {
            return 0;
        }
        let unfenced_count =
            record.attempts.iter().filter(|attempt| self.may_be_unfenced(attempt)).count();
        unfenced_count + record.attempts.len().saturating_sub(1)
    }

    /// Returns how many grants may stay charged to a caller that failed open. Its record refunds
    /// the grant that Redis has by then.
    fn count_unrefunded_grants(&self, call: &Call, record: &Record) -> usize {
        let record_index = record.attempts.first().map(|attempt| attempt.start_index);
        let is_known = |attempt: &Attempt| {
            self.find_commit_index(attempt).is_some_and(|index| Some(index) < record_index)
        };
        let is_refunded = call.acquisitions.iter().all(is_known)
            && self.is_certain(&record.attempts)
            && !self.may_have_lost_id(call.list_attempts())
            && !self.spans_pause(&call.acquisitions);
        if is_refunded { 0 } else { self.count_possible_charges(call) }
    }

    /// Returns whether Redis ran a batch of `attempt` whose response was lost, and then the replica's
    /// fence or Redis's copy of the batch was lost as well.
    fn may_be_unfenced(&self, attempt: &Attempt) -> bool {
        self.list_unanswered_batches(attempt).any(ScriptRun::is_write)
            && (self.is_lost(attempt) || self.may_have_lost_id([attempt].into_iter()))
    }

    pub fn has_unmirrored_write<'a>(
        &self,
        attempts: impl IntoIterator<Item = &'a Attempt>,
    ) -> bool {
        let mut writes = attempts.into_iter().flat_map(|attempt| self.list_writes(attempt));
        writes.any(|index| self.environment.unmirrored_writes.contains(&index))
    }

    /// Returns the most units of `call` that Redis may have lacked while it priced other calls.
    pub fn count_unmirrored_units(&self, call: &Call) -> i64 {
        let records = call.records.iter().map(|record| (&record.attempts, record.usage));
        let writes = records.chain([(&call.acquisitions, call.estimate)]);
        let lost_writes = writes.filter(|(attempts, _)| self.has_unmirrored_write(*attempts));
        lost_writes.map(|(_, usage)| usage.units).max().unwrap_or(0)
    }

    fn is_lost(&self, attempt: &Attempt) -> bool {
        self.find_commit_index(attempt).is_none()
            || self.list_writes(attempt).any(|index| !self.has_write(index))
    }

    fn has_write(&self, index: usize) -> bool {
        self.environment.has_write(index) || self.mirrored_writes.contains(&index)
    }

    /// Returns when Redis had the attempt's whole effect: at its response, or after its log's replay.
    fn find_commit_index(&self, attempt: &Attempt) -> Option<usize> {
        let end_index = attempt.end_index?;
        if !attempt.is_degraded && attempt.result != AttemptResult::NoResponse {
            return Some(end_index);
        }
        let directory_index = self.fleet.get_directory_index(attempt.process);
        let online_run = self.list_runs(end_index, usize::MAX).find(|(_, run)| {
            run.was_online && self.fleet.get_directory_index(run.process) == directory_index
        });
        online_run.map(|(index, _)| index)
    }

    /// Returns the scripts that may have written the attempt's effect. A copy of the replica's
    /// directory has its log too.
    fn list_writes(&self, attempt: &Attempt) -> impl Iterator<Item = usize> {
        let get_origin =
            |process| self.fleet.directories[self.fleet.get_directory_index(process)].origin;
        let runs = self
            .list_runs(attempt.start_index, self.find_commit_index(attempt).unwrap_or(usize::MAX));
        let origin = get_origin(attempt.process);
        runs.filter(move |(_, run)| {
            run.is_write() && run.kind == ScriptKind::Decide && get_origin(run.process) == origin
        })
        .map(|(index, _)| index)
    }

    fn list_runs(
        &self,
        start_index: usize,
        end_index: usize,
    ) -> impl Iterator<Item = (usize, &ScriptRun)> {
        self.environment.script_runs.iter().enumerate().take(end_index).skip(start_index)
    }
}

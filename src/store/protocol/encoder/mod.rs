//! Encodes a batch of operations as the input of `lua/entry/decide.lua`.

mod acquire;
mod admin;
mod record;
mod status;

use std::sync::Arc;

use chrono::{DateTime, NaiveDate, Utc};
use foldhash::{HashMap, HashSet};

use super::{
    Grant, Keys, OUTAGE_WRITER_IDS, Operation, Rejection, datetime_from_micros,
    input::{BatchHeader, OperationInput, PartInput},
    policy_snapshot::{GrantTerms, SnapshotBuilder},
    sampled_counters::list_sampled_counters,
    tables::{EncodedArray, EncodedSnapshot, IdTable, SnapshotTable, append_msgpack},
};
use crate::domain::{Job, PermitSerial, Policy, Provider, ProviderIndex, SkuPart, random_bits};

const MAX_CACHED_SNAPSHOTS: usize = 20_000;

/// Encodes one batch at a time, and caches the encoded policy snapshots between batches.
#[derive(Default)]
pub struct BatchEncoder {
    keys: Keys,
    /// Identifies the waiters of this process in the store.
    owner_id: String,
    policy: Arc<Policy>,
    policy_digest: String,
    counters_digest: String,
    /// The time at which the current batch is decided.
    now: DateTime<Utc>,
    /// Both caches are keyed by minute first.
    provider_cache: HashMap<(i64, ProviderIndex), EncodedSnapshot>,
    consumer_cache: HashMap<i64, HashMap<String, EncodedSnapshot>>,
    cached_consumer_count: usize,
    sku_cache: HashMap<(i64, String, String), EncodedSnapshot>,
    job_cache: HashMap<(NaiveDate, Arc<Job>), EncodedSnapshot>,
    /// The consumers that have passed [`Policy::check_consumer`], which is slow.
    checked_consumers: HashSet<String>,
    providers: SnapshotTable,
    scopes: SnapshotTable,
    ids: IdTable,
    operations: EncodedArray,
    rejections: Vec<(usize, Rejection)>,
}

impl BatchEncoder {
    pub fn new(keys: Keys) -> Self {
        Self { keys, ..Self::default() }
    }

    #[must_use]
    pub fn with_owner_id(self, owner_id: String) -> Self {
        Self { owner_id, ..self }
    }

    /// Returns the script's input for `operations`.
    pub fn encode_batch(
        &mut self,
        operations: &[Operation],
        policy: &Arc<Policy>,
        header: BatchHeader<'_>,
    ) -> Vec<u8> {
        let cached_count = self.provider_cache.len()
            + self.cached_consumer_count
            + self.job_cache.len()
            + self.sku_cache.len();
        if !Arc::ptr_eq(policy, &self.policy) || cached_count > MAX_CACHED_SNAPSHOTS {
            *self = Self::new(self.keys.clone()).with_owner_id(self.owner_id.clone());
            (self.policy, self.policy_digest) = (policy.clone(), format!("{:016x}", policy.digest));
            self.counters_digest = format!("{:016x}", policy.counters_digest);
        }
        self.now = datetime_from_micros(header.now_us);
        self.providers.clear();
        self.scopes.clear();
        self.ids.clear();
        self.operations.clear();
        self.rejections.clear();
        let mut start = 0;
        for group in operations.chunk_by(Operation::can_group_with) {
            if let Err(message) = self.add_group(group, policy) {
                let reject = |index| (index, Rejection::NotFound(message.clone()));
                self.rejections.extend((start..start + group.len()).map(reject));
            }
            start += group.len();
        }
        self.encode_input(header)
    }

    fn encode_input(&self, header: BatchHeader<'_>) -> Vec<u8> {
        let (providers, scopes) = (&self.providers, &self.scopes);
        let mut input = Vec::with_capacity(4096 + providers.bytes.len());
        append_msgpack(&mut input, &format!("{:x}", random_bits() as u64));
        append_msgpack(&mut input, &header.now_us);
        append_msgpack(&mut input, &self.policy_digest);
        append_msgpack(&mut input, &self.counters_digest);
        append_msgpack(&mut input, &header.max_ttl_ms);
        append_msgpack(&mut input, &self.policy.history_days);
        append_msgpack(&mut input, &header.writer_id);
        append_msgpack(&mut input, &header.sender);
        append_msgpack(&mut input, &header.outage);
        append_msgpack(&mut input, &header.log_range);
        append_msgpack(&mut input, &header.logs_calls);
        for array in [&self.ids.array, &self.operations, &providers.directory, &scopes.directory] {
            array.write_to(&mut input);
        }
        input.extend_from_slice(&providers.bytes);
        input.extend_from_slice(&scopes.bytes);
        input
    }

    /// Returns, by index, the operations that were left out because the policy lacks a name.
    pub fn get_rejections(&self) -> &[(usize, Rejection)] {
        &self.rejections
    }

    fn add_group(&mut self, group: &[Operation], policy: &Policy) -> Result<(), String> {
        let input = match &group[0] {
            Operation::Acquire(request) => {
                let routing = self.build_routing(&request.parameters, policy)?;
                self.add_acquisitions(&request.parameters, &routing, group);
                return Ok(());
            }
            Operation::Select(request) => {
                OperationInput::Select(self.build_routing(&request.0, policy)?)
            }
            Operation::Plan(request) => OperationInput::Plan {
                routing: self.build_routing(&request.parameters, policy)?,
                call_count: request.call_count,
                preceding: (request.preceding.iter())
                    .map(|(totals, count)| Ok((self.build_routing(totals, policy)?, *count)))
                    .collect::<Result<_, String>>()?,
            },
            Operation::Record(first) => {
                OperationInput::Record(&self.build_records(first, group, policy))
            }
            Operation::ReplayGrant(Grant {
                permit,
                repetition_position,
                fingerprint,
                lease_us,
                anonymous,
                ..
            }) => {
                let serial = permit.claims.serial.unwrap_or(PermitSerial {
                    writer_id: OUTAGE_WRITER_IDS.start,
                    fingerprint: *fingerprint,
                    anonymous: *anonymous,
                    ..PermitSerial::default()
                });
                OperationInput::ReplayGrant {
                    provider_index: self.intern_granted_provider(
                        &permit.provider,
                        GrantTerms { pools: &permit.pools, day_offset: permit.day_offset },
                        permit.granted_at,
                    ),
                    scope_index: self.intern_consumer(&permit.consumer, permit.granted_at),
                    job_index: permit.job.as_ref().map(|job| self.intern_job(job)),
                    part: self.build_part(
                        &permit.provider,
                        permit.sku.as_deref(),
                        permit.granted_at,
                    ),
                    id_index: self.ids.intern_id(permit.claims.id),
                    granted_at_us: permit.granted_at.timestamp_micros(),
                    writer_id: serial.writer_id,
                    sequence: serial.sequence,
                    lease_us: *lease_us,
                    repetition_position: *repetition_position,
                    estimate: self.build_estimate(&permit.claims, serial, permit.granted_at),
                }
            }
            operation @ (Operation::Fence(fence) | Operation::RetireWriter(fence)) => {
                OperationInput::Fence {
                    writer_id: fence.writer_id,
                    acknowledged_sequence: fence.acknowledged_sequence,
                    is_final: matches!(operation, Operation::RetireWriter(_)),
                }
            }
            Operation::FindGrant(request) => {
                let sku_counts = policy.providers.values().map(|provider| provider.skus.len());
                let indexes = 0..sku_counts.max().unwrap_or_default().max(1) as u8;
                let ids = indexes.map(|index| self.ids.intern_id(request.0.derive_part(index)));
                OperationInput::FindGrant { id_indexes: ids.collect() }
            }
            Operation::Status(request) => self.build_status(request, policy),
            Operation::SampleUsage(request) => OperationInput::SampleUsage {
                groups: list_sampled_counters(&self.keys, policy, &request.0, self.now),
            },
            Operation::ListPauses(_) => OperationInput::ListPauses {},
            Operation::CountCacheResults(results) => OperationInput::CountCacheResults {
                id_index: self.ids.intern_id(results.id),
                provider_index: self.intern_provider(&results.provider, self.now),
                scope_index: self.intern_consumer(&results.consumer, self.now),
                job_index: self.intern_job(&results.job),
                counts: results.counts,
            },
            Operation::PollQueues(request) => {
                OperationInput::PollQueues { owner_id: &self.owner_id, request }
            }
            Operation::ListFlows(_) => OperationInput::ListFlows {},
            Operation::RetainRepeated(request) => OperationInput::RetainRepeated {
                id_index: self.ids.intern_id(request.id),
                granted_at_us: request.granted_at_us,
            },
            Operation::Admin(command) => self.build_command(command),
            Operation::Lock(request) => OperationInput::Lock {
                id_index: self.ids.intern_id(request.id),
                ttl_ms: request.ttl.map(|ttl| ttl.as_millis() as u64),
            },
        };
        self.operations.push(&input);
        Ok(())
    }

    fn build_part(
        &mut self,
        provider: &str,
        sku: Option<&SkuPart>,
        time: DateTime<Utc>,
    ) -> Option<PartInput> {
        let SkuPart { name, index } = sku?;
        Some(PartInput { sku_index: self.intern_sku(provider, name, time), part_index: *index })
    }

    /// A provider that the policy lacks still has a ledger, so that old logs can be replayed.
    fn intern_provider(&mut self, name: &str, time: DateTime<Utc>) -> u32 {
        let builder = SnapshotBuilder::new(&self.keys, &self.policy, time);
        let snapshot = match self.policy.providers.get_full(name) {
            Some((index, _, provider)) => {
                let entry = self.provider_cache.entry((time.timestamp().div_euclid(60), index));
                entry.or_insert_with(|| {
                    builder.encode_provider(name, provider, GrantTerms::default())
                })
            }
            None => &mut builder.encode_provider(name, &Provider::default(), GrantTerms::default()),
        };
        self.providers.intern_snapshot(snapshot)
    }

    /// Returns the snapshot for an earlier call, whose `terms` may be those of another policy.
    fn intern_granted_provider(
        &mut self,
        name: &str,
        terms: GrantTerms<'_>,
        time: DateTime<Utc>,
    ) -> u32 {
        let is_unknown = terms.pools.is_empty() && terms.day_offset.is_none();
        if is_unknown
            || self.policy.list_pools(name).eq(terms.pools)
                && terms
                    .day_offset
                    .is_none_or(|offset| self.policy.find_day_offset(name, time) == Some(offset))
        {
            return self.intern_provider(name, time);
        }
        let removed_provider = Provider::default();
        let provider = self.policy.providers.get(name).unwrap_or(&removed_provider);
        let builder = SnapshotBuilder::new(&self.keys, &self.policy, time);
        self.providers.intern_snapshot(&mut builder.encode_provider(name, provider, terms))
    }

    fn intern_sku(&mut self, provider: &str, name: &str, time: DateTime<Utc>) -> u32 {
        let builder = SnapshotBuilder::new(&self.keys, &self.policy, time);
        let key = (time.timestamp().div_euclid(60), provider.to_owned(), name.to_owned());
        let snapshot =
            self.sku_cache.entry(key).or_insert_with(|| builder.encode_sku(provider, name));
        self.scopes.intern_snapshot(snapshot)
    }

    /// A job is kept from the time of the batch, even if its call was earlier.
    fn intern_job(&mut self, job: &Arc<Job>) -> u32 {
        let builder = SnapshotBuilder::new(&self.keys, &self.policy, self.now);
        let entry = self.job_cache.entry((self.now.date_naive(), job.clone()));
        self.scopes.intern_snapshot(entry.or_insert_with(|| builder.encode_job(job)))
    }

    fn intern_consumer(&mut self, name: &str, time: DateTime<Utc>) -> u32 {
        let cache = self.consumer_cache.entry(time.timestamp().div_euclid(60)).or_default();
        if let Some(snapshot) = cache.get_mut(name) {
            return self.scopes.intern_snapshot(snapshot);
        }
        let snapshot = SnapshotBuilder::new(&self.keys, &self.policy, time).encode_consumer(name);
        self.cached_consumer_count += 1;
        self.scopes.intern_snapshot(cache.entry(name.to_owned()).or_insert(snapshot))
    }
}

//! Exports every row of a store to a file, and imports such a file.

use std::{collections::BTreeSet, io::Write, path::Path};

use anyhow::{Context, ensure};
use foldhash::HashSet;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    CommandRequest,
    batches::BatchSender,
    export_format::{ExportReader, ExportWriter},
    open_executor,
    recall::recall_reservations,
    repricing::PricePeriods,
    send_heartbeat,
};
use crate::{
    config::{Config, StoreSettings},
    store::{
        Clock, LedgerTotals,
        embedded::{DatabaseRole, DatabaseSnapshot, Page},
        executor::{ScriptExecutor, execute_request},
        get_namespace,
        protocol::{
            BatchEncoder, ChangeSet, HashRows, HeartbeatResponse, Keys, ListChangesRequest,
            MergeRowsRequest, ReadHashesRequest, generate_deployment_id, key_names,
            list_rolling_limits,
        },
    },
};

#[derive(Debug, Serialize)]
pub struct ImportSummary {
    pub rows: u64,
    /// The rows that the store lacked, or had an earlier version of.
    pub written: u64,
    /// One for each limit that the reservations of unreachable replicas can exceed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Returns the number of rows exported. Replicas may run meanwhile.
pub async fn export_backup(config: &Config, output: impl Write) -> anyhow::Result<u64> {
    let keys = Keys::new(get_namespace(config));
    let store = StoreReader::open(config, &keys).await?;
    let mut writer =
        ExportWriter::new(output, &keys.prefix, &config.policy.currency, store.origin)?;
    store.visit_hashes(&keys, |hash| writer.write_hash(hash)).await?;
    writer.write_end_marker()
}

/// Validates the whole file before it opens the store. Importing a file twice changes nothing.
pub async fn import_backup(
    config: &Config,
    path: &Path,
    merge: bool,
) -> anyhow::Result<ImportSummary> {
    let (keys, clock) = (Keys::new(get_namespace(config)), Clock::system());
    let open_reader = || ExportReader::open(path, &keys.prefix, &config.policy.currency);
    let (mut reader, mut file_digests) = (open_reader()?, HashSet::default());
    let mut price_periods = PricePeriods::new(&config.policy, &keys, clock.now());
    let (mut job_names, mut deployment_rows) = (BTreeSet::new(), Vec::new());
    while let Some(hash) = reader.read_hash()? {
        file_digests.extend(digest_ledger_rows(&hash, &keys));
        price_periods.add_hash(&hash);
        job_names.extend(keys.parse_job_key(&hash.key));
        if hash.key == keys.build_key(key_names::DEPLOYMENTS) {
            deployment_rows.extend(hash.fields_and_rows);
        }
    }

    let executor = &*open_executor(config, &keys).await?;
    let request = CommandRequest { imported_origin: Some(reader.origin), ..Default::default() };
    let response = send_heartbeat(executor, config, &clock, request).await?;
    let has_replicas = response.as_ref().is_some_and(|redis| !redis.replicas.is_empty());
    let epoch = response.map(|redis| redis.epoch);
    let (mut store_digests, mut is_empty) = (HashSet::default(), true);
    let store = StoreReader::open(config, &keys).await?;
    store
        .visit_hashes(&keys, |hash| {
            is_empty = false;
            let digests = digest_ledger_rows(&hash, &keys);
            store_digests.extend(digests.filter(|digest| !file_digests.contains(digest)));
            Ok(())
        })
        .await?;
    ensure!(
        merge || store_digests.is_empty(),
        "the store already has spend that this backup lacks ({} ledger rows), so import into an \
         empty namespace, or pass --merge to keep both. A merge counts the spend that the two have \
         in common once",
        store_digests.len()
    );

    let (encoder, policy) = (BatchEncoder::new(keys.clone()), config.policy.clone().into());
    let mut sender = BatchSender { executor, encoder, policy, clock: &clock, epoch };
    let (mut reader, mut written) = (open_reader()?, 0);
    if !is_empty {
        let results = sender.decide_all(price_periods.into_commands(reader.origin)).await?;
        written += results.iter().map(|result| result.merged_row_count).sum::<u64>();
    }
    written += merge_rows(&sender, &mut reader, &deployment_rows, is_empty).await?;
    let warnings =
        if has_replicas { recall_reservations(&mut sender, job_names).await? } else { Vec::new() };
    Ok(ImportSummary { rows: reader.row_count, written, warnings })
}

/// Returns the number of rows written.
async fn merge_rows(
    sender: &BatchSender<'_>,
    reader: &mut ExportReader<'_>,
    deployment_rows: &[String],
    is_store_empty: bool,
) -> anyhow::Result<u64> {
    let (is_replicated, mut written_count) = (sender.epoch.is_some(), 0);
    let rolling_limits = list_rolling_limits(&sender.policy);
    let mut new_origin = (is_store_empty && !is_replicated).then(generate_deployment_id);
    loop {
        let (mut hashes, mut row_count) = (Vec::new(), 0);
        while row_count < DatabaseSnapshot::PAGE_ROWS as usize
            && let Some(hash) = reader.read_hash()?
        {
            row_count += (hash.fields_and_rows.len() / 2).max(1);
            hashes.push(hash);
        }
        if hashes.is_empty() {
            return Ok(written_count);
        }
        let request = MergeRowsRequest {
            now_us: sender.clock.now_us(),
            is_replicated,
            mirror_epoch: None,
            origin: reader.origin,
            new_origin: new_origin.take(),
            rolling_limits: &rolling_limits,
            deployment_rows,
            exported_at_us: reader.exported_at.timestamp_micros(),
            hashes: &hashes,
        };
        written_count += execute_request(sender.executor, request).await?.0;
    }
}

/// Returns a digest of each row if `hash` belongs to the ledger, and none otherwise.
fn digest_ledger_rows(hash: &HashRows, keys: &Keys) -> impl Iterator<Item = u128> {
    let (key, is_ledger) = (&hash.key, hash.key.starts_with(&keys.build_key(key_names::LEDGER)));
    let rows = if is_ledger { hash.fields_and_rows.as_chunks().0 } else { &[] };
    rows.iter().map(move |[field, row]| {
        xxh3_128(format!("{key}\n{field}\n{:?}", LedgerTotals::parse(row)).as_bytes())
    })
}

/// Reads every hash of rows, while replicas may be running.
struct StoreReader {
    /// The store's deployment id.
    origin: u64,
    source: Source,
}

enum Source {
    Embedded(DatabaseSnapshot),
    Redis { executor: Box<dyn ScriptExecutor>, epoch: String, now_us: i64 },
}

impl StoreReader {
    async fn open(config: &Config, keys: &Keys) -> anyhow::Result<Self> {
        if config.store == StoreSettings::Embedded {
            let path = DatabaseRole::Embedded.build_path(&config.server.data_dir);
            let snapshot = DatabaseSnapshot::open(&path)
                .with_context(|| format!("cannot read {}", path.display()))?;
            return Ok(Self {
                origin: snapshot.read_origin(keys)?,
                source: Source::Embedded(snapshot),
            });
        }
        let executor = open_executor(config, keys).await?;
        let response = send_heartbeat(&*executor, config, &Clock::system(), <_>::default()).await?;
        let HeartbeatResponse { origin, epoch, now_us, .. } = response.unwrap_or_default();
        Ok(Self { origin, source: Source::Redis { executor, epoch, now_us } })
    }

    async fn visit_hashes(
        self,
        keys: &Keys,
        mut visit: impl FnMut(HashRows) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (executor, epoch, now_us) = match self.source {
            Source::Redis { executor, epoch, now_us } => (executor, epoch, now_us),
            Source::Embedded(snapshot) => {
                let mut page = snapshot.read_page(keys, &Page::default(), None)?;
                while !page.hashes.is_empty() {
                    let next_page = snapshot.read_page(keys, &page, None)?;
                    let Page { hashes, .. } = std::mem::replace(&mut page, next_page);
                    hashes.into_iter().try_for_each(&mut visit)?;
                }
                return Ok(());
            }
        };
        let (executor, epoch, mut all_keys) = (&*executor, &*epoch, BTreeSet::new());
        for is_ledger in [false, true] {
            let (mut cursor, mut end) = (0, i64::MAX);
            while cursor < end {
                let request = ListChangesRequest { epoch, seen_sequence: 0, is_ledger, cursor };
                let (page, _) = execute_request(executor, request).await?;
                (cursor, end) = (page.cursor, page.change_sequence);
                all_keys.extend(page.keys);
            }
        }
        let mut unread = &Vec::from_iter(all_keys)[..];
        while !unread.is_empty() {
            let keys = &unread[..unread.len().min(ReadHashesRequest::MAX_KEYS)];
            let request = ReadHashesRequest { epoch, seen_sequence: 0, now_us, keys };
            let (read_count, changes) = execute_request(executor, request).await?;
            let changes = ChangeSet::<String>::decode(&changes)?;
            changes.hashes.into_iter().try_for_each(&mut visit)?;
            unread = &unread[read_count..];
        }
        Ok(())
    }
}

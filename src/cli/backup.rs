//! `export` and `import`: copy a store's whole state to and from a file.

use std::{
    fs::File,
    io::{BufWriter, Read, stdout},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use serde_json::{Deserializer, Value, json};
use tempfile::NamedTempFile;

use super::{
    config_file::ConfigFile,
    output::{OutputFormat, print_stderr},
};
use crate::{
    config::{Config, StoreSettings},
    store::{export_backup, import_backup, protocol::key_names::LEDGER},
};

const BACKUP_FORMAT: &str = "quotakeeper-export";
const MAX_HEADER_BYTES: u64 = 1024;

#[derive(clap::Args)]
#[command(after_help = "The service may be running.

Example:
  quotakeeper export backup.jsonl")]
pub(crate) struct ExportCommand {
    /// The output file. Only an earlier backup is overwritten [default: standard output]
    file: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    format: OutputFormat,
}

impl ExportCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let config = Config::load(&self.config.path)?;
        let Some(path) = self.file.filter(|path| path != Path::new("-")) else {
            return export_backup(&config, BufWriter::new(stdout())).await.map(drop);
        };
        let name = path.display();
        ensure!(can_overwrite(&path), "{name} exists and is not a backup; specify another file");
        // The file is replaced atomically, so that a failure leaves an earlier backup intact.
        let context = || format!("cannot write {name}");
        let directory = std::path::absolute(&path)?.parent().with_context(context)?.to_owned();
        let temporary_file = NamedTempFile::new_in(directory).with_context(context)?;
        let rows = export_backup(&config, BufWriter::new(&temporary_file)).await?;
        temporary_file.as_file().sync_all().with_context(context)?;
        temporary_file.persist(&path).with_context(context)?;
        let format_text = || format!("Wrote {rows} rows to {name}.");
        self.format.print_result(&json!({ "rows": rows }), format_text)
    }
}

/// Returns whether `path` is missing, an empty file or a backup.
fn can_overwrite(path: &Path) -> bool {
    let Ok(metadata) = path.metadata() else { return true };
    let read_header = || parse_lines(File::open(path).ok()?.take(MAX_HEADER_BYTES)).next();
    let is_backup = || read_header().is_some_and(|header| header["format"] == BACKUP_FORMAT);
    metadata.is_file() && (metadata.len() == 0 || is_backup())
}

#[derive(clap::Args)]
#[command(after_help = "Example: to move from the embedded store to Redis, stop the service, then
  quotakeeper export backup.jsonl
  (replace `store = \"embedded\"` with a [redis] table)
  quotakeeper import backup.jsonl")]
pub(crate) struct ImportCommand {
    /// A file that `export` wrote
    file: PathBuf,
    /// Keep the spend of both the store and the backup, and count what they have in common once
    #[arg(long)]
    merge: bool,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    format: OutputFormat,
}

impl ImportCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let config = Config::load(&self.config.path)?;
        let summary = import_backup(&config, &self.file, self.merge).await?;
        for warning in &summary.warnings {
            print_stderr(format_args!("warning: {warning}"));
        }
        self.format.print_result(&summary, || {
            let existing = summary.rows - summary.written;
            format!("Imported {} rows. The store already had {existing}.", summary.written)
        })
    }
}

/// Fails on a first start with an empty Redis while the embedded store has spend. The replica
/// would grant every budget from zero, and an import is too late after its first call.
pub(crate) async fn check_embedded_store_is_migrated(config: &Config) -> anyhow::Result<()> {
    let directory = &config.server.data_dir;
    if config.store == StoreSettings::Embedded || directory.join("mirror.db").exists() {
        return Ok(());
    }
    let embedded = config.clone().with_store(StoreSettings::Embedded);
    ensure!(
        has_spend(&embedded).await != Some(true) || has_spend(config).await != Some(false),
        "the embedded store in {} has spend that Redis lacks. To keep it, run `quotakeeper export \
         backup.jsonl` with `store = \"embedded\"`, then `quotakeeper import backup.jsonl` with \
         [redis]. To start from zero, delete embedded.db in that directory",
        directory.display()
    );
    Ok(())
}

/// Returns `None` if the store cannot be read.
async fn has_spend(config: &Config) -> Option<bool> {
    let mut backup = Vec::new();
    export_backup(config, &mut backup).await.ok()?;
    let is_ledger = |line: Value| line["key"].as_str().is_some_and(|key| key.starts_with(LEDGER));
    Some(parse_lines(backup.as_slice()).any(is_ledger))
}

/// Yields the lines of a backup, up to the first that is not JSON.
fn parse_lines(backup: impl Read) -> impl Iterator<Item = Value> {
    Deserializer::from_reader(backup).into_iter().map_while(Result::ok)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_file_an_empty_file_or_a_backup_is_overwritten() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("backup.jsonl");
        assert!(can_overwrite(&path) && !can_overwrite(directory.path()));
        for (content, expected) in [
            ("", true),
            ("{\"format\":\"quotakeeper-export\",\"version\":2}\n{\"key\":", true),
            ("{\"format\":\"other\"}\n", false),
            ("[\"quotakeeper-export\"]\n", false),
            ("store = \"embedded\"\n", false),
        ] {
            std::fs::write(&path, content).unwrap();
            assert_eq!(can_overwrite(&path), expected, "{content}");
        }
    }
}

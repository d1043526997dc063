//! The format of an export: JSON Lines with a header, the hashes and an end marker.

use std::{collections::BTreeMap, fs::File, io::Write, path::Path};

use anyhow::{Context, bail, ensure};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::store::{
    ledger::AuditRow,
    line_reader::{Line, LineReader, MAX_LINE_MIB},
    protocol::{
        COUNTER_WIDTH, FORMAT_VERSION, HashRows, INFINITY, JOB_COST_FIELD, JOB_WIDTH, LEDGER_WIDTH,
        MAX_DEPLOYMENT_ID, NO_EXPIRY_S, TOTALS_WIDTH, VERSION1_DEPLOYMENT_ID, key_names::*,
    },
};

const FORMAT: &str = "quotakeeper-export";
/// A hash has no size limit, so it continues on another line after this many bytes of rows. A row
/// has at most a few kilobytes, and JSON quoting at most doubles it.
const MAX_ROW_BYTES_PER_LINE: usize = 64 << 10;
/// These describe open slots and a partition, which mean nothing in another store.
const OMITTED_KEY_NAMES: [&str; 2] = [BASELINES, CONCURRENT];
/// The names of the other keys that hold rows.
const ROW_KEY_NAMES: &[&str] = &[
    AUDIT,
    BALANCES,
    DEPLOYMENTS,
    JOB,
    LEDGER,
    LOG,
    MEMBERSHIPS,
    OPENINGS,
    OVERRIDES,
    PERMITS,
    POOL,
    PURGES,
    ROLLING,
    SKUS,
    STATE,
    TOTALS,
    WINDOW,
    ZONES,
];

/// A `key` has no namespace prefix, so that a backup can be imported into another namespace. The
/// `end` marker holds the row count, which shows that the file is complete.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum ExportLine {
    Header {
        format: String,
        version: u32,
        at: DateTime<Utc>,
        currency: String,
        origin: Option<u64>,
    },
    Hash {
        key: String,
        expires: i64,
        rows: BTreeMap<String, String>,
    },
    End {
        end: u64,
    },
}

pub struct ExportWriter<'a, W> {
    output: W,
    key_prefix: &'a str,
    row_count: u64,
}

impl<'a, W: Write> ExportWriter<'a, W> {
    pub fn new(
        output: W,
        key_prefix: &'a str,
        currency: &str,
        origin: u64,
    ) -> anyhow::Result<Self> {
        let mut writer = Self { output, key_prefix, row_count: 0 };
        let (format, currency, at) = (FORMAT.to_owned(), currency.to_owned(), Utc::now());
        let (version, origin) = (FORMAT_VERSION, Some(origin));
        writer.write_line(&ExportLine::Header { format, version, at, currency, origin })?;
        Ok(writer)
    }

    pub fn write_hash(&mut self, hash: HashRows) -> anyhow::Result<()> {
        let key = &hash.key[self.key_prefix.len()..];
        if OMITTED_KEY_NAMES.contains(&key) {
            return Ok(());
        }
        let mut remaining_rows = hash.fields_and_rows.as_chunks().0.iter().cloned().peekable();
        while remaining_rows.peek().is_some() {
            let (mut rows, mut byte_count) = (BTreeMap::new(), 0);
            while byte_count < MAX_ROW_BYTES_PER_LINE
                && let Some([field, row]) = remaining_rows.next()
            {
                byte_count += field.len() + row.len() + r#""":"","#.len();
                rows.insert(field, row);
            }
            self.row_count += rows.len() as u64;
            let key = key.to_owned();
            self.write_line(&ExportLine::Hash { key, expires: hash.expires_at_s, rows })?;
        }
        Ok(())
    }

    /// Writes the end marker, and returns the number of rows.
    pub fn write_end_marker(mut self) -> anyhow::Result<u64> {
        self.write_line(&ExportLine::End { end: self.row_count })?;
        self.output.flush()?;
        Ok(self.row_count)
    }

    fn write_line(&mut self, line: &ExportLine) -> anyhow::Result<()> {
        serde_json::to_writer(&mut self.output, line)?;
        Ok(self.output.write_all(b"\n")?)
    }
}

pub struct ExportReader<'a> {
    lines: LineReader<File>,
    path: &'a Path,
    key_prefix: &'a str,
    /// The deployment id of the exported store.
    pub origin: u64,
    pub exported_at: DateTime<Utc>,
    pub row_count: u64,
    has_ended: bool,
}

impl<'a> ExportReader<'a> {
    /// Validates the header. The hashes that are read get `key_prefix`.
    pub fn open(path: &'a Path, key_prefix: &'a str, currency: &str) -> anyhow::Result<Self> {
        let name = path.display();
        let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        let mut lines = LineReader::new(file);
        let (origin, exported_at) = match parse_next_line(&mut lines) {
            Ok(Some(ExportLine::Header {
                format,
                version,
                currency: file_currency,
                origin,
                at,
            })) if format == FORMAT
                && origin.is_none_or(|id| (1..=MAX_DEPLOYMENT_ID).contains(&id)) =>
            {
                let is_known = (1..=FORMAT_VERSION).contains(&version);
                ensure!(is_known, "{name} has version {version}; upgrade Quotakeeper");
                ensure!(
                    file_currency == currency,
                    "{name} is in {file_currency}, and the configuration is in {currency}"
                );
                (origin.unwrap_or(VERSION1_DEPLOYMENT_ID), at)
            }
            Err(error) if error.is::<std::io::Error>() => bail!("cannot read {name}: {error}"),
            _ => bail!("{name} was not written by `quotakeeper export`"),
        };
        Ok(Self { lines, path, key_prefix, origin, exported_at, row_count: 0, has_ended: false })
    }

    /// Returns `None` after the end marker, and fails if the file has none.
    pub fn read_hash(&mut self) -> anyhow::Result<Option<HashRows>> {
        let (name, line) = (self.path.display(), parse_next_line(&mut self.lines).transpose());
        let Some(line) = line else {
            ensure!(self.has_ended, "{name} is cut short; export it again");
            return Ok(None);
        };
        let line_number = self.lines.line_number;
        line.and_then(|line| self.convert_line(line)).context(format!("{name}:{line_number}"))
    }

    fn convert_line(&mut self, line: ExportLine) -> anyhow::Result<Option<HashRows>> {
        match line {
            ExportLine::Hash { key, expires, rows } => {
                validate_hash(&key, expires, &rows)?;
                self.row_count += rows.len() as u64;
                let fields_and_rows = rows.into_iter().flat_map(<[String; 2]>::from).collect();
                let key = format!("{}{key}", self.key_prefix);
                Ok(Some(HashRows { key, expires_at_s: expires, fields_and_rows }))
            }
            ExportLine::End { end } if end == self.row_count => {
                self.has_ended = self.lines.read_line()?.is_none();
                ensure!(self.has_ended, "more follows the end; import each export by itself");
                Ok(None)
            }
            _ => bail!("lines are missing or out of order"),
        }
    }
}

fn parse_next_line(lines: &mut LineReader<File>) -> anyhow::Result<Option<ExportLine>> {
    match lines.read_line()? {
        Some(Line::Text { text, .. }) => {
            serde_json::from_slice(text).map(Some).ok().context("this is not a line of an export")
        }
        Some(Line::TooLong) => bail!("this line is longer than {MAX_LINE_MIB} MiB; export again"),
        None => Ok(None),
    }
}

/// The scripts trust their input, and a script that fails keeps its earlier writes.
fn validate_hash(key: &str, expires: i64, rows: &BTreeMap<String, String>) -> anyhow::Result<()> {
    let key_name = key.split_inclusive(':').next().unwrap_or_default();
    ensure!(ROW_KEY_NAMES.contains(&key_name), "`key` is damaged: no hash of rows has that name");
    ensure!((0..NO_EXPIRY_S).contains(&expires), "`expires` is out of range: {expires}");
    for (field, row) in rows {
        let numbers = match key_name {
            AUDIT => serde_json::from_str::<AuditRow<'_>>(row).ok().map(|row| vec![row.0, row.1]),
            _ => serde_json::from_str(row).ok().filter(|_| !row.contains(char::is_whitespace)),
        };
        let is_valid = numbers.is_some_and(|numbers| {
            numbers.first().is_some_and(|version| *version >= 0)
                && has_valid_history(key_name, field, &numbers)
                && numbers.iter().all(|number| (-INFINITY..=INFINITY).contains(number))
        });
        ensure!(is_valid, "a row is damaged, or has a number out of range");
    }
    Ok(())
}

/// Checks the length of a summed row's history, which `lua/runtime/row_history.lua` describes.
fn has_valid_history(key_name: &str, field: &str, numbers: &[i64]) -> bool {
    let width = match key_name {
        LEDGER | SKUS => LEDGER_WIDTH,
        TOTALS => TOTALS_WIDTH,
        WINDOW | BALANCES => COUNTER_WIDTH,
        JOB if field == JOB_COST_FIELD => COUNTER_WIDTH,
        JOB => JOB_WIDTH,
        PERMITS => return numbers.iter().all(|number| *number >= -1),
        _ => return true,
    };
    numbers.get(width).is_none_or(|&length| {
        length == 0 || length as usize <= numbers.len() && length as usize % (width + 1) == 1
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = r#"{"format":"quotakeeper-export","version":1,"at":"2060-01-15T12:00:00Z","currency":"USD"}"#;
    const HASH: &str = r#"{"key":"balances","expires":0,"rows":{"a":"[1,5]"}}"#;

    fn read_export(text: &str) -> Result<Vec<HashRows>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let read_all = || {
            let mut reader = ExportReader::open(file.path(), "{new}:", "USD")?;
            std::iter::from_fn(|| reader.read_hash().transpose()).collect::<anyhow::Result<_>>()
        };
        read_all().map_err(|error| format!("{error:#}").replace(file.path().to_str().unwrap(), "F"))
    }

    #[test]
    fn written_hash_is_read_into_another_namespace() {
        let build_hash = |key: &str| HashRows {
            key: key.to_owned(),
            expires_at_s: 0,
            fields_and_rows: vec!["a".to_owned(), "[1,5]".to_owned()],
        };
        let mut output = Vec::new();
        let mut writer = ExportWriter::new(&mut output, "{old}:", "USD", 7).unwrap();
        writer.write_hash(build_hash("{old}:balances")).unwrap();
        assert_eq!(writer.write_end_marker().unwrap(), 1);
        let text = String::from_utf8(output).unwrap();
        assert_eq!(text.split_once('\n').unwrap().1, format!("{HASH}\n{{\"end\":1}}\n"));
        assert_eq!(read_export(&text), Ok(vec![build_hash("{new}:balances")]));
    }

    #[test]
    fn invalid_file_is_rejected_with_its_line_number() {
        let build_file = |line: String| format!("{HEADER}\n\n{line}\n");
        for (text, expected) in [
            (HASH.to_owned(), "F was not written by `quotakeeper export`"),
            (HEADER.replace(":1,", ":3,"), "F has version 3; upgrade Quotakeeper"),
            (HEADER.replace("USD", "EUR"), "F is in EUR, and the configuration is in USD"),
            (build_file(HASH.to_owned()), "F is cut short; export it again"),
            (build_file("{\"end\":1}".to_owned()), "F:3: lines are missing or out of order"),
            (build_file("text".to_owned()), "F:3: this is not a line of an export"),
            (
                build_file("{\"end\":0}\ntext".to_owned()),
                "F:3: more follows the end; import each export by itself",
            ),
            (
                build_file(HASH.replace("balances", "meta")),
                "F:3: `key` is damaged: no hash of rows has that name",
            ),
            (
                build_file(HASH.replace("[1,", "[-1,")),
                "F:3: a row is damaged, or has a number out of range",
            ),
        ] {
            assert_eq!(read_export(&text).unwrap_err(), expected);
        }
    }
}

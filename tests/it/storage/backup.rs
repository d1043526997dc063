//! `import` accepts everything that `export` writes, and imports nothing from an invalid file.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{redis::Redis, server_process::build_command};

const MAX_LINE_BYTES: usize = 1 << 20;
const LEDGER: &str = "ledger:2060-01-15:p";

/// A store that no replica runs on.
struct Store {
    directory: TempDir,
    _redis: Option<Redis>,
}

impl Store {
    /// Creates a Redis store and an embedded store.
    fn create_both() -> [Self; 2] {
        [Some(Redis::start()), None].map(|redis| {
            let directory = TempDir::new().unwrap();
            let store = match &redis {
                Some(redis) => format!("redis.url = '{}'", redis.url()),
                None => "store = 'embedded'".to_owned(),
            };
            let config = format!("{store}\nproviders.p = {{}}");
            fs::write(directory.path().join("quotakeeper.toml"), config).unwrap();
            Self { directory, _redis: redis }
        })
    }

    fn run_command(&self, args: &[&str]) -> Result<String, String> {
        let output = build_command(self.directory.path()).args(args).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    fn import(&self, text: &str) -> Result<String, String> {
        fs::write(self.directory.path().join("backup.jsonl"), text).unwrap();
        self.run_command(&["import", "backup.jsonl"])
    }

    /// The key, field and text of every row, in order.
    fn list_rows(&self) -> Vec<[String; 3]> {
        let mut rows = Vec::new();
        for line in self.run_command(&["export"]).unwrap().lines() {
            let line: Value = serde_json::from_str(line).unwrap();
            for (field, text) in line["rows"].as_object().into_iter().flatten() {
                let (key, text) = (line["key"].as_str().unwrap(), text.as_str().unwrap());
                rows.push([key, field, text].map(str::to_owned));
            }
        }
        rows.sort();
        rows
    }

    fn assert_rejects(&self, text: &str, expected_message: &str) {
        self.import(&build_backup(&[])).unwrap();
        let error = self.import(text).unwrap_err();
        assert!(error.contains(expected_message), "{error}");
        assert_eq!(self.list_rows(), [[""; 3]; 0]);
    }
}

/// Each of the lines must hold one row.
fn build_backup(lines: &[String]) -> String {
    let header = r#"{"format":"quotakeeper-export","version":1,"at":"2060-01-15T12:00:00Z","currency":"USD"}"#;
    format!("{header}\n{}{{\"end\":{}}}\n", lines.concat(), lines.len())
}

fn build_line(key: &str, expires: i64, field: &str, row: &str) -> String {
    format!("{}\n", json!({ "key": key, "expires": expires, "rows": { field: row } }))
}

fn build_spend_line(consumer: &str) -> String {
    build_line(LEDGER, 0, &format!("2060-01-15 {consumer}"), "[1,1,1000,750]")
}

#[test]
fn oversized_line_is_rejected() {
    let padded =
        |bytes: usize| " ".repeat(bytes - build_spend_line("b").len()) + &build_spend_line("b");
    for store in Store::create_both() {
        let expected_message = "backup.jsonl:3: this line is longer than 1 MiB";
        store.assert_rejects(
            &build_backup(&[build_spend_line("a"), padded(MAX_LINE_BYTES + 1)]),
            expected_message,
        );
        let unbounded_error = store.run_command(&["import", "/dev/zero"]).unwrap_err();
        assert!(
            unbounded_error.contains("was not written by `quotakeeper export`"),
            "{unbounded_error}"
        );

        store.import(&build_backup(&[build_spend_line("a"), padded(MAX_LINE_BYTES)])).unwrap();
        assert_eq!(store.list_rows().len(), 2);
    }
}

#[test]
fn a_hash_larger_than_a_line_is_exported_in_parts() {
    let entry = format!("[1,0,{}]", json!({ "reason": "\"".repeat(500) }));
    let entries = (0..600).map(|id| build_line("audit:2060-01-15", 0, &id.to_string(), &entry));
    let text = build_backup(&entries.collect::<Vec<_>>());
    for (from, to) in Store::create_both().into_iter().zip(Store::create_both().into_iter().rev()) {
        from.import(&text).unwrap();
        let exported = from.run_command(&["export"]).unwrap();
        assert!(exported.len() > MAX_LINE_BYTES);
        assert!(exported.lines().all(|line| line.len() < MAX_LINE_BYTES / 4));
        to.import(&exported).unwrap();
        assert_eq!((to.list_rows().len(), to.list_rows()), (600, from.list_rows()));
    }
}

#[test]
fn only_blank_lines_may_follow_the_end() {
    let text = build_backup(&[build_spend_line("a")]);
    for store in Store::create_both() {
        for trailing_text in [&text, &build_spend_line("b"), "words"] {
            store.assert_rejects(
                &format!("{text}\n{trailing_text}"),
                "backup.jsonl:3: more follows the end",
            );
        }
        // An editor on Windows adds a byte-order mark and CRLF line endings.
        store.import(&format!("\u{feff}{text}\n \n").replace('\n', "\r\n")).unwrap();
        assert_eq!(store.list_rows(), [[LEDGER, "2060-01-15 a", "[1,1,1000,750]"]]);
    }
}

#[test]
fn number_out_of_range_is_rejected() {
    let (row_error, expires_error) =
        (":3: a row is damaged, or has", ":3: `expires` is out of range");
    for store in Store::create_both() {
        for (key, expires, row, expected_message) in [
            ("balances", 0, "[1,9007199254740993]", row_error),
            ("balances", 0, "[1,-9223372036854775808]", row_error),
            ("balances", 0, "[1,99999999999999999999]", row_error),
            ("balances", 0, "[1,0.5]", row_error),
            ("balances", 0, "[-1,5]", row_error),
            ("balances", 0, "[1,\t5]", row_error),
            ("audit:2060-01-15", 0, "[1,9007199254740993,{}]", row_error),
            ("balances", -1, "[1,5]", expires_error),
            ("balances", i64::MAX, "[1,5]", expires_error),
        ] {
            store.assert_rejects(
                &build_backup(&[build_spend_line("a"), build_line(key, expires, "f", row)]),
                expected_message,
            );
        }
        let largest = "[1,9007199254740992,-9007199254740992]";
        store
            .import(&build_backup(&[build_line("balances", 99_999_999_999, "f", largest)]))
            .unwrap();
        assert_eq!(store.list_rows(), [["balances", "f", largest]]);
    }
}

//! Writes to standard output and standard error.

use std::{
    fmt::Display,
    io::{self, BufWriter, ErrorKind, StdoutLock, Write},
};

use anyhow::Context;
use serde::Serialize;

#[derive(clap::Args)]
pub(crate) struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl OutputFormat {
    /// Prints `result` with `--json`, and otherwise its human-readable form.
    pub fn print_result(
        &self,
        result: &impl Serialize,
        format_text: impl FnOnce() -> String,
    ) -> anyhow::Result<()> {
        print_line(if self.json { serde_json::to_string_pretty(result)? } else { format_text() })
    }
}

pub(crate) fn print_line(text: impl Display) -> anyhow::Result<()> {
    write_stdout(|stdout| writeln!(stdout, "{text}"))
}

/// Ignores a broken pipe, because a reader such as `head` may exit early.
pub(crate) fn write_stdout(
    write: impl FnOnce(&mut BufWriter<StdoutLock<'_>>) -> io::Result<()>,
) -> anyhow::Result<()> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Unlike `eprintln!`, does not panic if standard error is closed.
pub(crate) fn print_stderr(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

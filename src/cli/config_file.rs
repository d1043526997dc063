//! The `--config` option of the commands that load a configuration, and `init`, which writes one.

use std::{
    fs::File,
    io::{ErrorKind, Write},
    path::PathBuf,
};

use anyhow::{Context, bail};

use super::output::print_line;
use crate::config::EXAMPLE;

pub(crate) const DEFAULT_CONFIG_PATH: &str = "quotakeeper.toml";

#[derive(clap::Args)]
pub(crate) struct ConfigFile {
    /// The configuration file
    #[arg(short = 'c', long = "config", env = "QUOTAKEEPER_CONFIG", value_name = "FILE")]
    #[arg(default_value = DEFAULT_CONFIG_PATH)]
    pub path: PathBuf,
}

#[derive(clap::Args)]
#[command(after_help = "An existing file is never overwritten.

Examples:
  quotakeeper init
  quotakeeper init --config staging.toml")]
pub(crate) struct InitCommand {
    #[command(flatten)]
    config: ConfigFile,
}

impl InitCommand {
    pub fn run(self) -> anyhow::Result<()> {
        let path = self.config.path.display();
        let file = File::create_new(&self.config.path);
        match file.and_then(|mut file| file.write_all(EXAMPLE.as_bytes())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("{path} exists already; edit it, or specify another file with --config")
            }
            result => result.with_context(|| format!("cannot write {path}"))?,
        }
        let is_default = self.config.path.as_os_str() == DEFAULT_CONFIG_PATH;
        let option = if is_default { String::new() } else { format!(" --config {path}") };
        print_line(format_args!(
            "Wrote {path}. Add your providers to it, then run:
  quotakeeper check{option}
  quotakeeper serve{option}"
        ))
    }
}

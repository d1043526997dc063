//! Benchmarks Quotakeeper and its peers on loopback. Start it through `scripts/bench`.

mod cases;
mod load;
mod metrics;
mod report;
mod runner;
mod servers;

use std::{collections::BTreeSet, fs, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::Parser;
use tokio::task::LocalSet;

use runner::Case;
use servers::{delay_proxy, grpc_stub};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Benchmarks Quotakeeper and its peers, and prints a Markdown table for each case.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Options {
    /// The cases to run [default: all except soak]
    cases: Vec<String>,
    /// How long each row is measured in each round [default: 1.5; pacing: 5; soak: 1500]
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// The number of interleaved rounds behind each median
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run only the rows whose names contain this text. May be repeated
    #[arg(long, value_name = "TEXT")]
    row: Vec<String>,
    /// Add a row for this second quotakeeper binary to the cases core, connections, latency and
    /// delay. A relative path starts at the repository's root
    #[arg(long, value_name = "PATH", value_parser = |path: &str| fs::canonicalize(path))]
    baseline: Option<PathBuf>,
    /// List the cases and their rows
    #[arg(long)]
    list: bool,
    /// List the programs that the selected rows require, for the script to build
    #[arg(long, hide = true)]
    list_programs: bool,
    /// Serve the no-op handler at this address
    #[arg(long, hide = true)]
    noop_server: Option<SocketAddr>,
    /// Run the delay proxy, given its listen address and its upstream address
    #[arg(long, hide = true, num_args = 2)]
    delay_proxy: Vec<SocketAddr>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let [address, upstream] = options.delay_proxy[..] {
        return delay_proxy::run_proxy(address, upstream);
    }
    let runtime = grpc_stub::build_runtime(1)?;
    if let Some(address) = options.noop_server {
        return runtime.block_on(grpc_stub::serve_acquire(address, || async { Ok(true) }));
    }
    let cases = select_cases(&options)?;
    if options.list_programs {
        let rows = cases.iter().flat_map(|case| &case.rows);
        let programs: BTreeSet<_> = rows.filter_map(|row| row.required_program).collect();
        programs.iter().for_each(|program| println!("{program}"));
        return Ok(());
    }
    if options.list {
        for case in &cases {
            println!("{}: {}", case.name, case.title);
            case.rows.iter().for_each(|row| println!("    {}", row.name));
        }
        return Ok(());
    }
    LocalSet::new().block_on(&runtime, async {
        // Dropping the future kills its servers and removes their files.
        tokio::select! {
            result = runner::run_cases(&cases, options.seconds, options.rounds) => result,
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        }
    })
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "the duration must be above 0");
    Ok(duration)
}

fn select_cases(options: &Options) -> Result<Vec<Case>> {
    let mut cases = cases::build_cases(options.baseline.as_deref());
    let names: Vec<_> = cases.iter().map(|case| case.name).collect();
    if let Some(name) = options.cases.iter().find(|name| !names.contains(&name.as_str())) {
        bail!("unknown case `{name}`; choose from {}", names.join(", "));
    }
    cases.retain(|case| match &options.cases[..] {
        [] => options.list || !case.is_opt_in,
        selected => selected.iter().any(|name| name == case.name),
    });
    if !options.row.is_empty() {
        for case in &mut cases {
            case.rows.retain(|row| options.row.iter().any(|text| row.name.contains(text)));
        }
        cases.retain(|case| !case.rows.is_empty());
        ensure!(!cases.is_empty(), "no row matches --row {:?}; see --list", options.row);
    }
    Ok(cases)
}

//! Compares the Python client with redis-py counters, and the Rust client with raw gRPC.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use quotakeeper_client::Client;
use tokio::process::Command;

use super::{PLAIN, build_plain_row, policy};
use crate::load::{Load, grpc::Shape};
use crate::metrics::{Metric, RATE, Sample, Target};
use crate::runner::{Case, Row};
use crate::servers::process::{create_run_directory, resolve_repository_path};
use crate::servers::quotakeeper::{Fleet, TOKEN};

// These three names come from bench/python/clients.py.
const CLIENT_RATE: Metric = "python client (calls/s)";
const REDIS_PY_RATE: Metric = "python redis-py (calls/s)";
const LABEL_TIME: Metric = "label a million rows (s)";
const RATIO: Metric = "client / redis-py";

pub fn build_python_case() -> Case {
    const WORKER: &str = "Python worker";
    Case {
        name: "python",
        title: "one worker acquires and records (the script computes its own medians)",
        rows: vec![Row::new(WORKER, measure_python_client).require_program("python")],
        targets: vec![
            Target::at_least(WORKER, RATIO, 1.0),
            Target::at_most(WORKER, LABEL_TIME, 1.0),
        ],
        is_single_round: true,
        ..Case::default()
    }
}

async fn measure_python_client(_: Duration) -> Result<Sample> {
    #[derive(serde::Deserialize)]
    struct OutputLine {
        metric: String,
        value: f64,
        unit: String,
    }
    let fleet = Fleet::start(&policy::build_route(300_000), 1).await?;
    let log_directory = create_run_directory()?;
    let output = Command::new(resolve_repository_path("bench/target/venv/bin/python"))
        .arg(resolve_repository_path("bench/python/clients.py"))
        .args(["--server", &fleet.stack.servers[0].address.to_string()])
        .args(["--redis", &fleet.get_redis()?.get_url()])
        .env("QUOTAKEEPER_TOKEN", TOKEN)
        .env("QUOTAKEEPER_LOG_DIR", log_directory.path())
        .kill_on_drop(true)
        .output()
        .await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    ensure!(fs::read_dir(&log_directory)?.count() == 0, "some records were not delivered");
    let mut sample = Sample::default();
    for line in serde_json::Deserializer::from_slice(&output.stdout).into_iter() {
        let OutputLine { metric, value, unit } = line?;
        sample.0.push((format!("{metric} ({unit})"), value));
    }
    let get_value = |name| sample.get(name).with_context(|| format!("no `{name}` in the output"));
    let ratio = get_value(CLIENT_RATE)? / get_value(REDIS_PY_RATE)?;
    Ok(sample.with_values([(RATIO, ratio)]))
}

pub fn build_rust_case() -> Case {
    const CLIENT: &str = "one Rust client, which also records each call";
    Case {
        name: "rust",
        title: "256 callers",
        rows: vec![build_plain_row(), Row::new(CLIENT, measure_rust_client)],
        targets: vec![Target::at_least(CLIENT, RATE, 0.7).relative_to(PLAIN)],
        ..Case::default()
    }
}

async fn measure_rust_client(duration: Duration) -> Result<Sample> {
    let fleet = Fleet::start(&policy::build_plain(), 1).await?;
    let log_directory = create_run_directory()?;
    let builder = Client::builder(fleet.stack.servers.iter().map(|server| server.address));
    let client = builder.token(TOKEN).log_dir(log_directory.path()).build()?;
    let mut load = Load::start(vec![client.clone(); Shape::DEFAULT.callers], async |client| {
        let permit = client.acquire(quotakeeper_client::Target::provider("plain")).await?;
        ensure!(!permit.degraded(), "a call was degraded");
        permit.done();
        Ok(1)
    })?;
    let sample = load.measure_for(&fleet.stack, duration).await?;
    drop(load);
    client.close().await;
    ensure!(fs::read_dir(&log_directory)?.count() == 0, "some records were not delivered");
    Ok(sample)
}

//! Measures calls while Redis is stopped, and the log replay after Redis resumes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{PLAIN, build_plain_row, measure_calls, policy};
use crate::load::{Load, grpc::Shape, rpc};
use crate::metrics::{Metric, RATE, Sample, Target};
use crate::runner::{Case, Row};
use crate::servers::quotakeeper::Fleet;

const REPLAY_TIME: Metric = "replay s";
const REPLAY_MEMORY: Metric = "peak MB in replay";

pub fn build_degraded_case() -> Case {
    const DEGRADED: &str = "Redis stopped";
    let row = Row::new(DEGRADED, async |duration| {
        let send = async |channel: &mut _| {
            rpc::check_grant(&rpc::acquire_plain(channel).await?, true).map(|()| 1)
        };
        measure_calls(&start_degraded_fleet().await?, Shape::DEFAULT, duration, send).await
    });
    Case {
        name: "degraded",
        title: "256 callers in an outage",
        rows: vec![build_plain_row(), row],
        targets: vec![Target::at_least(DEGRADED, RATE, 0.5).relative_to(PLAIN)],
        ..Case::default()
    }
}

pub fn build_replay_case() -> Case {
    const LARGE_LOG: &str = "1,000,000 entries";
    Case {
        name: "replay",
        title: "a reconciliation log is replayed while 16 callers continue",
        rows: vec![
            Row::new("100,000 entries", async |_| measure_replay(100_000).await),
            Row::new(LARGE_LOG, async |_| measure_replay(1_000_000).await),
        ],
        targets: vec![
            Target::at_most(LARGE_LOG, REPLAY_TIME, 30.0),
            Target::at_most(LARGE_LOG, REPLAY_MEMORY, 100.0),
        ],
        is_single_round: true,
        ..Case::default()
    }
}

/// Starts one replica, stops its Redis, and waits until the replica has detected the outage.
async fn start_degraded_fleet() -> Result<Fleet> {
    let fleet = Fleet::start(&policy::build_plain(), 1).await?;
    rpc::expect_grant(&fleet.channel, &rpc::build_plain_request()).await?;
    fleet.get_redis()?.process.send_signal(Signal::SIGSTOP)?;
    while !rpc::acquire_plain(&fleet.channel).await?.degraded {}
    Ok(fleet)
}

async fn measure_replay(entry_count: usize) -> Result<Sample> {
    let fleet = start_degraded_fleet().await?;
    let build = || rpc::build_consumer_request("logged");
    rpc::acquire_permits(&fleet.channel, entry_count, build, true).await?;
    let channels = fleet.open_channels(Shape { callers: 16, ..Shape::DEFAULT }).await?;
    let mut load = Load::start(channels, async |channel| {
        let response = rpc::acquire_plain(channel).await?;
        ensure!(response.granted, "unexpected response: {response:?}");
        Ok(1)
    })?;

    let replica = &fleet.stack.servers[0];
    let (start_mb, start) = (replica.read_resident_mb()?, Instant::now());
    fleet.get_redis()?.process.send_signal(Signal::SIGCONT)?;
    let recovery = async {
        let mut peak_mb = 0.0;
        while !rpc::is_store_online(&fleet.channel).await? {
            tokio::time::sleep(Duration::from_millis(50)).await;
            peak_mb = replica.read_resident_mb()?.max(peak_mb);
        }
        anyhow::Ok(peak_mb)
    };
    let (sample, peak_mb) = load.measure_until(&fleet.stack, recovery).await?;
    let (seconds, peak_mb) = (start.elapsed().as_secs_f64(), peak_mb?);
    drop(load);
    let charged = fleet.count_ledger_calls("logged").await?;
    ensure!(charged == entry_count as u64, "the ledger has {charged} of {entry_count} calls");
    Ok(sample.with_values([
        (REPLAY_TIME, seconds),
        ("MB before", start_mb),
        (REPLAY_MEMORY, peak_mb),
    ]))
}

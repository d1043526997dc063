//! A closed-loop load generator on one thread: each caller has one call in flight.

pub mod grpc;
pub mod http;
pub mod rpc;

use std::time::{Duration, Instant};
use std::{cell::RefCell, convert::Infallible, rc::Rc};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use tokio::{task::JoinSet, time::sleep};

use crate::metrics::{MAX_LATENCY, P50, P99, PEAK_MEMORY, RATE, REDIS_CPU, SERVER_CPU, Sample};
use crate::servers::Stack;

pub const WARM_UP: Duration = Duration::from_millis(300);

/// Generates load until it is dropped.
pub struct Load {
    callers: JoinSet<Result<Infallible>>,
    stats: Rc<RefCell<LoadStats>>,
}

struct LoadStats {
    call_count: u64,
    latency_ns: Histogram<u64>,
}

impl Load {
    /// `send` checks its response, and returns the number of calls in it. An error ends the run,
    /// so that a failing server cannot appear fast.
    pub fn start<C: 'static>(
        callers: impl IntoIterator<Item = C>,
        send: impl AsyncFn(&mut C) -> Result<u64> + 'static,
    ) -> Result<Self> {
        let stats = LoadStats { call_count: 0, latency_ns: Histogram::new(3)? };
        let (stats, send, mut tasks) =
            (Rc::new(RefCell::new(stats)), Rc::new(send), JoinSet::new());
        for mut caller in callers {
            let (send, stats) = (send.clone(), stats.clone());
            tasks.spawn_local(async move {
                loop {
                    let start = Instant::now();
                    let call_count = send(&mut caller).await?;
                    let mut stats = stats.borrow_mut();
                    stats.call_count += call_count;
                    stats.latency_ns.record(start.elapsed().as_nanos() as u64)?;
                }
            });
        }
        Ok(Self { callers: tasks, stats })
    }

    /// Returns the number of calls completed since the start.
    pub fn get_call_count(&self) -> u64 {
        self.stats.borrow().call_count
    }

    /// Awaits `future`, and fails as soon as a caller fails.
    pub async fn run_until<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            Some(result) = self.callers.join_next() => match result?? {},
            output = future => Ok(output),
        }
    }

    /// Warms up, and then measures for `duration`.
    pub async fn measure_for(&mut self, stack: &Stack, duration: Duration) -> Result<Sample> {
        self.run_until(sleep(WARM_UP)).await?;
        Ok(self.measure_until(stack, sleep(duration)).await?.0)
    }

    /// Measures until `future` completes, and also returns its output.
    pub async fn measure_until<T>(
        &mut self,
        stack: &Stack,
        future: impl Future<Output = T>,
    ) -> Result<(Sample, T)> {
        self.stats.borrow_mut().latency_ns.reset();
        let (start_count, start) = (self.get_call_count(), Instant::now());
        let start_cpu = stack.read_cpu_times()?;
        let output = self.run_until(future).await?;
        let (call_count, elapsed) = (self.get_call_count() - start_count, start.elapsed());
        let end_cpu = stack.read_cpu_times()?;
        ensure!(call_count > 0, "no call completed in {elapsed:?}");

        let latency_ns = &self.stats.borrow().latency_ns;
        let latencies = [(P50, 0.5), (P99, 0.99), (MAX_LATENCY, 1.0)].map(|(metric, quantile)| {
            (metric, latency_ns.value_at_quantile(quantile) as f64 / 1e6)
        });
        let to_us_per_call = |time: Duration| time.as_secs_f64() * 1e6 / call_count as f64;
        let redis_cpu = (REDIS_CPU, to_us_per_call(end_cpu.1 - start_cpu.1));
        let sample = Sample::new([(RATE, call_count as f64 / elapsed.as_secs_f64())])
            .with_values(latencies)
            .with_values([(SERVER_CPU, to_us_per_call(end_cpu.0 - start_cpu.0))])
            .with_values(stack.redis.is_some().then_some(redis_cpu))
            .with_values([(PEAK_MEMORY, stack.servers[0].read_peak_mb()?)]);
        Ok((sample, output))
    }
}

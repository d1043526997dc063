//! Runs the rows of each case in interleaved rounds, so that machine noise affects all rows alike.

use std::{pin::Pin, rc::Rc, time::Duration};

use anyhow::{Result, anyhow, ensure};

use crate::metrics::{Sample, Target};
use crate::report::print_report;

const DEFAULT_DURATION: Duration = Duration::from_millis(1500);
/// How long a row may exceed its duration, so that a hung server cannot hang the run.
const GRACE_PERIOD: Duration = Duration::from_secs(300);

/// A missed target is only reported. A failed row is an error, after the other rows have run.
pub async fn run_cases(cases: &[Case], duration: Option<Duration>, round_count: u32) -> Result<()> {
    let mut failure_count = 0;
    for case in cases {
        let duration = duration.or(case.duration).unwrap_or(DEFAULT_DURATION);
        let timeout = duration + GRACE_PERIOD;
        let round_count = if case.is_single_round { 1 } else { round_count };
        let mut results: Vec<Result<Vec<Sample>>> = case.rows.iter().map(|_| Ok(vec![])).collect();
        for round in 1..=round_count {
            eprintln!("{}: round {round} of {round_count}", case.name);
            for (row, result) in case.rows.iter().zip(&mut results) {
                let Ok(samples) = result else { continue };
                match tokio::time::timeout(timeout, (row.measure)(duration)).await {
                    Ok(Ok(sample)) => samples.push(sample),
                    Ok(Err(error)) => *result = Err(error),
                    Err(_) => *result = Err(anyhow!("timed out after {timeout:?}")),
                }
            }
        }
        let (mut medians, mut failures) = (vec![], vec![]);
        for (row, result) in case.rows.iter().zip(results) {
            match result {
                Ok(samples) => medians.push((row.name, Sample::from_medians(&samples))),
                Err(error) => failures.push(format!("**{} failed:** {error:#}\n", row.name)),
            }
        }
        println!("## {}: {}\n", case.name, case.title);
        print_report(&medians, &case.targets);
        failures.iter().for_each(|failure| println!("{failure}"));
        failure_count += failures.len();
    }
    ensure!(failure_count == 0, "{failure_count} of the rows failed");
    Ok(())
}

#[derive(Default)]
pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    pub rows: Vec<Row>,
    pub targets: Vec<Target>,
    /// Set for a case that is slow, or whose results hardly vary.
    pub is_single_round: bool,
    /// The case runs only if the command line names it.
    pub is_opt_in: bool,
    /// Replaces `DEFAULT_DURATION`. `--seconds` overrides both.
    pub duration: Option<Duration>,
}

type SampleFuture = Pin<Box<dyn Future<Output = Result<Sample>>>>;

pub struct Row {
    pub name: &'static str,
    /// A program that `scripts/bench` must provide in addition to the service and Redis.
    pub required_program: Option<&'static str>,
    measure: Box<dyn Fn(Duration) -> SampleFuture>,
}

impl Row {
    /// `measure` starts new servers, and measures them for the given duration.
    pub fn new(
        name: &'static str,
        measure: impl AsyncFn(Duration) -> Result<Sample> + 'static,
    ) -> Self {
        let measure = Rc::new(measure);
        let measure = Box::new(move |duration| -> SampleFuture {
            let measure = measure.clone();
            Box::pin(async move { measure(duration).await })
        });
        Self { name, required_program: None, measure }
    }

    pub fn require_program(self, program: &'static str) -> Self {
        Self { required_program: Some(program), ..self }
    }
}

//! Waits for the replicas to lower the reservations that an import has left no room for.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::batches::BatchSender;
use crate::{
    domain::{Measure, denial::Scope},
    store::{Reservations, protocol::StatusRequest},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A replica that sends heartbeats normally lowers its reservation within a second.
const LOWERING_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns once the reservations of each quota and budget fit what remains of it, but for those of
/// unreachable replicas. Returns a warning for each limit that those can exceed.
pub(super) async fn recall_reservations(
    sender: &mut BatchSender<'_>,
    job_names: impl IntoIterator<Item = String>,
) -> anyhow::Result<Vec<String>> {
    let policy = sender.policy.clone();
    let scopes = policy.list_limit_scopes().map(|(scope, limits)| {
        (scope, limits.iter().map(|limit| (&*limit.name, limit.measure)).collect())
    });
    let jobs =
        job_names.into_iter().map(|name| (Scope::Job(name), vec![("budget", Measure::Cost)]));
    let mut pending: Vec<(Scope, Vec<_>)> = scopes.chain(jobs).collect();
    let (mut warnings, mut deadline) = (Vec::new(), None);
    while !pending.is_empty() {
        // Reading a limit's status also makes its reservations follow what remains of it.
        let requests = pending.iter().map(|(scope, _)| StatusRequest::new(scope.clone()));
        let statuses = sender.decide_all(requests).await?;
        let has_timed_out =
            Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + LOWERING_TIMEOUT);
        for ((scope, limits), status) in std::mem::take(&mut pending).into_iter().zip(statuses) {
            let (mut is_lowering, mut excesses) = (false, Vec::new());
            for ((name, measure), usage) in limits.iter().zip(&status.limits) {
                let reservations = Reservations::new(usage);
                is_lowering |= reservations
                    .compute_excess(|_| true)
                    .is_some_and(|excess| excess > usage.withheld - reservations.remaining);
                let excess = reservations.describe_excess(*measure, &policy);
                excesses
                    .extend(excess.map(|text| format!("the limit `{name}` of `{scope}` {text}")));
            }
            if is_lowering && !has_timed_out {
                pending.push((scope, limits));
            } else {
                warnings.append(&mut excesses);
            }
        }
        if !pending.is_empty() {
            sleep(POLL_INTERVAL).await;
        }
    }
    Ok(warnings)
}

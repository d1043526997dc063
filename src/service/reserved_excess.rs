//! Waits for the reservations that an operator's command has left no room for.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Service, recall::POLL_INTERVAL};
use crate::{
    domain::{Measure, denial::Scope},
    store::{Reservations, protocol::StatusRequest},
};

/// A replica that sends heartbeats normally lowers its reservation in a fraction of this time.
const LOWERING_TIMEOUT: Duration = Duration::from_secs(3);

impl Service {
    /// Returns once the reachable replicas' reservations fit what remains of a limit. If the others'
    /// do not, returns a warning that lacks only its subject.
    pub(super) async fn wait_for_reservations(
        &self,
        scope: Scope,
        limit_index: usize,
        measure: Measure,
    ) -> Option<String> {
        let mut reservations = self.read_reservations(&scope, limit_index).await?;
        reservations.compute_excess(|_| true)?;
        // If Redis fails during the watch, no replica is known to have the change.
        let own_id = self.replica.store.replica_id.load_full();
        let watched = self.watch_peers(|peer| peer.id != *own_id).await.unwrap_or_default();
        let reachable_ids: Vec<_> = (watched.into_iter())
            .filter(|watched| !(watched.is_silent || watched.peer.unreachable))
            .map(|watched| watched.peer.id)
            .collect();
        let deadline = Instant::now() + LOWERING_TIMEOUT;
        while reservations.compute_excess(|id| reachable_ids.contains(id)).is_some()
            && Instant::now() < deadline
            && let Some(current) = self.read_reservations(&scope, limit_index).await
        {
            reservations = current;
            sleep(POLL_INTERVAL).await;
        }
        if reservations.compute_excess(|id| reachable_ids.contains(id)).is_none() {
            reservations.amounts.retain(|(id, _)| !reachable_ids.contains(id));
        }
        reservations.describe_excess(measure, &self.replica.policy())
    }

    async fn read_reservations(&self, scope: &Scope, limit_index: usize) -> Option<Reservations> {
        let status = self.decide(StatusRequest::new(scope.clone())).await.ok()?.result;
        let mut reservations = Reservations::new(status.limits.get(limit_index)?);
        let own_id = self.replica.store.replica_id.load();
        reservations.amounts.retain(|(id, _)| *id != **own_id);
        Some(reservations)
    }
}

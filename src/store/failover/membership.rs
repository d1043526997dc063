//! What a replica last learned about the fleet.

use chrono::{DateTime, Utc};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::store::protocol::{
    AllowanceParameters, HeartbeatResponse, Holder, MemberList, Reservation,
};

/// A replica that is not a member may use at most this fraction of a rate.
const UNREGISTERED_DIVISOR: usize = 10;

/// The mirror's checkpoint stores it as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Membership {
    /// All registered replicas, including this one.
    pub members: MemberList,
    /// `None` while this replica is not registered.
    #[serde(rename = "share")]
    pub allowance: Option<AllowanceParameters>,
    /// When Redis last lost data.
    pub last_loss: Option<DateTime<Utc>>,
}

impl Membership {
    /// The allowance changes only while online, because during an outage it is being used.
    pub fn apply_heartbeat(&mut self, response: &HeartbeatResponse, is_online: bool) {
        let HeartbeatResponse { replica_count, divisor, .. } = *response;
        if is_online {
            let replica_count = replica_count.max(1);
            self.allowance = Some(AllowanceParameters { replica_count, divisor });
        }
        self.members = MemberList {
            epoch: response.epoch.clone(),
            sequence: response.change_sequence,
            peers: response.replicas.iter().cloned().sorted_by(|a, b| a.id.cmp(&b.id)).collect(),
        };
        self.last_loss = response.last_loss_ms.and_then(DateTime::from_timestamp_millis);
    }

    pub fn get_allowance(&self) -> AllowanceParameters {
        self.allowance.unwrap_or_else(|| {
            let divisor = UNREGISTERED_DIVISOR.max(2 * self.members.peers.len());
            AllowanceParameters { replica_count: divisor, divisor }
        })
    }
}

/// Returns the reservation that `response` offers to the replica `own_id`.
pub fn build_reservation(response: &HeartbeatResponse, own_id: &str) -> Option<Reservation> {
    let own = response.replicas.iter().find(|peer| peer.id == own_id)?;
    let others = response.replicas.iter().filter(|peer| peer.id != own_id && peer.fraction > 0);
    let other_holders = others.map(|peer| Holder {
        id: peer.id.clone(),
        fraction: peer.fraction,
        acknowledged: peer.acknowledged,
        // The holder may have renewed its reservation since.
        expires_at_us: if peer.unreachable { peer.expires_at_us } else { own.expires_at_us },
    });
    Some(Reservation {
        fraction: response.fraction?,
        acknowledged: response.change_sequence,
        expires_at_us: own.expires_at_us,
        other_holders: other_holders.sorted_by(|a, b| a.id.cmp(&b.id)).collect(),
    })
}

#[cfg(test)]
pub(super) mod tests;

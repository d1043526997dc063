//! Tests how heartbeats change the membership.

use super::*;
use crate::store::protocol::Peer;

/// Builds a response for epoch "1" from each replica's id and whether it is unreachable.
pub fn build_response(replicas: &[(&str, bool)]) -> HeartbeatResponse {
    let build_peer = |&(id, unreachable): &(&str, bool)| Peer {
        id: id.to_owned(),
        unreachable,
        ..Peer::default()
    };
    HeartbeatResponse {
        change_sequence: 5,
        epoch: "1".to_owned(),
        replicas: replicas.iter().map(build_peer).collect(),
        replica_count: replicas.len(),
        divisor: replicas.len(),
        ..HeartbeatResponse::default()
    }
}

#[test]
fn allowance_is_frozen_while_not_online() {
    let mut membership = Membership::default();
    let response = build_response(&[("c", true), ("self", false), ("a", false)]);
    membership.apply_heartbeat(&response, true);
    assert!(membership.members.peers.iter().map(|peer| &peer.id).eq(["a", "c", "self"]));

    let response = HeartbeatResponse { last_loss_ms: Some(9), ..build_response(&[("a", false)]) };
    membership.apply_heartbeat(&response, false);
    let expected = AllowanceParameters { replica_count: 3, divisor: 3 };
    assert_eq!(membership.get_allowance(), expected);
    assert_eq!(membership.members.peers.len(), 1);
    assert_eq!(membership.last_loss, DateTime::from_timestamp_millis(9));
}

#[test]
fn reservation_lists_the_other_holders_and_needs_an_offer() {
    let mut response = build_response(&[("dead", true), ("self", false), ("new", false)]);
    assert_eq!(build_reservation(&response, "self"), None);
    response.fraction = Some(1000);
    (response.replicas[0].fraction, response.replicas[0].acknowledged) = (2000, 3);
    (response.replicas[1].fraction, response.replicas[1].expires_at_us) = (2000, 70);
    let dead = Holder { id: "dead".to_owned(), fraction: 2000, acknowledged: 3, expires_at_us: 0 };
    let expected = Reservation {
        fraction: 1000,
        acknowledged: 5,
        expires_at_us: 70,
        other_holders: vec![dead],
    };
    assert_eq!(build_reservation(&response, "self"), Some(expected));
}

#[test]
fn unregistered_replica_gets_at_most_a_tenth() {
    for (peer_count, expected) in [(0, 10), (5, 10), (6, 12)] {
        let mut membership = Membership::default();
        let response = build_response(&vec![("peer", false); peer_count]);
        membership.apply_heartbeat(&response, false);
        let allowance = membership.get_allowance();
        assert_eq!((allowance.replica_count, allowance.divisor), (expected, expected));
    }
}

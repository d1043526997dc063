//! Executes each admin action together with its audit entry, and lists the audit trail.

use foldhash::HashMap;
use quotakeeper_proto as pb;

use super::{Event, Result, Service, convert, validate};
use crate::{
    domain::{Fingerprint, IdempotencyKey, Micros, denial::Scope, status::PauseNote},
    store::protocol::{AdminAction, AdminCommand},
};

const MAX_REASON_BYTES: usize = 500;
const DEFAULT_ENTRY_COUNT: u32 = 100;
pub(super) const MAX_ENTRY_COUNT: u32 = 10_000;
/// The actor of the entries that a change of the configuration causes.
pub(super) const CONFIGURATION_ACTOR: &str = "configuration";

/// The fields that all admin requests share.
pub(super) struct AuditContext<'a, Request> {
    /// The whole request, which is hashed to distinguish a retry from a reused `request_id`.
    pub request: &'a Request,
    pub request_id: &'a str,
    pub reason: &'a str,
    pub actor: &'a str,
}

/// The `action` of an audit entry.
#[derive(PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(super) enum ActionKind {
    Pause,
    Resume,
    Override,
    Adjust,
    Release,
    Rename,
    Reload,
    Purge,
}

impl Service {
    pub async fn list_audit(&self, request: pb::ListAuditRequest) -> Result<pb::ListAuditResponse> {
        let count = if request.limit == 0 { DEFAULT_ENTRY_COUNT } else { request.limit };
        let rows =
            self.replica.store.list_audit_entries(count.min(MAX_ENTRY_COUNT) as usize).await?;
        let entries = rows.iter().filter_map(|(cost, json)| {
            Some(self.append_cost(serde_json::from_str(json).ok()?, Micros(*cost)))
        });
        Ok(pb::ListAuditResponse { entries: entries.collect() })
    }

    /// Returns who last paused each scope, and why.
    pub(super) async fn read_pause_notes(&self) -> Result<HashMap<Scope, PauseNote>> {
        let entries =
            self.list_audit(pb::ListAuditRequest { limit: MAX_ENTRY_COUNT }).await?.entries;
        let pauses =
            entries.into_iter().rev().filter(|entry| entry.action.parse() == Ok(ActionKind::Pause));
        let notes = pauses.filter_map(|pb::AuditEntry { scope, actor, reason, .. }| {
            Some((scope.try_into().ok()?, PauseNote { actor, reason }))
        });
        Ok(notes.collect())
    }

    /// Returns the audit entry and the cost of `action`, which is zero except for an adjustment.
    pub(super) async fn execute_admin_action(
        &self,
        context: AuditContext<'_, impl prost::Message>,
        action: AdminAction,
        detail: String,
    ) -> Result<(pb::AuditEntry, Micros)> {
        validate::check_single_line("reason", context.reason, MAX_REASON_BYTES)?;
        let (kind, scope) = match &action {
            AdminAction::Pause { scope, .. } => (ActionKind::Pause, scope.to_string()),
            AdminAction::Resume { scope } => (ActionKind::Resume, scope.to_string()),
            AdminAction::Override { scope, .. } => (ActionKind::Override, scope.to_string()),
            AdminAction::Adjust { provider, .. } | AdminAction::ImportTotals { provider, .. } => {
                (ActionKind::Adjust, Scope::Provider(provider.clone()).to_string())
            }
            AdminAction::Purge(filter) => {
                let scope = filter.provider.clone().map(|name| Scope::Provider(name).to_string());
                (ActionKind::Purge, scope.unwrap_or_else(|| "cache".to_owned()))
            }
            AdminAction::Rename { scope } => (ActionKind::Rename, scope.clone()),
            AdminAction::Reload { scope } => (ActionKind::Reload, scope.clone()),
            AdminAction::Release { replica_id } => {
                (ActionKind::Release, format!("replica:{replica_id}"))
            }
        };
        let entry = pb::AuditEntry {
            time: Some(convert::to_timestamp(self.replica.clock().now())),
            actor: context.actor.to_owned(),
            action: kind.to_string(),
            scope,
            detail,
            reason: context.reason.to_owned(),
        };
        let id = validate::parse_request_id(&entry.action, "", context.request_id)?;
        let command = AdminCommand {
            id: id.unwrap_or_else(IdempotencyKey::random),
            fingerprint: Fingerprint::default().add_bytes(context.request.encode_to_vec()),
            action,
            audit_entry_json: serde_json::to_string(&entry).expect("an entry is serializable"),
        };
        let cost = Micros(self.decide(command).await?.result.cost_micros);
        self.replica.notify_observers(Event::AdminActionApplied);
        let entry = self.append_cost(entry, cost);
        tracing::info!(actor = entry.actor, scope = entry.scope, detail = entry.detail, "{kind}");
        Ok((entry, cost))
    }

    /// The script computes an adjustment's cost, so the stored `detail` does not contain it.
    fn append_cost(&self, mut entry: pb::AuditEntry, cost: Micros) -> pb::AuditEntry {
        if entry.action.parse() == Ok(ActionKind::Adjust) {
            entry.detail += &format!(", costing {cost} {}", self.replica.policy().currency);
        }
        entry
    }
}

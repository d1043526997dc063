//! Encodes an operator's command, with its audit entry.

use super::BatchEncoder;
use crate::{
    domain::denial::Scope,
    store::protocol::{
        AdminAction, AdminCommand, IMPORT_CONSUMER, INFINITY, compute_day_expiry,
        input::{ActionInput, AuditInput, OperationInput},
    },
};

impl BatchEncoder {
    pub(super) fn build_command<'a>(&mut self, command: &'a AdminCommand) -> OperationInput<'a> {
        let build_pause = |scope: &Scope, until_us, resumed_provider_index, resumed_sku_indexes| {
            let field = scope.to_string();
            ActionInput::Override {
                field,
                until_us,
                extra: 0,
                resumed_provider_index,
                resumed_sku_indexes,
            }
        };
        let action = match &command.action {
            AdminAction::Pause { scope, until } => {
                let until_us = until.map_or(INFINITY, |time| time.timestamp_micros());
                build_pause(scope, until_us, None, Vec::new())
            }
            AdminAction::Resume { scope: scope @ Scope::Provider(name) } => {
                let provider = self.policy.providers.get(name);
                let skus: Vec<_> =
                    provider.into_iter().flat_map(|own| own.skus.keys()).cloned().collect();
                let sku_indexes =
                    skus.iter().map(|sku| self.intern_sku(name, sku, self.now)).collect();
                build_pause(scope, 0, Some(self.intern_provider(name, self.now)), sku_indexes)
            }
            AdminAction::Resume { scope } => build_pause(scope, 0, None, Vec::new()),
            AdminAction::Override { scope, limit, extra, until } => ActionInput::Override {
                field: format!("{scope}:{limit}"),
                until_us: if *extra == 0 { 0 } else { until.timestamp_micros() },
                extra: *extra,
                resumed_provider_index: None,
                resumed_sku_indexes: Vec::new(),
            },
            AdminAction::Purge(filter) => ActionInput::Purge {
                field: filter.encode_field(),
                until_us: filter.period.end().timestamp_micros(),
            },
            AdminAction::Rename { .. } | AdminAction::Reload { .. } => ActionInput::AuditOnly {},
            AdminAction::Release { replica_id } => {
                ActionInput::Release { replica_id: replica_id.clone() }
            }
            AdminAction::ImportTotals {
                provider,
                sku,
                occurred_at,
                origin,
                has_repricing,
                hashes,
            } => ActionInput::Totals {
                provider_index: self.intern_provider(provider, *occurred_at),
                scope_index: self.intern_consumer(IMPORT_CONSUMER, *occurred_at),
                part: self.build_part(provider, sku.as_ref(), *occurred_at),
                occurred_at_us: occurred_at.timestamp_micros(),
                origin: *origin,
                has_repricing: *has_repricing,
                hashes: hashes.clone(),
            },
            AdminAction::Adjust {
                provider,
                sku,
                consumer,
                occurred_at,
                calls,
                units,
                cost,
                date,
                opening_since,
            } => ActionInput::Adjustment {
                provider_index: self.intern_provider(provider, *occurred_at),
                scope_index: self.intern_consumer(consumer, *occurred_at),
                part: self.build_part(provider, sku.as_ref(), *occurred_at),
                calls: *calls,
                units: *units,
                cost_micros: *cost,
                day: date.to_epoch_days(),
                opening_since_day: opening_since.map(|date| date.to_epoch_days()),
            },
        };
        let audit = AuditInput {
            key: self.keys.build_audit_key(self.now.date_naive()),
            field: format!("{} {}", self.now.format("%T%.6f"), command.id.as_str()),
            expires_at_s: compute_day_expiry(self.now.date_naive(), self.policy.history_days),
            entry_json: &command.audit_entry_json,
        };
        let id_index = self.ids.intern_id(command.id);
        OperationInput::Admin { id_index, fingerprint: command.fingerprint, audit, action }
    }
}

//! Encodes the request for the status of one scope.

use super::BatchEncoder;
use crate::{
    domain::{Job, Policy, denial::Scope},
    store::protocol::{
        PROBE_CONSUMER, StatusRequest, input::OperationInput, policy_snapshot::SnapshotBuilder,
    },
};

impl BatchEncoder {
    pub(super) fn build_status(
        &mut self,
        StatusRequest { scope, units, cost }: &StatusRequest,
        policy: &Policy,
    ) -> OperationInput<'static> {
        let now = self.now;
        let consumer = if let Scope::Consumer(name) = scope { name } else { PROBE_CONSUMER };
        let consumer_index = self.intern_consumer(consumer, now);
        let (provider, scope_index) = match scope {
            Scope::Provider(name) => (Some(name), None),
            Scope::Sku(provider, sku) => {
                (Some(provider), Some(self.intern_sku(provider, sku, now)))
            }
            Scope::Consumer(_) => (None, Some(consumer_index)),
            Scope::Pool(name) => {
                let builder = SnapshotBuilder::new(&self.keys, policy, now);
                (None, Some(self.scopes.intern_snapshot(&mut builder.encode_pool(name))))
            }
            Scope::Job(name) => {
                (None, Some(self.intern_job(&Job { name: name.clone(), budget: None }.into())))
            }
        };
        OperationInput::Status {
            provider_index: provider.map(|name| self.intern_provider(name, now)),
            scope_index,
            consumer_index,
            units: *units,
            cost_micros: *cost,
        }
    }
}

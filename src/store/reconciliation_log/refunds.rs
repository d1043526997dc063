//! Adds to a replay the refunds of grants that their callers never received.

use std::{collections::HashMap, sync::Arc};

use crate::{
    domain::{Policy, UsageRecord},
    store::{
        StoreError,
        executor::ScriptExecutor,
        protocol::{
            BatchEncoder, BatchHeader, DECIDE, FindGrantRequest, Grant, Operation, OperationResult,
            decode_results,
        },
    },
};

/// Asks the store for the grants that each fence and each unanswered acquisition leaves open.
/// Returns `operations` with the refunds of those grants in front of their causes. A refund is
/// idempotent, and so is this step.
pub async fn insert_refunds(
    operations: Vec<Operation>,
    executor: &dyn ScriptExecutor,
    encoder: &mut BatchEncoder,
    policy: &Arc<Policy>,
    header: BatchHeader<'_>,
) -> Result<Vec<Operation>, StoreError> {
    let lookups: Vec<_> = operations.iter().filter_map(build_lookup).collect();
    if lookups.is_empty() {
        return Ok(operations);
    }
    let input = encoder.encode_batch(&lookups, policy, header);
    let response = executor.execute_script(&DECIDE, &input).await?;
    let (mut results, mut extended) = (decode_results(&response.body, &[])?.into_iter(), vec![]);
    // The requests of an unanswered batch were decided again, and their permits name the pools.
    let pools_by_provider: HashMap<_, _> = (operations.iter())
        .filter_map(|operation| match operation {
            Operation::ReplayGrant(Grant { permit, .. }) if !permit.pools.is_empty() => {
                Some((permit.provider.clone(), permit.pools.clone()))
            }
            _ => None,
        })
        .collect();
    for mut operation in operations {
        let result = build_lookup(&operation).and_then(|_| results.next());
        match (&mut operation, result) {
            (Operation::Record(record), Some(result)) => {
                extended.extend(list_refunds(record, result));
            }
            (_, Some(OperationResult::OpenGrants(grants))) => {
                extended.extend(grants.into_iter().map(|grant| {
                    let refund = grant.into_refund();
                    let pools =
                        pools_by_provider.get(&refund.provider).cloned().unwrap_or_default();
                    UsageRecord { pools, ..refund }.into()
                }));
            }
            _ => {}
        }
        extended.push(match operation {
            Operation::Fence(fence) => Operation::RetireWriter(fence),
            operation => operation,
        });
    }
    Ok(extended)
}

/// Returns the refunds that must precede `record`, given the result of its `FindGrantRequest`.
pub fn list_refunds(record: &mut UsageRecord, lookup_result: OperationResult) -> Vec<Operation> {
    let OperationResult::OpenGrants(grants) = lookup_result else { return Vec::new() };
    grants.into_iter().filter_map(|grant| grant.replace_with(record)).map(Into::into).collect()
}

fn build_lookup(operation: &Operation) -> Option<Operation> {
    match operation {
        Operation::Fence(fence) => Some(Operation::Fence(*fence)),
        Operation::Record(record) => Some(FindGrantRequest(record.unanswered_acquisition?).into()),
        _ => None,
    }
}

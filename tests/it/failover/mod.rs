//! Redis outages, data loss and recovery.

mod allowances;
#[cfg(target_os = "linux")]
mod clock;
mod cold_start;
mod data_loss;
mod degraded_calls;
mod fault_injection;
mod ledger_rows;
mod merged_backups;
mod mirror;
mod permits;
mod policy_changes;
mod reconcile;
mod redis_access;
mod redis_errors;
mod repeated_permits;
mod reservation_release;
mod reservations;
mod settlement;
mod slot_migration;
mod stalls;
mod store_moves;
mod topologies;

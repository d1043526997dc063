//! Limits, prices, routes and operator overrides, on both backends.

mod batching;
mod consumers;
mod counting;
mod feedback;
mod kinds;
mod model;
mod opening_balances;
mod overrides;
mod pacing;
mod pool_changes;
mod prices;
mod reported_usage;
mod routing;
mod time_zones;
mod waiting;

//! The contract between Rust and the Lua scripts: requests, results, key names and constants.

mod admin;
mod change_set;
mod constants;
mod encoder;
mod heartbeat;
mod input;
mod keys;
mod operation;
mod policy_snapshot;
mod result;
mod row_transfer;
mod sampled_counters;
mod scripts;
mod tables;
mod waiting;
mod zone_totals;

use chrono::{DateTime, Utc};

pub use admin::*;
pub use change_set::ChangeSet;
pub use constants::*;
pub use encoder::*;
pub use heartbeat::*;
pub use input::{
    AllowanceParameters, BatchHeader, Holder, LogRange, OutageContext, Reservation, SenderContext,
};
pub use keys::*;
pub use operation::*;
pub use policy_snapshot::{list_limit_sizes, list_limits, list_rolling_limits};
pub use result::*;
pub use row_transfer::*;
pub use scripts::*;
pub use tables::encode_msgpack;
pub use waiting::*;

pub(super) fn convert_to_micros(duration: std::time::Duration) -> i64 {
    duration.as_micros() as i64
}

/// Converts a timestamp that a script returned.
pub fn datetime_from_micros(timestamp_us: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_micros(timestamp_us).expect("2^53 microseconds end in the year 2255")
}

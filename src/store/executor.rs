//! The interface that both backends, Redis and the embedded store, implement, and its error.

use futures_util::future::BoxFuture;

use super::protocol::{Script, ScriptRequest, ScriptResponse, encode_msgpack};

/// Runs the Lua scripts, each one atomically.
pub trait ScriptExecutor: Send + Sync {
    /// The statuses `Stale` and `DataLost` are returned as errors.
    fn execute_script<'a>(
        &'a self,
        script: &'static Script,
        input: &'a [u8],
    ) -> BoxFuture<'a, Result<ScriptResponse, StoreError>>;
}

/// Runs the script that `request` belongs to. Returns its response and any encoded `ChangeSet`.
pub async fn execute_request<R: ScriptRequest>(
    executor: &dyn ScriptExecutor,
    request: R,
) -> Result<(R::Response, Vec<u8>), StoreError> {
    let response = executor.execute_script(R::SCRIPT, &encode_msgpack(&request)).await?;
    Ok((rmp_serde::from_slice(&response.body)?, response.changes))
}

/// Every variant but `Broken` makes a replica decide calls without Redis.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// A transient failure, which can end without an operator.
    #[error("{0}")]
    Unavailable(String),
    /// Redis has reached `maxmemory`. Removing expired ids may end the failure.
    #[error("{0}")]
    OutOfMemory(String),
    /// Redis lacks data that it once confirmed. `missing_key` is empty if no single key shows it.
    #[error("Redis has lost data")]
    DataLost { missing_key: String },
    /// Wrong credentials, a disk failure or a bug. It is never a reason to fail open.
    #[error("{0}")]
    Broken(String),
}

impl StoreError {
    pub(super) fn shutting_down() -> Self {
        Self::Unavailable("this replica is stopping".to_owned())
    }
}

impl From<anyhow::Error> for StoreError {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Broken(format!("{error:#}")))
    }
}

impl From<rmp_serde::decode::Error> for StoreError {
    fn from(error: rmp_serde::decode::Error) -> Self {
        Self::Broken(format!("cannot decode a script's response: {error}"))
    }
}

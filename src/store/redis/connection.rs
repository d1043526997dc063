//! Runs scripts on one Redis connection, and loads them when Redis lacks them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{BoxFuture, join_all};
use redis::{
    Cmd, RedisResult, Value,
    aio::MultiplexedConnection,
    cluster_async::ClusterConnection,
    cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr},
};

use super::error::{ErrorClass, classify_error};
use crate::store::{
    StoreError,
    executor::ScriptExecutor,
    protocol::{DECIDE, HEARTBEAT, Script, ScriptResponse, ScriptStatus},
};

/// Clones share the socket.
#[derive(Clone)]
pub struct RedisConnection {
    pub(super) transport: Transport,
    /// The key that routes a script to the namespace's shard.
    pub(super) meta_key: Arc<str>,
    /// All connections of a pool share the flag.
    pub(super) functions_refused: Arc<AtomicBool>,
    /// The timeout of one script.
    pub(super) timeout: Duration,
    /// Returns a pooled connection to its pool when the last clone is dropped.
    pub(super) _checkout: Option<Arc<deadpool_redis::Connection>>,
}

#[derive(Clone)]
pub enum Transport {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
    #[cfg(test)]
    Simulated(crate::store::simulated::SimulatedConnection),
}

impl ScriptExecutor for RedisConnection {
    fn execute_script<'a>(
        &'a self,
        script: &'static Script,
        input: &'a [u8],
    ) -> BoxFuture<'a, Result<ScriptResponse, StoreError>> {
        Box::pin(run_with_timeout(self.timeout, async move {
            let result = self.run_function_or_script(script, input).await;
            let response =
                result.map_err(|error| match (classify_error(&error), &self.transport) {
                    (ErrorClass::Moved, Transport::Single(_)) => StoreError::Broken(
                        "this Redis is a Cluster; use `redis.cluster`".to_owned(),
                    ),
                    // The Cluster client reconnects with its initial credentials. A new client
                    // has the current ones, and reports an error if they are rejected too.
                    (
                        ErrorClass::Unauthenticated | ErrorClass::BadCertificate,
                        Transport::Cluster(_),
                    ) => {
                        StoreError::Unavailable("a Cluster node rejected a reconnection".to_owned())
                    }
                    _ => error.into(),
                })?;
            match response.status {
                ScriptStatus::DataLost => Err(StoreError::DataLost {
                    missing_key: String::from_utf8_lossy(&response.body).into_owned(),
                }),
                ScriptStatus::Refused => {
                    Err(StoreError::Broken(String::from_utf8_lossy(&response.body).into_owned()))
                }
                ScriptStatus::Stale => {
                    Err(StoreError::Unavailable("Redis is being restored".to_owned()))
                }
                ScriptStatus::Ok | ScriptStatus::OffsetMismatch => Ok(response),
            }
        }))
    }
}

impl RedisConnection {
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Loads the functions or learns that Redis refuses them, so that no call waits for either.
    pub(super) async fn probe_functions(&self) {
        // The input is empty because Redis would quote it in an error, which must be UTF-8.
        // Managed services refuse functions with many different errors, so any permanent error
        // counts as a refusal. One with another cause recurs in the first script.
        let probes = [&DECIDE, &HEARTBEAT].map(|script| self.call_function(script, b""));
        let mut errors = join_all(probes).await.into_iter().filter_map(|result| result?.err());
        if errors.any(|error| matches!(error.into(), StoreError::Broken(_))) {
            self.disable_functions();
        }
    }

    /// Reads `fields` of the `meta` hash, which costs Redis far less than any script.
    pub async fn read_meta_fields(&self, fields: &[&str]) -> RedisResult<Vec<Option<String>>> {
        let mut command = redis::cmd("HMGET");
        command.arg(&*self.meta_key).arg(fields);
        Ok(redis::from_redis_value(self.send_command(command).await?)?)
    }

    async fn run_function_or_script(
        &self,
        script: &Script,
        input: &[u8],
    ) -> RedisResult<ScriptResponse> {
        if let Some(result) = self.call_function(script, input).await {
            return result;
        }
        match self.query_script("EVALSHA", &script.sha, input).await {
            // EVAL loads the script on this shard only, while SCRIPT LOAD needs all shards.
            Err(error) if classify_error(&error) == ErrorClass::NotLoaded => {
                self.query_script("EVAL", &script.eval_source, input).await
            }
            result => result,
        }
    }

    /// Returns `None` if the script has no function, or Redis refused it without running it.
    async fn call_function(
        &self,
        script: &Script,
        input: &[u8],
    ) -> Option<RedisResult<ScriptResponse>> {
        let function =
            script.function.as_ref().filter(|_| !self.functions_refused.load(Relaxed))?;
        let mut result = self.query_script("FCALL", &function.name, input).await;
        if result.as_ref().is_err_and(|error| classify_error(error) == ErrorClass::NotLoaded) {
            // REPLACE is needed because another replica may be loading the same library.
            let mut load = redis::cmd("FUNCTION");
            load.arg("LOAD").arg("REPLACE").arg(&function.library);
            result = match self.send_command(load).await {
                Ok(_) => self.query_script("FCALL", &function.name, input).await,
                Err(error) => Err(error),
            };
        }
        match result.as_ref().map_err(classify_error) {
            Err(ErrorClass::NotLoaded) => {}
            Err(ErrorClass::Forbidden | ErrorClass::UnknownCommand) => self.disable_functions(),
            _ => return Some(result),
        }
        None
    }

    fn disable_functions(&self) {
        if !self.functions_refused.swap(true, Relaxed) {
            tracing::info!("Redis refuses functions, so calls are decided by slower scripts");
        }
    }

    async fn query_script(
        &self,
        command_name: &str,
        script: &str,
        input: &[u8],
    ) -> RedisResult<ScriptResponse> {
        // While a Cluster slot is being migrated, both of its nodes refuse a command with several
        // keys unless they hold them all. The second key never exists, so no script starts then.
        let keys = [&*self.meta_key, &format!("{}:nonexistent", self.meta_key)];
        let mut command = Cmd::with_capacity(6, script.len() + input.len() + 256);
        command.arg(command_name).arg(script).arg(keys.len()).arg(&keys).arg(input);
        let parts: Vec<Value> = redis::from_redis_value(self.send_command(command).await?)?;
        parts.into_iter().map(|part| Ok(redis::from_redis_value::<Vec<u8>>(part)?)).collect()
    }

    /// Sends `command` to the primary that holds the namespace.
    async fn send_command(&self, command: Cmd) -> RedisResult<Value> {
        match self.transport.clone() {
            Transport::Single(mut connection) => command.query_async(&mut connection).await,
            Transport::Cluster(mut connection) => {
                let route = Route::with_key(&*self.meta_key, SlotAddr::Master);
                let routing = RoutingInfo::SingleNode(SingleNodeRoutingInfo::SpecificNode(route));
                connection.route_command(command, routing).await?.extract_error()
            }
            #[cfg(test)]
            Transport::Simulated(connection) => connection.send_command(&command).await,
        }
    }
}

/// Fails with `Unavailable` if `future` does not complete within `timeout`.
pub async fn run_with_timeout<T>(
    timeout: Duration,
    future: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    tokio::time::timeout(timeout, future).await.unwrap_or_else(|_| {
        let timeout = humantime::format_duration(timeout);
        Err(StoreError::Unavailable(format!("Redis did not respond within {timeout}")))
    })
}

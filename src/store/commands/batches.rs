//! Decides a command's requests in the store.

use std::sync::Arc;

use anyhow::Context;

use crate::{
    domain::Policy,
    store::{
        Clock,
        executor::ScriptExecutor,
        protocol::{
            BatchEncoder, BatchHeader, DECIDE, Operation, Request, SenderContext, decode_results,
        },
    },
};

/// A batch blocks Redis for the fleet's calls, so it is kept short.
const MAX_BATCH_OPERATIONS: usize = 20;

pub(super) struct BatchSender<'a> {
    pub executor: &'a dyn ScriptExecutor,
    pub encoder: BatchEncoder,
    pub policy: Arc<Policy>,
    pub clock: &'a Clock,
    /// `None` for the embedded store.
    pub epoch: Option<String>,
}

impl BatchSender<'_> {
    /// Returns one result for each request.
    pub async fn decide_all<R: Request>(
        &mut self,
        requests: impl IntoIterator<Item = R>,
    ) -> anyhow::Result<Vec<R::Result>> {
        let operations: Vec<Operation> = requests.into_iter().map(Into::into).collect();
        let mut results = Vec::new();
        for batch in operations.chunks(MAX_BATCH_OPERATIONS) {
            let header = BatchHeader {
                now_us: self.clock.now_us(),
                sender: self.epoch.as_ref().map(|epoch| SenderContext::for_replay(epoch, 0)),
                ..BatchHeader::default()
            };
            let input = self.encoder.encode_batch(batch, &self.policy, header);
            let response = self.executor.execute_script(&DECIDE, &input).await?;
            results.extend(decode_results(&response.body, self.encoder.get_rejections())?);
        }
        let pairs = operations.into_iter().zip(results);
        let results = pairs.map(|(operation, result)| Some(R::downcast_pair(operation, result)?.1));
        results.collect::<Option<_>>().context("the store has rejected a request")
    }
}

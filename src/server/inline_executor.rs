//! Runs the streams of an HTTP/2 connection inside the connection's own task.
//!
//! With a task per stream, an event loop would finish all streams before it wrote to any socket.
//! Inline, a client gets its responses and can send again while the next connection is served.

use std::{
    future::poll_fn,
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

/// Holds the streams that the connection has accepted since it was last polled.
#[derive(Clone, Default)]
pub(super) struct InlineExecutor(Arc<Mutex<Vec<BoxFuture<'static, ()>>>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for InlineExecutor {
    fn execute(&self, stream: F) {
        // A panic in a handler must end only its own stream, as it would in a separate task.
        let stream = AssertUnwindSafe(stream).catch_unwind().map(drop);
        self.0.lock().unwrap().push(Box::pin(stream));
    }
}

impl InlineExecutor {
    /// Polls `connection` and its streams. Streams that outlive the connection are dropped.
    pub(super) async fn run_streams<T>(self, connection: impl Future<Output = T>) -> T {
        let (mut connection, mut streams) = (pin!(connection), FuturesUnordered::new());
        poll_fn(|context| {
            while let Poll::Ready(Some(())) = streams.poll_next_unpin(context) {}
            let result = connection.as_mut().poll(context);
            streams.extend(self.0.lock().unwrap().drain(..));
            while let Poll::Ready(Some(())) = streams.poll_next_unpin(context) {}
            result
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use hyper::rt::Executor;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn panic_ends_only_its_own_stream() {
        let executor = InlineExecutor::default();
        let (panic_sender, panic_receiver) = oneshot::channel::<()>();
        let (response_sender, response_receiver) = oneshot::channel();
        let connection = async {
            executor.execute(async move {
                let _dropped_by_the_panic = panic_sender;
                panic!("simulated bug in a handler");
            });
            executor.execute(async move {
                panic_receiver.await.unwrap_err();
                response_sender.send("response").unwrap();
            });
            response_receiver.await
        };
        assert_eq!(executor.clone().run_streams(connection).await, Ok("response"));
    }
}

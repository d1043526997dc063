//! A future that runs to completion even if it is dropped, as when its client disconnects.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Runs inline, and spawns a task only if it is dropped before it has completed.
pub struct Detached<F: Future<Output: Send> + Send + 'static> {
    future: Option<Pin<Box<F>>>,
    tasks: TaskTracker,
    dropped: CancellationToken,
}

impl<F: Future<Output: Send> + Send + 'static> Detached<F> {
    /// The token tells the future that nobody waits for its output any more.
    pub fn new(tasks: TaskTracker, create_future: impl FnOnce(CancellationToken) -> F) -> Self {
        let dropped = CancellationToken::new();
        Self { future: Some(Box::pin(create_future(dropped.clone()))), tasks, dropped }
    }
}

impl<F: Future<Output: Send> + Send + 'static> Future for Detached<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let future = self.future.as_mut().expect("a completed future is not polled again");
        let output = ready!(future.as_mut().poll(context));
        self.future = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Detached<F> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take().filter(|_| !std::thread::panicking()) {
            self.dropped.cancel();
            self.tasks.spawn(future);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn dropped_future_continues_and_observes_the_disconnect() {
        let (tasks, (sender, receiver)) = (TaskTracker::new(), oneshot::channel());
        let detached = Detached::new(tasks.clone(), |dropped| async move {
            sender.send(dropped.run_until_cancelled(std::future::pending::<()>()).await)
        });
        assert!(detached.now_or_never().is_none());
        assert_eq!(tasks.len(), 1);
        assert_eq!(receiver.await, Ok(None));
    }

    #[tokio::test]
    async fn completed_future_spawns_no_task() {
        let tasks = TaskTracker::new();
        let detached =
            Detached::new(tasks.clone(), |dropped| async move { dropped.is_cancelled() });
        assert_eq!((detached.await, tasks.len()), (false, 0));
    }
}

//! Waits for a condition that another process or task makes true.

use std::time::{Duration, Instant};

pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Blocks until `attempt` returns a value.
pub fn poll_until<T>(description: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for: {description}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Like [`poll_until`], but lets other tasks run.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "timed out waiting for: {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

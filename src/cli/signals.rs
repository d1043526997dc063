//! Receives the signals that request a graceful shutdown.

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Once this value is created, SIGINT and SIGTERM are queued and do not terminate the process.
pub(crate) struct ShutdownSignals([Signal; 2]);

impl ShutdownSignals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn wait_for_signal(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

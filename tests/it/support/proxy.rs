//! A TCP proxy between a replica and Redis that injects network faults.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::watch,
};
use tokio_util::sync::{CancellationToken, DropGuard};

// Each of these occurs only in a request to Redis that contains that operation. The first byte is
// its MessagePack header, which the source of a script lacks.
pub const ACQUIRE_OPERATION: &[u8] = b"\xa7acquire";
pub const RECORD_OPERATION: &[u8] = b"\xa6record";
pub const REPLAY_OPERATION: &[u8] = b"\xacreplay_grant";
pub const ANY_BATCH: &[u8] = b"\r\nquotakeeper_decide_";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NetworkFault {
    /// Traffic is forwarded normally.
    Open,
    /// Every connection is reset.
    Cut,
    /// No traffic is forwarded. It is buffered until the fault ends.
    Silent,
    /// Each response takes 100 to 200 ms to arrive.
    Slow,
    /// The next request that contains this text runs, and connections are reset before its response.
    LosesReplyTo(&'static [u8]),
    /// The next request that contains this text is kept for [`Proxy::take_held`], and connections
    /// are reset.
    Holds(&'static [u8]),
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
    _running: DropGuard,
}

struct Shared {
    fault: watch::Sender<NetworkFault>,
    upstream: AtomicU16,
    held: std::sync::Mutex<Vec<u8>>,
}

impl Proxy {
    /// The proxy has its own thread, because a test blocks its thread while a process starts.
    pub fn start(upstream: u16) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let shared = Arc::new(Shared {
            fault: watch::Sender::new(NetworkFault::Open),
            upstream: upstream.into(),
            held: Default::default(),
        });
        let (stop, serving) = (CancellationToken::new(), shared.clone());
        let _running = stop.clone().drop_guard();
        std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(stop.run_until_cancelled(async {
                let listener = TcpListener::from_std(listener).unwrap();
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(forward_connection(client, serving.clone()));
                }
            }));
        });
        Self { port, shared, _running }
    }

    pub fn set_fault(&self, fault: NetworkFault) {
        self.shared.fault.send_replace(fault);
    }

    pub fn get_fault(&self) -> NetworkFault {
        *self.shared.fault.borrow()
    }

    /// Changes the upstream port of new connections. Open connections are not affected.
    pub fn redirect(&self, upstream: u16) {
        self.shared.upstream.store(upstream, SeqCst);
    }

    pub fn take_held(&self) -> Vec<u8> {
        std::mem::take(&mut self.shared.held.lock().unwrap())
    }
}

impl Shared {
    fn disconnect_if_armed(&self) {
        self.fault.send_if_modified(|fault| {
            let is_armed = matches!(fault, NetworkFault::LosesReplyTo(_) | NetworkFault::Holds(_));
            if is_armed {
                *fault = NetworkFault::Cut;
            }
            is_armed
        });
    }
}

async fn forward_connection(client: TcpStream, shared: Arc<Shared>) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", shared.upstream.load(SeqCst))).await?;
    for stream in [&client, &server] {
        stream.set_nodelay(true)?;
    }
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    let (mut fault, drops_response) =
        (shared.fault.subscribe(), std::sync::atomic::AtomicBool::new(false));
    let copy = async |mut from: OwnedReadHalf, mut to: OwnedWriteHalf, is_request: bool| {
        let (mut fault, mut bytes) = (shared.fault.subscribe(), vec![0; 1 << 20]);
        while let Ok(length @ 1..) = from.read(&mut bytes).await {
            let bytes = &bytes[..length];
            let contains =
                |text: &[u8]| is_request && bytes.windows(text.len()).any(|part| part == text);
            let current_fault =
                *fault.wait_for(|fault| *fault != NetworkFault::Silent).await.unwrap();
            match current_fault {
                NetworkFault::Slow if !is_request => {
                    tokio::time::sleep(Duration::from_millis(100)).await
                }
                NetworkFault::LosesReplyTo(text) if contains(text) => {
                    drops_response.store(true, SeqCst)
                }
                NetworkFault::Holds(text) if contains(text) => {
                    *shared.held.lock().unwrap() = bytes.to_vec();
                    shared.disconnect_if_armed();
                    break;
                }
                // This may be a heartbeat's response, but then the request's own response is next.
                _ if !is_request && drops_response.load(SeqCst) => {
                    shared.disconnect_if_armed();
                    break;
                }
                _ => {}
            }
            if to.write_all(bytes).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        biased;
        _ = fault.wait_for(|fault| *fault == NetworkFault::Cut).map(drop) => {}
        () = copy(from_client, to_server, true) => {}
        () = copy(from_server, to_client, false) => {}
    }
    Ok(())
}

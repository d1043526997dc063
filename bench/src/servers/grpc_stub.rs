//! A minimal tonic server for `AcquireToken`, used by the no-op handler and the Limitador peer.

use std::{convert::Infallible, net::SocketAddr};

use quotakeeper_proto::{AcquireTokenRequest, AcquireTokenResponse};
use tokio::runtime::Builder;
use tonic::transport::{Server, server::TcpIncoming};
use tonic::{Request, Response, Status, server::Grpc};
use tonic_prost::ProstCodec;
use tower::service_fn;

/// For one thread, selects Tokio's cheaper current-thread scheduler.
pub fn build_runtime(thread_count: usize) -> std::io::Result<tokio::runtime::Runtime> {
    match thread_count {
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(thread_count).enable_all().build(),
    }
}

/// Grants each call for which `decide` returns true.
pub async fn serve_acquire<D, F>(address: SocketAddr, decide: D) -> anyhow::Result<()>
where
    D: Fn() -> F + Copy + Send + Sync + 'static,
    F: Future<Output = Result<bool, Status>> + Send,
{
    let handler = service_fn(move |_: Request<AcquireTokenRequest>| async move {
        Ok(Response::new(AcquireTokenResponse { granted: decide().await?, ..Default::default() }))
    });
    let service = service_fn(move |request| async move {
        Ok::<_, Infallible>(Grpc::new(ProstCodec::default()).unary(handler, request).await)
    });
    let incoming = TcpIncoming::bind(address)?.with_nodelay(Some(true));
    Ok(Server::builder().serve_with_incoming(service, incoming).await?)
}

//! gRPC over one connection.

use std::{convert::Infallible, io, time::Duration};

use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tcx_pki::{Result, refusal};
use tcx_proto::{Reply, common::Version, refusal_of};
use tonic::{
    body::Body,
    codegen::http::{Request, Response},
    transport::{Channel, Endpoint},
};
use tower::{Service, ServiceExt};

use crate::{Io, Session, deadline};

/// How long a call that does little work may take, on a host that is very busy.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(60);

const WINDOW: u32 = 1 << 20;
const MAX_FRAME: u32 = 1 << 17;
const MAX_CALLS: u32 = 64;
const KEEP_ALIVE: Duration = Duration::from_secs(120);

/// A client on `io`. It does not reconnect: a session, and what was proven in it, is not renewed
/// behind the caller's back.
pub async fn channel(io: impl Io) -> Result<Channel> {
    let mut io = Some(io);
    let connector = tower::service_fn(move |_| {
        std::future::ready(
            io.take().map(TokioIo::new).ok_or_else(|| io::Error::other("the connection was closed")),
        )
    });
    Endpoint::from_static("http://tcx")
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(2 * WINDOW)
        .connect_with_connector(connector)
        .await
        .map_err(|e| refusal!(Unavailable, "the connection failed: {e}"))
}

/// Awaits a call's answer, for at most [`CALL_TIMEOUT`]. `who` names the peer.
pub async fn ask<T>(who: &str, call: impl Future<Output = Reply<T>>) -> Result<T> {
    deadline(CALL_TIMEOUT, who, async { call.await.map(tonic::Response::into_inner).map_err(refusal_of) })
        .await
}

/// Awaits the answer to `Hello`, and checks it.
pub async fn greet(who: &str, hello: impl Future<Output = Reply<Version>>) -> Result<()> {
    ask(who, hello).await?.agree().map(drop)
}

/// Serves `io` until it closes. Each request carries `session`, for [`Session::of`].
pub async fn serve<S>(io: impl Io, service: S, session: Option<Session>)
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible> + Clone + Send + 'static,
    S::Future: Send,
{
    let service = service.map_request(move |request: Request<hyper::body::Incoming>| {
        let mut request = request.map(Body::new);
        if let Some(session) = &session {
            request.extensions_mut().insert(session.clone());
        }
        request
    });
    // A connection that breaks is the peer's affair: it sees the error, and calls again.
    let _ = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(2 * WINDOW)
        .max_frame_size(MAX_FRAME)
        .max_concurrent_streams(MAX_CALLS)
        .serve_connection(TokioIo::new(io), TowerToHyperService::new(service))
        .await;
}

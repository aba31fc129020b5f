//! gRPC over one connection.

use std::{convert::Infallible, io, time::Duration};

use futures_util::future::Either;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tcx_pki::{Result, refusal};
use tcx_proto::{Reply, common::Version, refusal_of};
use tonic::{
    body::Body,
    codegen::http::{Request, Response},
    server::NamedService,
    transport::{Channel, Endpoint},
};
use tower::{Service, ServiceExt};

use crate::{Io, Session, deadline};

/// How long a call that does little work may take, on a host that is very busy.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(60);

const WINDOW: u32 = 1 << 20;
const MAX_FRAME: u32 = 1 << 17;
const MAX_CALLS: u32 = 64;
const NARROW_WINDOW: u32 = 1 << 16;
/// The peer makes one call at a time, and the last may not have been cleared away yet.
const NARROW_CALLS: u32 = 2;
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

/// A gRPC service, as tonic generates one.
pub trait Server:
    Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send> + Clone + Send + 'static
{
}

impl<S> Server for S where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// `first` for the calls that name it, and `rest` for all others.
pub fn either<S: Server + NamedService>(first: S, rest: impl Server) -> impl Server {
    tower::service_fn(move |request: Request<Body>| {
        match request.uri().path().split('/').nth(1) == Some(S::NAME) {
            true => Either::Left(first.clone().oneshot(request)),
            false => Either::Right(rest.clone().oneshot(request)),
        }
    })
}

/// Serves `io` until it closes. Each request carries `session`, for [`Session::of`].
pub async fn serve(io: impl Io, service: impl Server, session: Option<Session>) {
    serve_within(io, service, session, MAX_CALLS, WINDOW).await;
}

/// [`serve`], for a peer that may be hostile and has no need of calls side by side. Each call can make
/// the server hold a whole message, so further calls wait at the peer.
pub async fn serve_narrowly(io: impl Io, service: impl Server, session: Option<Session>) {
    serve_within(io, service, session, NARROW_CALLS, NARROW_WINDOW).await;
}

async fn serve_within(io: impl Io, service: impl Server, session: Option<Session>, calls: u32, window: u32) {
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
        .initial_stream_window_size(window)
        .initial_connection_window_size(2 * window)
        .max_frame_size(MAX_FRAME)
        .max_concurrent_streams(calls)
        .serve_connection(TokioIo::new(io), TowerToHyperService::new(service))
        .await;
}

#[cfg(test)]
mod tests {
    use tokio::sync::{Semaphore, watch};

    use super::*;

    #[tokio::test]
    async fn a_flood_of_calls_reaches_a_narrow_server_two_at_a_time() {
        static ANSWERS: Semaphore = Semaphore::const_new(1);
        let (arrivals, mut arrived) = watch::channel(0);
        let service = tower::service_fn(move |_| {
            arrivals.send_modify(|count| *count += 1);
            async {
                ANSWERS.acquire().await.unwrap().forget();
                Ok(Response::new(Body::empty()))
            }
        });
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::spawn(serve_narrowly(far, service, None));
        let client = channel(near).await.unwrap();
        let call = || client.clone().oneshot(Request::new(Body::empty()));
        // Like `Hello`, this one brings the server's limit.
        call().await.unwrap();

        let flood: Vec<_> = (0..100).map(|_| tokio::spawn(call())).collect();
        arrived.wait_for(|count| *count > 2).await.unwrap();
        tokio::time::sleep(Duration::from_millis(200)).await;
        assert_eq!(*arrived.borrow(), 3);
        ANSWERS.add_permits(flood.len());
        for call in flood {
            call.await.unwrap().unwrap();
        }
    }
}

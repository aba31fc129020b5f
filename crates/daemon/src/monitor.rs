//! `/healthz`, `/readyz` and `/metrics`, over plain HTTP.

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tcx_pki::{Result, refusal};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::metrics::Page;

const MAX_CONNECTIONS: usize = 16;
const MAX_HEAD: usize = 8192;
const TIMEOUT: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Both may wait for a disk.
pub trait Monitored: Send + Sync + 'static {
    /// Why it could not do its work now, if so.
    fn readiness(&self) -> Result<()>;
    fn metrics(&self) -> Result<Page>;
}

/// Serves from now on.
pub async fn start(address: &str, daemon: Arc<dyn Monitored>) -> Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.map_err(|e| refusal!(Unavailable, "cannot listen on {address} (monitor): {e}"))?;
    tokio::spawn(serve(listener, daemon));
    Ok(())
}

async fn serve(listener: TcpListener, daemon: Arc<dyn Monitored>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        // Work that outlasts its connection keeps its place.
        let (daemon, place) = (daemon.clone(), Arc::new(place));
        let service = service_fn(move |request| {
            let (daemon, place) = (daemon.clone(), place.clone());
            let work = tokio::task::spawn_blocking(move || (answer(&*daemon, &request), place).0);
            async {
                Ok::<_, Infallible>(
                    work.await
                        .unwrap_or_else(|_| reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, String::new())),
                )
            }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_HEAD)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(tokio::time::timeout(TIMEOUT, connection));
    }
}

fn answer(daemon: &dyn Monitored, request: &Request<Incoming>) -> Response<String> {
    let found = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/healthz") => Ok((TEXT, "ok\n".into())),
        (&Method::GET | &Method::HEAD, "/readyz") => daemon.readiness().map(|()| (TEXT, "ok\n".into())),
        (&Method::GET, "/metrics") => daemon.metrics().and_then(|page| Ok((OPEN_METRICS, page.text()?))),
        _ => return reply(StatusCode::NOT_FOUND, TEXT, "GET /healthz, /readyz or /metrics\n".into()),
    };
    match found {
        Ok((kind, body)) => reply(StatusCode::OK, kind, body),
        Err(refusal) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{refusal}\n")),
    }
}

fn reply(status: StatusCode, kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    struct Unready;

    impl Monitored for Unready {
        fn readiness(&self) -> Result<()> {
            Err(refusal!(Unavailable, "not yet"))
        }

        fn metrics(&self) -> Result<Page> {
            let mut page = Page::new("tcx");
            page.gauges("things", "Some", [(vec![("kind", "a".into())], 7)]);
            Ok(page)
        }
    }

    #[tokio::test]
    async fn each_route_answers_beside_a_silent_client() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, Arc::new(Unready)));
        let _silent = tokio::net::TcpStream::connect(address).await.unwrap();
        for (request, status, words) in [
            ("GET /healthz", 200, "ok\n"),
            ("GET /readyz", 503, "not yet [unavailable]"),
            ("GET /metrics?a", 200, "tcx_things{kind=\"a\"} 7\n# EOF"),
            ("GET /", 404, "/metrics"),
            ("POST /metrics", 404, "GET"),
        ] {
            let (mut io, mut answer) =
                (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
            io.write_all(format!("{request} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes()).await.unwrap();
            io.read_to_string(&mut answer).await.unwrap();
            assert!(answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(words), "{answer}");
        }
    }
}

//! The applications' socket. What it holds in memory is outside every container's limit, so that is bounded.

use std::{
    convert::Infallible,
    sync::{Arc, PoisonError},
    time::Duration,
};

use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Bytes, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tcx_keys::{Answer, MAX_BODY};
use tcx_pki::{Code, Refusal, Result, refusal, require};
use tcx_transport::{CALL_TIMEOUT, deadline};
use tokio::{net::UnixListener, sync::Semaphore};

use super::{Application, not_granted};

/// More wait in the kernel.
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD: usize = 32 << 10;
/// A connection that has sent a longer body keeps one of a few places until it ends.
const SMALL_BODY: u64 = 16 << 10;
const MAX_LARGE: usize = 4;
const IDLE: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

impl Application {
    pub(super) async fn serve(self: Arc<Self>, listener: UnixListener) {
        let [places, large] = [MAX_CONNECTIONS, MAX_LARGE].map(|count| Arc::new(Semaphore::new(count)));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (application, large) = (self.clone(), large.clone());
            tokio::spawn(async move {
                let (_place, held) = (place, tokio::sync::OnceCell::new());
                let answer = async |request: Request<Incoming>| {
                    if request.body().size_hint().upper().is_none_or(|bytes| bytes > SMALL_BODY) {
                        held.get_or_init(|| large.clone().acquire_owned()).await;
                    }
                    Ok::<_, Infallible>(response(application.answer(request).await))
                };
                let mut builder = http1::Builder::new();
                builder
                    .timer(TokioTimer::new())
                    .header_read_timeout(IDLE)
                    .max_buf_size(MAX_HEAD)
                    .half_close(true);
                // A connection that breaks is the application's affair.
                let _ = builder.serve_connection(TokioIo::new(stream), service_fn(&answer)).await;
            });
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Answer> {
        let (head, body) = request.into_parts();
        let read = async {
            let body = Limited::new(body, MAX_BODY).collect().await;
            body.map_err(|_| refusal!(Malformed, "the body was cut short, or has more than 1 MiB"))
        };
        let body = deadline(CALL_TIMEOUT, "the request's body", read).await?.to_bytes();
        let path = head.uri.path().strip_prefix("/v1/");
        let path = path.ok_or_else(|| refusal!(NotFound, "every route begins with /v1/"))?;
        let query = head.uri.query().unwrap_or_default();
        if path == "attest" {
            require!(
                head.method == Method::POST && query.is_empty(),
                Malformed,
                "POST up to 64 bytes, as the body"
            );
            return Ok(Answer::Json(json!(self.attest(&body).await?)));
        }
        let keys = self.keys.as_ref().ok_or_else(|| not_granted("key-service"))?;
        keys.lock().unwrap_or_else(PoisonError::into_inner).answer(head.method.as_str(), path, query, &body)
    }
}

fn response(outcome: Result<Answer>) -> Response<Full<Bytes>> {
    let (status, answer) = match outcome {
        Ok(answer) => (StatusCode::OK, answer),
        Err(Refusal { code, message }) => {
            let status = match code {
                Code::NotFound => StatusCode::NOT_FOUND,
                Code::NotGranted => StatusCode::FORBIDDEN,
                Code::NameTaken => StatusCode::CONFLICT,
                Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
                Code::Internal | Code::GuestFailed => StatusCode::INTERNAL_SERVER_ERROR,
                _ => StatusCode::BAD_REQUEST,
            };
            (status, Answer::Json(json!({"error": {"code": code, "message": message}})))
        }
    };
    let (kind, body) = match answer {
        Answer::Bytes(bytes) => ("application/octet-stream", bytes),
        Answer::Json(json) => ("application/json", format!("{json}\n").into()),
    };
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

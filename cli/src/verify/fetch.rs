//! One HTTP request, on a connection that has been verified.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request,
    body::Bytes,
    client::conn::http1,
    header::{HOST, HeaderName, HeaderValue},
};
use hyper_util::rt::TokioIo;
use tcx_transport::Io;
use url::{Position, Url};

pub type Header = (HeaderName, HeaderValue);

pub fn header(text: &str) -> Result<Header> {
    let (name, value) = text.split_once(':').context("write NAME: VALUE")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

/// With a `body` it is a POST. No redirect is followed, as that would be another connection.
pub async fn run(io: impl Io, url: &Url, headers: &[Header], body: Option<Vec<u8>>) -> Result<()> {
    const BROKEN: &str = "the VM is verified, but its program gave no whole answer in HTTP";
    let (mut sender, connection) = http1::handshake(TokioIo::new(io)).await.context(BROKEN)?;
    tokio::spawn(connection);
    let mut request = Request::builder()
        .method(if body.is_some() { Method::POST } else { Method::GET })
        .uri(&url[Position::BeforePath..Position::AfterQuery])
        .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
        .body(Full::new(Bytes::from(body.unwrap_or_default())))?;
    request.headers_mut().extend(headers.iter().cloned().collect::<hyper::HeaderMap>());
    let (head, mut body) = sender.send_request(request).await.context(BROKEN)?.into_parts();
    let mut out = io::stdout();
    while let Some(frame) = body.frame().await {
        out.write_all(&frame.context(BROKEN)?.into_data().unwrap_or_default())?;
    }
    out.flush()?;
    ensure!(head.status.is_success(), "the service answered {}", head.status);
    Ok(())
}

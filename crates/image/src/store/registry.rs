//! Registries that speak the OCI distribution protocol.

use std::{
    collections::HashSet,
    future::ready,
    io::{self, Cursor},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{ClientConfig, ClientProtocol},
    errors::{DigestError, OciDistributionError},
};
use reqwest::{StatusCode, header::HeaderValue};
use tcx_pki::Digest;
use tokio::runtime::Handle;

use super::{advice, authorities, credentials::Login, http};
use crate::{
    oci::{self, BlobId},
    outer::{Blob, Outer},
    progress::Meter,
    region::read_limited,
    source::{Blobs, Image, Opened},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const UPLOADS_AT_ONCE: usize = 4;

/// One image's repository.
pub struct Registry {
    runtime: Handle,
    client: Client,
    reference: Reference,
    login: Login,
}

impl Registry {
    pub fn connect(
        reference: &Reference,
        mut plain_http: bool,
        operation: RegistryOperation,
    ) -> Result<Self> {
        http::install_tls();
        let (runtime, host) = (Handle::current(), reference.resolve_registry());
        let mut config = ClientConfig {
            use_monolithic_push: true,
            connect_timeout: Some(CONNECT_TIMEOUT),
            // The wait for a response includes the whole of an upload.
            read_timeout: matches!(operation, RegistryOperation::Pull).then_some(READ_TIMEOUT),
            extra_root_certificates: authorities::find(reference.registry())?,
            user_agent: concat!("tcx/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        if is_loopback(host) {
            // Only naming a proxy, here one for no host, turns off those of the environment.
            (config.http_proxy, config.no_proxy) =
                (Some("http://localhost".into()), Some("*,0.0.0.0/0".into()));
            plain_http = plain_http || runtime.block_on(speaks_plain_http(host))?;
        }
        if plain_http {
            config.protocol = ClientProtocol::HttpsExcept(vec![host.into()]);
        }
        let registry = Self {
            runtime,
            client: config.try_into().with_context(|| {
                format!(
                    "cannot set up TLS for {host}; install ca-certificates, or check {}",
                    authorities::directory(host).display()
                )
            })?,
            reference: reference.clone(),
            login: Login::find(reference.registry())?,
        };
        registry.call(registry.client.auth(reference, &registry.login.auth, operation))?;
        if matches!(operation, RegistryOperation::Push) {
            // A registry that takes passwords checks them only when it is asked for something.
            registry.call(registry.client.blob_exists(reference, &BlobId(Digest::of(&[])).to_string()))?;
        }
        Ok(registry)
    }

    /// The image, and the digest of the index or the manifest that its name stands for.
    pub fn read(self) -> Result<(Image, BlobId)> {
        let pinned = self.reference.digest().map(|digest| BlobId::try_from(digest.to_owned())).transpose()?;
        let listing = self.fetch_listing(&self.reference)?.document(pinned, "the image's manifest")?;
        let image = Image::resolve(Arc::new(self), oci::parse(&listing, "the image's manifest")?)?;
        Ok((image, BlobId(Digest::of(&listing))))
    }

    pub fn write(&self, image: &Outer, meter: &Meter) -> Result<HashSet<BlobId>> {
        let uploads =
            stream::iter(image.layers.iter().chain([&image.config])).map(|blob| self.upload(blob, meter));
        let present: Vec<_> = self.call(uploads.buffer_unordered(UPLOADS_AT_ONCE).try_collect())?;
        let manifest = read_limited(image.manifest.bytes.clone(), oci::MAX_DOCUMENT, "the manifest")?;
        self.call(self.client.push_manifest_raw(
            &self.reference,
            manifest,
            HeaderValue::from_static(oci::MANIFEST),
        ))?;
        Ok(present.into_iter().flatten().collect())
    }

    /// Returns the blob's id if the registry had it already.
    async fn upload(&self, blob: &Blob, meter: &Meter) -> Result<Option<BlobId>, OciDistributionError> {
        let (digest, size) = (blob.id().to_string(), blob.descriptor.size);
        let lender = blob.lender.as_ref().filter(|lender| lender.registry() == self.reference.registry());
        // A registry need not lend.
        let is_lent = async { Some(self.client.mount_blob(&self.reference, lender?, &digest).await.is_ok()) };
        if self.client.blob_exists(&self.reference, &digest).await? || is_lent.await == Some(true) {
            meter.advance(size);
            return Ok(Some(blob.id()));
        }
        let body = http::upload(meter.reader(blob.bytes.clone())).map_err(OciDistributionError::from);
        self.client.push_blob_stream(&self.reference, body, &digest, Some(size)).await.map(|_| None)
    }

    fn fetch_listing(&self, reference: &Reference) -> Result<Opened> {
        let accepted = [oci::INDEX, oci::MANIFEST, oci::DOCKER_INDEX, oci::DOCKER_MANIFEST];
        let (bytes, _) = self.call(self.client.pull_manifest_raw(reference, &self.login.auth, &accepted))?;
        Ok(Opened::Stream(Box::new(Cursor::new(bytes))))
    }

    fn call<T>(&self, request: impl Future<Output = Result<T, OciDistributionError>>) -> Result<T> {
        self.runtime.block_on(request).map_err(|error| advice::explain(error, &self.reference, &self.login))
    }
}

impl Blobs for Registry {
    fn blob(&self, id: BlobId) -> Result<Opened> {
        let body = self.call(self.client.pull_blob_stream(&self.reference, id.to_string().as_str()))?;
        // The client ends the stream with its verdict on the digest. The caller checks that
        // itself, so that every store reports a wrong one alike.
        let is_verdict = |error: &io::Error| error.get_ref().is_some_and(|inner| inner.is::<DigestError>());
        let body = body.stream.take_while(move |chunk| ready(!chunk.as_ref().is_err_and(is_verdict)));
        Ok(Opened::Stream(Box::new(http::Download::new(&self.runtime, body))))
    }

    fn listing(&self, id: BlobId) -> Result<Opened> {
        self.fetch_listing(&self.reference.clone_with_digest(id.to_string()))
    }
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// A TLS server hangs up on plain HTTP, or answers that the request is bad.
async fn speaks_plain_http(host: &str) -> Result<bool> {
    let client =
        http::local_client().timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none()).build()?;
    match client.get(format!("http://{host}/v2/")).send().await {
        Ok(response) => {
            Ok(response.status() != StatusCode::BAD_REQUEST && !response.status().is_redirection())
        }
        Err(error) if error.is_connect() && host.contains(':') => {
            Err(error).with_context(|| format!("no registry answers at {host}"))
        }
        Err(_) => Ok(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_reached_without_tls_unasked() {
        for registry in ["localhost", "localhost:5000", "127.0.0.1:5000", "127.9.9.9"] {
            assert!(is_loopback(registry), "{registry}");
        }
        for registry in ["localhost.example", "127.0.0.1.example:5000", "192.0.2.1:5000", "docker.io"] {
            assert!(!is_loopback(registry), "{registry}");
        }
    }
}

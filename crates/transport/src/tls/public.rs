//! TLS 1.3 between an agent and a client that is in no domain.
//!
//! A client that offers the protocol [`EVIDENCE`] first sends a nonce of 32 bytes. It is answered with
//! evidence, after its length as four big-endian bytes. Then, as for any client, the program's bytes follow.

use std::sync::Arc;

use rustls::{
    ClientConfig, ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tcx_pki::{Chain, Digest, Result, refusal, require, served};
use tokio_rustls::{StartHandshake, TlsConnector, client, server};

use super::{HoldsKey, binding, failed, provider};
use crate::{CALL_TIMEOUT, Io, deadline};

pub const EVIDENCE: &[u8] = b"tcx-evidence/1";
/// RFC 8737.
pub const ACME: &[u8] = b"acme-tls/1";

/// A key, and the certificates that are shown with it.
#[derive(Clone)]
pub struct Shown(Arc<SingleCertAndKey>);

/// A client's first message.
pub struct Hello<T>(StartHandshake<T>);

/// A client's connection. Nothing is known of the server but that it holds the key `served`.
pub struct Unverified<T> {
    pub io: client::TlsStream<T>,
    pub session: [u8; 32],
    pub served: Digest,
}

impl Shown {
    pub fn new(key: &served::ServedKey, chain: Chain) -> Result<Self> {
        let pkcs8 = PrivatePkcs8KeyDer::from(key.pkcs8().to_vec());
        let key = provider().key_provider.load_private_key(pkcs8.into()).map_err(failed)?;
        Ok(Self(Arc::new(
            CertifiedKey::new(chain.into_iter().map(CertificateDer::from).collect(), key).into(),
        )))
    }
}

impl<T: Io> Hello<T> {
    pub async fn read(io: T) -> Result<Self> {
        super::hello(io).await.map(Self)
    }

    pub fn offers(&self, protocol: &[u8]) -> bool {
        self.0.client_hello().alpn().is_some_and(|mut offered| offered.any(|one| one == protocol))
    }

    pub fn name(&self) -> Option<String> {
        self.0.client_hello().server_name().map(Into::into)
    }

    /// Also gives the session's binding. No session is resumed, so each shows the key.
    pub async fn answer(
        self,
        shown: Shown,
        protocol: Option<&[u8]>,
    ) -> Result<(server::TlsStream<T>, [u8; 32])> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(failed)?
            .with_no_client_auth()
            .with_cert_resolver(shown.0);
        config.send_tls13_tickets = 0;
        config.alpn_protocols = protocol.into_iter().map(Into::into).collect();
        let io = self.0.into_stream(Arc::new(config)).await.map_err(failed)?;
        binding(io.get_ref().1).map(|session| (io, session))
    }
}

/// To a server that agrees to give evidence. No authority's word on its certificate is asked for.
pub async fn connect<T: Io>(io: T, name: &str) -> Result<Unverified<T>> {
    let provider = provider();
    let schemes = provider.signature_verification_algorithms.supported_schemes();
    let mut config = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(failed)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(HoldsKey(provider, schemes)))
        .with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    // With the second, an ordinary server finishes the handshake, and can be told from a broken one.
    config.alpn_protocols = vec![EVIDENCE.into(), b"http/1.1".into()];
    let name =
        ServerName::try_from(name.to_owned()).map_err(|_| refusal!(Malformed, "{name:?} is not a host"))?;
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, io);
    let unmade = |e| {
        failed(format!(
            "{e}; check that the port is a tcx VM's, which speaks TLS 1.3, and that all before it passes TLS through"
        ))
    };
    let io = deadline(CALL_TIMEOUT, "the TLS handshake", async { handshake.await.map_err(unmade) }).await?;
    let connection = io.get_ref().1;
    require!(
        connection.alpn_protocol() == Some(EVIDENCE),
        BadEvidence,
        "what ends TLS there offers no evidence, so it is no tcx VM; a proxy or an Ingress before one must pass TLS through"
    );
    let certificate = connection.peer_certificates().and_then(<[_]>::first);
    let certificate =
        certificate.ok_or_else(|| refusal!(Unauthenticated, "the server showed no certificate"))?;
    Ok(Unverified { served: served::describe(certificate)?.0, session: binding(connection)?, io })
}

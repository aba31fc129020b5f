//! TLS 1.3 between the parties of a domain.
//!
//! The handshake proves that the peer holds the key of its first certificate. The chain is
//! checked straight afterwards, by [`Domain::verify`], so that a refusal keeps its reason.
//! No function here hands out a connection that has not passed both.

pub mod public;

use std::sync::Arc;

use rustls::{
    ClientConfig, ConnectionCommon, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{CryptoProvider, verify_tls13_signature},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tcx_pki::{Credential, Digest, Domain, Refusal, Result, Role, Time, refusal, require};
use tokio_rustls::{LazyConfigAcceptor, StartHandshake, TlsConnector};

use crate::{CALL_TIMEOUT, Io, Session, deadline};

/// Whom a client means to reach.
#[derive(Clone, Copy)]
pub struct Server {
    /// The domain's id. The server shows the root certificate that has it.
    pub domain: Digest,
    pub role: Role,
    /// `None` only to reach the Deploy Service, whose clock is the one that counts.
    pub now: Option<Time>,
}

/// A client's connection, and the domain that it led to.
pub struct Connected<T> {
    pub io: tokio_rustls::client::TlsStream<T>,
    pub session: Session,
    pub domain: Domain,
}

pub async fn connect<T: Io>(io: T, server: Server, credential: Option<&Credential>) -> Result<Connected<T>> {
    let provider = provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(failed)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(HoldsKey::in_domain(&provider)));
    let mut config = match credential {
        Some(credential) => builder.with_client_cert_resolver(resolver(credential, &provider)?),
        None => builder.with_no_client_auth(),
    };
    // A host may be in several domains.
    config.enable_sni = server.role == Role::Host;
    config.resumption = rustls::client::Resumption::disabled();
    config.alpn_protocols = vec![b"h2".into()];

    let handshake = TlsConnector::from(Arc::new(config))
        .connect(ServerName::try_from(name_of(server.domain)).map_err(failed)?, io);
    let io = deadline(CALL_TIMEOUT, "the TLS handshake", async { handshake.await.map_err(failed) }).await?;

    let (chain, root) =
        shown(io.get_ref().1).ok_or_else(|| refusal!(Unauthenticated, "the server showed no certificate"))?;
    require!(
        Digest::of(&root) == server.domain,
        WrongDomain,
        "the server belongs to domain {}, not to domain {}; check its address",
        Digest::of(&root).short(),
        server.domain.short()
    );
    let domain = Domain::from_der(&root)?;
    let peer = match (server.now, server.role) {
        (None, Role::Service) => domain.verify_undated(&chain, Role::Service)?,
        (now, role) => domain.verify(&chain, role, now.unwrap_or(Time(0)))?,
    };
    let session = Session { peer: Some(peer), binding: binding(io.get_ref().1)? };
    Ok(Connected { io, session, domain })
}

/// Accepts a client with no certificate, or with one of `credential`'s domain in any role.
/// Each call then says what it needs, with [`Session::require`].
pub async fn accept<T: Io>(
    io: T,
    credential: &Credential,
    now: Time,
) -> Result<(tokio_rustls::server::TlsStream<T>, Session)> {
    answer(hello(io).await?, credential, now).await
}

/// [`accept`], as the first of `credentials` unless the client asks for another's domain. It gives which.
pub async fn accept_among<T: Io>(
    io: T,
    credentials: &[(&Credential, Time)],
) -> Result<(tokio_rustls::server::TlsStream<T>, Session, usize)> {
    let hello = hello(io).await?;
    let asked = hello.client_hello().server_name().map(str::to_owned);
    let index = credentials.iter().position(|(own, _)| Some(name_of(own.domain.id())) == asked).unwrap_or(0);
    let (credential, now) = credentials.get(index).ok_or_else(|| failed("there is no certificate"))?;
    answer(hello, credential, *now).await.map(|(io, session)| (io, session, index))
}

fn name_of(domain: Digest) -> String {
    format!("{}.tcx", domain.short())
}

async fn hello<T: Io>(io: T) -> Result<StartHandshake<T>> {
    let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), io);
    deadline(CALL_TIMEOUT, "the TLS handshake", async { hello.await.map_err(failed) }).await
}

async fn answer<T: Io>(
    hello: StartHandshake<T>,
    credential: &Credential,
    now: Time,
) -> Result<(tokio_rustls::server::TlsStream<T>, Session)> {
    let provider = provider();
    let mut config = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(failed)?
        .with_client_cert_verifier(Arc::new(HoldsKey::in_domain(&provider)))
        .with_cert_resolver(resolver(credential, &provider)?);
    config.send_tls13_tickets = 0;
    config.alpn_protocols = vec![b"h2".into()];

    let handshake = hello.into_stream(Arc::new(config));
    let io = deadline(CALL_TIMEOUT, "the TLS handshake", async { handshake.await.map_err(failed) }).await?;
    let peer = shown(io.get_ref().1)
        .map(|(chain, _)| credential.domain.verify(&chain, Domain::claimed_role(&chain)?, now))
        .transpose()?;
    let session = Session { peer, binding: binding(io.get_ref().1)? };
    Ok((io, session))
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but keeps the guest small")]
fn provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // Every release accepts all three. rustls would offer P-384 first, which costs a fifth of a handshake
    // in a guest, and is stronger than the Ed25519 that signs it.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP384R1, kx_group::SECP256R1];
    Arc::new(CryptoProvider { kx_groups, ..default_provider() })
}

/// The peer's chain, and the root that follows it.
fn shown<D>(connection: &ConnectionCommon<D>) -> Option<(Vec<Vec<u8>>, Vec<u8>)> {
    let (root, chain) = connection.peer_certificates()?.split_last()?;
    Some((chain.iter().map(|certificate| certificate.to_vec()).collect(), root.to_vec()))
}

fn binding<D>(connection: &ConnectionCommon<D>) -> Result<[u8; 32]> {
    connection.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).map_err(failed)
}

fn resolver(credential: &Credential, provider: &CryptoProvider) -> Result<Arc<SingleCertAndKey>> {
    let chain = credential
        .chain
        .iter()
        .cloned()
        .chain([credential.domain.der().to_vec()])
        .map(CertificateDer::from)
        .collect();
    let key = provider
        .key_provider
        .load_private_key(PrivatePkcs8KeyDer::from(credential.key.pkcs8().to_vec()).into())
        .map_err(failed)?;
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}

fn failed(error: impl std::fmt::Display) -> Refusal {
    refusal!(Unavailable, "TLS failed: {error}")
}

/// The handshake's half of the check: possession of the key.
#[derive(Debug)]
struct HoldsKey(Arc<CryptoProvider>, Vec<SignatureScheme>);

impl HoldsKey {
    fn in_domain(provider: &Arc<CryptoProvider>) -> Self {
        Self(provider.clone(), vec![SignatureScheme::ED25519])
    }
}

type Verdict<T> = Result<T, rustls::Error>;

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            verify_tls13_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.1.clone()
        }
    };
}

impl ServerCertVerifier for HoldsKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for HoldsKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Verdict<ClientCertVerified> {
        Ok(ClientCertVerified::assertion())
    }

    signature_checks!();
}

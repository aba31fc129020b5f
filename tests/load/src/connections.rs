//! New connections that each carry a byte there and back: as channels, and in rustls's own mutual TLS.

#![allow(deprecated, reason = "these take ring, which tcx itself uses")]

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
    server::WebPkiClientVerifier,
};
use tcx_pki::{Secret, SigningKey};

use crate::repeat;

const NAME: &str = "bench";

pub fn listen(name: &str, port: u16) -> Result<()> {
    let (roots, chain, key) = identity()?;
    let verifier = WebPkiClientVerifier::builder(roots).build()?;
    let mut config =
        ServerConfig::builder().with_client_cert_verifier(verifier).with_single_cert(chain, key)?;
    config.send_tls13_tickets = 0;
    let (config, channels) = (Arc::new(config), tcx_channel::listen(name, &[])?);
    thread::spawn(move || {
        while let Ok((stream, _)) = channels.accept() {
            // The caller notices.
            let _ = answer(stream);
        }
    });
    for stream in TcpListener::bind(("0.0.0.0", port))?.incoming() {
        let stream = stream?;
        stream.set_nodelay(true)?;
        let _ = answer(StreamOwned::new(ServerConnection::new(config.clone())?, stream));
    }
    Ok(())
}

pub fn dial_channels(name: &str) -> Result<()> {
    repeat(|| call(tcx_channel::dial(name)?.0))
}

/// Each is a full handshake, as a channel's is.
pub fn dial_tls(address: &str) -> Result<()> {
    let (roots, chain, key) = identity()?;
    // The key exchange that channels use.
    let provider = CryptoProvider { kx_groups: vec![ring::kx_group::X25519], ..ring::default_provider() };
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let config = Arc::new(builder.with_root_certificates(roots).with_client_auth_cert(chain, key)?);
    repeat(|| {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        call(StreamOwned::new(ClientConnection::new(config.clone(), NAME.try_into()?)?, stream))
    })
}

fn call(mut stream: impl Read + Write) -> Result<u32> {
    stream.write_all(b"?")?;
    stream.read_exact(&mut [0])?;
    Ok(1)
}

fn answer(mut stream: impl Read + Write) -> Result<()> {
    stream.read_exact(&mut [0])?;
    stream.write_all(b"!")?;
    Ok(stream.flush()?)
}

/// An Ed25519 certificate straight under a root that both ends derive.
fn identity() -> Result<(Arc<RootCertStore>, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let (root_key, key) = (SigningKey::from_seed(Secret::from_slice(&[7; 32])?), SigningKey::generate());
    let (mut root, mut roots) = (CertificateParams::default(), RootCertStore::empty());
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    roots.add(root.self_signed(&root_key)?.into())?;
    let own =
        CertificateParams::new([NAME.to_owned()])?.signed_by(&key, &Issuer::from_params(&root, &root_key))?;
    Ok((roots.into(), vec![own.into()], PrivatePkcs8KeyDer::from(key.pkcs8().to_vec()).into()))
}

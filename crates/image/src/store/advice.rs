//! A registry's failures, as their causes and cures.

use std::{error::Error, io};

use oci_client::{
    Reference,
    errors::{OciDistributionError, OciErrorCode},
};
use rustls::{AlertDescription, CertificateError};

use super::{authorities, credentials::Login};

pub fn explain(error: OciDistributionError, image: &Reference, login: &Login) -> anyhow::Error {
    let host = image.registry();
    let hint =
        if host == "docker.io" { " (an image in the local Docker is named docker-daemon:NAME)" } else { "" };
    let advice = match (status(&error), tls_failure(&error)) {
        (Some(401 | 403), _) => {
            format!(
                "the registry denied access {}; check the name, or run `docker login {host}`",
                login.story
            )
        }
        // The registry's own words add nothing.
        (Some(404), _) if is_about_a_manifest(&error) => {
            let name = image.whole();
            let name = name.split_once('/').map_or(&*name, |(_, name)| name);
            return anyhow::anyhow!(
                "the registry {host} has no image {name}; check the name and the tag, or push the image first{hint}"
            );
        }
        (Some(429), _) => {
            format!("the registry {host} has had too many requests; wait, or run `docker login {host}`")
        }
        (_, Some(failure)) => tls_advice(failure, image),
        (None, None) if matches!(error, OciDistributionError::RequestError(_)) => {
            format!("the request to the registry {host} failed")
        }
        _ => format!("the registry {host} refused"),
    };
    anyhow::Error::new(error).context(advice + hint)
}

fn tls_advice(failure: &rustls::Error, image: &Reference) -> String {
    let host = image.registry();
    match failure {
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => format!(
            "the certificate of {host} is from an unknown authority; put that authority's certificate in {0}/ca.crt or ~/.docker/certs.d/{host}/ca.crt, readable by you",
            authorities::directory(host).display()
        ),
        rustls::Error::InvalidCertificate(_) => format!(
            "the certificate of {host} is not valid; it must be in date, name that host in its subjectAltName, and not be an authority's own (CA:TRUE)"
        ),
        rustls::Error::InvalidMessage(_) => format!(
            "{host} does not speak TLS; to use plain HTTP, which shows passwords and unsealed images to the network, write http://{image}"
        ),
        rustls::Error::AlertReceived(
            AlertDescription::CertificateRequired | AlertDescription::BadCertificate,
        ) => format!(
            "{host} wants a client certificate, which tcx cannot show; use docker-daemon:NAME, with `docker pull` or `docker push`"
        ),
        _ => format!("cannot agree on TLS with {host}"),
    }
}

/// The HTTP status. The client drops it when the body has one of the protocol's codes.
fn status(error: &OciDistributionError) -> Option<u16> {
    use OciErrorCode::*;
    match error {
        OciDistributionError::AuthenticationFailure(_) | OciDistributionError::UnauthorizedError { .. } => {
            Some(401)
        }
        OciDistributionError::ServerError { code, .. } => Some(*code),
        OciDistributionError::RequestError(error) => error.status().map(|status| status.as_u16()),
        OciDistributionError::RegistryError { envelope, .. } => {
            envelope.errors.iter().find_map(|error| match error.code {
                Unauthorized => Some(401),
                Denied => Some(403),
                ManifestUnknown | NameUnknown | NotFound => Some(404),
                Toomanyrequests => Some(429),
                _ => None,
            })
        }
        _ => None,
    }
}

fn is_about_a_manifest(error: &OciDistributionError) -> bool {
    matches!(error, OciDistributionError::RegistryError { url, .. } | OciDistributionError::ServerError { url, .. }
        if url.rsplit('/').nth(1) == Some("manifests"))
}

fn tls_failure<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    // An `io::Error` leaves what it wraps out of the chain of sources.
    let inner = match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
        None => error.source(),
    };
    error.downcast_ref().or_else(|| tls_failure(inner?))
}

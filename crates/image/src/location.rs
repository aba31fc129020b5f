//! Where an image is, in skopeo's notation.

use std::{fmt, path::PathBuf, str::FromStr};

use anyhow::{Context, Error, Result, ensure};
use oci_client::Reference;

const PLAIN_HTTP: &str = "http://";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// `docker://REFERENCE` or a bare reference; or `http://REFERENCE`, for a registry without TLS.
    Registry { reference: Reference, plain_http: bool },
    /// `docker-daemon:NAME[:TAG]`, or an image's id.
    Daemon(String),
    /// `oci:DIRECTORY[:TAG]`
    Layout { path: PathBuf, tag: Option<String> },
    /// `docker-archive:FILE[:NAME[:TAG]]`
    Archive { path: PathBuf, name: Option<String> },
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(name) = text.strip_prefix("docker-daemon:") {
            reference(name)?;
            Ok(Self::Daemon(name.into()))
        } else if let Some(rest) = text.strip_prefix("oci:") {
            let (path, tag) = path_and_name(rest)?;
            Ok(Self::Layout { path, tag })
        } else if let Some(rest) = text.strip_prefix("docker-archive:") {
            let (path, name) = path_and_name(rest)?;
            name.as_deref().map(reference).transpose()?;
            Ok(Self::Archive { path, name })
        } else if let Some(name) = text.strip_prefix(PLAIN_HTTP) {
            let reference = reference(name)?;
            // Or else a slip would send the password of Docker Hub in the clear.
            ensure!(
                reference.registry() != "docker.io",
                "{text:?} names no registry of your own: use http://HOST:PORT/NAME[:TAG]"
            );
            Ok(Self::Registry { reference, plain_http: true })
        } else {
            let reference = reference(text.strip_prefix("docker://").unwrap_or(text))?;
            Ok(Self::Registry { reference, plain_http: false })
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, path, name) = match self {
            Self::Registry { reference, plain_http: false } => return write!(f, "{reference}"),
            Self::Registry { reference, plain_http: true } => return write!(f, "{PLAIN_HTTP}{reference}"),
            Self::Daemon(name) => return write!(f, "docker-daemon:{name}"),
            Self::Layout { path, tag } => ("oci", path, tag),
            Self::Archive { path, name } => ("docker-archive", path, name),
        };
        write!(f, "{prefix}:{}", path.display())?;
        name.iter().try_for_each(|name| write!(f, ":{name}"))
    }
}

/// Parses a name, filling in the registry and the tag as Docker does.
pub(crate) fn reference(text: &str) -> Result<Reference> {
    text.parse().with_context(|| {
        format!("{text:?} is not an image: use [REGISTRY/]NAME[:TAG], docker-daemon:NAME[:TAG], oci:DIRECTORY[:TAG] or docker-archive:FILE[:NAME]")
    })
}

/// The repository and the tag of a name to store an image under, as the user spelt them.
pub(crate) fn repository_and_tag(name: &str) -> Result<(&str, &str)> {
    ensure!(
        !name.contains('@'),
        "the digest of a sealed image cannot be chosen; give the destination a tag instead"
    );
    Ok(name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest")))
}

fn path_and_name(text: &str) -> Result<(PathBuf, Option<String>)> {
    let (path, name) = text.split_once(':').map_or((text, None), |(path, name)| (path, Some(name)));
    ensure!(!path.is_empty(), "a path must follow `oci:` or `docker-archive:`");
    Ok((path.into(), name.filter(|name| !name.is_empty()).map(Into::into)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_print_in_a_form_that_parses_to_the_same() {
        for (text, printed) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("docker://localhost:5000/a/b:1", "localhost:5000/a/b:1"),
            ("http://r.example/a", "http://r.example/a:latest"),
            ("docker-daemon:app:2", "docker-daemon:app:2"),
            ("oci:/x/y", "oci:/x/y"),
            ("oci:y:v1", "oci:y:v1"),
            ("docker-archive:a.tar:host:5000/app:2", "docker-archive:a.tar:host:5000/app:2"),
        ] {
            let location: Location = text.parse().unwrap();
            assert_eq!(location.to_string(), printed);
            assert_eq!(printed.parse::<Location>().unwrap(), location);
        }
    }

    #[test]
    fn malformed_locations_are_refused() {
        for text in [
            "",
            "oci:",
            "docker-archive::x",
            "docker-daemon:",
            "docker-daemon:../info",
            "Upper",
            "http://registry/app",
            "./file.tar",
        ] {
            assert!(text.parse::<Location>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_is_not_a_tag() {
        assert_eq!(repository_and_tag("host:5000/app").unwrap(), ("host:5000/app", "latest"));
        assert_eq!(repository_and_tag("host:5000/app:2").unwrap(), ("host:5000/app", "2"));
        assert!(repository_and_tag("app@sha256:00").is_err());
    }
}

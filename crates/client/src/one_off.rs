//! Running an ordinary image as its owner.

use tcx_layer::{Contents, ImageConfig, Layer, Manifest};
use tcx_pki::{Envelope, Result};
use tcx_policy::{ContainerGrant, ContainerRequest, Grant, Logs, Share, Terms};
use tcx_proto::common::{SecretBytes, Selector, selector::Choice};

use crate::Identity;

/// What goes into `Bind` and `Create`.
pub struct OneOff {
    pub selector: Selector,
    pub manifest: Vec<u8>,
    pub key: SecretBytes,
    pub request: ContainerRequest,
}

impl Identity {
    /// Makes an image of public `layers`, and a grant to run it exactly as `request` says.
    ///
    /// The arguments and environment go into the image's encrypted configuration and not into
    /// the grant, which the Root VM and the Deploy Service read.
    pub fn one_off(
        &self,
        layers: Vec<Layer>,
        request: ContainerRequest,
        seccomp: Option<serde_json::Value>,
    ) -> Result<OneOff> {
        let config = ImageConfig {
            cmd: request.args,
            env: request.env,
            user: request.user.unwrap_or_else(|| "0:0".into()),
            working_dir: request.working_dir.unwrap_or_default(),
            volumes: request.volumes,
            ..ImageConfig::default()
        };
        let contents = Contents { config, layer_keys: vec![None; layers.len()] };
        let domain = self.credential.domain.id();
        let unsigned = Manifest::seal(domain, self.name.clone(), &self.secret, layers, &contents)?;
        let manifest = self.credential.sign(&unsigned)?;

        let ContainerRequest {
            capabilities,
            stdin,
            terminal,
            read_only,
            no_new_privileges,
            groups,
            tmpfs,
            ulimits,
            init,
            sysctls,
            shares,
            ..
        } = request;
        let container = ContainerGrant {
            capabilities: capabilities.clone(),
            groups,
            stdin,
            terminal,
            read_only,
            no_new_privileges,
            seccomp,
            tmpfs,
            ulimits,
            init,
            sysctls,
            shares: shares
                .iter()
                .map(|(path, &writable)| (path.clone(), Share { writable, trusted: true }))
                .collect(),
            ..ContainerGrant::new(Envelope::parse(&manifest)?.digest())
        };
        let terms = Terms {
            domain,
            owner: self.name.clone(),
            containers: vec![container],
            logs: Logs::Host,
            hosts: None,
            max_binds: None,
        };
        Ok(OneOff {
            selector: Selector {
                choice: Some(Choice::OneOff(self.credential.sign(&Grant::new(&terms, None)?)?)),
                kept_disk: None,
            },
            manifest,
            key: (&unsigned.key(&self.secret)?).into(),
            request: ContainerRequest {
                capabilities,
                stdin,
                terminal,
                shares,
                ..ContainerRequest::default()
            },
        })
    }
}

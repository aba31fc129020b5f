//! Running an ordinary image as its owner.

use tcx_layer::{Contents, ImageConfig, Layer, Manifest};
use tcx_pki::{Envelope, Name, Result};
use tcx_policy::{
    ContainerGrant, ContainerRequest, Grant, Logs, Share, Terms,
    pod::{Member, Pod},
};
use tcx_proto::common::{SecretBytes, Selector, selector::Choice};

use crate::Identity;

/// What goes into `Bind` and `Create`.
pub struct OneOff {
    pub selector: Selector,
    pub manifest: Vec<u8>,
    pub key: SecretBytes,
    pub request: ContainerRequest,
}

/// What goes into `Create`, for one container under an open grant.
pub struct Brought {
    pub terms: ContainerGrant,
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
        let Brought { terms, manifest, key, request } = self.bring(layers, request, seccomp)?;
        Ok(OneOff { selector: self.select(vec![terms], None)?, manifest, key, request })
    }

    /// A grant for one pod, whose containers this owner will bring as they come.
    pub fn open_pod(&self) -> Result<Selector> {
        self.select(Vec::new(), Some(Pod { is_open: true, ..Pod::default() }))
    }

    /// As [`Self::one_off`], for a container of such a pod.
    pub fn bring_member(
        &self,
        layers: Vec<Layer>,
        mut request: ContainerRequest,
        seccomp: Option<serde_json::Value>,
        (name, member): (Name, Member),
    ) -> Result<Brought> {
        let asked = request.member.take();
        let mut brought = self.bring(layers, request, seccomp)?;
        (brought.terms.name, brought.terms.member, brought.request.member) = (name, Some(member), asked);
        Ok(brought)
    }

    fn select(&self, containers: Vec<ContainerGrant>, pod: Option<Pod>) -> Result<Selector> {
        let terms = Terms {
            domain: self.credential.domain.id(),
            owner: self.name.clone(),
            containers,
            logs: Logs::Host,
            hosts: None,
            max_binds: None,
            pod,
        };
        let grant = self.credential.sign(&Grant::new(&terms, None)?)?;
        Ok(Selector { choice: Some(Choice::OneOff(grant)), kept_disk: None })
    }

    fn bring(
        &self,
        layers: Vec<Layer>,
        request: ContainerRequest,
        seccomp: Option<serde_json::Value>,
    ) -> Result<Brought> {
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
        let terms = ContainerGrant {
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
        Ok(Brought {
            terms,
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

//! Running an image as its owner.

use tcx_layer::{Contents, ImageConfig, Layer, Manifest, PLACEHOLDER_COMMAND};
use tcx_pki::{Envelope, Name, Result, Secret, require};
use tcx_policy::{
    ContainerGrant, ContainerRequest, DEFAULT_PATH, Grant, Logs, Share, Terms,
    network::Network,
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

/// Layers with their keys.
pub struct OwnImage {
    layers: Vec<Layer>,
    keys: Vec<Option<Secret<96>>>,
    /// What the engine could not see, if the image came sealed.
    config: Option<ImageConfig>,
}

impl FromIterator<(Layer, Option<Secret<96>>)> for OwnImage {
    fn from_iter<I: IntoIterator<Item = (Layer, Option<Secret<96>>)>>(layers: I) -> Self {
        let (layers, keys) = layers.into_iter().unzip();
        Self { layers, keys, config: None }
    }
}

fn public(layers: Vec<Layer>) -> OwnImage {
    layers.into_iter().map(|layer| (layer, None)).collect()
}

/// What Docker would have made of the request, had it seen a sealed image's own configuration.
fn with_hidden(mut config: ImageConfig, request: &ContainerRequest) -> ImageConfig {
    if request.args != [PLACEHOLDER_COMMAND] {
        config.cmd.clone_from(&request.args);
    }
    let has_path = config.env.iter().any(|variable| variable.starts_with("PATH="));
    config.env.extend(request.env.iter().filter(|variable| !has_path || *variable != DEFAULT_PATH).cloned());
    config.user = request.user.clone().unwrap_or(config.user);
    config.working_dir = request.working_dir.clone().unwrap_or(config.working_dir);
    config.volumes.extend_from_slice(&request.volumes);
    config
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
        self.one_off_on(None, &Network::default(), public(layers), request, seccomp)
    }

    /// As [`Self::one_off`], for layers that may be sealed, and perhaps for one host alone.
    pub fn one_off_on(
        &self,
        host: Option<&Name>,
        network: &Network,
        image: OwnImage,
        request: ContainerRequest,
        seccomp: Option<serde_json::Value>,
    ) -> Result<OneOff> {
        let Brought { terms, manifest, key, request } = self.bring(image, request, seccomp)?;
        Ok(OneOff { selector: self.select(vec![terms], None, host, network)?, manifest, key, request })
    }

    /// The image of a signed `manifest`, if this owner sealed it.
    pub fn open_own(&self, manifest: &[u8]) -> Result<OwnImage> {
        let manifest = self.credential.domain.open_undated::<Manifest>(manifest)?;
        let signer = &manifest.signer.subject.name;
        require!(
            *signer == self.name,
            WrongOwner,
            "the image was sealed by owner {signer}, so it runs only under that owner's grant, on a host's own Docker"
        );
        manifest.signer.require(tcx_pki::Power::Seal)?;
        let Contents { config, layer_keys } = manifest.open(&self.image_key(&manifest)?)?;
        Ok(OwnImage { layers: manifest.document.layers, keys: layer_keys, config: Some(config) })
    }

    /// A grant for one pod, whose containers this owner will bring as they come.
    pub fn open_pod(&self) -> Result<Selector> {
        self.open_pod_with(&Network::default())
    }

    pub fn open_pod_with(&self, network: &Network) -> Result<Selector> {
        self.select(Vec::new(), Some(Pod { is_open: true, ..Pod::default() }), None, network)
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
        let mut brought = self.bring(public(layers), request, seccomp)?;
        (brought.terms.name, brought.terms.member, brought.request.member) = (name, Some(member), asked);
        Ok(brought)
    }

    fn select(
        &self,
        containers: Vec<ContainerGrant>,
        pod: Option<Pod>,
        host: Option<&Name>,
        network: &Network,
    ) -> Result<Selector> {
        let terms = Terms {
            domain: self.credential.domain.id(),
            owner: self.name.clone(),
            containers,
            logs: Logs::Host,
            hosts: host.map(|host| [host.clone()].into()),
            max_binds: None,
            pod,
            network: network.clone(),
        };
        let grant = self.credential.sign(&Grant::new(&terms, None)?)?;
        Ok(Selector { choice: Some(Choice::OneOff(grant)), kept_disk: None })
    }

    fn bring(
        &self,
        OwnImage { layers, keys, config }: OwnImage,
        request: ContainerRequest,
        seccomp: Option<serde_json::Value>,
    ) -> Result<Brought> {
        let config = match config {
            Some(hidden) => with_hidden(hidden, &request),
            None => ImageConfig {
                cmd: request.args,
                env: request.env,
                user: request.user.unwrap_or_else(|| "0:0".into()),
                working_dir: request.working_dir.unwrap_or_default(),
                volumes: request.volumes,
                ..ImageConfig::default()
            },
        };
        let contents = Contents { config, layer_keys: keys };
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
            persistent,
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
            persistent,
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

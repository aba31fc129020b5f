//! Who may do what to a VM. The agent asks this once for every call and every stream.

use std::collections::BTreeMap;

use tcx_pki::{Digest, Name, Peer, Power, Result, refusal, require, statements::Mode};

use crate::{ContainerRequest, Logs, Policy, network::Door, signals};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// Anyone on the host.
    Host,
    /// An owner of the domain, proven by mutual TLS; not always this VM's.
    Owner(Name),
}

/// What a VM was bound to.
#[derive(Debug)]
pub struct Bound {
    pub policy: Policy,
    pub mode: Mode,
}

/// A call, with the facts that the decision needs. `container` is a name in the grant.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    BindStored,
    BindOneOff {
        signer: &'a Name,
    },
    Attest,
    /// Opening, bounding or closing it.
    AttachWritable,
    /// Also answering its DNS queries, and carrying its frames.
    Configure,
    Create {
        container: &'a str,
        image: Digest,
        request: &'a ContainerRequest,
        brings_key: bool,
    },
    Start,
    Wait,
    Delete,
    Kill {
        container: &'a str,
        signal: u32,
        stop_signal: u32,
        all: bool,
    },
    Resize {
        container: &'a str,
    },
    WriteStdin {
        container: &'a str,
    },
    /// `created` is the request that the container was created with.
    Exec {
        container: &'a str,
        created: &'a ContainerRequest,
        request: &'a ContainerRequest,
    },
    /// Stdin, a resize or a signal for a process from `Exec`.
    DriveExec {
        is_kill: bool,
    },
    /// Anything at all, for a process that an owner started.
    TouchOwners,
    /// The host could stop the whole VM anyway.
    Pause,
    /// The host chose the VM's size, and can starve it anyway.
    Limit,
    /// Totals of time, memory, processes and disk traffic, and kills for want of memory.
    Measure,
    /// Serving the files that are mounted at `path`.
    Share {
        container: &'a str,
        path: &'a str,
    },
    /// Copying files in or out, or listing processes.
    RunTool,
    /// The output is already sealed if the grant says so.
    ReadOutput,
    /// The same, of a container's first process.
    ReadLog,
    /// The latest output again, in the clear.
    ReadHistory,
    /// A termination message.
    ReadMessage {
        container: &'a str,
    },
    /// Creating a container that comes with its own terms.
    Bring,
    /// Copying files to the volume at `path`: their names, and the digests of their contents.
    Fill {
        container: &'a str,
        path: &'a str,
        files: &'a BTreeMap<&'a str, Digest>,
    },
    /// A connection to the sandbox's loopback.
    Forward {
        port: u16,
    },
    /// Taking one that a container makes to it.
    Accept {
        port: u16,
    },
    /// Who is connected, and who was refused.
    ListChannels,
    /// Taking or opening one, by its name in the grant.
    OpenVolume {
        volume: &'a str,
    },
    CloseVolumes,
    /// All of a volume's files, in or out.
    Archive,
}

/// Permission for one call. Only [`decide`] makes one, and the agent's handlers take it.
#[derive(Debug)]
#[must_use]
pub struct Allowed(());

pub fn decide(bound: Option<&Bound>, caller: &Caller, action: Action<'_>) -> Result<Allowed> {
    let (is_host, network) = (*caller == Caller::Host, bound.map(|bound| &bound.policy.terms().network));
    let is_closed = |door| !is_host && network.is_some_and(|own| own.deny_owner.contains(&door));
    if let Some(door) = action.door().filter(|door| is_closed(*door)) {
        let id = driven_by(bound, caller)?.id().short();
        return Err(refusal!(NotGranted, "grant {id} denies its owner {door} (deny_owner)"));
    }
    match action {
        Action::Attest => require!(
            *caller != Caller::Host,
            Unauthenticated,
            "only an owner may ask for evidence, over mutual TLS"
        ),
        // The bind itself refuses to happen twice.
        Action::BindStored => {}
        Action::BindOneOff { signer } => {
            require!(
                *caller == Caller::Owner(signer.clone()),
                WrongOwner,
                "only owner {signer} may bring its own grant, over mutual TLS"
            );
        }
        // In any mode: the proxy is the host's.
        Action::Forward { port } if is_host && network.is_some_and(|own| own.proxy_in.contains(&port)) => {}
        Action::Accept { port } => {
            if !is_host {
                driven_by(bound, caller)?;
            }
            require!(
                network.is_some_and(|own| own.proxy_out.contains(&port)),
                NotGranted,
                "the VM does not let its host answer at port {port} (proxy_out); it needs `tcx grant --proxy-out {port}`, or the annotation io.tcx.proxy-out"
            );
        }
        Action::ListChannels => {
            owner_only(bound, caller, "list its channels")?;
        }
        _ if bound.is_some_and(|bound| bound.policy.is_open()) => {
            owner_only(bound, caller, "call a VM whose grant is open")?;
        }
        Action::Bring => {
            let id = driven_by(bound, caller)?.id().short();
            return Err(refusal!(NotGranted, "grant {id} does not allow a container that it does not name"));
        }
        Action::ReadHistory => {
            let policy = owner_only(bound, caller, "read a container's output in the clear")?;
            require!(
                policy.terms().logs != Logs::Nobody,
                NotGranted,
                "grant {} lets nobody read the output (logs)",
                policy.id().short()
            );
        }
        Action::ReadMessage { container } => {
            let policy = driven_by(bound, caller)?;
            require!(
                policy.container(container)?.member.as_ref().is_some_and(|member| member.host_reads_message),
                NotGranted,
                "grant {} does not allow reading the termination message (host_reads_message)",
                policy.id().short()
            );
        }
        Action::Fill { container, path, files } => {
            let policy = driven_by(bound, caller)?;
            let copied =
                policy.container(container)?.member.as_ref().and_then(|member| member.copies.get(path));
            if let Some(excess) = copied.map_or(Some("any files".into()), |copied| copied.excess(files)) {
                return Err(refusal!(
                    NotGranted,
                    "grant {} does not allow {excess} at {path:?} (copies); apply the ConfigMaps and Secrets that were granted with this pod, or grant it again",
                    policy.id().short()
                ));
            }
        }
        Action::Forward { port } => {
            let policy = driven_by(bound, caller)?;
            require!(
                *caller != Caller::Host
                    || policy.terms().pod.as_ref().is_some_and(|pod| pod.forwards.contains(&port)),
                NotGranted,
                "grant {} does not allow a connection to port {port} of the loopback (forwards); its owner can use `tcx port-forward`",
                policy.id().short()
            );
        }
        Action::AttachWritable
        | Action::CloseVolumes
        | Action::Configure
        | Action::Start
        | Action::Wait
        | Action::Delete
        | Action::Pause
        | Action::Limit
        | Action::Measure
        | Action::ReadOutput
        | Action::ReadLog => {
            driven_by(bound, caller)?;
        }
        Action::Create { container, image, request, brings_key } => {
            let policy = driven_by(bound, caller)?;
            let (id, granted) = (policy.id().short(), policy.container(container)?);
            require!(
                granted.image == image,
                WrongImage,
                "grant {id} does not allow image {} (image): it is another image, or its manifest was changed",
                image.short()
            );
            require!(
                !brings_key || *caller != Caller::Host,
                NotGranted,
                "the host may not bring an image key"
            );
            if let Some(excess) = request.excess(granted) {
                return Err(refusal!(NotGranted, "grant {id} does not allow {excess}"));
            }
        }
        Action::Kill { container, signal, stop_signal, all } => {
            let policy = driven_by(bound, caller)?;
            let id = policy.id().short();
            if (is_host || is_closed(Door::Exec)) && signal != signals::KILL {
                require!(
                    signal == stop_signal || policy.container(container)?.signals.contains(&signal),
                    NotGranted,
                    "grant {id} does not allow the signal {} (signals); grant it with `tcx grant --signal`",
                    signals::name(signal)
                );
                require!(
                    !all,
                    NotGranted,
                    "grant {id} does not allow a signal to every process, other than SIGKILL (signals)"
                );
            }
        }
        Action::Exec { container, created, request } => {
            let policy = driven_by(bound, caller)?;
            if *caller == Caller::Host
                && let Some(excess) = request.excess_in_exec(policy.container(container)?, created)
            {
                let excess = match policy.terms().pod {
                    Some(_) => format!(
                        "{}; its owner can use `tcx exec`",
                        excess.split(';').next().unwrap_or(excess)
                    ),
                    None => excess.into(),
                };
                return Err(refusal!(NotGranted, "grant {} does not allow {excess}", policy.id().short()));
            }
        }
        Action::Share { container, path } => {
            let policy = driven_by(bound, caller)?;
            require!(
                policy.container(container)?.shares.contains_key(path),
                NotGranted,
                "grant {} does not allow the host's files at {path:?} (shares)",
                policy.id().short()
            );
        }
        Action::OpenVolume { volume } => {
            let policy = driven_by(bound, caller)?;
            require!(
                policy.terms().volume_mounts().any(|mount| mount.volume.as_str() == volume),
                NotGranted,
                "grant {} has no such volume (persistent)",
                policy.id().short()
            );
        }
        Action::Archive => {
            owner_only(bound, caller, "import or export a volume")?;
        }
        Action::RunTool => {
            owner_only(bound, caller, "copy a container's files or list its processes")?;
        }
        Action::TouchOwners => {
            owner_only(bound, caller, "reach a process that the owner started")?;
        }
        Action::DriveExec { is_kill } => {
            let id = driven_by(bound, caller)?.id().short();
            require!(
                is_kill || *caller != Caller::Host,
                NotGranted,
                "grant {id} lets the host only SIGKILL a command that it runs (exec)"
            );
        }
        Action::Resize { container } => {
            let policy = driven_by(bound, caller)?;
            require!(
                policy.container(container)?.terminal,
                NotGranted,
                "grant {} does not allow a terminal (terminal)",
                policy.id().short()
            );
        }
        Action::WriteStdin { container } => {
            let policy = driven_by(bound, caller)?;
            require!(
                policy.container(container)?.stdin,
                NotGranted,
                "grant {} does not allow stdin (stdin)",
                policy.id().short()
            );
        }
    }
    Ok(Allowed(()))
}

impl Action<'_> {
    /// Whether an owner's credential may ask for this. [`decide`] then treats it as its owner.
    pub fn require_within(&self, owner: &Peer) -> Result<()> {
        match self {
            Self::Attest => Ok(()),
            Self::BindStored | Self::BindOneOff { .. } => owner.require_unlimited(),
            _ if self.door() == Some(Door::Logs) => owner.require(Power::Logs),
            _ => owner.require(Power::Exec),
        }
    }

    /// `None` if an owner gains nothing by it that the host lacks, or it needs another that has one.
    fn door(&self) -> Option<Door> {
        match self {
            Self::Exec { .. } | Self::Bring => Some(Door::Exec),
            Self::RunTool | Self::Archive => Some(Door::Cp),
            Self::Forward { .. } => Some(Door::PortForward),
            Self::ReadLog | Self::ReadHistory | Self::ReadMessage { .. } | Self::ListChannels => {
                Some(Door::Logs)
            }
            Self::BindStored
            | Self::BindOneOff { .. }
            | Self::Attest
            | Self::AttachWritable
            | Self::Configure
            | Self::Create { .. }
            | Self::Start
            | Self::Wait
            | Self::Delete
            | Self::Kill { .. }
            | Self::Resize { .. }
            | Self::WriteStdin { .. }
            | Self::DriveExec { .. }
            | Self::TouchOwners
            | Self::Pause
            | Self::Limit
            | Self::Measure
            | Self::Share { .. }
            | Self::ReadOutput
            | Self::Fill { .. }
            | Self::Accept { .. }
            | Self::OpenVolume { .. }
            | Self::CloseVolumes => None,
        }
    }
}

fn owner_only<'a>(bound: Option<&'a Bound>, caller: &Caller, what: &str) -> Result<&'a Policy> {
    let policy = driven_by(bound, caller)?;
    require!(*caller != Caller::Host, NotGranted, "only its owner may {what}");
    Ok(policy)
}

/// The policy, if `caller` is the one that runs this VM's containers.
fn driven_by<'a>(bound: Option<&'a Bound>, caller: &Caller) -> Result<&'a Policy> {
    let Bound { policy, mode } =
        bound.ok_or_else(|| refusal!(OutOfOrder, "the VM is not bound to a grant yet"))?;
    match caller {
        Caller::Host => require!(
            *mode == Mode::Granted,
            NotGranted,
            "in {mode} mode only the VM's owner may call, over mutual TLS"
        ),
        Caller::Owner(name) => require!(
            *name == policy.terms().owner,
            WrongOwner,
            "this VM belongs to another owner than {name}"
        ),
    }
    Ok(policy)
}

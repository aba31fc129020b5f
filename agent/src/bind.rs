//! Binding the VM to one grant, once in its life.

use std::{collections::BTreeMap, sync::OnceLock};

use tcx_evidence::Purpose;
use tcx_guest::Guest;
use tcx_pki::{
    Digest, Result, Role, Secret, random, refusal, require,
    statements::{Mode, Receipt, WholeReceipt},
};
use tcx_policy::{Allowed, Bound, ContainerGrant, Policy};
use tcx_proto::{
    Message, agent,
    common::{self, BindRequest, Selector, selector::Choice},
    required,
};
use tcx_transport::ask;
use tokio::sync::{Mutex, MutexGuard};

use crate::trust::{ROOT_VM, root_vm};

/// What the Deploy Service vouched for and released.
pub(crate) struct Binding {
    pub bound: Bound,
    pub receipt: Vec<u8>,
    /// The ids of the keys that the owner had replaced by then.
    pub retired_keys: Vec<Digest>,
    /// The signed grant, unless the Deploy Service keeps it.
    pub one_off: Vec<u8>,
    pub keys: BTreeMap<Digest, Secret>,
    /// To close the writable disk with, if it is kept.
    pub disk_secret: Option<Secret>,
    /// That of the VM whose disk this one takes over.
    pub earlier_disk_secret: Option<Secret>,
}

#[derive(Default)]
pub(crate) struct Once {
    attempt: Mutex<Option<Attempt>>,
    binding: OnceLock<Binding>,
}

/// The first `Bind`, and its answer. Even a failed one spends the VM, as its evidence is out.
pub(crate) struct Attempt(Selector, Result<agent::Bound>);

impl Once {
    pub fn get(&self) -> Option<&Binding> {
        self.binding.get()
    }

    /// Keeps a bind from beginning or ending.
    pub async fn hold(&self) -> MutexGuard<'_, Option<Attempt>> {
        self.attempt.lock().await
    }

    pub async fn bind(&self, _: Allowed, guest: &Guest, selector: Selector) -> Result<agent::Bound> {
        let mut attempt = self.hold().await;
        if let Some(Attempt(first, answer)) = &*attempt {
            require!(
                *first == selector,
                SecondBind,
                "a VM is bound only once, and this one has had its bind; start another"
            );
            return answer.clone();
        }
        let answer = obtain(guest, &selector).await.and_then(|binding| {
            let Binding { bound: Bound { policy, mode }, disk_secret, .. } =
                self.binding.get_or_init(|| binding);
            Ok(agent::Bound {
                owner: policy.terms().owner.to_string(),
                grant: policy.id().to_string(),
                mode: mode.to_string(),
                keeps_disk: disk_secret.is_some(),
                can_tunnel: true,
                network: policy.terms().network.id()?.0.into(),
                volumes: policy.terms().containers.iter().flat_map(mounts).collect(),
            })
        });
        *attempt = Some(Attempt(selector, answer.clone()));
        answer
    }
}

fn mounts(container: &ContainerGrant) -> impl Iterator<Item = agent::bound::Mount> {
    container.persistent.iter().map(|(path, mount)| agent::bound::Mount {
        container: container.name.to_string(),
        path: path.clone(),
        volume: mount.volume.to_string(),
        per_replica: mount.per_replica,
    })
}

async fn obtain(guest: &Guest, selector: &Selector) -> Result<Binding> {
    let (nonce, encoded) = (random(), selector.encode_to_vec());
    let attestation = guest.attest(Purpose::Bind { nonce: &nonce, selector: &encoded }).await?;
    let request =
        BindRequest { attestation: Some(attestation.into()), nonce: nonce.into(), selector: encoded };
    let injection = ask(ROOT_VM, root_vm(guest).await?.0.bind(request)).await?;
    let binding = check(guest, required(injection.binding, "binding")?, &nonce, selector)?;
    guest.adopt(required(injection.chain, "certificate")?.certificates, Role::Vm)?;
    Ok(binding)
}

/// Believes the Deploy Service's receipt, and nothing that the Root VM could have changed.
fn check(guest: &Guest, binding: common::Binding, nonce: &[u8; 32], selector: &Selector) -> Result<Binding> {
    let swapped = |what| {
        refusal!(
            SwappedPolicy,
            "the Root VM delivered {what}; the host's Root VM is broken, and the VM is spent"
        )
    };
    let WholeReceipt { receipt, retired_keys } = guest
        .domain
        .open(&binding.receipt, guest.clock.now())
        .map_err(|_| swapped("a receipt that the Deploy Service did not sign"))?
        .document;
    if receipt.vm != guest.key() || receipt.nonce != *nonce {
        return Err(swapped("the receipt of another bind"));
    }
    let policy =
        Policy::open(&guest.domain, &binding.grant).ok().filter(|policy| policy.id() == receipt.grant);
    let policy = policy.ok_or_else(|| swapped("another policy than the receipt names"))?;
    if Digest::of(&binding.keys) != receipt.keys {
        return Err(swapped("other keys than the receipt names"));
    }

    let is_asked_for = match &selector.choice {
        Some(Choice::Stored(stored)) => {
            receipt.mode == Mode::Granted && policy.id().to_string().starts_with(&stored.grant)
        }
        Some(Choice::OneOff(grant)) => receipt.mode != Mode::Granted && *grant == binding.grant,
        None => false,
    };
    require!(is_asked_for, SwappedPolicy, "the Deploy Service bound another grant than the one asked for");
    let resumes_disk = selector.kept_disk.as_ref().is_some_and(|disk| !disk.closed_by.is_empty());
    policy.require_launch(receipt.mode, guest.pinned_grant, resumes_disk)?;

    // What an earlier pod wrote would turn up in this one's volumes, and in other containers' roots.
    require!(
        policy.terms().pod.is_none() || selector.kept_disk.is_none(),
        NotGranted,
        "a pod's disk does not outlast its VM; bind a VM without one to keep"
    );

    let keys = guest.encryption.open(Receipt::KEYS_CONTEXT, &binding.keys)?;
    let mut secrets = keys.chunks(32).map(Secret::from_slice).collect::<Result<Vec<_>>>()?.into_iter();
    let stored = receipt.images.iter().filter(|_| receipt.mode == Mode::Granted);
    let keys = stored.copied().zip(&mut secrets).collect();
    let (disk_secret, earlier_disk_secret) = (secrets.next(), secrets.next());
    require!(
        earlier_disk_secret.is_some() == resumes_disk,
        UnsupportedVersion,
        "the Deploy Service is too old to open a container's kept disk; upgrade it"
    );
    // The Deploy Service could read a disk that was closed under its secret.
    let disk_secret = disk_secret.filter(|_| !policy.terms().network.verifiable);
    Ok(Binding {
        bound: Bound { policy, mode: receipt.mode },
        receipt: binding.receipt,
        retired_keys,
        one_off: if receipt.mode == Mode::Granted { Vec::new() } else { binding.grant },
        keys,
        disk_secret,
        earlier_disk_secret,
    })
}

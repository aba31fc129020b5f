//! The bind: the only way by which an image's key leaves the service.

use std::time::Duration;

use tcx_evidence::{Attested, GuestRole, Purpose};
use tcx_pki::{
    Digest, Document, Name, Peer, Refusal, Result, Role,
    encoding::fixed,
    refusal, require,
    statements::{Mode, Receipt, WholeReceipt},
};
use tcx_policy::Policy;
use tcx_proto::{
    Message,
    common::{
        BindRequest, Binding, Selector,
        selector::{Choice, KeptDisk, Stored},
    },
    deploy::{Location, Needs},
    required,
};
use tcx_transport::Session;
use zeroize::Zeroizing;

use crate::{
    Service,
    backup::require_confirmed,
    enrol::standing,
    grants::{expiry, list, named_grant},
    oversight::note_host,
    store::{BindRow, GrantFilter, GrantRow, Repeated, SeenRefusal, Tables},
};

/// For how long a bind's answer can be repeated. It opens only in the VM that was bound.
const REPEATABLE: Duration = Duration::from_secs(60);

/// A grant that is good for this host now.
struct Chosen {
    policy: Policy,
    envelope: Vec<u8>,
    mode: Mode,
    /// Where its keys are. A one-off grant has none.
    row: Option<GrantRow>,
}

impl Service {
    pub(crate) fn bind(&self, session: &Session, request: BindRequest) -> Result<Binding> {
        self.audited_bind(session, request, false)
    }

    pub(crate) fn bind_again(&self, session: &Session, request: BindRequest) -> Result<Binding> {
        self.audited_bind(session, request, true)
    }

    fn audited_bind(&self, session: &Session, request: BindRequest, is_repeated: bool) -> Result<Binding> {
        let root_vm = self.caller(session, Role::RootVm)?;
        self.bind_for(root_vm, request, is_repeated).inspect_err(|Refusal { code, message }| {
            // The bind's own transaction has been undone.
            let host = &root_vm.subject.name;
            let recorded = self.transact(|tables| {
                self.audit(tables, "bind-refused", host, format!("code={code} {}", message.escape_debug()))?;
                // Every owner can read this one, and the reason may name another's grant.
                let message = "a bind was refused; the operator's audit log says why".into();
                let seen = SeenRefusal { time: self.now(), code: *code, message };
                tables
                    .host(host)?
                    .map_or(Ok(()), |_| note_host(tables, host, |status| status.refusal = Some(seen)))
            });
            recorded.unwrap_or_else(|failure| tracing::error!("cannot record a refusal: {failure}"));
        })
    }

    /// It is not audited, so it never says why not: that is for a bind.
    pub(crate) fn foresee(&self, session: &Session, stored: Stored) -> Result<Needs> {
        let host = &self.caller(session, Role::Host)?.subject.name;
        let chosen =
            self.transact(|tables| self.choose_stored(tables, &stored, &standing(tables.host(host)?)?.name));
        let chosen = chosen.map_err(|_| refusal!(NoGrant, "this host could not bind that grant now"))?;
        let volumes: usize = chosen.policy.terms().containers.iter().map(|one| one.persistent.len()).sum();
        Ok(Needs { volumes: volumes.try_into().unwrap_or(u32::MAX) })
    }

    /// It is not audited either. A grant that cannot be used is known all the same, so that a bind says why.
    pub(crate) fn locate(&self, session: &Session, stored: Stored) -> Result<Location> {
        let host = &self.caller(session, Role::Host)?.subject.name;
        let policy = self.transact(|tables| {
            standing(tables.host(host)?)?;
            if stored.grant.is_empty() {
                return Ok(self.choose_stored(tables, &stored, host).ok().map(|chosen| chosen.policy));
            }
            let row = named_grant(tables, None, &stored.grant)?;
            row.map(|row| Policy::open(self.domain(), &self.envelope(&row)?)).transpose()
        })?;
        let pinned = policy.as_ref().filter(|policy| policy.terms().network.verifiable);
        Ok(Location {
            is_known: policy.is_some(),
            pinned_grant: pinned.map(|own| own.id().0.into()).unwrap_or_default(),
        })
    }

    fn bind_for(&self, root_vm: &Peer, request: BindRequest, is_repeated: bool) -> Result<Binding> {
        let nonce = fixed(&request.nonce, "the nonce")?;
        let attestation = required(request.attestation, "evidence")?.try_into()?;
        let vm = self.verify(
            &attestation,
            GuestRole::Agent,
            Purpose::Bind { nonce: &nonce, selector: &request.selector },
        )?;
        let selector = Selector::decode(&request.selector[..])
            .map_err(|e| refusal!(Malformed, "the choice of grant is malformed: {e}"))?;

        self.transact(|tables| {
            require_confirmed(tables)?;
            let host = standing(tables.host(&root_vm.subject.name)?)?;
            require!(
                Some(vm.chip.to_string()) == host.chip,
                WrongHost,
                "the VM runs on another chip than its Root VM, of host {}",
                host.name
            );
            let (key, now) = (vm.key.signing.id(), self.now());
            let (place, oldest) = (format!("answer to VM {key}"), now.minus(REPEATABLE));
            if is_repeated && let Some(answer) = tables.answer(key, &nonce, oldest)? {
                let answer = Binding::decode(&self.master.open(&place, &answer)?[..]);
                return answer.map_err(|e| refusal!(Internal, "the stored answer is damaged: {e}"));
            }
            require_unspent(tables, &vm, &nonce)?;
            let chosen = match required(selector.choice, "grant")? {
                Choice::Stored(stored) if stored.image.is_empty() => {
                    self.usable(named(tables, &stored.grant, "`tcx grant -f FILE`")?, &host.name, true)?
                }
                Choice::Stored(stored) => self.choose_stored(tables, &stored, &host.name)?,
                Choice::OneOff(envelope) => self.choose_one_off(tables, envelope, &host.name)?,
            };
            let resumes_disk = selector.kept_disk.as_ref().is_some_and(|disk| !disk.closed_by.is_empty());
            chosen.policy.require_launch(chosen.mode, vm.pinned_grant, resumes_disk)?;
            note_host(tables, &host.name, |status| status.agent = Some(vm.measurement))?;
            let binding = self.release(tables, &vm, nonce, host.name, chosen, selector.kept_disk)?;
            tables.put_answer(key, &self.master.seal(&place, &binding.encode_to_vec()), now, oldest)?;
            Ok(binding)
        })
    }

    /// Commits the bind, and encrypts the keys to the attested VM.
    fn release(
        &self,
        tables: &dyn Tables,
        vm: &Attested,
        nonce: [u8; 32],
        host: Name,
        chosen: Chosen,
        disk: Option<KeptDisk>,
    ) -> Result<Binding> {
        let Chosen { policy, envelope, mode, row } = chosen;
        let (grant, images, owner) = (policy.id(), policy.images(), policy.terms().owner.clone());
        let mut keys = Zeroizing::new(Vec::with_capacity(32 * (images.len() + 2)));
        if let Some(row) = &row {
            for image in &images {
                keys.extend_from_slice(self.image_key(row, *image)?.expose());
            }
        }
        let key = vm.key.signing.id();
        let mut resumed = String::new();
        if let Some(disk) = disk {
            for secret in self.disk_secrets(tables, key, (&policy, mode), &disk)? {
                keys.extend_from_slice(secret.expose());
            }
            if !disk.closed_by.is_empty() {
                resumed = format!(" disk-of={}", hex::encode(disk.closed_by));
            }
        }
        let released = if row.is_some() { list(&images) } else { "none".into() };
        self.audit(
            tables,
            "bind",
            &host,
            format!(
                "vm={key} platform={} owner={owner} grant={grant} mode={mode} keys={released}{resumed}",
                vm.platform
            ),
        )?;

        let keys = vm.key.encryption.seal(Receipt::KEYS_CONTEXT, &keys)?;
        let receipt = Receipt {
            version: Receipt::VERSION,
            vm: vm.key,
            nonce,
            owner,
            grant,
            images,
            mode,
            host,
            time: self.now(),
            keys: Digest::of(&keys),
            names: policy.terms().network.names.iter().cloned().collect(),
        };
        let retired_keys = tables.retired_keys(&receipt.owner)?;
        let receipt = self.authority().service.sign(&WholeReceipt { receipt, retired_keys })?;
        tables.put_bind(&BindRow { key, launch: vm.launch, nonce, grant, mode, receipt: receipt.clone() })?;
        Ok(Binding { receipt, grant: envelope, keys })
    }

    fn choose_one_off(&self, tables: &dyn Tables, envelope: Vec<u8>, host: &Name) -> Result<Chosen> {
        let policy = Policy::open(self.domain(), &envelope)?;
        policy.signer().require_unlimited()?;
        self.require_unretired(tables, policy.signer())?;
        let owner = &policy.terms().owner;
        let is_local = *owner == host.host_owner()?;
        require!(is_local || !owner.is_host_owner(), WrongHost, "{owner} may own VMs only on its own host");
        self.require_current(&policy, host)?;
        Ok(Chosen { policy, envelope, mode: if is_local { Mode::Local } else { Mode::Remote }, row: None })
    }

    fn choose_stored(&self, tables: &dyn Tables, stored: &Stored, host: &Name) -> Result<Chosen> {
        let (image, domain, own) =
            (Digest::from_slice(&stored.image)?, Digest::from_slice(&stored.domain)?, self.domain().id());
        require!(
            domain == own,
            WrongDomain,
            "the image was sealed in domain {}, and this host is in another domain, {}; run it on a host of its own",
            domain.short(),
            own.short()
        );
        let mut rows =
            tables.grants(GrantFilter { image: Some(image), ..GrantFilter::default() }, u32::MAX)?;
        if !stored.grant.is_empty() {
            let row = named(tables, &stored.grant, "`tcx grant IMAGE`")?;
            let (id, image) = (row.id.short(), image.short());
            require!(
                rows.iter().all(|other| other.owner == row.owner),
                WrongOwner,
                "grant {id} is another owner's than image {image}'s; name a grant of the image's own owner"
            );
            require!(
                rows.iter().any(|other| other.id == row.id),
                WrongImage,
                "grant {id} is for another image than {image}; name a grant of this image"
            );
            return self.usable(row, host, false);
        }

        rows.sort_by_key(|row| (!row.revoked, row.changed));
        let (mut usable, mut reason) = (Vec::new(), no_grant(image));
        for row in rows {
            match self.usable(row, host, false) {
                Ok(chosen) => usable.push(chosen),
                Err(refusal) => reason = refusal,
            }
        }
        let count = usable.len();
        require!(
            count < 2,
            AmbiguousGrant,
            "image {} has {count} grants; name one with `--annotation io.tcx.grant=ID`, or revoke the others",
            image.short()
        );
        usable.pop().ok_or(reason)
    }

    fn usable(&self, row: GrantRow, host: &Name, for_pod: bool) -> Result<Chosen> {
        let id = row.id.short();
        require!(
            !row.revoked,
            RevokedGrant,
            "grant {id} was revoked at {}; its owner can make another with `tcx grant`",
            row.changed
        );
        let envelope = self.envelope(&row)?;
        let policy = Policy::open(self.domain(), &envelope)?;
        let (kind, command) = if for_pod { ("a pod", "-f FILE") } else { ("a single container", "IMAGE") };
        require!(
            policy.terms().pod.is_some() == for_pod,
            NoGrant,
            "grant {id} is not for {kind}; its owner makes one that is with `tcx grant {command}`"
        );
        self.require_current(&policy, host)?;
        require!(
            !policy.is_exhausted(row.binds),
            ExhaustedGrant,
            "grant {id} has had all {} of its starts (max_binds); its owner can make another with a higher `tcx grant --max-binds`",
            row.binds
        );
        Ok(Chosen { policy, envelope, mode: Mode::Granted, row: Some(row) })
    }

    fn require_current(&self, policy: &Policy, host: &Name) -> Result<()> {
        let id = policy.id().short();
        require!(
            !policy.is_expired(self.now()),
            ExpiredGrant,
            "grant {id} expired at {}; its owner can extend it with `tcx grant renew`",
            expiry(policy)
        );
        require!(
            policy.terms().hosts.as_ref().is_none_or(|hosts| hosts.contains(host)),
            WrongHost,
            "grant {id} is not good for host {host} (hosts); its owner can make one with `tcx grant --host {host}`"
        );
        Ok(())
    }
}

fn named(tables: &dyn Tables, id: &str, command: &str) -> Result<GrantRow> {
    named_grant(tables, None, id)?.ok_or_else(|| {
        refusal!(NoGrant, "there is no grant {id}; the image's owner makes one with {command}")
    })
}

fn require_unspent(tables: &dyn Tables, vm: &Attested, nonce: &[u8; 32]) -> Result<()> {
    match tables.earlier_bind(nonce, vm.key.signing.id(), vm.launch)? {
        None => Ok(()),
        Some(Repeated::Nonce) => {
            Err(refusal!(ReplayedEvidence, "this evidence has been used for a bind already: it was replayed"))
        }
        Some(Repeated::Key) => Err(refusal!(
            SecondBind,
            "this VM has been bound already, and a VM is bound only once; start another"
        )),
        Some(Repeated::Launch) => Err(refusal!(
            SpentVm,
            "this VM is spent: it has had an owner, so its new evidence proves nothing; start another"
        )),
    }
}

fn no_grant(image: Digest) -> Refusal {
    refusal!(
        NoGrant,
        "image {} has no grant in this domain; its owner makes one with `tcx grant IMAGE`",
        image.short()
    )
}

//! An owner's secrets, and their delivery to the VMs whose grants name them. No call gives an owner one back.

use tcx_pki::{
    DeliveryNote, Digest, Document, Envelope, Name, Order, Power, Result, Role, refusal, require,
    statements::{Mode, Receipt},
};
use tcx_policy::{
    Policy,
    secrets::{MAX_BYTES, SecretName},
};
use tcx_proto::{
    Message,
    common::SecretBytes,
    deploy::{Delivery, DeliveryRequest, Item, Parcel, SecretId, SecretList, secret_list},
    required,
};
use tcx_transport::Session;
use zeroize::Zeroizing;

use crate::{Service, grants::named_grant, store::Tables};

const MAX_SECRETS: usize = 4096;
/// A delivery stays under gRPC's usual 4 MiB.
const MAX_DELIVERED: usize = 3 << 20;

impl Service {
    pub(crate) fn put_secret(&self, session: &Session, Item { name, value }: Item) -> Result<()> {
        let caller = self.owner_with(session, Power::Grant)?;
        let (owner, name) = (&caller.subject.name, name.parse::<SecretName>()?);
        let value = Zeroizing::new(required(value, "value")?.secret);
        require!(
            value.len() <= MAX_BYTES,
            Malformed,
            "a secret has at most 1 MiB; put more in a sealed image"
        );
        self.transact(|tables| {
            tables.put_secret(owner, &name, &self.master.seal(&place(owner, &name), &value), self.now())?;
            require!(
                tables.secret_names(owner)?.len() <= MAX_SECRETS,
                OverQuota,
                "you have {MAX_SECRETS} secrets; remove some with `tcx secret rm`"
            );
            self.audit(tables, "secret-set", owner, format!("name={name}{}", caller.via()))
        })
    }

    pub(crate) fn list_secrets(&self, session: &Session) -> Result<SecretList> {
        let owner = &self.owner_with(session, Power::Grant)?.subject.name;
        let names = self.transact(|tables| tables.secret_names(owner))?.into_iter();
        let entry = |(name, changed): (SecretName, tcx_pki::Time)| secret_list::Entry {
            name: name.to_string(),
            changed: changed.0,
        };
        Ok(SecretList { secrets: names.map(entry).collect() })
    }

    pub(crate) fn remove_secret(&self, session: &Session, SecretId { name }: SecretId) -> Result<()> {
        let (owner, name) = (&self.caller(session, Role::Owner)?.subject.name, name.parse::<SecretName>()?);
        self.transact(|tables| {
            require!(
                tables.remove_secret(owner, &name)?,
                NotFound,
                "you have no secret {name}; `tcx secret ls` shows yours"
            );
            self.audit(tables, "secret-removed", owner, format!("name={name}"))
        })
    }

    pub(crate) fn deliver(&self, session: &Session, request: DeliveryRequest) -> Result<Delivery> {
        self.caller(session, Role::Host)?;
        let order = self.domain().open::<Order>(&request.order, self.now())?;
        let vm = order.signer.key.id();
        self.transact(|tables| {
            let receipt = self.receipt_in_standing(tables, &order.signer, &request.order)?;
            let policy = self.policy_of(tables, &receipt, &request.grant)?;
            let mut found = Vec::new();
            for name in policy.terms().secret_names() {
                found.extend(tables.secret(&receipt.owner, name)?.map(|sealed| (name, sealed)));
                require!(
                    found.iter().map(|(_, sealed)| sealed.len()).sum::<usize>() <= MAX_DELIVERED,
                    OverQuota,
                    "the secrets of one grant have at most 3 MiB; put more in a sealed image"
                );
            }
            // Each is encrypted under a random nonce.
            let state =
                Digest::of(&found.iter().flat_map(|(_, sealed)| Digest::of(sealed).0).collect::<Vec<_>>());
            let mut parcel = Vec::new();
            if order.known != Some(state) {
                parcel = receipt.vm.encryption.seal(DeliveryNote::CONTEXT, &self.pack(&policy, &found)?)?;
                let names: Vec<_> = found.iter().map(|(name, _)| name.as_str()).collect();
                let detail = format!(
                    "vm={vm} owner={} grant={} secrets={} sealing={}",
                    receipt.owner,
                    receipt.grant,
                    names.join(","),
                    policy.terms().network.api.has_key_service()
                );
                self.audit(tables, "deliver", &receipt.host, detail)?;
            }
            let (version, nonce) = (DeliveryNote::VERSION, order.nonce);
            let note = DeliveryNote { version, vm, nonce, state, parcel: Digest::of(&parcel) };
            Ok(Delivery { note: self.authority().service.sign(&note)?, parcel })
        })
    }

    /// That of the VM that signed `envelope`, if its host is still valid.
    pub(crate) fn receipt_in_standing(
        &self,
        tables: &dyn Tables,
        vm: &tcx_pki::Peer,
        envelope: &[u8],
    ) -> Result<Receipt> {
        let receipt =
            tables.receipt(vm.key.id())?.ok_or_else(|| refusal!(OutOfOrder, "the VM is not bound"))?;
        let certificate = Envelope::parse(envelope)?.into_certificate();
        let workload = self.domain().workload(vm.clone(), certificate, &receipt)?;
        workload.require_standing(&self.root_vm_list(tables, self.now())?, self.now())?;
        Ok(workload.receipt)
    }

    /// The service keeps no one-off grant, so the VM shows that.
    pub(crate) fn policy_of(&self, tables: &dyn Tables, receipt: &Receipt, one_off: &[u8]) -> Result<Policy> {
        let policy = match receipt.mode {
            Mode::Granted => {
                let row = named_grant(tables, None, &receipt.grant.to_string())?.filter(|row| !row.revoked);
                let revoked = || {
                    refusal!(
                        RevokedGrant,
                        "grant {} was revoked, and gets no secret or volume",
                        receipt.grant.short()
                    )
                };
                Policy::open(self.domain(), &self.envelope(&row.ok_or_else(revoked)?)?)?
            }
            Mode::Remote | Mode::Local => {
                let policy = Policy::open(self.domain(), one_off)?;
                crate::reissue::require_unreplaced(tables, policy.signer()).map(|()| policy)?
            }
        };
        require!(policy.id() == receipt.grant, SwappedPolicy, "the VM was bound to another grant");
        Ok(policy)
    }

    fn pack(&self, policy: &Policy, found: &[(&SecretName, Vec<u8>)]) -> Result<Zeroizing<Vec<u8>>> {
        let (owner, network) = (&policy.terms().owner, &policy.terms().network);
        let item =
            |name: String, value: &[u8]| Item { name, value: Some(SecretBytes { secret: value.into() }) };
        let mut parcel = Parcel::default();
        for (name, sealed) in found {
            parcel.secrets.push(item(name.to_string(), &self.master.open(&place(owner, name), sealed)?));
        }
        if network.api.has_key_service() {
            let names = network.names.iter().map(|name| format!("name:{name}"));
            for scope in names.chain([format!("grant:{}", policy.id())]) {
                let key = self.master.sealing_key(owner, &scope);
                parcel.sealing_keys.push(item(scope, key.expose()));
            }
        }
        let packed = Zeroizing::new(parcel.encode_to_vec());
        let items = parcel.secrets.into_iter().chain(parcel.sealing_keys);
        items.flat_map(|item| item.value).for_each(|value| drop(Zeroizing::new(value.secret)));
        Ok(packed)
    }
}

fn place(owner: &Name, name: &SecretName) -> String {
    format!("secret {name} of owner {owner}")
}

//! The names under which VMs take channels. A name is its owner's: the VM's receipt says who that is.

use std::time::Duration;

use tcx_pki::{Name, Registration, Result, Role, Time, refusal, require};
use tcx_proto::deploy::{Holders, NameQuery, holders::Holder};
use tcx_transport::Session;

use crate::{Service, store::NameRow};

/// A VM registers again every ten seconds.
const LEASE: Duration = Duration::from_secs(30);
/// How far a registration's time may be from the service's.
const FRESH: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 6 << 10;
const MAX_HOLDERS: u32 = 16;
const MAX_LISTED: u32 = 512;

impl Service {
    pub(crate) fn register(&self, session: &Session, envelope: Vec<u8>) -> Result<()> {
        self.caller(session, Role::Host)?;
        require!(envelope.len() <= MAX_BYTES, Malformed, "a registration has at most {MAX_BYTES} bytes");
        let now = self.now();
        let vm = self.domain().open::<Registration>(&envelope, now)?.signer.key.id();
        self.transact(|tables| {
            let receipt = tables.receipt(vm)?.ok_or_else(|| refusal!(OutOfOrder, "the VM is not bound"))?;
            let (workload, registration) = self.domain().registered(&envelope, &receipt, now)?;
            workload.require_standing(&self.root_vm_list(tables, now)?, now)?;
            let Registration { name, addresses, unix_millis, .. } = registration;
            require!(
                (now.minus(FRESH)..=now.plus(FRESH)).contains(&Time(unix_millis / 1000)),
                ReplayedEvidence,
                "the registration is not of this minute: it was held back, or the VM's clock is wrong"
            );
            let expires = if addresses.is_empty() { Time(0) } else { now.plus(LEASE) };
            let row = NameRow {
                vm,
                name,
                owner: workload.receipt.owner,
                unix_millis,
                expires,
                registration: envelope,
            };
            // What is forgotten is too old to be played back, and has expired.
            tables.put_name(&row, now.minus(2 * FRESH + LEASE))
        })
    }

    pub(crate) fn look_up(&self, session: &Session, NameQuery { owner, name }: NameQuery) -> Result<Holders> {
        let owner: Name = owner.parse()?;
        let (name, most) = if name.is_empty() {
            let caller = &self.caller(session, Role::Owner)?.subject.name;
            require!(*caller == owner, WrongOwner, "only owner {owner} may list its names");
            (None, MAX_LISTED)
        } else {
            self.caller(session, Role::Host)?;
            (Some(name.parse::<Name>()?), MAX_HOLDERS)
        };
        let rows = self.transact(|tables| tables.names(&owner, name.as_ref(), self.now(), most))?;
        Ok(Holders {
            holders: rows
                .into_iter()
                .map(|(registration, receipt)| Holder { registration, receipt })
                .collect(),
        })
    }
}

//! New certificates for those who are members already, and the refusal of what has been replaced.

use tcx_pki::{Digest, Name, Peer, PublicKey, Result, Role, Token, encoding::fixed, require};
use tcx_proto::deploy::{Enrolment, ReissueRequest};
use tcx_transport::Session;

use crate::{
    Service, backup::require_confirmed, credentials::require_unrevoked, enrol::standing, store::Tables,
};

/// Each VM of the owner's is told all of them.
const MAX_RETIRED_KEYS: usize = 256;

impl Service {
    /// The gate before every other call. It does not ask the database about hosts and Root VMs that it knows.
    pub(crate) fn admit(&self, peer: &Peer) -> Result<()> {
        match peer.subject.role {
            Role::Host | Role::RootVm if self.authority().accepts(peer) => Ok(()),
            Role::Host | Role::RootVm | Role::Owner => {
                self.transact(|tables| self.require_unretired(tables, peer))
            }
            // No call is for them.
            _ => Ok(()),
        }
    }

    pub(crate) fn require_unretired(&self, tables: &dyn Tables, peer: &Peer) -> Result<()> {
        require_unreplaced(tables, peer)?;
        require_unrevoked(tables, peer)?;
        let cure = match peer.subject.role {
            _ if peer.scope.is_some() => "revoke it, and make another with `tcx credential create`",
            Role::Owner if !peer.subject.name.is_host_owner() => "run `tcx identity renew`",
            _ => "run `tcx-host renew` on the host, and restart its service",
        };
        require!(
            self.stored_authority(tables)?.accepts(peer),
            RetiredKey,
            "the certificate of {} comes from an intermediate that the domain has retired; {cure}",
            peer.subject.role
        );
        Ok(())
    }

    /// Makes `key` the owner's, even if it was retired, and retires the one that was on record.
    pub fn set_owner_key(&self, owner: &Name, key: Digest) -> Result<()> {
        self.transact(|tables| {
            let before = tables.owner_key(owner)?.filter(|before| *before != key);
            tables.put_owner(owner, key)?;
            tables.reinstate_key(owner, key)?;
            before.map(|before| tables.retire_key(owner, before, key)).transpose()?;
            self.audit(tables, "owner-key", "operator", format!("owner={owner} key={key}"))
        })
    }

    pub(crate) fn reissue(&self, session: &Session, request: ReissueRequest) -> Result<Enrolment> {
        let is_host = session.require(Role::Host).is_ok();
        let peer = self.caller(session, if is_host { Role::Host } else { Role::Owner })?;
        let (name, key) = (&peer.subject.name, PublicKey(fixed(&request.key, "the key")?));
        key.verify(Token::PROOF_KIND, &session.binding, &request.proof)?;
        let (old, new) = (peer.key.id(), key.id());
        require!(
            !name.is_host_owner() || is_host,
            WrongRole,
            "this is a host's identity; renew it with `tcx-host renew`"
        );
        require!(!is_host || old == new, WrongRole, "a host keeps its key; for another, enrol it again");
        let owner = if is_host { name.host_owner()? } else { name.clone() };

        self.transact(|tables| {
            let authority = self.stored_authority(tables)?;
            // A held domain may not know that this key was stolen and replaced.
            if old != new {
                require_confirmed(tables)?;
            }
            let recorded = tables.owner_key(&owner)?;
            // Its first answer may have been lost.
            let is_repeated = tables.successor(&owner, old)? == Some(new) && recorded == Some(new);
            // Whoever has an earlier intermediate can make a certificate, but not for the key that is on record.
            // A restored database has none for those who enrolled after its backup.
            let is_own = recorded.map_or_else(|| authority.has_issued(peer), |recorded| recorded == old);
            if !is_repeated {
                require_unreplaced(tables, peer)?;
                require!(
                    is_own,
                    RetiredKey,
                    "the domain has another key on record for {name}; use the latest identity, or if this is it, have the operator run `tcx-deploy owner set-key {owner} {old}`"
                );
                tables.put_owner(&owner, new)?;
                if old != new {
                    retire(tables, peer, key)?;
                }
            }
            if is_host {
                standing(tables.host(name)?)?;
            }
            let (member, retired) = (if is_host { "host" } else { "owner" }, format!(" retired={old}"));
            let detail = format!("{member} key={new}{}", if old == new { "" } else { &retired });
            self.audit(tables, "reissue", name, detail)?;
            authority.certify(&owner, is_host.then_some(name), key, self.now())
        })
    }
}

pub(crate) fn require_unreplaced(tables: &dyn Tables, peer: &Peer) -> Result<()> {
    require!(
        tables.successor(&peer.subject.name, peer.key.id())?.is_none(),
        RetiredKey,
        "this key of owner {} has been replaced; use the identity that `tcx identity rotate` wrote, or if that was cut short, run it again",
        peer.subject.name
    );
    Ok(())
}

fn retire(tables: &dyn Tables, old: &Peer, new: PublicKey) -> Result<()> {
    let (owner, retired) = (&old.subject.name, tables.retired_keys(&old.subject.name)?);
    require!(!retired.contains(&new.id()), RetiredKey, "that key has been retired already; make a new one");
    require!(
        retired.len() < MAX_RETIRED_KEYS,
        OverQuota,
        "owner {owner} has replaced its key {MAX_RETIRED_KEYS} times; enrol as another owner"
    );
    tables.retire_key(owner, old.key.id(), new.id())
}

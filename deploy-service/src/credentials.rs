//! An owner's limited credentials. One that is not on record, as after a restore, counts as revoked.

use tcx_layer::Manifest;
use tcx_pki::{
    Digest, Document, Name, Peer, Power, PublicKey, Result, Role, Scope, Subject, Time, Token, Validity,
    encoding::fixed,
    refusal, require,
    warrants::{Clearance, Inquiry},
};
use tcx_proto::{
    common::{Chain, Signed},
    deploy::{CredentialList, CredentialName, CredentialRequest, credential_list::Entry},
};
use tcx_transport::Session;

use crate::{
    Service,
    authority::{MEMBER_LIFETIME, lasting},
    backup::require_confirmed,
    store::{CredentialRow, Tables},
};

/// With the revoked ones.
const MAX_CREDENTIALS: usize = 4096;

impl Service {
    pub(crate) fn create_credential(&self, session: &Session, request: CredentialRequest) -> Result<Chain> {
        let caller = self.caller(session, Role::Owner)?;
        let owner = &caller.subject.name;
        let (scope, now) = (Scope::parse(&request.name, &request.powers)?, self.now());
        let key = PublicKey(fixed(&request.key, "the key")?);
        key.verify(Token::PROOF_KIND, &session.binding, &request.proof)?;
        let Validity { from, until } = lasting(now, MEMBER_LIFETIME);
        let expires = if request.expires == 0 { until } else { until.min(Time(request.expires)) };
        require!(now < expires, Malformed, "the credential would have expired already; give a later expiry");
        self.transact(|tables| {
            require_confirmed(tables)?;
            // Or else, after a restore, the credential's first grant would record its key as the owner's.
            if !tables.has_owner(owner)? {
                tables.put_owner(owner, caller.key.id())?;
            }
            let (known, name) = (tables.credentials(owner, None)?, &scope.name);
            require!(
                known.iter().all(|row| row.key != key.id() && (row.revoked || row.scope.name != *name)),
                NameTaken,
                "you have a credential {name} already; choose another name, or run `tcx credential revoke {name}`"
            );
            require!(
                known.len() < MAX_CREDENTIALS,
                OverQuota,
                "owner {owner} has had {MAX_CREDENTIALS} credentials; enrol as another owner"
            );
            let detail = format!("credential={name} allow={} key={} expires={expires}", scope.listed(), key.id());
            self.audit(tables, "credential", owner, detail)?;
            let (subject, validity) = (Subject::new(Role::Owner, owner.clone()), Validity { from, until: expires });
            let certificates = self.stored_authority(tables)?.owners.issue_within(&subject, Some(&scope), key, validity)?;
            tables.put_credential(owner, &CredentialRow { key: key.id(), scope, created: now, expires, revoked: false })?;
            Ok(Chain { certificates })
        })
    }

    pub(crate) fn list_credentials(&self, session: &Session) -> Result<CredentialList> {
        let owner = &self.caller(session, Role::Owner)?.subject.name;
        let entry = |CredentialRow { key, scope, created, expires, revoked }| Entry {
            name: scope.name.to_string(),
            powers: scope.listed(),
            key: key.to_string(),
            created: created.0,
            expires: expires.0,
            revoked,
        };
        let rows = self.transact(|tables| tables.credentials(owner, None))?;
        Ok(CredentialList { credentials: rows.into_iter().map(entry).collect() })
    }

    pub(crate) fn revoke_credential(
        &self,
        session: &Session,
        CredentialName { name }: CredentialName,
    ) -> Result<()> {
        let (owner, name) = (&self.caller(session, Role::Owner)?.subject.name, name.parse::<Name>()?);
        self.transact(|tables| {
            let mut named = tables.credentials(owner, None)?;
            named.retain(|row| row.scope.name == name);
            require!(
                !named.is_empty(),
                NotFound,
                "you have no credential {name}; `tcx credential ls` shows yours"
            );
            for row in named.into_iter().filter(|row| !row.revoked) {
                self.audit(
                    tables,
                    "credential-revoked",
                    owner,
                    format!("credential={name} key={}", row.key),
                )?;
                tables.put_credential(owner, &CredentialRow { revoked: true, ..row })?;
            }
            Ok(())
        })
    }

    /// For whoever is about to mount a sealed directory, as a grant will show only the image's own sealer.
    pub(crate) fn check_sealer(&self, session: &Session, manifest: &[u8]) -> Result<()> {
        let owner = &self.owner_with(session, Power::Seal)?.subject.name;
        let sealer = self.domain().open_undated::<Manifest>(manifest)?.signer;
        require!(sealer.subject.name == *owner, WrongOwner, "another owner sealed it; seal it yourself");
        self.transact(|tables| require_unrevoked(tables, &sealer))
    }

    /// Tells a VM that the credential which is calling it still stands.
    pub(crate) fn clear(&self, session: &Session, Signed { envelope }: Signed) -> Result<Signed> {
        self.caller(session, Role::Host)?;
        let inquiry = self.domain().open::<Inquiry>(&envelope, self.now())?;
        self.transact(|tables| {
            let receipt = self.receipt_in_standing(tables, &inquiry.signer, &envelope)?;
            let CredentialRow { scope: Scope { name, .. }, expires, .. } =
                unrevoked(tables, &receipt.owner, inquiry.key)?;
            require!(
                self.now() <= expires,
                ExpiredCertificate,
                "credential {name} expired at {expires}; make another"
            );
            if inquiry.is_first {
                let detail =
                    format!("vm={} grant={} credential={name}", inquiry.signer.key.id(), receipt.grant);
                self.audit(tables, "console", &receipt.owner, detail)?;
            }
            let clearance = Clearance { version: Clearance::VERSION, inquiry: inquiry.digest };
            Ok(Signed { envelope: self.authority().service.sign(&clearance)? })
        })
    }
}

/// An owner's own identity passes.
pub(crate) fn require_unrevoked(tables: &dyn Tables, peer: &Peer) -> Result<()> {
    peer.scope.iter().try_for_each(|_| unrevoked(tables, &peer.subject.name, peer.key.id()).map(drop))
}

fn unrevoked(tables: &dyn Tables, owner: &Name, key: Digest) -> Result<CredentialRow> {
    let cure = "make another with `tcx credential create`";
    let row = tables.credentials(owner, Some(key))?.pop();
    let row = row.ok_or_else(|| {
        refusal!(RevokedCredential, "owner {owner} has no such credential on record; {cure}")
    })?;
    require!(
        !row.revoked,
        RevokedCredential,
        "credential {} was revoked; its owner can {cure}",
        row.scope.name
    );
    Ok(row)
}

//! Certificates for the TLS ports of granted VMs, and whose their names are.

use std::time::Duration;

use tcx_pki::{Result, Role, refusal, require, statements::Mode, warrants::CertificateOrder};
use tcx_policy::Terms;
use tcx_proto::{
    common::{Chain, Signed},
    deploy::{AcmeChallenge, ServedName},
};
use tcx_transport::Session;

use crate::{
    Service,
    acme::{Acme, Wanted},
    authority::lasting,
    backup::require_confirmed,
    store::{ServedNameRow, Tables},
};

/// A port outlives the Deploy Service by at least a third of this.
const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// After a name's last grant or certificate, another owner may have it.
const CLAIM: Duration = Duration::from_secs(90 * 24 * 3600);

impl Service {
    /// A client that trusts only the certificate must not be led to another owner's VM, or to a host's.
    pub(crate) fn claim_names(
        &self,
        tables: &dyn Tables,
        Terms { owner, network, .. }: &Terms,
    ) -> Result<()> {
        network.tls.acme.then(|| self.acme()).transpose()?;
        for name in &network.tls.names {
            require!(
                !owner.is_host_owner(),
                WrongRole,
                "a host gets no certificate for {name}; enrol as an owner"
            );
            let known = tables.served_name(name)?.filter(|row| self.now() < row.expires);
            require!(
                known.as_ref().is_none_or(|row| row.owner == *owner),
                NameTaken,
                "another owner of this domain serves {name}; choose another name"
            );
            let (expires, challenge) = (self.now().plus(CLAIM), known.and_then(|row| row.challenge));
            tables.put_served_name(name, &ServedNameRow { owner: owner.clone(), expires, challenge })?;
        }
        Ok(())
    }

    pub(crate) fn certify_served(&self, session: &Session, Signed { envelope }: Signed) -> Result<Chain> {
        self.caller(session, Role::Host)?;
        let order = self.domain().open::<CertificateOrder>(&envelope, self.now())?;
        if let Some(answer) = self.acme.as_ref().and_then(|acme| acme.answer(order.digest)) {
            return answer.map(|certificates| Chain { certificates });
        }
        let wanted = self.transact(|tables| {
            require_confirmed(tables)?;
            let receipt = self.receipt_in_standing(tables, &order.signer, &envelope)?;
            require!(receipt.mode == Mode::Granted, NotGranted, "only a stored grant gives a certificate");
            let policy = self.policy_of(tables, &receipt, &[])?;
            let tls = &policy.terms().network.tls;
            require!(
                !tls.names.is_empty() && (tls.acme || !order.by_acme),
                NotGranted,
                "grant {} gives no such certificate (tls)",
                receipt.grant.short()
            );
            self.claim_names(tables, policy.terms())?;
            let names: Vec<_> = tls.names.iter().cloned().collect();
            let detail = format!(
                "vm={} owner={} grant={} names={} from={}",
                order.signer.key.id(),
                receipt.owner,
                receipt.grant,
                names.join(","),
                if order.by_acme { "acme" } else { "domain" }
            );
            self.audit(tables, "tls-order", &receipt.host, detail)?;
            Ok(Wanted { owner: receipt.owner, names, request: order.request.clone() })
        })?;
        if order.by_acme {
            return self.acme()?.begin(self.clone(), order.digest, wanted).map(|()| Chain::default());
        }
        let (Wanted { owner, names, request }, validity) = (wanted, lasting(self.now(), LIFETIME));
        Ok(Chain {
            certificates: self.authority().root_vms.issue_served(&request, (&owner, names), validity)?,
        })
    }

    pub(crate) fn acme_challenge(
        &self,
        session: &Session,
        ServedName { name }: ServedName,
    ) -> Result<AcmeChallenge> {
        self.caller(session, Role::Host)?;
        let found = self.transact(|tables| tables.served_name(&name))?.and_then(|row| row.challenge);
        let found =
            found.ok_or_else(|| refusal!(NotFound, "no ACME challenge is under way for this name"))?;
        Ok(AcmeChallenge { digest: found.0.into() })
    }

    fn acme(&self) -> Result<&std::sync::Arc<Acme>> {
        self.acme.as_ref().ok_or_else(|| {
            refusal!(
                Unsupported,
                "this domain has no ACME server; have its operator set acme.directory in deploy.toml, or leave `acme` out"
            )
        })
    }
}

//! Owners and hosts join by a token that works once, or for so many hosts.

use std::time::Duration;

use tcx_pki::{
    Digest, Name, PublicKey, Result, Role, Secret, Time, Token, encoding::fixed, refusal, require,
};
use tcx_proto::{
    deploy::{Announcement, EnrolRequest, Enrolment, HostList, host_list},
    required,
};
use tcx_transport::Session;

use crate::{
    Member, Service,
    operator::check_address,
    store::{FleetTokenRow, HostRow, Tables, TokenRow},
};

const CURE: &str = "ask the domain's operator for another";

impl Service {
    /// Only the token's digest is kept.
    pub fn token(&self, member: Member, name: Name, lifetime: Duration) -> Result<Token> {
        let secret: Secret = Secret::random();
        self.transact(|tables| {
            check_name(tables, member, &name)?;
            let expires = self.now().plus(lifetime);
            self.audit(tables, "token", "operator", format!("{member}={name} expires={expires}"))?;
            tables.put_token(Digest::of(secret.expose()), &TokenRow { member, name, expires })?;
            Ok(Token { domain: self.domain().id(), secret, address: crate::settings(tables)?.address })
        })
    }

    /// For `count` new hosts, each named `PREFIX.ITS-OWN`. The last token with this prefix stops working.
    pub fn fleet_token(&self, prefix: Name, count: u32, lifetime: Duration) -> Result<Token> {
        let secret: Secret = Secret::random();
        self.transact(|tables| {
            let expires = self.now().plus(lifetime);
            self.audit(
                tables,
                "token",
                "operator",
                format!("hosts={prefix}.* count={count} expires={expires}"),
            )?;
            let row = FleetTokenRow { prefix, remaining: count.into(), expires };
            tables.put_fleet_token(Digest::of(secret.expose()), &row)?;
            Ok(Token { domain: self.domain().id(), secret, address: crate::settings(tables)?.address })
        })
    }

    /// A refusal leaves the token unspent.
    pub(crate) fn enrol(&self, session: &Session, mut request: EnrolRequest) -> Result<Enrolment> {
        let secret: Secret = required(request.token.take(), "token")?.try_into()?;
        let key = PublicKey(fixed(&request.key, "the enrolling key")?);
        key.verify(Token::PROOF_KIND, &session.binding, &request.proof)?;

        self.transact(|tables| {
            let TokenRow { member, name, expires } =
                spend(tables, Digest::of(secret.expose()), &request, self.now())?;
            let now = self.now();
            require!(now < expires, BadToken, "the token expired at {expires}; {CURE}");
            check_name(tables, member, &name)?;

            let (owner, host) = match member {
                Member::Owner => {
                    require!(!request.as_host, BadToken, "this token is an owner's; use it with `tcx enrol`");
                    (name.clone(), None)
                }
                Member::Host => {
                    require!(
                        request.as_host,
                        BadToken,
                        "this token is a host's; use it with `tcx-host enrol`"
                    );
                    if tables.host(&name)?.is_none() {
                        tables.put_host(&HostRow {
                            name: name.clone(),
                            chip: None,
                            address: String::new(),
                            revoked: false,
                        })?;
                    }
                    (name.host_owner()?, Some(&name))
                }
            };
            tables.put_owner(&owner, key.id())?;
            self.audit(tables, "enrol", &name, format!("{member} key={}", key.id()))?;
            self.stored_authority(tables)?.certify(&owner, host, key, now)
        })
    }

    pub(crate) fn announce(&self, session: &Session, Announcement { address }: Announcement) -> Result<()> {
        let name = &self.caller(session, Role::Host)?.subject.name;
        if !address.is_empty() {
            check_address(&address)?;
        }
        self.transact(|tables| tables.put_host(&HostRow { address, ..standing(tables.host(name)?)? }))
    }

    pub(crate) fn reachable_hosts(&self, session: &Session) -> Result<HostList> {
        self.member(session, Role::Owner)?;
        let hosts = self.hosts()?.into_iter().filter(|host| !host.revoked && !host.address.is_empty());
        Ok(HostList {
            hosts: hosts
                .map(|host| host_list::Entry { name: host.name.to_string(), address: host.address })
                .collect(),
        })
    }
}

fn spend(tables: &dyn Tables, digest: Digest, request: &EnrolRequest, now: Time) -> Result<TokenRow> {
    if let Some(token) = tables.take_token(digest)? {
        return Ok(token);
    }
    let token = tables.fleet_token(digest)?;
    let mut token =
        token.ok_or_else(|| refusal!(BadToken, "the token has been used, or was never issued; {CURE}"))?;
    require!(request.as_host, BadToken, "this token is for hosts; use it with `tcx-host enrol`");
    require!(token.remaining > 0, BadToken, "the token has enrolled all the hosts that it was for; {CURE}");
    require!(
        !request.name.is_empty(),
        BadToken,
        "this token is for several hosts; give this one's name with `tcx-host enrol --name`"
    );
    // With a dot, it could pass for a host of a longer prefix.
    let name: Name = format!("{}.{}", token.prefix, request.name.replace('.', "-")).parse()?;
    require!(
        !tables.has_token_for(&name, now)?,
        NameTaken,
        "another token is for host {name}; give another --name"
    );
    // Whoever took a host's name would have its secrets and volumes in local mode.
    require!(
        tables.host(&name)?.is_none(),
        NameTaken,
        "host {name} is enrolled already; give another --name, or if this is that host, get a token with `tcx-deploy token host {name}`"
    );
    token.remaining -= 1;
    tables.put_fleet_token(digest, &token)?;
    Ok(TokenRow { member: Member::Host, name, expires: token.expires })
}

/// The host, if it is enrolled and not revoked.
pub(crate) fn standing(host: Option<HostRow>) -> Result<HostRow> {
    let host = host.ok_or_else(|| {
        refusal!(UnenrolledHost, "the host is not enrolled; get a token with `tcx-deploy token host NAME`, and run `tcx-host enrol`")
    })?;
    require!(
        !host.revoked,
        RevokedHost,
        "host {} was revoked by the domain's operator; use another host",
        host.name
    );
    Ok(host)
}

/// A host that has lost its identity may enrol again. An owner may not: its name is on what it
/// has signed, and its secret cannot be given back.
fn check_name(tables: &dyn Tables, member: Member, name: &Name) -> Result<()> {
    match member {
        Member::Owner => {
            require!(
                !name.is_host_owner(),
                NameTaken,
                "names that end in .host are for hosts in local mode; choose another"
            );
            require!(
                !tables.has_owner(name)?,
                NameTaken,
                "owner {name} is enrolled already; choose another name"
            );
        }
        Member::Host => {
            name.host_owner()?;
            tables.host(name)?.map(|host| standing(Some(host))).transpose()?;
        }
    }
    Ok(())
}

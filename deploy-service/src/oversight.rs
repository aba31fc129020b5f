//! What the domain has seen of its hosts, and each owner's part of the audit log.

use tcx_evidence::{GuestRole, Measurement};
use tcx_pki::{Name, Result, Role, require};
use tcx_proto::deploy::{
    AuditPage, AuditRequest, HostState, HostStates, HostStatesRequest, audit_page, host_state,
};
use tcx_transport::Session;

use crate::{
    Service,
    store::{Event, HostRow, HostStatus, ReferenceRow, Tables},
};

/// With the longest refusals, a page stays under gRPC's usual 4 MiB.
const HOSTS_PAGE: usize = 1000;
const AUDIT_PAGE_BYTES: usize = 1 << 20;

impl Service {
    /// In order of name.
    pub fn host_states(&self) -> Result<Vec<HostState>> {
        let (hosts, references) =
            self.transact(|tables| Ok((tables.host_statuses()?, tables.references()?)))?;
        Ok(hosts.into_iter().map(|(host, status)| self.describe(host, status, &references)).collect())
    }

    pub(crate) fn hosts_for_owner(
        &self,
        session: &Session,
        request: HostStatesRequest,
    ) -> Result<HostStates> {
        let owner = &self.caller(session, Role::Owner)?.subject.name;
        require!(
            !owner.is_host_owner(),
            WrongRole,
            "a host is not shown the others; ask as an enrolled owner"
        );
        let hosts = self.host_states()?.into_iter().filter(|host| host.name > request.after);
        Ok(HostStates { hosts: hosts.take(HOSTS_PAGE).collect() })
    }

    pub(crate) fn audit_for_owner(
        &self,
        session: &Session,
        AuditRequest { after }: AuditRequest,
    ) -> Result<AuditPage> {
        let owner = &self.caller(session, Role::Owner)?.subject.name;
        let (mut page, mut bytes) = (AuditPage { events: Vec::new(), last: after }, 0);
        for (number, event) in self.events(after)? {
            if is_about(&event, owner) {
                let Event { time, kind, actor, detail } = event;
                bytes += detail.len();
                page.events.push(audit_page::Event { number, time: time.to_string(), kind, actor, detail });
            }
            page.last = number;
            if bytes > AUDIT_PAGE_BYTES {
                break;
            }
        }
        Ok(page)
    }

    fn describe(&self, host: HostRow, status: HostStatus, references: &[ReferenceRow]) -> HostState {
        let release = |role: GuestRole, measurement: Measurement| {
            let row = references
                .iter()
                .rfind(|row| (row.reference.role, row.reference.measurement) == (role, measurement));
            row.map_or_else(|| "removed".into(), |row| row.release.clone())
        };
        let state = match &status.root_vm {
            _ if host.revoked => "revoked",
            None => "enrolled",
            Some(root_vm) if root_vm.expires < self.now() => "expired",
            Some(_) => "attested",
        };
        HostState {
            name: host.name.to_string(),
            state: state.into(),
            chip: host.chip,
            address: Some(host.address).filter(|address| !address.is_empty()),
            root_vm: status.root_vm.map(|root_vm| host_state::RootVm {
                platform: root_vm.platform.to_string(),
                release: release(GuestRole::RootVm, root_vm.measurement),
                firmware: root_vm.firmware,
                attested: root_vm.time.to_string(),
                expires: root_vm.expires.to_string(),
            }),
            agent_release: status.agent.map(|measurement| release(GuestRole::Agent, measurement)),
            last_refusal: status.refusal.map(|refusal| host_state::Refusal {
                time: refusal.time.to_string(),
                code: refusal.code.to_string(),
                message: refusal.message,
            }),
        }
    }
}

pub(crate) fn note_host(
    tables: &dyn Tables,
    name: &Name,
    change: impl FnOnce(&mut HostStatus),
) -> Result<()> {
    let before = tables.host_status(name)?;
    let mut status = before.clone();
    change(&mut status);
    if status == before { Ok(()) } else { tables.put_host_status(name, &status) }
}

/// A host may have an owner's name, and a refusal may quote anything, so it goes by the kind.
fn is_about(Event { kind, actor, detail, .. }: &Event, owner: &Name) -> bool {
    let named = || detail.split(' ').find_map(|word| word.strip_prefix("owner="));
    match kind.as_str() {
        "grant" | "renew" | "revoke" | "secret-set" | "secret-removed" | "credential"
        | "credential-revoked" | "console" => actor == owner.as_str(),
        "enrol" | "reissue" => actor == owner.as_str() && detail.starts_with("owner "),
        "bind" | "deliver" | "owner-key" | "tls-order" => named() == Some(owner.as_str()),
        // What came between a backup and its restore is missing from everyone's log.
        "restore" => true,
        _ => kind.starts_with("volume-") && named() == Some(owner.as_str()),
    }
}

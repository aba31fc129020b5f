//! What an owner may read of its domain: the hosts, and its own part of the audit log.

use tcx_pki::Result;
use tcx_proto::deploy::{AuditRequest, HostState, HostStatesRequest, audit_page::Event};
use tcx_transport::ask;

use crate::deploy::{Deploy, WHO};

impl Deploy {
    /// In order of name.
    pub async fn host_states(&self) -> Result<Vec<HostState>> {
        let mut hosts = Vec::<HostState>::new();
        loop {
            let after = hosts.last().map(|host| host.name.clone()).unwrap_or_default();
            let page = ask(WHO, self.oversight.clone().hosts(HostStatesRequest { after })).await?.hosts;
            if page.is_empty() {
                return Ok(hosts);
            }
            hosts.extend(page);
        }
    }

    /// The next of the events after the one numbered `after`, which is moved on. None means the end.
    pub async fn events(&self, after: &mut u64) -> Result<Vec<Event>> {
        loop {
            let page = ask(WHO, self.oversight.clone().audit(AuditRequest { after: *after })).await?;
            if std::mem::replace(after, page.last) == page.last || !page.events.is_empty() {
                return Ok(page.events);
            }
        }
    }
}

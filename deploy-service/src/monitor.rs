//! The service's readiness and metrics.

use tcx_daemon::{metrics::Page, monitor::Monitored};
use tcx_pki::Result;

use crate::{Service, backup::require_confirmed};

impl Monitored for Service {
    fn readiness(&self) -> Result<()> {
        self.transact(require_confirmed)
    }

    fn metrics(&self) -> Result<Page> {
        let mut page = Page::new("tcx_deploy");
        page.counters("calls", "Calls that this replica has answered, by their refusal's code", &self.calls);
        let own = self.authority().validity()?;
        page.gauge("certificate_expiry_seconds", "When the service's certificate ends", own.until.0);

        // The counters say most when the database is away.
        let stored =
            self.transact(|tables| tables.host_statuses()).and_then(|hosts| Ok((hosts, self.held()?)));
        page.gauge("database_up", "Whether the database answers", stored.is_ok().into());
        let Ok((hosts, held)) = stored else { return Ok(page) };
        page.gauge("held", "Whether a restore is waiting to be confirmed", held.is_some().into());
        let count = |revoked| hosts.iter().filter(|(host, _)| host.revoked == revoked).count() as u64;
        let states = [("enrolled", count(false)), ("revoked", count(true))];
        page.gauges(
            "hosts",
            "The domain's hosts",
            states.map(|(state, count)| (vec![("state", state.into())], count)),
        );
        let expiries = hosts.iter().filter(|(host, _)| !host.revoked).filter_map(|(host, status)| {
            Some((vec![("host", host.name.to_string())], status.root_vm.as_ref()?.expires.0))
        });
        page.gauges(
            "root_vm_certificate_expiry_seconds",
            "When each host's Root VM's certificate ends",
            expiries,
        );
        Ok(page)
    }
}

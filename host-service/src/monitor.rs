//! The service's readiness and metrics.

use std::time::Duration;

use tcx_daemon::{
    metrics::{Counters, Page, Timings, outcome},
    monitor::Monitored,
};
use tcx_pki::{Result, Role};
use tcx_proto::host::{Start, pool::Class};

use crate::{api::Parts, domains::Membership, starts::total, vm::Guest};

/// A remote owner names its own phases, and must not make a series of each.
const PHASES: [&str; 13] = [
    "prepare", "acquire", "launch", "boot", "attest", "image", "attach", "bind", "writable", "create",
    "engine", "network", "start",
];

#[derive(Default)]
pub struct Metrics {
    starts: Timings,
    phases: Timings,
    acquisitions: Counters,
    attestations: Counters,
}

impl Metrics {
    pub fn started(&self, start: &Start) {
        let kind = || ("kind", if start.is_warm { "warm" } else { "cold" }.to_owned());
        self.starts.observe(vec![kind()], Duration::from_micros(total(&start.phases)));
        for phase in start.phases.iter().filter(|phase| PHASES.contains(&&*phase.name)) {
            self.phases.observe(
                vec![kind(), ("phase", phase.name.clone())],
                Duration::from_micros(phase.microseconds),
            );
        }
    }

    pub fn acquired<T>(&self, result: &Result<T>) {
        self.acquisitions.count(vec![outcome(result)]);
    }

    pub fn attested(&self, guest: Guest, result: &Result<()>) {
        self.attestations.count(vec![("guest", guest.name().into()), outcome(result)]);
    }
}

impl Monitored for Parts {
    fn readiness(&self) -> Result<()> {
        self.host.domains.readiness()
    }

    fn metrics(&self) -> Result<Page> {
        let (mut page, host) = (Page::new("tcx_host"), &self.host);
        let Metrics { starts, phases, acquisitions, attestations } = &host.metrics;
        page.timings("start_seconds", "Whole starts", starts);
        page.timings("start_phase_seconds", "The phases of starts", phases);
        page.counters("acquisitions", "Requests for a VM, by their refusal's code", acquisitions);
        page.counters("attestations", "Guests' attempts to be certified, on their own word", attestations);
        page.gauge(
            "vms",
            "Container VMs that are running, without the pool's",
            self.fleet.list().len() as u64,
        );
        let (first, is_attested) =
            (host.domains.first(), |domain: &Membership| domain.root_vm.readiness().is_ok().into());
        page.gauge("root_vm_attested", "Whether the first domain's Root VM is attested", is_attested(first));
        page.gauges(
            "domain_attested",
            "Whether each domain's Root VM is attested",
            host.domains
                .all()
                .iter()
                .map(|domain| (vec![("domain", domain.id().short())], is_attested(domain))),
        );
        let classes = self.fleet.pool.describe().classes;
        let each = |count: fn(&Class) -> u32| {
            classes.iter().map(move |class| {
                (
                    vec![("memory_mib", class.memory_mib.to_string()), ("vcpus", class.vcpus.to_string())],
                    count(class).into(),
                )
            })
        };
        page.gauges("pool_vms_wanted", "The size of each class of the pool", each(|class| class.wanted));
        page.gauges(
            "pool_vms_ready",
            "The VMs of each class that a start could take",
            each(|class| class.ready),
        );
        let own = first.credential.domain.verify_undated(&first.credential.chain, Role::Host)?;
        page.gauge("certificate_expiry_seconds", "When the host's certificate ends", own.validity.until.0);
        Ok(page)
    }
}

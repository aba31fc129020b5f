//! What `--dry-run` prints.

use std::io::{self, Write};

use tcx_deploy::Effect;
use tcx_pki::Name;

pub fn show(effects: &[(Name, Effect)], out: &mut impl Write) -> io::Result<()> {
    for (host, effect) in effects {
        match effect {
            Effect::StillAccepted => {}
            Effect::Accepted => writeln!(out, "host {host}\twould be accepted")?,
            Effect::Refused(why) => writeln!(out, "host {host}\twould be refused\t{why}")?,
            Effect::StillRefused(why) => writeln!(out, "host {host}\twould stay refused\t{why}")?,
            Effect::Unknown => writeln!(
                out,
                "host {host}\tunknown\tno evidence is kept before its Root VM's next attestation"
            )?,
        }
    }
    let count = |is: fn(&Effect) -> bool| effects.iter().filter(|(_, effect)| is(effect)).count();
    writeln!(
        out,
        "Nothing was changed. Hosts: {} newly refused, {} newly accepted, {} still accepted.",
        count(|effect| matches!(effect, Effect::Refused(_))),
        count(|effect| *effect == Effect::Accepted),
        count(|effect| *effect == Effect::StillAccepted)
    )
}

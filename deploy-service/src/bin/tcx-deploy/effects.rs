//! What `--dry-run` prints.

use std::io::{self, Write};

use serde_json::{Value, json};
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

pub fn as_json(effects: &[(Name, Effect)]) -> Value {
    let one = |(host, effect): &(Name, Effect)| {
        let (effect, reason) = match effect {
            Effect::StillAccepted => ("still-accepted", None),
            Effect::Accepted => ("accepted", None),
            Effect::Refused(why) => ("refused", Some(why.to_string())),
            Effect::StillRefused(why) => ("still-refused", Some(why.to_string())),
            Effect::Unknown => ("unknown", None),
        };
        json!({"name": host, "effect": effect, "reason": reason})
    };
    effects.iter().map(one).collect()
}

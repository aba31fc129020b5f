//! One VM at a time has a volume.
//!
//! ```text
//! new, clean ─ take ─► held ─ begin ─► dirty ─ release, closed ─► clean
//!      ▲                 │               └─ silence ─► crashed ─ the owner or the grant accepts ─► take
//!      └──── release ────┘
//! ```

use tcx_pki::{
    Digest, Document, Result, Role, random, refusal, require,
    statements::Receipt,
    volume::{State, Step, VolumeNote, VolumeOrder},
};
use tcx_proto::deploy::{Delivery, DeliveryRequest};
use tcx_transport::Session;

use super::{find, place};
use crate::{
    Service,
    backup::require_confirmed,
    store::{Tables, VolumeRecord, VolumeRow},
};

impl Service {
    pub(crate) fn use_volume(&self, session: &Session, request: DeliveryRequest) -> Result<Delivery> {
        self.caller(session, Role::Host)?;
        let order = self.domain().open::<VolumeOrder>(&request.order, self.now())?;
        self.transact(|tables| {
            require_confirmed(tables)?;
            // A restore has forgotten its bind. With this code, the VM stops writing.
            require!(
                order.step == Step::Take || tables.receipt(order.signer.key.id())?.is_some(),
                VolumeInUse,
                "volume {} has been taken from this VM",
                order.volume
            );
            let receipt = self.receipt_in_standing(tables, &order.signer, &request.order)?;
            let (mut row, mut parcel) = (find(tables, &receipt.owner, &order.volume)?, Vec::new());
            if order.step == Step::Take {
                self.take(tables, &mut row, &receipt, &request.grant)?;
                let key = self.master.open(&place(&row.owner, &row.record), &row.key)?;
                parcel = receipt.vm.encryption.seal(VolumeNote::CONTEXT, &key)?;
            } else {
                self.go_on(tables, &mut row, &receipt, order.step)?;
            }
            tables.put_volume(&row)?;
            let VolumeRecord { id, bytes, state, is_accepted, turn, .. } = row.record;
            let note = VolumeNote {
                version: VolumeNote::VERSION,
                vm: order.signer.key.id(),
                nonce: order.nonce,
                id,
                turn,
                bytes,
                expected: if is_accepted { State::Dirty } else { state },
                key: Digest::of(&parcel),
            };
            Ok(Delivery { note: self.authority().service.sign(&note)?, parcel })
        })
    }

    fn take(
        &self,
        tables: &dyn Tables,
        row: &mut VolumeRow,
        receipt: &Receipt,
        one_off: &[u8],
    ) -> Result<()> {
        let (policy, name, vm) =
            (self.policy_of(tables, receipt, one_off)?, &row.name, receipt.vm.signing.id());
        let mount = policy.terms().mount_of(name);
        let mount = mount
            .ok_or_else(|| refusal!(NotGranted, "grant {} has no volume {name}", policy.id().short()))?;
        if row.record.holder != Some(vm) {
            self.require_idle(row)?;
        }
        require!(
            row.record.state != State::Dirty || row.record.is_accepted || mount.accepts_rollback,
            BadVolume,
            "volume {name} was not closed cleanly, so its host could show an older copy; to open it all the same, run `tcx volume accept-rollback {name}`"
        );
        // Even for the same VM, whose release of an earlier turn the host may be holding back.
        (row.record.turn, row.record.has_begun) = (u64::from_be_bytes(random()), false);
        (row.record.holder, row.record.heard) = (Some(vm), self.now());
        self.note_volume(
            tables,
            "volume-taken",
            &receipt.host,
            row,
            &format!(" vm={vm} grant={}", receipt.grant),
        )
    }

    fn go_on(&self, tables: &dyn Tables, row: &mut VolumeRow, receipt: &Receipt, step: Step) -> Result<()> {
        let (record, vm) = (&mut row.record, receipt.vm.signing.id());
        let holds = |turn| (record.holder, record.turn) == (Some(vm), turn);
        let (event, more) = match step {
            Step::Renew { turn } if holds(turn) => {
                record.heard = self.now();
                return Ok(());
            }
            Step::Begin { turn, .. } if holds(turn) && record.has_begun => return Ok(()),
            Step::Begin { turn, bytes } if holds(turn) => {
                require!(
                    bytes <= record.bytes,
                    OutOfOrder,
                    "it was resized meanwhile; start its container again"
                );
                (record.least_bytes, record.has_begun) = (bytes, true);
                let rollback = match record.state {
                    _ if record.is_accepted => "accepted-by-owner",
                    State::Dirty => "accepted-by-grant",
                    State::New | State::Clean(_) => "none",
                };
                (record.state, record.is_accepted) = (State::Dirty, false);
                (record.heard, record.host) = (self.now(), Some(receipt.host.clone()));
                ("volume-opened", format!("rollback={rollback}"))
            }
            Step::Release { turn, closed } if holds(turn) => {
                (record.state, record.holder) = (closed.map_or(record.state, State::Clean), None);
                ("volume-released", format!("clean={}", record.state != State::Dirty))
            }
            // Its first answer was lost.
            Step::Release { turn, closed }
                if turn == record.turn
                    && closed.is_none_or(|closed| record.state == State::Clean(closed)) =>
            {
                return Ok(());
            }
            _ => return Err(refusal!(VolumeInUse, "volume {} has been taken from this VM", row.name)),
        };
        self.note_volume(tables, event, &receipt.host, row, &format!(" vm={vm} {more}"))
    }
}

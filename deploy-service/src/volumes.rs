//! What an owner does to its persistent volumes.

mod turns;

use tcx_layer::volume::check_size;
use tcx_pki::{
    Digest, Name, Peer, Power, Result, Role, Secret, Time, random, refusal, require,
    volume::{LEASE, State},
};
use tcx_proto::deploy::{Volume, VolumeList, VolumeSize, volume::Condition};
use tcx_transport::Session;

use crate::{
    Service,
    store::{Tables, VolumeRecord, VolumeRow},
};

const MAX_VOLUMES: usize = 4096;

impl Service {
    pub(crate) fn create_volume(
        &self,
        session: &Session,
        VolumeSize { name, bytes }: VolumeSize,
    ) -> Result<Volume> {
        let caller = self.owner_with(session, Power::Grant)?;
        let (owner, name) = (caller.subject.name.clone(), name.parse()?);
        check_size(bytes)?;
        self.transact(|tables| {
            require!(
                tables.volumes(&owner, Some(&name))?.is_empty(),
                NameTaken,
                "you have a volume {name} already; `tcx volume resize` makes it larger"
            );
            require!(
                tables.volumes(&owner, None)?.len() < MAX_VOLUMES,
                OverQuota,
                "you have {MAX_VOLUMES} volumes; remove some with `tcx volume rm`"
            );
            let record = VolumeRecord {
                id: Digest(random()),
                bytes,
                state: State::New,
                is_accepted: false,
                least_bytes: 0,
                turn: 0,
                has_begun: false,
                holder: None,
                heard: Time(0),
                host: None,
            };
            let key = self.master.seal(&place(&owner, &record), <Secret>::random().expose());
            let row = VolumeRow { owner, name, key, record };
            tables.put_volume(&row)?;
            self.note_volume(tables, "volume-created", &row.owner, &row, &caller.via())
                .map(|()| self.listed(&row))
        })
    }

    pub(crate) fn list_volumes(&self, session: &Session) -> Result<VolumeList> {
        let owner = &self.owner_with(session, Power::Grant)?.subject.name;
        let rows = self.transact(|tables| tables.volumes(owner, None))?;
        Ok(VolumeList { volumes: rows.iter().map(|row| self.listed(row)).collect() })
    }

    pub(crate) fn resize_volume(
        &self,
        session: &Session,
        VolumeSize { name, bytes }: VolumeSize,
    ) -> Result<Volume> {
        check_size(bytes)?;
        self.change_volume(self.owner_with(session, Power::Grant)?, &name, "volume-resized", |tables, row| {
            require!(
                bytes >= row.record.least_bytes,
                Unsupported,
                "volume {name} has been opened with {} MiB, and cannot shrink; export it, and import that into a smaller one",
                row.record.least_bytes >> 20
            );
            row.record.bytes = bytes;
            tables.put_volume(row)
        })
    }

    pub(crate) fn accept_rollback(&self, session: &Session, name: &str) -> Result<Volume> {
        self.change_volume(
            self.caller(session, Role::Owner)?,
            name,
            "volume-rollback-accepted",
            |tables, row| {
                self.require_idle(row)?;
                require!(
                    row.record.state != State::New,
                    OutOfOrder,
                    "volume {name} has never been used, so it has no older state"
                );
                (row.record.is_accepted, row.record.holder) = (true, None);
                tables.put_volume(row)
            },
        )
    }

    /// Its key goes, so no copy of it opens again.
    pub(crate) fn remove_volume(&self, session: &Session, name: &str) -> Result<Volume> {
        self.change_volume(self.caller(session, Role::Owner)?, name, "volume-removed", |tables, row| {
            self.require_idle(row)?;
            tables.remove_volume(&row.owner, &row.name)
        })
    }

    fn change_volume(
        &self,
        caller: &Peer,
        name: &str,
        event: &str,
        change: impl FnOnce(&dyn Tables, &mut VolumeRow) -> Result<()>,
    ) -> Result<Volume> {
        let (owner, name) = (&caller.subject.name, name.parse()?);
        self.transact(|tables| {
            let mut row = find(tables, owner, &name)?;
            change(tables, &mut row)?;
            self.note_volume(tables, event, owner, &row, &caller.via()).map(|()| self.listed(&row))
        })
    }

    fn note_volume(
        &self,
        tables: &dyn Tables,
        event: &str,
        actor: &Name,
        row: &VolumeRow,
        more: &str,
    ) -> Result<()> {
        let VolumeRow { owner, name, record: VolumeRecord { id, bytes, .. }, .. } = row;
        self.audit(
            tables,
            event,
            actor,
            format!("owner={owner} volume={name} id={} bytes={bytes}{more}", id.short()),
        )
    }

    fn is_held(&self, record: &VolumeRecord) -> bool {
        record.holder.is_some() && self.now() <= record.heard.plus(LEASE)
    }

    fn require_idle(&self, VolumeRow { name, record, .. }: &VolumeRow) -> Result<()> {
        require!(
            !self.is_held(record),
            VolumeInUse,
            "a VM has volume {name} open; stop its container, or if that has crashed, wait {} s",
            LEASE.as_secs()
        );
        Ok(())
    }

    fn listed(&self, VolumeRow { name, record, .. }: &VolumeRow) -> Volume {
        let condition = match record.state {
            _ if self.is_held(record) => Condition::Open,
            _ if record.is_accepted => Condition::Accepted,
            State::New => Condition::New,
            State::Clean(_) => Condition::Closed,
            State::Dirty => Condition::Crashed,
        };
        Volume {
            name: name.to_string(),
            id: record.id.to_string(),
            bytes: record.bytes,
            condition: condition.into(),
            host: record.host.as_ref().map(Name::to_string).unwrap_or_default(),
        }
    }
}

fn find(tables: &dyn Tables, owner: &Name, name: &Name) -> Result<VolumeRow> {
    tables.volumes(owner, Some(name))?.pop().ok_or_else(|| {
        let home = if owner.is_host_owner() { "--home STATE_DIR/identity " } else { "" };
        refusal!(NotFound, "owner {owner} has no volume {name}; `tcx {home}volume ls` lists those that `tcx {home}volume create` has made")
    })
}

fn place(owner: &Name, record: &VolumeRecord) -> String {
    format!("key of volume {} of owner {owner}", record.id)
}

//! Backups, and the hold on a domain that was restored from one. `docs/formats.md` has the file.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
    sync::Arc,
};

use ring::digest::{Context, SHA256};
use tcx_pki::{Refusal, Result, Time, random, refusal, require, volume::State};
use tempfile::NamedTempFile;

use crate::{
    Clock, MasterKey, Service,
    store::{self, Event, Restore, Sqlite, Store, Tables},
};

const MAGIC: &[u8] = b"tcx-backup-1\n";
const HEADER: usize = MAGIC.len() + size_of::<u64>();
const PLACE: &str = "backup";
/// A nonce, an encrypted digest and its tag.
const SEAL: usize = 12 + 32 + 16;

impl Service {
    /// Writes one moment of the domain to a new file, and keeps no other call waiting.
    pub fn back_up(&self, path: &Path) -> Result<()> {
        let unwritable = |e: io::Error| refusal!(Internal, "cannot write {}: {e}", path.display());
        require!(
            !path.exists(),
            NameTaken,
            "{} exists, and is never replaced; name a new file",
            path.display()
        );
        let directory = crate::directory_of(path);
        let scratch = tempfile::tempdir_in(directory).map_err(unwritable)?;
        let (database, time) = (scratch.path().join("database"), self.now());
        let copy = Sqlite::create(&database)?;
        self.store.snapshot(&mut |from| store::transact(&copy, |to| store::copy(from, to)))?;
        copy.close()?;

        let write = || {
            let (mut file, header) =
                (NamedTempFile::new_in(directory)?, [MAGIC, &time.0.to_be_bytes()].concat());
            file.write_all(&header)?;
            let digest = hashed_copy(&header, File::open(&database)?, &mut file)?;
            file.write_all(&self.master.seal(PLACE, &digest))?;
            file.as_file().sync_all()?;
            file.persist_noclobber(path)?;
            File::open(directory)?.sync_all()
        };
        write().map_err(unwritable)?;
        self.transact(|tables| self.audit(tables, "backup", "operator", format!("of={time}")))
    }

    /// Fills an empty store from a backup, by way of a file in `scratch`. The domain is then held.
    pub fn restore(
        store: Arc<dyn Store>,
        master: MasterKey,
        clock: Clock,
        backup: &Path,
        scratch: &Path,
    ) -> Result<Self> {
        let scratch = tempfile::tempdir_in(scratch)
            .map_err(|e| refusal!(Internal, "cannot write in {}: {e}", scratch.display()))?;
        let database = scratch.path().join("database");
        let backed_up = unpack(backup, &master, &database).map_err(|e| e.context(backup.display()))?;
        let (copy, restored) = (Sqlite::open(&database)?, Time::from(clock()));
        store::transact(&*store, |to| {
            crate::require_empty(to)?;
            store::transact(&copy, |from| store::copy(from, to))?;
            doubt_volumes(to)?;
            to.put_restore(&Restore { backed_up, restored, is_confirmed: false })?;
            let (kind, actor, detail) = ("restore".into(), "operator".into(), format!("of={backed_up}"));
            to.append(&Event { time: restored, kind, actor, detail })
        })?;
        Self::open(store, master, clock)
    }

    /// When the backup was made, if the domain is held.
    pub fn held(&self) -> Result<Option<Time>> {
        Ok(self.transact(unconfirmed)?.map(|restore| restore.backed_up))
    }

    /// Ends the hold.
    pub fn confirm_restore(&self) -> Result<()> {
        self.transact(|tables| {
            let restore = unconfirmed(tables)?.ok_or_else(|| {
                refusal!(OutOfOrder, "no restore is waiting to be confirmed; the domain is in service")
            })?;
            tables.put_restore(&Restore { is_confirmed: true, ..restore })?;
            self.audit(tables, "restore-confirm", "operator", format!("of={}", restore.backed_up))
        })
    }
}

/// Before anything that releases a key, or vouches for a host.
pub(crate) fn require_confirmed(tables: &dyn Tables) -> Result<()> {
    unconfirmed(tables)?.map_or(Ok(()), |Restore { backed_up, .. }| {
        Err(refusal!(
            Unavailable,
            "the domain was restored from a backup of {backed_up}, and is held until its operator has repeated later revocations and run `tcx-deploy confirm-restore`"
        ))
    })
}

fn unconfirmed(tables: &dyn Tables) -> Result<Option<Restore>> {
    Ok(tables.restore()?.filter(|restore| !restore.is_confirmed))
}

/// Any may have been written since, and its host could then pass off the copy that the backup knows.
fn doubt_volumes(tables: &dyn Tables) -> Result<()> {
    for owner in tables.volume_owners()? {
        for mut row in tables.volumes(&owner, None)? {
            (row.record.state, row.record.is_accepted) = (State::Dirty, false);
            // The host could play back the close of the turn that was under way.
            (row.record.holder, row.record.has_begun) = (None, false);
            row.record.turn = u64::from_be_bytes(random());
            tables.put_volume(&row)?;
        }
    }
    Ok(())
}

/// Gives its time. SQLite reads nothing of it before this has passed.
fn unpack(backup: &Path, master: &MasterKey, database: &Path) -> Result<Time> {
    let failed = |e: io::Error| -> Refusal { refusal!(NotFound, "cannot unpack it: {e}") };
    let mut file = File::open(backup).map_err(failed)?;
    let length = file.metadata().map_err(failed)?.len().checked_sub((HEADER + SEAL) as u64);
    let (mut header, mut seal) = ([0; HEADER], [0; SEAL]);
    let length = length.filter(|_| file.read_exact(&mut header).is_ok() && header.starts_with(MAGIC));
    let length = length.ok_or_else(|| {
        refusal!(Malformed, "it is no backup that this release reads; give a file of `tcx-deploy backup`")
    })?;
    let digest =
        File::create(database).and_then(|mut out| hashed_copy(&header, (&file).take(length), &mut out));
    let digest = digest.and_then(|digest| file.read_exact(&mut seal).map(|()| digest)).map_err(failed)?;
    require!(
        master.open(PLACE, &seal).is_ok_and(|sealed| *sealed == digest),
        BadSignature,
        "it was changed or cut short, or this is another domain's master key; use another copy of either"
    );
    Ok(Time(header.last_chunk().copied().map_or(0, u64::from_be_bytes)))
}

/// Gives the digest of `header` and of what it copied.
fn hashed_copy(header: &[u8], mut from: impl Read, to: &mut impl Write) -> io::Result<Vec<u8>> {
    let (mut digest, mut buffer) = (Context::new(&SHA256), vec![0; 1 << 16]);
    digest.update(header);
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(digest.finish().as_ref().into());
        }
        digest.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
    }
}

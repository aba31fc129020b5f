//! The root key's move out of the database, and the replacement of the intermediates.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Arc, PoisonError},
};

use tcx_pki::{Result, SigningKey, Validity, refusal, require};

use crate::{
    Service,
    authority::{Authority, Earlier},
    key_file::ROOT,
    store::{Event, Tables},
};

/// Ends the event of a Root VM whose host still shows a certificate from an earlier intermediate.
pub(crate) const NOT_RENEWED: &str = " host-certificate=earlier";

/// How the domain's certificate authority stands.
#[non_exhaustive]
pub struct AuthorityState {
    pub has_root_key: bool,
    /// Of the intermediates that are in use.
    pub validity: Validity,
    /// Unless earlier intermediates are retired: the members that may still depend on them, as `owner NAME` or `host NAME`.
    pub behind: Option<Vec<String>>,
}

impl Service {
    pub fn authority_state(&self) -> Result<AuthorityState> {
        self.transact(|tables| {
            let authority = self.stored_authority(tables)?;
            Ok(AuthorityState {
                has_root_key: authority.root.is_some(),
                validity: authority.validity()?,
                behind: authority.earlier.as_ref().map(|earlier| behind(tables, earlier)).transpose()?,
            })
        })
    }

    /// Moves the root key from the database to a new file.
    pub fn take_root_key(&self, path: &Path) -> Result<()> {
        self.change_authority("ca-export", |_, authority| {
            let mut authority = authority.clone();
            export(&mut authority, path).map(|()| authority)
        })
    }

    /// Replaces the service's key and the three CAs. What the old ones issued passes until they are retired.
    pub fn rotate_intermediates(&self, root_key: Option<&Path>) -> Result<()> {
        let given = root_key.map(|path| ROOT.read(path).map(SigningKey::from_seed)).transpose()?;
        self.change_authority("ca-rotate", |tables, authority| {
            let root = given.or_else(|| authority.root.clone()).ok_or_else(|| {
                refusal!(
                    NotFound,
                    "the root key is kept offline; fetch it, and name its file with --root-key"
                )
            })?;
            require!(
                self.domain().has_key(root.public()),
                WrongDomain,
                "that is another domain's root key; name this one's"
            );
            authority.rotated(root, self.now(), tables.last_event()?)
        })
    }

    /// Refuses what earlier intermediates issued. Unless it is forced, every member must have renewed.
    pub fn retire_intermediates(&self, is_forced: bool) -> Result<()> {
        self.change_authority("ca-retire", |tables, authority| {
            let earlier = authority.earlier.as_ref().ok_or_else(|| {
                refusal!(NotFound, "there are no earlier intermediates; `tcx-deploy ca rotate` comes first")
            })?;
            let behind = behind(tables, earlier)?;
            require!(
                is_forced || behind.is_empty(),
                OutOfOrder,
                "these have not renewed since the rotation: {}; wait for them, or with --force shut them out until they do",
                behind.join(", ")
            );
            Ok(Authority { earlier: None, ..authority.clone() })
        })
    }

    fn change_authority(
        &self,
        event: &str,
        change: impl FnOnce(&dyn Tables, &Authority) -> Result<Authority>,
    ) -> Result<()> {
        self.transact(|tables| {
            let before = self.stored_authority(tables)?;
            self.audit(tables, event, "operator", String::new())?;
            let mut settings = crate::settings(tables)?;
            settings.authority = change(tables, &before)?.seal(&self.master)?;
            tables.put_settings(&settings)
        })?;
        self.follow_authority()
    }

    /// As it was stored a moment ago.
    pub(crate) fn authority(&self) -> Arc<Authority> {
        self.authority.read().unwrap_or_else(PoisonError::into_inner).1.clone()
    }

    pub(crate) fn follow_authority(&self) -> Result<()> {
        self.transact(|tables| self.stored_authority(tables)).map(drop)
    }

    /// As it is stored now. Call it before the transaction changes that.
    pub(crate) fn stored_authority(&self, tables: &dyn Tables) -> Result<Arc<Authority>> {
        let sealed = crate::settings(tables)?.authority;
        let mut known = self.authority.write().unwrap_or_else(PoisonError::into_inner);
        if known.0 != sealed {
            let authority = Arc::new(Authority::open(&self.master, &sealed)?);
            *known = (sealed, authority);
        }
        Ok(known.1.clone())
    }
}

/// Leaves `authority` without its root key, once that is safely in the file.
pub(crate) fn export(authority: &mut Authority, path: &Path) -> Result<()> {
    let root = authority.root.take();
    let root = root
        .ok_or_else(|| refusal!(NotFound, "the root key is offline already, and this database has none"))?;
    ROOT.create(path, root.seed()).map_err(|e| {
        refusal!(Internal, "cannot write the root key to {}: {e}; name a new file", path.display())
    })
}

/// A host has caught up once its service runs with new certificates, and has a Root VM under them.
fn behind(tables: &dyn Tables, earlier: &Earlier) -> Result<Vec<String>> {
    let (mut caught_up, mut after) = (BTreeSet::new(), earlier.event);
    while let page @ [.., (last, _)] = &tables.events(after, 1000)?[..] {
        after = *last;
        caught_up.extend(page.iter().filter_map(
            |(_, Event { kind, actor, detail, .. })| match kind.as_str() {
                "enrol" | "reissue" if detail.starts_with("owner ") => Some(format!("owner {actor}")),
                "root-vm" if !detail.ends_with(NOT_RENEWED) => Some(format!("host {actor}")),
                _ => None,
            },
        ));
    }
    let owners = tables.owners()?.into_iter().filter(|owner| !owner.is_host_owner());
    let hosts = tables.hosts()?.into_iter().filter(|host| !host.revoked);
    let members =
        owners.map(|owner| format!("owner {owner}")).chain(hosts.map(|host| format!("host {}", host.name)));
    Ok(members.filter(|member| !caught_up.contains(member)).collect())
}

//! What a layer's tar file unpacks to, as Docker's overlay2 driver would unpack it.
//!
//! `mkfs.erofs` has its own ideas about missing parents, links and repeated entries. So the
//! layer is played into this tree first, and `mkfs.erofs` sees each file once, in order.

use std::{collections::BTreeMap, io::Write};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    erofs::{OPAQUE, is_kept},
    progress::Meter,
    region::Region,
    tarfile::{Content, Entry, Kind, Metadata, Reader, Writer, components, quoted},
};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
const WHITEOUT: Kind = Kind::Character { major: 0, minor: 0 };

/// Makes overlayfs hide the whiteouts of a directory that is in no other layer.
const ORIGIN: &[u8] = b"trusted.overlay.origin";

const SET_GROUP_ID: u32 = 0o2000;

/// Linux's limits.
const MAX_NAME: usize = 255;
const MAX_PATH: usize = 4095;
const MAX_SYMLINKS: usize = 40;

const ROOT: usize = 0;

pub struct Tree {
    /// Inodes that lose their last name stay here, unreachable.
    inodes: Vec<Inode>,
}

struct Inode {
    kind: Kind,
    metadata: Metadata,
    content: Option<Content>,
    children: BTreeMap<Box<[u8]>, usize>,
    /// Whether it was ever given a second name.
    linked: bool,
}

impl Tree {
    pub fn empty() -> Self {
        Self { inodes: vec![Inode::new(Kind::Directory, Metadata::with_mode(0o755))] }
    }

    pub fn read(tar: Region) -> Result<Self> {
        let (mut tree, mut reader) = (Self::empty(), Reader::new(tar));
        while let Some(entry) = reader.next()? {
            let path = entry.path.clone();
            tree.apply(entry).with_context(|| format!("at {}", quoted(&path)))?;
        }
        Ok(tree)
    }

    /// Writes every file once, parents first and in the order of their names.
    pub fn write(self, out: &mut Writer<impl Write>, meter: &Meter) -> Result<()> {
        let meter = meter.over(
            self.inodes.iter().flat_map(|inode| &inode.content).map(|content| content.stored.size()).sum(),
        );
        let mut first_names = BTreeMap::<usize, Vec<u8>>::new();
        let mut pending = vec![(b".".to_vec(), ROOT)];
        while let Some((path, index)) = pending.pop() {
            ensure!(path.len() <= MAX_PATH, "the path {} is too long", quoted(&path));
            let inode = &self.inodes[index];
            if let Some(first) = first_names.get(&index) {
                out.append(&path, &Kind::HardLink(first.clone()), &Metadata::default(), |_| Ok(()))?;
                continue;
            }
            let mut metadata = inode.metadata.clone();
            if inode.children.values().any(|&child| self.inodes[child].kind == WHITEOUT) {
                metadata.xattrs.insert(ORIGIN.into(), Vec::new());
            }
            out.append(&path, &inode.kind, &metadata, |out| {
                inode.content.iter().try_for_each(|content| content.write_to(out))
            })?;
            inode.content.iter().for_each(|content| meter.advance(content.stored.size()));

            let prefix = if index == ROOT { Vec::new() } else { [&path[..], b"/"].concat() };
            pending.extend(
                inode.children.iter().rev().map(|(name, &child)| ([&prefix[..], name].concat(), child)),
            );
            if inode.linked {
                first_names.insert(index, path);
            }
        }
        Ok(())
    }

    fn apply(&mut self, Entry { path, kind, metadata, content }: Entry) -> Result<()> {
        let parts = components(&path).context("the path leaves the root of the image")?;
        // A container's root takes its owner and mode from the writable layer.
        let Some((&name, parents)) = parts.split_last() else { return Ok(()) };
        let parent = self.directory(parents)?;
        let existing = self.inodes[parent].children.get(name).copied();

        if name == OPAQUE_MARKER {
            self.make_opaque(parent);
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX) {
            // A whiteout hides only what is in lower layers.
            match self.inodes[parent].children.get(hidden) {
                Some(&own) => self.make_opaque(own),
                None => drop(self.insert(parent, hidden, Inode::new(WHITEOUT, Metadata::default()))?),
            }
        } else if let Kind::HardLink(target) = &kind {
            let index = self
                .link_target(target)
                .with_context(|| format!("in the hard link to {}", quoted(target)))?;
            self.inodes[index].linked = true;
            self.inodes[index].update(metadata);
            self.link(parent, name, index)?;
        } else if let Some(index) =
            existing.filter(|&index| kind == Kind::Directory && self.inodes[index].kind == kind)
        {
            self.inodes[index].update(metadata);
        } else {
            if let Kind::Symlink(target) = &kind {
                ensure!(
                    (1..=MAX_PATH).contains(&target.len()) && !target.contains(&0),
                    "the symbolic link's target is not a valid path"
                );
            }
            let content = matches!(kind, Kind::File { .. }).then_some(content);
            self.insert(parent, name, Inode { content, ..Inode::new(kind, metadata) })?;
        }
        Ok(())
    }

    /// Follows `parts` and this layer's symbolic links to a directory, making those that are missing.
    fn directory(&mut self, parts: &[&[u8]]) -> Result<usize> {
        let mut pending: Vec<Vec<u8>> = parts.iter().rev().map(|part| part.to_vec()).collect();
        let (mut current, mut above, mut followed) = (ROOT, Vec::new(), 0);
        while let Some(name) = pending.pop() {
            let next = match (&name[..], self.inodes[current].children.get(&name[..])) {
                (b"" | b".", _) => continue,
                (b"..", _) => {
                    current = above
                        .pop()
                        .context("the path leaves the root of the image through a symbolic link")?;
                    continue;
                }
                (_, Some(&child)) => child,
                (_, None) => {
                    let mode = 0o755 | (self.inodes[current].metadata.mode & SET_GROUP_ID);
                    self.insert(current, &name, Inode::new(Kind::Directory, Metadata::with_mode(mode)))?
                }
            };
            match &self.inodes[next].kind {
                Kind::Directory => above.push(std::mem::replace(&mut current, next)),
                Kind::Symlink(target) => {
                    followed += 1;
                    ensure!(followed <= MAX_SYMLINKS, "the path has a loop of symbolic links");
                    pending.extend(target.split(|&byte| byte == b'/').rev().map(<[u8]>::to_vec));
                    if target.starts_with(b"/") {
                        (current, above) = (ROOT, Vec::new());
                    }
                }
                _ => bail!("{} is not a directory", quoted(&name)),
            }
        }
        Ok(current)
    }

    fn link_target(&mut self, target: &[u8]) -> Result<usize> {
        let parts = components(target).context("the target leaves the root of the image")?;
        let (&name, parents) = parts.split_last().context("the target is a directory")?;
        let parent = self.directory(parents)?;
        let index = *self.inodes[parent]
            .children
            .get(name)
            .context("the target is not an earlier file of the same layer")?;
        ensure!(self.inodes[index].kind != Kind::Directory, "the target is a directory");
        Ok(index)
    }

    /// overlayfs takes no notice of the mark on a layer's root.
    fn make_opaque(&mut self, index: usize) {
        if index != ROOT && self.inodes[index].kind == Kind::Directory {
            self.inodes[index].metadata.xattrs.insert(OPAQUE.into(), b"y".into());
        }
    }

    fn insert(&mut self, parent: usize, name: &[u8], inode: Inode) -> Result<usize> {
        let index = self.inodes.len();
        self.inodes.push(inode);
        self.link(parent, name, index).map(|()| index)
    }

    fn link(&mut self, parent: usize, name: &[u8], index: usize) -> Result<()> {
        ensure!(
            !matches!(name, b"" | b"." | b"..") && name.len() <= MAX_NAME && !name.contains(&0),
            "{} is not a valid file name",
            quoted(name)
        );
        self.inodes[parent].children.insert(name.into(), index);
        Ok(())
    }
}

impl Inode {
    fn new(kind: Kind, metadata: Metadata) -> Self {
        let mut inode = Self {
            kind,
            metadata: Metadata::default(),
            content: None,
            children: BTreeMap::new(),
            linked: false,
        };
        inode.update(metadata);
        inode
    }

    /// Changes the owner, which drops a file's capabilities, then sets attributes, mode and time.
    fn update(&mut self, metadata: Metadata) {
        let mut xattrs = std::mem::take(&mut self.metadata.xattrs);
        xattrs.remove(b"security.capability".as_slice());
        xattrs.extend(metadata.xattrs.into_iter().filter(|(name, value)| is_kept(&self.kind, name, value)));
        let mode = if matches!(self.kind, Kind::Symlink(_)) { 0o777 } else { metadata.mode };
        self.metadata = Metadata { mode, xattrs, ..metadata };
    }
}

#[cfg(test)]
mod tests;

//! A sealed image's manifest and disks. Whoever made the image chose every name and byte of its
//! root, so nothing here follows a link or opens anything but a regular file.

use std::{
    fs::File,
    io::Read,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
};
use tcx_layer::{MANIFEST_PATH, MAX_MANIFEST_BYTES, Manifest};
use tcx_pki::{Digest, Envelope};
use tcx_proto::host::attach_disks_request::Layer;

pub struct Sealed {
    pub id: Digest,
    pub domain: Digest,
    pub manifest: Vec<u8>,
    layers: Vec<(Digest, OwnedFd)>,
}

impl Sealed {
    /// `None` for an ordinary image. The guest verifies the manifest; here it only names files.
    pub fn open(root: &Path) -> Result<Option<Self>> {
        let root = File::open(root).context("cannot open the container's root")?;
        let Some(file) = pin(&root, MANIFEST_PATH)? else { return Ok(None) };
        let mut manifest = Vec::new();
        File::open(path_of(&file))?.take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut manifest)?;
        ensure!(
            manifest.len() as u64 <= MAX_MANIFEST_BYTES,
            "the image's {MANIFEST_PATH} is too large to be a manifest; seal the image again"
        );

        let parse = || {
            let envelope = Envelope::parse(&manifest)?;
            let document = envelope.unverified::<Manifest>()?;
            document.validate().map(|()| (envelope.digest(), document.domain, document.layers))
        };
        let (id, domain, layers) =
            parse().with_context(|| format!("cannot use the image's {MANIFEST_PATH}"))?;
        let count = layers.len();
        let open = |(index, layer): (usize, &tcx_layer::Layer)| match pin(&root, &layer.path())? {
            Some(file) => Ok((layer.digest, file)),
            None => bail!(
                "layer {} of {count} ({}) is missing from the sealed image; pull the image again [bad-layer]",
                index + 1,
                layer.digest.short()
            ),
        };
        Ok(Some(Self {
            id,
            domain,
            layers: layers.iter().enumerate().map(open).collect::<Result<_>>()?,
            manifest,
        }))
    }

    /// The paths lead to the very files that were checked, for as long as `self` lives.
    pub fn disks(&self) -> Vec<Layer> {
        self.layers
            .iter()
            .map(|(digest, file)| Layer { digest: digest.to_string(), path: path_of(file) })
            .collect()
    }
}

/// A handle on the regular file at `path`, without opening it.
fn pin(root: &File, path: &str) -> Result<Option<OwnedFd>> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let file = match rustix::fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve) {
        Ok(file) => file,
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        Err(Errno::LOOP) => {
            bail!("the image's {path} is reached through a symbolic link, which no sealed image has")
        }
        Err(errno) => return Err(errno).with_context(|| format!("cannot open the image's {path}")),
    };
    ensure!(
        FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).is_file(),
        "the image's {path} is not a regular file"
    );
    Ok(Some(file))
}

fn path_of(file: &OwnedFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use tcx_layer::{Contents, Geometry, ImageConfig, Kind, LAYERS_PATH, OwnerSecret};
    use tcx_pki::{Credential, Secret, Time, Validity};

    use super::*;

    /// A root with a manifest of one layer, and the path of that layer's file.
    fn image() -> (tempfile::TempDir, std::path::PathBuf) {
        let layer = tcx_layer::Layer::new(Geometry::new(Kind::Public, 1).unwrap(), Digest([1; 32]));
        let signer = Credential::new_root(Validity { from: Time(0), until: Time(1) }).unwrap();
        let contents = Contents { config: ImageConfig::default(), layer_keys: vec![None] };
        let secret = OwnerSecret { epoch: 1, secret: Secret::random() };
        let manifest =
            Manifest::seal(signer.domain.id(), "a".parse().unwrap(), &secret, vec![layer.clone()], &contents)
                .unwrap();

        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join(LAYERS_PATH)).unwrap();
        fs::write(root.path().join(MANIFEST_PATH), signer.sign(&manifest).unwrap()).unwrap();
        let disk = root.path().join(layer.path());
        (root, disk)
    }

    fn refusal(root: &tempfile::TempDir) -> String {
        format!("{:#}", Sealed::open(root.path()).err().unwrap())
    }

    #[test]
    fn an_ordinary_root_is_not_sealed() {
        let root = tempfile::tempdir().unwrap();
        assert!(Sealed::open(root.path()).unwrap().is_none());
        fs::write(root.path().join(".tcx"), "").unwrap();
        assert!(Sealed::open(root.path()).unwrap().is_none());
    }

    #[test]
    fn a_disk_stays_the_file_that_was_checked() {
        let (root, disk) = image();
        fs::write(&disk, "checked").unwrap();
        let sealed = Sealed::open(root.path()).unwrap().unwrap();
        fs::remove_file(&disk).unwrap();
        fs::write(&disk, "swapped").unwrap();
        assert_eq!(fs::read(&sealed.disks()[0].path).unwrap(), b"checked");
    }

    #[test]
    fn a_layer_that_is_missing_a_link_or_special_is_refused() {
        let (root, disk) = image();
        assert!(refusal(&root).contains("layer 1 of 1"));
        symlink("../manifest", &disk).unwrap();
        assert!(refusal(&root).contains("symbolic link"));
        fs::remove_file(&disk).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &disk, Mode::RWXU).unwrap();
        assert!(refusal(&root).contains("not a regular file"));
    }

    #[test]
    fn a_manifest_that_is_huge_junk_or_behind_a_link_is_refused() {
        let (root, _) = image();
        let manifest = File::create(root.path().join(MANIFEST_PATH)).unwrap();
        assert!(refusal(&root).contains("cannot use"));
        manifest.set_len(1 << 32).unwrap();
        assert!(refusal(&root).contains("too large"));
        fs::rename(root.path().join(".tcx"), root.path().join("elsewhere")).unwrap();
        symlink("elsewhere", root.path().join(".tcx")).unwrap();
        assert!(refusal(&root).contains("symbolic link"));
    }
}

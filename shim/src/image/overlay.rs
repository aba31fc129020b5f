//! The directories of an overlay mount, from `/proc/self/mountinfo`.

use std::{
    ffi::OsString,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Overlay {
    /// Topmost first.
    pub lower: Vec<PathBuf>,
    pub upper: Option<PathBuf>,
}

impl Overlay {
    /// The overlay that shows at `root`. `None` if there is none, or if its directories do not
    /// each stand alone as a layer.
    pub fn at(root: &Path, mountinfo: &[u8]) -> Option<Self> {
        let lines = mountinfo
            .split(|&byte| byte == b'\n')
            .map(|line| line.split(|&byte| byte == b' ').collect::<Vec<_>>());
        let fields = lines.rev().find(|fields| {
            fields.get(4).is_some_and(|point| unescape(point) == root.as_os_str().as_bytes())
        })?;
        let [_, _, _, b"/", _, _, .., b"-", b"overlay", _, options] = fields[..] else { return None };

        let mut overlay = Self::default();
        for option in options.split(|&byte| byte == b',').map(unescape) {
            let mut parts = option.splitn(2, |&byte| byte == b'=');
            match (parts.next()?, parts.next().unwrap_or_default()) {
                (b"lowerdir", list) => overlay.lower = split_list(list)?,
                (b"lowerdir+", dir) => overlay.lower.push(path(dir.into())),
                (b"upperdir", dir) => overlay.upper = Some(path(dir.into())),
                // These keep a file's content or a directory's name in another layer, or mark layers differently.
                (b"metacopy" | b"redirect_dir", b"on") | (b"userxattr" | b"datadir+", _) => return None,
                _ => {}
            }
        }
        (!overlay.lower.is_empty()).then_some(overlay)
    }

    /// With real paths, if all can be found. Docker mounts at `HOME/ID/merged`, and gives paths
    /// relative to `HOME` when they would be too long otherwise.
    pub fn resolve(self, root: &Path) -> Option<Self> {
        let home = root.parent()?.parent().filter(|_| root.ends_with("merged"));
        let real = |dir: PathBuf| if dir.is_absolute() { dir } else { home?.join(dir) }.canonicalize().ok();
        let upper = match self.upper {
            Some(upper) => Some(real(upper)?),
            None => None,
        };
        Some(Self { lower: self.lower.into_iter().map(real).collect::<Option<_>>()?, upper })
    }
}

/// Undoes the kernel's `\ooo`.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        let byte;
        (byte, field) = match *field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ref rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, ref rest @ ..] => (byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
    }
}

/// Splits at each colon that has no backslash. `None` for `::`, which sets data-only layers apart.
fn split_list(list: &[u8]) -> Option<Vec<PathBuf>> {
    let mut dirs = vec![Vec::new()];
    let mut bytes = list.iter();
    while let Some(&byte) = bytes.next() {
        match byte {
            b':' => dirs.push(Vec::new()),
            b'\\' => dirs.last_mut()?.push(*bytes.next()?),
            byte => dirs.last_mut()?.push(byte),
        }
    }
    dirs.into_iter().map(|dir| (!dir.is_empty()).then(|| path(dir))).collect()
}

fn path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn with_options(options: &str) -> Option<Overlay> {
        Overlay::at(
            Path::new("/m"),
            format!("9 1 0:5 / /m rw shared:3 - overlay overlay rw,{options}\n").as_bytes(),
        )
    }

    fn escape(bytes: &[u8]) -> Vec<u8> {
        bytes
            .iter()
            .flat_map(|&byte| {
                if b" \t\n\\,".contains(&byte) { format!("\\{byte:03o}").into_bytes() } else { vec![byte] }
            })
            .collect()
    }

    #[test]
    fn both_spellings_of_the_lower_directories_are_read() {
        let expected = Overlay { lower: vec!["/a".into(), "/b".into()], upper: Some("/u".into()) };
        assert_eq!(
            with_options("lowerdir=/a:/b,upperdir=/u,workdir=/w,redirect_dir=nofollow").as_ref(),
            Some(&expected)
        );
        assert_eq!(with_options("lowerdir+=/a,lowerdir+=/b,upperdir=/u"), Some(expected));
    }

    #[test]
    fn layers_that_do_not_stand_alone_are_not_offered() {
        for options in [
            "lowerdir=/a::/b",
            "lowerdir=/a,metacopy=on",
            "lowerdir=/a,redirect_dir=on",
            "lowerdir=/a,userxattr",
            "upperdir=/u",
        ] {
            assert_eq!(with_options(options), None, "{options}");
        }
    }

    #[test]
    fn a_covered_overlay_or_a_part_of_one_does_not_count() {
        let covered = b"9 1 0:5 / /m rw - overlay overlay lowerdir=/a\n10 9 0:6 / /m rw - tmpfs tmpfs rw\n";
        assert_eq!(Overlay::at(Path::new("/m"), covered), None);
        assert_eq!(Overlay::at(Path::new("/m"), b"9 1 0:5 /sub /m rw - overlay overlay lowerdir=/a\n"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_names_come_back_as_they_were(
            names in vec(vec(prop_oneof![1..=255u8, proptest::sample::select(&b" \n\\,:=0-"[..])], 1..12), 2..6),
        ) {
            let (root, lower) = names.split_first().unwrap();
            let quote = |name: &Vec<u8>| name.iter().flat_map(|&byte| if b":\\".contains(&byte) { vec![b'\\', byte] } else { vec![byte] }).collect();
            let list = lower.iter().map(quote).collect::<Vec<Vec<u8>>>().join(&b':');
            let line = [b"9 1 0:5 / ", &escape(root)[..], b" rw - overlay overlay rw,lowerdir=", &escape(&list), b"\n"].concat();
            let expected = Overlay { lower: lower.iter().cloned().map(path).collect(), upper: None };
            prop_assert_eq!(Overlay::at(&path(root.clone()), &line), Some(expected));
        }

        #[test]
        fn junk_never_yields_an_overlay_without_layers(junk in "[ -~\n]{0,40}", list in r"[a:,=\\0-7]{0,12}") {
            let found = with_options(&format!("lowerdir={list},{junk}"));
            prop_assert!(found.is_none_or(|overlay| !overlay.lower.is_empty()));
        }
    }
}

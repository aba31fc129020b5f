//! The text of a tmpfs and of a limit.
#![cfg(test)]

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tcx_policy::{Tmpfs, Ulimit};

#[test]
fn a_tmpfs_has_one_spelling() {
    let spelt = |options: &str| options.parse::<Tmpfs>().ok().map(|tmpfs| tmpfs.to_string());
    assert_eq!(spelt("").unwrap(), "rw,noexec,nosuid,nodev");
    assert_eq!(
        spelt("gid=2,noexec,rprivate,mode=0700,exec,size=1M,ro,uid=1").unwrap(),
        "ro,exec,nosuid,nodev,size=1048576,mode=700,uid=1,gid=2"
    );
    for bad in ["bind", "rshared", "size=50%", "size=", "size=99999999999g", "mode=8", "mode=10000", "uid=a"]
    {
        assert_eq!(spelt(bad), None, "{bad}");
    }
}

#[test]
fn a_limit_is_read_as_in_docker() {
    let read = |text| Ulimit::parse(text).ok().map(|(_, limit)| (limit.soft, limit.hard));
    assert_eq!(["nofile=5", "core=0:-1"].map(read), [Some((5, 5)), Some((0, u64::MAX))]);
    for bad in ["nofile", "nofile=", "nofile=2:1", "nofile=-1:1", "nofile=1:2:3", "files=1", "nofile=-2"] {
        assert_eq!(read(bad), None, "{bad}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500) })]

    #[test]
    fn a_tmpfs_reads_back_as_itself(options in vec("(no)?(exec|suid|dev)|r[ow]|(size|mode|uid|gid)=[0-9]{1,3}[kmé]?|\\PC{0,3}", 0..4)) {
        if let Ok(tmpfs) = options.join(",").parse::<Tmpfs>() {
            prop_assert_eq!(tmpfs.to_string().parse::<Tmpfs>(), Ok(tmpfs));
        }
    }
}

//! Directories that are sealed apart, and the images that mount them.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
};

use anyhow::Result;
use tcx_image::{Public, Sealed, SealedDirectory};
use tcx_layer::Origin;
use tcx_pki::Secret;

use crate::{fixture::*, registry::MockRegistry};

impl Bench {
    fn model(&self, name: &str) {
        fs::create_dir_all(self.path(name).join("a/empty")).unwrap();
        for file in ["a.b", "a/weights", "odd\nname\\"] {
            fs::write(self.path(name).join(file), SECRET.repeat(file.len() * 1000)).unwrap();
        }
    }

    async fn seal_directory(&self, name: &str, destination: &str) -> Result<Sealed> {
        self.sealer.seal_directory(&self.path(name), &self.at(destination)).await
    }

    async fn key(&self, location: &str) -> Secret {
        self.manifest(location).await.key(&self.sealer.secret).unwrap()
    }

    async fn origin(&self, location: &str) -> Origin {
        tcx_image::read_origin(&self.at(location), &self.key(location).await).await.unwrap().0.unwrap()
    }

    async fn mounting(&self, source: &str, destination: &str, mounts: &[(&str, &str)]) -> Result<Sealed> {
        let mut all = Vec::new();
        for (path, location) in mounts {
            all.push(SealedDirectory::find(&self.at(location)).await?.at(path, &self.key(location).await)?);
        }
        self.sealer.seal_mounting(&self.at(source), &self.at(destination), Public::Layers(0), all).await
    }
}

#[tokio::test]
async fn only_names_and_contents_count_and_sha256sum_gives_the_source() {
    let bench = Bench::new();
    bench.model("one");
    bench.model("two");
    fs::rename(bench.path("two/a/weights"), bench.path("cached")).unwrap();
    symlink(bench.path("cached"), bench.path("two/a/weights")).unwrap();
    fs::set_permissions(bench.path("two/a.b"), fs::Permissions::from_mode(0o600)).unwrap();
    let first = bench.seal_directory("one", "oci:~/out").await.unwrap();
    assert_eq!(bench.seal_directory("two", "oci:~/again").await.unwrap(), first);
    assert!(
        !Layout(bench.path("out"))
            .blobs()
            .iter()
            .any(|blob| contains(blob, SECRET) || contains(blob, "weights"))
    );

    let recipe = "find -L . -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum";
    let printed =
        Command::new("sh").args(["-c", recipe]).current_dir(bench.path("two")).output().unwrap().stdout;
    assert_eq!(bench.origin("oci:~/out").await.source.to_string().as_bytes(), &printed[..64]);
}

#[tokio::test]
async fn an_image_carries_the_directorys_own_disk_and_a_new_build_sends_only_what_changed() {
    let (bench, registry) = (Bench::new(), MockRegistry::start());
    let (model, app) = (registry.name("model"), registry.name("app"));
    bench.model("model");
    bench.layout("one", &layers()[..2], plain);
    bench.layout("two", &[layers().remove(0), layer(&[("app/recipe", "new")])], plain);
    bench.seal_directory("model", &model).await.unwrap();
    let one = bench.mounting("oci:~/one", &app, &[("/model", &model)]).await.unwrap();
    let two = bench.mounting("oci:~/two", &app, &[("/model", &model)]).await.unwrap();
    assert_eq!([(one.layers, one.skipped), (two.layers, two.skipped)], [(3, 1), (3, 2)]);

    // A destination that lacks the disk is sent it.
    assert_eq!(
        bench.mounting("oci:~/two", "oci:~/out", &[("/model", &model)]).await.unwrap().outer,
        two.outer
    );
    let (manifest, own) = (bench.manifest("oci:~/out").await, bench.manifest(&model).await);
    let directories = manifest.open(&bench.key(&app).await).unwrap().config.directories;
    assert_eq!((directories, &manifest.layers[2]), ([("/model".into(), 2)].into(), &own.layers[0]));
    assert_eq!(Layout(bench.path("out")).disk(&own.layers[0]).len() as u64, own.layers[0].disk_bytes());

    let origin = bench.origin(&app).await;
    assert_eq!(origin.directories["/model"], bench.origin(&model).await.source);
    assert!(Layout(bench.path("two")).blob_path(&format!("sha256:{}", origin.source)).exists());
}

#[tokio::test]
async fn mistakes_name_their_cause() {
    let bench = Bench::new();
    bench.model("model");
    bench.layout("in", &layers(), plain);
    bench.seal_directory("model", "oci:~/dir").await.unwrap();
    bench.seal("oci:~/in", "oci:~/image").await.unwrap();
    symlink("absent", bench.path("model/dangling")).unwrap();
    let (volume, mount) =
        (format!("/{SECRET}"), async |mounts| bench.mounting("oci:~/in", "oci:~/out", mounts).await);
    for (outcome, words) in [
        (bench.seal_directory("model", "oci:~/out").await, "dangling: it is a broken link"),
        (bench.seal_directory("model/a/empty", "oci:~/out").await, "it has no file"),
        (bench.seal_directory("model/a.b", "oci:~/out").await, "not a directory"),
        (mount(&[("/a", "oci:~/in")][..]).await, "it is not sealed"),
        (mount(&[("/a", "oci:~/image")]).await, "and no directory"),
        (mount(&[("/a/b", "oci:~/dir"), ("/a", "oci:~/dir")]).await, "overlaps"),
        (mount(&[(&volume, "oci:~/dir")]).await, "overlaps"),
    ] {
        let said = format!("{:#}", outcome.unwrap_err());
        assert!(said.contains(words), "{words} in {said}");
    }
}

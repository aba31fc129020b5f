//! Bad input gets a clear error, and leaves nothing at the destination.

use std::fs;

use crate::{fixture::*, registry::MockRegistry};

async fn assert_refused(bench: &Bench, source: &str, message: &str) {
    let listing = || fs::read_dir(&bench.dir).unwrap().count();
    let (before, registry) = (listing(), MockRegistry::start());
    for destination in ["oci:~/out", "docker-archive:~/out.tar", &registry.name("out")] {
        let error = format!("{:#}", bench.seal(source, destination).await.unwrap_err());
        assert!(error.contains(message), "{error}");
    }
    assert_eq!((listing(), registry.stored()), (before, 0));
}

#[tokio::test]
async fn a_truncated_archive() {
    let bench = Bench::new();
    bench.archive("whole.tar", &layers());
    let whole = fs::read(bench.path("whole.tar")).unwrap();
    let compressed = gzip(&whole);
    for cut in [
        &[],
        &whole[..100],
        &whole[..whole.len() / 2],
        &whole[..whole.len() - 1024],
        &compressed[..compressed.len() / 2],
    ] {
        fs::write(bench.path("cut.tar"), cut).unwrap();
        assert_refused(&bench, "docker-archive:~/cut.tar", "truncated").await;
    }
}

#[tokio::test]
async fn a_truncated_or_changed_blob() {
    for compress in [plain as Compress, gzip, zstd] {
        let bench = Bench::new();
        let mut blob = compress(&layers()[1]);
        let path = bench.layout("in", &layers(), compress).blob_path(&id(&blob));
        let middle = blob.len() / 2;
        fs::write(&path, &blob[..middle]).unwrap();
        assert_refused(&bench, "oci:~/in", "layer 2 of 4: the layer is truncated").await;
        blob[middle] ^= 1;
        fs::write(&path, &blob).unwrap();
        assert_refused(&bench, "oci:~/in", "the layer has the wrong digest").await;
    }
}

#[tokio::test]
async fn a_layer_that_was_truncated_before_it_was_hashed() {
    let bench = Bench::new();
    bench.layout("in", &[layers()[1][..5000].to_vec()], gzip);
    assert_refused(&bench, "oci:~/in", "at \"app/recipe\": the tar archive is truncated").await;
}

#[tokio::test]
async fn a_wrong_diff_id_or_a_changed_configuration() {
    let bench = Bench::new();
    for compress in [plain as Compress, gzip] {
        let layout = bench.layout("in", &[], plain);
        let config = config(&layers()[..1]);
        layout.index(&[layout.image(&config, &layers()[1..2], compress)]);
        assert_refused(&bench, "oci:~/in", "(diff_id) has the wrong digest").await;
        fs::write(layout.blob_path(&id(config.to_string().as_bytes())), "{}").unwrap();
        assert_refused(&bench, "oci:~/in", "configuration has the wrong digest").await;
    }
}

#[tokio::test]
async fn a_path_that_leaves_the_root() {
    let bench = Bench::new();
    bench.layout("in", &[layers().remove(1), layer(&[("a/../../escape", "x")])], gzip);
    assert_refused(&bench, "oci:~/in", "at \"a/../../escape\": the path leaves the root").await;
}

#[tokio::test]
async fn an_image_for_another_platform() {
    let bench = Bench::new();
    let (layout, mut config) = (bench.layout("in", &[], plain), config(&[]));
    config["architecture"] = "arm64".into();
    layout.index(&[layout.image(&config, &[], plain)]);
    assert_refused(&bench, "oci:~/in", "is for linux/arm64").await;
}

#[tokio::test]
async fn sealing_twice_and_granting_the_unsealed() {
    let bench = Bench::new();
    bench.layout("in", &layers()[..1], plain);
    bench.seal("oci:~/in", "oci:~/sealed").await.unwrap();
    assert_refused(&bench, "oci:~/sealed", "already sealed").await;
    assert!(
        tcx_image::read_manifest(&bench.at("oci:~/in"))
            .await
            .unwrap_err()
            .to_string()
            .contains("tcx image seal")
    );
}

#[tokio::test]
async fn a_destination_that_cannot_take_the_image_is_left_as_it_was() {
    let bench = Bench::new();
    bench.layout("in", &layers()[..1], plain);
    fs::create_dir(bench.path("broken")).unwrap();
    fs::write(bench.path("broken/oci-layout"), "{}").unwrap();
    fs::write(bench.path("broken/index.json"), "[]").unwrap();
    for (destination, message) in [
        ("oci:~", "neither empty nor an OCI layout"),
        ("oci:~/absent/out", "cannot make a file"),
        ("docker-archive:~/in", "not a regular file"),
        ("oci:~/broken", "no list of manifests"),
    ] {
        let error = format!("{:#}", bench.seal("oci:~/in", destination).await.unwrap_err());
        assert!(error.contains(message), "{error}");
    }
    assert_eq!(fs::read_dir(bench.path("broken")).unwrap().count(), 2);
}

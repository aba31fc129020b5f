//! What a seal makes, from and to layouts and archives.

use std::fs;

use serde_json::json;
use tcx_image::{Public, Sealed};
use tcx_layer::{BLOCK, block};

use crate::fixture::*;

#[tokio::test]
async fn every_source_and_compression_gives_the_same_image() {
    let bench = Bench::new();
    for (name, compress) in [("plain", plain as Compress), ("gzip", gzip), ("zstd", zstd)] {
        bench.layout(name, &layers(), compress);
    }
    bench.archive("saved.tar", &layers());
    fs::write(bench.path("saved.tgz"), gzip(&fs::read(bench.path("saved.tar")).unwrap())).unwrap();

    let first = bench.seal("oci:~/plain", "oci:~/out").await.unwrap();
    assert_eq!((first.layers, first.public, first.skipped), (3, 0, 0));
    assert_eq!(bench.manifest("oci:~/out").await.digest, first.id);
    for source in [
        "oci:~/gzip",
        "oci:~/zstd",
        "docker-archive:~/saved.tar:docker.io/library/app:1",
        "docker-archive:~/saved.tgz",
    ] {
        assert_eq!(bench.seal(source, "docker-archive:~/out.tar:sealed").await.unwrap(), first, "{source}");
        assert_eq!(bench.manifest("docker-archive:~/out.tar:sealed:latest").await.digest, first.id);
    }
    assert_ne!(
        Bench::new()
            .sealer
            .seal(&bench.at("oci:~/plain"), &bench.at("oci:~/other"), Public::Layers(0))
            .await
            .unwrap()
            .id,
        first.id
    );
}

#[tokio::test]
async fn the_host_sees_only_ports_and_the_stop_signal() {
    let bench = Bench::new();
    bench.layout("in", &layers(), gzip);
    let sealed = bench.seal("oci:~/in", "oci:~/out").await.unwrap();

    let out = Layout(bench.path("out"));
    assert!(!out.blobs().iter().any(|blob| contains(blob, SECRET) || contains(blob, "recipe")));
    let outer = out.json(&format!("sha256:{}", sealed.outer));
    assert_eq!(outer["layers"].as_array().unwrap().len(), 4);
    let config = out.json(outer["config"]["digest"].as_str().unwrap());
    assert_eq!(
        config["config"],
        json!({ "Cmd": [tcx_layer::PLACEHOLDER_COMMAND], "ExposedPorts": { "80/tcp": {} }, "StopSignal": "SIGQUIT" })
    );

    let manifest = bench.manifest("oci:~/out").await;
    assert!(manifest.layers.len() == 4 && manifest.layers[0] == manifest.layers[3]);
    let hidden = manifest.open(&manifest.key(&bench.sealer.secret).unwrap()).unwrap().config;
    let (name, path) = (SECRET.to_owned(), format!("/{SECRET}"));
    assert_eq!(
        (hidden.entrypoint, hidden.cmd, hidden.env),
        (vec![name.clone()], vec![], vec![format!("A={name}")])
    );
    assert_eq!((hidden.user, hidden.working_dir, hidden.volumes), (name, path.clone(), vec![path]));
}

#[tokio::test]
async fn a_sealed_disk_is_the_layers_files_under_the_manifests_key() {
    let bench = Bench::new();
    bench.layout("in", &layers()[1..2], zstd);
    bench.seal("oci:~/in", "oci:~/out:sealed").await.unwrap();
    bench.seal_with("oci:~/in", "oci:~/out:public", Public::Layers(1)).await.unwrap();
    let (sealed, public, out) = (
        bench.manifest("oci:~/out:sealed").await,
        bench.manifest("oci:~/out:public").await,
        Layout(bench.path("out")),
    );

    let mut file_system = out.disk(&public.layers[0]);
    file_system.truncate((public.layers[0].geometry().data().end * BLOCK) as usize);
    fs::write(bench.path("erofs"), &file_system).unwrap();
    assert!(
        fs::read_to_string(extract(&bench.path("erofs")).path().join("app/recipe")).unwrap()
            == SECRET.repeat(70_000)
    );

    let keys = sealed.open(&sealed.key(&bench.sealer.secret).unwrap()).unwrap().layer_keys;
    assert!(
        block::build(&file_system, keys[0].as_ref()).unwrap()
            == (sealed.layers[0].clone(), out.disk(&sealed.layers[0]))
    );
}

#[tokio::test]
async fn a_layout_keeps_its_other_images_and_takes_only_new_layers() {
    let bench = Bench::new();
    bench.layout("one", &layers()[..2], plain);
    bench.layout("two", &[layers().remove(0), layer(&[("app/recipe", "new")])], plain);
    let one = bench.seal("oci:~/one", "oci:~/out:1").await.unwrap();
    bench.seal("oci:~/one", "oci:~/out:2").await.unwrap();
    let two = bench.seal("oci:~/two", "oci:~/out:2").await.unwrap();
    assert_eq!((two.layers, two.skipped), (2, 1));
    assert_eq!(bench.manifest("oci:~/out:1").await.digest, one.id);
    assert_eq!(bench.manifest("oci:~/out:2").await.digest, two.id);
    assert!(
        format!("{:#}", tcx_image::read_manifest(&bench.at("oci:~/out")).await.unwrap_err())
            .contains("one of [1, 2]")
    );
}

#[tokio::test]
async fn only_the_layers_of_a_public_base_are_left_readable() {
    let bench = Bench::new();
    bench.layout("base", &layers()[..1], gzip);
    bench.layout("unrelated", &layers()[1..2], gzip);
    bench.layout("in", &layers(), plain);
    let base = |name| Public::Base(bench.at(name));

    let sealed = bench.seal_with("oci:~/in", "oci:~/out", base("oci:~/base")).await.unwrap();
    assert_eq!(sealed, Sealed { layers: 4, public: 1, ..sealed });
    assert_eq!(
        bench.manifest("oci:~/out").await.layers.iter().map(|layer| layer.is_sealed()).collect::<Vec<_>>(),
        [false, true, true, true]
    );
    assert!(!Layout(bench.path("out")).blobs().iter().any(|blob| contains(blob, SECRET)));

    for (public, message) in [(base("oci:~/unrelated"), "not built on"), (Public::Layers(5), "has only 4")] {
        assert!(
            format!("{:#}", bench.seal_with("oci:~/in", "oci:~/out", public).await.unwrap_err())
                .contains(message)
        );
    }
}

#[tokio::test]
async fn an_index_gives_its_linux_amd64_image() {
    let bench = Bench::new();
    let layout = bench.layout("in", &layers(), gzip);
    let expected = bench.seal("oci:~/in", "oci:~/out").await.unwrap().id;
    let entry = |platform, layers: &[Vec<u8>]| {
        let mut entry = layout.image(&config(layers), layers, gzip);
        entry["platform"] = platform;
        entry
    };
    let arm = entry(json!({ "os": "linux", "architecture": "arm64" }), &layers()[..1]);
    let v3 = entry(json!({ "os": "linux", "architecture": "amd64", "variant": "v3" }), &layers()[..2]);
    let amd = entry(json!({ "os": "linux", "architecture": "amd64" }), &layers());

    layout.index(&[layout.blob(json!({ "manifests": [&arm, v3, amd] }).to_string().as_bytes())]);
    assert_eq!(bench.seal("oci:~/in", "oci:~/out").await.unwrap().id, expected);
    layout.index(&[arm]);
    assert!(
        format!("{:#}", bench.seal("oci:~/in", "oci:~/out").await.unwrap_err())
            .contains("only for [linux/arm64]")
    );
}

#[tokio::test]
async fn an_image_with_no_layer_gets_an_empty_one() {
    let bench = Bench::new();
    bench.layout("in", &[], plain);
    assert_eq!(bench.seal("oci:~/in", "oci:~/out").await.unwrap().layers, 1);
}

//! Images to seal, and a look inside the results.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use anyhow::Result;
use serde_json::{Value, json};
use tcx_image::{Public, Sealed, Sealer};
use tcx_layer::{Layer, Manifest, OwnerSecret};
use tcx_pki::{Credential, Digest, Role, Secret, Subject, Time, Validity, Verified};
use tempfile::TempDir;

pub const SECRET: &str = "the-secret-recipe";

/// An owner, and a directory to work in.
pub struct Bench {
    pub dir: TempDir,
    pub sealer: Sealer,
}

impl Bench {
    pub fn new() -> Self {
        let validity = Validity { from: Time(0), until: Time(1 << 32) };
        let subject = |role| Subject::new(role, "alice".parse().unwrap());
        let authority =
            Credential::new_root(validity).unwrap().delegate(&subject(Role::OwnerCa), validity).unwrap();
        let sealer = Sealer {
            owner: "alice".parse().unwrap(),
            credential: authority.delegate(&subject(Role::Owner), validity).unwrap(),
            secret: OwnerSecret { epoch: 1, secret: Secret::random() },
            progress: Arc::new(()),
        };
        Self { dir: tempfile::tempdir().unwrap(), sealer }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A location in which `~` stands for the directory.
    pub fn at(&self, location: &str) -> tcx_image::Location {
        location.replace('~', self.dir.path().to_str().unwrap()).parse().unwrap()
    }

    pub async fn seal(&self, source: &str, destination: &str) -> Result<Sealed> {
        self.seal_with(source, destination, Public::Layers(0)).await
    }

    pub async fn seal_with(&self, source: &str, destination: &str, public: Public) -> Result<Sealed> {
        self.sealer.seal(&self.at(source), &self.at(destination), public).await
    }

    pub async fn manifest(&self, location: &str) -> Verified<Manifest> {
        let signed = tcx_image::read_manifest(&self.at(location)).await.unwrap();
        self.sealer.credential.domain.open_undated(&signed).unwrap()
    }

    /// Writes a layout with one image of these tar files.
    pub fn layout(&self, name: &str, layers: &[Vec<u8>], compress: Compress) -> Layout {
        let layout = Layout(self.path(name));
        layout.index(&[layout.image(&config(layers), layers, compress)]);
        layout
    }

    /// Writes an archive as Docker did before version 25, with a repeated layer as a link.
    pub fn archive(&self, name: &str, layers: &[Vec<u8>]) {
        let config = config(layers).to_string();
        let config_name = format!("{}.json", Digest::of(config.as_bytes()));
        let names: Vec<_> = (0..layers.len()).map(|index| format!("{index}/layer.tar")).collect();
        let mut builder = tar::Builder::new(Vec::new());
        for (index, layer) in layers.iter().enumerate() {
            match layers[..index].iter().position(|earlier| earlier == layer) {
                Some(earlier) => builder.append_link(
                    &mut header(tar::EntryType::Symlink, 0),
                    &names[index],
                    format!("../{}", names[earlier]),
                ),
                None => builder.append_data(
                    &mut header(tar::EntryType::Regular, layer.len()),
                    &names[index],
                    &layer[..],
                ),
            }
            .unwrap();
        }
        let manifest = json!([{ "Config": config_name, "RepoTags": ["app:1"], "Layers": names }]).to_string();
        for (name, text) in [(&config_name[..], config), ("manifest.json", manifest)] {
            builder
                .append_data(&mut header(tar::EntryType::Regular, text.len()), name, text.as_bytes())
                .unwrap();
        }
        fs::write(self.path(name), builder.into_inner().unwrap()).unwrap();
    }
}

pub type Compress = fn(&[u8]) -> Vec<u8>;

pub fn plain(bytes: &[u8]) -> Vec<u8> {
    bytes.into()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn header(kind: tar::EntryType, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o644);
    header
}

/// A layer of regular files, whose names need not be well-behaved.
pub fn layer(files: &[(&str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, text) in files {
        let mut header = header(tar::EntryType::Regular, text.len());
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_cksum();
        builder.append(&header, text.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A base, a secret of more than a megabyte, an empty layer, and the base again.
pub fn layers() -> Vec<Vec<u8>> {
    let base = layer(&[("bin/tool", "base")]);
    vec![base.clone(), layer(&[("app/recipe", &SECRET.repeat(70_000))]), layer(&[]), base]
}

pub fn config(layers: &[Vec<u8>]) -> Value {
    json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "Entrypoint": [SECRET], "Cmd": null, "Env": [format!("A={SECRET}")], "User": SECRET, "WorkingDir": format!("/{SECRET}"),
            "Volumes": { format!("/{SECRET}"): {} }, "Labels": { "a": SECRET }, "ExposedPorts": { "80/tcp": {} }, "StopSignal": "SIGQUIT",
        },
        "history": [{ "created_by": SECRET }],
        "rootfs": { "type": "layers", "diff_ids": layers.iter().map(|layer| id(layer)).collect::<Vec<_>>() },
    })
}

pub fn id(bytes: &[u8]) -> String {
    format!("sha256:{}", Digest::of(bytes))
}

pub struct Layout(pub PathBuf);

impl Layout {
    pub fn blob_path(&self, id: &str) -> PathBuf {
        self.0.join("blobs").join(id.replace(':', "/"))
    }

    /// Stores a blob, and returns its descriptor.
    pub fn blob(&self, bytes: &[u8]) -> Value {
        fs::create_dir_all(self.0.join("blobs/sha256")).unwrap();
        fs::write(self.blob_path(&id(bytes)), bytes).unwrap();
        json!({ "digest": id(bytes), "size": bytes.len() })
    }

    pub fn image(&self, config: &Value, layers: &[Vec<u8>], compress: Compress) -> Value {
        let layers: Vec<_> = layers.iter().map(|layer| self.blob(&compress(layer))).collect();
        self.blob(json!({ "schemaVersion": 2, "config": self.blob(config.to_string().as_bytes()), "layers": layers }).to_string().as_bytes())
    }

    pub fn index(&self, manifests: &[Value]) {
        fs::write(
            self.0.join("index.json"),
            json!({ "schemaVersion": 2, "manifests": manifests }).to_string(),
        )
        .unwrap();
    }

    pub fn blobs(&self) -> Vec<Vec<u8>> {
        fs::read_dir(self.0.join("blobs/sha256"))
            .unwrap()
            .map(|entry| fs::read(entry.unwrap().path()).unwrap())
            .collect()
    }

    pub fn json(&self, id: &str) -> Value {
        serde_json::from_slice(&fs::read(self.blob_path(id)).unwrap()).unwrap()
    }

    /// A layer's disk, from whichever blob holds it.
    pub fn disk(&self, layer: &Layer) -> Vec<u8> {
        let mut disk = Vec::new();
        for blob in self.blobs() {
            for mut entry in tar::Archive::new(&blob[..]).entries().unwrap().map_while(Result::ok) {
                if *entry.path_bytes() == *layer.path().as_bytes() {
                    entry.read_to_end(&mut disk).unwrap();
                }
            }
        }
        disk
    }
}

pub fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

/// Checks the file system at the start of `disk`, and unpacks it.
pub fn extract(disk: &Path) -> TempDir {
    let out = tempfile::tempdir().unwrap();
    let extract = format!("--extract={}", out.path().display());
    let status =
        Command::new("fsck.erofs").args([&extract, "--preserve-perms", "--overwrite"]).arg(disk).status();
    assert!(status.expect("fsck.erofs must be on PATH: see scripts/tools-path").success());
    out
}

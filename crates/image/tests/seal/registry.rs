//! Registries, against a small one on loopback that records its requests.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use serde_json::json;
use tcx_image::{Found, Pulled};

use crate::fixture::*;

pub struct MockRegistry {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Blobs and manifests, by digest or tag.
    objects: HashMap<String, Vec<u8>>,
    requests: Vec<String>,
    locked: bool,
}

impl MockRegistry {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = registry.state.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| serve(&stream.unwrap(), &state)));
        registry
    }

    pub fn name(&self, tag: &str) -> String {
        format!("{}/app:{tag}", self.address)
    }

    pub fn stored(&self) -> usize {
        self.state.lock().unwrap().objects.len()
    }

    /// Serves the layers as a multi-platform image.
    fn publish(&self, bench: &Bench, tag: &str, layers: &[Vec<u8>]) {
        let layout = bench.layout(tag, &[], gzip);
        let mut entry = layout.image(&config(layers), layers, gzip);
        entry["platform"] = json!({ "os": "linux", "architecture": "amd64" });
        let objects = &mut self.state.lock().unwrap().objects;
        objects.extend(layout.blobs().into_iter().map(|blob| (id(&blob), blob)));
        objects.insert(tag.into(), json!({ "manifests": [entry] }).to_string().into());
    }

    /// Counts the requests that begin so, and forgets them all.
    fn take_requests(&self, start: &str) -> usize {
        self.state.lock().unwrap().requests.drain(..).filter(|request| request.starts_with(start)).count()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return };
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();

    let [method, path, _] = request.split(' ').collect::<Vec<_>>()[..] else { panic!("{request}") };
    let name = path.rsplit(['/', '=']).next().unwrap().replace("%3A", ":");
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let (status, body) = match (method, state.objects.get(&name)) {
        _ if state.locked => (401, Vec::new()),
        ("GET", _) if path == "/v2/" => (200, Vec::new()),
        ("GET", Some(object)) => (200, object.clone()),
        ("HEAD", Some(_)) => (200, Vec::new()),
        ("POST", _) => (202, Vec::new()),
        ("PUT", _) if name.starts_with("sha256:") && name != id(&body) => (400, Vec::new()),
        ("PUT", _) => {
            state.objects.insert(name, body);
            (201, Vec::new())
        }
        _ => (404, Vec::new()),
    };
    let head = format!(
        "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nLocation: /v2/app/blobs/uploads/1\r\nConnection: close\r\n\r\n",
        body.len()
    );
    // A client that has failed hangs up early.
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

#[tokio::test]
async fn a_registry_gives_the_same_image_and_is_sent_each_layer_once() {
    let (bench, registry) = (Bench::new(), MockRegistry::start());
    registry.publish(&bench, "plain", &layers());
    bench.layout("in", &layers(), zstd);
    let expected = bench.seal("oci:~/in", "oci:~/out").await.unwrap();

    assert_eq!(bench.seal(&registry.name("plain"), &registry.name("sealed")).await.unwrap(), expected);
    assert_eq!(registry.take_requests("PUT /v2/app/blobs"), 5);
    assert_eq!(
        bench
            .seal(&format!("docker://{}", registry.name("plain")), &registry.name("again"))
            .await
            .unwrap()
            .skipped,
        3
    );
    assert_eq!(registry.take_requests("PUT /v2/app/blobs"), 0);

    assert_eq!(bench.manifest(&registry.name("again")).await.digest, expected.id);
    assert_eq!(
        registry.take_requests("GET /v2/app/blobs"),
        2,
        "only the configuration and the top layer are needed"
    );
}

#[tokio::test]
async fn a_registry_that_lies_or_refuses_is_named() {
    let (bench, registry) = (Bench::new(), MockRegistry::start());
    registry.publish(&bench, "plain", &layers());
    let error = async |source: &str| format!("{:#}", bench.seal(source, "oci:~/out").await.unwrap_err());

    registry.state.lock().unwrap().objects.get_mut(&id(&gzip(&layers()[1]))).unwrap()[100] ^= 1;
    let changed = error(&registry.name("plain")).await;
    assert!(changed.contains("the layer has the wrong digest"), "{changed}");
    assert!(
        error(&registry.name("absent"))
            .await
            .contains(&format!("the registry {} has no image app:absent", registry.address))
    );
    registry.state.lock().unwrap().locked = true;
    assert!(error(&registry.name("plain")).await.contains("docker login"));
    assert!(!bench.path("out").exists());
}

#[tokio::test]
async fn a_public_image_is_converted_as_it_was_looked_up_and_pushed_beside_itself() {
    let (bench, registry) = (Bench::new(), MockRegistry::start());
    registry.publish(&bench, "1", &layers());
    let look_up = async |name: &str| Pulled::parse(name, &[]).unwrap().look_up().await.unwrap();
    let (source, found) = look_up(&registry.name("1")).await;
    assert!(matches!(found, Found::Public(_)));
    let index = registry.state.lock().unwrap().objects["1"].clone();
    assert_eq!(source.to_string(), format!("{}@{}", registry.name("1"), id(&index)));

    registry.state.lock().unwrap().objects.insert(id(&index), index);
    registry.publish(&bench, "1", &[layer(&[("moved", "tag")])]);
    let before = registry.stored();
    source.check_writable().await.unwrap();
    let converted = bench.sealer.convert(&source, &source).await.unwrap();
    let name = converted.name.to_string();
    assert_eq!(bench.sealer.convert(&source, &source).await.unwrap().name.to_string(), name);
    assert_eq!(registry.stored(), before);

    let signed = converted.manifest.clone();
    bench.sealer.push(converted).await.unwrap();
    let tagged = name.split_once('@').unwrap().0;
    let (again, found) = look_up(tagged).await;
    assert_eq!(again.to_string(), name);
    assert!(matches!(found, Found::Sealed(manifest) if manifest == signed));
    let manifest = bench.manifest(tagged).await;
    assert_eq!(tagged, registry.name(&format!("tcx-{}", manifest.digest.short())));
    assert_eq!(manifest.layers.len(), layers().len());
    assert!(manifest.layers.iter().all(|layer| !layer.is_sealed()));
}

#[test]
fn a_repository_has_no_tag() {
    assert!(Pulled::repository("r.example:5000/a/b", &[]).is_ok());
    for text in ["r.example/a:1", &format!("r.example/a@{}", id(b"")), "http://r.example/a", ""] {
        assert!(Pulled::repository(text, &[]).is_err(), "{text}");
    }
}

#[test]
fn docker_hub_is_never_reached_without_tls() {
    let plain = ["docker.io".to_owned(), "r.example".to_owned()];
    assert!(Pulled::parse("nginx", &plain).is_err());
    assert!(Pulled::parse("r.example/nginx", &plain).is_ok());
}

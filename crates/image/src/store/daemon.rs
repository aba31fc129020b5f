//! The Docker daemon's own images, through its API on a Unix socket.

use std::{collections::HashSet, env};

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Body, Client, Method, RequestBuilder, Response, header::CONTENT_TYPE};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tcx_layer::MAX_MANIFEST_BYTES;
use tokio::runtime::Handle;

use super::{archive, http};
use crate::{
    location::repository_and_tag,
    oci::{self, BlobId, Process},
    outer::Outer,
    progress::Meter,
    region::{Region, read_limited},
    tarfile::Reader,
};

const DEFAULT_SOCKET: &str = "/var/run/docker.sock";

/// How many of a repository's newest images are searched for layers in common.
const MAX_RELATIVES: usize = 32;

pub struct Daemon {
    runtime: Handle,
    client: Client,
    socket: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Identified {
    id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspected {
    id: String,
    config: Option<Process>,
    #[serde(rename = "RootFS")]
    root_fs: InspectedRoot,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InspectedRoot {
    layers: Option<Vec<BlobId>>,
}

/// A failed request has a `message`, and a failed load an `error` in its stream.
#[derive(Deserialize)]
struct Failure {
    #[serde(alias = "message")]
    error: Option<String>,
}

impl Daemon {
    pub fn connect() -> Result<Self> {
        let socket = match env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()) {
            None => DEFAULT_SOCKET.into(),
            Some(host) => host
                .strip_prefix("unix://")
                .with_context(|| format!("DOCKER_HOST is {host}, and tcx reaches Docker only at a unix:// address; use `docker save` and docker-archive:FILE"))?
                .to_owned(),
        };
        let daemon = Self {
            runtime: Handle::current(),
            client: http::local_client().unix_socket(socket.as_str()).build()?,
            socket,
        };
        daemon.send(daemon.request(Method::GET, "_ping"))?;
        Ok(daemon)
    }

    /// The image's archive, in a scratch file.
    pub fn save(&self, name: &str) -> Result<Region> {
        // A name with no tag would export every tag of the repository.
        let id = self.inspect(name)?.id;
        Region::spool(self.body(self.request(Method::GET, &format!("images/{id}/get")))?)
    }

    /// Copies the file out of a container that is never started: an export would take every layer.
    pub fn sealed_file(&self, name: &str, path: &str) -> Result<Option<Vec<u8>>> {
        let image = self.inspect(name)?;
        if !image.config.is_some_and(|process| process.is_sealed()) {
            return Ok(None);
        }
        let create = self
            .request(Method::POST, "containers/create")
            .json(&json!({ "Image": image.id, "NetworkDisabled": true }));
        let container = format!("containers/{}", self.json::<Identified>(create)?.id);
        let tar = self
            .body(self.request(Method::GET, &format!("{container}/archive")).query(&[("path", path)]))
            .and_then(Region::spool);
        self.send(self.request(Method::DELETE, &container).query(&[("v", "1")]))?;
        let entry = Reader::new(tar?).next()?.context("Docker sent an empty archive")?;
        read_limited(entry.content.stored, MAX_MANIFEST_BYTES, "the signed manifest").map(Some)
    }

    /// Loads the image as `name`, and returns the layers that did not have to be sent.
    pub fn load(&self, image: &Outer, name: &str, meter: &Meter) -> Result<HashSet<BlobId>> {
        let shared = &image.layers[..self.shared_layers(image, name)?];
        // A layer may be removed meanwhile, and not every image store accepts an archive with gaps.
        if !shared.is_empty() && self.load_without(image, name, shared.len(), meter).is_ok() {
            shared.iter().for_each(|layer| meter.advance(layer.descriptor.size));
            return Ok(shared.iter().map(|layer| layer.id()).collect());
        }
        self.load_without(image, name, 0, meter).map(|()| HashSet::new())
    }

    /// Docker keeps a layer together with those below it, so only the lowest ones can be shared.
    fn shared_layers(&self, image: &Outer, name: &str) -> Result<usize> {
        let filters = json!({ "reference": [repository_and_tag(name)?.0] }).to_string();
        let relatives: Vec<Identified> =
            self.json(self.request(Method::GET, "images/json").query(&[("filters", filters)]))?;
        let stacks = relatives
            .iter()
            .take(MAX_RELATIVES)
            .filter_map(|relative| self.inspect(&relative.id).ok()?.root_fs.layers);
        Ok(stacks
            .map(|stack| stack.iter().zip(&image.layers).take_while(|(id, layer)| **id == layer.id()).count())
            .max()
            .unwrap_or(0))
    }

    fn load_without(&self, image: &Outer, name: &str, omit: usize, meter: &Meter) -> Result<()> {
        let body = Body::wrap_stream(http::upload(meter.reader(archive::build(image, Some(name), omit)?)));
        let request = self
            .request(Method::POST, "images/load")
            .query(&[("quiet", "1")])
            .header(CONTENT_TYPE, "application/x-tar")
            .body(body);
        let answer = read_limited(self.body(request)?, oci::MAX_DOCUMENT, "Docker's answer")?;
        if let Some(error) = serde_json::Deserializer::from_slice(&answer)
            .into_iter::<Failure>()
            .find_map(|line| line.ok()?.error)
        {
            bail!("Docker did not load the image: {error}");
        }
        let loaded = self.inspect(name)?.root_fs.layers.unwrap_or_default();
        ensure!(
            loaded.into_iter().eq(image.layers.iter().map(|layer| layer.id())),
            "Docker has another image under that name after the load"
        );
        Ok(())
    }

    fn inspect(&self, name: &str) -> Result<Inspected> {
        self.json(self.request(Method::GET, &format!("images/{name}/json")))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://localhost/{path}"))
    }

    fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        oci::parse(
            &read_limited(self.body(request)?, oci::MAX_DOCUMENT, "Docker's answer")?,
            "Docker's answer",
        )
    }

    fn body(&self, request: RequestBuilder) -> Result<impl std::io::Read + use<>> {
        Ok(http::Download::new(&self.runtime, Box::pin(self.send(request)?.bytes_stream())))
    }

    fn send(&self, request: RequestBuilder) -> Result<Response> {
        self.runtime.block_on(async {
            let unreachable = || {
                format!(
                    "cannot reach Docker at {}; start it, join the docker group, or set DOCKER_HOST",
                    self.socket
                )
            };
            let response = request.send().await.with_context(unreachable)?;
            let status = response.status();
            if !status.is_success() {
                let reason = response.json::<Failure>().await.ok().and_then(|failure| failure.error);
                bail!("Docker refused: {}", reason.unwrap_or_else(|| status.to_string()));
            }
            Ok(response)
        })
    }
}

//! What a VM of the warm pool does before it is attested: it runs a container of its own, and removes it.
//!
//! A real start then finds the guest's programs read and verified, the memory that it needs accepted, and
//! under emulation its code translated. All that runs comes from the measured root, under keys that are
//! thrown away. If any step fails, the VM stops.

use std::{fs, os::unix::fs::FileExt, slice, sync::Arc};

use serde_json::json;
use tcx_layer::{BLOCK, ImageConfig, Layer, block};
use tcx_pki::{BoxKey, Digest, Result, Secret, encoding::from_json, require};
use tcx_policy::{ContainerRequest, Plan};
use tcx_proto::{
    agent::{Interface, Prefix, Route},
    ports::{REHEARSAL_BLOCKS, REHEARSAL_LUNS, REHEARSAL_MIB},
    required,
};

use super::{Doing, Linux, blocking, disks, network::Network, writable};
use crate::{Image, Machine};

/// An EROFS file system that holds `/tini`.
const FILES: &str = "/usr/share/tcx/rehearsal";
const CONTEXT: &[u8] = b"rehearsal";

impl Linux {
    pub async fn rehearse(&self) -> Result<()> {
        // It shares nothing with `self` but the watch on children.
        let stage = Self::with(self.crun.clone());
        let ([writable_lun, layer_lun], key) = (REHEARSAL_LUNS, Secret::random());
        // As the keys of a bind arrive.
        let own = BoxKey::from_seed(&Secret::random());
        own.open(CONTEXT, &own.public().seal(CONTEXT, key.expose())?)?;
        let layer = write_layer(layer_lun, key.clone()).await?;
        stage.attach_writable(writable_lun, REHEARSAL_MIB, None).await?;
        let image = Image {
            layers: slice::from_ref(&layer),
            keys: &[Some(key)],
            luns: &[layer_lun],
            shares: Vec::new(),
            fills: Vec::new(),
            secrets: Vec::new(),
        };
        let (process, _pipes) = stage.create(image, &plan()?, true).await?;
        let mut network = Network::unconnected().await?;
        network.apply(&[interface()]).await?;
        process.start().await?;
        let status = process.wait().await;
        require!(status == 0, GuestFailed, "the guest's own container ended with status {status}");
        process.usage()?;
        process.delete().await?;
        network.apply(&[]).await?;
        stage.close_writable(layer.digest, Secret::random()).await?;

        let writable = required(stage.writable.into_inner().and_then(Arc::into_inner), "writable disk")?;
        let layers = stage.layers.into_inner();
        blocking(move || layers.dismantle().and_then(|()| writable.dismantle()).doing("clear up")).await
    }
}

async fn write_layer(lun: u32, key: Secret<96>) -> Result<Layer> {
    let disk = disks::find(lun).await?;
    blocking(move || {
        let mut files = fs::read(FILES).doing("read its own layer")?;
        files.resize((REHEARSAL_BLOCKS * BLOCK) as usize, 0);
        let (layer, bytes) = block::build(&files, Some(&key))?;
        let write = |disk: fs::File| disk.write_all_at(&bytes, 0).and_then(|()| disk.sync_all());
        writable::open(&disk).and_then(write).doing("write its own layer").map(|()| layer)
    })
    .await
}

fn plan() -> Result<Plan> {
    let grant =
        json!({"name": "own", "image": Digest([0; 32]), "capabilities": [], "args": ["/tini", "--version"]});
    let grant = from_json(grant.to_string().as_bytes(), "the guest's own terms")?;
    Plan::new(&ImageConfig::default(), &grant, &ContainerRequest::default())
}

/// With addresses that are reserved for documentation.
fn interface() -> Interface {
    let anywhere = Prefix { address: vec![0; 4], length: 0 };
    Interface {
        name: "own0".into(),
        mac: vec![2, 0, 0, 0, 0, 1],
        mtu: 1500,
        addresses: vec![Prefix { address: vec![192, 0, 2, 2], length: 24 }],
        routes: vec![Route { destination: Some(anywhere), gateway: vec![192, 0, 2, 1] }],
        without_ipv6: true,
    }
}

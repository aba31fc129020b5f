//! An owner's persistent volumes at the Deploy Service.

use tcx_pki::{Name, Result};
use tcx_proto::{
    common::Empty,
    deploy::{Volume, VolumeName, VolumeSize},
};
use tcx_transport::ask;

use crate::{Deploy, deploy::WHO};

impl Deploy {
    pub async fn create_volume(&self, name: &Name, bytes: u64) -> Result<Volume> {
        ask(WHO, self.vault.clone().create_volume(VolumeSize { name: name.to_string(), bytes })).await
    }

    /// In order of name.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        Ok(ask(WHO, self.vault.clone().list_volumes(Empty {})).await?.volumes)
    }

    pub async fn resize_volume(&self, name: &Name, bytes: u64) -> Result<Volume> {
        ask(WHO, self.vault.clone().resize_volume(VolumeSize { name: name.to_string(), bytes })).await
    }

    pub async fn accept_rollback(&self, name: &Name) -> Result<Volume> {
        ask(WHO, self.vault.clone().accept_rollback(VolumeName { name: name.to_string() })).await
    }

    pub async fn remove_volume(&self, name: &Name) -> Result<Volume> {
        ask(WHO, self.vault.clone().remove_volume(VolumeName { name: name.to_string() })).await
    }
}

//! The `Storage` service: the files of persistent volumes.

use tcx_pki::{Name, Result, require};
use tcx_proto::{
    Reply,
    common::Empty,
    host::{AttachVolumeRequest, RemoveVolumeRequest, VolumeLuns, storage_server::Storage},
    reply, required,
};
use tonic::Request;

use super::{Api, Caller, uninterrupted};
use crate::{
    error::blocking,
    quota,
    volumes::{self, Shelf},
};

#[tonic::async_trait]
impl Storage for Api {
    async fn attach(&self, request: Request<AttachVolumeRequest>) -> Reply<VolumeLuns> {
        reply(self.attach_volume(request.into_inner()).await)
    }

    async fn remove(&self, request: Request<RemoveVolumeRequest>) -> Reply<Empty> {
        let RemoveVolumeRequest { owner, id } = request.into_inner();
        let remove = async {
            self.require_unlimited()?;
            let owner = self.owner_or(&owner)?;
            let domains = match &self.caller {
                Caller::Root(_) => self.parts.host.domains.all().to_vec(),
                Caller::Remote(_, domain) => vec![domain.clone()],
            };
            blocking(move || domains.iter().try_for_each(|domain| Shelf::of(domain, &owner).remove(&id)))
                .await
                .map(|()| Empty {})
        };
        reply(remove.await)
    }
}

impl Api {
    async fn attach_volume(&self, request: AttachVolumeRequest) -> Result<VolumeLuns> {
        let AttachVolumeRequest { vm, owner, volume, directory } = request;
        let (vm, owner, volume) = (self.running(&vm)?, self.owner_or(&owner)?, required(volume, "volume")?);
        let (id, tenant, config) =
            (volume.id.clone(), self.tenant()?.map(|(tenant, _)| tenant), &self.parts.host.config);
        require!(
            tenant.is_none() || directory.is_empty(),
            WrongRole,
            "only root on the host itself may name a path"
        );
        let (shelf, most) = (
            Shelf::of(self.parts.host.domains.of(&vm.record())?, &owner),
            config.limit_of(&owner, quota::UNLIMITED).disk_mib,
        );
        let open = async move {
            match tenant {
                Some(tenant) => tenant.with_store(move |store, vms| store.open_volume(&volume, vms)).await,
                None if directory.is_empty() => {
                    blocking(move || {
                        shelf.open(&volume, |more| quota::require_disk(&owner, most, shelf.used() + more))
                    })
                    .await
                }
                None => blocking(move || volumes::open_in(directory.as_ref(), &volume)).await,
            }
        };
        uninterrupted(async move { vm.attach_volume(&id, open).await }).await
    }

    /// Only root may name one.
    fn owner_or(&self, named: &str) -> Result<Name> {
        self.owner()?.map_or_else(|| named.parse(), |own| Ok(own.clone()))
    }
}

//! The `Tenancy` service: a remote owner's leases, layers, disks and quota.

use std::sync::Arc;

use tcx_pki::{Result, Role, refusal};
use tcx_proto::{
    Reply,
    common::Empty,
    host::{Address, DiskName, Lease, Piece, Quota, Stored, VmId, tenancy_server::Tenancy},
    reply,
};
use tonic::{Request, Streaming};

use super::{Api, next};
use crate::tenants::{Tenant, Terms};

#[tonic::async_trait]
impl Tenancy for Api {
    async fn renew(&self, request: Request<VmId>) -> Reply<Lease> {
        let renew = |(_, terms): (_, &Terms)| {
            self.running(&request.get_ref().id)?.renew();
            Ok(Lease { seconds: terms.lease.as_secs() })
        };
        reply(self.as_tenant().and_then(renew))
    }

    async fn upload(&self, request: Request<Streaming<Piece>>) -> Reply<Stored> {
        reply(self.take_pieces(request.into_inner()).await)
    }

    async fn discard(&self, request: Request<DiskName>) -> Reply<Empty> {
        let discard = async {
            let (tenant, name) = (self.as_tenant()?.0, request.into_inner().name);
            tenant.with_store(move |store, vms| store.discard(&name, vms)).await.map(|()| Empty {})
        };
        reply(discard.await)
    }

    async fn expose(&self, request: Request<VmId>) -> Reply<Address> {
        let expose = async {
            let (owner, vm) = (self.as_tenant()?.0, self.running(&request.get_ref().id)?);
            Ok(Address { address: self.parts.tenants.expose(&owner.name, &vm).await?.octets().into() })
        };
        reply(expose.await)
    }

    async fn get_quota(&self, _: Request<Empty>) -> Reply<Quota> {
        let quota = async {
            let ((tenant, terms), credential) =
                (self.as_tenant()?, &self.parts.host.domains.first().credential);
            Ok(Quota {
                host: credential
                    .domain
                    .verify_undated(&credential.chain, Role::Host)?
                    .subject
                    .name
                    .to_string(),
                used: Some(tenant.used().await?),
                limit: Some(tenant.limit),
                lease_seconds: terms.lease.as_secs(),
            })
        };
        reply(quota.await)
    }
}

impl Api {
    fn as_tenant(&self) -> Result<(Arc<Tenant>, &Terms)> {
        self.tenant()?.ok_or_else(|| refusal!(WrongRole, "this call is for a remote owner"))
    }

    async fn take_pieces(&self, mut incoming: Streaming<Piece>) -> Result<Stored> {
        let (tenant, mut bytes) = (self.as_tenant()?.0, 0);
        let _turn = tenant.turn_to_upload().await?;
        while let Some(piece) = next(&mut incoming, "the next piece").await? {
            bytes = tenant.with_store(move |store, vms| store.put(&piece, vms)).await?;
        }
        Ok(Stored { bytes })
    }
}

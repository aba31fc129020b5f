//! Which part of the service answers each call.

use tcx_pki::Digest;
use tcx_proto::{
    Reply,
    common::{BindRequest, Binding, Chain, Empty, Nonce, Signed, Version, selector::Stored},
    deploy::{
        AcmeChallenge, Announcement, AuditPage, AuditRequest, CredentialList, CredentialName,
        CredentialRequest, Delivery, DeliveryRequest, EnrolRequest, Enrolment, GrantId, GrantList, Holders,
        HostList, HostStates, HostStatesRequest, ImageId, Item, ListGrantsRequest, Location, NameQuery,
        Needs, Origin, Origins, PutGrantRequest, ReissueRequest, RootVmRequest, SecretId, SecretList,
        ServedName, Volume, VolumeList, VolumeName, VolumeSize, deploy_server::Deploy,
        directory_server::Directory, members_server::Members, oversight_server::Oversight,
        vault_server::Vault, warrants_server::Warrants,
    },
    reply,
};
use tonic::Request;

use super::Api;
use crate::Service;

fn grant_id(id: Digest) -> GrantId {
    GrantId { id: id.to_string() }
}

#[tonic::async_trait]
impl Deploy for Api {
    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn time(&self, request: Request<Nonce>) -> Reply<Signed> {
        self.run("time", request, |service, _, Nonce { nonce }| service.signed_time(&nonce)).await
    }

    async fn references(&self, request: Request<Empty>) -> Reply<Signed> {
        self.run("references", request, |service, _, _| service.signed_references()).await
    }

    async fn root_vms(&self, request: Request<Empty>) -> Reply<Signed> {
        self.run("root_vms", request, |service, _, _| service.signed_root_vms()).await
    }

    async fn enrol(&self, request: Request<EnrolRequest>) -> Reply<Enrolment> {
        self.run("enrol", request, Service::enrol).await
    }

    async fn attest_root_vm(&self, request: Request<RootVmRequest>) -> Reply<Chain> {
        self.run("attest_root_vm", request, |service, session, request| {
            Ok(Chain { certificates: service.attest_root_vm(session, request)? })
        })
        .await
    }

    async fn bind(&self, request: Request<BindRequest>) -> Reply<Binding> {
        self.run("bind", request, Service::bind).await
    }

    async fn bind_again(&self, request: Request<BindRequest>) -> Reply<Binding> {
        self.run("bind_again", request, Service::bind_again).await
    }

    async fn foresee(&self, request: Request<Stored>) -> Reply<Needs> {
        self.run("foresee", request, Service::foresee).await
    }

    async fn locate(&self, request: Request<Stored>) -> Reply<Location> {
        self.run("locate", request, Service::locate).await
    }

    async fn put_origin(&self, request: Request<Origin>) -> Reply<Empty> {
        self.run("put_origin", request, |service, session, origin| {
            service.put_origin(session, origin).map(|()| Empty {})
        })
        .await
    }

    async fn check_sealer(&self, request: Request<Signed>) -> Reply<Empty> {
        self.run("check_sealer", request, |service, session, Signed { envelope }| {
            service.check_sealer(session, &envelope).map(|()| Empty {})
        })
        .await
    }

    async fn get_origins(&self, request: Request<ImageId>) -> Reply<Origins> {
        self.run("get_origins", request, Service::get_origins).await
    }

    async fn announce(&self, request: Request<Announcement>) -> Reply<Empty> {
        self.run("announce", request, |service, session, announcement| {
            service.announce(session, announcement).map(|()| Empty {})
        })
        .await
    }

    async fn put_grant(&self, request: Request<PutGrantRequest>) -> Reply<GrantId> {
        self.run("put_grant", request, |service, session, grant| {
            service.put_grant(session, grant).map(grant_id)
        })
        .await
    }

    async fn renew_grant(&self, request: Request<Signed>) -> Reply<GrantId> {
        self.run("renew_grant", request, |service, session, grant| {
            service.renew_grant(session, &grant.envelope).map(grant_id)
        })
        .await
    }

    async fn revoke_grant(&self, request: Request<GrantId>) -> Reply<GrantId> {
        self.run("revoke_grant", request, |service, session, grant| {
            service.revoke_grant(session, &grant.id).map(grant_id)
        })
        .await
    }

    async fn list_grants(&self, request: Request<ListGrantsRequest>) -> Reply<GrantList> {
        self.run("list_grants", request, |service, session, request| service.list_grants(session, &request))
            .await
    }

    async fn list_hosts(&self, request: Request<Empty>) -> Reply<HostList> {
        self.run("list_hosts", request, |service, session, _| service.reachable_hosts(session)).await
    }
}

#[tonic::async_trait]
impl Directory for Api {
    async fn root_vms(&self, request: Request<Empty>) -> Reply<Signed> {
        Deploy::root_vms(self, request).await
    }

    async fn register(&self, request: Request<Signed>) -> Reply<Empty> {
        self.run("register", request, |service, session, signed| {
            service.register(session, signed.envelope).map(|()| Empty {})
        })
        .await
    }

    async fn look_up(&self, request: Request<NameQuery>) -> Reply<Holders> {
        self.run("look_up", request, Service::look_up).await
    }

    async fn references(&self, request: Request<Empty>) -> Reply<Signed> {
        Deploy::references(self, request).await
    }

    async fn deliver(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        self.run("deliver", request, Service::deliver).await
    }

    async fn use_volume(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        self.run("use_volume", request, Service::use_volume).await
    }
}

#[tonic::async_trait]
impl Vault for Api {
    async fn put_secret(&self, request: Request<Item>) -> Reply<Empty> {
        self.run("put_secret", request, |service, session, item| {
            service.put_secret(session, item).map(|()| Empty {})
        })
        .await
    }

    async fn list_secrets(&self, request: Request<Empty>) -> Reply<SecretList> {
        self.run("list_secrets", request, |service, session, _| service.list_secrets(session)).await
    }

    async fn remove_secret(&self, request: Request<SecretId>) -> Reply<Empty> {
        self.run("remove_secret", request, |service, session, id| {
            service.remove_secret(session, id).map(|()| Empty {})
        })
        .await
    }

    async fn create_volume(&self, request: Request<VolumeSize>) -> Reply<Volume> {
        self.run("create_volume", request, Service::create_volume).await
    }

    async fn list_volumes(&self, request: Request<Empty>) -> Reply<VolumeList> {
        self.run("list_volumes", request, |service, session, _| service.list_volumes(session)).await
    }

    async fn resize_volume(&self, request: Request<VolumeSize>) -> Reply<Volume> {
        self.run("resize_volume", request, Service::resize_volume).await
    }

    async fn accept_rollback(&self, request: Request<VolumeName>) -> Reply<Volume> {
        self.run("accept_rollback", request, |service, session, volume| {
            service.accept_rollback(session, &volume.name)
        })
        .await
    }

    async fn remove_volume(&self, request: Request<VolumeName>) -> Reply<Volume> {
        self.run("remove_volume", request, |service, session, volume| {
            service.remove_volume(session, &volume.name)
        })
        .await
    }
}

#[tonic::async_trait]
impl Oversight for Api {
    async fn audit(&self, request: Request<AuditRequest>) -> Reply<AuditPage> {
        self.run("audit", request, Service::audit_for_owner).await
    }

    async fn hosts(&self, request: Request<HostStatesRequest>) -> Reply<HostStates> {
        self.run("hosts", request, Service::hosts_for_owner).await
    }
}

#[tonic::async_trait]
impl Members for Api {
    async fn reissue(&self, request: Request<ReissueRequest>) -> Reply<Enrolment> {
        self.run_for_any("reissue", request, Service::reissue).await
    }

    async fn create_credential(&self, request: Request<CredentialRequest>) -> Reply<Chain> {
        self.run("create_credential", request, Service::create_credential).await
    }

    async fn list_credentials(&self, request: Request<Empty>) -> Reply<CredentialList> {
        self.run("list_credentials", request, |service, session, _| service.list_credentials(session)).await
    }

    async fn revoke_credential(&self, request: Request<CredentialName>) -> Reply<Empty> {
        self.run("revoke_credential", request, |service, session, name| {
            service.revoke_credential(session, name).map(|()| Empty {})
        })
        .await
    }
}

#[tonic::async_trait]
impl Warrants for Api {
    async fn clear(&self, request: Request<Signed>) -> Reply<Signed> {
        self.run("clear", request, Service::clear).await
    }

    async fn certify(&self, request: Request<Signed>) -> Reply<Chain> {
        self.run("certify", request, Service::certify_served).await
    }

    async fn challenge(&self, request: Request<ServedName>) -> Reply<AcmeChallenge> {
        self.run("challenge", request, Service::acme_challenge).await
    }
}

//! A connection to the Deploy Service.

use tcx_evidence::References;
use tcx_pki::{Credential, Digest, Domain, Result, Role, Time, require, statements::RootVmList};
use tcx_proto::{
    common::{Empty, Version},
    deploy::{
        deploy_client::DeployClient, directory_client::DirectoryClient, host_list,
        members_client::MembersClient, oversight_client::OversightClient, vault_client::VaultClient,
        warrants_client::WarrantsClient,
    },
};
use tcx_transport::{Clock, Session, ask, channel, greet, tls};
use tonic::transport::Channel;

use crate::tcp;

pub(crate) const WHO: &str = "the Deploy Service";

#[derive(Clone)]
pub struct Deploy {
    pub rpc: DeployClient<Channel>,
    pub directory: DirectoryClient<Channel>,
    pub vault: VaultClient<Channel>,
    pub oversight: OversightClient<Channel>,
    pub members: MembersClient<Channel>,
    pub warrants: WarrantsClient<Channel>,
    pub domain: Domain,
}

impl Deploy {
    pub async fn connect(address: &str, credential: &Credential) -> Result<Self> {
        Ok(dial(address, credential.domain.id(), Some(credential)).await?.0)
    }

    /// The time by the service's clock, which is the one that judges expiry.
    pub async fn now(&self) -> Result<Time> {
        let mut rpc = self.rpc.clone();
        Clock::default().sync(&self.domain, |nonce| ask(WHO, rpc.time(nonce))).await
    }

    pub async fn references(&self, now: Time) -> Result<References> {
        Ok(self.domain.open(&ask(WHO, self.rpc.clone().references(Empty {})).await?.envelope, now)?.document)
    }

    pub async fn root_vms(&self, now: Time) -> Result<RootVmList> {
        Ok(self.domain.open(&ask(WHO, self.rpc.clone().root_vms(Empty {})).await?.envelope, now)?.document)
    }

    /// The hosts that owners can reach.
    pub async fn hosts(&self) -> Result<Vec<host_list::Entry>> {
        Ok(ask(WHO, self.rpc.clone().list_hosts(Empty {})).await?.hosts)
    }
}

pub(crate) async fn dial(
    address: &str,
    domain: Digest,
    credential: Option<&Credential>,
) -> Result<(Deploy, Session)> {
    let io = tcp(WHO, address).await?;
    let tls = tls::connect(io, tls::Server { domain, role: Role::Service, now: None }, credential).await;
    let tls = tls.map_err(|e| e.context(format!("{WHO} at {address}")))?;
    credential.map(|own| require_no_older(&tls.session, own, address)).transpose()?;
    let channel = channel(tls.io).await?;
    let (members, warrants) = (MembersClient::new(channel.clone()), WarrantsClient::new(channel.clone()));
    let (mut rpc, directory) = (DeployClient::new(channel.clone()), DirectoryClient::new(channel.clone()));
    greet(WHO, rpc.hello(Version::ours())).await?;
    let (vault, oversight) = (VaultClient::new(channel.clone()), OversightClient::new(channel));
    Ok((Deploy { rpc, directory, vault, oversight, members, warrants, domain: tls.domain }, tls.session))
}

/// A service's key is replaced together with the CAs, so one from before `own`'s is no longer the service's.
fn require_no_older(session: &Session, own: &Credential, address: &str) -> Result<()> {
    let own = own.domain.verify_undated(&own.chain, Domain::claimed_role(&own.chain)?)?;
    require!(
        session.require(Role::Service)?.validity.from >= own.top().validity.from,
        RetiredKey,
        "{WHO} at {address} shows a key that the domain has replaced; if it was restored from an older backup, its operator must run `tcx-deploy ca rotate`"
    );
    Ok(())
}

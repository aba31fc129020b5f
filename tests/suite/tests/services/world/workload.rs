//! A VM whose grant says something of the network.

use std::{ops::Deref, sync::Arc};

use tcx_client::Identity;
use tcx_pki::Digest;
use tcx_policy::network::Network;
use tcx_proto::{
    agent::{ChannelList, Configure, Interface, Prefix, request::Call, response::Answer},
    common::Empty,
};

use super::{Image, Launch, Vm, wires::Wires};

pub struct Workload {
    pub vm: Vm,
    pub owner: Arc<Identity>,
    pub grant: Digest,
    pub image: Digest,
}

impl Deref for Workload {
    type Target = Wires;

    fn deref(&self) -> &Wires {
        &self.vm.machine.wires
    }
}

impl Workload {
    /// `rules` are `KEY VALUE`, between commas and spaces.
    pub async fn start(launch: Launch, owner: &Arc<Identity>, rules: &str) -> Self {
        let mut network = Network::default();
        for (key, value) in rules.split(", ").map(|rule| rule.split_once(' ').unwrap()) {
            network.add(key, value).unwrap();
        }
        let (image, vm) = (Image::of(owner), Vm::boot(launch).await.unwrap());
        let grant = image.grant(owner, None, |terms| terms.network = network).await;
        let addresses = vec![Prefix { address: vm.machine.wires.address().into(), length: 8 }];
        let interfaces = vec![Interface { addresses, ..Interface::default() }];
        let mut host = vm.as_host().await;
        host.bind(image.selector(None)).await.unwrap();
        host.call(Call::Configure(Configure { interfaces, ..Configure::default() })).await.unwrap();
        Self { vm, owner: owner.clone(), grant, image: image.id }
    }

    pub async fn channels(&self) -> ChannelList {
        let answer =
            self.vm.over_tls(&self.owner.credential, true).await.call(Call::ListChannels(Empty {})).await;
        let Ok(Some(Answer::Channels(list))) = answer else { panic!("{answer:?}") };
        list
    }

    /// Waits until its owner can read of a failure with these words.
    pub async fn has_failed(&self, words: &str) {
        let mut failed = Vec::new();
        for _ in 0..600 {
            failed = self.channels().await.failed;
            if failed.iter().flat_map(|entry| &entry.refusal).any(|refusal| refusal.message.contains(words)) {
                return;
            }
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        panic!("expected {words:?} in {failed:?}");
    }
}

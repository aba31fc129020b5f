//! An owner's secrets at the Deploy Service.

use std::collections::BTreeMap;

use tcx_pki::{Result, Time};
use tcx_policy::secrets::SecretName;
use tcx_proto::{
    common::{Empty, SecretBytes},
    deploy::{Item, SecretId},
};
use tcx_transport::ask;

use crate::{Deploy, deploy::WHO};

impl Deploy {
    pub async fn set_secret(&self, name: &SecretName, value: &[u8]) -> Result<()> {
        let item = Item { name: name.to_string(), value: Some(SecretBytes { secret: value.into() }) };
        ask(WHO, self.vault.clone().put_secret(item)).await.map(drop)
    }

    /// With when each was last set.
    pub async fn secrets(&self) -> Result<BTreeMap<SecretName, Time>> {
        let entries = ask(WHO, self.vault.clone().list_secrets(Empty {})).await?.secrets;
        entries.into_iter().map(|entry| Ok((entry.name.parse()?, Time(entry.changed)))).collect()
    }

    pub async fn remove_secret(&self, name: &SecretName) -> Result<()> {
        ask(WHO, self.vault.clone().remove_secret(SecretId { name: name.to_string() })).await.map(drop)
    }
}

//! Fetching the grant's secrets from the Deploy Service, through a host that may replay or swap the answer.

use tcx_guest::Guest;
use tcx_pki::{DeliveryNote, Digest, Document, Order, Result, Secret, random, refusal, require};
use tcx_policy::secrets::Values;
use tcx_proto::{
    Message,
    deploy::{Delivery, DeliveryRequest, Item, Parcel},
    required,
};
use tcx_transport::ask;

use crate::bind::Binding;

pub const HOST: &str = "the Host Service";

pub struct Delivered {
    pub state: Digest,
    pub secrets: Values,
    pub sealing_keys: Vec<(String, Secret)>,
}

/// `None` if nothing has changed since `known`.
pub async fn fetch(guest: &Guest, binding: &Binding, known: Option<Digest>) -> Result<Option<Delivered>> {
    let order = Order { version: Order::VERSION, nonce: random(), known };
    let request =
        DeliveryRequest { order: guest.certified()?.0.sign(&order)?, grant: binding.one_off.clone() };
    let delivery = async { ask(HOST, guest.directory().await?.deliver(request)).await };
    let Delivery { note, parcel } =
        delivery.await.map_err(|e| e.context("cannot fetch the grant's secrets"))?;

    let note = guest.domain.open::<DeliveryNote>(&note, guest.clock.now())?.document;
    require!(
        (note.vm, note.nonce) == (guest.key().signing.id(), order.nonce),
        ReplayedEvidence,
        "the host delivered the answer to another order for secrets"
    );
    // Anyone can encrypt to this VM.
    require!(
        note.parcel == Digest::of(&parcel),
        SwappedPolicy,
        "the host delivered other secrets than were sent"
    );
    if known == Some(note.state) {
        return Ok(None);
    }
    let parcel = Parcel::decode(&guest.encryption.open(DeliveryNote::CONTEXT, &parcel)?[..])
        .map_err(|_| refusal!(Malformed, "the Deploy Service's parcel is malformed"))?;
    let secret = |Item { name, value }| Ok((name.parse()?, required(value, "value")?.secret.into()));
    let key = |Item { name, value }| Ok((name, required(value, "value")?.try_into()?));
    Ok(Some(Delivered {
        state: note.state,
        secrets: Values(parcel.secrets.into_iter().map(secret).collect::<Result<_>>()?),
        sealing_keys: parcel.sealing_keys.into_iter().map(key).collect::<Result<_>>()?,
    }))
}

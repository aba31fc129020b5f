//! Byte streams over connections that break, and TLS.
#![cfg(test)]

use std::io::Cursor;

use futures_util::{StreamExt, stream};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tcx_pki::{Code, Credential, Result, Role, SigningKey, Subject, Time, Validity};
use tcx_proto::agent::{Data, Frame, frame::Kind};
use tcx_transport::{
    Session,
    stream::{Endpoint, WINDOW},
    tls,
};
use tokio::{io::AsyncReadExt, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;

/// One connection, which loses all but the first `frames` in each direction.
async fn connect(one: &Endpoint, other: &Endpoint, frames: (usize, usize)) {
    let ((to_other, from_one), (to_one, from_other)) = (mpsc::channel(4), mpsc::channel(4));
    let _ = tokio::join!(
        one.run(ReceiverStream::new(from_other).take(frames.0), to_other),
        other.run(ReceiverStream::new(from_one).take(frames.1), to_one)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(60) })]

    #[test]
    fn every_byte_arrives_once_however_connections_break(lengths in [0..1_500_000usize, 0..3usize], breaks in vec((0..12usize, 0..12usize), 0..8)) {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let [(sent, one, echoed), (answered, other, received)] = lengths.map(|length| {
                let data: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
                let (writer, mut reader) = tokio::io::duplex(50_000);
                let all = tokio::spawn(async move {
                    let mut all = Vec::new();
                    reader.read_to_end(&mut all).await.map(|_| all).unwrap()
                });
                (data.clone(), Endpoint::new(Cursor::new(data), writer), all)
            });
            for frames in breaks.into_iter().chain([(usize::MAX, usize::MAX)]) {
                connect(&one, &other, frames).await;
            }
            assert!(received.await.unwrap() == sent && echoed.await.unwrap() == answered);
        });
    }
}

#[tokio::test]
async fn a_peer_that_breaks_the_rules_is_refused() {
    let data = |offset, length| Kind::Data(Data { offset, data: vec![0; length].into() });
    for frames in [
        vec![data(0, 1)],
        vec![Kind::Resume(5)],
        vec![Kind::Resume(0), data(1, 1)],
        vec![Kind::Resume(0), data(0, WINDOW as usize + 1)],
        vec![Kind::Resume(0), Kind::End(0), data(0, 1)],
        vec![Kind::Resume(0), Kind::End(3)],
        vec![Kind::Resume(0), Kind::Ack(9)],
    ] {
        let (outgoing, _queue) = mpsc::channel(16);
        let incoming = stream::iter(frames.clone()).map(|kind| Frame { kind: Some(kind) });
        let refusal = Endpoint::sink(tokio::io::sink()).run(incoming, outgoing).await.unwrap_err();
        assert!(matches!(refusal.code, Code::Malformed | Code::OutOfOrder), "{refusal}");
    }
}

const VALID: Validity = Validity { from: Time(0), until: Time(10) };

fn member(root: &Credential, role: Role) -> Credential {
    role.issuer().map_or_else(
        || root.clone(),
        |issuer| member(root, issuer).delegate(&Subject::new(role, "a".parse().unwrap()), VALID).unwrap(),
    )
}

/// What the client and the server conclude, at their own times. The client means to reach a host.
async fn handshake(client: &Credential, server: &Credential, times: [u64; 2]) -> [Result<Session>; 2] {
    let (near, far) = tokio::io::duplex(1 << 16);
    let wanted = tls::Server { domain: server.domain.id(), role: Role::Host, now: Some(Time(times[0])) };
    let (connected, accepted) =
        tokio::join!(tls::connect(near, wanted, Some(client)), tls::accept(far, server, Time(times[1])));
    [connected.map(|connected| connected.session), accepted.map(|(_, session)| session)]
}

#[tokio::test]
async fn each_side_of_tls_checks_the_others_key_chain_and_dates() {
    let (root, foreign) = (Credential::new_root(VALID).unwrap(), Credential::new_root(VALID).unwrap());
    let (owner, host) = (member(&root, Role::Owner), member(&root, Role::Host));
    let [client, server] = handshake(&owner, &host, [5, 5]).await.map(Result::unwrap);
    assert_eq!(server.require(Role::Owner).unwrap().key, owner.key.public());
    assert_eq!(client.binding, server.binding);
    assert_ne!(client.binding, handshake(&owner, &host, [5, 5]).await[0].as_ref().unwrap().binding);

    let stolen = |credential: &Credential| Credential { key: SigningKey::generate(), ..credential.clone() };
    for (client, server, times, side, code) in [
        (&owner, &stolen(&host), [5, 5], 0, Code::Unavailable),
        (&stolen(&owner), &host, [5, 5], 1, Code::Unavailable),
        (&owner, &owner, [5, 5], 0, Code::WrongRole),
        (&member(&foreign, Role::Owner), &host, [5, 5], 1, Code::WrongDomain),
        (&owner, &host, [11, 5], 0, Code::ExpiredCertificate),
        (&owner, &host, [5, 11], 1, Code::ExpiredCertificate),
    ] {
        assert_eq!(handshake(client, server, times).await[side].as_ref().unwrap_err().code, code);
    }
}

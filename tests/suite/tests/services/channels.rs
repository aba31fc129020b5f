//! The socket for channels, as a program in the container uses it.

use std::{
    io::{self, IoSliceMut, Write},
    mem::MaybeUninit,
    net::TcpStream,
    os::fd::OwnedFd,
};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, SocketAddrUnix, SocketFlags, SocketType,
};
use serde_json::{Value, json};
use tcx_proto::deploy::NameQuery;

use crate::{world::workload::Workload, wrapped::Pair};

fn request(workload: &Workload, mut request: Value) -> OwnedFd {
    let agent =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    net::connect(&agent, &SocketAddrUnix::new(workload.socket()).unwrap()).unwrap();
    request.as_object_mut().unwrap().entry("version").or_insert(1.into());
    rustix::io::write(&agent, request.to_string().as_bytes()).unwrap();
    agent
}

fn receive(agent: &OwnedFd) -> (Value, Option<TcpStream>) {
    let (mut bytes, mut space) =
        (vec![0; 1 << 18], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got =
        net::recvmsg(agent, &mut [IoSliceMut::new(&mut bytes)], &mut control, net::RecvFlags::CMSG_CLOEXEC)
            .unwrap();
    let stream = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(TcpStream::from),
        _ => None,
    });
    (serde_json::from_slice(&bytes[..got.bytes]).unwrap(), stream)
}

fn listen(workload: &Workload, allow: &[&str]) -> OwnedFd {
    let agent = request(workload, json!({"op": "listen", "name": "db", "allow": allow}));
    let (answer, _) = receive(&agent);
    assert!(answer["listening"]["port"].is_u64(), "{answer}");
    agent
}

#[track_caller]
fn is_refused(workload: &Workload, asked: Value, code: &str, words: &str) {
    let (answer, stream) = receive(&request(workload, asked));
    let is_so =
        answer["error"]["code"] == code && answer["error"]["message"].as_str().unwrap().contains(words);
    assert!(is_so && stream.is_none(), "{answer}");
}

fn dial(name: &str) -> Value {
    json!({"op": "dial", "name": name})
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_is_its_owners_and_leads_to_a_listener_that_chooses_its_callers() {
    let Pair { hosts: [one, two], alice, bob, world: _world } = Pair::new().await;
    let db = Workload::start(two.agent_launch(), &alice, "name db, channels true").await;
    let bobs = Workload::start(one.agent_launch(), &bob, "name db, channels true").await;
    let web = Workload::start(one.agent_launch(), &alice, "name web, channels true").await;
    is_refused(&web, dial("db"), "not-found", "alice/db");
    is_refused(&web, json!({"op": "listen", "name": "db"}), "not-granted", "--name db");

    let (listener, _bobs) = (listen(&db, &[]), listen(&bobs, &["alice/*"]));
    is_refused(&db, json!({"op": "listen", "name": "db"}), "name-taken", "another listener");
    let (found, _) = receive(&request(&bobs, json!({"op": "lookup", "name": "alice/db"})));
    let (answer, near) = receive(&request(&web, dial("db")));
    let (caller, far) = receive(&listener);
    assert_eq!(
        found["holders"],
        json!([{"peer": answer["peer"], "addresses": found["holders"][0]["addresses"]}])
    );
    assert_eq!([&answer["peer"]["grant"], &caller["peer"]["names"]], [&json!(db.grant), &json!(["web"])]);
    let id = answer["peer"]["id"].as_str().unwrap();
    assert!(id.starts_with("spiffe://") && id.ends_with("/owner/alice"), "{id}");
    assert!(answer["peer"]["certificate"].as_str().unwrap().starts_with("-----BEGIN CERTIFICATE-----\nMII"));
    near.unwrap().write_all(b"hello").unwrap();
    assert_eq!(io::read_to_string(far.unwrap()).unwrap(), "hello");

    assert_eq!(receive(&request(&web, dial("bob/db"))).0["peer"]["owner"], "bob");
    is_refused(&bobs, dial("alice/db"), "not-granted", "bob/db on one is not among");
    is_refused(
        &web,
        json!({"op": "dial", "name": "db", "expect": [format!("grant:{}", web.grant)]}),
        "not-granted",
        "expected",
    );
    *web.route.lock().unwrap() = Some(
        bobs.front(
            receive(&request(&web, json!({"op": "lookup", "name": "bob/db"}))).0["holders"][0]["addresses"]
                [0]
            .as_str()
            .unwrap()
            .parse::<std::net::SocketAddr>()
            .unwrap()
            .port(),
        ),
    );
    is_refused(&web, dial("db"), "wrong-owner", "bob/db on one answers at the address of alice/db");

    drop(listener);
    while receive(&request(&web, json!({"op": "lookup", "name": "db"}))).0["error"]["code"] != "not-found" {}
    listen(&db, &[]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_that_answers_with_another_name_is_not_believed() {
    let Pair { hosts: [one, _], alice, bob, world: _world } = Pair::new().await;
    let bobs = Workload::start(one.agent_launch(), &bob, "name db, channels true").await;
    let (_listener, mut launch) = (listen(&bobs, &["alice/*"]), one.agent_launch());
    launch.relays.other_name = Some(NameQuery { owner: "bob".into(), name: "db".into() });
    let web = Workload::start(launch, &alice, "channels true").await;
    is_refused(&web, json!({"op": "lookup", "name": "db"}), "wrong-owner", "and not with alice/db");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_request_is_told_what_is_wrong() {
    let pair = Pair::new().await;
    let db =
        Workload::start(pair.hosts[0].agent_launch(), &pair.alice, "name db, channels true, wrap 16380=*")
            .await;
    for (asked, code, words) in [
        (json!({"version": 2, "op": "fly"}), "unsupported-version", "version 2"),
        (json!({"op": "fly"}), "malformed", "listen"),
        (json!({"op": "listen", "name": "db", "alow": []}), "malformed", "alow"),
        (json!({"op": "listen", "name": "db", "allow": ["*/db"]}), "malformed", "is not a peer"),
        (json!({"op": "listen", "name": "db", "port": 16380}), "malformed", "is wrapped"),
        (json!({"op": "listen", "name": "db", "address": "192.0.2.1:1"}), "malformed", "fixed port"),
        (dial("bob/*"), "malformed", "is not a name"),
    ] {
        is_refused(&db, asked, code, words);
    }
}

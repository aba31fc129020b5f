//! Wrapped ports, with the network choosing where each connection leads. And the host's proxy.

use std::{io, sync::Arc};

use tcx_client::Identity;
use tcx_pki::{Code, Role};
use tcx_proto::{
    agent::{Open, request::Call},
    common::Empty,
};
use tcx_transport::tls;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};

use crate::world::{Host, World, refused, workload::Workload};

/// Below the ports that this machine gives out by itself.
const PORT: u16 = 16379;

pub struct Pair {
    pub world: World,
    pub hosts: [Host; 2],
    pub alice: Arc<Identity>,
    pub bob: Arc<Identity>,
}

impl Pair {
    pub async fn new() -> Self {
        let world = World::new().await;
        let hosts = [Host::start(&world, "one").await, Host::start(&world, "two").await];
        Self { hosts, alice: world.owner("alice").await.into(), bob: world.owner("bob").await.into(), world }
    }

    /// On the second host, with what each connection brought.
    async fn server(
        &self,
        owner: &Arc<Identity>,
        rules: &str,
    ) -> (Workload, mpsc::UnboundedReceiver<String>) {
        let server = Workload::start(self.hosts[1].agent_launch(), owner, rules).await;
        let (listener, (tell, heard)) =
            (TcpListener::bind(server.app(PORT)).await.unwrap(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let mut text = [0; 512];
                let length = stream.read(&mut text).await.unwrap_or(0);
                let text = String::from_utf8_lossy(&text[..length]).into_owned();
                let _ = tell.send(text.clone());
                if text.starts_with("GET") {
                    let _ = stream.write_all(b"HTTP/1.0 418 Secret\r\nSecret: 1\r\n\r\nsecret").await;
                } else if stream.read(&mut [0]).await.is_ok() {
                    // Only after the half-close.
                    let _ = stream.write_all(text.to_uppercase().as_bytes()).await;
                }
            }
        });
        (server, heard)
    }

    /// On the first host, and led to `server`.
    async fn client(&self, owner: &Arc<Identity>, rules: &str, server: &Workload) -> Workload {
        let client = Workload::start(self.hosts[0].agent_launch(), owner, rules).await;
        *client.route.lock().unwrap() = Some(server.front(PORT));
        client
    }
}

async fn say(to: std::net::SocketAddr, text: &str) -> io::Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(to).await?, String::new());
    stream.write_all(text.as_bytes()).await?;
    stream.shutdown().await?;
    stream.read_to_string(&mut answer).await.map(|_| answer)
}

#[tokio::test]
async fn a_wrapped_port_takes_only_those_on_its_list() {
    let pair = Pair::new().await;
    let (alice, bob, out) = (&pair.alice, &pair.bob, "wrap-out 16379=alice/db");
    let by_grant = Workload::start(pair.hosts[0].agent_launch(), bob, out).await;
    let by_image = Workload::start(pair.hosts[0].agent_launch(), bob, out).await;
    let rules =
        format!("name db, wrap 16379=web,bob/grant:{},bob/image:{}", by_grant.grant.short(), by_image.image);
    let (server, mut heard) = pair.server(alice, &rules).await;
    for client in [pair.client(alice, &format!("name web, {out}"), &server).await, by_grant, by_image] {
        *client.route.lock().unwrap() = Some(server.front(PORT));
        assert_eq!(say(client.exit(PORT), "hello").await.unwrap(), "HELLO");
        assert_eq!(heard.recv().await.unwrap(), "hello");
    }

    for (owner, name, words) in
        [(bob, "web", "bob/web on one is not among"), (alice, "other", "alice/other on one is not among")]
    {
        let client = pair.client(owner, &format!("name {name}, {out}"), &server).await;
        say(client.exit(PORT), "hello").await.unwrap_err();
        tokio::join!(server.has_failed(words), client.has_failed(words));
    }
    assert_eq!(say(server.front(PORT), "hello").await.unwrap_or_default(), "");
    server.has_failed("plain traffic was dropped").await;
    let wanted =
        tls::Server { domain: alice.credential.domain.id(), role: Role::Vm, now: Some(pair.world.now()) };
    let stream = TcpStream::connect(server.front(PORT)).await.unwrap();
    let _owner = tls::connect(stream, wanted, Some(&alice.credential)).await.unwrap();
    server.has_failed("an owner cannot be used as that of a container VM").await;
    assert!(heard.is_empty());
    refused(
        server.vm.as_host().await.call(Call::ListChannels(Empty {})).await,
        Code::NotGranted,
        "only its owner",
    );
}

#[tokio::test]
async fn nothing_is_sent_but_to_the_workload_and_the_port_that_a_rule_expects() {
    let pair = Pair::new().await;
    for (owner, name, rule, words) in [
        (&pair.bob, "db", "16379=db", "bob/db on two answers there, and the rule expects alice/db"),
        (&pair.alice, "cache", "16379=db", "alice/cache on two answers there"),
        (&pair.alice, "db", "16379:80=db", "reached port/16379, and asked for port/80"),
    ] {
        let (server, mut heard) = pair.server(owner, &format!("name {name}, wrap 16379=alice/*")).await;
        let client = pair.client(&pair.alice, &format!("wrap-out {rule}"), &server).await;
        say(client.exit(PORT), "secret").await.unwrap_err();
        client.has_failed(words).await;
        assert_eq!(heard.try_recv().unwrap_or_default(), "");

        // Nor to one that speaks no TLS.
        *client.route.lock().unwrap() = Some(server.app(PORT));
        let sent = tokio::spawn(say(client.exit(PORT), "secret"));
        while let Some(text) = heard.recv().await {
            assert!(!text.contains("secret"));
            if !text.is_empty() {
                break;
            }
        }
        sent.abort();
    }
}

#[tokio::test]
async fn a_probe_learns_a_status_and_chooses_nothing() {
    let pair = Pair::new().await;
    let rules = "wrap 16379=*, probe 16379=/health;16379=/.tcx/listening";
    let (server, mut heard) = pair.server(&pair.alice, rules).await;
    let get = |path: &str| format!("GET {path} HTTP/1.1\r\nChosen: 1\r\n\r\n");
    for request in [get("/other"), get("/health?a"), get("/health").replace("GET", "PUT")] {
        assert_eq!(say(server.front(PORT), &request).await.unwrap_or_default(), "");
    }
    assert!(heard.is_empty());
    let answer = say(server.front(PORT), &get("/health")).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 418 ") && !answer.to_lowercase().contains("secret"), "{answer}");
    let asked = heard.recv().await.unwrap();
    assert!(asked.starts_with("GET /health HTTP/1.1\r\n") && !asked.contains("Chosen"), "{asked}");

    let idle = Workload::start(pair.hosts[1].agent_launch(), &pair.alice, rules).await;
    for (workload, status) in [(server, "HTTP/1.1 200 "), (idle, "HTTP/1.1 503 ")] {
        assert!(say(workload.front(PORT), &get("/.tcx/listening")).await.unwrap().starts_with(status));
    }
}

#[tokio::test]
async fn a_connection_that_the_network_cuts_short_is_reset() {
    let pair = Pair::new().await;
    let (server, mut heard) = pair.server(&pair.alice, "wrap 16379=*").await;
    let client = pair.client(&pair.alice, "wrap-out 16379=*", &server).await;
    let network = TcpListener::bind("127.0.0.1:0").await.unwrap();
    *client.route.lock().unwrap() = Some(network.local_addr().unwrap());
    let mut own = TcpStream::connect(client.exit(PORT)).await.unwrap();
    own.write_all(b"hello").await.unwrap();
    let (mut near, mut far) =
        (network.accept().await.unwrap().0, TcpStream::connect(server.front(PORT)).await.unwrap());
    tokio::select! { _ = tokio::io::copy_bidirectional(&mut near, &mut far) => panic!(), _ = heard.recv() => {} }
    near.shutdown().await.unwrap();
    assert_eq!(own.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn revoking_a_host_ends_its_channels_and_lets_none_begin() {
    let pair = Pair::new().await;
    let (server, mut heard) = pair.server(&pair.alice, "wrap 16379=*").await;
    let client = pair.client(&pair.alice, "wrap-out 16379=*", &server).await;
    let mut open = TcpStream::connect(client.exit(PORT)).await.unwrap();
    open.write_all(b"hello").await.unwrap();
    heard.recv().await.unwrap();
    assert!(client.channels().await.open[0].peer.ends_with(" on two"));

    pair.world.service.revoke_host(&"two".parse().unwrap()).unwrap();
    client.has_failed("the Root VM of host two is not on the list").await;
    assert_eq!(open.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    say(client.exit(PORT), "secret").await.unwrap_err();
    assert!(client.channels().await.open.is_empty());
}

#[tokio::test]
async fn the_host_has_only_the_ports_that_are_granted_to_its_proxy() {
    let pair = Pair::new().await;
    let workload =
        Workload::start(pair.hosts[0].agent_launch(), &pair.alice, "proxy-in 443, proxy-out 13128").await;
    let mut host = workload.vm.as_host().await;
    refused(host.open(Open { forward: 13128, ..Open::default() }).await, Code::NotGranted, "port 13128");
    refused(host.open(Open { accept: 443, ..Open::default() }).await, Code::NotGranted, "--proxy-out 443");
    host.open(Open { forward: 443, ..Open::default() }).await.unwrap();
    let _outward = TcpStream::connect(workload.front(13128)).await.unwrap();
    host.open(Open { accept: 13128, ..Open::default() }).await.unwrap();
}

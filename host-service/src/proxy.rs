//! `tcx-host proxy`: TCP to and from a VM over vsock, for one that has no network. It reads nothing of
//! what it carries, and the VM's grant says at which ports.

mod rules;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use tcx_client::{Agent, Opened, Route, host::Host};
use tcx_pki::{Code, Refusal, Result, refusal, require};
use tcx_proto::{agent::Open, host::VmId};
use tcx_transport::{deadline, stream::Endpoint};
use tokio::{
    io::{
        AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, copy_bidirectional_with_sizes,
    },
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinSet,
};

use self::rules::{Destination, Inbound, Outbound, Target, network};
use crate::{config::Config, error::During, serve::pause_accepting};

const BUFFER: usize = 64 * 1024;
const MAX_REQUEST: u64 = 8 * 1024;
const SETUP_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("ports").required(true).multiple(true)
)]
pub struct Arguments {
    /// The container's id, or the beginning of it
    container: String,
    /// Listen here (by default on 127.0.0.1), and connect to this port of the VM's loopback
    #[arg(long = "in", value_name = "[ADDRESS:]PORT=VM-PORT", group = "ports")]
    inbound: Vec<Inbound>,
    /// Take connections only from here [default: the loopback]
    #[arg(long, value_name = "ADDRESS[/BITS]", value_parser = network, value_delimiter = ',', requires = "inbound")]
    allow_from: Vec<IpNet>,
    /// Answer at this port of the VM's loopback: for one destination, or with none as an HTTP CONNECT proxy
    #[arg(long = "out", value_name = "VM-PORT[=HOST:PORT]", group = "ports")]
    outbound: Vec<Outbound>,
    /// Where a CONNECT request may lead: a name, an address or ADDRESS/BITS, and a port
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', requires = "outbound")]
    allow_to: Vec<Destination>,
    /// For each --in and each --out; more wait their turn
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    max_connections: u16,
}

struct Proxy {
    agent: Agent,
    arguments: Arguments,
}

/// Until the VM ends.
pub async fn run(config: &Config, arguments: Arguments) -> Result<()> {
    arguments.check()?;
    let host = Host::Local(config.socket());
    let id = find(&host, &arguments.container).await?;
    let agent = Agent::as_host(Route::Host { host: host.clone(), vm: id.clone() });
    let (proxy, mut tasks) = (Arc::new(Proxy { agent, arguments }), JoinSet::new());
    for &Inbound { listen, port } in &proxy.arguments.inbound {
        let listener = TcpListener::bind(listen).await.map_err(|e| {
            refusal!(Unavailable, "cannot listen on {listen}: {e}; choose another address for --in")
        })?;
        proxy.require_granted(port).await?;
        tracing::info!("{} leads to port {port} of the VM", listener.local_addr().during("listen")?);
        tasks.spawn(proxy.clone().listen(listener, port));
    }
    for rule in &proxy.arguments.outbound {
        tasks.spawn(proxy.clone().answer(rule.clone()));
    }
    tokio::select! {
        () = ended(&host, &id) => tracing::info!("the VM has ended"),
        Some(Ok(Err(refusal))) = tasks.join_next() => return Err(refusal),
    }
    Ok(())
}

impl Arguments {
    fn check(&self) -> Result<()> {
        for Inbound { listen, .. } in &self.inbound {
            require!(
                listen.ip().is_loopback() || !self.allow_from.is_empty(),
                Malformed,
                "nobody may connect to {listen}; add --allow-from, with 0.0.0.0/0,::/0 for anyone"
            );
        }
        let has_connect = self.outbound.iter().any(|rule| rule.to.is_none());
        require!(
            !has_connect || !self.allow_to.is_empty(),
            Malformed,
            "an --out has no destination; write --out PORT=HOST:PORT, or add --allow-to HOST:PORT"
        );
        require!(
            has_connect || self.allow_to.is_empty(),
            Malformed,
            "--allow-to is for CONNECT; add --out PORT with no destination, or leave it out"
        );
        for (number, rule) in self.outbound.iter().enumerate() {
            let is_new = self.outbound[..number].iter().all(|earlier| earlier.port != rule.port);
            require!(is_new, Malformed, "--out {} is given twice; keep one", rule.port);
        }
        Ok(())
    }

    fn admits(&self, from: SocketAddr) -> bool {
        let from = from.ip().to_canonical();
        if self.allow_from.is_empty() {
            from.is_loopback()
        } else {
            self.allow_from.iter().any(|net| net.contains(&from))
        }
    }
}

impl Proxy {
    async fn open(&self, open: Open) -> Result<Opened> {
        self.agent.lane().await?.open(open).await
    }

    /// Nothing need be listening there yet.
    async fn require_granted(&self, port: u16) -> Result<()> {
        let refusal = self.open(Open { forward: port.into(), ..Open::default() }).await.err();
        require!(
            refusal.is_none_or(|refusal| refusal.code != Code::NotGranted),
            NotGranted,
            "the VM does not let its host connect to port {port} (proxy_in); it needs `tcx grant --proxy-in {port}`, or the annotation io.tcx.proxy-in"
        );
        Ok(())
    }

    async fn listen(self: Arc<Self>, listener: TcpListener, port: u16) -> Result<Infallible> {
        let places = Arc::new(Semaphore::new(self.arguments.max_connections.into()));
        loop {
            let place = places.clone().acquire_owned().await;
            match listener.accept().await {
                Err(error) => pause_accepting(&error).await,
                Ok((_, from)) if !self.arguments.admits(from) => {
                    tracing::warn!("refused {from}, which is not in --allow-from")
                }
                Ok((stream, from)) => {
                    let proxy = self.clone();
                    tokio::spawn(async move {
                        match proxy.open(Open { forward: port.into(), ..Open::default() }).await {
                            Ok(opened) => carry(opened, stream).await,
                            Err(refusal) => tracing::warn!("cannot connect {from}: {refusal}"),
                        }
                        drop(place);
                    });
                }
            }
        }
    }

    async fn answer(self: Arc<Self>, Outbound { port, to }: Outbound) -> Result<Infallible> {
        let places = Arc::new(Semaphore::new(self.arguments.max_connections.into()));
        tracing::info!("answering at port {port} of the VM");
        loop {
            let place = places.clone().acquire_owned().await;
            let opened = match self.open(Open { accept: port.into(), ..Open::default() }).await {
                Ok(opened) => opened,
                Err(refusal) if refusal.code == Code::NotGranted => return Err(refusal),
                // None has come yet, or the Host Service is away.
                Err(_) => {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    continue;
                }
            };
            let (proxy, to) = (self.clone(), to.clone());
            tokio::spawn(async move {
                let outcome = match to {
                    Some(target) => serve_fixed(opened, &target).await,
                    None => proxy.serve_connect(opened).await,
                };
                if let Err(refusal) = outcome {
                    tracing::warn!("from port {port} of the VM: {refusal}");
                }
                drop(place);
            });
        }
    }

    async fn serve_connect(&self, opened: Opened) -> Result<()> {
        let (near, far) = tokio::io::duplex(BUFFER);
        let mut client = BufReader::new(near);
        let converse = async move {
            let connect = async {
                let target = requested(&mut client).await?;
                let is_allowed = self.arguments.allow_to.iter().any(|allowed| allowed.has(&target));
                require!(is_allowed, NotGranted, "refused {target}, which is not in --allow-to");
                dial(&target).await
            };
            let connected = deadline(SETUP_TIMEOUT, "its request", connect).await;
            let status = match connected.as_ref().map_err(|refusal| refusal.code) {
                Ok(_) => "200 OK",
                Err(Code::NotGranted) => "403 Forbidden\r\nContent-Length: 0",
                Err(Code::Malformed) => "400 Bad Request\r\nContent-Length: 0",
                Err(_) => "502 Bad Gateway\r\nContent-Length: 0",
            };
            // Either end may hang up.
            let _ = client.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).await;
            let _ = copy_bidirectional_with_sizes(&mut client, &mut connected?, BUFFER, BUFFER).await;
            Ok(())
        };
        let endpoint = Endpoint::socket(far);
        let (mut converse, mut stream) = (std::pin::pin!(converse), std::pin::pin!(opened.run(&endpoint)));
        // Whichever ends first, the other has a while to pass on what is left.
        tokio::select! {
            outcome = &mut converse => {
                let _ = tokio::time::timeout(tcx_transport::CALL_TIMEOUT, stream).await;
                outcome
            }
            ended = &mut stream => if ended.is_ok() { converse.await } else { Ok(()) },
        }
    }
}

async fn serve_fixed(opened: Opened, target: &Target) -> Result<()> {
    carry(opened, dial(target).await?).await;
    Ok(())
}

async fn carry(opened: Opened, stream: TcpStream) {
    // Without it, small writes are only slower. And either end may hang up.
    let _ = stream.set_nodelay(true);
    let _ = opened.run(&Endpoint::socket(stream)).await;
}

async fn dial(target: &Target) -> Result<TcpStream> {
    let connect = async {
        let stream = TcpStream::connect((target.host.as_str(), target.port)).await;
        stream
            .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
            .map_err(|e| refusal!(Unavailable, "cannot reach {target}: {e}"))
    };
    deadline(SETUP_TIMEOUT, &target.to_string(), connect).await
}

async fn requested(client: &mut BufReader<DuplexStream>) -> Result<Target> {
    let not_connect = || {
        refusal!(Malformed, "the request is no HTTP CONNECT; set HTTPS_PROXY, or give --out a destination")
    };
    let mut lines = client.take(MAX_REQUEST).lines();
    let mut next = async || lines.next_line().await.ok().flatten().ok_or_else(not_connect);
    let first = next().await?;
    let ["CONNECT", target, _] = first.split(' ').collect::<Vec<_>>()[..] else { return Err(not_connect()) };
    while !next().await?.is_empty() {}
    target.parse().map_err(|_: Refusal| not_connect())
}

async fn find(host: &Host, container: &str) -> Result<String> {
    let mut ids: Vec<_> = host.list().await?.into_iter().map(|vm| vm.id).collect();
    let is_whole = ids.iter().any(|id| id == container);
    ids.retain(
        |id| if is_whole { id == container } else { !container.is_empty() && id.starts_with(container) },
    );
    require!(ids.len() < 2, Malformed, "several VMs begin with {container:?}; give more of the id");
    ids.pop().ok_or_else(|| {
        refusal!(NotFound, "this host has no VM {container:?}; give its id, as `tcx ps` shows it")
    })
}

async fn ended(host: &Host, id: &str) {
    loop {
        let wait =
            async { host.connect().await?.wait(VmId { id: id.into() }).await.map_err(tcx_proto::refusal_of) };
        match wait.await {
            Err(refusal) if refusal.code != Code::NotFound => tokio::time::sleep(RETRY_PAUSE).await,
            _ => return,
        }
    }
}

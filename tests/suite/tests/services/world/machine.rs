//! In place of the guest's kernel: it records what the agent asks of it.

use std::{
    io::{self, Cursor},
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tcx_agent::{Diverted, Image, Machine, Pipes, Process, Volume, VolumeDisks};
use tcx_pki::{
    Digest, Result, Secret, refusal,
    volume::{Closed, State},
};
use tcx_policy::{Plan, network::Network};
use tcx_proto::agent::{Configure, Fill, Limits, Usage};
use tcx_transport::Io;
use tokio::{
    io::DuplexStream,
    net::{TcpListener, TcpStream, UnixListener},
};

use super::wires::Wires;

#[derive(Clone, Default)]
pub struct Recorder {
    effects: Arc<Mutex<Vec<String>>>,
    /// Of each container that was created.
    statuses: Arc<Mutex<Vec<Option<u32>>>>,
    starved: Arc<Mutex<Vec<usize>>>,
    /// Which of them this is, as a process.
    container: usize,
    pub wires: Arc<Wires>,
}

impl Recorder {
    /// What has happened since the last call.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.effects.lock().unwrap())
    }

    /// Ends the container that was created last.
    pub fn end_last(&self, status: u32) {
        *self.statuses.lock().unwrap().last_mut().unwrap() = Some(status);
    }

    pub fn starve_last(&self) {
        self.starved.lock().unwrap().push(self.statuses.lock().unwrap().len() - 1);
    }

    /// Other calls get their chance while it is under way, as with a real machine.
    async fn note_slowly(&self, effect: impl Into<String>) -> Result<()> {
        tokio::time::sleep(Duration::from_millis(50)).await;
        self.note(effect)
    }

    fn printing_environment(&self, plan: &Plan) -> (Box<dyn Process>, Pipes) {
        // It has a stdin whatever the plan says, so that only the policy keeps the host from it.
        let pipes = Pipes {
            stdin: Some(Box::new(tokio::io::sink())),
            stdout: Box::new(Cursor::new(plan.env.join("\n"))),
            stderr: Box::new(tokio::io::empty()),
        };
        (Box::new(self.clone()), pipes)
    }

    fn note(&self, effect: impl Into<String>) -> Result<()> {
        self.effects.lock().unwrap().push(effect.into());
        Ok(())
    }
}

#[async_trait]
impl Machine for Recorder {
    fn set_time(&self, _: Duration) -> Result<()> {
        Ok(())
    }

    async fn attach_writable(&self, _: u32, _: u32, earlier: Option<Secret>) -> Result<()> {
        self.note(earlier.map_or("writable".into(), |secret| format!("writable {}", secret.mac(b""))))
    }

    async fn bound_writable(&self, room: u64) -> Result<()> {
        self.note(format!("room {room}"))
    }

    async fn close_writable(&self, vm: Digest, secret: Secret) -> Result<()> {
        self.note(format!("close {vm} {}", secret.mac(b"")))
    }

    /// The LUN of its tags stands for what is on the disks, and that of its data for what they will hold.
    async fn check_volume(&self, given: VolumeDisks) -> Result<Box<dyn Volume>> {
        let [found, later] =
            given.luns.map(|lun| Closed { tags: Digest::of(&lun.to_be_bytes()), bytes: given.bytes });
        match given.expected {
            State::Clean(closed) if closed.tags != found.tags => Err(refusal!(BadVolume, "an older copy")),
            _ => Ok(Box::new(Disks(self.clone(), later))),
        }
    }

    async fn resolver(&self) -> Result<DuplexStream> {
        self.note("resolver").map(|()| tokio::io::duplex(1).0)
    }

    async fn frames(&self) -> Result<DuplexStream> {
        self.note("frames").map(|()| tokio::io::duplex(1).0)
    }

    async fn divert(&self, network: &Network) -> Result<Diverted> {
        Ok(self.wires.divert(network).await)
    }

    fn channel_socket(&self) -> Result<UnixListener> {
        Ok(self.wires.channel_socket())
    }

    fn api_socket(&self) -> Result<UnixListener> {
        Ok(UnixListener::bind(self.wires.socket().with_extension("api")).unwrap())
    }

    fn listen(&self, at: SocketAddr) -> Result<TcpListener> {
        Ok(self.wires.listen(at.port()))
    }

    async fn dial(&self, to: SocketAddr) -> io::Result<TcpStream> {
        self.wires.dial(to).await
    }

    async fn deliver(&self, to: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect(self.wires.app(to.port())).await
    }

    async fn configure(&self, _: &Configure) -> Result<()> {
        self.note("configure")
    }

    async fn connect(&self, port: u16) -> Result<Box<dyn Io>> {
        self.note(format!("connect {port}"))?;
        Ok(Box::new(tokio::io::duplex(1).0))
    }

    async fn create(&self, image: Image<'_>, plan: &Plan, _: bool) -> Result<(Box<dyn Process>, Pipes)> {
        image.secrets.iter().try_for_each(|files| self.put_secrets(files))?;
        let keys = image.keys.iter().flatten().count();
        self.note_slowly(format!("create {} with {keys} keys", plan.args.join(" "))).await?;
        let mut statuses = self.statuses.lock().unwrap();
        statuses.push(None);
        Ok(Self { container: statuses.len() - 1, ..self.clone() }.printing_environment(plan))
    }
}

#[async_trait]
impl Process for Recorder {
    async fn start(&self) -> Result<()> {
        self.note_slowly("start").await
    }

    async fn wait(&self) -> u32 {
        0
    }

    fn status(&self) -> Option<u32> {
        self.statuses.lock().unwrap()[self.container]
    }

    fn fill(&self, Fill { path, files, .. }: &Fill) -> Result<()> {
        files.iter().try_for_each(|file| {
            self.note(format!("fill {path}/{} {:o} {}", file.name, file.mode, file.user))
        })
    }

    fn put_secrets(&self, Fill { path, files, .. }: &Fill) -> Result<()> {
        files.iter().try_for_each(|file| {
            self.note(format!("secret {path}/{} {}", file.name, file.contents.escape_ascii()))
        })
    }

    async fn message(&self) -> Vec<u8> {
        b"last words".into()
    }

    fn kill(&self, signal: u32, _: bool) -> Result<()> {
        self.note(format!("signal {signal}"))
    }

    fn resize(&self, _: u16, _: u16) -> Result<()> {
        self.note("resize")
    }

    async fn exec(&self, plan: &Plan, _: bool) -> Result<(Box<dyn Process>, Pipes)> {
        self.note(format!("exec {} as {:?} in {}", plan.args.join(" "), plan.user, plan.working_dir))?;
        Ok(self.printing_environment(plan))
    }

    fn limit(&self, _: &Limits) -> Result<()> {
        self.note("limit")
    }

    fn usage(&self) -> Result<Usage> {
        self.note("usage").map(|()| Usage::default())
    }

    fn oom_kills(&self) -> u64 {
        0
    }

    fn was_starved(&self) -> bool {
        self.starved.lock().unwrap().contains(&self.container)
    }

    async fn oom_kills_above(&self, seen: u64) -> Result<u64> {
        Ok(seen + 1)
    }

    async fn freeze(&self, frozen: bool) -> Result<()> {
        self.note(format!("freeze {frozen}"))
    }

    async fn delete(&self) -> Result<()> {
        self.note_slowly("delete").await
    }
}

struct Disks(Recorder, Closed);

#[async_trait]
impl Volume for Disks {
    async fn mount(&self) -> Result<()> {
        self.0.note("mount")
    }

    fn directory(&self) -> std::path::PathBuf {
        "/nonexistent".into()
    }

    async fn close(&self) -> Result<Closed> {
        Ok(self.1)
    }

    async fn cut_off(&self) {
        self.0.note("cut off").unwrap();
    }
}

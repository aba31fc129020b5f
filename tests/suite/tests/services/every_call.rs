//! Each call and each stream that agent.proto has is put to the policy.

use tcx_pki::Code;
use tcx_proto::{
    agent::{
        Exec, Fill, Kill, Open, Pause, Resize, Stdio,
        open::{History, Share},
        request::Call,
    },
    common::Empty,
};

use crate::world::{
    pod::{Granted, TOKEN, id},
    refused,
};

const PROTO: &str = include_str!("../../../../crates/proto/proto/agent.proto");

/// The names of the fields of the block that `header` opens, without those of its inner messages.
fn fields(header: &str) -> Vec<&'static str> {
    let (before, block) = PROTO.split_once(&format!("{header} {{\n")).unwrap();
    let indent = before.rsplit('\n').next().unwrap();
    let (block, _) = block.split_once(&format!("\n{indent}}}")).unwrap();
    let own = block.lines().filter_map(|line| line.strip_prefix(indent)?.strip_prefix("  "));
    own.filter(|line| !line.starts_with([' ', '/']))
        .filter_map(|line| line.split_once(" = ")?.0.rsplit(' ').next())
        .collect()
}

#[tokio::test]
async fn another_owner_is_refused_every_call_and_every_stream() {
    let pod = Granted::running(|_| {}).await;
    let mut bob = pod.vm.over_tls(&pod.scene.world.owner("bob").await.credential, true).await;
    let (calls, app) = (fields("oneof call"), || Some(id("a")));
    assert!(calls.contains(&"bind") && calls.contains(&"fill"), "{calls:?}");
    for name in calls {
        let call = match name {
            // Any owner may ask for evidence, and the bind is spent. Both have tests of their own.
            "attest" | "bind" => continue,
            "attach_writable" => Call::AttachWritable(Default::default()),
            "configure" => Call::Configure(Default::default()),
            "create" => pod.asked("app", "b").call(),
            "start" => Call::Start(id("a")),
            "wait" => Call::Wait(id("a")),
            "kill" => Call::Kill(Kill { id: app(), signal: 9, all: false }),
            "resize" => Call::Resize(Resize { id: app(), rows: 1, columns: 1 }),
            "delete" => Call::Delete(id("a")),
            "exec" => Call::Exec(Exec { id: app(), request: b"{}".into(), is_tool: false }),
            "pause" => Call::Pause(Pause { container: "a".into(), paused: true }),
            "limit" => Call::Limit(Default::default()),
            "measure" => Call::Measure(id("a")),
            "wait_oom" => Call::WaitOom(Default::default()),
            "close_writable" => Call::CloseWritable(Empty {}),
            "list_channels" => Call::ListChannels(Empty {}),
            "take_volume" => Call::TakeVolume(Default::default()),
            "open_volume" => Call::OpenVolume(Default::default()),
            "close_volumes" => Call::CloseVolumes(Empty {}),
            "archived" => Call::Archived(Empty {}),
            "room" => Call::Room(0),
            "fill" => Call::Fill(Fill { container: "a".into(), path: TOKEN.into(), files: Vec::new() }),
            _ => panic!("the call {name} is new: put it to the policy in dispatch.rs, and add it here"),
        };
        refused(bob.call(call).await, Code::WrongOwner, "another owner");
    }

    let kinds = fields("message Open");
    assert!(kinds.contains(&"id") && kinds.contains(&"history") && !kinds.contains(&"follow"), "{kinds:?}");
    for name in kinds {
        let open = match name {
            "id" => Open { id: app(), stdio: Stdio::Stdout.into(), ..Open::default() },
            "stdio" => Open { id: app(), stdio: Stdio::Stdin.into(), ..Open::default() },
            "resolver" => Open { resolver: true, ..Open::default() },
            "frames" => Open { frames: true, ..Open::default() },
            "share" => Open { share: Some(Share::default()), ..Open::default() },
            "forward" => Open { forward: 80, ..Open::default() },
            "archive" => Open { archive: Some(Default::default()), ..Open::default() },
            "accept" => Open { accept: 80, ..Open::default() },
            "history" => Open { id: app(), history: Some(History::default()), ..Open::default() },
            _ => panic!("the stream {name} is new: put it to the policy in dispatch.rs, and add it here"),
        };
        refused(bob.open(open).await, Code::WrongOwner, "another owner");
    }
    assert_eq!(pod.vm.machine.take(), [""; 0]);
}

//! Further processes in a container.

use tcx_pki::Code;
use tcx_policy::ContainerRequest;
use tcx_proto::agent::{Exec, Kill, ProcessId, Resize, Stdio, request::Call};

use crate::world::{SECRET, Scene, process, refused};

fn id() -> ProcessId {
    ProcessId { process: "e".into(), ..process() }
}

fn exec(command: &str, change: fn(&mut ContainerRequest)) -> Call {
    let mut request = ContainerRequest { args: vec![command.into()], ..Default::default() };
    change(&mut request);
    Call::Exec(Exec { id: Some(id()), request: serde_json::to_vec(&request).unwrap(), is_tool: false })
}

/// Its first process may have all that a command may not.
async fn scene() -> Scene {
    Scene::with(|terms| {
        let container = &mut terms.containers[0];
        (container.exec, container.env) = ([vec!["probe".into()]].into(), vec!["PIN=1".into()]);
        (container.stdin, container.terminal, container.signals) = (true, true, [10].into());
    })
    .await
}

#[tokio::test]
async fn the_host_runs_only_a_granted_command_as_the_container_is() {
    let scene = scene().await;
    let vm = scene.running().await;
    let mut host = vm.as_host().await;
    vm.machine.take();
    refused(host.call(exec("sh", |_| {})).await, Code::NotGranted, "this command (exec)");
    let changes: [fn(&mut ContainerRequest); 7] = [
        |request| request.args.push("--more".into()),
        |request| request.stdin = true,
        |request| request.terminal = true,
        |request| request.user = Some("1:1".into()),
        |request| request.groups = vec![1],
        |request| request.working_dir = Some("/tmp".into()),
        // A right guess is refused as a wrong one is.
        |request| request.env = vec!["PIN=1".into()],
    ];
    for change in changes {
        refused(host.call(exec("probe", change)).await, Code::NotGranted, "(exec)");
    }
    for _ in 0..2 {
        host.call(exec("probe", |_| {})).await.unwrap();
    }
    assert_eq!(vm.machine.take(), [r#"exec probe as "" in /"#]);
}

#[tokio::test]
async fn the_host_gets_only_a_commands_status_and_may_only_kill_it() {
    let scene = scene().await;
    let mut host = scene.running().await.as_host().await;
    host.call(exec("probe", |_| {})).await.unwrap();
    assert_eq!(host.read_from(id(), Stdio::Stdout).await.unwrap(), "");
    refused(host.read_from(id(), Stdio::Stdin).await, Code::NotGranted, "(exec)");
    refused(
        host.call(Call::Resize(Resize { id: Some(id()), rows: 1, columns: 1 })).await,
        Code::NotGranted,
        "(exec)",
    );
    let kill = |signal| Call::Kill(Kill { id: Some(id()), signal, all: false });
    refused(host.call(kill(10)).await, Code::NotGranted, "(exec)");
    host.call(kill(9)).await.unwrap();
    host.call(Call::Wait(id())).await.unwrap();
}

#[tokio::test]
async fn only_the_owner_runs_what_it_likes_and_only_it_reads_that() {
    let scene = scene().await;
    let (vm, mallory) = (scene.running().await, scene.world.owner("mallory").await);
    let shell =
        || exec("sh", |request| (request.user, request.env) = (Some("1:1".into()), vec!["A=b".into()]));
    refused(
        vm.over_tls(&mallory.credential, true).await.call(shell()).await,
        Code::WrongOwner,
        "another owner",
    );

    let mut owner = vm.over_tls(&scene.alice.credential, true).await;
    vm.machine.take();
    owner.call(shell()).await.unwrap();
    refused(owner.call(exec("other", |_| {})).await, Code::OutOfOrder, "has this id");
    assert_eq!(vm.machine.take(), [r#"exec sh as "1:1" in /"#]);

    let mut host = vm.as_host().await;
    refused(host.read_from(id(), Stdio::Stdout).await, Code::NotGranted, "its owner");
    for call in
        [Call::Wait(id()), Call::Kill(Kill { id: Some(id()), signal: 9, all: false }), Call::Delete(id())]
    {
        refused(host.call(call).await, Code::NotGranted, "its owner");
    }
    let output = owner.read_from(id(), Stdio::Stdout).await.unwrap();
    assert!(output.contains(SECRET) && output.ends_with("A=b"), "{output}");
}

#[tokio::test]
async fn only_the_owner_runs_a_tool_whatever_commands_are_granted() {
    let scene = scene().await;
    let vm = scene.running().await;
    vm.machine.take();
    let Call::Exec(exec) = exec("probe", |_| {}) else { unreachable!() };
    let tool = Call::Exec(Exec { is_tool: true, ..exec });
    refused(vm.as_host().await.call(tool.clone()).await, Code::NotGranted, "only its owner");
    let mallory = scene.world.owner("mallory").await;
    refused(vm.over_tls(&mallory.credential, true).await.call(tool.clone()).await, Code::WrongOwner, "");
    vm.over_tls(&scene.alice.credential, true).await.call(tool).await.unwrap();
    assert_eq!(vm.machine.take(), [r#"exec probe as "0:0" in /"#]);
}

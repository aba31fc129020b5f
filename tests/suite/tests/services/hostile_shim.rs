//! A stand-in for a hostile shim, against a granted pod.

use futures_util::future::join_all;
use tcx_pki::Code::{self, Malformed, NotGranted, OutOfOrder, WrongImage};
use tcx_policy::{ContainerGrant, ContainerRequest, Logs, pod::Restart};
use tcx_proto::agent::{
    Exec, Fill, Kill, Open, ProcessId, Resize, Stdio, fill::File, open::History, request::Call,
    response::Answer,
};

use crate::world::{
    Image, SECRET,
    pod::{Asked, CONFIG, Granted, TOKEN, file, id},
    refused,
};

fn kill(container: &str, signal: u32) -> Call {
    Call::Kill(Kill { id: Some(id(container)), signal, all: false })
}

fn exec(request: &ContainerRequest, is_tool: bool) -> Call {
    let id = Some(ProcessId { container: "a".into(), process: "x".into() });
    Call::Exec(Exec { id, request: serde_json::to_vec(request).unwrap(), is_tool })
}

#[tokio::test]
async fn a_container_that_differs_from_its_grant_is_refused_and_the_pod_stays_sound() {
    let mut pod = Granted::initialised(|_| {}).await;
    let other = Image::of(&pod.scene.alice);
    let own_terms = serde_json::to_vec(&ContainerGrant::new(other.id)).unwrap();
    type Change<'a> = &'a dyn Fn(&mut Asked);
    let cases: &[(Change, Code, &str)] = &[
        (&|asked| asked.create.granted_as = "debug".into(), NotGranted, "no container \"debug\""),
        (&|asked| asked.create.terms.clone_from(&own_terms), NotGranted, "a container that it does not name"),
        (&|asked| asked.create.manifest.clone_from(&other.manifest), WrongImage, "(image)"),
        (&|asked| asked.create.key = Some((&other.key).into()), NotGranted, "may not bring"),
        (&|asked| asked.request.member = None, NotGranted, "outside its pod"),
        (&|asked| asked.request.args[0] = "sh".into(), NotGranted, "(args)"),
        (&|asked| asked.request.args.clear(), NotGranted, "(args)"),
        (
            &|asked| asked.request.env.push("LD_PRELOAD=/token/token".into()),
            NotGranted,
            "\"LD_PRELOAD\" (env)",
        ),
        (
            &|asked| asked.request.env.push("DB_SERVICE_HOST=10.0.0.1".into()),
            NotGranted,
            "\"DB_SERVICE_HOST\"",
        ),
        (&|asked| drop(asked.request.env.remove(0)), NotGranted, "leaving out the variable \"MODE\""),
        (&|asked| drop(asked.request.env.remove(1)), NotGranted, "leaving out the variable \"POD_IP\""),
        (&|asked| asked.request.env.push("MODE=prod".into()), NotGranted, "\"MODE\" twice"),
        (&|asked| asked.request.env[0] = "MODE=debug".into(), NotGranted, "value of the variable \"MODE\""),
        (
            &|asked| (asked.request.env[1], asked.request.args[1]) = ("POD_IP=;sh".into(), "--at=;sh".into()),
            NotGranted,
            "value of the variable \"POD_IP\"",
        ),
        (&|asked| asked.request.user = Some("7:7".into()), NotGranted, "(user); apply the pod"),
        (&|asked| asked.request.groups = vec![7], NotGranted, "(groups)"),
        (&|asked| asked.request.capabilities.extend(["CAP_SYS_ADMIN".into()]), NotGranted, "(capabilities)"),
        (&|asked| asked.request.stdin = true, NotGranted, "(stdin)"),
        (&|asked| asked.request.terminal = true, NotGranted, "(terminal)"),
        (&|asked| asked.member().shares_pids = true, NotGranted, "(shares_pids)"),
        (&|asked| asked.request.shares = [("/bin".into(), false)].into(), NotGranted, "\"/bin\" (shares)"),
        (&|asked| asked.member().copies.extend(["/bin".into()]), NotGranted, "mount at \"/bin\""),
        (&|asked| asked.member().message = Some("/key".into()), NotGranted, "mount at \"/key\""),
        (&|asked| asked.member().scratch.clear(), NotGranted, "leaving out the mount at \"/work\""),
        (&|asked| asked.member().copies.clear(), NotGranted, "leaving out the mount at \"/etc/app\""),
        (
            &|asked| asked.member().scratch.get_mut("/work").unwrap().sub_path = "other".into(),
            NotGranted,
            "mount at \"/work\"",
        ),
        (&|asked| asked.create.fills[1].path = "/work".into(), NotGranted, "any files at \"/work\""),
        (&|asked| drop(asked.create.fills.remove(0)), Malformed, "needs its files"),
        (&|asked| asked.create.fills[0].files[0] = file("conf", "evil"), NotGranted, "pinned file \"conf\""),
        (&|asked| asked.create.fills[1].files[0].mode = 0o120_777, NotGranted, "no link"),
    ];
    pod.vm.machine.take();
    for (change, code, words) in cases {
        let mut asked = pod.asked("app", "a");
        change(&mut asked);
        refused(pod.host.call(asked.call()).await, *code, words);
    }
    assert_eq!(pod.vm.machine.take(), [""; 0]);
    pod.run("app", "a").await.unwrap();
    assert_eq!(pod.vm.machine.take(), ["create run --at=10.0.0.7 with 2 keys", "start"]);
}

#[tokio::test]
async fn a_volume_is_updated_only_as_granted() {
    let mut pod = Granted::running(|_| {}).await;
    let fill = |path: &str, files: &[File]| {
        Call::Fill(Fill { container: "a".into(), path: path.into(), files: files.into() })
    };
    for (call, code, words) in [
        (fill(CONFIG, &[file("conf", "evil")]), NotGranted, "a change of the pinned file"),
        (fill(CONFIG, &[]), NotGranted, "a change of the pinned file"),
        (fill(CONFIG, &[file("conf", "safe"), file("more", "")]), NotGranted, "the file \"more\""),
        (fill(CONFIG, &[file("conf", "evil"), file("conf", "safe")]), Malformed, "twice"),
        (fill(TOKEN, &[file("", "")]), NotGranted, "the file \"\""),
        (fill(TOKEN, &[File { mode: 0o120_777, ..file("token", "/key") }]), NotGranted, "no link"),
        (fill(TOKEN, &[File { mode: 0o4755, ..file("token", "") }]), NotGranted, "setuid"),
        (fill(TOKEN, &[file("../token", "")]), Malformed, "plain relative path"),
        (fill(TOKEN, &[file("/token", "")]), Malformed, "plain relative path"),
        (fill(TOKEN, &[file("..data", "")]), Malformed, "plain relative path"),
        (fill("/work", &[]), NotGranted, "any files"),
    ] {
        refused(pod.host.call(call).await, code, words);
    }
    pod.host.call(fill(TOKEN, &[file("token", "new")])).await.unwrap();
    pod.host.call(fill(CONFIG, &[File { mode: 0, user: 7, ..file("conf", "safe") }])).await.unwrap();
    assert_eq!(pod.vm.machine.take(), ["fill /token/token 644 0", "fill /etc/app/conf 444 0"]);
}

#[tokio::test]
async fn the_hosts_file_cannot_take_the_place_of_a_mount_below_it() {
    let nested = format!("{TOKEN}/nested");
    let mut pod = Granted::initialised(|terms| {
        let app = terms.containers[2].member.as_mut().unwrap();
        app.copies.get_mut(TOKEN).unwrap().any = true;
        app.message = Some(nested.clone());
    })
    .await;
    let mut asked = pod.asked("app", "a");
    asked.member().message = None;
    asked.create.fills[1].files.push(file("beside", ""));
    let mut hiding = asked.clone();
    hiding.create.fills[1].files.push(file("nested/x", ""));
    refused(pod.host.call(hiding.call()).await, NotGranted, "in the way of another mount");
    pod.host.call(asked.call()).await.unwrap();
}

#[tokio::test]
async fn the_host_learns_only_exit_statuses_and_drives_nothing() {
    let mut pod = Granted::running(|_| {}).await;
    let probe = ContainerRequest { args: vec!["probe".into()], ..ContainerRequest::default() };
    let stream = |id, stdio: Stdio| Open { id: Some(id), stdio: stdio.into(), ..Open::default() };
    let probes = ProcessId { container: "a".into(), process: "x".into() };
    for (call, words) in [
        (
            exec(&ContainerRequest { args: vec!["sh".into()], ..probe.clone() }, false),
            "(exec); its owner can use `tcx exec`",
        ),
        (exec(&ContainerRequest { env: vec!["A=b".into()], ..probe.clone() }, false), "another environment"),
        (exec(&ContainerRequest { stdin: true, ..probe.clone() }, false), "stdin"),
        (exec(&probe, true), "only its owner"),
        (kill("a", 10), "SIGUSR1"),
        (Call::Resize(Resize { id: Some(id("a")), rows: 1, columns: 1 }), "(terminal)"),
    ] {
        refused(pod.host.call(call).await, NotGranted, words);
    }
    pod.host.call(exec(&probe, false)).await.unwrap();
    for (open, words) in [
        (stream(id("a"), Stdio::Stdin), "(stdin)"),
        (stream(probes.clone(), Stdio::Stdin), "only SIGKILL"),
        (Open { forward: 80, ..Open::default() }, "port 80"),
        (Open { id: Some(id("a")), history: Some(History::default()), ..Open::default() }, "only its owner"),
    ] {
        refused(pod.host.open(open).await, NotGranted, words);
    }
    assert_eq!(pod.host.read_from(probes, Stdio::Stdout).await.unwrap(), "");
    let log = pod.host.read_from(id("a"), Stdio::Stdout).await.unwrap();
    assert!(log.starts_with("tcx1 H ") && !log.contains(SECRET), "{log}");
    assert!(
        matches!(pod.host.call(Call::Wait(id("a"))).await, Ok(Some(Answer::Exit(exit))) if exit.message.is_empty())
    );
    assert_eq!(pod.vm.machine.take(), ["exec probe as \"\" in /"]);
}

#[tokio::test]
async fn what_a_grant_names_the_host_may_have() {
    let mut pod = Granted::running(|terms| {
        terms.pod.as_mut().unwrap().forwards.insert(80);
        terms.containers[2].member.as_mut().unwrap().host_reads_message = true;
    })
    .await;
    pod.host.open(Open { forward: 80, ..Open::default() }).await.unwrap();
    refused(pod.host.open(Open { forward: 81, ..Open::default() }).await, NotGranted, "port 81");
    refused(pod.host.open(Open { forward: 65536 + 80, ..Open::default() }).await, Malformed, "65535");
    assert!(
        matches!(pod.host.call(Call::Wait(id("a"))).await, Ok(Some(Answer::Exit(exit))) if exit.message == b"last words")
    );
}

#[tokio::test]
async fn output_that_nobody_may_read_reaches_nobody() {
    let mut pod = Granted::running(|terms| terms.logs = Logs::Nobody).await;
    assert_eq!(pod.host.read_from(id("a"), Stdio::Stdout).await.unwrap(), "");
    let history = Open { id: Some(id("a")), history: Some(History::default()), ..Open::default() };
    refused(
        pod.vm.over_tls(&pod.scene.alice.credential, true).await.open(history).await,
        NotGranted,
        "nobody",
    );
}

#[tokio::test]
async fn an_init_container_is_neither_skipped_nor_cut_short_nor_run_again() {
    let mut pod = Granted::with(|_| {}).await;
    let early = "before the init container init has succeeded";
    refused(pod.run("app", "a").await, NotGranted, early);
    for (run, is_started, signal, status) in [("i1", false, 0, 0), ("i2", true, 0, 1), ("i3", true, 15, 0)] {
        pod.host.call(pod.asked("init", run).call()).await.unwrap();
        if is_started {
            pod.host.call(Call::Start(id(run))).await.unwrap();
        }
        refused(pod.run("side", "s").await, NotGranted, early);
        if signal != 0 {
            pod.host.call(kill(run, signal)).await.unwrap();
        }
        pod.vm.machine.end_last(status);
        refused(pod.run("side", "s").await, NotGranted, early);
    }
    pod.run("init", "starved").await.unwrap();
    pod.vm.machine.starve_last();
    pod.vm.machine.end_last(0);
    refused(pod.run("side", "s").await, NotGranted, early);

    pod.run("init", "i4").await.unwrap();
    pod.vm.machine.end_last(0);
    pod.host.call(kill("i4", 15)).await.unwrap();
    pod.host.call(Call::Delete(id("i4"))).await.unwrap();
    refused(pod.run("init", "i5").await, NotGranted, "(restart)");

    pod.host.call(pod.asked("side", "s").call()).await.unwrap();
    refused(pod.run("app", "a").await, NotGranted, "side has started");
    pod.run("side", "s").await.unwrap();
    pod.run("app", "a").await.unwrap();
}

#[tokio::test]
async fn a_container_runs_again_only_as_its_policy_says() {
    for (restart, status, may) in [
        (Restart::Always, 0, true),
        (Restart::OnFailure, 1, true),
        (Restart::OnFailure, 0, false),
        (Restart::Never, 1, false),
    ] {
        let mut pod =
            Granted::running(|terms| terms.containers[2].member.as_mut().unwrap().restart = restart).await;
        refused(pod.run("app", "b").await, NotGranted, "twice at once");
        pod.vm.machine.end_last(status);
        pod.host.call(Call::Delete(id("a"))).await.unwrap();
        assert_eq!(pod.run("app", "b").await.is_ok(), may, "{restart:?} after {status}");
    }
}

#[tokio::test]
async fn calls_out_of_order_and_at_once_make_one_run() {
    let mut pod = Granted::initialised(|_| {}).await;
    refused(pod.host.call(Call::Start(id("a"))).await, Code::NotFound, "no such container");
    pod.vm.machine.take();
    let hosts = join_all((0..16).map(|_| pod.vm.as_host())).await;
    let attempts = hosts
        .into_iter()
        .enumerate()
        .map(async |(run, mut host)| host.call(pod.asked("app", &format!("a{run}")).call()).await);
    assert_eq!(join_all(attempts).await.iter().flatten().count(), 1);
    assert_eq!(pod.vm.machine.take().len(), 1);

    let probe = ContainerRequest { args: vec!["probe".into()], ..ContainerRequest::default() };
    let id = Some(ProcessId { container: "/app".into(), process: "x".into() });
    let early = Exec { id, request: serde_json::to_vec(&probe).unwrap(), is_tool: false };
    refused(pod.host.call(Call::Exec(early)).await, OutOfOrder, "has not started");
    refused(pod.host.call(Call::CloseWritable(Default::default())).await, OutOfOrder, "disk to keep");
}

#[tokio::test]
async fn a_start_that_races_a_deletion_still_counts_as_a_run() {
    let never =
        |terms: &mut tcx_policy::Terms| terms.containers[2].member.as_mut().unwrap().restart = Restart::Never;
    let mut pod = Granted::initialised(never).await;
    let mut other = pod.vm.as_host().await;
    pod.host.call(pod.asked("app", "a").call()).await.unwrap();
    pod.vm.machine.take();
    let _ = tokio::join!(other.call(Call::Delete(id("a"))), pod.host.call(Call::Start(id("a"))));
    let _ = pod.run("app", "b").await;
    let effects = pod.vm.machine.take();
    assert_eq!(effects.iter().filter(|effect| *effect == "start").count(), 1, "{effects:?}");
}

#[tokio::test]
async fn the_hosts_ids_cannot_lead_an_owner_to_another_container() {
    let mut pod = Granted::with(|terms| terms.containers[1].user = Some("7".into())).await;
    pod.run("init", "i").await.unwrap();
    pod.vm.machine.end_last(0);
    refused(pod.run("side", "/app").await, Malformed, "id of a container");
    pod.run("side", "app").await.unwrap();
    pod.run("app", "side").await.unwrap();
    pod.vm.machine.take();
    let mut owner = pod.vm.over_tls(&pod.scene.alice.credential, true).await;
    for (process, container) in ["", "/app", "/side"].into_iter().enumerate() {
        let id = Some(ProcessId { container: container.into(), process: process.to_string() });
        owner
            .call(Call::Exec(Exec { id, request: br#"{"args":["id"]}"#.into(), is_tool: false }))
            .await
            .unwrap();
    }
    assert_eq!(pod.vm.machine.take(), ["", "", "7"].map(|user| format!("exec id as {user:?} in /")));
}

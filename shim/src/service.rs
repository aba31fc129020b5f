//! containerd's task API, translated for the sandbox.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use async_trait::async_trait;
use containerd_shim::util::convert_to_any;
use containerd_shim_protos::{
    api::*,
    protobuf::MessageField,
    shim_async::Task,
    ttrpc::{Result, asynchronous::TtrpcContext},
};

use crate::{
    container::Container,
    error::{status, unimplemented},
    process::{Process, State},
    sandbox::Sandbox,
};

pub struct Service(pub Arc<Sandbox>);

impl Service {
    fn container(&self, id: &str) -> Result<Arc<Container>> {
        self.0.container(id).map_err(status)
    }

    fn process(&self, id: &str, exec_id: &str) -> Result<Arc<Process>> {
        self.container(id)?.process(exec_id).map_err(status)
    }
}

/// Runs a change of state to its end, even if containerd goes away meanwhile.
async fn transition<T: Send + 'static>(
    change: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(change).await.map_err(anyhow::Error::from).flatten().map_err(status)
}

#[async_trait]
impl Task for Service {
    async fn create(&self, _: &TtrpcContext, request: CreateTaskRequest) -> Result<CreateTaskResponse> {
        Ok(CreateTaskResponse {
            pid: transition(self.0.clone().create(request)).await?,
            ..Default::default()
        })
    }

    async fn start(&self, _: &TtrpcContext, request: StartRequest) -> Result<StartResponse> {
        let StartRequest { id, exec_id, .. } = request;
        let sandbox = self.0.clone();
        let pid = transition(async {
            if exec_id.is_empty() { sandbox.start(id).await } else { sandbox.start_exec(id, exec_id).await }
        })
        .await?;
        Ok(StartResponse { pid, ..Default::default() })
    }

    async fn delete(&self, _: &TtrpcContext, request: DeleteRequest) -> Result<DeleteResponse> {
        let (pid, exit) = match request.exec_id.as_str() {
            "" => transition(self.0.clone().delete(request.id)).await?,
            name => self.0.delete_exec(&request.id, name).map_err(status)?,
        };
        Ok(DeleteResponse {
            pid,
            exit_status: exit.status,
            exited_at: MessageField::some(exit.at.into()),
            ..Default::default()
        })
    }

    async fn wait(&self, _: &TtrpcContext, request: WaitRequest) -> Result<WaitResponse> {
        let exit = self.process(&request.id, &request.exec_id)?.exited().await;
        Ok(WaitResponse {
            exit_status: exit.status,
            exited_at: MessageField::some(exit.at.into()),
            ..Default::default()
        })
    }

    async fn kill(&self, _: &TtrpcContext, request: KillRequest) -> Result<Empty> {
        let sent = match request.exec_id.as_str() {
            "" => self.0.kill(&request.id, request.signal, request.all).await,
            name => self.0.kill_exec(&request.id, name, request.signal).await,
        };
        sent.map(|()| Empty::new()).map_err(status)
    }

    async fn state(&self, _: &TtrpcContext, request: StateRequest) -> Result<StateResponse> {
        let (container, process) =
            (self.container(&request.id)?, self.process(&request.id, &request.exec_id)?);
        let (status, exit) = match process.state() {
            State::Running if container.is_paused.load(Relaxed) => (Status::PAUSED, None),
            State::Created => (Status::CREATED, None),
            State::Running => (Status::RUNNING, None),
            State::Stopped(exit) => (Status::STOPPED, Some(exit)),
        };
        let stdio = process.stdio.clone();
        Ok(StateResponse {
            id: if request.exec_id.is_empty() { request.id } else { request.exec_id.clone() },
            exec_id: request.exec_id,
            bundle: container.bundle.display().to_string(),
            pid: container.pid,
            status: status.into(),
            stdin: stdio.stdin,
            stdout: stdio.stdout,
            stderr: stdio.stderr,
            terminal: stdio.terminal,
            exit_status: exit.map_or(0, |exit| exit.status),
            exited_at: exit.map(|exit| exit.at.into()).into(),
            ..Default::default()
        })
    }

    /// Only the holder: a guest's pids would name unrelated processes of the host.
    async fn pids(&self, _: &TtrpcContext, request: PidsRequest) -> Result<PidsResponse> {
        let holder = ProcessInfo { pid: self.container(&request.id)?.pid, ..Default::default() };
        Ok(PidsResponse { processes: vec![holder], ..Default::default() })
    }

    async fn close_io(&self, _: &TtrpcContext, request: CloseIORequest) -> Result<Empty> {
        let process = self.process(&request.id, &request.exec_id)?;
        if request.stdin {
            process.holds.close_stdin();
        }
        Ok(Empty::new())
    }

    async fn resize_pty(&self, _: &TtrpcContext, request: ResizePtyRequest) -> Result<Empty> {
        self.0
            .resize(&request.id, &request.exec_id, request.height, request.width)
            .await
            .map(|()| Empty::new())
            .map_err(status)
    }

    async fn connect(&self, _: &TtrpcContext, request: ConnectRequest) -> Result<ConnectResponse> {
        let task_pid = self.0.container(&request.id).map_or(0, |container| container.pid);
        Ok(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid,
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }

    async fn shutdown(&self, _: &TtrpcContext, _: ShutdownRequest) -> Result<Empty> {
        self.0.shut_down();
        Ok(Empty::new())
    }

    async fn exec(&self, _: &TtrpcContext, request: ExecProcessRequest) -> Result<Empty> {
        self.0.add_exec(request).map(|()| Empty::new()).map_err(status)
    }

    async fn pause(&self, _: &TtrpcContext, request: PauseRequest) -> Result<Empty> {
        transition(self.0.clone().pause(request.id, true)).await.map(|()| Empty::new())
    }

    async fn resume(&self, _: &TtrpcContext, request: ResumeRequest) -> Result<Empty> {
        transition(self.0.clone().pause(request.id, false)).await.map(|()| Empty::new())
    }

    async fn checkpoint(&self, _: &TtrpcContext, _: CheckpointTaskRequest) -> Result<Empty> {
        Err(status(unimplemented("checkpoint")))
    }

    async fn update(&self, _: &TtrpcContext, request: UpdateTaskRequest) -> Result<Empty> {
        transition(self.0.clone().update(request.id, request.resources.value.clone()))
            .await
            .map(|()| Empty::new())
    }

    async fn stats(&self, _: &TtrpcContext, request: StatsRequest) -> Result<StatsResponse> {
        let metrics = self.0.metrics(&request.id).await.map_err(status)?;
        let stats = convert_to_any(Box::new(metrics)).map_err(|error| status(error.into()))?;
        Ok(StatsResponse { stats: MessageField::some(stats), ..Default::default() })
    }
}

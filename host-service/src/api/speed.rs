//! The `Speed` service: readiness, the warm pool's state, and the phases of starts.

use tcx_proto::{
    Reply,
    common::Empty,
    host::{Pool, Start, Starts, speed_server::Speed},
    reply,
};
use tonic::Request;

use super::Api;

#[tonic::async_trait]
impl Speed for Api {
    async fn started(&self, request: Request<Start>) -> Reply<Empty> {
        let Start { id, phases, .. } = request.into_inner();
        let vm = self.own(&id).and_then(|id| self.parts.fleet.get(&id));
        reply(
            vm.and_then(|vm| self.parts.fleet.starts.add(&vm, phases, &self.parts.host.metrics))
                .map(|()| Empty {}),
        )
    }

    async fn list_starts(&self, _: Request<Empty>) -> Reply<Starts> {
        reply(self.require_root().map(|()| Starts { starts: self.parts.fleet.starts.list() }))
    }

    async fn get_pool(&self, _: Request<Empty>) -> Reply<Pool> {
        reply(self.require_root().map(|()| self.parts.fleet.pool.describe()))
    }

    async fn ready(&self, _: Request<Empty>) -> Reply<Empty> {
        reply(self.require_root().and_then(|()| self.parts.host.domains.readiness()).map(|()| Empty {}))
    }
}

//! Checks each request's role, and hands it to the part that serves it.

use std::sync::{Arc, OnceLock};

use wasmgrid_client::Grid;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::PartitionId;
use wasmgrid_net::message::{AdminRequest, AdminResponse, CallInfo, NodeReport, OneGet, Request};
use wasmgrid_net::{Handler, Reply, Role};

use crate::feed::Watchers;
use crate::jobs::{Calls, Jobs};
use crate::postgres::Port;
use crate::requests::Requests;
use crate::sql::Sql;
use crate::{admin, data, feed, roles, scan, transactions};

/// What every part of a node may use.
#[derive(Clone)]
pub(crate) struct Services {
    pub cluster: Cluster,
    /// For the calls that this node coordinates.
    pub grid: Grid,
    pub calls: Calls,
    pub watchers: Arc<Watchers>,
}

pub(crate) struct Dispatcher {
    pub services: Services,
    jobs: Jobs,
    pub sql: Sql,
    pub postgres: OnceLock<Arc<Port>>,
    certificate_expires: i64,
    pub requests: Requests,
}

impl Services {
    /// Whether the map has this node as a partition's primary.
    pub fn leads(&self, at: PartitionId) -> bool {
        self.cluster.map().assignment(at).is_ok_and(|owners| owners.primary() == Some(self.cluster.id()))
    }

    /// The jobs, queries and transactions on this node. A transaction is there once for each of its partitions.
    pub fn running(&self) -> Vec<CallInfo> {
        [self.calls.list(), self.cluster.transactions().list()].concat()
    }
}

impl Dispatcher {
    pub fn new(services: Services, jobs: Jobs, certificate_expires: i64, requests: Requests) -> Self {
        let sql = Sql::new(services.clone());
        Self { jobs, sql, services, certificate_expires, requests, postgres: OnceLock::new() }
    }

    pub fn report(&self) -> NodeReport {
        let cluster = &self.services.cluster;
        NodeReport {
            leased: cluster.membership().is_leased(),
            leader: cluster.membership().is_leader(),
            modules_received: self.jobs.modules_received(),
            deployments_lacking: self.jobs.deployments_lacking(),
            triggers: cluster.backlogs(),
            memory_bytes: cluster.memory().used(),
            memory_bytes_max: cluster.memory().max(),
            disk_room_bytes: cluster.room().disk_bytes,
            certificate_expires: self.certificate_expires,
            peer_bytes_received: cluster.pool().bytes_received(),
            clock_ahead_micros: cluster.membership().clock_ahead_micros(),
        }
    }
}

impl Handler for Dispatcher {
    fn get_at_once(&self, role: Role, get: OneGet<'_>, row: &mut Vec<u8>) -> bool {
        self.requests.observe_get(|| role.require(roles::TO_GET).is_ok() && self.services.cluster.try_get(get, row))
    }

    fn handle(&self, request: Request, mut reply: Reply) {
        self.requests.observe(&request, &mut reply);
        if let Err(error) = reply.role().require(roles::needed(&request)) {
            return reply.fail(error);
        }

        match request {
            Request::Data(request) => data::serve(&self.services.cluster, request, reply),
            Request::Peer(request) => self.services.cluster.serve_peer(*request, reply),
            Request::Hold(hold) => self.services.cluster.serve_hold(hold, reply),
            Request::Scan(request) => scan::serve(&self.services, *request, reply),
            Request::Feed(request) => feed::serve(&self.services, *request, reply),
            Request::Transaction(request) => transactions::serve(&self.services, *request, reply),
            Request::Job(request) => self.jobs.serve(*request, reply),
            Request::Sql(request) => self.sql.serve(*request, reply),
            Request::Admin(request) if matches!(*request, AdminRequest::Report) => {
                reply.finish(Ok(AdminResponse::Report(self.report())));
            }
            Request::Admin(request) if matches!(*request, AdminRequest::Traffic) => {
                reply.finish(Ok(AdminResponse::Traffic(self.requests.traffic())));
            }
            Request::Admin(request) if let AdminRequest::Interrupt(key) = *request => {
                match self.postgres.get().is_some_and(|port| port.cancel(key)) {
                    true => reply.finish(Ok(wasmgrid_net::message::Response::Done)),
                    false => reply.fail(wasmgrid_model::Error::not_found("the session is not on this node")),
                }
            }
            Request::Admin(request) => {
                let services = self.services.clone();
                tokio::spawn(async move { reply.finish(admin::answer(&services, *request).await) });
            }
        }
    }
}

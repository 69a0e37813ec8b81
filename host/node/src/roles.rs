//! The role that each request needs.

use wasmgrid_net::Role;
use wasmgrid_net::message::{AdminRequest, DataRequest, Request};

pub(crate) const TO_GET: Role = Role::Reader;

/// Whether a job writes is known only from its module, so that is checked once more when it is loaded.
pub(crate) fn needed(request: &Request) -> Role {
    match request {
        Request::Data(DataRequest::Get { .. } | DataRequest::GetOne(_)) => TO_GET,
        Request::Data(
            DataRequest::Write { .. }
            | DataRequest::WriteOne { .. }
            | DataRequest::WriteIf { .. }
            | DataRequest::Load { .. },
        ) => Role::Writer,
        Request::Scan(request) => request.role_needed(),
        Request::Job(request) => request.role_needed(),
        Request::Sql(request) => request.role_needed(),
        Request::Hold(_) | Request::Feed(_) => Role::Reader,
        Request::Transaction(request) => request.role_needed(),
        Request::Peer(_) => Role::Node,
        Request::Admin(request) => match **request {
            AdminRequest::Map { .. } | AdminRequest::Report | AdminRequest::Traffic | AdminRequest::Copies(_) => {
                Role::Reader
            }
            AdminRequest::Identities(..) => Role::Writer,
            AdminRequest::Init
            | AdminRequest::CreateCache(_)
            | AdminRequest::DropCache(_)
            | AdminRequest::Define(..)
            | AdminRequest::Restore(..)
            | AdminRequest::Recover(_)
            | AdminRequest::AddUser { .. }
            | AdminRequest::DropUser(_)
            | AdminRequest::RemoveNode(_) => Role::Admin,
            AdminRequest::Interrupt(_) => Role::Node,
        },
    }
}

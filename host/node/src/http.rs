//! The node's pages: its metrics, and the probes that an orchestrator asks.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{Error, Result, count};
use wasmgrid_net::Endpoint;

use crate::metrics;
use crate::serve::Dispatcher;

/// Further connections wait to be accepted.
const CONNECTIONS_MAX: usize = 32;
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(5);
/// The request line and headers.
const REQUEST_BYTES_MAX: usize = 16 << 10;
const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The address of `--metrics`, bound.
pub(crate) struct Listener(TcpListener);

impl Listener {
    pub async fn bind(address: &str) -> Result<Self> {
        TcpListener::bind(address).await.map(Self).map_err(|error| {
            Error::refused(format!("cannot serve metrics at {address}: {error}; give --metrics a free HOST:PORT"))
        })
    }

    /// Axum's own loop bounds neither the number of connections nor their time.
    pub async fn serve(self, dispatcher: Arc<Dispatcher>, endpoint: Endpoint) {
        let (pages, room) = (pages(dispatcher, endpoint), Arc::new(Semaphore::new(CONNECTIONS_MAX)));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = self.0.accept().await else {
                // Out of file descriptors, most likely, which trying again at once would not mend.
                sleep(CONNECTION_TIME_MAX).await;
                continue;
            };
            let (stream, pages) = (TokioIo::new(stream), TowerToHyperService::new(pages.clone()));
            tokio::spawn(async move {
                let mut http = http1::Builder::new();
                let connection = http.keep_alive(false).max_buf_size(REQUEST_BYTES_MAX).serve_connection(stream, pages);
                // A request that fails is its sender's to report.
                let _ = timeout(CONNECTION_TIME_MAX, connection).await;
                drop(permit);
            });
        }
    }
}

fn pages(dispatcher: Arc<Dispatcher>, endpoint: Endpoint) -> Router {
    let measured = dispatcher.clone();
    let metrics = move || async move { ([(header::CONTENT_TYPE, METRICS_TYPE)], metrics::page(&measured, &endpoint)) };
    let ready = move || async move {
        match why_not_ready(&dispatcher) {
            Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("Not ready: {cause}.\n")),
            None => (StatusCode::OK, "Ready.\n".to_owned()),
        }
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/health", get("Running.\n"))
        .route("/ready", get(ready))
        .fallback((StatusCode::NOT_FOUND, "The pages are /metrics, /health and /ready.\n"))
}

/// While every node is ready, any one may be restarted.
fn why_not_ready(dispatcher: &Dispatcher) -> Option<String> {
    // The lease first: the map that follows is then at least as new as the lease demands.
    let (report, cluster) = (dispatcher.report(), &dispatcher.services.cluster);
    let (map, me) = (cluster.map(), cluster.id());
    let pending = map.assignments().filter(|(_, owners)| owners.is_pending_on(me)).count();
    Some(match map.members.get(&me) {
        None => "it is in no cluster yet; see `wasmgrid init`".to_owned(),
        Some(_) if !report.leased => "it cannot reach a majority".to_owned(),
        Some(member) if member.state() != "up" => format!("it is {}", member.state()),
        Some(_) if pending > 0 => format!("{} still to come or go", count(pending, "partition")),
        Some(_) if !report.deployments_lacking.is_empty() => "it has yet to take in the deployed jobs".to_owned(),
        Some(_) => return None,
    })
}

//! Serves the console: a page on loopback that shows a cluster, with its caller's credentials.
//!
//! The page is the plain files of `page/`. It asks this server, which asks the client.

mod catalog;
mod cluster;
mod guard;
mod jobs;
mod query;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Path};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use wasmgrid_client::{Credentials, Error, ErrorKind, Grid, Result};

use crate::cluster::History;
use crate::guard::Secret;

/// How long the page waits for what it shows by itself, before it says that the cluster is lost.
const LOOK_TIME_MAX: Duration = Duration::from_secs(4);
const REQUEST_BYTES_MAX: usize = 2 << 20;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../page/", $name)))),*] };
}

static FILES: [(&str, &str); 13] = files!(
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "app.js",
    "caches.js",
    "chart.js",
    "cluster.js",
    "dom.js",
    "jobs.js",
    "placement.js",
    "plan.js",
    "sql.js"
);

/// A console that has its port, and does not answer yet.
pub struct Console {
    listener: TcpListener,
    secret: Secret,
    url: String,
}

struct Shared {
    /// For what the user asks.
    grid: Grid,
    /// The same, with less patience.
    watched: Grid,
    credentials: Credentials,
    history: History,
}

type State = axum::extract::State<Arc<Shared>>;
type Answer = Result<Json<Value>, Failure>;

struct Failure(Error);

impl Console {
    /// Takes this port of 127.0.0.1, or with 0 any that is free.
    pub async fn bind(port: u16) -> Result<Self> {
        let taken = |error| Error::refused(format!("cannot serve the console on port {port}: {error}; pick another"));
        let (listener, secret) = (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(taken)?, Secret::new()?);
        let url = format!("http://{}/{secret}/", listener.local_addr().map_err(taken)?);
        Ok(Self { listener, secret, url })
    }

    /// Its address, with the secret that every request needs.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Answers until it is dropped.
    pub async fn serve(self, grid: Grid, credentials: Credentials) -> Result<()> {
        let watched = grid.with_timeout(LOOK_TIME_MAX);
        let shared = Arc::new(Shared { grid, watched, credentials, history: History::default() });
        let routes = Router::new()
            .route("/{secret}/", get(async || file("index.html")))
            .route("/{secret}/{name}", get(async |Path((_, name)): Path<(String, String)>| file(&name)))
            .route("/{secret}/api/cluster", post(cluster::nodes))
            .route("/{secret}/api/caches", post(catalog::caches))
            .route("/{secret}/api/cache", post(catalog::cache))
            .route("/{secret}/api/placement", post(catalog::placement))
            .route("/{secret}/api/locate", post(catalog::locate))
            .route("/{secret}/api/rows", post(query::page))
            .route("/{secret}/api/sql", post(query::run))
            .route("/{secret}/api/csv", post(query::csv))
            .route("/{secret}/api/jobs", post(jobs::list))
            .route("/{secret}/api/run", post(jobs::run))
            .route("/{secret}/api/cancel", post(jobs::cancel))
            .layer(DefaultBodyLimit::max(REQUEST_BYTES_MAX))
            .layer(middleware::from_fn_with_state(self.secret, guard::check))
            .with_state(shared.clone());
        tokio::select! {
            ended = axum::serve(self.listener, routes).into_future() => ended.map_err(|error| Error::unavailable(error.to_string())),
            never = shared.history.keep(&shared.watched) => match never {},
        }
    }
}

fn file(name: &str) -> Response {
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, kind)], *text).into_response()
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.kind() {
            ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        (status, Json(json!({ "error": self.0.message() }))).into_response()
    }
}

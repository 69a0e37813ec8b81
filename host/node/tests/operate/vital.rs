//! A node whose own machinery fails.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::future::BoxFuture;
use wasmgrid_cluster::storage::{Space, Urgency, VolumeFile};
use wasmgrid_cluster::{Clock, Env, Folder, Volume};
use wasmgrid_net::Endpoint;
use wasmgrid_node::Node;

use super::*;

/// A folder that, once it is broken, panics in whichever task next gives it work.
struct Breakable(Folder, Arc<AtomicBool>);

impl Volume for Breakable {
    fn run(&self, urgency: Urgency, work: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, ()> {
        assert!(!self.1.load(Relaxed), "on purpose");
        self.0.run(urgency, work)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path(name)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.0.list()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>> {
        self.0.open(name)
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>> {
        self.0.create(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(from, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }

    fn space(&self) -> io::Result<Space> {
        self.0.space()
    }
}

#[tokio::test]
async fn a_panic_in_a_nodes_own_task_ends_the_node() {
    let (mut cluster, broken) = (TestCluster::start(1).await, Arc::new(AtomicBool::new(false)));
    cluster.kill(0).await;
    let config = cluster.config(0).clone();
    let endpoint = Endpoint::bind(&config.listen, &config.credentials).unwrap();
    let volume = Arc::new(Breakable(Folder::open(&config.data).unwrap(), broken.clone()));
    let node = Node::start_on(config, endpoint, Env::new(volume, Clock::system())).await.unwrap();
    let grid = cluster.grid();
    fill(&grid, notes_config()).await;

    broken.store(true, Relaxed);
    tokio::spawn(async move { grid.drop_cache("notes").await });
    let error = tokio::time::timeout(PATIENCE, node.failed()).await.unwrap();
    assert!(error.message().starts_with("a panic while") && error.message().contains("on purpose"), "{error}");
}

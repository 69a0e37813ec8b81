//! `wasmgrid dev`: a local cluster that keeps its data, and that the other commands find by themselves.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::pin::{Pin, pin};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use wasmgrid_client::{Credentials, Role};
use wasmgrid_console::Console;
use wasmgrid_local::dev::{LOCK_FILE, NODES_FILE, POINTER_FILE, home, read_nodes};
use wasmgrid_local::{LocalCluster, LocalNode};
use wasmgrid_net::ROOT_FILE;
use wasmgrid_replace::Access;

use crate::output::{count, note};
use crate::signal::stop_requested;

/// The nodes of a new cluster: the fewest that survive the loss of one.
const NODES_DEFAULT: usize = 3;
/// Nodes on one machine.
const NODES_MAX: i64 = 16;
/// A new node takes the first of these that is free.
const PORTS: std::ops::Range<u16> = 7401..8401;
/// The user of the PostgreSQL port, and the file in the cluster's folder that has its password.
const USER: &str = "dev";
const PASSWORD_FILE: &str = "dev-password";

/// Run a local cluster that keeps its data; other commands then need no flags
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid dev\n  wasmgrid dev --nodes 5 --data ./grid")]
pub struct Args {
    /// How many nodes to run [default: as many as last time, or 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=NODES_MAX))]
    nodes: Option<u8>,
    /// Where to keep the cluster [default: wasmgrid/dev in $XDG_DATA_HOME or ~/.local/share]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
}

/// Runs the cluster until Ctrl-C or SIGTERM.
pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    let folder = args.data.map_or_else(|| home().map(|home| home.join("dev")), Ok)?;
    let (folder, _lock) = claim(&folder).await.with_context(|| format!("cannot use {}", folder.display()))?;
    let mut nodes = plan(&folder, args.nodes.map(usize::from))?;
    write_nodes(&folder, &nodes)?;
    let postgres = if cfg!(feature = "sql") { Some(open_postgres(&mut nodes[0])?) } else { None };
    note(format_args!("Starting {} in {}", count(nodes.len(), "node"), folder.display()));
    let mut stop = pin!(stop);
    tokio::select! {
        cluster = start(&folder, nodes) => serve(cluster?, postgres, stop).await?,
        () = &mut stop => {}
    }
    note(format_args!("Stopped. The data stays in {}.", folder.display()));
    Ok(())
}

/// The flag that keeps each of so many nodes to its share of the machine, where each would otherwise count on all of it.
pub fn memory_share(nodes: usize) -> String {
    format!("--max-memory={}", wasmgrid_node::default_max_memory() / nodes as u64)
}

/// Starts the nodes, and waits until all that can be served is.
async fn start(folder: &Path, nodes: Vec<LocalNode>) -> Result<LocalCluster> {
    let mut cluster = LocalCluster::open(std::env::current_exe()?, folder, nodes).await?;
    let map = cluster.grid().refresh().await?;
    let mut is_whole = true;
    for group in map.groups.values().filter(|group| group.partitions.iter().any(|owners| owners.in_sync.is_empty())) {
        if group.memory_only {
            let name = &group.name;
            cluster.grid().recover_cache(name).await.with_context(|| format!("cannot start `{name}` again"))?;
            for cache in map.caches_of(group.id) {
                note(format_args!("`{}` is memory-only, so it starts empty.", cache.name));
            }
        } else {
            note(format_args!("Some partitions of `{}` are lost; `wasmgrid status` says what to do.", group.name));
            is_whole = false;
        }
    }
    // The copies of a lost partition stay pending until the user decides, which takes a cluster that is ready.
    if is_whole {
        cluster.settle().await?;
    }
    Ok(cluster)
}

async fn serve(
    mut cluster: LocalCluster,
    postgres: Option<String>,
    mut stop: Pin<&mut impl Future<Output = ()>>,
) -> Result<()> {
    let url = match postgres {
        Some(address) => Some(postgres_url(&cluster, &address).await?),
        None => None,
    };
    let (console, credentials) =
        (Console::bind(0).await?, Credentials::from_file(cluster.credentials_file(Role::Admin))?);
    announce(&cluster, console.url(), url);
    tokio::spawn(console.serve(cluster.grid().clone(), credentials));
    while cluster.running() > 0 {
        let ended = tokio::select! {
            ended = cluster.next_exit() => Some(ended),
            () = &mut stop => None,
        };
        forget_removed(&cluster).await?;
        let Some(ended) = ended else { return Ok(()) };
        note(ended);
    }
    bail!("every node has ended; their logs are in {}", cluster.folder().display())
}

/// A node that was removed can never start again.
async fn forget_removed(cluster: &LocalCluster) -> Result<()> {
    let Ok(map) = cluster.grid().refresh().await else { return Ok(()) };
    let mut nodes = read_nodes(cluster.folder())?;
    nodes.retain(|node| map.member_named(&node.name).is_ok());
    write_nodes(cluster.folder(), &nodes)
}

/// Has a node serve PostgreSQL's clients, on a TCP port with the number of its own if that is free.
fn open_postgres(node: &mut LocalNode) -> Result<String> {
    let others = PORTS.rev().map(|port| format!("127.0.0.1:{port}"));
    let address = [node.address.clone()].into_iter().chain(others).find(|address| TcpListener::bind(address).is_ok());
    let address = address.context("found no free TCP port on 127.0.0.1 for PostgreSQL's clients")?;
    node.flags.push(format!("--postgres={address}"));
    Ok(address)
}

/// A URL for an admin, who is added the first time.
async fn postgres_url(cluster: &LocalCluster, address: &str) -> Result<String> {
    let (grid, file) = (cluster.grid(), cluster.folder().join(PASSWORD_FILE));
    let exists = grid.users().await?.iter().any(|(name, _)| name == USER);
    if !exists || !file.exists() {
        if exists {
            grid.drop_user(USER).await?;
        }
        let password = grid.add_user(USER, Role::Admin).await?;
        wasmgrid_replace::write(&file, password.as_bytes(), Access::Private)?;
    }
    let (password, root) =
        (fs::read_to_string(&file)?, cluster.credentials_file(Role::Admin).with_file_name(ROOT_FILE));
    let escape = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"/.-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let root: String = root.as_os_str().as_bytes().iter().map(escape).collect();
    let address = address.replace("127.0.0.1", "localhost");
    Ok(format!("postgresql://{USER}:{password}@{address}/wasmgrid?sslmode=verify-full&sslrootcert={root}"))
}

fn announce(cluster: &LocalCluster, console: &str, url: Option<String>) {
    let folder = cluster.folder();
    let pointer = home()
        .map_err(anyhow::Error::from)
        .and_then(|home| write_whole(&home.join(POINTER_FILE), folder.as_os_str().as_bytes()));
    match pointer {
        Ok(()) => note("Ready. In another terminal, try `wasmgrid status`. Ctrl-C stops the cluster."),
        Err(error) => note(format_args!("Ready, but other commands need the two settings below: {error:#}")),
    }
    note(format_args!("  WASMGRID_ADDRESS={}", cluster.addresses().join(",")));
    note(format_args!("  WASMGRID_CREDENTIALS={}", cluster.credentials_file(Role::Admin).display()));
    note(format_args!("The console:\n  {console}"));
    if let Some(url) = url {
        note(format_args!("For psql and PostgreSQL's drivers:\n  DATABASE_URL='{url}'"));
    }
}

/// Makes the folder if need be, and locks it. Returns its full path, and the lock.
async fn claim(folder: &Path) -> Result<(PathBuf, File)> {
    wasmgrid_replace::create_folder(folder, Access::Usual)?;
    if !folder.join(LOCK_FILE).exists() && fs::read_dir(folder)?.next().is_some() {
        bail!("it holds other files; give --data an empty or new folder");
    }
    let lock = File::options().create(true).append(true).open(folder.join(LOCK_FILE))?;
    if lock.try_lock().is_err() {
        // Another command may be looking whether the cluster runs.
        tokio::time::sleep(Duration::from_millis(100)).await;
        lock.try_lock()
            .context("`wasmgrid dev` is already running there; use that one, or give --data another folder")?;
    }
    Ok((folder.canonicalize()?, lock))
}

/// The nodes that the folder has, and new ones up to the number wanted.
fn plan(folder: &Path, wanted: Option<usize>) -> Result<Vec<LocalNode>> {
    let mut nodes = read_nodes(folder)?;
    let wanted = wanted.unwrap_or(if nodes.is_empty() { NODES_DEFAULT } else { nodes.len() });
    if wanted < nodes.len() {
        bail!(
            "the cluster in {} has {} nodes, and its data is on all of them; start it without --nodes and run \
             `wasmgrid remove-node`, or give --data another folder",
            folder.display(),
            nodes.len()
        );
    }
    for name in (1..).map(|number| format!("n{number}")) {
        if nodes.len() == wanted {
            break;
        }
        if nodes.iter().all(|node| node.name != name) && !folder.join(&name).exists() {
            nodes.push(LocalNode::on_free_port(&name, PORTS, &nodes)?);
        }
    }
    Ok(nodes.into_iter().map(|node| LocalNode { flags: vec![memory_share(wanted)], ..node }).collect())
}

fn write_nodes(folder: &Path, nodes: &[LocalNode]) -> Result<()> {
    write_whole(&folder.join(NODES_FILE), &serde_json::to_vec_pretty(nodes)?)
}

/// Replaces a file, so that a reader or a crash finds the old one or the new.
fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        wasmgrid_replace::create_folder(path.parent().expect("the file is in a folder"), Access::Usual)?;
        wasmgrid_replace::write(path, bytes, Access::Usual)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

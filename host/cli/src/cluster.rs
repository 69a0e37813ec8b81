//! `certs`, `init` and `remove-node`.

use std::path::PathBuf;

use anyhow::Result;
use wasmgrid_client::Grid;
use wasmgrid_net::issue_certificates;

use crate::output::{count, note};
use crate::session::Session;

/// Make a cluster's certificates, or renew them under the same authority
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid certs certs")]
pub struct CertsArgs {
    /// Where node.pem, admin.pem, writer.pem, reader.pem and authority.pem go
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

/// Move a node's copies to the others, and take it out of the cluster for good
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid remove-node n3")]
pub struct RemoveArgs {
    /// The node, as `wasmgrid status` names it
    name: String,
}

pub fn certs(args: &CertsArgs) -> Result<()> {
    let folder = args.folder.display();
    if issue_certificates(&args.folder)?.renewed {
        note(format_args!(
            "Renewed the certificates in {folder}. Old and new ones trust each other, so copy node.pem to the nodes \
             and restart them one at a time."
        ));
    } else {
        note(format_args!(
            "Wrote node.pem, admin.pem, writer.pem and reader.pem in {folder}. Give node.pem to nodes only, and keep \
             authority.pem to yourself: it renews the others."
        ));
    }
    Ok(())
}

pub async fn init(session: &Session) -> Result<()> {
    let (addresses, credentials) = session.cluster()?;
    let grid = Grid::init(addresses, credentials).await?;
    note(format_args!("The cluster is formed, with {} so far.", count(grid.map().members.len(), "node")));
    grid.close().await;
    Ok(())
}

pub async fn remove_node(args: RemoveArgs, session: &Session) -> Result<()> {
    session.connect().await?.remove_node(&args.name).await?;
    note(format_args!("Node {} has left the cluster, and can be switched off.", args.name));
    Ok(())
}

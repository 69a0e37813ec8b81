//! `certs`, `init` and `remove-node`.

use std::path::PathBuf;

use anyhow::Result;
use wasmgrid_client::Grid;
use wasmgrid_net::issue_certificates_for;

use crate::output::{count, note};
use crate::session::Session;

/// Make a cluster's certificates, or renew them under the same authority
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid certs certs\n  wasmgrid certs certs --host db1.example.com,10.0.0.2")]
pub struct CertsArgs {
    /// Where node.pem, admin.pem, writer.pem, reader.pem, authority.pem and root.crt go
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The names and addresses at which PostgreSQL's clients reach nodes, besides localhost [default: as before]
    #[arg(long, value_name = "HOST,...", value_delimiter = ',')]
    host: Vec<String>,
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
    let issued = issue_certificates_for(&args.folder, &args.host)?;
    if issued.renewed {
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
    if !issued.hosts.is_empty() {
        note(format_args!("PostgreSQL's clients can check {} against root.crt.", issued.hosts.join(", ")));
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

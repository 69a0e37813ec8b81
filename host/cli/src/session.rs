//! The flags that every command takes, and the connection that they describe.

use std::path::PathBuf;

use anyhow::Result;
use tokio::sync::OnceCell;
use wasmgrid_client::Grid;
use wasmgrid_net::Credentials;

use crate::exit::Usage;
use crate::output::{Format, Output};

/// Which cluster to talk to, and how to print its answers.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options", about = None, long_about = None)]
pub struct Session {
    /// Nodes of the cluster; one that is up is enough [default: those of `wasmgrid dev`]
    #[arg(long, global = true, env = "WASMGRID_ADDRESS", value_name = "HOST:PORT,...", value_delimiter = ',')]
    pub address: Vec<String>,
    /// A .pem file made by `wasmgrid certs`
    #[arg(long, global = true, env = "WASMGRID_CREDENTIALS", value_name = "FILE")]
    pub credentials: Option<PathBuf>,
    /// How to print rows; json is one object a line
    #[arg(long, global = true, value_enum, default_value_t)]
    pub format: Format,
    #[arg(skip)]
    grid: OnceCell<Grid>,
}

impl Session {
    /// Connects, or gives the connection that was made before.
    pub async fn connect(&self) -> Result<Grid> {
        let connect = async || {
            let (addresses, credentials) = self.cluster()?;
            anyhow::Ok(Grid::connect(addresses, credentials).await?)
        };
        self.grid.get_or_try_init(connect).await.cloned()
    }

    /// The addresses and credentials that the flags name, or else those of the `dev` cluster.
    pub fn cluster(&self) -> Result<(Vec<String>, Credentials)> {
        let addresses: Vec<String> =
            self.address.iter().map(|address| address.trim().to_owned()).filter(|text| !text.is_empty()).collect();
        if !addresses.is_empty() {
            return Ok((addresses, self.own_credentials()?));
        }
        let Some((addresses, file)) = wasmgrid_local::dev::find() else {
            let message = "name a cluster with --address and --credentials (or WASMGRID_ADDRESS and \
                           WASMGRID_CREDENTIALS), or start a local one with `wasmgrid dev`";
            return Err(Usage(message.into()).into());
        };
        Ok((addresses, Credentials::from_file(self.credentials.as_ref().unwrap_or(&file))?))
    }

    /// The credentials that the flags name.
    pub fn own_credentials(&self) -> Result<Credentials> {
        let missing = "pass --credentials FILE or set WASMGRID_CREDENTIALS; `wasmgrid certs DIR` makes the files";
        Ok(Credentials::from_file(self.credentials.as_ref().ok_or_else(|| Usage(missing.into()))?)?)
    }

    /// Rows with these columns, for standard output.
    pub fn output(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Output {
        Output::stdout(self.format, names)
    }

    /// Tells the nodes that we are gone, so that they need not wait to find out.
    pub async fn close(&self) {
        if let Some(grid) = self.grid.get() {
            grid.close().await;
        }
    }
}

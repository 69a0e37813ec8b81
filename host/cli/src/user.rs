//! `wasmgrid user`: who may log in to the PostgreSQL port.

use anyhow::Result;
use serde_json::json;
use wasmgrid_client::Role;

use crate::output::note;
use crate::session::Session;

/// Add, list or drop the users of the PostgreSQL port
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid user add shop --role writer\n  wasmgrid user list")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Add a user, and print its new password, which cannot be shown again
    #[command(after_help = "Examples:\n  wasmgrid user add dashboard --role reader")]
    Add {
        /// The name to log in with
        name: String,
        /// What it may do
        #[arg(long, value_enum)]
        role: UserRole,
    },
    /// List the users
    #[command(after_help = "Examples:\n  wasmgrid user list")]
    List,
    /// Drop a user, and end its connections
    #[command(after_help = "Examples:\n  wasmgrid user drop dashboard")]
    Drop {
        /// Its name
        name: String,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum UserRole {
    Reader,
    Writer,
    Admin,
}

pub async fn run(args: Args, session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    match args.command {
        Command::Add { name, role } => {
            let role = match role {
                UserRole::Reader => Role::Reader,
                UserRole::Writer => Role::Writer,
                UserRole::Admin => Role::Admin,
            };
            let password = grid.add_user(&name, role).await?;
            let mut output = session.output(["name", "role", "password"]);
            output.row(&[json!(name), json!(role.name()), json!(password)])?;
            output.finish()?;
        }
        Command::List => {
            let users = grid.users().await?;
            let mut output = session.output(["name", "role"]);
            users.iter().try_for_each(|(name, role)| output.row(&[json!(name), json!(role.name())]))?;
            output.finish()?;
        }
        Command::Drop { name } => {
            grid.drop_user(&name).await?;
            note(format_args!("Dropped the user {name}, and ended its connections."));
        }
    }
    Ok(())
}

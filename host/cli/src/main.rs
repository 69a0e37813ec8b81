//! The `wasmgrid` command.

mod allocator;
mod backup;
mod cache;
mod cluster;
mod console;
mod demo;
mod dev;
mod exit;
mod export;
mod job;
mod load;
mod node;
mod output;
#[cfg(test)]
mod reference;
mod rows;
mod run;
mod session;
mod signal;
mod sql;
mod status;
mod trigger;
mod user;
mod verify;
mod watch;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::session::Session;

/// How long work on other threads has to tidy up at the end.
const SHUTDOWN_TIME_MAX: Duration = Duration::from_millis(500);

/// A data grid that ships code to the data
#[derive(Parser)]
#[command(name = "wasmgrid", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    session: Session,
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  wasmgrid demo
  wasmgrid dev &
  wasmgrid load customers customers.csv --key id
  wasmgrid get customers 47";

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Dev(dev::Args),
    Certs(cluster::CertsArgs),
    Node(node::Args),
    /// Form a cluster, once, from the nodes that are running; later nodes join by themselves
    #[command(after_help = "Examples:\n  wasmgrid init --address 10.0.0.1:7401 --credentials certs/admin.pem")]
    Init,
    /// Show the nodes, and say what is wrong and what to do
    #[command(after_help = "Examples:\n  wasmgrid status")]
    Status,
    Console(console::Args),
    RemoveNode(cluster::RemoveArgs),
    User(user::Args),
    Backup(backup::BackupArgs),
    Restore(backup::RestoreArgs),
    Cache(cache::Args),
    Load(Box<load::Args>),
    Put(rows::PutArgs),
    /// Print the row with a key; the exit code is 4 if there is none
    #[command(after_help = "Examples:\n  wasmgrid get customers 47\n  wasmgrid get invoices 471 47")]
    Get(rows::KeyArgs),
    Delete(rows::DeleteArgs),
    Add(rows::AddArgs),
    /// Show the partition of a key, and the nodes that hold it
    #[command(after_help = "Examples:\n  wasmgrid locate customers 47")]
    Locate(rows::KeyArgs),
    Scan(rows::ScanArgs),
    Watch(watch::Args),
    Verify(verify::Args),
    Job(job::Args),
    Run(run::Args),
    Trigger(trigger::Args),
    Ps(run::calls::PsArgs),
    Cancel(run::calls::CancelArgs),
    Sql(sql::Args),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Examples:\n  source <(wasmgrid completions bash)")]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let Cli { session, command } = Cli::parse();
    exit::report(run(command, &session))
}

fn run(command: Command, session: &Session) -> Result<()> {
    let runtime = match &command {
        Command::Node(args) => {
            allocator::tune(args.max_memory());
            wasmgrid_node::runtime()?
        }
        // One thread starts sooner, and spares each request two hand-offs.
        _ => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
    };
    let result = runtime.block_on(async {
        let result = dispatch(command, session).await;
        session.close().await;
        result
    });
    // A thread may still be waiting for standard input or a name server.
    runtime.shutdown_timeout(SHUTDOWN_TIME_MAX);
    result
}

async fn dispatch(command: Command, session: &Session) -> Result<()> {
    match command {
        Command::Demo(args) => demo::run(args, session).await,
        Command::Dev(args) => dev::run(args).await,
        Command::Verify(args) => verify::run(args, session).await,
        Command::Job(args) => job::run(args, session).await,
        Command::Run(args) => run::run(args, session).await,
        Command::Trigger(args) => trigger::run(args, session).await,
        Command::Ps(args) => run::calls::ps(args, session).await,
        Command::Cancel(args) => run::calls::cancel(args, session).await,
        Command::Sql(args) => sql::run(args, session).await,
        Command::Certs(args) => cluster::certs(&args),
        Command::Node(args) => node::run(args, session).await,
        Command::Init => cluster::init(session).await,
        Command::Status => status::run(session).await,
        Command::Console(args) => console::run(args, session).await,
        Command::RemoveNode(args) => cluster::remove_node(args, session).await,
        Command::User(args) => user::run(args, session).await,
        Command::Backup(args) => backup::backup(args, session).await,
        Command::Restore(args) => backup::restore(args, session).await,
        Command::Cache(args) => cache::run(args, session).await,
        Command::Load(args) => load::run(*args, session).await,
        Command::Put(args) => rows::put(args, session).await,
        Command::Get(args) => rows::get(args, session).await,
        Command::Delete(args) => rows::delete(args, session).await,
        Command::Add(args) => rows::add(args, session).await,
        Command::Locate(args) => rows::locate(args, session).await,
        Command::Scan(args) => rows::scan(args, session).await,
        Command::Watch(args) => watch::run(args, session).await,
        Command::Completions { shell } => completions(shell),
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // clap_complete panics if its writer fails, as a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "wasmgrid", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

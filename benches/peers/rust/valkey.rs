//! Valkey's entry, for gets, puts and calls: three primaries with a replica each, and keys placed by the client.

use std::ffi::OsString;
use std::net::TcpListener;
use std::process::Stdio;
use std::time::Duration;

use futures::future::join_all;
use redis_protocol::resp2::types::{OwnedFrame, Resp2Frame};
use tokio::process::{Child, Command};
use tokio::runtime::{Builder, LocalOptions};
use wasmgrid_client::{Batch, Decimal, Record};
use wasmgrid_workload::{Customer, INVOICES_EACH, Shuffled};

use crate::connection::Connection;
use crate::meter::Meter;
use crate::{NODES, Result, customer, renamed, revenue};

const START_TIME_MAX: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// A customer is one string, and their invoices are one hash, whose values begin with the cents.
const SUMMARY: &str = "#!lua name=race
server.register_function{function_name = 'summary', flags = {'no-writes'}, callback = function(keys)
    local invoices, cents = server.call('HVALS', keys[2]), 0
    for at = 1, #invoices do cents = cents + tonumber(string.match(invoices[at], '^%d+')) end
    return {server.call('GET', keys[1]), #invoices, cents}
end}";

#[derive(Record)]
struct Invoice {
    invoice_id: i64,
    customer_id: i64,
    description: String,
    total: Decimal,
    genre_code: String,
    media_type_code: String,
}

/// A primary and its replica, which end with this.
struct Shard {
    primary: Connection,
    _servers: [Child; 2],
}

struct Shards(Vec<Shard>);

/// The release of the server that would be started.
pub fn version() -> Result<String> {
    let output = std::process::Command::new(server()).arg("--version").output();
    let output = output.map_err(|error| format!("cannot run {:?}: {error}; set VALKEY_SERVER", server()))?;
    let text = String::from_utf8(output.stdout)?;
    Ok(text.split(' ').find_map(|word| word.strip_prefix("v=")).ok_or("the server names no version")?.into())
}

pub fn race(meters: &[Meter]) -> Result<()> {
    // A replica keeps its primary's first snapshot in a file.
    let folder = tempfile::tempdir()?;
    std::env::set_current_dir(&folder)?;
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())?.block_on(async {
        let mut shards = Shards(Vec::new());
        for _ in 0..NODES {
            shards.0.push(tokio::time::timeout(START_TIME_MAX, Shard::start()).await??);
        }
        for meter in meters {
            shards.fill(&Shuffled::new(meter.customers)).await?;
            shards.requests(meter).await;
            meter.finish();
        }
        Ok(())
    })
}

impl Shard {
    async fn start() -> Result<Self> {
        let (first, port, primary) = serve(&[]).await?;
        let (second, ..) = serve(&["--replicaof", "127.0.0.1", &port.to_string()]).await?;
        primary.ask(&["FUNCTION", "LOAD", SUMMARY]).await;
        let shard = Self { primary, _servers: [first, second] };
        shard.await_replica().await;
        Ok(shard)
    }

    async fn await_replica(&self) {
        let limit = START_TIME_MAX.as_millis().to_string();
        assert_eq!(self.primary.ask(&["WAIT", "1", &limit]).await, OwnedFrame::Integer(1), "the replica keeps up");
    }
}

impl Shards {
    fn of(&self, id: i64) -> &Connection {
        &self.0[id as usize % NODES].primary
    }

    async fn fill(&self, order: &Shuffled) -> Result<()> {
        join_all(self.0.iter().map(|shard| shard.primary.ask(&["FLUSHALL"]))).await;
        for rows in order.customers() {
            join_all(records(&rows)?.iter().map(|row| self.put(row))).await;
        }
        for rows in order.invoices().chain(order.overwrites()) {
            join_all(records(&rows)?.iter().map(|row| self.put_invoice(row))).await;
        }
        join_all(self.0.iter().map(Shard::await_replica)).await;
        Ok(())
    }

    async fn requests(&self, meter: &Meter) {
        let call = async |id| self.of(id).ask(&["FCALL", "summary", "2", &format!("c{id}"), &format!("i{id}")]).await;
        let check = |id, answer| {
            let OwnedFrame::Array(parts) = answer else { panic!("{answer:?} is no summary") };
            assert_eq!(read_customer(id, &parts[0]), customer(id));
            assert_eq!(parts[1..], [INVOICES_EACH, 100 * revenue(id)].map(OwnedFrame::Integer));
        };
        meter.request("call", "FCALL of a Lua function", call, check).await;

        let get = async |id| read_customer(id, &self.of(id).ask(&["GET", &format!("c{id}")]).await);
        meter.request("get", "GET", get, |id, answer| assert_eq!(answer, customer(id))).await;

        let put = async |id| self.put(&renamed(id)).await;
        meter.request("put", "SET, not waiting for the replica", put, |_, ()| ()).await;
        put(meter.customers).await;
        assert_eq!(get(meter.customers).await, renamed(meter.customers));
    }

    async fn put(&self, Customer { id, name, country, country_code }: &Customer) {
        self.of(*id).ask(&["SET", &format!("c{id}"), &format!("{name}|{country}|{country_code}")]).await;
    }

    async fn put_invoice(&self, invoice: &Invoice) {
        let Invoice { invoice_id, customer_id, description, total, genre_code, media_type_code } = invoice;
        let value = format!("{}|{description}|{genre_code}|{media_type_code}", total.mantissa());
        self.of(*customer_id).ask(&["HSET", &format!("i{customer_id}"), &invoice_id.to_string(), &value]).await;
    }
}

/// Starts a server on a free port of loopback, with nothing saved to disk, and connects to it.
async fn serve(flags: &[&str]) -> Result<(Child, u16, Connection)> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut command = Command::new(server());
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", "", "--appendonly", "no"]);
    command.args(["--repl-diskless-sync-delay", "0", "--dbfilename", &format!("{port}.rdb")]).args(flags);
    let child = command.stdin(Stdio::null()).stdout(std::io::stderr()).kill_on_drop(true).spawn()?;
    loop {
        match Connection::open(port).await {
            Ok(connection) => return Ok((child, port, connection)),
            Err(_) => tokio::time::sleep(LOOK_EVERY).await,
        }
    }
}

fn server() -> OsString {
    std::env::var_os("VALKEY_SERVER").unwrap_or_else(|| "valkey-server".into())
}

fn records<T: Record>(rows: &Batch) -> Result<Vec<T>> {
    (0..rows.len()).map(|row| Ok(T::read(&rows.columns, row)?)).collect()
}

fn read_customer(id: i64, answer: &OwnedFrame) -> Customer {
    let mut fields = answer.as_str().expect("a customer").split('|');
    let [name, country, country_code] = [(); 3].map(|()| fields.next().expect("a field").to_owned());
    Customer { id, name, country, country_code }
}

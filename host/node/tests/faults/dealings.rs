//! The transactions of a random run: appends to lists, and a bank whose total never changes.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use wasmgrid_client::{Cache, Decimal, Grid, Module, Record, Transaction};
use wasmgrid_model::{CacheSpec, ColumnDef, Error, ErrorKind, Result};

use crate::history::{History, Key};
use crate::journal;
use crate::lists::{Access, Fate, Item, Lists, Observed};
use crate::network::Host;
use crate::process::Outcome;
use crate::sim::{CLIENTS, Sim};
use crate::tables::spec;

/// Two groups and a replicated cache.
const LIST_CACHES: [&str; 3] = ["left", "right", "shared"];
const LISTS: [Key; 6] = [("left", 0), ("left", 1), ("left", 2), ("right", 0), ("right", 1), ("shared", 0)];
const ACCOUNTS: i64 = 6;
const BALANCE: i64 = 100;
const TRANSFER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../jobs/built/transfer.wasm");

/// Callers of transactions on every client.
pub struct Dealings {
    pub lists: Lists,
    moments: History,
    stop: CancellationToken,
    callers: Vec<Outcome<()>>,
}

#[derive(Record)]
struct List {
    #[key]
    id: i64,
    items: String,
}

#[derive(Debug, Record)]
struct Account {
    #[key]
    id: i64,
    balance: Decimal,
}

#[derive(Clone, Copy)]
enum Part {
    /// Reads lists and appends to them, in a transaction.
    Appender,
    /// Gets one list.
    Getter,
    /// Reads all lists in one snapshot.
    Viewer,
    Payer,
    /// Pays by the job over two keys.
    JobPayer,
    /// Deals all the money out afresh, by `put_all`.
    Dealer,
    Auditor,
}

struct Caller {
    grid: Grid,
    caches: Vec<Cache<List>>,
    accounts: Cache<Account>,
    lists: Lists,
    moments: History,
    random: fastrand::Rng,
}

impl Dealings {
    /// Creates the caches, and sets the callers going.
    pub fn start(sim: &mut Sim, with_jobs: bool) -> Self {
        create_caches(sim);
        let (lists, moments, stop, callers) = Default::default();
        let mut dealings = Self { lists, moments, stop, callers };
        let mut parts = vec![Part::Appender, Part::Appender, Part::Getter, Part::Viewer];
        parts.extend([Part::Payer, Part::Dealer, Part::Auditor].into_iter().chain(with_jobs.then_some(Part::JobPayer)));
        let module = Module::from_file(TRANSFER).unwrap();
        for (client, part) in CLIENTS.into_iter().flat_map(|client| parts.iter().map(move |&part| (client, part))) {
            let timeout = Duration::from_millis([1500, 4000, 10_000][sim.random.usize(..3)]);
            let (stop, module) = (dealings.stop.clone(), module.clone());
            let mut caller = dealings.caller(sim, client, timeout);
            dealings.callers.push(sim.spawn(client, |_| async move {
                while stop.run_until_cancelled(sleep(caller.pause(part))).await.is_some() {
                    if let Err(error) = caller.act(part, &module).await {
                        journal::note(format_args!("op dealings failed: {error}"));
                        let kinds = [ErrorKind::Unavailable, ErrorKind::OutcomeUnknown, ErrorKind::Conflict];
                        assert!(kinds.contains(&error.kind()), "a transaction failed as {:?}: {error}", error.kind());
                    }
                }
            }));
        }
        dealings
    }

    /// Lets the requests under way finish.
    pub fn stop(&mut self, sim: &mut Sim) {
        self.stop.cancel();
        self.callers.drain(..).for_each(|caller| sim.wait(caller));
    }

    /// On a sound cluster no lock is left, and every request succeeds. With `lost` groups, only that is asked.
    pub fn check_at_rest(&self, sim: &mut Sim, lost: &[String]) {
        sim.pass(Duration::from_secs(4));
        let calls = sim.run(|grid| async move { grid.running_calls().await }).unwrap();
        assert!(calls.iter().all(|call| !call.is_transaction), "transactions are left over: {calls:?}");
        let is_whole = |caches: &[&str]| !lost.iter().any(|lost| caches.contains(&lost.as_str()));
        let (lists_whole, bank_whole) = (is_whole(&LIST_CACHES), is_whole(&["accounts"]));
        let mut caller = self.caller(sim, CLIENTS[0], Grid::TIMEOUT_DEFAULT);
        let checked = sim.run(|_| async move {
            if lists_whole {
                caller.append(LISTS.map(|key| (key, true)).into()).await?;
                caller.view().await?;
            }
            if bank_whole { caller.audit().await } else { Ok(()) }
        });
        checked.unwrap_or_else(|error| panic!("a transaction fails after all faults have ended: {error}"));
    }

    fn caller(&self, sim: &mut Sim, client: Host, timeout: Duration) -> Caller {
        let (lists, moments, random) = (self.lists.clone(), self.moments.clone(), sim.random.fork());
        let opened = sim.spawn(client, |grid| async move {
            let (grid, mut caches) = (grid.with_timeout(timeout), Vec::new());
            for name in LIST_CACHES {
                caches.push(grid.cache(name).await?);
            }
            Ok::<_, Error>(Caller { accounts: grid.cache("accounts").await?, grid, caches, lists, moments, random })
        });
        sim.wait(opened).unwrap()
    }
}

fn create_caches(sim: &mut Sim) {
    let (backups, columns) = (Some([1, 2, 2][sim.random.usize(..3)]), |text| ColumnDef::parse_list(text).unwrap());
    let lists = |name| CacheSpec { columns: columns("id int, items text"), ..spec(name) };
    sim.create(CacheSpec { backups, ..lists("left") });
    sim.create(CacheSpec { partitions: Some(2), ..lists("right") });
    sim.create(CacheSpec { replicated: true, partitions: None, ..lists("shared") });
    sim.create(CacheSpec { columns: columns("id int, balance decimal(12,2)"), backups, ..spec("accounts") });
    let rows: Vec<_> = (0..ACCOUNTS).map(|id| Account { id, balance: BALANCE.into() }).collect();
    sim.run(|grid| async move { grid.cache::<Account>("accounts").await?.put_all(rows).await }).unwrap();
}

impl Caller {
    fn pause(&mut self, part: Part) -> Duration {
        Duration::from_millis(self.random.u64(match part {
            Part::Appender | Part::Getter | Part::Payer | Part::JobPayer => ..700,
            Part::Viewer | Part::Auditor => ..1000,
            Part::Dealer => ..4000,
        }))
    }

    async fn act(&mut self, part: Part, module: &Module) -> Result<()> {
        let random = &mut self.random;
        let (from, to, amount) = (random.i64(0..ACCOUNTS), random.i64(0..ACCOUNTS), random.i64(1..BALANCE));
        match part {
            Part::Appender => {
                let plan =
                    (0..random.usize(1..=4)).map(|_| (LISTS[random.usize(..LISTS.len())], random.bool())).collect();
                self.append(plan).await
            }
            Part::Getter => {
                let (key, called) = (LISTS[random.usize(..LISTS.len())], self.moments.moment());
                let list = items(self.cache(key).get(key.1).await?);
                self.note_reads(called, vec![Access::Read(key, list)]);
                Ok(())
            }
            Part::Viewer => self.view().await,
            Part::Payer => self.pay([(from, -amount), (to, amount)]).await,
            Part::JobPayer => {
                let args = json!({"from": from, "to": to, "amount": amount.to_string()});
                let compute = self.grid.compute(["accounts"]).timeout(Duration::from_secs(60));
                match compute.affinity_call_many::<serde_json::Value>([from, to], &module.job("transfer"), &args).await
                {
                    Err(error) if !error.message().contains("not enough money") => Err(error),
                    _ => Ok(()),
                }
            }
            Part::Dealer => {
                let balance = |id| BALANCE + amount * (i64::from(id == to) - i64::from(id == from));
                self.accounts.put_all((0..ACCOUNTS).map(|id| Account { id, balance: balance(id).into() })).await
            }
            Part::Auditor => self.audit().await,
        }
    }

    /// Reads each of these lists, and appends to those that are marked.
    async fn append(&mut self, plan: Vec<(Key, bool)>) -> Result<()> {
        let (this, plan, last) = (&*self, &plan, &Arc::new(Mutex::new(None::<Observed>)));
        let attempt = |tx: Transaction| async move {
            let begun = Observed { called: this.moments.moment(), accesses: Vec::new(), fate: Fate::Aborted };
            last.lock().replace(begun).into_iter().for_each(|lost| this.lists.note(lost));
            let note = |access: Access| last.lock().iter_mut().for_each(|it| it.accesses.push(access.clone()));
            for &(key, appends) in plan {
                let mut list = items(tx.get(this.cache(key), key.1).await?);
                note(Access::Read(key, list.clone()));
                if appends {
                    list.push(this.moments.moment());
                    note(Access::Append(key, list[list.len() - 1]));
                    let items = list.iter().map(Item::to_string).collect::<Vec<_>>().join(" ");
                    tx.put(this.cache(key), &List { id: key.1, items }).await?;
                }
            }
            Ok(())
        };
        let outcome: Result<()> = self.grid.transaction(attempt).await;
        let fate = match &outcome {
            Ok(()) => Fate::Committed(self.moments.moment()),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Fate::Unknown,
            Err(_) => Fate::Aborted,
        };
        last.lock().take().into_iter().for_each(|observed| self.lists.note(Observed { fate, ..observed }));
        outcome
    }

    async fn view(&mut self) -> Result<()> {
        let (called, snapshot, mut reads) = (self.moments.moment(), self.grid.snapshot().await?, Vec::new());
        for key in LISTS {
            reads.push(Access::Read(key, items(snapshot.get(self.cache(key), key.1).await?)));
        }
        self.note_reads(called, reads);
        Ok(())
    }

    async fn pay(&self, changes: [(i64, i64); 2]) -> Result<()> {
        let pay = |tx: Transaction| async move {
            for (id, amount) in changes {
                let account = tx.get(&self.accounts, id).await?.expect("no account is ever deleted");
                tx.put(&self.accounts, &Account { id, balance: account.balance + Decimal::from(amount) }).await?;
            }
            Ok(())
        };
        self.grid.transaction(pay).await
    }

    async fn audit(&self) -> Result<()> {
        let accounts: Vec<Account> = self.accounts.scan().try_collect().await?;
        let total = accounts.iter().fold(Decimal::ZERO, |sum, account| sum + account.balance);
        assert!(total == Decimal::from(ACCOUNTS * BALANCE), "a scan saw half a transaction: {accounts:?}");
        Ok(())
    }

    fn cache(&self, key: Key) -> &Cache<List> {
        &self.caches[LIST_CACHES.iter().position(|&name| name == key.0).unwrap()]
    }

    fn note_reads(&self, called: i64, accesses: Vec<Access>) {
        self.lists.note(Observed { called, accesses, fate: Fate::Committed(self.moments.moment()) });
    }
}

fn items(list: Option<List>) -> Vec<Item> {
    list.iter().flat_map(|list| list.items.split(' ')).map(|item| item.parse().unwrap()).collect()
}

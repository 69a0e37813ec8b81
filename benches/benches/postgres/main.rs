//! The PostgreSQL port beside PostgreSQL 15, one after the other on the same cores, and both with TLS. The grid is three
//! nodes, reached through one. PostgreSQL has a synchronous standby, so that both have each write on two disks.
//!
//! Arguments pick among `select`, `write`, `bulk` and `report`. `--short` takes under a minute, with brief runs and a
//! tenth of the customers. `--alone` leaves PostgreSQL out, and `--one-node` the other nodes.

#[path = "../../../host/sql/tests/differential/server.rs"]
mod server;
mod sides;

use std::fmt::Write;
use std::path::Path;

use wasmgrid_benches::Bench;
use wasmgrid_client::Role;
use wasmgrid_workload as workload;

use self::sides::{Url, figure};

const ROWS: u32 = 1_000_000;
const PGBENCH_TABLES: &str = "
    create table pgbench_branches (bid int primary key, bbalance int, filler text);
    create table pgbench_tellers (tid int primary key, bid int, tbalance int, filler text);
    create table pgbench_accounts (aid int primary key, bid int, abalance int, filler text);
    create table pgbench_history (tid int, bid int, aid int, delta int, mtime timestamp, filler text);";
/// The workload's tables as PostgreSQL gets them, with the columns that the report uses and a name.
const REPORT_TABLES: [(&str, &str); 4] = [
    ("countries", "code text primary key, name text"),
    ("genres", "code text primary key, name text"),
    ("customers", "id bigint primary key, name text, country_code text"),
    ("invoices", "invoice_id bigint, customer_id bigint, genre_code text, total numeric"),
];
const REPORT: &str = "select co.name as country, g.name as genre, sum(i.total) as revenue \
    from invoices i join customers c on i.customer_id = c.id \
    join countries co on c.country_code = co.code join genres g on i.genre_code = g.code \
    group by co.name, g.name order by revenue desc, country, genre limit 10;";

struct Race<'a> {
    ours: &'a Url,
    theirs: Option<&'a Url>,
    is_short: bool,
    folder: &'a Path,
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let has = |name: &str| arguments.iter().any(|argument| argument == name);
    let wants = |work: &str| has(work) || arguments.iter().all(|argument| argument.starts_with("--"));
    let (bench, ours) = sides::grid(if has("--one-node") { 1 } else { 3 });
    let theirs = (!has("--alone")).then(|| sides::postgres(&bench.cluster.credentials_file(Role::Node)));
    let (theirs, folder) = (theirs.as_ref().map(|(_, url)| url), bench.cluster.folder());
    let race = Race { ours: &ours, theirs, is_short: has("--short"), folder };
    println!("{:<44}{:>12}{:>12}{:>8}  target", "", "wasmgrid", "PostgreSQL", "ratio");
    if wants("select") || wants("write") {
        race.each(|url| url.psql(PGBENCH_TABLES));
        race.each(|url| url.pgbench("--initialize --init-steps=g --scale=10 --quiet", ""));
        race.theirs.map(|url| url.psql("vacuum analyze; checkpoint"));
    }
    if wants("select") {
        race.pgbench("select-only", "1.5 times PostgreSQL's");
    }
    if wants("write") {
        race.pgbench("simple-update", "PostgreSQL's, and none failed");
        race.pgbench("tpcb-like", "PostgreSQL's, and none failed");
    }
    if wants("bulk") {
        race.bulk();
    }
    if wants("report") {
        race.report(&bench);
    }
}

impl Race<'_> {
    fn each<T>(&self, work: impl Fn(&Url) -> T) -> (T, Option<T>) {
        (work(self.ours), self.theirs.map(work))
    }

    fn pgbench(&self, script: &str, target: &str) {
        let seconds = if self.is_short { 2 } else { 15 };
        let options = format!("--no-vacuum --builtin={script} --protocol=prepared --client=16 --time={seconds}");
        let (ours, theirs) = self.each(|url| url.pgbench(&options, ""));
        let (rate, failed) = (|report: &str| figure(report, "tps = "), figure(&ours, "failed transactions: "));
        let rates = (rate(&ours), theirs.as_deref().map(rate));
        show(&format!("{script}, a second"), rates, &format!("{target} ({failed} failed)"));
    }

    fn bulk(&self) {
        let (file, mut text) = (self.folder.join("rows.tsv"), String::new());
        for id in 0..ROWS {
            let (cents, day) = (id.wrapping_mul(2_654_435_761) % 100_000, id % 28 + 1);
            writeln!(text, "{id}\tcustomer {}\t{}.{:02}\t2024-02-{day:02}", id / 3, cents / 100, cents % 100).unwrap();
        }
        std::fs::write(&file, text).unwrap();
        self.each(|url| {
            url.psql("create table bulk (id bigint primary key, name text, total numeric(12,2), day date)")
        });
        let (rate, copy) =
            (|seconds: f64| f64::from(ROWS) / seconds, format!("\\timing\n\\copy bulk from '{}'", file.display()));
        show("COPY in, rows a second", self.each(|url| rate(figure(&url.psql(&copy), "Time: ") / 1000.0)), "1,000,000");
        show("a large result, rows a second", self.each(|url| rate(url.seconds("select * from bulk", 2))), "1,000,000");
        let update = self.each(|url| url.seconds("update bulk set total = total + 1", 1) * 1000.0);
        show("UPDATE of 1,000,000 rows, ms", update, "1,000");
    }

    fn report(&self, bench: &Bench) {
        let customers = if self.is_short { 100_000 } else { 1_000_000 };
        bench.run(workload::create(bench.grid(), true));
        bench.run(workload::load_dimensions(bench.grid()));
        bench.run(workload::load(bench.grid(), 1..=customers));
        if let Some(theirs) = self.theirs {
            let file = self.folder.join("table.tsv").display().to_string();
            for (table, columns) in REPORT_TABLES {
                let names: Vec<&str> = columns.split(", ").filter_map(|column| column.split(' ').next()).collect();
                self.ours.psql(&format!("\\copy {table} ({}) to '{file}'", names.join(", ")));
                theirs.psql(&format!("create table {table} ({columns});\n\\copy {table} from '{file}'"));
            }
            theirs.psql("vacuum analyze; checkpoint");
        }
        let (ours, theirs) = self.each(|url| url.psql(REPORT));
        assert!(theirs.is_none_or(|theirs| theirs == ours), "the reports differ");
        let times = self.each(|url| url.seconds(REPORT, 5) * 1000.0);
        show(&format!("the report at {customers} customers, ms"), times, "a tenth of PostgreSQL's, at 1,000,000");
    }
}

fn show(work: &str, (ours, theirs): (f64, Option<f64>), target: &str) {
    let theirs = theirs.map_or_else(String::new, |theirs| format!("{theirs:.0}{:>8.2}", ours / theirs));
    println!("{work:<44}{ours:>12.0}{theirs:>20}  {target}");
}

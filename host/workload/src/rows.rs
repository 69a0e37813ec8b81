//! The reference workload's caches and rows.

use std::ops::RangeInclusive;

use wasmgrid_client::{Batch, CacheSpec, ChangeKind, ColumnDef, Grid, Record, Result, UntypedCache, ValueRef};

/// The partitions of the customers' group.
pub const PARTITIONS: u32 = 32;
/// The invoices of each customer.
pub const INVOICES_EACH: i64 = 3;
/// The customers whose rows are made at a time.
const CUSTOMERS_PER_BATCH: i64 = 4096;

const HOME_COUNTRIES: [&str; 8] = ["USA", "Canada", "UK", "Germany", "France", "Japan", "Brazil", "India"];
const MEDIA_TYPES: [&str; 5] = ["MP3", "AAC", "FLAC", "WAV", "STRM"];

/// The rows of `countries`: a code and a name.
#[rustfmt::skip]
pub const COUNTRIES: [(&str, &str); 30] = [
    ("US", "United States"), ("CA", "Canada"), ("MX", "Mexico"), ("GB", "United Kingdom"), ("DE", "Germany"),
    ("FR", "France"), ("ES", "Spain"), ("IT", "Italy"), ("NL", "Netherlands"), ("PL", "Poland"), ("SE", "Sweden"),
    ("NO", "Norway"), ("FI", "Finland"), ("DK", "Denmark"), ("AT", "Austria"), ("CH", "Switzerland"), ("IE", "Ireland"),
    ("PT", "Portugal"), ("BR", "Brazil"), ("AR", "Argentina"), ("CL", "Chile"), ("JP", "Japan"), ("KR", "Korea"),
    ("CN", "China"), ("IN", "India"), ("AU", "Australia"), ("NZ", "New Zealand"), ("ZA", "South Africa"),
    ("EG", "Egypt"), ("IL", "Israel"),
];

/// The rows of `genres`: a code and a name.
#[rustfmt::skip]
pub const GENRES: [(&str, &str); 10] = [
    ("ROCK", "Rock"), ("POP", "Pop"), ("JAZZ", "Jazz"), ("CLASS", "Classical"), ("HIP", "Hip-Hop"), ("COUN", "Country"),
    ("ELEC", "Electronic"), ("METL", "Metal"), ("FOLK", "Folk"), ("RNB", "R&B"),
];

/// A row of `customers`.
#[derive(Debug, PartialEq, Record)]
pub struct Customer {
    /// From 1.
    #[key]
    pub id: i64,
    /// `Customer-` and the id.
    pub name: String,
    /// See [`home_country`].
    pub country: String,
    /// See [`country`].
    pub country_code: String,
}

/// The cache `customers`, with one backup.
pub fn customers_spec() -> CacheSpec {
    let columns = "id int, name text, country text, country_code text";
    CacheSpec { partitions: Some(PARTITIONS), backups: Some(1), ..spec("customers", columns, &["id"]) }
}

/// The cache `invoices`, colocated with `customers`.
pub fn invoices_spec() -> CacheSpec {
    let columns = "invoice_id int, customer_id int, description text, total decimal(12,2), genre_code text, \
                   media_type_code text";
    let (affinity, colocate_with) = (Some("customer_id".into()), Some("customers".into()));
    CacheSpec { affinity, colocate_with, ..spec("invoices", columns, &["invoice_id", "customer_id"]) }
}

/// A replicated cache of codes and names.
pub fn dimension_spec(name: &str) -> CacheSpec {
    CacheSpec { replicated: true, ..spec(name, "code text, name text", &["code"]) }
}

/// The total of a customer's invoice number `seq`, from 1: what Java's `10 + new Random(31 * customer + seq).nextInt(990)`
/// gives, so that results can be compared with those of grids written in Java.
pub fn invoice_total(customer: i64, seq: i64) -> i64 {
    const BOUND: i64 = 990;
    let mut random = java_random(31 * customer + seq);
    loop {
        let bits = random() >> 1;
        if bits - bits % BOUND + BOUND <= 1 << 31 {
            return 10 + bits % BOUND;
        }
    }
}

/// The unsigned values of `nextInt()` from Java's `new Random(seed)`.
pub(crate) fn java_random(seed: i64) -> impl FnMut() -> i64 {
    const MULTIPLIER: i64 = 0x5_DEEC_E66D;
    let mut state = seed ^ MULTIPLIER;
    move || {
        state = state.wrapping_mul(MULTIPLIER).wrapping_add(11) & ((1 << 48) - 1);
        state >> 16
    }
}

/// These customers, in all the columns of `customers`.
pub fn customers(ids: impl IntoIterator<Item = i64>) -> Batch {
    let mut rows = empty(&customers_spec());
    let mut name = String::from("Customer-");
    for id in ids {
        name.truncate("Customer-".len());
        name.push_str(itoa::Buffer::new().format(id));
        let home = home_country(id);
        push(
            &mut rows,
            [ValueRef::Int(id), ValueRef::Text(&name), ValueRef::Text(home), ValueRef::Text(country(id).0)],
        );
    }
    rows
}

/// The invoices of these customers, in all the columns of `invoices`.
pub fn invoices(customers: RangeInclusive<i64>) -> Batch {
    let all = customers.flat_map(|customer| (1..=INVOICES_EACH).map(move |seq| (customer, seq)));
    invoices_with(all.map(|(customer, seq)| (customer, seq, invoice_total(customer, seq))))
}

/// Invoices from their customer, number and total.
pub(crate) fn invoices_with(invoices: impl Iterator<Item = (i64, i64, i64)>) -> Batch {
    use ValueRef::{Int, Text};
    let mut rows = empty(&invoices_spec());
    let mut description = String::from("Invoice ");
    for (customer, seq, total) in invoices {
        let id = 10 * customer + seq;
        description.truncate("Invoice ".len());
        description.push_str(itoa::Buffer::new().format(id));
        let media = MEDIA_TYPES[(3 * customer + seq) as usize % MEDIA_TYPES.len()];
        push(
            &mut rows,
            [Int(id), Int(customer), Text(&description), Int(total), Text(genre(customer, seq).0), Text(media)],
        );
    }
    rows
}

/// [`COUNTRIES`] or [`GENRES`] as rows.
pub fn dimension(entries: &[(&str, &str)]) -> Batch {
    let mut rows = empty(&dimension_spec(""));
    entries.iter().for_each(|(code, name)| push(&mut rows, [ValueRef::Text(code), ValueRef::Text(name)]));
    rows
}

/// Creates `customers` and `invoices`, empty.
pub async fn create(grid: &Grid, memory_only: bool) -> Result<()> {
    grid.create_untyped(&CacheSpec { memory_only, ..customers_spec() }).await?;
    grid.create_untyped(&invoices_spec()).await.map(drop)
}

/// Loads these customers, then their invoices. The workload of `n` customers is `1..=n`.
pub async fn load(grid: &Grid, ids: RangeInclusive<i64>) -> Result<()> {
    load_batches(&grid.untyped("customers").await?, runs(ids.clone()).map(customers)).await?;
    load_batches(&grid.untyped("invoices").await?, runs(ids).map(invoices)).await.map(drop)
}

/// Creates and fills the replicated caches `countries` and `genres`.
pub async fn load_dimensions(grid: &Grid) -> Result<()> {
    for (name, entries) in [("countries", &COUNTRIES[..]), ("genres", &GENRES)] {
        load_batches(&grid.create_untyped(&dimension_spec(name)).await?, [dimension(entries)]).await?;
    }
    Ok(())
}

/// Puts batches that hold all the cache's columns, and returns how many rows that was.
pub async fn load_batches(cache: &UntypedCache, batches: impl IntoIterator<Item = Batch>) -> Result<u64> {
    let mut loader = cache.loader(ChangeKind::Put, &cache.schema().all());
    for rows in batches {
        loader.send(rows).await?;
    }
    loader.finish().await
}

/// Cuts a range of customers into runs that make a batch each.
pub fn runs(ids: RangeInclusive<i64>) -> impl Iterator<Item = RangeInclusive<i64>> {
    let last = *ids.end();
    ids.step_by(CUSTOMERS_PER_BATCH as usize).map(move |first| first..=last.min(first + CUSTOMERS_PER_BATCH - 1))
}

/// A customer's `country` column, which is not tied to `countries`.
pub fn home_country(customer: i64) -> &'static str {
    HOME_COUNTRIES[customer as usize % HOME_COUNTRIES.len()]
}

/// The row of `countries` that a customer's `country_code` names.
pub fn country(customer: i64) -> (&'static str, &'static str) {
    COUNTRIES[customer as usize % COUNTRIES.len()]
}

pub(crate) fn genre(customer: i64, seq: i64) -> (&'static str, &'static str) {
    GENRES[(7 * customer + seq) as usize % GENRES.len()]
}

fn spec(name: &str, columns: &str, key: &[&str]) -> CacheSpec {
    let columns = ColumnDef::parse_list(columns).expect("the workload's columns are valid");
    CacheSpec { name: name.into(), columns, key: key.iter().map(|&name| name.into()).collect(), ..CacheSpec::default() }
}

fn empty(spec: &CacheSpec) -> Batch {
    Batch::new(spec.columns.iter().map(|column| column.ty))
}

fn push<const N: usize>(rows: &mut Batch, cells: [ValueRef<'_>; N]) {
    for (column, cell) in rows.columns.iter_mut().zip(cells) {
        column.push(cell).expect("the workload's values fit their columns");
    }
}

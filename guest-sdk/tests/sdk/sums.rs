use std::collections::BTreeMap;

use wasmgrid_sdk::testing::{Grid, Scope};
use wasmgrid_sdk::{Context, Decimal, Record, Result, Value, col};

use crate::{Invoice, assert_fails, shop};

#[derive(Record)]
struct Entry {
    #[affinity]
    owner: i64,
    amount: Option<Decimal>,
}

#[derive(Record)]
struct NamedEntry {
    #[affinity]
    owner: String,
    amount: Option<Decimal>,
}

#[test]
fn sums_are_exact_for_families_and_amounts_of_any_size() -> Result<()> {
    for (seed, (precision, digits)) in (0..).zip([(12, 12), (16, 16), (18, 16), (18, 18), (38, 9), (38, 30)]) {
        let (mut random, most) = (fastrand::Rng::with_seed(seed), 10i128.pow(digits) - 1);
        let (mut rows, mut right) = (Vec::new(), BTreeMap::<i64, Decimal>::new());
        for owner in -300..300i64 {
            // Some families fill whole blocks with the largest amounts, and one spans batches.
            let size = if owner == 0 {
                5000
            } else if owner % 100 == 1 {
                600
            } else {
                random.usize(1..4)
            };
            for _ in 0..size {
                let digits = if size == 600 { most * i128::from(owner.signum()) } else { random.i128(-most..=most) };
                let amount = (size == 600 || random.u8(..10) > 0).then(|| Decimal::new(digits, 2));
                *right.entry(owner).or_default() += amount.unwrap_or_default();
                rows.push((rows.len(), owner, amount));
            }
        }
        let mut grid = Grid::new();
        for (cache, owner) in [("ints", "int"), ("texts", "text")] {
            let columns = format!("id int, owner {owner}, amount decimal({precision},2)");
            grid.new_cache(cache, &columns).key(["id", "owner"]).affinity("owner").partitions(2).create()?;
            grid.load(cache, rows.iter().map(|(id, owner, amount)| (id, owner.to_string(), amount)))?;
        }
        let by_int = |cx: &Context| Ok(Vec::from_iter(cx.cache::<Entry>("ints")?.sum_by_affinity::<i64>("amount")?));
        let by_fold = |cx: &Context| {
            let mut rest = cx.cache::<Entry>("ints")?.sum_by_affinity::<i64>("amount")?;
            let mut sums = Vec::from_iter(rest.by_ref().take(20));
            rest.for_each(|sum| sums.push(sum));
            Ok(sums)
        };
        let by_text = |cx: &Context| {
            let sums = cx.cache::<NamedEntry>("texts")?.sum_by_affinity::<String>("amount")?;
            sums.map(|(owner, sum)| Ok((owner.parse()?, sum))).collect()
        };
        let of_ints = [grid.run("ints", Scope::All, by_int)?, grid.run("ints", Scope::All, by_fold)?];
        for mut sums in of_ints.into_iter().chain([grid.run("texts", Scope::All, by_text)?]) {
            sums.sort_unstable();
            assert!(sums.iter().all(|(_, sum)| sum.scale() == 2));
            assert_eq!(sums, Vec::from_iter(right.clone()), "{digits} digits of {precision}");
        }
    }
    Ok(())
}

#[test]
fn ints_and_filtered_rows_can_be_summed() -> Result<()> {
    let mut grid = shop(30);
    grid.load("invoices", [i64::MAX, i64::MAX - 1].map(|id| (id, 4, 0, Value::Null)))?;
    grid.run("invoices", Scope::keys([3, 4]), |cx: &Context| {
        let invoices = cx.cache::<Invoice>("invoices")?;
        let past_64_bits = Decimal::from(i64::MAX) * 2 + 41;
        assert_eq!(BTreeMap::from_iter(invoices.sum_by_affinity("id")?), [(3, 39.into()), (4, past_64_bits)].into());
        assert_eq!(
            BTreeMap::from_iter(invoices.sum_by_affinity("customer_id")?),
            [(3, 9.into()), (4, 20.into())].into()
        );
        assert_eq!(Vec::from_iter(invoices.filter(col("total").gt(23)).sum_by_affinity("total")?), [(4, 24.into())]);
        assert_eq!(invoices.filter(col("total").gt(99)).sum_by_affinity::<i64>("total")?.next(), None);
        Ok(())
    })
}

#[test]
fn a_sum_refuses_what_it_cannot_add_or_name() -> Result<()> {
    #[derive(Record)]
    struct Noted {
        #[affinity]
        customer_id: i64,
        total: Decimal,
        note: Option<String>,
    }
    let mut grid = shop(0);
    let sum = |grid: &Grid, column| {
        grid.run("invoices", Scope::All, |cx: &Context| {
            Ok(cx.cache::<Noted>("invoices")?.sum_by_affinity::<u8>(column)?.count())
        })
    };
    assert_fails(sum(&grid, "id"), "no column `id` among");
    assert_fails(sum(&grid, "note"), "must be an integer or a `Decimal`");
    grid.load("customers", [(256, "far")])?;
    grid.load("invoices", (0..10).chain([256]).map(|customer| (1, customer, 1, Value::Null)))?;
    assert_fails(sum(&grid, "total"), "holds 256, which does not fit `u8`");
    grid.load("invoices", [(1, 256, Value::Null, Value::Null)])?;
    assert_fails(sum(&grid, "total"), "column `total` holds a null");
    Ok(())
}

use wasmgrid_sdk::testing::Grid;

use super::*;

#[test]
fn totals_are_cut_only_once_they_are_whole() -> Result<()> {
    let mut grid = Grid::new();
    for dimension in ["countries", "genres"] {
        grid.new_cache(dimension, "code text, name text").key(["code"]).replicated().create()?;
        grid.load(dimension, (0..20).map(|n| (n.to_string(), format!("{dimension} {n}"))))?;
    }
    grid.new_cache("customers", "id int, country_code text").key(["id"]).create()?;
    let invoices = grid.new_cache("invoices", "id int, customer_id int, genre_code text, total decimal(12,2)");
    invoices.key(["id", "customer_id"]).affinity("customer_id").colocate_with("customers").create()?;
    grid.load("customers", (0..400).map(|id| (id, (id % 20).to_string())))?;
    // Genre 0 is each customer's smallest, yet the only one that all of a country's customers share.
    let invoice = |id: i64, genre: i64| (genre, id, genre.to_string(), if genre == 0 { 100 + id % 20 } else { 200 });
    grid.load("invoices", (0..400).flat_map(|id| [invoice(id, 0), invoice(id, 1 + id / 20 % 19)]))?;

    let top: Vec<Line> = grid.each_partition::<star_report>("invoices", ())?.value()?;
    let line =
        |n: i64| Line { country: format!("countries {n}"), genre: "genres 0".into(), revenue: (20 * (100 + n)).into() };
    assert_eq!(top, (10..20).rev().map(line).collect::<Vec<_>>());

    grid.load("invoices", [(99, 1, "polka", 1)])?;
    assert!(grid.broadcast::<star_report>("invoices", ()).is_err_and(|error| error.message().contains("polka")));
    Ok(())
}

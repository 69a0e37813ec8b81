//! The types that are chosen lose nothing.

use super::*;

#[test]
fn a_column_gets_the_narrowest_type_that_holds_every_cell() {
    for (cells, ty, first) in [
        ("1|-20|", "int", "1"),
        ("3.96|12", "decimal(18,2)", "3.96"),
        ("1.234|7,5", "decimal(18,1)", "1234.0"),
        ("1,234|1,234,567", "int", "1234"),
        ("12345678901234567890|1", "decimal(38,0)", "12345678901234567890"),
        ("1e-07|0.5", "decimal(18,7)", "0.0000001"),
        ("1.5e+300|0.5", "float", "1.5e300"),
        ("0.1|NaN", "float", "0.1"),
        ("12345678901234567891|NaN", "text", "12345678901234567891"),
        ("1234567890123456789012345678901234567890", "text", "1234567890123456789012345678901234567890"),
        ("70174|0171", "text", "70174"),
        ("+4722334455", "text", "+4722334455"),
        ("123 456 789", "text", "123 456 789"),
        ("12E3|1", "text", "12E3"),
        ("1e3|998.7", "decimal(18,1)", "1000.0"),
        ("12E3|0,5", "decimal(18,1)", "12000.0"),
        ("1e3|998", "int", "1000"),
        ("25E2|1e+05", "int", "2500"),
        ("+3|-2", "int", "3"),
        ("+3|1.5", "decimal(18,1)", "3.0"),
        ("0171|1.5", "text", "0171"),
        ("+inf|2", "float", "inf"),
        ("0.30000000000000004|12.5", "float", "0.30000000000000004"),
        ("0.333333333333333", "float", "0.333333333333333"),
        ("12345678.912345678|7", "float", "12345678.912345678"),
        ("0.10000000000000001|2", "float", "0.1"),
        ("1.000000000000000056e-01", "float", "0.1"),
        ("0.1000000000000000055511151231257827021181583404541015625", "float", "0.1"),
        ("1e-20|2e-20", "float", "1e-20"),
        ("0.1000000000|2.5000000000", "decimal(18,10)", "0.1000000000"),
        ("12345678.12345678|1.00000000", "decimal(38,8)", "12345678.12345678"),
        ("1234567890123.45|7", "decimal(18,2)", "1234567890123.45"),
        ("0.123456789012345678901|1", "decimal(38,21)", "0.123456789012345678901"),
        ("TRUE|false", "bool", "true"),
        ("NO|NO", "text", "NO"),
        ("03/04/2024|03/25/2024", "date", "2024-03-04"),
        ("2024-03-25|2024-03-25 09:30", "timestamp", "2024-03-25T00:00:00Z"),
        ("20240325|2024-03-25", "date", "2024-03-25"),
        ("1|2024-03-25", "text", "1"),
        ("|", "text", "null"),
    ] {
        let rows: String = cells.split('|').enumerate().map(|(id, cell)| format!("{id};{cell}\n")).collect();
        let loaded = load("t.csv", format!("id;x\n{rows}"), "", "").unwrap();
        let got = (loaded.columns[1].ty.to_string(), loaded.rows.columns[1].get(0).to_string());
        assert_eq!(got, (ty.into(), first.into()), "{cells}");
    }
}

#[test]
fn the_last_row_counts_as_much_as_the_first() {
    let rows: String = (0..80_000).map(|id| format!("{id},{id}\n")).collect();
    let loaded = load("t.csv", format!("id,zip\n{rows}-1,0171\n"), "", "").unwrap();
    assert_eq!(loaded.columns[1].to_string(), "zip text");
}

#[test]
fn numbers_that_become_text_are_remarked_on_however_many_are_missing() {
    let rows: String = (0..100).map(|id| format!("{id},NA,NA,{}\n", if id == 7 { "12" } else { "word" })).collect();
    let content = format!("id,gust,empty,note\n{rows}100,21.5,NA,word\n");
    let remark = "`gust` is text because line 2 has \"NA\"; --columns or --null can change that.";
    assert_eq!(load("t.csv", &content, "", "").unwrap().remarks, [remark]);
    assert_eq!(load("t.csv", &content, "", "--null NA").unwrap().columns[1].to_string(), "gust decimal(18,1)");
}

#[test]
fn json_strings_of_whole_numbers_stay_text() {
    let loaded = load("t.jsonl", r#"{"id":1,"zip":"70174","total":"2668.00","n":1e3,"ok":true}"#, "", "").unwrap();
    assert_eq!(loaded.lines(), [r#"1|"70174"|2668.00|1000|true"#]);
}

#[test]
fn floats_stay_floats_however_they_are_printed() {
    let mut random = super::random::seeded();
    let formats: [fn(f64) -> String; 4] =
        [|x| format!("{x}"), |x| format!("{x:?}"), |x| format!("{x:.16e}"), |x| format!("{x:.18E}")];
    for print in formats.iter().cycle().take(40) {
        let size = 10f64.powi(random.i32(-12..9));
        let floats: Vec<f64> = (0..30).map(|_| (random.f64() - 0.5) * size).chain([1e3]).collect();
        let rows: String = floats.iter().enumerate().map(|(id, &x)| format!("{id},{}\n", print(x))).collect();
        let loaded = load("t.csv", format!("id,x\n{rows}"), "", "").unwrap();
        let cells: Vec<_> = (0..floats.len()).map(|row| loaded.rows.columns[1].get(row)).collect();
        assert_eq!(cells, floats.into_iter().map(wasmgrid_record::ValueRef::Float).collect::<Vec<_>>());
    }
}

#[test]
fn a_key_is_never_made_a_float() {
    let loaded = load("t.csv", "id\n0.30000000000000004\n1", "", "").unwrap();
    assert_eq!(loaded.columns[0].ty.to_string(), "decimal(38,17)");
}

#[test]
fn a_column_is_named_as_the_flags_spell_it() {
    let names = |header: &str, flags| {
        let loaded = load("t.csv", format!("{header}\n1,2,3,4"), "", flags).unwrap();
        loaded.columns.iter().map(|column| &*column.name).collect::<Vec<_>>().join(",")
    };
    let flags = "--key invoice_id,customer_id --affinity CustomerId --index unit_price";
    assert_eq!(names("InvoiceId,Customer ID ,UnitPrice,DueDay", flags), "invoice_id,customer_id,unit_price,DueDay");
    assert_eq!(names("ID,a b,a_b,c", "--key id --index a_b"), "ID,a b,a_b,c");
    assert_refused(load("t.csv", "idd,name\n1,a", "", ""), &["no column `id`", "`idd`"]);
}

#[test]
fn a_row_of_totals_is_not_taken_for_data() {
    assert_refused(load("t.csv", "id,n\n1,2\n2,3\nTotal,5", "", ""), &["line 4", "--columns 'id text'"]);
    assert_eq!(load("t.csv", "id,n\n1,2\n2,3\n03,5", "", "").unwrap().rows.len(), 3);
}

#[test]
fn doubts_and_repeats_are_refused_here_too() {
    assert_refused(load("t.csv", "id,day\n1,03/04/2024", "", ""), &["`day`", "--date-order"]);
    assert_refused(load("t.csv", "id,a,A\n1,2,3", "", ""), &["`a` is there twice"]);
    assert_refused(load("t.csv", "", "", ""), &["empty"]);
}

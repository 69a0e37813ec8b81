//! Runs the cases in `files`. A line is `expression => value`, or `expression => error: ` and its SQLSTATE or a part of its
//! message. `zone NAME` sets the session's time zone for the rest of a file.
//!
//! The values are PostgreSQL 15's, except in `exceptions.txt`. Each case runs twice: `$(x)` is first the constant `x`,
//! which is folded, and then a column that holds it.

use std::fs;

use wasmgrid_expr::Zone;

use crate::Table;

#[test]
fn expressions_give_the_recorded_answers() {
    let (mut cases, mut wrong) = (0, Vec::new());
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/expr/files")).unwrap() {
        let lines = fs::read_to_string(file.unwrap().path()).unwrap();
        let mut zone = Zone::UTC;
        for line in lines.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            if let Some(name) = line.strip_prefix("zone ") {
                zone = Zone::of_setting(name).unwrap();
                continue;
            }
            let _in_force = zone.enter();
            let (text, expected) = line.rsplit_once(" => ").unwrap();
            let forms = [text.replace("$(", "("), text.replace("$(", "col(")];
            wrong.extend(forms.iter().find_map(|form| mistake(form, expected)));
            cases += 1;
        }
    }
    assert!(wrong.is_empty() && cases > 0, "{} of {cases} are wrong:\n{}", wrong.len(), wrong.join("\n"));
}

fn mistake(text: &str, expected: &str) -> Option<String> {
    let found = match Table::default().answers(text, 3) {
        Ok(rows) if rows.iter().all(|row| row == expected) => return None,
        Err(error)
            if expected
                .strip_prefix("error: ")
                .is_some_and(|part| error.message().contains(part) || error.state().to_string() == part) =>
        {
            return None;
        }
        Ok(mut rows) => {
            rows.dedup();
            rows.join(" and ")
        }
        Err(error) => format!("error: {error} ({})", error.state()),
    };
    Some(format!("{text} => {expected} but gave {found}"))
}

//! All that a load does before it asks the cluster for anything.

use anyhow::Result;
use wasmgrid_model::{CacheSpec, ClusterMap, ColumnDef, unknown_name};

use crate::check::{self, Checked};
use crate::chunk::find_name;
use crate::infer::Inferred;
use crate::read::Input;
use crate::{Options, infer};

/// An input that is ready to be written.
pub struct Prepared {
    pub spec: CacheSpec,
    pub checked: Checked,
    /// What to tell the user once it is.
    pub remarks: Vec<String>,
}

/// Chooses the columns, if the cache is to be new in a map, and checks the input against them.
pub fn prepare(input: &Input, mut spec: CacheSpec, new_in: Option<&ClusterMap>, options: &Options) -> Result<Prepared> {
    let mut remarks = Vec::new();
    if let Some(map) = new_in {
        remarks = choose_columns(input, &mut spec, map, options)?;
        spec.check(map)?;
    }
    let checked = check::check(input, &spec.schema()?, options)?;
    Ok(Prepared { remarks: [remarks, omissions(&spec, &checked)].concat(), spec, checked })
}

/// Gives `spec` the input's columns. Those that it has already keep their types, and those in no input go last.
///
/// Returns a remark on each choice that may surprise.
fn choose_columns(input: &Input, spec: &mut CacheSpec, map: &ClusterMap, options: &Options) -> Result<Vec<String>> {
    let parent = spec.colocate_with.as_ref().map(|name| map.cache_named(name)).transpose()?;
    let mut found = infer::columns(input, &spec.key, options)?;
    let mut remarks = adopt_spellings(&mut found, spec);
    let (mut given, mut columns) = (std::mem::take(&mut spec.columns), Vec::<ColumnDef>::new());
    for mut inferred in found {
        let is_it = |name: &str| name.eq_ignore_ascii_case(&inferred.column.name);
        if columns.iter().any(|column| is_it(&column.name)) {
            // The check names the repeat.
            continue;
        } else if let Some(at) = given.iter().position(|column| is_it(&column.name)) {
            inferred.column = given.remove(at);
        } else if let Some(parent) = parent.filter(|_| spec.affinity.as_deref().is_some_and(is_it)) {
            inferred.column.ty = parent.schema.affinity_column().ty;
        } else if let Some((line, cell)) = &inferred.spoiler {
            let name = &inferred.column.name;
            if inferred.ends_in_label && spec.key.iter().any(|key| is_it(key)) {
                anyhow::bail!(
                    "line {line} of {} looks like a row of totals, with {cell} in the key column `{name}`; remove it, \
                     or pass --columns '{}'",
                    input.name,
                    inferred.column
                );
            }
            remarks
                .push(format!("`{name}` is text because line {line} has {cell}; --columns or --null can change that."));
        }
        columns.push(inferred.column);
    }
    columns.append(&mut given);
    respell(spec, &columns);
    if let Some(name) = spec.key.iter().find(|name| !columns.iter().any(|column| column.name == **name)) {
        let unknown = unknown_name("column", name, columns.iter().map(|column| column.name.as_str()));
        anyhow::bail!("{} has {unknown}", input.name);
    }
    spec.columns = columns;
    Ok(remarks)
}

/// Names each column as the first flag that means it does, so that later commands find it by the name that was typed.
///
/// Returns a remark if that changed any.
fn adopt_spellings(found: &mut [Inferred], spec: &mut CacheSpec) -> Vec<String> {
    let (mut settled, mut renamed) = (Vec::new(), Vec::new());
    let given = spec.columns.iter_mut().map(|column| &mut column.name);
    for typed in given.chain(&mut spec.key).chain(&mut spec.affinity).chain(&mut spec.indexes) {
        let Some(at) = find_name(found.iter().map(|other| other.column.name.as_str()), typed) else { continue };
        let name = &mut found[at].column.name;
        if name.eq_ignore_ascii_case(typed) {
            // Names ignore case, so either spelling is found.
        } else if settled.contains(&at) {
            typed.clone_from(name);
        } else {
            renamed.push(format!("`{name}` is `{typed}`"));
            name.clone_from(typed);
        }
        settled.push(at);
    }
    Vec::from_iter((!renamed.is_empty()).then(|| format!("Named as in the flags: {}.", renamed.join(", "))))
}

/// Writes the names in the flags as `columns` does, so that `--key customer_id` can mean `Customer ID`.
pub fn respell(spec: &mut CacheSpec, columns: &[ColumnDef]) {
    let given = spec.columns.iter_mut().map(|column| &mut column.name);
    for name in given.chain(&mut spec.key).chain(&mut spec.affinity).chain(&mut spec.indexes) {
        if let Some(at) = find_name(columns.iter().map(|column| column.name.as_str()), name) {
            name.clone_from(&columns[at].name);
        }
    }
}

/// Says what was left out, in case that is a surprise.
fn omissions(spec: &CacheSpec, checked: &Checked) -> Vec<String> {
    let mut remarks = Vec::new();
    if let Some(line) = checked.header_line.filter(|&line| line > 1) {
        remarks.push(format!("The header is on line {line}; what stands above it was skipped."));
    }
    let absent = (0..).zip(&spec.columns).filter(|(at, column)| column.is_shown() && !checked.columns.contains(at));
    for (has_default, fate) in [(false, "null"), (true, "the default")] {
        let alike = absent.clone().filter(|(_, column)| column.default.is_some() == has_default);
        let names: Vec<String> = alike.map(|(_, column)| format!("`{}`", column.name)).collect();
        if !names.is_empty() && checked.rows.rows > 0 {
            remarks.push(format!("Not in the input, so {fate} in new rows and kept in others: {}.", names.join(", ")));
        }
    }
    remarks
}

//! A job's statement that writes. All its changes are worked out before the job's rows get any.

use std::collections::BTreeMap;

use wasmgrid_model::{Change, Result};
use wasmgrid_store::{LocalTable, LocalWrites};

use super::{Edited, Write, gather};
use crate::exec::{Chunk, Run};

/// Writes all the rows of a statement's query, and gives what it returns. `table` is the cache that it writes.
pub fn write_in_job(
    write: &Write,
    source: Chunk,
    (table, scope): (&LocalTable, &dyn LocalWrites),
    run: &Run,
    stop: &dyn Fn() -> Result<()>,
    check_returned: impl Fn(&Chunk) -> Result<()>,
) -> Result<Chunk> {
    let (cache, mut rows) = (&*write.cache, write.given_rows(&source)?);
    write.fill_affinities(&mut rows, || scope.new_key(cache))?;
    let identity = |(column, count)| Ok((column, scope.identities(cache, column, count)?));
    let identities = write.identities_needed(&rows).into_iter().map(identity).collect::<Result<Vec<_>>>()?;
    let edit = write.edit.resolved(&run.parameters, run.now_micros, true)?;
    let (mut changes, mut edited) = (BTreeMap::<usize, Vec<Change>>::new(), Edited::default());
    for (edit, rows) in write.edits(&edit, rows, &identities, run.now_micros)? {
        let (affinities, mut placed) = (&rows.columns[edit.place_of(cache.schema.affinity)], BTreeMap::new());
        if affinities.has_nulls() {
            return Err(cache.null_in(cache.schema.affinity));
        }
        for row in 0..rows.len() {
            placed.entry(scope.place(cache, affinities.get(row))?).or_insert_with(Vec::new).push(row as u32);
        }
        for (place, places) in placed {
            let so_far = changes.entry(place).or_default();
            let (more, part) =
                edit.apply(cache, &table.snapshots[place].overlaid(so_far), &gather(&rows, &places), stop)?;
            more.iter().try_for_each(|change| change.check(cache))?;
            so_far.extend(more);
            edited.add(part, &places);
        }
    }
    let returned = write.result(source, edited);
    check_returned(&returned)?;
    scope.write(changes.into_iter().collect()).map(|()| returned)
}

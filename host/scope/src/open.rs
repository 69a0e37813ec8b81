//! Opening caches. A job opens the same ones in every call, so a session can take up what an earlier one worked out.

use std::mem::take;
use std::sync::Arc;

use wasmgrid_model::{CacheDef, Error, Result};
use wasmgrid_record::{Column, FieldDef};

use crate::{Handle, Handles, Session};

/// The different caches and sets of fields that one call may open.
const HANDLES_MAX: usize = 256;
/// What is kept between calls is not counted against the node's memory, so it is this few handles,
const SPARE_MAX: usize = 8;
/// with buffers of at most this size each.
const SPARE_BYTES_MAX: usize = 2 << 10;

/// Caches whose fields have been checked, with their buffers. It holds no snapshot, and changes no answer.
#[derive(Default)]
pub struct Opened {
    spare: Handles,
    /// Empty, but allocated.
    handles: Handles,
}

impl Session {
    /// Opens a cache with these fields, or with all its columns if there are none.
    pub fn open(&mut self, name: &str, fields: &[FieldDef<'_>]) -> Result<u32> {
        let (cache, replicated) = self.view.find(name)?;
        let mut handle = match self.spare.iter().position(|spare| spare.was_checked(&cache, fields)) {
            Some(at) => self.spare.swap_remove(at),
            None => Box::new(Handle::new(cache, fields)?),
        };
        let same = |open: &Handle| open.cache.id == handle.cache.id && open.columns == handle.columns;
        if let Some(at) = self.handles.iter().position(|open| same(open)) {
            // A job that opens a cache in a loop finds this the next time.
            self.spare.truncate(SPARE_MAX - 1);
            self.spare.push(handle);
            return Ok(at as u32);
        }
        if self.handles.len() == HANDLES_MAX {
            return Err(Error::refused(format!(
                "a call opens at most {HANDLES_MAX} different caches and sets of fields"
            )));
        }
        handle.replicated = replicated;
        self.handles.push(handle);
        Ok(self.handles.len() as u32 - 1)
    }

    /// Takes up what another session opened. Call it before anything is opened in this one.
    pub fn reuse(&mut self, opened: Opened) {
        (self.spare, self.handles) = (opened.spare, opened.handles);
    }

    /// Closes every cache, for another session to [`reuse`](Session::reuse).
    pub fn close_all(&mut self) -> Opened {
        let (mut spare, mut handles) = (take(&mut self.spare), take(&mut self.handles));
        handles.truncate(SPARE_MAX);
        spare.truncate(SPARE_MAX - handles.len());
        handles.iter_mut().for_each(|handle| handle.replicated = None);
        spare.extend(handles.drain(..).filter(|handle| handle.buffer_bytes() <= SPARE_BYTES_MAX));
        handles.shrink_to(SPARE_MAX);
        Opened { spare, handles }
    }
}

impl Handle {
    fn new(cache: Arc<CacheDef>, fields: &[FieldDef<'_>]) -> Result<Self> {
        let columns = if fields.is_empty() { cache.schema.all() } else { cache.bind(fields)? };
        let (key, row, checked) =
            (cache.key_batch(), cache.schema.batch(&columns)?, fields.iter().map(FieldDef::codes));
        Ok(Self { cache, replicated: None, columns, checked: checked.collect(), key, row, change: None })
    }

    /// Whether it was made for this very definition of a cache, and these fields.
    fn was_checked(&self, cache: &Arc<CacheDef>, fields: &[FieldDef<'_>]) -> bool {
        let is_named =
            |(field, &at): (&FieldDef<'_>, &u16)| cache.schema.column(at).name.eq_ignore_ascii_case(field.name);
        self.cache == *cache
            && fields.iter().map(FieldDef::codes).eq(self.checked.iter().copied())
            && fields.iter().zip(&self.columns).all(is_named)
    }

    fn buffer_bytes(&self) -> usize {
        let batches = [&self.key, &self.row].into_iter().chain(self.change.as_ref().map(|change| &change.rows));
        batches.flat_map(|batch| &batch.columns).map(Column::heap_bytes).sum()
    }
}

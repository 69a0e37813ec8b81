//! Checking a record's fields, and a key, against a cache. Jobs and clients share these checks.

use wasmgrid_record::{Batch, FieldDef, Key, ValueRef};

use crate::{CacheDef, Error, Result};

impl CacheDef {
    /// The position of each field's column, or an error that names the field that disagrees, and the fix.
    pub fn bind(&self, fields: &[FieldDef<'_>]) -> Result<Vec<u16>> {
        self.positions(fields).map_err(|error| error.context(format_args!("cache `{}`", self.name)))
    }

    /// A batch with no rows for the key's columns, in key order.
    pub fn key_batch(&self) -> Batch {
        Batch::new(self.schema.key.iter().map(|&at| self.schema.column(at).ty))
    }

    /// Refuses a key with the wrong number of values, or that expects another column to be the affinity column.
    #[inline]
    pub fn check_key_shape<K: Key + ?Sized>(&self, key: &K) -> Result<()> {
        if key.parts() == self.schema.key.len() && K::AFFINITY_PART.is_none_or(|at| at == self.schema.affinity_in_key())
        {
            return Ok(());
        }
        Err(self.misshapen(key.parts()))
    }

    /// Adds a key to a batch like [`key_batch`](Self::key_batch), or leaves it as it was if the key does not fit.
    pub fn push_key<K: Key + ?Sized>(&self, key: &K, keys: &mut Batch) -> Result<()> {
        self.check_key_shape(key)?;
        let rows = keys.len();
        for (at, &position) in self.schema.key.iter().enumerate() {
            let pushed = match key.part(at) {
                ValueRef::Null => Err(Error::refused("a key cannot be null")),
                value => keys.columns[at].push(value).map_err(Error::from),
            };
            if let Err(error) = pushed {
                keys.truncate(rows);
                let column = &self.schema.column(position).name;
                return Err(error.context(format_args!("key column `{column}` of `{}`", self.name)));
            }
        }
        Ok(())
    }

    fn positions(&self, fields: &[FieldDef<'_>]) -> Result<Vec<u16>> {
        let schema = &self.schema;
        let mut positions = Vec::with_capacity(fields.len().min(schema.columns.len()));
        for field in fields {
            let position = schema.position(field.name)?;
            if positions.contains(&position) {
                return Err(Error::refused(format!("two fields name the column `{}`; remove one", field.name)));
            }
            field.check_type(schema.column(position).ty)?;
            if field.affinity && position != schema.affinity {
                return Err(Error::refused(format!(
                    "field `{0}` is marked #[affinity], but the rows are placed by `{1}`, so those of one `{0}` are \
                     not together; create the cache with the affinity column `{0}`, or move the mark",
                    field.name,
                    schema.affinity_column().name
                )));
            }
            positions.push(position);
        }
        let key = || fields.iter().zip(&positions).filter(|(field, _)| field.key).map(|(_, &position)| position);
        if key().next().is_some() && !key().eq(schema.key.iter().copied()) {
            return Err(Error::refused(format!(
                "the key fields are ({}), but the key is ({}); mark just those fields #[key], in that order",
                self.names(key()),
                self.names(schema.key.iter().copied())
            )));
        }
        Ok(positions)
    }

    #[cold]
    fn misshapen(&self, parts: usize) -> Error {
        let (name, key) = (&self.name, self.names(self.schema.key.iter().copied()));
        Error::refused(if parts == self.schema.key.len() {
            let affinity = &self.schema.affinity_column().name;
            format!(
                "`{name}` is placed by `{affinity}`, not by an `AffinityKey`'s second value; give ({key}) as a tuple"
            )
        } else {
            format!("the key of `{name}` is ({key}), so give a value for each, in that order; this key has {parts}")
        })
    }

    fn names(&self, positions: impl Iterator<Item = u16>) -> String {
        positions.map(|at| self.schema.column(at).name.as_str()).collect::<Vec<_>>().join(", ")
    }
}

//! The snapshots that a session reads, and which of their rows are in its scope.

use std::ops::Range;
use std::sync::Arc;

use wasmgrid_model::{CacheDef, Change, Error, Result, affinity_hash, partition_of};
use wasmgrid_record::{Value, ValueRef};
use wasmgrid_store::{Draft, Snapshot};

use crate::{Scope, Surroundings, Table};

/// A scope with the job's writes, and the replicated groups that it has opened.
///
/// A scope is read in *stretches*: one for each of its keys, or else for each of its partitions.
pub(crate) struct View {
    pub scope: Scope,
    pub surroundings: Arc<dyn Surroundings>,
    /// One for each partition, if the job may write.
    pub drafts: Vec<Draft>,
    /// If there are several keys, the hash and position of each, in order.
    hashed: Vec<(u64, usize)>,
    replicated: Vec<Snapshot>,
}

impl View {
    pub fn new(scope: Scope, surroundings: Arc<dyn Surroundings>) -> Self {
        let written = if scope.writes { &scope.partitions[..] } else { &[] };
        let drafts = written.iter().map(|(_, snapshot)| Draft::new(snapshot.clone())).collect();
        let mut view = Self { scope, surroundings, drafts, hashed: Vec::new(), replicated: Vec::new() };
        if view.scope.keys.len() > 1 {
            view.hash_keys();
        }
        view
    }

    pub fn into_changes(self) -> Vec<(u32, Vec<Change>)> {
        let changes =
            self.scope.partitions.iter().zip(self.drafts).map(|((number, _), draft)| (*number, draft.into_changes()));
        changes.filter(|(_, changes)| !changes.is_empty()).collect()
    }

    /// The cache with this name, with its snapshot if it is replicated, unless the job may not open it.
    pub fn find(&mut self, name: &str) -> Result<(Arc<CacheDef>, Option<Snapshot>)> {
        let Scope { map, group: own, partitions, .. } = &self.scope;
        let cache = map.cache_named(name)?;
        let (id, group) = (cache.id, map.group(cache.group)?);
        let snapshot = if group.id == own.id {
            &partitions[0].1
        } else if !group.replicated {
            return Err(not_colocated(&cache.name, &own.name, self.scope.writes));
        } else if let Some(at) = self.replicated.iter().position(|snapshot| snapshot.cache(id).is_ok()) {
            &self.replicated[at]
        } else {
            self.replicated.push_mut(self.surroundings.replicated(group)?)
        };
        Ok((snapshot.cache(id)?.clone(), group.replicated.then(|| snapshot.clone())))
    }

    /// The cache with this name, as a query sees it.
    pub fn table(&mut self, name: &str) -> Result<Table> {
        let (cache, replicated) = self.find(name)?;
        if let Some(snapshot) = replicated {
            return Ok(Table { cache, snapshots: vec![snapshot], affinity: Vec::new() });
        }
        let snapshots: Vec<_> = (0..self.scope.partitions.len()).map(|at| self.snapshot(at).clone()).collect();
        let mut affinity = vec![Vec::new(); if self.scope.keys.is_empty() { 0 } else { snapshots.len() }];
        for key in &self.scope.keys {
            affinity[self.place_of_key(key)].push(key.clone());
        }
        Ok(Table { cache, snapshots, affinity })
    }

    /// The snapshot at this place in the scope, with the job's writes.
    #[inline]
    pub fn snapshot(&self, at: usize) -> &Snapshot {
        self.drafts.get(at).map_or(&self.scope.partitions[at].1, Draft::snapshot)
    }

    /// The numbers of the stretches of a cache. A replicated one has one.
    pub fn stretches(&self, replicated: Option<&Snapshot>) -> Range<usize> {
        match (replicated, self.scope.keys.len()) {
            (Some(_), _) => 0..1,
            (None, 0) => 0..self.scope.partitions.len(),
            (None, keys) => 0..keys,
        }
    }

    /// A stretch's snapshot, and the affinity key that its rows must have, if any.
    pub fn stretch<'a>(&'a self, replicated: Option<&'a Snapshot>, at: usize) -> (&'a Snapshot, Option<&'a Value>) {
        match (replicated, self.scope.keys.get(at)) {
            (Some(snapshot), _) => (snapshot, None),
            (None, None) => (self.snapshot(at), None),
            (None, Some(key)) => (self.snapshot(self.place_of_key(key)), Some(key)),
        }
    }

    /// Where in the scope the rows of `cache` with this affinity key are, or an error if they are outside it.
    #[inline]
    pub fn locate(&self, cache: &CacheDef, affinity: ValueRef<'_>) -> Result<usize> {
        let found = match &self.scope.keys[..] {
            [] => self.place(affinity),
            [key] => (key.as_ref() == affinity).then(|| self.place_of_key(key)),
            _ => self.position(affinity).and_then(|_| self.place(affinity)),
        };
        found.ok_or_else(|| self.outside(cache, affinity))
    }

    /// Fills `hashed`, and drops repeated keys, whose rows a scan would give twice.
    fn hash_keys(&mut self) {
        let hash = |keys: &[Value]| {
            let mut hashed: Vec<_> = keys.iter().map(|key| affinity_hash(key.as_ref())).zip(0..).collect();
            hashed.sort_unstable();
            hashed
        };
        self.hashed = hash(&self.scope.keys);
        if self.hashed.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            let firsts =
                self.scope.keys.iter().enumerate().filter(|(at, key)| self.position(key.as_ref()) == Some(*at));
            self.scope.keys = firsts.map(|(_, key)| key.clone()).collect();
            self.hashed = hash(&self.scope.keys);
        }
    }

    /// Where a value first is among several keys.
    fn position(&self, affinity: ValueRef<'_>) -> Option<usize> {
        let hash = affinity_hash(affinity);
        let from = &self.hashed[self.hashed.partition_point(|&(other, _)| other < hash)..];
        let alike = from.iter().take_while(|&&(other, _)| other == hash);
        alike.map(|&(_, at)| at).find(|&at| self.scope.keys[at].as_ref() == affinity)
    }

    /// Where in the scope the partition of an affinity key is, if it is there.
    #[inline]
    pub fn place(&self, affinity: ValueRef<'_>) -> Option<usize> {
        let number = partition_of(affinity, self.scope.group.partition_count());
        self.scope.partitions.binary_search_by_key(&number, |(number, _)| *number).ok()
    }

    #[inline]
    fn place_of_key(&self, key: &Value) -> usize {
        match self.scope.partitions.len() {
            1 => 0,
            _ => self.place(key.as_ref()).expect("a scope has the partition of each of its keys"),
        }
    }

    #[cold]
    fn outside(&self, cache: &CacheDef, affinity: ValueRef<'_>) -> Error {
        const NAMED_KEYS_MAX: usize = 8;
        let column = &cache.schema.affinity_column().name;
        let scope = match &self.scope.keys[..] {
            [] => {
                let numbers = wasmgrid_model::list_numbers(self.scope.partitions.iter().map(|(number, _)| *number));
                format!("partitions {numbers}, and the row belongs in {}", self.scope.group.locate(affinity).number)
            }
            [key] => format!("the rows with affinity key {}", key.as_ref().quoted()),
            keys if keys.len() > NAMED_KEYS_MAX => format!("the rows of {} other affinity keys", keys.len()),
            keys => {
                let named: Vec<_> = keys.iter().map(|key| key.as_ref().quoted()).collect();
                format!("the rows with affinity keys {}", named.join(", "))
            }
        };
        Error::refused(format!(
            "the row of `{}` with `{column}` {} is outside this job's scope, which is {scope}; run the job for that \
             key too, or colocate the rows that it needs",
            cache.name,
            affinity.quoted()
        ))
    }
}

/// A job cannot write a replicated cache either, so that is no way out for a writer.
#[cold]
fn not_colocated(cache: &str, group: &str, writes: bool) -> Error {
    let otherwise = if writes {
        format!(
            "emit the rows and run the job with `--into {cache}`. Of other caches a job can only read replicated ones"
        )
    } else {
        "make it `--replicated`".to_owned()
    };
    Error::refused(format!(
        "`{cache}` is not colocated with `{group}`, so its rows are outside this job's scope; create one with \
         `--colocate-with` the other, or {otherwise}"
    ))
}

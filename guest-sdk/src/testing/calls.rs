//! Calling jobs on the test grid.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;
use wasmgrid_model::{CacheDef, Emitted};
use wasmgrid_record::Column;
use wasmgrid_scope::Session;

use super::Grid;
use super::host::{Gathered, Native, Outside, convert};
use crate::job::Entry;
use crate::row::Names;
use crate::sql::{positions, read_into};
use crate::{Access, AsValue, Context, Error, ErrorKind, Job, Result, Shape, Value, ValueRef};

/// How many nodes a broadcast is split over.
pub(super) const NODES: u32 = 3;

/// The rows that one run of a job sees.
#[derive(Clone, Debug)]
pub enum Scope {
    /// Those of one affinity key.
    Key(Value),
    /// Those of several affinity keys.
    Keys(Vec<Value>),
    /// Those of these partitions. A job that writes has just one.
    Partitions(Vec<u32>),
    /// The whole group, as on a cluster of one node.
    All,
}

/// What a call gave, before any `reduce`.
#[must_use]
pub struct Results {
    job: Entry,
    args: Vec<u8>,
    parts: Vec<Vec<u8>>,
    emitted: Vec<Emitted>,
}

impl Scope {
    /// The rows of one affinity key.
    pub fn key(key: impl AsValue) -> Self {
        Self::Key(key.as_value().to_value())
    }

    /// The rows of several affinity keys.
    pub fn keys(keys: impl IntoIterator<Item = impl AsValue>) -> Self {
        Self::Keys(keys.into_iter().map(|key| key.as_value().to_value()).collect())
    }
}

impl Grid {
    /// Runs any code that takes a `&Context` or a `&Transaction` over one scope of `cache`'s group.
    /// A transaction is committed if the code returns `Ok`. A panic comes back as an error.
    pub fn run<C: Access, T>(&self, cache: &str, scope: Scope, job: impl FnOnce(&C) -> Result<T>) -> Result<T> {
        self.run_over(cache, scope, C::WRITES, None, |cx| {
            let access = C::over(cx);
            job(&access).inspect(|_| access.context().end_rows())
        })
    }

    /// Runs the job `J` on each node, over that node's partitions. Give `()` as `args` if it takes none.
    pub fn broadcast<J: Job>(&self, cache: &str, args: impl Serialize) -> Result<Results> {
        if J::ENTRY.writes {
            return Err(writes_too_widely());
        }
        let count = self.partition_count(cache)?;
        let of_node = |node| Scope::Partitions((node..count).step_by(NODES as usize).collect());
        self.call(J::ENTRY, cache, (0..NODES.min(count)).map(of_node), args)
    }

    /// Runs the job `J` once per partition.
    pub fn each_partition<J: Job>(&self, cache: &str, args: impl Serialize) -> Result<Results> {
        self.call(J::ENTRY, cache, (0..self.partition_count(cache)?).map(|at| Scope::Partitions(vec![at])), args)
    }

    /// Runs the job `J` over one partition.
    pub fn partition_call<J: Job>(&self, cache: &str, partition: u32, args: impl Serialize) -> Result<Results> {
        self.call(J::ENTRY, cache, [Scope::Partitions(vec![partition])], args)
    }

    /// Runs the job `J` over the rows of one affinity key.
    pub fn affinity_call<J: Job>(&self, cache: &str, key: impl AsValue, args: impl Serialize) -> Result<Results> {
        self.call(J::ENTRY, cache, [Scope::key(key)], args)
    }

    /// Runs the writer `J` once, over the rows of all these affinity keys. Its writes are committed as one.
    pub fn affinity_call_many<J: Job>(
        &self,
        cache: &str,
        keys: impl IntoIterator<Item = impl AsValue>,
        args: impl Serialize,
    ) -> Result<Results> {
        let keys: Vec<_> = keys.into_iter().collect();
        if keys.len() > 1 && !J::ENTRY.writes {
            return Err(Error::refused(
                "several affinity keys are for a job that writes; call this one once for each key",
            ));
        }
        self.call(J::ENTRY, cache, [Scope::keys(keys)], args)
    }

    /// How many partitions the group of `cache` has.
    pub fn partition_count(&self, cache: &str) -> Result<u32> {
        Ok(self.map.groups[&self.definition(cache)?.group].partition_count())
    }

    fn call(
        &self,
        job: Entry,
        cache: &str,
        scopes: impl IntoIterator<Item = Scope>,
        args: impl Serialize,
    ) -> Result<Results> {
        let args = serde_json::to_vec(&args)?;
        let rows =
            Arc::new(Gathered { columns: Emitted::declared(job.emits).map_err(convert)?, batches: Mutex::default() });
        let run = |scope| self.run_over(cache, scope, job.writes, Some(&rows), |cx| Ok((job.run)(cx, &args)?));
        let parts = scopes.into_iter().map(run).collect::<Result<_>>()?;
        let emitted = std::mem::take(&mut *rows.batches.lock().expect("nothing panics under this lock"));
        Ok(Results { job, args, parts, emitted })
    }

    fn run_over<T>(
        &self,
        cache: &str,
        scope: Scope,
        writes: bool,
        rows: Option<&Arc<Gathered>>,
        job: impl FnOnce(Context) -> Result<T>,
    ) -> Result<T> {
        let host = Rc::new(Native::new(self, self.session(cache, scope, writes, rows.cloned())?));
        let value = catching_panics(|| job(Context::new(host.clone())))?;
        if let Some(rows) = rows {
            rows.add(host.take_held());
        }
        if writes {
            self.commit_session(Rc::into_inner(host).expect("the job's context is gone").into_session())?;
        }
        Ok(value)
    }

    pub(super) fn commit_session(&self, session: Session) -> Result<()> {
        self.commit(&self.groups[&session.scope().group.id], &session.into_changes())
    }

    pub(super) fn session(
        &self,
        cache: &str,
        scope: Scope,
        writes: bool,
        rows: Option<Arc<Gathered>>,
    ) -> Result<Session> {
        let cache = self.definition(cache)?;
        let (group, stores) = (self.map.groups[&cache.group].clone(), &self.groups[&cache.group]);
        let (mut numbers, keys) = match scope {
            Scope::Key(key) => (Vec::new(), vec![key]),
            Scope::Keys(keys) => (Vec::new(), keys),
            Scope::Partitions(numbers) => (numbers, Vec::new()),
            Scope::All => ((0..group.partition_count()).collect(), Vec::new()),
        };
        let keys = keys.iter().map(|key| fit_affinity_key(cache, key.as_ref())).collect::<Result<Vec<_>>>()?;
        numbers.extend(keys.iter().map(|key| group.locate(key.as_ref()).number));
        numbers.sort_unstable();
        numbers.dedup();
        numbers.iter().try_for_each(|&number| group.assignment(number).map(drop)).map_err(convert)?;
        match numbers[..] {
            [] => return Err(Error::refused("a scope has at least one partition or affinity key")),
            [_, _, ..] if writes && keys.is_empty() => return Err(writes_too_widely()),
            _ => {}
        }
        let partitions = numbers.into_iter().map(|number| (number, stores[number as usize].snapshot())).collect();
        let scope = wasmgrid_scope::Scope { map: self.map.clone(), group, partitions, keys, writes };
        Ok(Session::new(scope, Arc::new(Outside::new(self, rows)), &self.memory))
    }
}

impl Results {
    /// Takes the rows that the job emitted. Until then [`value`](Self::value) and [`parts`](Self::parts) fail, as a call
    /// does that has not asked for them.
    pub fn rows<T: Shape>(&mut self) -> Result<Vec<T>> {
        let (batches, mut rows) = (std::mem::take(&mut self.emitted), Vec::new());
        let columns = Emitted::columns_of(&batches);
        let names = Names::Listed(columns.iter().map(|(name, _)| name.clone()).collect());
        for mut batch in batches {
            batch.fit(&columns).map_err(convert)?;
            read_into(&mut rows, &names, &positions(T::FIELDS, &names, |at| columns[at].1)?, batch.rows.columns)?;
        }
        Ok(rows)
    }

    /// The one value that a caller gets: the parts merged by `reduce` and passed through `finish`, or the only part.
    pub fn value<T: DeserializeOwned>(self) -> Result<T> {
        self.check_rows_taken()?;
        let Self { job, args, mut parts, .. } = self;
        let total = catching_panics(|| {
            // Two at a time, so that a `reduce` which cannot take its own results fails here as well.
            while let (Some(reduce), [_, _, ..]) = (job.reduce, &parts[..]) {
                parts = parts.rchunks(2).map(|pair| reduce(&args, pair.to_vec())).collect::<Result<_, _>>()?;
            }
            match (&parts[..], job.finish) {
                ([total], Some(finish)) => Ok(finish(&args, total)?),
                ([_], None) => Ok(parts.remove(0)),
                _ => Err(Error::refused(format!("`{}` has no reduce, so ask for its `parts`", job.name))),
            }
        })?;
        Ok(serde_json::from_slice(&total)?)
    }

    /// One result per node, key or partition.
    pub fn parts<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        self.check_rows_taken()?;
        self.parts.iter().map(|part| Ok(serde_json::from_slice(part)?)).collect()
    }

    fn check_rows_taken(&self) -> Result<()> {
        if self.emitted.is_empty() {
            return Ok(());
        }
        Err(Error::refused(format!("`{}` emitted rows that nobody asked for; take its `rows` first", self.job.name)))
    }
}

/// The key as its column holds it.
fn fit_affinity_key(cache: &CacheDef, key: ValueRef<'_>) -> Result<Value> {
    let mut column = Column::new(cache.schema.affinity_column().ty);
    match column.push(key) {
        Ok(()) if column.is_null(0) => Err(Error::refused("an affinity key cannot be null")),
        Ok(()) => Ok(column.get(0).to_value()),
        Err(error) => Err(Error::refused(format!("the affinity key of `{}`: {error}", cache.name))),
    }
}

fn writes_too_widely() -> Error {
    Error::refused("a job that writes runs by affinity key or by partition, one partition at a time")
}

fn catching_panics<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let panicked = || Error::new(ErrorKind::Failed, format!("the job panicked: {}", text.unwrap_or_default()));
        Err(payload.downcast_ref::<Error>().cloned().unwrap_or_else(panicked))
    })
}

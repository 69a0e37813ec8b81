//! Checks that a cache's rows are placed with their parent rows.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use wasmgrid_model::{CacheDef, ClusterMap, Error, PartitionId, Result, partition_of};
use wasmgrid_net::StreamChoice;
use wasmgrid_net::message::{Response, ScanRequest, ScanResponse, unexpected};
use wasmgrid_record::{Column, Value};
use wasmgrid_routing::{Attempt, Piece, Policy};

use crate::Grid;

/// How long a node may check without finding anything to say.
const SILENCE_MAX: Duration = Duration::from_secs(3600);

/// A row that [`Grid::verify`] found at fault.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fault {
    /// Its key, a value for each key column.
    pub key: Vec<Value>,
    /// What is wrong with it.
    pub kind: FaultKind,
    /// The name of the node that leads its partition.
    pub node: String,
    /// The name of the node that has its parent row, or would.
    pub parent_node: String,
}

/// What is wrong with a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// Its parent row exists, but nothing keeps the two together. They may share a node by luck.
    Misplaced,
    /// Its parent row does not exist.
    NoParent,
}

/// The counts of a verify.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VerifySummary {
    /// The rows checked.
    pub rows: u64,
    /// Those that are null in the column. They name no parent, so they are not at fault.
    pub nulls: u64,
    /// See [`FaultKind::Misplaced`].
    pub misplaced: u64,
    /// See [`FaultKind::NoParent`].
    pub no_parent: u64,
}

/// A verify in progress. Dropping it stops the nodes' work.
#[must_use = "nothing is checked until it is read"]
pub struct Verification {
    findings: BoxStream<'static, Result<Finding>>,
    summary: VerifySummary,
    /// Kept so that a check that broke off can never go on to look complete.
    failure: Option<Error>,
}

enum Finding {
    Fault(Fault),
    Checked { rows: u64, nulls: u64 },
}

impl Grid {
    /// Checks that for each row of `child`, `parent` has a row whose affinity key is the child's value in `column`,
    /// and that the two are placed together. It runs where the rows are, and only faults come back.
    pub async fn verify(&self, child: &str, column: &str, parent: &str) -> Result<Verification> {
        let find = |map: &ClusterMap| {
            let child = map.cache_named(child)?.clone();
            let (column, partitions) = (child.schema.position(column)?, map.group(child.group)?.partition_count());
            Ok((child, column, map.cache_named(parent)?.clone(), partitions))
        };
        let (child, column, parent, partitions) = self.router.resolve(find).await?;
        let (own, theirs) = (child.schema.column(column), parent.schema.affinity_column());
        if own.ty != theirs.ty {
            return Err(Error::refused(format!(
                "`{}` of `{}` is {}, but `{}` is placed by `{}`, which is {}; name the column that refers to it",
                own.name, child.name, own.ty, parent.name, theirs.name, theirs.ty
            )));
        }
        let (group, partitions) = (child.group, 0..partitions);
        let ask = move |attempt: Attempt, partitions: Vec<u32>| {
            let (listed, as_of) = (partitions.clone(), attempt.as_of());
            let request = ScanRequest::Verify { child: child.id, column, parent: parent.id, partitions: listed, as_of };
            let (child, parent) = (child.clone(), parent.clone());
            let answers = attempt.clone().responses(request.into(), StreamChoice::Own);
            answers.map(move |answer| piece(answer?, &attempt, &child, &parent, &partitions))
        };
        // Even for one partition, since its node may have to ask others for the parent rows.
        let router = self.router.at_snapshot().await?;
        let pieces = router.fan_out(group, partitions, Policy::READ.running(SILENCE_MAX), ask);
        let findings = pieces.map_ok(|findings| stream::iter(findings).map(Ok)).try_flatten().boxed();
        Ok(Verification { findings, summary: VerifySummary::default(), failure: None })
    }

    /// The positions, in order, of the `affinity_keys` for which `cache` has no row. Nulls are passed over.
    ///
    /// This is the question of the parent-row rule, which a get cannot ask if the key has further columns.
    pub async fn lacking(&self, cache: &CacheDef, affinity_keys: &Column) -> Result<Vec<u32>> {
        let partitions = self.map().group(cache.group)?.partition_count();
        let mut placed = BTreeMap::<u32, Vec<u32>>::new();
        for row in (0..affinity_keys.len()).filter(|&row| !affinity_keys.is_null(row)) {
            placed.entry(partition_of(affinity_keys.get(row), partitions)).or_default().push(row as u32);
        }
        let (id, numbers, all) = (cache.id, Vec::from_iter(placed.keys().copied()), affinity_keys.clone());
        let ask = move |attempt: Attempt, numbers: Vec<u32>| {
            let asked: Vec<Vec<u32>> = numbers.iter().map(|number| placed[number].clone()).collect();
            let share = |(&number, rows): (&u32, &Vec<u32>)| {
                let mut share = Column::new(all.ty());
                share.gather_from(&all, rows);
                (number, share)
            };
            let values = numbers.iter().zip(&asked).map(share).collect();
            let request = ScanRequest::Lacking { cache: id, values, as_of: attempt.as_of() };
            stream::once(async move {
                let rows = rows_lacking(attempt.call(request).await?, &asked);
                Ok(Piece::Whole(numbers, rows.ok_or_else(unexpected)?))
            })
        };
        let mut lacking: Vec<u32> = self.router.fan_out(cache.group, numbers, Policy::READ, ask).try_concat().await?;
        lacking.sort_unstable();
        Ok(lacking)
    }
}

impl Verification {
    /// The next fault, in no order, or none once every row has been checked.
    pub async fn next(&mut self) -> Result<Option<Fault>> {
        while let Some(finding) = self.findings.next().await {
            match finding.inspect_err(|error| self.failure = Some(error.clone()))? {
                Finding::Checked { rows, nulls } => {
                    self.summary.rows += rows;
                    self.summary.nulls += nulls;
                }
                Finding::Fault(fault) => {
                    match fault.kind {
                        FaultKind::Misplaced => self.summary.misplaced += 1,
                        FaultKind::NoParent => self.summary.no_parent += 1,
                    }
                    return Ok(Some(fault));
                }
            }
        }
        self.failure.clone().map_or(Ok(None), Err)
    }

    /// Checks the rest, and returns the counts, which include the faults already read.
    pub async fn finish(mut self) -> Result<VerifySummary> {
        while self.next().await?.is_some() {}
        Ok(self.summary)
    }
}

impl VerifySummary {
    /// Whether no row is at fault.
    pub fn is_sound(&self) -> bool {
        self.misplaced == 0 && self.no_parent == 0
    }
}

fn piece(
    answer: Response,
    attempt: &Attempt,
    child: &CacheDef,
    parent: &CacheDef,
    asked: &[u32],
) -> Result<Piece<Vec<Finding>>> {
    let Response::Scan(answer) = answer else { return Err(unexpected()) };
    let (partition, keys, parents) = match *answer {
        ScanResponse::Verified { rows, nulls } => {
            return Ok(Piece::Whole(asked.to_vec(), vec![Finding::Checked { rows, nulls }]));
        }
        ScanResponse::Faults { partition, keys, parents } if keys.len() == parents.len() => (partition, keys, parents),
        _ => return Err(unexpected()),
    };
    child.schema.check_batch(&child.schema.key, &keys)?;
    let (map, node) = (attempt.map(), &attempt.member().name);
    let everywhere = map.group(parent.group)?.replicated;
    let fault = |(row, (number, exists)): (usize, (u32, bool))| {
        let owner = map.assignment(PartitionId::new(parent.group, number))?.primary().unwrap_or_default();
        Ok(Finding::Fault(Fault {
            key: keys.row(row),
            kind: if exists { FaultKind::Misplaced } else { FaultKind::NoParent },
            node: node.clone(),
            parent_node: if everywhere { node.clone() } else { map.name_of(owner).to_owned() },
        }))
    };
    Ok(Piece::Part(partition, parents.into_iter().enumerate().map(fault).collect::<Result<_>>()?))
}

/// Turns the positions in an answer back into the rows that were `asked` about.
fn rows_lacking(answer: Response, asked: &[Vec<u32>]) -> Option<Vec<u32>> {
    let Response::Scan(answer) = answer else { return None };
    let ScanResponse::Lacking(lists) = *answer else { return None };
    let pairs = (lists.len() == asked.len()).then(|| lists.iter().zip(asked))?;
    pairs.flat_map(|(list, rows)| list.iter().map(|&at| rows.get(at as usize).copied())).collect()
}

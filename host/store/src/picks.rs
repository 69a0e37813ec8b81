//! Some rows of one page or segment.

use std::ops::Range;

#[derive(Clone)]
pub(crate) enum Picks<'a> {
    Run(Range<usize>),
    /// Each is too high by `base`. Those of a segment ascend.
    List {
        rows: &'a [u32],
        base: u32,
    },
}

impl<'a> Picks<'a> {
    #[inline]
    pub fn one(row: usize) -> Self {
        Self::Run(row..row + 1)
    }

    #[inline]
    pub fn list(rows: &'a [u32]) -> Self {
        Self::List { rows, base: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Run(rows) => rows.len(),
            Self::List { rows, .. } => rows.len(),
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.len()).map(move |at| match self {
            Self::Run(rows) => rows.start + at,
            Self::List { rows, base } => (rows[at] - base) as usize,
        })
    }

    pub fn slice(&self, part: Range<usize>) -> Self {
        match self {
            Self::Run(rows) => Self::Run(rows.start + part.start..rows.start + part.end),
            Self::List { rows, base } => Self::List { rows: &rows[part], base: *base },
        }
    }

    /// Calls `visit` with each stretch of rows that follow one another.
    #[inline]
    pub fn for_each_run(&self, mut visit: impl FnMut(Range<usize>)) {
        match self {
            Self::Run(rows) => visit(rows.clone()),
            Self::List { rows, base } => {
                for run in rows.chunk_by(|a, b| a + 1 == *b) {
                    let start = (run[0] - base) as usize;
                    visit(start..start + run.len());
                }
            }
        }
    }
}

/// The first of the rows of which `is_before` does not hold.
#[inline]
pub(crate) fn partition_point(mut rows: Range<usize>, is_before: impl Fn(usize) -> bool) -> usize {
    while rows.start < rows.end {
        let middle = rows.start + (rows.end - rows.start) / 2;
        rows = std::hint::select_unpredictable(is_before(middle), middle + 1..rows.end, rows.start..middle);
    }
    rows.start
}

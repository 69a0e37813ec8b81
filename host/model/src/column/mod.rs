//! One column of a cache: its type, its bounds and its default.

mod declared;
mod default;
mod text;

use wasmgrid_record::Type;

pub use self::declared::Declared;
pub use self::default::ColumnDefault;
use crate::limits::NAME_BYTES_MAX;
use crate::{Error, Result};

/// One column of a cache. Make one with [`ColumnDef::new`] or [`ColumnDef::parse_list`].
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct ColumnDef {
    /// Any text. ASCII case is ignored.
    pub name: String,
    /// The type of its cells.
    pub ty: Type,
    /// Whether a cell may be null. Never so in a key.
    pub nullable: bool,
    /// The type that it was given, if that says more than `ty`.
    #[serde(default)]
    pub declared: Option<Declared>,
    /// What a new row gets if its writer does not name the column.
    #[serde(default)]
    pub default: Option<ColumnDefault>,
    /// Whether users see it.
    #[serde(default)]
    pub visibility: Visibility,
}

/// Whether users see a column.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Visibility {
    /// They do.
    #[default]
    Shown,
    /// It numbers the rows of a cache that has no key of its own.
    Hidden,
    /// It was dropped, and only keeps the later columns in their positions.
    Dropped,
}

impl ColumnDef {
    /// A column that may be null.
    pub fn new(name: impl Into<String>, ty: Type) -> Self {
        Self { name: name.into(), ty, nullable: true, declared: None, default: None, visibility: Visibility::Shown }
    }

    /// Whether users see it.
    #[inline]
    pub fn is_shown(&self) -> bool {
        self.visibility == Visibility::Shown
    }

    /// Whether it was dropped.
    #[inline]
    pub fn is_dropped(&self) -> bool {
        self.visibility == Visibility::Dropped
    }

    pub(crate) fn hidden_key() -> Self {
        let default = Some(ColumnDefault::Identity { always: true, serial: false, start: 1 });
        Self { nullable: false, default, visibility: Visibility::Hidden, ..Self::new("(hidden key)", Type::Int) }
    }

    /// What stays of it once it is dropped.
    pub(crate) fn dropped(&self) -> Self {
        Self { visibility: Visibility::Dropped, ..Self::new(self.name.clone(), self.ty) }
    }

    /// Refuses a column whose parts are out of range or disagree.
    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=NAME_BYTES_MAX).contains(&self.name.len()) {
            return Err(Error::refused(format!("a column's name has 1 to {NAME_BYTES_MAX} bytes")));
        }
        self.ty.check()?;
        let is_sound = match self.visibility {
            Visibility::Shown => true,
            Visibility::Hidden => self.is_identity() && self.declared.is_none() && !self.nullable,
            Visibility::Dropped => *self == self.dropped(),
        };
        if !is_sound {
            return Err(Error::refused(format!(
                "column {:?} is neither shown, nor dropped, nor a hidden key",
                self.name
            )));
        }
        let checked = self.check_declared().and_then(|()| self.check_default());
        checked.map_err(|error| error.context(format_args!("column {:?}", self.name)))
    }
}

//! Who may do what.

use std::fmt;

use crate::{Error, Result, SqlState};

/// Someone who logs in with a password.
#[derive(
    Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct User {
    /// The name, as first written.
    pub name: String,
    /// What the user may do.
    pub role: Role,
    /// What SCRAM checks the password against. It travels only in Raft, so it is empty in a client's map.
    #[rkyv(with = rkyv::with::Skip)]
    pub verifier: String,
}

/// What a user or a certificate's holder may do. Each role may do all that those before it may.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Role {
    /// Reads rows, and runs queries and jobs that only read.
    Reader,
    /// Also writes rows.
    Writer,
    /// Also changes the catalog and the cluster.
    Admin,
    /// Also speaks as a node.
    Node,
}

impl Role {
    /// Every role, weakest first.
    pub const ALL: [Self; 4] = [Self::Reader, Self::Writer, Self::Admin, Self::Node];

    /// Its name, as in `reader.pem`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reader => "reader",
            Self::Writer => "writer",
            Self::Admin => "admin",
            Self::Node => "node",
        }
    }

    /// Refuses unless this role may do what `needed` may.
    pub fn require(self, needed: Self) -> Result<()> {
        if self >= needed {
            return Ok(());
        }
        Err(Error::refused(format!("the {self} certificate does not allow this; use {needed}.pem"))
            .with_state(SqlState::INSUFFICIENT_PRIVILEGE))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("User").field("name", &self.name).field("role", &self.role).finish_non_exhaustive()
    }
}

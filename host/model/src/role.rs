//! Who may do what.

use std::fmt;

use crate::limits::USERS_MAX;
use crate::{ClusterMap, Error, ErrorKind, Result, SqlState};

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

impl User {
    /// Refuses a name that no user can have.
    pub fn check_name(name: &str) -> Result<()> {
        crate::names::check_name("user", name, "")
    }

    /// Adds it to a map, unless that has it already.
    pub fn add_to(self, map: &mut ClusterMap) -> Result<()> {
        Self::check_name(&self.name)?;
        match map.users.get(&self.name) {
            Some(known) if *known == self => Ok(()),
            Some(_) => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("the user `{}` exists; drop it first to give it a new password or role", self.name),
            )),
            None if self.role == Role::Node => Err(Error::refused("a user's role is reader, writer or admin")),
            None if map.users.len() >= USERS_MAX => {
                Err(Error::refused(format!("a cluster has at most {USERS_MAX} users")))
            }
            None => {
                map.users.insert(self.name.clone(), self);
                Ok(())
            }
        }
    }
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

//! Ids, none of which is ever reused.

use std::fmt;

macro_rules! id {
    ($(#[$doc:meta] $name:ident($inner:ty);)*) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
        #[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

id! {
    /// A node. It is random and kept in the node's folder, so it also tells clusters apart.
    NodeId(u64);
    /// A cache.
    CacheId(u32);
    /// A group of colocated caches.
    GroupId(u32);
}

impl NodeId {
    /// Addresses whichever node listens at an address.
    pub const ANY: Self = Self(0);
}

/// One partition of one group.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub struct PartitionId {
    /// The group.
    pub group: GroupId,
    /// The partition's number in it, from 0.
    pub number: u32,
}

impl PartitionId {
    /// Partition `number` of `group`.
    pub fn new(group: GroupId, number: u32) -> Self {
        Self { group, number }
    }
}

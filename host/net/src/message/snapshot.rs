//! The moment at which a read sees the cluster.

use wasmgrid_model::{Stamp, TransactionId};

/// Which state of its partitions a request reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum AsOf {
    /// One with every write acknowledged so far. The node picks it, so it suits a read that no other node shares.
    #[default]
    Now,
    /// The snapshot with this stamp, which the reader has had the nodes [`Hold`]. Its rows expire by this time, in
    /// microseconds since 1970: the latest that those nodes gave, or the least number if one gave none.
    At(Stamp, i64),
    /// The snapshot with this stamp and time, which are a guess that nothing has higher ones. If something has, the read fails
    /// with [`Retry::Anew`](wasmgrid_model::Retry::Anew).
    Latest(Stamp, i64),
    /// The rows that this transaction has locked, with its own changes.
    Within(TransactionId),
}

/// Has a node keep the old states that a reader may want, until the call is dropped. Answered by `Time` once it does,
/// and by `Done` if it stops first.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Hold {
    /// Every snapshot from the node's logical time on, which the answer carries as any does.
    FromNow,
    /// One snapshot, for a reader that has already asked for all that it reads, and may only have to ask again.
    At(Stamp),
    /// One snapshot, for a reader that may ask for anything at any time. Partitions wait for it before they move.
    Lasting(Stamp),
}

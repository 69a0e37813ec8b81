//! Shares a broadcast out among relays, so that no node merges the results of many.

use wasmgrid_model::NodeId;

use crate::write_ids::Stamp;

/// The most results that a node gets from others.
const MERGED_MAX: usize = 16;

/// A node, and the partitions that it is asked for.
pub(crate) type Share = ((NodeId, Stamp), Vec<u32>);

/// Joins the shares, if they are too many, into a few that each go to one of their nodes. That is not the node that
/// `is_local`, which has its own to merge.
pub(crate) fn gather(shares: Vec<Share>, is_local: impl Fn(NodeId) -> bool) -> Vec<Share> {
    if shares.len() <= MERGED_MAX {
        return shares;
    }
    let size = ((shares.len() - 1).isqrt() + 1).max(shares.len().div_ceil(MERGED_MAX));
    let join = |shares: &[Share]| {
        let (relay, _) = shares.iter().find(|((node, _), _)| !is_local(*node)).unwrap_or(&shares[0]);
        let mut partitions: Vec<u32> = shares.iter().flat_map(|(_, partitions)| partitions).copied().collect();
        partitions.sort_unstable();
        (*relay, partitions)
    };
    shares.chunks(size).map(join).collect()
}

#[cfg(test)]
mod tests {
    use wasmgrid_model::limits::NODES_MAX;

    use super::*;

    /// The nodes that `node` reaches for these, each of which leads the partition with its number.
    fn reached(node: NodeId, partitions: &[u32]) -> Vec<u32> {
        let own = |&number: &u32| ((NodeId(number.into()), Stamp::default()), vec![number]);
        let shares = gather(partitions.iter().map(own).collect(), |other| other == node);
        assert!(shares.len() <= MERGED_MAX);
        let follow = |((relay, _), partitions): Share| {
            assert!(partitions.contains(&(relay.0 as u32)) && (relay != node || partitions.len() == 1));
            if partitions.len() == 1 { partitions } else { reached(relay, &partitions) }
        };
        shares.into_iter().flat_map(follow).collect()
    }

    #[test]
    fn every_partition_is_reached_once_and_no_node_merges_too_many() {
        for count in 1..=NODES_MAX as u32 {
            let all = Vec::from_iter(0..count);
            assert_eq!(reached(NodeId(u64::from(count) * 7 % 40), &all), all);
        }
    }
}

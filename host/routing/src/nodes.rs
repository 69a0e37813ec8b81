//! Which nodes a piece of work needs, and whether they are still there.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use wasmgrid_model::{ClusterMap, Error, Member, NodeId, PartitionId, Result};

/// The nodes that serve these partitions, each with its own in the order given. It fails, naming the partition, if one
/// has no primary that is up.
pub fn primaries(
    map: &ClusterMap,
    partitions: impl IntoIterator<Item = PartitionId>,
) -> Result<BTreeMap<NodeId, Vec<PartitionId>>> {
    let mut nodes = BTreeMap::<NodeId, Vec<PartitionId>>::new();
    for at in partitions {
        nodes.entry(map.primary(at)?.id).or_default().push(at);
    }
    Ok(nodes)
}

/// Ends once one of `nodes` has gone down, restarted or been removed since `then`, which its connection can take much
/// longer to show. It also ends when there will be no more `maps`. The error says which, and allows a retry.
pub async fn until_lost(
    mut maps: watch::Receiver<Arc<ClusterMap>>,
    then: &ClusterMap,
    nodes: impl IntoIterator<Item = NodeId>,
) -> Error {
    let members: Vec<&Member> = nodes.into_iter().filter_map(|node| then.members.get(&node)).collect();
    loop {
        let now = maps.borrow_and_update().clone();
        let lost = members.iter().find_map(|member| Some((&member.name, fate(member, &now)?)));
        if let Some((name, fate)) = lost.filter(|_| now.index >= then.index) {
            return Error::transient(format!("node {name} {fate} before the work was done; run it again"));
        }
        if maps.changed().await.is_err() {
            return Error::transient("the node that coordinates the work is stopping; run it again");
        }
    }
}

/// What has become of a member of an earlier map, if it can no longer answer what it was asked then.
pub(crate) fn fate(member: &Member, map: &ClusterMap) -> Option<&'static str> {
    match map.members.get(&member.id) {
        Some(now) if now.incarnation != member.incarnation => Some("restarted"),
        Some(now) if member.up && !now.up => Some("went down"),
        Some(_) => None,
        None => Some("was removed"),
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use wasmgrid_model::{Assignment, Group, GroupId};

    use super::*;

    const GROUP: GroupId = GroupId(1);

    /// Partitions 0 and 2 are on node 1, and partition 1 on node 2.
    fn map() -> ClusterMap {
        let member = |id| (id, Member { id, name: format!("n{}", id.0), up: true, ..Member::default() });
        let owners = |node| Assignment { in_sync: vec![NodeId(node)], ..Assignment::default() };
        let (name, partitions) = ("ids".into(), [1, 2, 1].map(owners).into());
        let group =
            Group { id: GROUP, name, replicated: false, backups: 0, memory_only: false, label: None, partitions };
        let members = [NodeId(1), NodeId(2)].map(member).into();
        ClusterMap { members, groups: [(GROUP, Arc::new(group))].into(), ..ClusterMap::default() }
    }

    #[test]
    fn each_partition_goes_to_its_primary_or_is_named() {
        let (mut map, at) = (map(), [0, 1, 2].map(|number| PartitionId::new(GROUP, number)));
        assert_eq!(primaries(&map, at), Ok([(NodeId(1), vec![at[0], at[2]]), (NodeId(2), vec![at[1]])].into()));
        map.members.get_mut(&NodeId(2)).unwrap().up = false;
        assert!(primaries(&map, at).unwrap_err().message().contains("partition 1 of `ids`"));
    }

    #[test]
    fn only_the_loss_of_a_listed_node_ends_the_wait() {
        let (then, maps) = (map(), watch::Sender::new(Arc::new(map())));
        let mut lost = Box::pin(until_lost(maps.subscribe(), &then, [NodeId(1)]));
        let restart =
            |node| maps.send_modify(|map| Arc::make_mut(map).members.get_mut(&node).unwrap().incarnation += 1);
        restart(NodeId(2));
        assert_eq!((&mut lost).now_or_never(), None);
        restart(NodeId(1));
        assert!(lost.now_or_never().unwrap().message().contains("n1 restarted"));
    }
}

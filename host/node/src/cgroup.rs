//! The memory that Linux's control groups allow this process: a container's limit, or a systemd unit's.

use std::fs;
use std::path::{Path, PathBuf};

/// The least limit on the process's own group and those above it, in either version of control groups.
pub(crate) fn memory_limit() -> Option<u64> {
    limit_under(Path::new("/"))
}

fn limit_under(root: &Path) -> Option<u64> {
    let read = |name: &str| fs::read_to_string(root.join(name)).ok();
    let (groups, mounts) = (read("proc/self/cgroup")?, read("proc/self/mountinfo")?);
    let folders = mounts.lines().flat_map(|mount| folders_of(mount, &groups).unwrap_or_default());
    folders.filter_map(|folder| limit_in(&root.join(folder))).min()
}

/// The folders of the process's group and those above it, if this line of `mountinfo` is of groups that limit memory.
fn folders_of(mount: &str, groups: &str) -> Option<Vec<PathBuf>> {
    let (place, kind) = mount.split_once(" - ")?;
    let controller = match kind.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => "",
        ["cgroup", _, options] if lists(options, "memory") => "memory",
        _ => return None,
    };
    let own = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers, controller).then_some(Path::new(path))
    })?;
    let mut paths = place.split(' ').skip(3).map(|path| path.replace("\\040", " ").replace("\\134", "\\"));
    // A container is often given only its own part of the tree.
    let (top, mounted_at) = (paths.next()?, paths.next()?);
    let folder = Path::new(mounted_at.trim_start_matches('/'));
    Some(own.strip_prefix(top).ok()?.ancestors().map(|group| folder.join(group)).collect())
}

fn lists(list: &str, item: &str) -> bool {
    list.split(',').any(|listed| listed == item)
}

fn limit_in(folder: &Path) -> Option<u64> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
    // Past `memory.high` a process is not ended, but all but stopped.
    let own = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(read);
    // Version 1 also tells of the groups that a container cannot see.
    let statistics = read("memory.stat");
    let inherited = statistics.lines().filter_map(|line| line.strip_prefix("hierarchical_memory_limit "));
    own.iter().map(String::as_str).chain(inherited).filter_map(|bytes| bytes.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files are under `/sys/fs/cgroup`.
    fn limit(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), format!("{text}\n")).unwrap();
        };
        write("proc/self/cgroup", groups);
        write("proc/self/mountinfo", &format!("22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}"));
        files.iter().for_each(|(name, text)| write(&format!("sys/fs/cgroup/{name}"), text));
        limit_under(root.path())
    }

    const VERSION_2: &str = "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    #[test]
    fn a_unit_has_the_least_limit_along_its_path() {
        let unit = |slice, max, high| {
            let files = [
                ("a.slice/memory.max", slice),
                ("a.slice/grid.service/memory.max", max),
                ("a.slice/grid.service/memory.high", high),
                ("a.slice/other.service/memory.max", "1"),
            ];
            limit("0::/a.slice/grid.service", VERSION_2, &files)
        };
        assert_eq!(unit("max", "max", "max"), None);
        assert_eq!(unit("max", "700", "max"), Some(700));
        assert_eq!(unit("500", "700", "max"), Some(500));
        assert_eq!(unit("500", "700", "300"), Some(300));
    }

    #[test]
    fn a_container_finds_its_limit_at_the_top_of_what_it_sees() {
        assert_eq!(limit("0::/", VERSION_2, &[("memory.max", "900")]), Some(900));
        let groups = "5:cpu,cpuacct:/\n4:memory:/pods/a\\x2db/inner\n0::/";
        let mounts = "40 36 0:36 /pods/a\\134x2db /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                      41 36 0:37 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct";
        let own = ("memory/inner/memory.limit_in_bytes", "800");
        assert_eq!(limit(groups, mounts, &[own, ("cpu/memory.limit_in_bytes", "1")]), Some(800));
        assert_eq!(limit(groups, mounts, &[own, ("memory/memory.limit_in_bytes", "600")]), Some(600));
        let statistics = ("memory/memory.stat", "rss 5\nhierarchical_memory_limit 400");
        assert_eq!(limit(groups, mounts, &[own, statistics]), Some(400));
    }

    #[test]
    fn a_system_without_control_groups_has_no_limit() {
        assert_eq!(limit_under(tempfile::tempdir().unwrap().path()), None);
    }
}

//! What a node's process takes of the machine, as Linux reports it.

use std::fs;
use std::time::Duration;

/// A running process.
#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    /// Its resident memory, with the pages of its program.
    pub fn resident_bytes(self) -> u64 {
        self.status("VmRSS") << 10
    }

    /// Its resident memory, with each page divided among the processes that share it.
    pub fn proportional_bytes(self) -> u64 {
        self.field("smaps_rollup", "Pss") << 10
    }

    /// The most that it has had resident.
    pub fn peak_bytes(self) -> u64 {
        self.status("VmHWM") << 10
    }

    /// The resident memory that no file backs, and so the system cannot take back.
    pub fn anonymous_bytes(self) -> u64 {
        self.status("RssAnon") << 10
    }

    /// How many threads it has.
    pub fn threads(self) -> u64 {
        self.status("Threads")
    }

    /// How many files and sockets it has open.
    pub fn open_files(self) -> u64 {
        self.entries("fd").count() as u64
    }

    /// The time that its present threads have spent on a core.
    pub fn cpu_time(self) -> Duration {
        let nanos = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
        };
        Duration::from_nanos(self.entries("task").filter_map(nanos).sum())
    }

    /// How often its present threads have slept and been woken.
    pub fn wake_ups(self) -> u64 {
        let count = |task: fs::DirEntry| {
            field(&fs::read_to_string(task.path().join("status")).ok()?, "voluntary_ctxt_switches")
        };
        self.entries("task").filter_map(count).sum()
    }

    fn entries(self, folder: &str) -> impl Iterator<Item = fs::DirEntry> {
        fs::read_dir(format!("/proc/{}/{folder}", self.0)).expect("the process runs, on Linux").flatten()
    }

    fn status(self, field: &str) -> u64 {
        self.field("status", field)
    }

    fn field(self, file: &str, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/{file}", self.0)).expect("the process runs, on Linux");
        field(&status, name).unwrap_or_else(|| panic!("the process has no {name}; has it ended?"))
    }
}

fn field(status: &str, name: &str) -> Option<u64> {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next())?.parse().ok()
}

//! Tells whether a command has moved data, whatever else goes on in the fabric. Each of its
//! processes brings the command's tag.

use crate::processes::Processes;
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Tags {
    /// With a process that has the tag, and has shown no traffic yet.
    quiet: BTreeSet<(u64, u8)>,
    moved: BTreeSet<u64>,
}

impl Tags {
    pub fn add(&mut self, process: u8, tag: u64) {
        self.quiet.insert((tag, process));
    }

    fn look(&mut self, processes: &Processes) {
        self.quiet.retain(|&(tag, process)| {
            if !self.moved.contains(&tag) && processes.has_traffic(process) {
                self.moved.insert(tag);
            }
            !self.moved.contains(&tag)
        });
    }

    /// Looks at all, as a process takes with it the only sign that others were its targets.
    pub fn before_leaving(&mut self, process: u8, processes: &Processes) {
        self.look(processes);
        self.quiet.retain(|entry| entry.1 != process);
    }

    pub fn take(&mut self, tag: u64, processes: &Processes) -> bool {
        self.look(processes);
        self.quiet.retain(|entry| entry.0 != tag);
        self.moved.remove(&tag)
    }
}

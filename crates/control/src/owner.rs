//! Names the user for a folder that user namespaces share, such as /tmp.

use rustix::process::geteuid;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// What `uid` is in the parent of the user namespace that has this `uid_map`.
fn outside(uid: u32, uid_map: &str) -> Option<u32> {
    uid_map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map_while(|word| word.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()?, numbers.next()?, numbers.next()?);
        outside.checked_add(uid.checked_sub(inside).filter(|&offset| offset < count)?)
    })
}

/// The names that this user's folder may have, best first.
pub fn folder_names() -> Vec<String> {
    let uid = geteuid().as_raw();
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    // The machine's root owns /proc, so this tells it from the root of an outer namespace.
    let is_root = || fs::metadata("/proc").map_or(true, |proc| proc.uid() == uid);
    match outside(uid, &map).unwrap_or(uid) {
        0 if !is_root() => (0..64).map(|number| format!("softhca-nested-{number}")).collect(),
        outside => vec![format!("softhca-{outside}")],
    }
}

#[test]
fn a_uid_is_found_in_its_range() {
    let map = "         0       1000          1\n         1     100000      65536\n";
    let found = [0, 1, 65536, 65537].map(|uid| outside(uid, map));
    assert_eq!(found, [Some(1000), Some(100000), Some(165535), None]);
}

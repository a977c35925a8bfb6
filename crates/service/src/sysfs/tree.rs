//! Makes a folder hold a given set of files, and touches only those that differ.
//!
//! libibverbs takes a device folder with a new modification time for a new device, and programs
//! keep an attribute open to read it again. So nothing that can stay is replaced.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Result};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

enum Node {
    File(Vec<u8>),
    Link(PathBuf),
}

/// Paths as programs see them, such as /sys/class, in the order in which they should appear.
#[derive(Default)]
pub struct Tree {
    nodes: Vec<(PathBuf, Node)>,
    folders: BTreeSet<PathBuf>,
}

/// Where `path` is in the view.
pub fn within(view: &Path, path: &Path) -> PathBuf {
    view.join(path.strip_prefix("/").unwrap_or(path))
}

impl Tree {
    pub fn folder(&mut self, path: impl AsRef<Path>) {
        self.folders.extend(path.as_ref().ancestors().map(PathBuf::from));
    }

    fn add(&mut self, path: &Path, node: Node) {
        path.parent().into_iter().for_each(|parent| self.folder(parent));
        self.nodes.push((path.into(), node));
    }

    pub fn bytes(&mut self, path: impl AsRef<Path>, bytes: impl Into<Vec<u8>>) {
        self.add(path.as_ref(), Node::File(bytes.into()));
    }

    pub fn line(&mut self, path: impl AsRef<Path>, line: impl std::fmt::Display) {
        self.bytes(path, format!("{line}\n"));
    }

    /// A relative link to something in the tree, as sysfs makes them.
    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) {
        let (path, target) = (path.as_ref(), target.as_ref());
        // It always ends in the target's name, which is what most readers are after.
        let [from, to] = [path, target].map(|path| path.parent().unwrap_or(path));
        let common = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        let up = from.iter().skip(common).map(|_| "..".as_ref());
        self.add(path, Node::Link(up.chain(target.iter().skip(common)).collect()));
    }

    /// A link to one of the machine's own files.
    pub fn link_out(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) {
        self.add(path.as_ref(), Node::Link(target.into()));
    }

    /// Removes what is in `dir` of the view and not in this tree.
    pub fn prune(&self, view: &Path, dir: &str) -> Result<()> {
        let nodes: BTreeSet<_> = self.nodes.iter().map(|node| &node.0).collect();
        let mut unseen = vec![PathBuf::from(dir)];
        while let Some(dir) = unseen.pop() {
            for entry in fs::read_dir(within(view, &dir)).into_iter().flatten() {
                let entry = entry?;
                let path = dir.join(entry.file_name());
                match entry.file_type()?.is_dir() {
                    true if self.folders.contains(&path) => unseen.push(path),
                    true => fs::remove_dir_all(entry.path())?,
                    false if nodes.contains(&path) => {}
                    false => fs::remove_file(entry.path())?,
                }
            }
        }
        Ok(())
    }

    pub fn write(&self, view: &Path) -> Result<()> {
        for dir in self.folders.iter().map(|dir| within(view, dir)) {
            match fs::create_dir(&dir) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made.and_then(|()| fs::set_permissions(dir, mode(0o755)))?,
            }
        }
        let draft = view.join("draft");
        self.nodes.iter().try_for_each(|(path, node)| node.write(&within(view, path), &draft))
    }
}

fn mode(bits: u32) -> Permissions {
    Permissions::from_mode(bits)
}

impl Node {
    fn write(&self, path: &Path, draft: &Path) -> Result<()> {
        match self {
            Node::Link(target) if fs::read_link(path).is_ok_and(|old| old == *target) => Ok(()),
            Node::File(bytes) if fs::symlink_metadata(path).is_ok_and(|old| old.is_file()) => {
                if fs::read(path)? == *bytes {
                    return Ok(());
                }
                // In place, for programs that keep it open.
                fs::set_permissions(path, mode(0o644))?;
                let file = File::options().write(true).open(path)?;
                file.set_permissions(mode(0o444))?;
                file.write_all_at(bytes, 0).and_then(|()| file.set_len(bytes.len() as u64))
            }
            _ => {
                let _ = fs::remove_file(draft);
                match self {
                    Node::Link(target) => symlink(target, draft)?,
                    Node::File(bytes) => fs::write(draft, bytes)
                        .and_then(|()| fs::set_permissions(draft, mode(0o444)))?,
                }
                fs::rename(draft, path)
            }
        }
    }
}

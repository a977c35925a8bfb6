//! A test's own folder, with a copy of the product and a private fabric, all gone when it is
//! dropped.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::namespace::Namespace;
use super::process::{is_alive, send_signal};
use super::{Cmd, TIMEOUT, build, holds_within, is_root, skip};

/// The user and group that commands run as when the tests run as root.
pub(super) const NOBODY: u32 = 65534;

const PRODUCT: [&str; 3] = ["softhca", "libsofthca.so", "libsofthca_preload.so"];

pub struct Sandbox {
    dir: PathBuf,
    run_flags: Vec<String>,
    namespace: Option<Namespace>,
}

impl Sandbox {
    pub fn new() -> Self {
        Self::with_flags(&[])
    }

    /// A sandbox whose every `softhca run` gets `run_flags`. If they open a network port, it is
    /// [isolated](Self::isolated): ask [`Self::can_take`] first.
    pub fn with_flags(run_flags: &[&str]) -> Self {
        Self::make(run_flags, opens_a_port(run_flags).then(|| Namespace::new().unwrap()))
    }

    /// The same in a network namespace of its own, which has only a loopback interface. `None`,
    /// after a call to [`skip`], where namespaces are not to be had.
    pub fn isolated(run_flags: &[&str]) -> Option<Self> {
        Some(Self::make(run_flags, Some(namespace_or_skip()?)))
    }

    /// False, after a call to [`skip`], if these flags need a namespace and none is to be had.
    pub fn can_take(run_flags: &[&str]) -> bool {
        !opens_a_port(run_flags) || namespace_or_skip().is_some()
    }

    fn make(run_flags: &[&str], namespace: Option<Namespace>) -> Self {
        let product = build::product_dir();
        let sandbox = Self {
            dir: make_unique_dir(),
            run_flags: run_flags.iter().map(|flag| flag.to_string()).collect(),
            namespace,
        };
        hand_over(&sandbox.dir, 0o755);
        sandbox.make_dir("bin");
        hand_over(&sandbox.make_dir("run"), 0o700);
        for name in PRODUCT {
            sandbox.stage(&product.join(name), name);
        }
        symlink("libsofthca.so", sandbox.bin_dir().join("libsofthca.so.1")).unwrap();
        if sandbox.namespace.is_some() {
            sandbox.configure("ip link set lo up");
        }
        sandbox
    }

    pub(super) fn namespace(&self) -> Option<&Namespace> {
        self.namespace.as_ref()
    }

    /// The working folder of commands, which may write there.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Holds the command, its libraries and the compiled programs. First in the commands' PATH.
    pub fn bin_dir(&self) -> PathBuf {
        self.dir.join("bin")
    }

    /// The commands' SOFTHCA_RUNTIME_DIR.
    pub fn runtime_dir(&self) -> PathBuf {
        self.dir.join("run")
    }

    /// Makes a folder that commands may write to.
    pub fn make_dir(&self, name: &str) -> PathBuf {
        let dir = self.dir.join(name);
        fs::create_dir(&dir).unwrap();
        hand_over(&dir, 0o755);
        dir
    }

    /// Copies a file into [`Self::bin_dir`], since the source tree may be closed to other users.
    pub fn stage(&self, file: &Path, name: &str) -> PathBuf {
        let copy = self.bin_dir().join(name);
        // Written by another process: a descriptor of ours could leak into another thread's fork,
        // and running the copy would then fail with ETXTBSY.
        build::run(Command::new("install").arg("-D").arg(file).arg(&copy));
        copy
    }

    /// Builds and stages `tests/c/NAME.c`. `flags` go to the compiler, for instance `-lsofthca`.
    pub fn compile(&self, name: &str, flags: &[&str]) -> PathBuf {
        self.stage(&build::c_program(name, flags), &name.replace('/', "-"))
    }

    /// `softhca run -- PROGRAM`.
    pub fn run(&self, program: impl AsRef<OsStr>) -> Cmd<'_> {
        Cmd::new(self, program.as_ref(), Some(self.run_flags.clone()))
    }

    /// The same for a program and its arguments, separated by spaces.
    pub fn run_line(&self, line: &str) -> Cmd<'_> {
        let mut words = line.split_whitespace();
        self.run(words.next().unwrap()).args(words)
    }

    /// `PROGRAM` alone, with no device. Use it for `softhca` itself too.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd<'_> {
        Cmd::new(self, program.as_ref(), None)
    }

    /// Whether a connection manager listener has `port`, in any of this sandbox's fabrics.
    pub fn has_cm_listener(&self, port: u32) -> bool {
        let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
        entries(self.runtime_dir())
            .flat_map(|fabric| entries(fabric.path().join("cm/listeners")))
            .any(|listener| listener.file_name().to_string_lossy().ends_with(&format!(":{port}")))
    }

    /// The process ids of the services now running for fabrics anywhere in this sandbox.
    pub fn services(&self) -> Vec<u32> {
        let mut pids = Vec::new();
        find_services(&self.dir, &mut pids);
        pids
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for pid in self.services() {
            send_signal(pid as i32, libc::SIGKILL);
            holds_within(TIMEOUT, || !is_alive(pid));
        }
        let _ = fs::remove_dir_all(&self.dir);
    }
}

fn opens_a_port(run_flags: &[&str]) -> bool {
    run_flags.iter().any(|flag| flag.starts_with("--addr") || flag.starts_with("--netdev"))
}

fn namespace_or_skip() -> Option<Namespace> {
    let refused = |error: &_| skip(&format!("cannot make a network namespace: {error}"));
    Namespace::new().inspect_err(refused).ok()
}

/// A number that no other caller in this process gets.
pub(super) fn next_id() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Under /tmp whatever TMPDIR says: socket paths must be short, and any user must get in.
fn make_unique_dir() -> PathBuf {
    loop {
        let dir = format!("/tmp/softhca-test-{}-{}", std::process::id(), next_id());
        match fs::create_dir(&dir) {
            Ok(()) => return dir.into(),
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
            Err(error) => panic!("cannot create {dir}: {error}"),
        }
    }
}

fn hand_over(dir: &Path, mode: u32) {
    fs::set_permissions(dir, Permissions::from_mode(mode)).unwrap();
    if is_root() {
        chown(dir, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

fn find_services(dir: &Path, pids: &mut Vec<u32>) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            find_services(&entry.path(), pids);
        } else if entry.file_name() == "lock" {
            pids.extend(lock_holder(&entry.path()));
        }
    }
}

/// The id in a lock file is stale unless the file is still locked.
fn lock_holder(lock: &Path) -> Option<u32> {
    let file = File::open(lock).ok()?;
    if file.try_lock_shared().is_ok() {
        let _ = file.unlock();
        return None;
    }
    let pid = fs::read_to_string(lock).ok()?.trim().parse().ok()?;
    // A service in another PID namespace has written a number that means something else here.
    let mut open_files = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    open_files.any(|fd| fs::read_link(fd.path()).is_ok_and(|path| path == lock)).then_some(pid)
}

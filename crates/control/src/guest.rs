//! Keeps a process in root's fabric after it has become another user.
//!
//! While it is still root it opens the fabric's view, which has links to the sockets. That
//! descriptor is the only way past the fabric's private folder, so the kernel keeps everyone else
//! out, and hands it down through `fork` and `exec`. A lock on it tells the service to stay.

use crate::client::Client;
use crate::fabric::{self, DRIVERS_VARIABLE};
use crate::{setting, socket, view};
use rustix::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::fs::{CWD, Dir, FlockOperation, Mode, OFlags, flock};
use rustix::io::{Errno, FdFlags, Result};
use rustix::process::geteuid;
use softhca_os::descriptor::put_away;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

const DESCRIPTORS: &str = "/proc/thread-self/fd";

fn open(path: &Path) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// The path under /proc of a descriptor that is open on a file whose path is `wanted`. `hint` is
/// where it was last time. Relaxed: it is checked.
fn find_open(hint: &AtomicI32, wanted: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let check = |fd: i32| {
        let link = Path::new(DESCRIPTORS).join(fd.to_string());
        let file = rustix::fs::readlinkat(CWD, &link, Vec::new()).ok()?;
        wanted(Path::new(std::ffi::OsStr::from_bytes(file.as_bytes()))).then(|| {
            hint.store(fd, Relaxed);
            link
        })
    };
    check(hint.load(Relaxed)).or_else(|| {
        let entries = Dir::new(open(DESCRIPTORS.as_ref()).ok()?).ok()?.map_while(Result::ok);
        entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).find_map(check)
    })
}

fn open_view(dir: &Path) -> Option<PathBuf> {
    static HINT: AtomicI32 = AtomicI32::new(-1);
    // The kernel's name for it has no links, which `dir` may have.
    let end = Path::new(dir.file_name()?).join(view::FOLDER);
    find_open(&HINT, |file| file.ends_with(&end))
}

/// The way into the view of the fabric in `dir`, if this process is a guest there.
pub fn entrance(dir: &Path) -> Option<PathBuf> {
    let is_roots = rustix::fs::lstat(dir).map_or_else(|e| e == Errno::ACCESS, |it| it.st_uid == 0);
    (is_roots && !geteuid().is_root()).then(|| open_view(dir)).flatten()
}

/// The provider, which a guest cannot reach by the path that libibverbs has.
pub fn provider() -> Option<PathBuf> {
    static HINT: AtomicI32 = AtomicI32::new(-1);
    let is_provider = |name: &std::ffi::OsStr| name.as_bytes().starts_with(b"libsofthca.so");
    find_open(&HINT, |file| file.file_name().is_some_and(is_provider))
}

fn hand_down(file: OwnedFd) -> Result<()> {
    let file = put_away(file)?;
    rustix::io::fcntl_setfd(&file, FdFlags::empty())?;
    let _kept = file.into_raw_fd();
    Ok(())
}

/// Makes this process, which is root, a guest of the fabric in `dir` from when it no longer is.
pub fn invite(dir: &Path) -> io::Result<()> {
    if open_view(dir).is_some() {
        return Ok(());
    }
    dir.parent().into_iter().chain([dir]).try_for_each(fabric::check_private)?;
    let view = open(&dir.join(view::FOLDER))?;
    // The service takes the lock for a moment. Nothing here may wait for ever.
    for attempt in 1.. {
        match flock(&view, FlockOperation::NonBlockingLockShared) {
            Err(Errno::WOULDBLOCK) if attempt < 1000 => sleep(Duration::from_millis(1)),
            locked => {
                locked?;
                break;
            }
        }
    }
    // After the lock, so that the service that answers is one that stays.
    Client::visit(dir)?.map_or_else(|| Client::connect(dir, &fabric::command()), Ok)?;
    hand_down(view)?;
    let drivers = setting::variable(DRIVERS_VARIABLE).unwrap_or_default();
    let ours = std::env::split_paths(&drivers).filter(|driver| driver.ends_with("libsofthca"));
    match ours.last().filter(|_| provider().is_none()) {
        Some(driver) => Ok(hand_down(open(&driver.with_file_name("libsofthca-rdmav34.so"))?)?),
        None => Ok(()),
    }
}

/// Connects to the socket in `folder` of the fabric in `dir`, and checks whose it is.
pub fn connect(dir: &Path, folder: &str) -> Result<OwnedFd> {
    let (way, owner) = entrance(dir).map_or((dir.into(), geteuid().as_raw()), |way| (way, 0));
    let socket = socket::connect(&way.join(folder))?;
    (socket::peer(socket.as_fd())?.uid == owner).then_some(socket).ok_or(Errno::ACCESS)
}

/// For the service: lets guests reach its socket in `folder`.
pub fn share_socket(dir: &Path, folder: &str) -> io::Result<()> {
    let [own, shared] =
        [dir, &dir.join(view::FOLDER)].map(|dir| dir.join(folder).join(socket::FILE_NAME));
    let _ = fs::remove_file(&shared);
    if !geteuid().is_root() {
        return Ok(());
    }
    let parent = dir.join(view::FOLDER).join(folder);
    fs::create_dir_all(&parent)?;
    fs::set_permissions(parent, Permissions::from_mode(0o755))?;
    fs::set_permissions(&own, Permissions::from_mode(0o666))?;
    fs::hard_link(own, shared)
}

/// For the service: whether its fabric has any.
pub fn are_present(dir: &Path) -> bool {
    let lock = |view| flock(view, FlockOperation::NonBlockingLockExclusive);
    geteuid().is_root() && open(&dir.join(view::FOLDER)).and_then(lock) == Err(Errno::WOULDBLOCK)
}

/// For the service: who a client is, or EACCES if it may not join.
pub fn admit(dir: &Path, client: BorrowedFd) -> Result<libc::ucred> {
    let peer = socket::peer(client)?;
    (peer.uid == geteuid().as_raw() || are_present(dir)).then_some(peer).ok_or(Errno::ACCESS)
}

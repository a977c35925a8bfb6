//! Descriptors that we keep in a process that may close them at any time, and reuse their numbers.

use crate::fork::ForkSafe;
use crate::{require, timestamp};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use rustix::io::DupFlags;
use rustix::io::{Errno, Result};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;
/// Our files carry this as their signal for O_ASYNC, which they never send. glibc keeps it from
/// programs. Unlike an inode it also tells eventfds apart, and it is cheaper to ask for.
const MARK: libc::c_long = 32;
/// Never open.
const INVALID: RawFd = RawFd::MAX;

/// A program that has closed our descriptors is slow to reach these numbers with its own.
const FAR: RawFd = 256;
const AFTER_STDIO: RawFd = 3;

/// Moves a descriptor off 0, 1 and 2, which programs use and replace whether or not they opened
/// them.
pub fn off_stdio(fd: OwnedFd) -> Result<OwnedFd> {
    if fd.as_raw_fd() < AFTER_STDIO {
        rustix::io::fcntl_dupfd_cloexec(fd, AFTER_STDIO)
    } else {
        Ok(fd)
    }
}

/// Moves a descriptor that the program will never see out of its way.
pub fn put_away(fd: OwnedFd) -> Result<OwnedFd> {
    if fd.as_raw_fd() >= FAR {
        return Ok(fd);
    }
    rustix::io::fcntl_dupfd_cloexec(&fd, FAR).or_else(|_| off_stdio(fd))
}

static ALL: ForkSafe<Vec<Arc<Claim>>> = ForkSafe::new(Vec::new());

struct Claim {
    fd: RawFd,
    /// False if the kernel refused the mark, and the number must be taken on trust.
    marked: bool,
    /// Relaxed: it is only ever set.
    lost: AtomicBool,
    /// When `for_packets` must check again. Relaxed: it stands alone.
    trusted_until: AtomicU64,
}

fn fcntl(fd: RawFd, command: libc::c_int, argument: libc::c_long) -> libc::c_long {
    // SAFETY: both of our commands take and give plain numbers.
    unsafe { libc::syscall(libc::SYS_fcntl, fd, command, argument) }
}

impl Claim {
    fn holds(&self) -> bool {
        if self.marked && fcntl(self.fd, F_GETSIG, 0) != MARK {
            self.lost.store(true, Relaxed);
        }
        !self.lost.load(Relaxed)
    }

    fn close(&self) {
        if self.holds() {
            // SAFETY: the descriptor is still ours, and callers never use the claim again.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}

/// Adds a claim to the table, in place of any earlier one to its number.
fn enlist(claim: &Arc<Claim>) {
    // The table grows, and its old room is freed, outside the lock.
    let mut room = Vec::new();
    while let Some(len) = ALL.with(|all| {
        if all.len() == all.capacity() {
            if room.capacity() <= all.len() {
                return Some(all.len());
            }
            room.append(all);
            std::mem::swap(all, &mut room);
        }
        let earlier = all.iter().filter(|earlier| earlier.fd == claim.fd);
        earlier.for_each(|earlier| earlier.lost.store(true, Relaxed));
        all.push(claim.clone());
        None
    }) {
        room = Vec::with_capacity(2 * len + 16);
    }
}

/// Once the program has closed it, every use gives EBADF. Forked children do not keep it.
pub struct Descriptor(Arc<Claim>);

impl Descriptor {
    pub fn new(fd: OwnedFd) -> Result<Descriptor> {
        let fd = put_away(fd)?.into_raw_fd();
        let marked = fcntl(fd, F_SETSIG, MARK) == 0;
        let claim =
            Arc::new(Claim { fd, marked, lost: AtomicBool::new(false), trusted_until: 0.into() });
        enlist(&claim);
        Ok(Descriptor(claim))
    }

    /// As `as_fd`, but one check serves for a few packets, as it costs a tenth of their latency.
    pub fn for_packets(&self) -> BorrowedFd<'_> {
        const TRUSTED_NANOSECONDS: u64 = 20_000;
        let (claim, now) = (&*self.0, timestamp());
        if now < claim.trusted_until.load(Relaxed) && !claim.lost.load(Relaxed) {
            // SAFETY: it was ours a moment ago, which is all that any check can show.
            return unsafe { BorrowedFd::borrow_raw(claim.fd) };
        }
        let fd = self.as_fd();
        claim.trusted_until.store(if is_open(fd) { now + TRUSTED_NANOSECONDS } else { 0 }, Relaxed);
        fd
    }

    /// Whether a use has found it closed.
    pub fn is_lost(&self) -> bool {
        self.0.lost.load(Relaxed)
    }
}

/// Whether `fd`, from `Descriptor::as_fd`, was still ours.
pub fn is_open(fd: BorrowedFd) -> bool {
    fd.as_raw_fd() != INVALID
}

/// Closes the file behind one `Descriptor`, which other threads may be using, and puts another's
/// there.
pub fn replace(old: BorrowedFd, new: BorrowedFd) -> Result<()> {
    require(is_open(old), Errno::BADF)?;
    // SAFETY: the number stays open, and its owner's.
    let mut old = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(old.as_raw_fd()) });
    rustix::io::dup3(new, &mut old, DupFlags::CLOEXEC)
}

/// For a new child, in which their owners are never dropped.
///
/// # Safety
/// It must run in a new child, which never uses an inherited `Descriptor`.
pub unsafe fn close_inherited() {
    ALL.with(|all| all.drain(..).map(ManuallyDrop::new).for_each(|claim| claim.close()));
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is ours, or else no descriptor at all.
        unsafe { BorrowedFd::borrow_raw(if self.0.holds() { self.0.fd } else { INVALID }) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        ALL.with(|all| {
            // The table's reference is not the last, so this frees nothing.
            if let Some(at) = all.iter().position(|claim| Arc::ptr_eq(claim, &self.0)) {
                all.swap_remove(at);
                self.0.close();
            }
        });
    }
}

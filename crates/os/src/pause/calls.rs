//! What a stop does to each system call. signal(7) lists those that it makes fail with EINTR.

use crate::maps;
use libc::*;
use rustix::fd::BorrowedFd;
use rustix::net::sockopt::{Timeout, socket_timeout};
use std::time::Duration;
use zerocopy::IntoBytes;

#[cfg(target_arch = "x86_64")]
const EPOLL_WAIT: c_long = SYS_epoll_wait;
#[cfg(not(target_arch = "x86_64"))]
const EPOLL_WAIT: c_long = SYS_epoll_pwait;

const RECEIVES: [c_long; 6] =
    [SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_accept, SYS_accept4];
const SENDS: [c_long; 5] = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendfile];
/// These may have done a part of their work, or are not known to be safe to repeat.
const FRAGILE: [c_long; 12] = [
    SYS_sendmmsg,
    SYS_recvmmsg,
    SYS_splice,
    SYS_vmsplice,
    SYS_tee,
    SYS_connect,
    SYS_ioctl,
    SYS_close,
    SYS_io_getevents,
    SYS_io_uring_enter,
    SYS_clone,
    SYS_clone3,
];

/// Whether a call has done nothing if it fails with EINTR.
pub(super) fn can_restart(call: c_long) -> bool {
    let others = [
        EPOLL_WAIT,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_rt_sigtimedwait,
        SYS_semop,
        SYS_semtimedop,
        SYS_io_getevents,
        SYS_io_uring_enter,
    ];
    [&others[..], &RECEIVES, &SENDS, &[SYS_connect, SYS_sendmmsg, SYS_recvmmsg]]
        .iter()
        .any(|calls| calls.contains(&call))
}

/// Whether a stop can make a call move fewer bytes.
pub(super) fn can_fall_short(call: c_long) -> bool {
    RECEIVES.contains(&call) || SENDS.contains(&call) || call == SYS_getrandom
}

/// What becomes of the call that a thread sleeps in.
pub(super) enum Wait {
    Resumes,
    /// With the whole of this time-out.
    StartsAgain(Duration),
    WouldShow,
}

/// The line in /proc/TID/syscall: a number, and then the arguments in hex.
#[derive(Default)]
pub(super) struct Call {
    number: Option<c_long>,
    arguments: [u64; 6],
}

impl Call {
    pub fn parse(line: &str) -> Call {
        let mut words = line.split(' ');
        let number = words.next().and_then(|word| word.parse().ok());
        let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        Call { number, arguments: std::array::from_fn(|_| next().unwrap_or(0)) }
    }

    /// Whether it may have received a part, which a stop would make it return.
    pub fn waits_for_all(&self) -> bool {
        [(SYS_recvfrom, 3), (SYS_recvmsg, 2)].into_iter().any(|(call, flags)| {
            self.number == Some(call) && self.arguments[flags] as c_int & MSG_WAITALL != 0
        })
    }

    pub fn wait(&self) -> Wait {
        let (call, argument) = (self.number.unwrap_or(-1), |at| self.arguments.get(at).copied());
        let timespec = |address: u64| {
            let mut time = [0u64; 2];
            maps::read_own(address, time.as_mut_bytes()).ok()?;
            Some(Duration::from_secs(time[0]).saturating_add(Duration::from_nanos(time[1])))
        };
        let timeout = match call {
            _ if SENDS.contains(&call) || FRAGILE.contains(&call) => return Wait::WouldShow,
            _ if [EPOLL_WAIT, SYS_epoll_pwait].contains(&call) => {
                argument(3).and_then(|ms| u64::try_from(ms as i32).ok()).map(Duration::from_millis)
            }
            _ if [SYS_epoll_pwait2, SYS_semtimedop].contains(&call) => {
                argument(3).and_then(timespec)
            }
            _ if call == SYS_rt_sigtimedwait => argument(2).and_then(timespec),
            _ if RECEIVES.contains(&call) => {
                argument(0).filter(|&fd| fd as i32 >= 0).and_then(|fd| {
                    // SAFETY: the call only reads an option, and reports a descriptor that is not
                    // open.
                    socket_timeout(unsafe { BorrowedFd::borrow_raw(fd as i32) }, Timeout::Recv)
                        .ok()?
                })
            }
            _ => None,
        };
        timeout.map_or(Wait::Resumes, Wait::StartsAgain)
    }
}

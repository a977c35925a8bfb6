//! Finishes the system calls that a pause of the program's threads has cut short.
//!
//! A thread may enter a blocking transfer just as it is stopped, which then moves too little. And a
//! tracer that is killed may leave an EINTR that it would have undone.

use crate::netlink::{Room, from_kernel};
use crate::next::hooks;
use crate::{PROVIDER, errno};
use libc::{MSG_PEEK, MSG_WAITALL, c_int, c_uint, c_void, iovec, msghdr};
use rustix::fd::BorrowedFd;
use rustix::fs::FileType;
use rustix::net::{SocketType, sockopt};

type Pointer = *mut c_void;

/// Makes a call until no pause interrupts it. Also returns the epoch in which it last began.
#[inline]
fn uninterrupted<T: Copy + PartialEq + From<i8>>(call: impl Fn() -> T) -> (T, u32) {
    loop {
        let (epoch, result) = (PROVIDER.get().map_or(0, |provider| provider.marks.epoch()), call());
        let is_ours = || {
            *errno() == libc::EINTR
                && PROVIDER.get().is_some_and(|provider| provider.marks.has_interrupted(epoch))
        };
        if result != T::from(-1) || !is_ours() {
            return (result, epoch);
        }
    }
}

/// A wait that swaps the signal mask must not sleep through a handler, and a killed tracer's EINTR
/// cannot be told from that one.
#[inline]
fn with_mask(mask: Pointer, call: impl Fn() -> c_int) -> c_int {
    if mask.is_null() { uninterrupted(call).0 } else { call() }
}

#[inline]
fn was_cut_short(epoch: u32) -> bool {
    PROVIDER.get().is_some_and(|provider| provider.marks.has_cut_short(epoch))
}

/// Moves `len` bytes with `call`, which is told how many are done. `is_whole` says whether the
/// kernel would have gone on to the end.
#[inline]
pub fn transfer(len: usize, is_whole: impl Fn() -> bool, call: impl Fn(usize) -> isize) -> isize {
    let mut done = 0;
    loop {
        let (moved, epoch) = uninterrupted(|| call(done));
        if moved <= 0 {
            return if done > 0 { done as isize } else { moved };
        }
        done += moved as usize;
        if done >= len || !was_cut_short(epoch) || !is_whole() {
            return done as isize;
        }
    }
}

/// The same for a list, whose rest is moved one element at a time by `one`.
///
/// # Safety
/// `list` must give the list that `call` has accepted.
#[inline]
unsafe fn transfer_list(
    list: impl Fn() -> (*const iovec, usize),
    is_whole: impl Fn() -> bool,
    call: impl Fn() -> isize,
    one: impl Fn(Pointer, usize) -> isize,
) -> isize {
    let (mut total, epoch) = uninterrupted(call);
    if total > 0 && was_cut_short(epoch) && is_whole() {
        let ((start, count), mut skip) = (list(), total as usize);
        // SAFETY: the caller's promise.
        for element in unsafe { std::slice::from_raw_parts(start, count) } {
            let done = skip.min(element.iov_len);
            let rest = element.iov_len - done;
            let moved = if rest > 0 {
                one(element.iov_base.wrapping_byte_add(done), rest).max(0)
            } else {
                0
            };
            (skip, total) = (skip - done, total + moved);
            if moved as usize != rest {
                break;
            }
        }
    }
    total
}

fn borrow<'a>(fd: c_int) -> BorrowedFd<'a> {
    // SAFETY: the caller has just moved bytes through it.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

fn waits_for_all(fd: c_int, flags: c_int) -> bool {
    flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL
        && sockopt::socket_type(borrow(fd)) == Ok(SocketType::STREAM)
}

/// Tells the provider that a receive with these flags may be paused.
#[inline]
fn receiving(flags: c_int, receive: impl FnOnce() -> isize) -> isize {
    match PROVIDER.get().filter(|_| flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL) {
        Some(provider) => provider.marks.finishing(receive),
        None => receive(),
    }
}

#[inline]
fn receive(fd: c_int, len: usize, flags: c_int, call: impl Fn(usize) -> isize) -> isize {
    receiving(flags, || transfer(len, || waits_for_all(fd, flags), call))
}

/// Whether it is /dev/zero, /dev/random or /dev/urandom.
fn is_endless(fd: c_int) -> bool {
    let devices = [5, 8, 9].map(|minor| rustix::fs::makedev(1, minor));
    rustix::fs::fstat(borrow(fd)).is_ok_and(|found| {
        FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice
            && devices.contains(&found.st_rdev)
    })
}

hooks! {
    [read] (fd: c_int, data: Pointer, len: usize) -> isize =
        |real| transfer(len, || is_endless(fd), |done| real(fd, data.wrapping_byte_add(done), len - done));
    [getrandom] (data: Pointer, len: usize, flags: c_uint) -> isize =
        |real| transfer(len, || true, |done| real(data.wrapping_byte_add(done), len - done, flags));
    [send] (fd: c_int, data: Pointer, len: usize, flags: c_int) -> isize =
        |real| transfer(len, || true, |done| real(fd, data.wrapping_byte_add(done), len - done, flags));
    [sendto] (fd: c_int, data: Pointer, len: usize, flags: c_int, to: Pointer, to_len: c_uint) -> isize =
        |real| transfer(len, || true, |done| real(fd, data.wrapping_byte_add(done), len - done, flags, to, to_len));
    [recv] (fd: c_int, data: Pointer, len: usize, flags: c_int) -> isize =
        |real| receive(fd, len, flags, |done| real(fd, data.wrapping_byte_add(done), len - done, flags));
    [recvfrom] (fd: c_int, data: Pointer, len: usize, flags: c_int, from: Pointer, from_len: Pointer) -> isize =
        |real| from_kernel(Room::of(fd, || (from, from_len.cast())), || receive(fd, len, flags, |done| real(fd, data.wrapping_byte_add(done), len - done, flags, from, from_len)));
    // With _FORTIFY_SOURCE.
    [__read_chk] (fd: c_int, data: Pointer, len: usize, room: usize) -> isize =
        |real| transfer(len, || is_endless(fd), |done| real(fd, data.wrapping_byte_add(done), len - done, room - done));
    [__recv_chk] (fd: c_int, data: Pointer, len: usize, room: usize, flags: c_int) -> isize =
        |real| receive(fd, len, flags, |done| real(fd, data.wrapping_byte_add(done), len - done, room - done, flags));
    [__recvfrom_chk] (fd: c_int, data: Pointer, len: usize, room: usize, flags: c_int, from: Pointer, from_len: Pointer) -> isize =
        |real| from_kernel(Room::of(fd, || (from, from_len.cast())), || receive(fd, len, flags, |done| real(fd, data.wrapping_byte_add(done), len - done, room - done, flags, from, from_len)));
    [sendfile, sendfile64] (to: c_int, from: c_int, offset: Pointer, len: usize) -> isize =
        |real| transfer(len, || true, |done| real(to, from, offset, len - done));
    [writev] (fd: c_int, list: *const iovec, count: c_int) -> isize =
        |real| transfer_list(|| (list, count as usize), || true, || real(fd, list, count), |data, len| crate::write(fd, data, len));
    [sendmsg] (fd: c_int, message: *const msghdr, flags: c_int) -> isize =
        |real| transfer_list(|| ((*message).msg_iov, (*message).msg_iovlen), || true, || real(fd, message, flags), |data, len| send(fd, data, len, flags));
    [recvmsg] (fd: c_int, message: *mut msghdr, flags: c_int) -> isize =
        |real| from_kernel(Room::of(fd, || ((*message).msg_name, &raw mut (*message).msg_namelen)), || receiving(flags, || transfer_list(|| ((*message).msg_iov.cast_const(), (*message).msg_iovlen), || waits_for_all(fd, flags), || real(fd, message, flags), |data, len| recv(fd, data, len, flags))));
    [readv] (fd: c_int, list: Pointer, count: c_int) -> isize = |real| uninterrupted(|| real(fd, list, count)).0;
    [accept] (fd: c_int, from: Pointer, len: Pointer) -> c_int = |real| uninterrupted(|| real(fd, from, len)).0;
    [accept4] (fd: c_int, from: Pointer, len: Pointer, flags: c_int) -> c_int = |real| uninterrupted(|| real(fd, from, len, flags)).0;
    [epoll_wait] (fd: c_int, events: Pointer, room: c_int, ms: c_int) -> c_int = |real| uninterrupted(|| real(fd, events, room, ms)).0;
    [epoll_pwait] (fd: c_int, events: Pointer, room: c_int, ms: c_int, mask: Pointer) -> c_int = |real| with_mask(mask, || real(fd, events, room, ms, mask));
    [epoll_pwait2] (fd: c_int, events: Pointer, room: c_int, time: Pointer, mask: Pointer) -> c_int = |real| with_mask(mask, || real(fd, events, room, time, mask));
    [sigwaitinfo] (set: Pointer, info: Pointer) -> c_int = |real| uninterrupted(|| real(set, info)).0;
    [sigtimedwait] (set: Pointer, info: Pointer, time: Pointer) -> c_int = |real| uninterrupted(|| real(set, info, time)).0;
    [semop] (id: c_int, operations: Pointer, count: usize) -> c_int = |real| uninterrupted(|| real(id, operations, count)).0;
    [semtimedop] (id: c_int, operations: Pointer, count: usize, time: Pointer) -> c_int = |real| uninterrupted(|| real(id, operations, count, time)).0;
}

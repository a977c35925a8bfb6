//! Tells the provider before the program unmaps, moves or protects memory, which may be registered.
//!
//! Addresses are plain numbers here. Variadic arguments are declared as plain ones, which are
//! passed the same way on 64-bit Linux.

use crate::next::{hooks, next};
use crate::{PROVIDER, SEEN, errno, fail};
use libc::{c_int, c_long, c_void};
use softhca_control::hooks::{Change, Mremap};
use softhca_os::{maps, page_size};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

/// Makes `call` with the provider around it, and keeps the errno that it leaves.
pub fn around<T: Default>(
    change: Change,
    range: Range<usize>,
    call: impl FnOnce() -> T,
    has_succeeded: impl Fn(&T) -> bool,
) -> T {
    unsafe extern "C" fn run(data: *mut c_void) -> bool {
        // SAFETY: it is the closure below.
        unsafe { (*data.cast::<&mut dyn FnMut() -> bool>())() }
    }
    let Some(provider) = PROVIDER.get().filter(|_| !range.is_empty()) else { return call() };
    let (mut call, mut result, mut code) = (Some(call), T::default(), *errno());
    let mut wrapped: &mut dyn FnMut() -> bool = &mut || {
        *errno() = code;
        result = call.take().map_or_else(T::default, |call| call());
        code = *errno();
        has_succeeded(&result)
    };
    // SAFETY: `run` takes this closure.
    unsafe { (provider.change)(change, range.start, range.len(), run, (&raw mut wrapped).cast()) };
    fail(code, result)
}

/// For a call that gives -1 on failure. One that the kernel will refuse changes nothing.
fn changing<T: Default + PartialEq + From<i8>>(
    change: Change,
    start: usize,
    len: usize,
    call: impl FnOnce() -> T,
) -> T {
    const USER_SPACE: usize = 1 << 57;
    let end = start.checked_add(len).filter(|&end| {
        end < USER_SPACE && PROVIDER.get().is_some() && start.is_multiple_of(page_size())
    });
    around(
        change,
        end.map_or(0..0, |end| start..end.next_multiple_of(page_size())),
        call,
        |result| *result != T::from(-1),
    )
}

fn mapping(start: usize, len: usize, flags: c_int, call: impl FnOnce() -> isize) -> isize {
    match flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) {
        libc::MAP_FIXED => changing(Change::Replace, start, len, call),
        _ => call(),
    }
}

fn detaching<T: Default + PartialEq + From<i8>>(start: usize, call: impl FnOnce() -> T) -> T {
    let mut len = 0;
    if PROVIDER.get().is_some()
        && let Some(first) = maps::area_at(start)
    {
        let _ = maps::each_area(|area, _| {
            len +=
                if area.start == start + len && area.file == first.file { area.len() } else { 0 };
            true
        });
    }
    changing(Change::Replace, start, len, call)
}

unsafe fn remapping([old, old_len, new_len, flags, target]: [usize; 5], real: Mremap) -> isize {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        match PROVIDER.get() {
            Some(provider) => {
                (provider.mremap)(old, old_len, new_len, flags as c_int, target, real)
            }
            None => real(old, old_len, new_len, flags as c_int, target),
        }
    }
}

hooks! {
    [munmap] (start: usize, len: usize) -> c_int = |real| changing(Change::Unmap, start, len, || real(start, len));
    [mmap, mmap64] (start: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: i64) -> isize =
        |real| mapping(start, len, flags, || real(start, len, protection, flags, fd, offset));
    [mremap] (old: usize, old_len: usize, new_len: usize, flags: c_int, target: usize) -> isize =
        |real| remapping([old, old_len, new_len, flags as usize, target], real);
    [mprotect] (start: usize, len: usize, protection: u32) -> c_int =
        |real| changing(Change::Protect(protection), start, len, || real(start, len, protection));
    [pkey_mprotect] (start: usize, len: usize, protection: u32, key: c_int) -> c_int =
        |real| changing(Change::Protect(if key > 0 { 0 } else { protection }), start, len, || real(start, len, protection, key));
    [shmdt] (start: usize) -> c_int = |real| detaching(start, || real(start));
}

#[inline]
unsafe fn pass_on(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        let real = next!(syscall: fn(c_long, usize, usize, usize, usize, usize, usize) -> isize);
        real.map_or_else(|| fail(libc::ENOSYS, -1), |real| real(number, a, b, c, d, e, f))
    }
}

/// Libraries that replace these calls end up here.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    unsafe extern "C-unwind" fn remap(
        a: usize,
        b: usize,
        c: usize,
        flags: c_int,
        e: usize,
    ) -> isize {
        // SAFETY: as below.
        unsafe { pass_on(libc::SYS_mremap, [a, b, c, flags as usize, e, 0]) }
    }
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        let call = || pass_on(number, [a, b, c, d, e, f]);
        match number {
            libc::SYS_munmap => changing(Change::Unmap, a, b, call),
            libc::SYS_mmap => mapping(a, b, d as c_int, call),
            libc::SYS_mremap => remapping([a, b, c, d, e], remap),
            libc::SYS_mprotect => changing(Change::Protect(c as u32), a, b, call),
            libc::SYS_shmdt => detaching(a, call),
            libc::SYS_userfaultfd => (SEEN.userfaultfd.store(true, SeqCst), call()).1,
            _ => call(),
        }
    }
}

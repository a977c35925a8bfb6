//! System calls and other primitives that know nothing of RDMA.
//!
//! Calls go through rustix where it has them. Unlike libc's, they are not cancellation points, do
//! not enter the program's hooks, and leave errno alone.

pub mod buffer;
pub mod descriptor;
pub mod event_pipe;
pub mod fork;
pub mod last_thread;
pub mod life;
pub mod lock;
pub mod maps;
pub mod reserve;
pub mod scramble;

use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::time::{ClockId, clock_gettime};
use std::ffi::{CStr, c_void};

pub use rustix::io::{Errno, Result};
pub use rustix::param::page_size;
pub use softhca_control::debug::log::print as complain;

/// Nanoseconds on the device's clock, which all processes share. Not a system call.
pub fn now() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

/// Turns a reading of the device's clock into nanoseconds since 1970.
pub fn wall_time(stamp: u64) -> u64 {
    let device = now();
    nanoseconds(ClockId::Realtime).wrapping_sub(device).wrapping_add(stamp)
}

fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    u64::from_ne_bytes(bytes) ^ now()
}

/// The tokens of what is ready in an epoll set. rustix's call leaves an argument unset, which valgrind reports.
pub fn ready_tokens(epoll: BorrowedFd, wait: bool) -> impl Iterator<Item = u64> + Clone + use<> {
    let mut events = [libc::epoll_event { events: 0, u64: 0 }; 16];
    let (fd, room, timeout) = (epoll.as_raw_fd(), events.len(), -libc::c_long::from(wait));
    // SAFETY: the array has that much room, and there is no signal mask.
    let got = unsafe {
        libc::syscall(libc::SYS_epoll_pwait, fd, events.as_mut_ptr(), room, timeout, 0usize, 0usize)
    };
    events.into_iter().take(got.max(0) as usize).map(|event| event.u64)
}

/// The errno of the last libc call.
pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// `Ok` if `condition` holds.
#[inline]
pub fn require<E>(condition: bool, error: E) -> std::result::Result<(), E> {
    if condition { Ok(()) } else { Err(error) }
}

/// The address of a symbol that is visible to the whole process.
pub fn global_symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: `name` is a C string. `dlerror` clears the error that a miss leaves for the program.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        (!found.is_null()).then_some(found)
    }
}

/// A new key for a value in each thread. `ended` runs for those that are set when their thread ends.
pub fn thread_key(ended: Option<unsafe extern "C" fn(*mut c_void)>) -> Option<libc::pthread_key_t> {
    let mut key = 0;
    // SAFETY: it fills in `key`, and this library is never unloaded.
    (unsafe { libc::pthread_key_create(&mut key, ended) } == 0).then_some(key)
}

/// Starts to fetch a cache line that we will soon read.
#[inline]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to take ownership of a cache line that we will soon write.
#[inline]
pub fn prefetch_for_write<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

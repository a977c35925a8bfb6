//! System calls and other primitives that know nothing of RDMA.
//!
//! Calls go through rustix where it has them. Unlike libc's, they are not cancellation points, do
//! not enter the program's hooks, and leave errno alone.

pub mod atomic;
pub mod buffer;
pub mod descriptor;
pub mod event_pipe;
pub mod fork;
pub mod heap;
pub mod liveness;
pub mod lock;
pub mod log;
pub mod mapping;
pub mod maps;
pub mod pause;
pub mod signals;

use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::time::Duration;

pub use rustix::param::page_size;

/// The time on the device's clock, which all processes share. Not a system call.
pub fn now() -> Duration {
    read_clock(ClockId::Monotonic)
}

/// The same in nanoseconds.
pub fn timestamp() -> u64 {
    now().as_nanos() as u64
}

/// Turns a `timestamp` into nanoseconds since 1970.
pub fn wall_time(stamp: u64) -> u64 {
    let device = timestamp();
    (read_clock(ClockId::Realtime).as_nanos() as u64).wrapping_sub(device).wrapping_add(stamp)
}

fn read_clock(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

/// The number of the namespace at a path in /proc. gVisor makes one up for each process that asks,
/// unless the namespace is on nsfs.
pub fn namespace(path: &CStr) -> Option<u64> {
    (rustix::fs::statfs(path).ok()?.f_type == libc::NSFS_MAGIC).then_some(())?;
    rustix::fs::stat(path).ok().map(|found| found.st_ino)
}

/// The first run of data in `range` of a sparse file. gVisor cannot find holes, so there it is all.
pub fn first_data(file: BorrowedFd, range: Range<u64>) -> Result<Option<Range<u64>>, Errno> {
    match seek(file, SeekFrom::Data(range.start)) {
        Ok(start) if start < range.end => {
            Ok(Some(start..seek(file, SeekFrom::Hole(start))?.min(range.end)))
        }
        Ok(_) | Err(Errno::NXIO) => Ok(None),
        Err(Errno::INVAL) => Ok((!range.is_empty()).then_some(range)),
        Err(errno) => Err(errno),
    }
}

/// A signal may cut it short.
pub fn sleep(time: Duration) {
    let _ = time.try_into().map(|time| rustix::thread::nanosleep(&time));
}

/// Asks `is_done` ever less often until it says yes, or `limit` has passed. Returns its last
/// answer.
#[inline]
pub fn wait_until(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let (mut start, mut turn) = (None, 0u32);
    while !is_done() {
        turn = turn.saturating_add(1);
        match turn {
            ..200 => std::hint::spin_loop(),
            _ if now().saturating_sub(*start.get_or_insert_with(now)) > limit => return false,
            200..220 => rustix::thread::sched_yield(),
            _ => sleep(Duration::from_micros(10) * (turn - 219).min(200)),
        }
    }
    true
}

/// How often this thread has lost its core while it could run.
pub fn preemptions() -> u64 {
    // SAFETY: it fills in plain data.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}

pub fn random() -> u64 {
    let mut bytes = [0; 8];
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    u64::from_ne_bytes(bytes) ^ timestamp()
}

/// The tokens of what is ready in an epoll set. rustix's call leaves an argument unset, which
/// valgrind reports.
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

#[inline]
fn require<E>(condition: bool, error: E) -> std::result::Result<(), E> {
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

/// Whether valgrind or a sanitizer is in use. They keep their own picture of the address space.
pub fn under_checker() -> bool {
    static FOUND: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let sanitizers =
            [c"__asan_init", c"__lsan_init", c"__tsan_init", c"__msan_init", c"__hwasan_init"];
        // SAFETY: it gives null or a C string. Unlike `env::var`, it does not allocate.
        let preloaded = unsafe {
            libc::getenv(c"LD_PRELOAD".as_ptr()).as_ref().map(|text| CStr::from_ptr(text))
        };
        preloaded.is_some_and(|list| list.to_bytes().windows(10).any(|part| part == b"vgpreload_"))
            || sanitizers.into_iter().any(|name| global_symbol(name).is_some())
    });
    *FOUND
}

/// A new key for a value in each thread. `ended` runs for those that are set when their thread
/// ends.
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

//! The doctor's child processes. Each is a small verbs program that tries one thing.

use super::finding::{self, Failure, Finding, REPORT_IT};
use super::verbs::{Address, DEVICE, Device, Library};
use clap::ValueEnum;
use softhca_control::fabric::{TRY_NEWER_VARIABLE, tries_newer};
use softhca_types::Result;
use softhca_types::limits::RELEASES;
use std::ffi::c_void;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, ExitCode};
use std::{fs, ptr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const TIME_LIMIT_S: u32 = 20;
const MESSAGE: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Probe {
    Libibverbs,
    Device,
    Mapped,
    Adopted,
    Copied,
}

impl Probe {
    /// Whether it takes two processes, with a socket between them as their standard input.
    pub(super) fn needs_peer(self) -> bool {
        !matches!(self, Self::Libibverbs | Self::Device)
    }

    pub fn run(self, provider: &Path) -> ExitCode {
        // SAFETY: no preconditions. The signal ends a probe that hangs.
        unsafe { libc::alarm(TIME_LIMIT_S) };
        finding::send(self.find(provider))
    }

    fn find(self, provider: &Path) -> Finding {
        let library = Library::open().map_err(|problem| {
            Failure::new(problem, "install libibverbs (on Debian and Ubuntu, libibverbs1)")
        })?;
        match self {
            Self::Libibverbs => check_release(&library.path()?),
            Self::Device => library.open_device().map(|_| format!("{DEVICE} opens")),
            _ => self.move_bytes(&library.open_device()?, provider),
        }
    }

    /// Writes the first half of a buffer to the second half of the peer's, which does the same.
    fn move_bytes(self, device: &Device, provider: &Path) -> Finding {
        let buffer = match self {
            Self::Mapped => device.allocate(provider, 2 * MESSAGE)?,
            _ => vec![0u8; 2 * MESSAGE].leak().as_mut_ptr(),
        };
        let pattern = |pid: u64| (0..MESSAGE as u64).map(move |at| ((at + pid) % 251) as u8);
        let pid = u64::from(process::id());
        for (at, byte) in pattern(pid).chain([0xff].repeat(MESSAGE)).enumerate() {
            // SAFETY: within the buffer, which no peer knows of yet.
            unsafe { buffer.add(at).write(byte) };
        }

        if self == Self::Adopted {
            // Real programs have threads, which adoption must pause.
            std::thread::spawn(|| {
                loop {
                    std::thread::park()
                }
            });
        }
        // SAFETY: the buffer is never freed.
        let endpoint = unsafe { device.endpoint(buffer, 2 * MESSAGE) }?;
        let (peer_pid, peer) = (swap(pid)?, swap(endpoint.address)?);
        let may_copy = softhca_shm::namespaces() != 0;
        if self == Self::Copied && may_copy {
            check_may_copy(peer_pid, &peer)?;
        }
        endpoint.connect(&peer)?;
        swap(0u8)?;
        endpoint.write(MESSAGE, &peer, MESSAGE)?;
        swap(0u8)?;

        // SAFETY: the buffer's second half, which the peer has finished writing.
        let received = unsafe { std::slice::from_raw_parts(buffer.add(MESSAGE), MESSAGE) };
        if !received.iter().copied().eq(pattern(peer_pid)) {
            return Err(Failure::new("the bytes that arrived are not those sent", REPORT_IT));
        }
        let how = match self {
            Self::Mapped => "to memory from softhcadv_alloc",
            _ if !may_copy => "as packets, since this kernel does not tell PID namespaces apart",
            Self::Copied => "by process_vm_writev",
            _ if is_shared(received.as_ptr() as u64) => "to adopted pages",
            _ => {
                "to ordinary memory, which cannot be adopted here (is ptrace denied?) and so is slower"
            }
        };
        Ok(format!("wrote {} KiB between two processes, {how}", MESSAGE >> 10))
    }
}

/// rdma-core names the file libibverbs.so.1.MINOR.RELEASE.PATCH.
fn check_release(path: &Path) -> Finding {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let release = name.split('.').nth(4).and_then(|field| field.parse::<u32>().ok());
    let Some(release) = release else {
        return Ok(format!("{}, of unknown release", path.display()));
    };
    let found = format!("rdma-core {release}, {}", path.display());
    if RELEASES.contains(&release) {
        return Ok(found);
    }
    let (oldest, newest) = RELEASES.into_inner();
    let mut cure =
        format!("use a release from {oldest} to {newest}; LD_LIBRARY_PATH can select one");
    if release > newest {
        let advice = format!("set {TRY_NEWER_VARIABLE}=1 to try it as if it were {newest}");
        if tries_newer().map_err(|problem| Failure::new(problem, &advice))? {
            return Ok(format!("{found}, taken for {newest} as {TRY_NEWER_VARIABLE} asks"));
        }
        cure += &format!(",\nor {advice}");
    }
    Err(Failure::new(format!("{found}, is not supported"), &cure))
}

/// Gives the peer a value, and returns the one that it gave.
fn swap<T: FromBytes + IntoBytes + Immutable>(mut value: T) -> Result<T, Failure> {
    let mut exchange = || {
        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.write_all(value.as_bytes())?;
        socket.read_exact(value.as_mut_bytes())
    };
    exchange().map_err(|_| Failure::lost_peer())?;
    Ok(value)
}

/// Makes the system calls of the copied way bare, since a completion would hide their errno.
fn check_may_copy(pid: u64, peer: &Address) -> Result<(), Failure> {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: ptr::from_mut(&mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: peer.buffer as *mut c_void, iov_len: 1 };
    // SAFETY: `local` is ours, and the peer gets back the byte that it had.
    let allowed = unsafe {
        libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) == 1
            && libc::process_vm_writev(pid as i32, &local, 1, &remote, 1, 0) == 1
    };
    if allowed {
        return Ok(());
    }
    let problem = format!("process_vm_readv or _writev failed: {}", io::Error::last_os_error());
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cure =
        cure_for_denial(&read("/proc/sys/kernel/yama/ptrace_scope"), &read("/proc/self/status"));
    Err(Failure::new(problem, cure))
}

fn cure_for_denial(ptrace_scope: &str, status: &str) -> &'static str {
    match ptrace_scope.trim() {
        "2" => "Yama forbids it; as root, run `sysctl kernel.yama.ptrace_scope=1`",
        "3" => "Yama forbids it for good; boot with kernel.yama.ptrace_scope set to 1",
        _ if status.lines().any(|line| line == "Seccomp:\t2") => {
            "allow both calls in the seccomp filter; with Docker, use --cap-add SYS_PTRACE"
        }
        _ => {
            "allow ptrace between your own processes in AppArmor or SELinux, \
             and use a kernel with CONFIG_CROSS_MEMORY_ATTACH"
        }
    }
}

/// Whether `address` is in one of the provider's shared files.
fn is_shared(address: u64) -> bool {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter(|line| line.contains("/memfd:softhca")).any(|line| {
        let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).ok());
        (bounds.next().flatten()..bounds.next().flatten()).contains(&Some(address))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_blamed_on_what_can_have_caused_it() {
        let (filtered, unfiltered) = ("Name:\tx\nSeccomp:\t2\n", "Name:\tx\nSeccomp:\t0\n");
        assert!(cure_for_denial("2\n", filtered).contains("sysctl"));
        assert!(cure_for_denial("3\n", unfiltered).contains("boot"));
        assert!(cure_for_denial("1\n", filtered).contains("seccomp"));
        assert!(cure_for_denial("", unfiltered).contains("AppArmor"));
    }
}

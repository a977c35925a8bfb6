//! Moves bytes between lists of places, in order, with the last byte last.

use arrayvec::ArrayVec;
use libc::iovec;
use rustix::io::Errno;
use softhca_os::last_errno;
use softhca_types::{Result, require};
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::atomic::{AtomicU64, fence};

/// How much Linux maps for one read fault, by default.
const FAULT_AROUND: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum Place {
    /// At this address in our process.
    Here(usize),
    /// At this address in the process of this thread.
    There(i32, u64),
    /// In the null region.
    Nowhere,
}

impl Place {
    fn add(self, len: usize) -> Place {
        match self {
            Place::Here(start) => Place::Here(start.wrapping_add(len)),
            Place::There(pid, addr) => Place::There(pid, addr.wrapping_add(len as u64)),
            Place::Nowhere => Place::Nowhere,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Places<'a> {
    Mapped(*mut u8, usize),
    Scattered(&'a [(Place, usize)]),
}

/// Memory that stays valid for `'a`, usually by an access guard. Others may write it meanwhile, so
/// it is only ever copied to and from.
#[derive(Clone, Copy)]
pub struct IoVec<'a> {
    places: Places<'a>,
    is_writable: bool,
    is_packet: bool,
}

impl<'a> IoVec<'a> {
    /// # Safety
    /// The places must stay valid for `'a`, and if `is_writable` may be written.
    #[inline(always)]
    pub(super) unsafe fn new(places: Places<'a>, is_writable: bool) -> IoVec<'a> {
        IoVec { places, is_writable, is_packet: false }
    }

    #[inline(always)]
    pub fn source(bytes: &'a [u8]) -> IoVec<'a> {
        let places = Places::Mapped(bytes.as_ptr().cast_mut(), bytes.len());
        IoVec { places, is_writable: false, is_packet: false }
    }

    #[inline(always)]
    pub fn target(bytes: &'a mut [u8]) -> IoVec<'a> {
        let places = Places::Mapped(bytes.as_mut_ptr(), bytes.len());
        IoVec { places, is_writable: true, is_packet: false }
    }

    /// The first `len` bytes of some words of shared memory.
    #[inline(always)]
    pub(crate) fn shared(words: &'a [softhca_os::atomic::AtomicU64], len: usize) -> IoVec<'a> {
        let places = Places::Mapped(words.as_ptr().cast_mut().cast(), len.min(size_of_val(words)));
        IoVec { places, is_writable: true, is_packet: false }
    }

    /// Says that it is a packet's payload. Headers put that out of line with the other side, and
    /// the `rep movsb` that libc uses for longer copies can then be several times slower than a
    /// loop.
    #[inline(always)]
    pub fn in_packet(self) -> IoVec<'a> {
        IoVec { is_packet: true, ..self }
    }

    fn iter(self) -> impl Iterator<Item = (Place, usize)> {
        let (one, many) = match self.places {
            Places::Mapped(start, len) => (Some((Place::Here(start as usize), len)), &[][..]),
            Places::Scattered(many) => (None, many),
        };
        one.into_iter().chain(many.iter().copied()).filter(|piece| piece.1 > 0)
    }

    /// The one aligned word that this is, if it is mapped.
    pub fn word(self) -> Option<&'a AtomicU64> {
        match self.places {
            Places::Mapped(start, 8) if self.is_writable && start.addr() % 8 == 0 => {
                // SAFETY: the place is valid, and others reach it by atomics or as a device would.
                Some(unsafe { AtomicU64::from_ptr(start.cast()) })
            }
            _ => None,
        }
    }
}

/// Reads a byte here and there in a target. The first write to a peer's page faults in that page
/// alone, but a read maps its neighbours too, and writable.
///
/// # Safety
/// The range must be valid.
#[inline(never)]
unsafe fn map_in(target: *mut u8, len: usize) {
    for at in (0..len).step_by(FAULT_AROUND).chain([len - 1]) {
        // SAFETY: the caller's promise.
        unsafe { target.add(at).read_volatile() };
    }
}

/// Copies so that the final word, or byte, becomes visible in one store and after all the rest.
///
/// # Safety
/// Both ranges must be valid. They may overlap.
#[inline(always)]
unsafe fn copy_here(to: *mut u8, from: *const u8, len: usize) {
    #[repr(C, packed)]
    struct Unaligned<T>(T);

    #[inline(always)]
    unsafe fn ending_in<T>(
        to: *mut u8,
        from: *const u8,
        len: usize,
        read: impl Fn(*const u8) -> T,
    ) {
        let body = len - size_of::<T>();
        // SAFETY: the caller's promise, and `len` is at least the size of `T`.
        unsafe {
            let last = read(from.add(body));
            if body > 0 {
                if body >= FAULT_AROUND / 2 {
                    map_in(to, body);
                }
                ptr::copy(from, to, body);
            }
            // Programs spin on the end of a message and then read the rest.
            fence(Ordering::Release);
            to.add(body).cast::<Unaligned<T>>().write_volatile(Unaligned(last));
        }
    }

    #[inline(never)]
    unsafe fn any_length(to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match len {
                8.. => ending_in(to, from, len, |end| read_word(end)),
                4.. => ending_in(to, from, len, |end| end.cast::<u32>().read_unaligned()),
                1.. => ending_in(to, from, len, |end| end.read()),
                0 => {}
            }
        }
    }

    // Nothing of this copy may be seen before the end of the last one.
    fence(Ordering::Release);
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            8 => ending_in(to, from, 8, |end| read_word(end)),
            _ => any_length(to, from, len),
        }
    }
}

/// Reads the last byte by itself. Programs often store a flag there just before they post, and a
/// wider load would have to wait for that store to reach the cache.
///
/// # Safety
/// Eight bytes must be readable.
#[inline(always)]
unsafe fn read_word(from: *const u8) -> u64 {
    // SAFETY: the caller's promise.
    let (low, high, last) = unsafe {
        let four = |at| u64::from(u32::from_le_bytes(from.add(at).cast::<[u8; 4]>().read()));
        (four(0), four(3), u64::from(from.add(7).read_volatile()))
    };
    (low | high << 24 | last << 56).to_le()
}

/// Transfers to or from the peer, gathered into as few system calls as possible.
struct Batch {
    pid: i32,
    writing: bool,
    local: ArrayVec<iovec, 32>,
    remote: ArrayVec<iovec, 32>,
}

impl Batch {
    fn add(
        &mut self,
        writing: bool,
        here: usize,
        (pid, there): (i32, u64),
        len: usize,
    ) -> Result<()> {
        // One local element is kept free for `finish`.
        if self.local.remaining_capacity() < 2 || self.remote.is_full() {
            self.flush()?;
        }
        (self.writing, self.pid) = (writing, pid);
        for (list, start) in [(&mut self.local, here), (&mut self.remote, there as usize)] {
            match list.last_mut() {
                Some(last) if last.iov_base.addr() + last.iov_len == start => last.iov_len += len,
                _ => list.push(iovec { iov_base: start as *mut _, iov_len: len }),
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.local.is_empty() {
            return Ok(());
        }
        // As in `copy_here`. A system call is not a barrier by itself.
        fence(Ordering::Release);
        let call = if self.writing { libc::process_vm_writev } else { libc::process_vm_readv };
        let (local, remote) = (&self.local, &self.remote);
        // SAFETY: local ranges are valid for the transfer, and the kernel checks the remote ones.
        let moved = unsafe {
            call(self.pid, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0)
        };
        let wanted: usize = self.local.drain(..).map(|part| part.iov_len).sum();
        self.remote.clear();
        match moved {
            ..0 => Err(last_errno()),
            _ if moved as usize == wanted => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }

    /// Flushes, with the final word in a copy of its own.
    fn finish(&mut self) -> Result<()> {
        let (Some(local), Some(remote)) = (self.local.last_mut(), self.remote.last_mut()) else {
            return Ok(());
        };
        let len = match local.iov_len.min(remote.iov_len) {
            8.. => 8,
            4.. => 4,
            _ => 1,
        };
        local.iov_len -= len;
        let end = local.iov_base.wrapping_byte_add(local.iov_len);
        if cfg!(target_arch = "x86_64") {
            // The kernel copies each local element in turn, and x86 keeps those copies in order.
            self.local.push(iovec { iov_base: end, iov_len: len });
        } else {
            remote.iov_len -= len;
            let there = (remote.iov_base.addr() + remote.iov_len) as u64;
            self.flush()?;
            self.add(self.writing, end as usize, (self.pid, there), len)?;
        }
        self.flush()
    }
}

/// Copies `from` to `to`, which have the same length. At most one of them is in another process.
#[inline(always)]
pub fn copy<const TO: usize, const FROM: usize>(
    to: [IoVec; TO],
    from: [IoVec; FROM],
) -> Result<()> {
    const PACKET_STEP: usize = 2048;
    // Plain loops over the arrays fold away. Iterator adapters become calls, which double the cost.
    let (mut pairs, mut are_paired) = ([(ptr::null_mut(), ptr::null_mut(), 0); TO], TO == FROM);
    for at in 0..TO {
        require(to[at].is_writable, Errno::INVAL)?;
        match (to[at].places, from[at % FROM].places) {
            (Places::Mapped(to, room), Places::Mapped(from, len)) if room == len => {
                pairs[at] = (to, from, len)
            }
            _ => are_paired = false,
        }
    }
    if !are_paired {
        return copy_scattered(&{ to }, &{ from });
    }
    let is_packet = to[0].is_packet || from[0].is_packet;
    for (to, from, len) in pairs {
        let mut done = 0;
        // SAFETY: both are valid, and the last step is long enough to end in a whole word.
        unsafe {
            while is_packet && len - done >= PACKET_STEP + 8 {
                // As in `copy_here`.
                fence(Ordering::Release);
                ptr::copy(from.add(done), to.add(done), PACKET_STEP);
                done += PACKET_STEP;
            }
            copy_here(to.add(done), from.add(done), len - done);
        }
    }
    Ok(())
}

#[inline(never)]
fn copy_scattered(to: &[IoVec], from: &[IoVec]) -> Result<()> {
    const ZEROS: &[u8] = &[0; 4096];
    let mut batch =
        Batch { pid: 0, writing: false, local: ArrayVec::new(), remote: ArrayVec::new() };
    let mut targets = to.iter().flat_map(|part| part.iter());
    let (mut to, mut room) = (Place::Nowhere, 0);
    for (mut from, mut left) in from.iter().flat_map(|part| part.iter()) {
        while left > 0 {
            if room == 0 {
                (to, room) = targets.next().ok_or(Errno::INVAL)?;
            }
            let (source, len) = match from {
                Place::Nowhere => {
                    (Place::Here(ZEROS.as_ptr() as usize), left.min(room).min(ZEROS.len()))
                }
                _ => (from, left.min(room)),
            };
            match (to, source) {
                (Place::Here(to), Place::Here(from)) => {
                    batch.flush()?;
                    // SAFETY: both are valid.
                    unsafe { copy_here(to as *mut u8, from as *const u8, len) };
                }
                (Place::There(pid, to), Place::Here(from)) => {
                    batch.add(true, from, (pid, to), len)?
                }
                (Place::Here(to), Place::There(pid, from)) => {
                    batch.add(false, to, (pid, from), len)?
                }
                (Place::Nowhere, _) => {}
                _ => return Err(Errno::INVAL),
            }
            (to, room, from, left) = (to.add(len), room - len, from.add(len), left - len);
        }
    }
    batch.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Cuts `bytes` into pieces; `far` ones are reached through the kernel.
    fn cut(bytes: &mut [u8], cuts: &[(usize, bool)], may_be_far: bool) -> Vec<(Place, usize)> {
        let (mut at, end) = (bytes.as_mut_ptr() as usize, bytes.as_ptr_range().end.addr());
        let piece = |&(size, far): &(usize, bool)| {
            let (start, size) = (at, size.min(end - at));
            at += size;
            let there = Place::There(std::process::id() as i32, start as u64);
            (if far && may_be_far { there } else { Place::Here(start) }, size)
        };
        cuts.iter().chain(&[(bytes.len(), false)]).map(piece).collect()
    }

    proptest! {
        #![proptest_config(softhca_types::seeded!())]

        #[test]
        fn any_two_lists_carry_the_same_bytes(
            mut data in prop::collection::vec(any::<u8>(), 0..2000),
            cuts in prop::array::uniform2(prop::collection::vec((0..60usize, any::<bool>()), 0..80)),
            writing: bool,
        ) {
            let mut copied = vec![0; data.len() + 1];
            let to = cut(&mut copied[..data.len()], &cuts[0], writing);
            let from = cut(&mut data, &cuts[1], !writing);
            let whole = |places| IoVec { places: Places::Scattered(places), is_writable: true, is_packet: false };
            copy([whole(&to)], [whole(&from)]).unwrap();
            prop_assert_eq!(copied.pop(), Some(0));
            prop_assert_eq!(copied, data);
        }
    }
}

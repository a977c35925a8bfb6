//! Moves bytes between lists of places, in order, with the last byte last.

use crate::sys::{Errno, Result, last_errno};
use arrayvec::ArrayVec;
use libc::iovec;
use softhca_control::limits::MAX_SGE;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// Each element may have a mapped middle and two edges; a GRH or a notify adds one more.
const MAX_PIECES: usize = 3 * MAX_SGE as usize + 2;
/// How much Linux maps for one read fault, by default.
const FAULT_AROUND: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Place {
    /// In this process, or mapped into it.
    Here(*mut u8),
    /// At this address in the peer.
    There(u64),
    /// In the null region.
    Nowhere,
}

impl Place {
    fn add(self, len: usize) -> Place {
        match self {
            Place::Here(start) => Place::Here(start.wrapping_add(len)),
            Place::There(addr) => Place::There(addr.wrapping_add(len as u64)),
            Place::Nowhere => Place::Nowhere,
        }
    }
}

/// Places that are valid for as long as the mark under which they were found is held.
#[derive(Default)]
pub struct Pieces(ArrayVec<(Place, usize), MAX_PIECES>);

impl Pieces {
    #[inline]
    pub fn push(&mut self, place: Place, len: u64) {
        if len > 0 {
            self.0.push((place, len as usize));
        }
    }

    /// Appends bytes of ours that will be read. They must outlive the copy.
    #[inline]
    pub fn push_source(&mut self, bytes: &[u8]) {
        self.push(Place::Here(bytes.as_ptr().cast_mut()), bytes.len() as u64);
    }

    /// Appends bytes of ours that will be written. They must outlive the copy.
    #[inline]
    pub fn push_target(&mut self, bytes: &mut [u8]) {
        self.push(Place::Here(bytes.as_mut_ptr()), bytes.len() as u64);
    }

    /// The one aligned word that these pieces are, if it is mapped.
    pub fn word(&self) -> Option<&AtomicU64> {
        match self.0[..] {
            [(Place::Here(start), 8)] if start.addr() % 8 == 0 => {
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
pub unsafe fn copy_here(to: *mut u8, from: *const u8, len: usize) {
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
                std::ptr::copy(from, to, body);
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
    fn add(&mut self, writing: bool, here: *const u8, there: u64, len: usize) -> Result<()> {
        // One local element is kept free for `finish`.
        if self.local.remaining_capacity() < 2 || self.remote.is_full() {
            self.flush()?;
        }
        self.writing = writing;
        for (list, start) in [(&mut self.local, here.addr()), (&mut self.remote, there as usize)] {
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
            fence(Ordering::SeqCst);
            self.add(self.writing, end.cast(), there, len)?;
        }
        self.flush()
    }
}

/// Copies `from` to `to`, which have the same length. Only one of them has places in process `pid`.
#[inline]
pub fn copy(to: &Pieces, from: &Pieces, pid: i32) -> Result<()> {
    if let (&[(Place::Here(to), room)], &[(Place::Here(from), len)]) = (&to.0[..], &from.0[..]) {
        // SAFETY: pieces are valid.
        unsafe { copy_here(to, from, len.min(room)) };
        return Ok(());
    }
    copy_pieces(to, from, pid)
}

/// The same for a packet's payload. Headers put it out of line with its buffer, and the `rep movsb`
/// that libc uses for longer copies can then be several times slower than a loop.
#[inline]
pub fn copy_payload(to: &Pieces, from: &Pieces, pid: i32) -> Result<()> {
    const STEP: usize = 2048;
    let (&[(Place::Here(to), room)], &[(Place::Here(from), len)]) = (&to.0[..], &from.0[..]) else {
        return copy_pieces(to, from, pid);
    };
    let (len, mut done) = (len.min(room), 0);
    // As in `copy_here`.
    fence(Ordering::Release);
    // SAFETY: pieces are valid.
    unsafe {
        // The last part is long enough to end in a whole word.
        while len - done >= STEP + 8 {
            std::ptr::copy(from.add(done), to.add(done), STEP);
            done += STEP;
        }
        copy_here(to.add(done), from.add(done), len - done);
    }
    Ok(())
}

#[inline(never)]
fn copy_pieces(to: &Pieces, from: &Pieces, pid: i32) -> Result<()> {
    static ZEROS: [u8; 4096] = [0; 4096];
    let mut batch = Batch { pid, writing: false, local: ArrayVec::new(), remote: ArrayVec::new() };
    let mut targets = to.0.iter().copied();
    let (mut to, mut room) = (Place::Nowhere, 0);
    for (mut from, mut left) in from.0.iter().copied() {
        while left > 0 {
            if room == 0 {
                (to, room) = targets.next().ok_or(Errno::INVAL)?;
            }
            let (source, len) = match from {
                Place::Nowhere => {
                    (Place::Here(ZEROS.as_ptr().cast_mut()), left.min(room).min(ZEROS.len()))
                }
                _ => (from, left.min(room)),
            };
            match (to, source) {
                (Place::Here(to), Place::Here(from)) => {
                    batch.flush()?;
                    // SAFETY: pieces are valid.
                    unsafe { copy_here(to, from, len) };
                }
                (Place::There(to), Place::Here(from)) => batch.add(true, from, to, len)?,
                (Place::Here(to), Place::There(from)) => batch.add(false, to, from, len)?,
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

    /// Cuts `len` bytes at `start` into pieces; `far` ones are reached through the kernel.
    fn cut(start: *mut u8, len: usize, cuts: &[(usize, bool)], may_be_far: bool) -> Pieces {
        let (mut pieces, mut at) = (Pieces::default(), 0);
        for &(size, far) in cuts.iter().chain(&[(len, false)]) {
            let (start, size) = (start.wrapping_add(at), size.min(len - at));
            pieces.push(
                if far && may_be_far { Place::There(start as u64) } else { Place::Here(start) },
                size as u64,
            );
            at += size;
        }
        pieces
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_two_lists_carry_the_same_bytes(
            mut data in prop::collection::vec(any::<u8>(), 0..2000),
            cuts in prop::array::uniform2(prop::collection::vec((0..60usize, any::<bool>()), 0..80)),
            writing: bool,
        ) {
            let mut copied = vec![0; data.len() + 1];
            let to = cut(copied.as_mut_ptr(), data.len(), &cuts[0], writing);
            let from = cut(data.as_mut_ptr(), data.len(), &cuts[1], !writing);
            copy(&to, &from, std::process::id() as i32).unwrap();
            prop_assert_eq!(copied.pop(), Some(0));
            prop_assert_eq!(copied, data);
        }
    }
}

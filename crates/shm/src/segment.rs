//! A process's segment, as its owner and its peers map it.
//!
//! | From | Holds |
//! |---|---|
//! | 0 | the header |
//! | 1/16 | the contexts of QPs and XRC SRQs |
//! | 1/8 | the contexts of memory keys |
//! | 1/4 | the heap: receive rings, shared CQ state, backings and translations |
//! | 1/2 | CQE rings, in an area for each sender |
//! | 3/4 | the program's own pages: adopted or allocated |
//!
//! The file is sparse, so only what is touched costs memory.

use crate::header::{
    MIN_SIZE, PROCESS_IDS, QP_CONTEXT_SIZE, SegmentHeader, key_area, qp_context_offset, wake_thread,
};
use crate::header::{ProcessHeader, SenderState};
use crate::key_context::KeyContext;
use crate::qp_context::{QpContext, QpRecord};
use crate::seqlock::Missing;
use crate::shared::{Shareable, Shared};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use softhca_os::atomic::AtomicU64;
use softhca_os::descriptor::Descriptor;
use softhca_os::mapping::Mapping;
use softhca_types::{Qpn, Result, VERSION, require};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// Small blocks are mapped a window at a time, so that they do not use up the process's mappings.
const WINDOW: u64 = 4 << 20;

pub struct Segment {
    pub process: u8,
    pub qps: Shared<[QpContext]>,
    pub keys: Shared<[KeyContext]>,
    header: Shared<SegmentHeader>,
    size: u64,
    file: Descriptor,
    wake: Descriptor,
    packets: Descriptor,
    windows: Mutex<FxHashMap<u64, Arc<Mapping>>>,
}

impl Segment {
    /// Takes the descriptors that the service sends for a process.
    pub fn open(process: u8, fds: Vec<OwnedFd>) -> Result<Segment> {
        let [file, wake, packets] =
            <[OwnedFd; 3]>::try_from(fds).or(Err(Errno::PROTO))?.map(Descriptor::new);
        let (file, wake, packets) = (file?, wake?, packets?);
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        require(size >= MIN_SIZE, Errno::PROTO)?;
        let header = SegmentHeader::map(&file)?;
        require(header.process.version.load(Relaxed) == VERSION, Errno::PROTO)?;
        let qps = qp_context_offset(size, 0);
        Ok(Segment {
            process,
            qps: Shared::of_file(&file, qps..qps + qps.min(QP_CONTEXT_SIZE << 16))?,
            keys: Shared::of_file(&file, key_area(size))?,
            header,
            size,
            file,
            wake,
            packets,
            windows: Mutex::default(),
        })
    }

    #[inline]
    pub fn header(&self) -> &SegmentHeader {
        &self.header
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.header.process.is_alive()
    }

    pub fn process_header(&self) -> Shared<ProcessHeader> {
        self.header.project(|header| &header.process)
    }

    pub fn sender_state(&self, sender: u8) -> Shared<SenderState> {
        self.header.project(|header| &header.sender_states[usize::from(sender)])
    }

    fn index_of(&self, qpn: Qpn) -> Option<usize> {
        (qpn.0 >> 16 == self.process.into()).then_some(qpn.index().into())
    }

    pub fn qp_context(&self, qpn: Qpn) -> Option<Shared<QpContext>> {
        self.qps.element(self.index_of(qpn)?)
    }

    /// Waits out the moment that `ibv_modify_qp` takes to write it.
    pub fn qp_record(&self, qpn: Qpn) -> Option<QpRecord> {
        let record = &self.qps.get(self.index_of(qpn)?)?.record;
        let read =
            (0..1000).map(|_| record.read()).find(|read| !matches!(read, Err(Missing::Changing)));
        Some(read?.ok()?.1)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    /// The way into the process's inbox of packets.
    pub fn packet_fd(&self) -> BorrowedFd<'_> {
        self.packets.as_fd()
    }

    pub fn heap_area(&self) -> Range<u64> {
        self.size / 4..self.size / 2
    }

    pub fn cqe_ring_area(&self, sender: u8) -> Range<u64> {
        let len = self.size / 4 / PROCESS_IDS as u64;
        let start = self.size / 2 + u64::from(sender) * len;
        start..start + len
    }

    pub fn page_area(&self) -> Range<u64> {
        self.size / 4 * 3..self.size
    }

    /// Maps `len` elements of the heap or the CQE rings.
    pub fn view<T: Shareable>(&self, offset: u64, len: usize) -> Result<Shared<[T]>> {
        let bytes = len.checked_mul(size_of::<T>()).ok_or(Errno::INVAL)? as u64;
        let end = offset.saturating_add(bytes);
        require(offset >= self.heap_area().start && end <= self.page_area().start, Errno::INVAL)?;
        let window = offset / WINDOW * WINDOW;
        if end > window + WINDOW {
            return Shared::array(
                Arc::new(Mapping::shared(&self.file, offset, bytes as usize)?),
                0,
                len,
            );
        }
        let mut windows = self.windows.lock();
        let mapping = match windows.get(&window) {
            Some(mapping) => mapping.clone(),
            None => {
                let mapping = Arc::new(Mapping::shared(&self.file, window, WINDOW as usize)?);
                windows.insert(window, mapping.clone());
                mapping
            }
        };
        Shared::array(mapping, (offset - window) as usize, len)
    }

    pub fn one<T: Shareable>(&self, offset: u64) -> Result<Shared<T>> {
        self.view(offset, 1)?.element(0).ok_or(Errno::INVAL)
    }

    /// Unmaps the windows that no view uses.
    pub fn trim(&self) {
        self.windows.lock().retain(|_, window| Arc::strong_count(window) > 1);
    }

    /// Makes a range read as zeros, and frees its whole pages where it can: gVisor punches no holes.
    pub fn zero(&self, offset: u64, len: u64) {
        let store = || {
            let words = self.view::<AtomicU64>(offset, len as usize / 8);
            words.map(|words| words.iter().for_each(|word| word.store(0, Relaxed))).is_ok()
        };
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let punch = || {
            rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.file, flags, offset, len))
                .is_ok()
        };
        let _ = len <= 4096 && store() || punch() || store();
    }

    pub fn wake(&self) {
        wake_thread(&self.wake);
    }

    /// Has the process's progress thread look at one of its objects.
    #[cold]
    pub fn interrupt(&self, object: u32) {
        self.header.interrupt(object);
        self.wake();
    }

    pub fn notify(&self, notice: u32) {
        // Release: the process must see what it is told about.
        self.header.notices.fetch_or(notice, Release);
        self.wake();
    }
}

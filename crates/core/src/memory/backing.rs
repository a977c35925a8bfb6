//! The shared memory behind a region, as its owner describes it and a peer maps it.

use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags};
use softhca_os::mapping::Mapping;
use softhca_os::maps::{Area, FileId};
use softhca_os::{maps, page_size, random, signals};
use softhca_shm::stats::AccessMode;
use softhca_shm::{Block, Checksum, Heaps, Segment, SeqLock, Shared};
use softhca_types::{Quota, Result, Share, plain};
use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;
use zerocopy::FromZeros;

/// Beyond this many mappings of peers' regions we copy, and leave the rest to the program.
const MAX_ATTACHMENTS: u32 = 16_384;

const IN_SEGMENT: u64 = 1;
const IN_FILE: u64 = 2;
const IN_SYSV: u64 = 3;

type BackingEntry = SeqLock<31>;

plain! {
    struct BackingRecord {
        kind: u64,
        /// Tells this record from earlier ones with the same contents.
        serial: u64,
        len: u64,
        offset: u64,
        device: u64,
        /// For SysV memory, the segment's id.
        inode: u64,
        path: [u8; 192],
    }
}

impl BackingRecord {
    pub fn in_segment(len: usize, offset: u64) -> BackingRecord {
        BackingRecord { kind: IN_SEGMENT, len: len as u64, offset, ..BackingRecord::new_zeroed() }
    }

    /// Describes memory that the program itself shares, if a peer can open it.
    pub fn foreign(area: &Area, name: &[u8]) -> Option<BackingRecord> {
        let mut record = BackingRecord::in_segment(area.len(), area.offset);
        (record.device, record.inode) = (area.file.device, area.file.inode);
        if name.starts_with(b"/SYSV") {
            return Some(BackingRecord { kind: IN_SYSV, device: ipc_namespace()?, ..record });
        }
        record.path[..191].get_mut(..name.len())?.copy_from_slice(name);
        record.kind = IN_FILE;
        record.open_file().map(|_| record)
    }

    /// Only files that live in memory: a full disk would kill the peer with SIGBUS.
    fn open_file(&self) -> Option<OwnedFd> {
        let path = CStr::from_bytes_until_nul(&self.path).ok()?;
        let wanted = FileId { device: self.device, inode: self.inode };
        // Opening a device can have effects, so look first.
        let found = rustix::fs::stat(path).ok()?;
        let in_memory = matches!(
            rustix::fs::statfs(path).ok()?.f_type,
            libc::TMPFS_MAGIC | libc::HUGETLBFS_MAGIC
        );
        let long_enough = self.offset.checked_add(self.len)?
            <= (found.st_size as u64).next_multiple_of(page_size() as u64);
        if found.st_mode & libc::S_IFMT != libc::S_IFREG || !in_memory || !long_enough {
            return None;
        }
        let file = rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        (FileId::of(&file) == Ok(wanted)).then_some(file)
    }

    fn attach_sysv(&self) -> Option<Mapping> {
        let id = i32::try_from(self.inode).ok().filter(|_| ipc_namespace() == Some(self.device))?;
        // SAFETY: `shmctl` fills in plain data, and the kernel picks the address to attach at.
        unsafe {
            let mut status: libc::shmid_ds = std::mem::zeroed();
            if libc::shmctl(id, libc::IPC_STAT, &mut status) != 0 {
                return None;
            }
            let start = libc::syscall(libc::SYS_shmat, id, 0, 0);
            // The segment's pages may be huge, and then only its whole mapping can be unmapped.
            let mut end = None;
            let _ =
                maps::each_area_in(start as usize..(start as usize).wrapping_add(1), |area, _| {
                    end = Some(area.end);
                });
            let len = end.map_or(status.shm_segsz, |end| end - start as usize);
            (start != -1).then(|| Mapping::own(start as *mut u8, len))?.hidden().ok()
        }
    }

    /// The mapping, and where in it the record's first byte is.
    pub fn map(&self, segment: &Segment) -> Option<(Mapping, u64)> {
        let _uncancellable = signals::defer_cancellation();
        let (end, len) = (self.offset.checked_add(self.len)?, self.len as usize);
        match self.kind {
            IN_SEGMENT
                if self.offset >= segment.page_area().start && end <= segment.page_area().end =>
            {
                Some((Mapping::shared(segment.file(), self.offset, len).ok()?, 0))
            }
            IN_FILE => Some((Mapping::shared(self.open_file()?, self.offset, len).ok()?, 0)),
            IN_SYSV => Some((
                self.attach_sysv().filter(|mapping| end <= mapping.size() as u64)?,
                self.offset,
            )),
            _ => None,
        }
    }
}

fn ipc_namespace() -> Option<u64> {
    softhca_os::namespace(c"/proc/thread-self/ns/ipc")
}

/// Shared memory that our regions may rest on.
pub struct Backing {
    /// Where it was mapped when it was made.
    pub range: Range<usize>,
    pub mode: AccessMode,
    /// Where peers find its record, and the record's checksum.
    pub reference: [u64; 2],
    pub record: BackingRecord,
    /// What keeps the memory, and frees it when dropped.
    _owner: Box<dyn Send + Sync>,
    _block: Block,
}

impl Backing {
    pub fn publish(
        heaps: &Heaps,
        start: usize,
        record: BackingRecord,
        mode: AccessMode,
        owner: impl Send + Sync + 'static,
    ) -> Result<Arc<Backing>> {
        let _block = heaps.main.allocate(size_of::<BackingEntry>())?;
        let checksum = heaps
            .segment
            .one::<BackingEntry>(_block.offset)?
            .write(&BackingRecord { serial: random(), ..record });
        let (range, reference) = (start..start + record.len as usize, [_block.offset, checksum.0]);
        Ok(Arc::new(Backing { range, mode, reference, record, _owner: Box::new(owner), _block }))
    }
}

/// A peer's backing, mapped here. One that cannot be mapped is remembered as an empty range.
pub(super) struct Attachment {
    pub checksum: Checksum,
    entry: Shared<BackingEntry>,
    pub range: Range<u64>,
    _mapping: Option<(Mapping, Share)>,
}

impl Attachment {
    pub fn new(
        segment: &Segment,
        offset: u64,
        checksum: Checksum,
        budget: &Quota,
    ) -> Option<Attachment> {
        let entry = segment.one::<BackingEntry>(offset).ok()?;
        let (_, record) = entry.read::<BackingRecord>().ok().filter(|read| read.0 == checksum)?;
        let mut range = 0..0;
        let _mapping = budget.take(MAX_ATTACHMENTS).ok().and_then(|share| {
            let (mapping, skip) = record.map(segment)?;
            let start = mapping.start() as u64 + skip;
            range = start..start + record.len;
            Some((mapping, share))
        });
        Some(Attachment { checksum, entry, range, _mapping })
    }

    pub fn is_current(&self) -> bool {
        self.entry.checksum() == self.checksum
    }
}

//! Ultra Ethernet's jobs. Each is a sealed memfd with its facts and its table of addresses, so a
//! descriptor is all that another process needs.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use softhca_os::descriptor::{Descriptor, off_stdio};
use softhca_os::{random, wait_until};
use softhca_shm::{Checksum, Missing, SeqLock, Shared};
use softhca_types::limits::MAX_ADDR_ENTRIES;
use softhca_types::{Address, JobId, Qpn, Result, VERSION, because, demand, plain};
use std::sync::Arc;
use std::time::Duration;

type Line = SeqLock<7>;
/// For another process to finish replacing an entry. After that it is taken to have died.
const PATIENCE: Duration = Duration::from_secs(1);
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

plain! {
    /// In the file's first line.
    struct JobFacts {
        version: u32,
        id: JobId,
        entries: u32,
        sgid_index: u32,
        node_guid: [u8; 8],
        /// The context that allocated it: its token, and its process.
        token: u64,
        process: u64,
    }

    /// Where an RU request goes.
    struct RuAddress { address: Address, name: Qpn }
}

pub struct JobTable {
    pub facts: JobFacts,
    lines: Shared<[Line]>,
    file: Descriptor,
}

fn size_for(entries: u32) -> u64 {
    (1 + u64::from(entries)) * size_of::<Line>() as u64
}

impl JobTable {
    pub fn create(facts: JobFacts) -> Result<JobTable> {
        let (flags, size) =
            (MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC, size_for(facts.entries));
        let file = Descriptor::new(fs::memfd_create("softhca-job", flags)?)?;
        fs::ftruncate(&file, size)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        let lines = Shared::<[Line]>::of_file(&file, 0..size)?;
        lines[0].write(&facts);
        Ok(JobTable { facts, lines, file })
    }

    pub fn import(fd: BorrowedFd) -> Result<JobTable> {
        let (size, wrong) = (fs::fstat(fd)?.st_size as u64, "the descriptor is not that of a job");
        let is_sealed = fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SEALS));
        let fits = (size_for(0)..=size_for(MAX_ADDR_ENTRIES)).contains(&size);
        demand!(is_sealed && fits, Errno::INVAL, "{wrong}")?;
        let lines = Shared::<[Line]>::of_file(fd, 0..size)?;
        let facts = lines[0].read::<JobFacts>().ok().map(|read| read.1);
        let facts = (facts.filter(|facts| size_for(facts.entries) == size))
            .ok_or_else(|| because!(Errno::INVAL, "{wrong}"))?;
        demand!(
            facts.version == VERSION,
            Errno::INVAL,
            "the job is of another release of softhca"
        )?;
        Ok(JobTable { facts, lines, file: Descriptor::new(fcntl_dupfd_cloexec(fd, 0)?)? })
    }

    pub fn export(&self) -> Result<OwnedFd> {
        demand!(!self.file.is_lost(), Errno::BADF, "the program has closed the job's descriptor")?;
        fcntl_dupfd_cloexec(&self.file, 0).and_then(off_stdio)
    }

    fn line(&self, index: u32) -> Result<&Line> {
        let (line, entries) = (self.lines.get(1 + index as usize), self.facts.entries);
        line.ok_or_else(|| {
            because!(Errno::INVAL, "index {index} is not below the table's {entries}")
        })
    }

    pub fn set(&self, index: u32, entry: Option<&RuAddress>) -> Result<()> {
        let line = self.line(index)?;
        wait_until(PATIENCE, || line.begin_change());
        entry.map_or_else(|| line.clear(), |entry| _ = line.write(entry));
        Ok(())
    }

    #[inline]
    pub fn get(&self, index: u32) -> Result<Option<RuAddress>> {
        let line = self.line(index)?;
        let mut read = line.read();
        if matches!(read, Err(Missing::Changing))
            && !wait_until(PATIENCE, || {
                read = line.read();
                !matches!(read, Err(Missing::Changing))
            })
        {
            line.clear_if(Checksum::WRITING);
        }
        Ok(read.ok().map(|read| read.1))
    }
}

/// A process's job keys, each with its PD.
#[derive(Default)]
pub struct JobKeys(Mutex<FxHashMap<u32, (u32, Arc<JobTable>)>>);

impl JobKeys {
    pub fn add(&self, pd: u32, job: Arc<JobTable>) -> u32 {
        let keys = &mut *self.0.lock();
        loop {
            let key = random() as u32;
            if key != 0 && !keys.contains_key(&key) {
                keys.insert(key, (pd, job));
                return key;
            }
        }
    }

    pub fn remove(&self, key: u32) {
        self.0.lock().remove(&key);
    }

    pub fn find(&self, pd: u32, key: u32) -> Option<Arc<JobTable>> {
        self.0.lock().get(&key).filter(|found| found.0 == pd).map(|found| found.1.clone())
    }
}

//! What a key or a QP allows.

use softhca_abi::*;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// `ibv_access_flags`, and from bit 16 on what kind of key it is.
#[derive(Clone, Copy, PartialEq, Eq, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Access(pub u32);

bitflags::bitflags! {
    impl Access: u32 {
        const LOCAL_WRITE = IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_WRITE = IBV_ACCESS_REMOTE_WRITE;
        const REMOTE_READ = IBV_ACCESS_REMOTE_READ;
        const REMOTE_ATOMIC = IBV_ACCESS_REMOTE_ATOMIC;
        const MW_BIND = IBV_ACCESS_MW_BIND;
        const ZERO_BASED = IBV_ACCESS_ZERO_BASED;
        const ON_DEMAND = IBV_ACCESS_ON_DEMAND;
        const HUGETLB = IBV_ACCESS_HUGETLB;
        const FLUSH_GLOBAL = IBV_ACCESS_FLUSH_GLOBAL;
        const FLUSH_PERSISTENT = IBV_ACCESS_FLUSH_PERSISTENT;
        /// Any region, as opposed to a window, may be read locally.
        const LOCAL_READ = 1 << 16;
        /// Reads give zeros and writes vanish.
        const NULL = 1 << 17;
        /// A type 2 window: tied to a QP, and open to invalidation.
        const TYPE_2 = 1 << 18;
        /// A region for the values of WRITEs with notify.
        const NOTIFY = 1 << 19;
        /// A region that is attached to an RU QP.
        const ATTACHED = 1 << 20;
        /// A region that admits only one job.
        const OF_JOB = 1 << 21;
    }
}

impl Access {
    /// The rights with which a request changes memory.
    pub const WRITES: Access =
        Access(Self::LOCAL_WRITE.0 | Self::REMOTE_WRITE.0 | Self::REMOTE_ATOMIC.0 | Self::NOTIFY.0);
}

impl std::fmt::Display for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let names: Vec<_> =
            self.iter_names().map(|(name, _)| format!("IBV_ACCESS_{name}")).collect();
        f.write_str(&names.join(" | "))
    }
}

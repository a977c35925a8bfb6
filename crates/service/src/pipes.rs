//! The writing ends of the pipes for events. Without one, a pipe would read as ended.

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::Result;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;

/// Has `epoll` report the loss of a pipe's last reader, among other events: see `is_unread`.
/// gVisor announces it only to those that wait for room.
pub fn watch(epoll: &OwnedFd, writing_end: &OwnedFd, token: u64) -> Result<()> {
    epoll::add(epoll, writing_end, EventData::new_u64(token), EventFlags::OUT | EventFlags::ET)
}

pub fn is_unread(&epoll::Event { flags, .. }: &epoll::Event) -> bool {
    flags.contains(EventFlags::ERR)
}

pub struct Pipes {
    /// Readable when a pipe may have lost its last reader.
    pub epoll: OwnedFd,
    held: BTreeMap<u64, OwnedFd>,
}

impl Pipes {
    pub fn new() -> Result<Pipes> {
        Ok(Pipes { epoll: epoll::create(CreateFlags::CLOEXEC)?, held: BTreeMap::new() })
    }

    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    pub fn hold(&mut self, pipe: OwnedFd) -> Result<()> {
        let token = pipe.as_raw_fd() as u64;
        watch(&self.epoll, &pipe, token)?;
        self.held.insert(token, pipe);
        Ok(())
    }

    pub fn release_unread(&mut self) {
        let mut events = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        for event in ready.into_iter().flat_map(|(ready, _)| &*ready).filter(|it| is_unread(it)) {
            // A forked child of the program may have a copy, which would keep it in the set.
            self.held.remove(&event.data.u64()).map(|pipe| epoll::delete(&self.epoll, pipe));
        }
    }
}

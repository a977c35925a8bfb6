//! The writing ends of the pipes for events. Without one, a pipe would read as ended.

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::Result;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;

pub struct Pipes {
    /// Readable when a pipe has lost its last reader.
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
        epoll::add(&self.epoll, &pipe, EventData::new_u64(token), EventFlags::ERR)?;
        self.held.insert(token, pipe);
        Ok(())
    }

    pub fn release_unread(&mut self) {
        let mut events = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()));
        for event in ready.into_iter().flat_map(|(ready, _)| ready) {
            // A forked child of the program may have a copy, which would keep it in the set.
            self.held.remove(&event.data.u64()).map(|pipe| epoll::delete(&self.epoll, pipe));
        }
    }
}

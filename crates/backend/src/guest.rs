//! The objects that a guest has made since it last reset the device, by their handles.

use crate::regions::Registrar;
use rustc_hash::FxHashMap;
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::Errno;
use slab::Slab;
use softhca_abi::*;
use softhca_device::{Ah, Context, Cq, Mr, Pd, Qp};
use softhca_os::event_pipe::{self, EventPipe};
use softhca_os::log::Log;
use softhca_types::limits::GID_TABLE_LEN;
use softhca_types::{Gid, Result, because};
use softhca_virtio::control::{Event, Refusal};
use std::collections::VecDeque;
use std::sync::Arc;
use zerocopy::{FromZeros, IntoBytes};

/// Beyond this many that the guest has not asked for, the oldest are dropped.
const MAX_EVENTS: usize = 1024;

/// One of the device's pipes for events, which the back end reads itself.
pub struct Pipe {
    pub reader: OwnedFd,
    pub end: EventPipe,
}

impl Pipe {
    pub fn new() -> Result<Pipe> {
        let (reader, _writer) = event_pipe::create()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok(Pipe { end: EventPipe::open(reader.as_raw_fd())?, reader })
    }
}

/// What lasts through resets.
pub struct Host {
    pub context: Arc<Context>,
    pub registrar: Registrar,
    pub async_events: Pipe,
    /// The channel of every CQ.
    pub completions: Pipe,
}

impl Host {
    pub fn log(&self) -> &Log {
        &self.context.hca.diagnostics().log
    }
}

pub struct GuestCq {
    pub handle: u32,
    pub cq: Arc<Cq>,
    /// If it is armed: whether for solicited completions only.
    pub armed: Option<bool>,
    /// Whether the guest had posted no buffers at the last look.
    pub is_starved: bool,
    /// The most that it has ever had posted.
    pub most_buffers: usize,
}

pub struct GuestQp {
    pub handle: u32,
    pub qp: Arc<Qp>,
    /// The index of its source GID in the guest's table.
    pub sgid_index: u8,
    /// How many send entries there were when this round began.
    pub due: u16,
}

pub struct GuestMr {
    pub mr: Mr,
    /// How long a page list MAP_MR_SG may give it.
    pub max_pages: u32,
    pub runs: usize,
}

pub struct Guest {
    pub host: Arc<Host>,
    pub qps: Vec<GuestQp>,
    pub cqs: Vec<GuestCq>,
    pub mrs: FxHashMap<u32, GuestMr>,
    /// Of all regions together.
    pub runs: usize,
    pub ahs: Slab<Ah>,
    pub pds: Slab<Arc<Pd>>,
    /// What ADD_GID and DEL_GID have put in place of the device's own entries.
    pub gids: [Option<Gid>; GID_TABLE_LEN],
    pub events: VecDeque<Event>,
    pub refusal: Refusal,
}

pub fn missing(noun: &str, handle: u32) -> Errno {
    because!(Errno::INVAL, "there is no {noun} with the handle {handle}")
}

pub fn is_of_cq(event: &Event) -> bool {
    event.kind == IBV_EVENT_CQ_ERR
}

pub fn is_of_qp(event: &Event) -> bool {
    (IBV_EVENT_QP_FATAL..=IBV_EVENT_SQ_DRAINED).contains(&event.kind)
}

impl Guest {
    pub fn new(host: Arc<Host>) -> Guest {
        let (qps, cqs, mrs, runs, ahs, pds, events) = Default::default();
        let (gids, refusal) = ([None; _], Refusal::new_zeroed());
        Guest { host, qps, cqs, mrs, runs, ahs, pds, gids, events, refusal }
    }

    pub fn pd(&self, pdn: u32) -> Result<&Arc<Pd>> {
        self.pds.get(pdn as usize).ok_or_else(|| missing("PD", pdn))
    }

    pub fn cq(&mut self, cqn: u32) -> Result<&mut GuestCq> {
        self.cqs.iter_mut().find(|cq| cq.handle == cqn).ok_or_else(|| missing("CQ", cqn))
    }

    pub fn qp(&mut self, qpn: u32) -> Result<&mut GuestQp> {
        self.qps.iter_mut().find(|qp| qp.handle == qpn).ok_or_else(|| missing("QP", qpn))
    }

    /// An entry of the guest's table. An empty one is zero.
    pub fn gid(&self, index: u8) -> Gid {
        let own = self.gids.get(usize::from(index)).copied().flatten();
        own.or_else(|| self.host.context.port.gid(index).ok()).unwrap_or_default()
    }

    pub fn index_in_device(&self, gid: Gid) -> Option<u8> {
        (0..GID_TABLE_LEN as u8).find(|&index| self.host.context.port.gid(index) == Ok(gid))
    }

    /// Makes an address's `sgid_index` one of the device's table.
    pub fn localise(&self, address: &mut ibv_ah_attr) -> Result<()> {
        if address.is_global != 0 {
            let index = address.grh.sgid_index;
            address.grh.sgid_index = (self.index_in_device(self.gid(index)))
                .ok_or_else(|| because!(Errno::INVAL, "the port has no GID at index {index}"))?;
        }
        Ok(())
    }

    /// Takes in the device's asynchronous events. An object's name in them is its handle.
    pub fn collect_events(&mut self) {
        let mut record = [0u32; 4];
        while rustix::io::read(&self.host.async_events.reader, record.as_mut_bytes()) == Ok(16) {
            if self.events.len() == MAX_EVENTS {
                self.events.pop_front();
            }
            self.events.push_back(Event { kind: record[2], handle: record[0] });
        }
    }

    /// When this returns, nobody touches the guest's memory.
    pub fn destroy_objects(&mut self) {
        self.qps.drain(..).for_each(|one| _ = one.qp.close(true));
        self.cqs.drain(..).for_each(|one| _ = one.cq.close());
        self.mrs.clear();
        self.collect_events();
        *self = Guest::new(self.host.clone());
    }
}

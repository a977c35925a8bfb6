//! Completion queues, with both polling APIs.

use super::domain::PdHandle;
use super::efadv::CQ_READERS;
use super::guard::{input, pointer, status};
use super::object::await_acks_in;
use super::object::{ContextHandle, VerbsObject, get};
use super::{driver, guard};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_control::efadv::efadv_cq;
use softhca_core::CqSettings;
use softhca_device::{Cq, CqAttributes};
use softhca_os::event_pipe::EventPipe;
use softhca_os::lock::Lock;
use softhca_os::{lock, wall_time};
use softhca_types::reason::only_bits;
use softhca_types::{Cqe, Key, Note, Result, demand, require};
use std::ffi::c_int;
use std::sync::Arc;

pub struct CqHandle {
    pub cq: Arc<Cq>,
    /// A virtio device's CQ, whose completions come through `cq`.
    pub feed: Option<softhca_driver::Cq>,
    /// The entry that the `read_` calls describe. Locked from `start_poll` to `end_poll`.
    current: Lock<(Cqe, Note)>,
    pub efadv: efadv_cq,
}

impl CqHandle {
    #[inline(always)]
    fn poll(&self, most: usize, take: impl FnMut(usize, &Cqe, &Note)) -> usize {
        if let Some(feed) = &self.feed {
            feed.feed();
        }
        self.cq.poll(most, take)
    }

    fn arm(&self, solicited_only: bool) {
        match &self.feed {
            Some(feed) => feed.arm(solicited_only),
            None => self.cq.arm(solicited_only),
        }
    }

    /// # Safety
    /// `start_poll` must have left an entry current.
    #[inline]
    pub unsafe fn current(&self) -> (&Cqe, Option<&Note>) {
        // SAFETY: the caller's thread then holds the lock.
        let (cqe, note) = unsafe { &*self.current.data_ptr() };
        (cqe, cqe.has_note().then_some(note))
    }
}

/// What the direct verbs add to a CQ.
#[derive(Default)]
pub struct Extras {
    pub notify: Option<(Arc<Key>, u32)>,
    pub notes: bool,
}

impl VerbsObject for CqHandle {
    type Public = ibv_cq;
    type Whole = ibv_cq_ex;
    const ENDING: (&str, Verb) = ("CQ", Verb::ibv_destroy_cq);

    fn close(&self, public: *mut ibv_cq, forced: bool) -> Result<()> {
        self.cq.close()?;
        self.feed.iter().for_each(|feed| feed.close());
        if forced {
            return Ok(());
        }
        // SAFETY: it is this CQ's struct.
        unsafe {
            self.cq
                .queue
                .settings
                .channel
                .iter()
                .try_for_each(|events| await_acks_in!(events, public, comp_events_completed))?;
            await_acks_in!(&self.cq.queue.settings.async_events, public, async_events_completed)
        }
    }
}

/// For a direct verb, which libibverbs takes no part in.
///
/// # Safety
/// C's pointers, and the context must be ours.
pub unsafe fn create_directly(
    context: *mut ibv_context,
    attr: &ibv_cq_init_attr_ex,
    extras: Extras,
) -> Result<*mut ibv_cq_ex> {
    // SAFETY: the caller's promise.
    unsafe {
        let init = driver::library((*context).device).init_cq;
        create(context, attr, extras)
            .inspect(|cq| init(cq.cast(), context, attr.channel, attr.cq_context))
    }
}

/// Makes a CQ, but leaves the `ibv_cq` fields that `verbs_init_cq` fills in.
unsafe fn create(
    context: *mut ibv_context,
    attr: &ibv_cq_init_attr_ex,
    Extras { notify, notes }: Extras,
) -> Result<*mut ibv_cq_ex> {
    const STAMPS: u64 = (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
        | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK) as u64;
    only_bits(
        "comp_mask",
        attr.comp_mask,
        IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
        Errno::INVAL,
    )?;
    let flags = if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { attr.flags } else { 0 };
    only_bits(
        "flags",
        flags,
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
        Errno::INVAL,
    )?;
    // SAFETY: C's pointers. libibverbs keeps a channel open while a CQ uses it.
    let (device, parent, channel) = unsafe {
        demand!(
            attr.channel.as_ref().is_none_or(|channel| channel.context == context),
            Errno::INVAL,
            "the channel belongs to another context"
        )?;
        let parent = (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0)
            .then(|| get::<PdHandle>(attr.parent_domain));
        (
            ContextHandle::of(context)?,
            parent.transpose()?,
            attr.channel.as_ref().map(|channel| EventPipe::open(channel.fd)).transpose()?,
        )
    };
    let stamps = if device.context.hca.model().is_efa() { 0 } else { STAMPS };
    only_bits(
        "wc_flags",
        attr.wc_flags,
        u64::from(IBV_WC_STANDARD_FLAGS) | stamps,
        Errno::OPNOTSUPP,
    )?;
    demand!(parent.is_none_or(|pd| pd.0.is_parent()), Errno::INVAL, "parent_domain is a plain PD")?;
    let single_threaded = flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        || parent.is_some_and(|pd| pd.0.is_single_threaded());
    let settings = CqAttributes {
        depth: attr.cqe,
        vector: attr.comp_vector,
        channel,
        timestamps: attr.wc_flags & STAMPS != 0,
        ignore_overrun: flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0,
        parent: parent.map(|pd| pd.0.clone()),
        notify,
        notes,
    };
    let cq = Cq::new(device.context.clone(), settings)?;
    let feed = device.driver.clone().map(|driver| softhca_driver::Cq::new(driver, &cq));
    let feed = feed.transpose().inspect_err(|_| _ = cq.close())?;
    // SAFETY: the program has promised, as ibv_create_cq_ex(3) says.
    let current = unsafe { lock::unless_single_threaded(single_threaded, Default::default()) };
    let public = device
        .adopt(extended(attr.cqe), CqHandle { cq: cq.clone(), feed, current, efadv: CQ_READERS });
    let CqSettings { channel, async_events, .. } = &cq.queue.settings;
    channel.iter().chain([async_events]).for_each(|events| events.name(public));
    Ok(public.cast())
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    cqe: u32,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_cq, || unsafe {
        create(
            context,
            &ibv_cq_init_attr_ex { cqe, channel, comp_vector, ..Default::default() },
            Extras::default(),
        )
    })
    .cast()
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *const ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_cq, || unsafe { create(context, input(attr)?, Extras::default()) })
}

pub unsafe extern "C" fn resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_resize_cq, || unsafe {
        get::<CqHandle>(cq)?.cq.resize(cqe as u32).map(|()| (*cq).cqe = cqe)
    })
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_req_notify_cq, || unsafe {
        get::<CqHandle>(cq).map(|handle| handle.arm(solicited_only != 0))
    })
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, entries: *mut ibv_wc) -> c_int {
    let store = |at: usize, completion: &Cqe, _: &Note| {
        let entry = ibv_wc {
            wr_id: completion.wr_id,
            status: completion.status.into(),
            opcode: completion.opcode.into(),
            vendor_err: completion.vendor_err.into(),
            byte_len: completion.byte_len,
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: completion.imm },
            qp_num: completion.qpn.0,
            src_qp: completion.source_qpn.0,
            wc_flags: completion.wc_flags(),
            pkey_index: completion.pkey_index.into(),
            slid: completion.slid,
            sl: completion.sl,
            dlid_path_bits: completion.path_bits(),
        };
        // SAFETY: C's pointers, and `at` is below `room`.
        unsafe { entries.add(at).write(entry) };
    };
    // SAFETY: C's pointers.
    let polled = guard::call(Verb::ibv_poll_cq, || unsafe {
        Ok(get::<CqHandle>(cq)?.poll(room.max(0) as usize, store))
    });
    polled.map_or_else(|errno| -errno, |count| count as c_int)
}

/// Makes the next entry current. Finding none is no failure, and leaves errno alone.
#[inline]
unsafe fn advance(
    cq: *mut ibv_cq_ex,
    handle: &CqHandle,
    (current, note): &mut (Cqe, Note),
) -> c_int {
    let keep = |_, completion: &Cqe, its: &Note| {
        *current = *completion;
        if completion.has_note() {
            *note = *its;
        }
    };
    if handle.poll(1, keep) == 0 {
        return libc::ENOENT;
    }
    // SAFETY: C's pointers.
    unsafe { ((*cq).wr_id, (*cq).status) = (current.wr_id, current.status.into()) };
    0
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: C's pointers.
    let started = guard::call(Verb::ibv_start_poll, || unsafe {
        require(attr.as_ref().is_none_or(|attr| attr.comp_mask == 0), Errno::INVAL)?;
        let handle = get::<CqHandle>(cq.cast())?;
        let mut current = handle.current.lock();
        let outcome = advance(cq, handle, &mut current);
        if outcome == 0 {
            std::mem::forget(current);
        }
        Ok(outcome)
    });
    started.unwrap_or_else(|errno| errno)
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: C's pointers, and `start_poll` has left `current` locked.
    let next = guard::run(|| unsafe {
        get::<CqHandle>(cq.cast())
            .map(|handle| advance(cq, handle, &mut *handle.current.data_ptr()))
    });
    next.unwrap_or_else(|errno| errno)
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: C's pointers, and `start_poll` has left `current` locked.
    let _ = guard::run(|| unsafe {
        get::<CqHandle>(cq.cast()).map(|handle| handle.current.force_unlock())
    });
}

fn extended(depth: u32) -> ibv_cq_ex {
    macro_rules! reader {
        ($type:ty, $read:expr) => {{
            unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
                let read: fn(&Cqe) -> $type = $read;
                // SAFETY: C's pointers, and `start_poll` has left `current` locked.
                unsafe { get::<CqHandle>(cq.cast()).map_or(0, |handle| read(handle.current().0)) }
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        cqe: depth as c_int,
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: reader!(u32, |entry| entry.opcode.into()),
        read_vendor_err: reader!(u32, |entry| entry.vendor_err.into()),
        read_byte_len: reader!(u32, |entry| entry.byte_len),
        read_imm_data: reader!(u32, |entry| entry.imm),
        read_qp_num: reader!(u32, |entry| entry.qpn.0),
        read_src_qp: reader!(u32, |entry| entry.source_qpn.0),
        read_wc_flags: reader!(u32, Cqe::wc_flags),
        read_slid: reader!(u32, |entry| entry.slid.into()),
        read_sl: reader!(u8, |entry| entry.sl),
        read_dlid_path_bits: reader!(u8, Cqe::path_bits),
        read_completion_ts: reader!(u64, |entry| entry.stamp),
        read_completion_wallclock_ns: reader!(u64, |entry| wall_time(entry.stamp)),
        ..Default::default()
    }
}

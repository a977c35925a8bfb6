//! Shared receive queues.

use super::cq::CqHandle;
use super::domain::{PdHandle, XrcdHandle};
use super::guard::{input, output, pointer, status};
use super::object::await_acks_in;
use super::object::{VerbsObject, get, get_with_device};
use rustix::io::Errno;
use softhca_abi::*;
use softhca_control::debug::Verb;
use softhca_device::Srq;
use softhca_types::{Result, because, demand};
use std::ffi::c_int;
use std::sync::Arc;

pub struct SrqHandle(pub Arc<Srq>);

impl VerbsObject for SrqHandle {
    type Public = ibv_srq;
    type Whole = ibv_srq;
    const ENDING: (&str, Verb) = ("SRQ", Verb::ibv_destroy_srq);

    fn close(&self, public: *mut ibv_srq, forced: bool) -> Result<()> {
        self.0.close()?;
        if forced {
            return Ok(());
        }
        // SAFETY: it is this SRQ's struct.
        unsafe { await_acks_in!(&self.0.events, public, events_completed) }
    }
}

pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_srq, || unsafe {
        let ibv_srq_init_attr { srq_context, attr } = *input(attr)?;
        create(&ibv_srq_init_attr_ex {
            srq_context,
            attr,
            comp_mask: IBV_SRQ_INIT_ATTR_PD,
            pd,
            ..Default::default()
        })
    })
}

pub unsafe extern "C" fn create_srq_ex(
    _: *mut ibv_context,
    attr: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: C's pointers.
    pointer(Verb::ibv_create_srq, || unsafe { create(input(attr)?) })
}

unsafe fn create(attr: &ibv_srq_init_attr_ex) -> Result<*mut ibv_srq> {
    let given = |bits| attr.comp_mask & bits == bits;
    let kind = if given(IBV_SRQ_INIT_ATTR_TYPE) { attr.srq_type } else { IBV_SRQT_BASIC };
    demand!(
        attr.comp_mask < IBV_SRQ_INIT_ATTR_TM && kind != IBV_SRQT_TM,
        Errno::OPNOTSUPP,
        "there is no tag matching"
    )?;
    demand!(given(IBV_SRQ_INIT_ATTR_PD), Errno::INVAL, "it needs IBV_SRQ_INIT_ATTR_PD")?;
    // SAFETY: C's pointers. Zeroed mutexes and conditions are ready for use.
    unsafe {
        let xrc = match kind {
            IBV_SRQT_BASIC => None,
            IBV_SRQT_XRC if given(IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ) => Some((
                get::<XrcdHandle>(attr.xrcd)?.0.clone(),
                get::<CqHandle>(attr.cq)?.cq.clone(),
            )),
            _ => {
                return Err(because!(
                    Errno::INVAL,
                    "the type is unknown, or XRC without a domain and a CQ"
                ));
            }
        };
        let (pd, device) = get_with_device::<PdHandle>(attr.pd)?;
        let srq = Srq::new(pd.0.clone(), &attr.attr, xrc)?;
        let whole = ibv_srq {
            context: device.public,
            srq_context: attr.srq_context,
            pd: attr.pd,
            ..Default::default()
        };
        let public = device.adopt(whole, SrqHandle(srq.clone()));
        srq.events.name(public);
        Ok(public)
    }
}

pub unsafe extern "C" fn modify_srq(
    srq: *mut ibv_srq,
    attr: *const ibv_srq_attr,
    mask: u32,
) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_modify_srq, || unsafe { get::<SrqHandle>(srq)?.0.modify(input(attr)?, mask) })
}

pub unsafe extern "C" fn query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_query_srq, || unsafe {
        *output(attr)? = get::<SrqHandle>(srq)?.0.describe();
        Ok(())
    })
}

pub unsafe extern "C" fn get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: C's pointers.
    status(Verb::ibv_get_srq_num, || unsafe {
        *output(number)? = get::<SrqHandle>(srq)?.0.number().ok_or(Errno::OPNOTSUPP)?;
        Ok(())
    })
}

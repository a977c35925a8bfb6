//! The ABI of libefa's efadv.h. libefa refuses the devices of other providers, so the preload defines
//! its functions, and hands the calls on ours to the provider.

#![allow(non_camel_case_types)]

use core::ffi::{c_int, c_void};
use softhca_abi::*;

/// Calls `$with` on the list of functions. Each first argument is a context, or begins with one.
#[macro_export]
macro_rules! efadv_functions {
    ($with:ident) => {
        $with! {
            efadv_query_device(context: *mut ibv_context, attr: *mut efadv_device_attr, len: u32) -> c_int;
            efadv_get_max_sq_depth(context: *mut ibv_context, attr: *const efadv_sq_depth_attr, len: u32) -> c_int;
            efadv_get_max_rq_depth(context: *mut ibv_context, attr: *const efadv_rq_depth_attr, len: u32) -> c_int;
            efadv_query_ah(ah: *mut ibv_ah, attr: *mut efadv_ah_attr, len: u32) -> c_int;
            efadv_query_mr(mr: *mut ibv_mr, attr: *mut efadv_mr_attr, len: u32) -> c_int;
            efadv_create_driver_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr, kind: u32) -> *mut ibv_qp;
            efadv_create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex, efa: *const efadv_qp_init_attr, len: u32) -> *mut ibv_qp;
            efadv_qp_from_ibv_qp_ex(qp: *mut ibv_qp_ex) -> *mut efadv_qp;
            efadv_query_qp_wqs(qp: *mut ibv_qp, sq: *mut c_void, rq: *mut c_void, len: u32) -> c_int;
            efadv_create_cq(context: *mut ibv_context, attr: *const ibv_cq_init_attr_ex, efa: *const efadv_cq_init_attr, len: u32) -> *mut ibv_cq_ex;
            efadv_cq_from_ibv_cq_ex(cq: *mut ibv_cq_ex) -> *mut efadv_cq;
            efadv_query_cq(cq: *mut ibv_cq, attr: *mut c_void, len: u32) -> c_int;
            efadv_create_comp_cntr(context: *mut ibv_context, attr: *mut c_void, efa: *mut c_void, len: u32) -> *mut c_void;
        }
    };
}

macro_rules! table {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[repr(C)]
        pub struct Efadv {
            /// Whether the context is of one of our devices that stand for EFA.
            pub serves: unsafe extern "C" fn(*mut ibv_context) -> bool,
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }
    };
}
efadv_functions!(table);

softhca_types::plain! {
    struct efadv_device_attr {
        comp_mask: u64,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        inline_buf_size: u16,
        inline_buf_size_ex: u16,
        device_caps: u32,
        max_rdma_size: u32,
    }

    struct efadv_sq_depth_attr {
        comp_mask: u64,
        flags: u32,
        max_send_sge: u32,
        max_rdma_sge: u32,
        max_inline_data: u32,
    }

    struct efadv_rq_depth_attr { comp_mask: u64, max_recv_sge: u32, padding: u32 }

    struct efadv_ah_attr { comp_mask: u64, ahn: u16, reserved: [u8; 6] }

    struct efadv_mr_attr { comp_mask: u64, ic_id_validity: u16, ic_ids: [u16; 3] }

    struct efadv_qp_init_attr {
        comp_mask: u64,
        driver_qp_type: u32,
        flags: u16,
        sl: u8,
        reserved: u8,
        wr_flags: u64,
    }

    struct efadv_cq_init_attr { comp_mask: u64, wc_flags: u64, flags: u64, ext_mem_dmabuf: [u64; 4] }
}

#[repr(C)]
pub struct efadv_qp {
    pub comp_mask: u64,
    pub wr_set_processing_hints: extern "C" fn(*mut efadv_qp, u32),
}

#[repr(C)]
pub struct efadv_cq {
    pub comp_mask: u64,
    pub wc_read_sgid: unsafe extern "C" fn(*mut efadv_cq, *mut ibv_gid) -> c_int,
    pub wc_is_unsolicited: extern "C" fn(*mut efadv_cq) -> bool,
}

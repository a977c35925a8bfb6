//! The structs and constants of the Ultra Ethernet verbs. Their comments go into the C header.

#![allow(non_camel_case_types, dead_code, clippy::enum_variant_names)]

use super::types::softhcadv_qp_semantics;
use softhca_abi::*;
use std::ffi::{c_int, c_void};

/// Experimental: the reliable unconnected QPs of Ultra Ethernet. See softhca_ru(7).
/// In their structs a member counts if comp_mask has its bit or, with a
/// comp_mask of 0, if it is not 0.
pub const SOFTHCADV_QPT_RU: u32 = 11;

/// In a QP number: the QP takes the requests of any job.
pub const SOFTHCADV_QPN_ABSOLUTE: u32 = 0x8000_0000;

pub struct softhcadv_job;

#[repr(C)]
pub enum softhcadv_job_attr_mask {
    SOFTHCADV_JOB_ATTR_FLAGS = 1 << 0,
    SOFTHCADV_JOB_ATTR_ID = 1 << 1,
    SOFTHCADV_JOB_ATTR_MAX_ADDR_ENTRIES = 1 << 2,
    SOFTHCADV_JOB_ATTR_PORT_NUM = 1 << 3,
    SOFTHCADV_JOB_ATTR_SGID_INDEX = 1 << 4,
}

#[repr(C)]
pub struct softhcadv_job_attr {
    /// Use enum softhcadv_job_attr_mask.
    pub comp_mask: u32,
    /// Must be 0.
    pub flags: u32,
    /// It has 24 bits.
    pub id: u32,
    pub max_addr_entries: u32,
    pub port_num: u8,
    pub sgid_index: u8,
}

#[repr(C)]
pub struct softhcadv_ah_attr {
    pub ah_attr: ibv_ah_attr,
    pub remote_qpn: u32,
}

#[repr(C)]
pub struct softhcadv_job_key {
    pub pd: *mut ibv_pd,
    pub handle: u32,
    /// For softhcadv_wr_set_job_key().
    pub jkey: u32,
}

#[repr(C)]
pub enum softhcadv_qp_init_attr_mask {
    SOFTHCADV_QP_INIT_ATTR_JKEY = 1 << 0,
    SOFTHCADV_QP_INIT_ATTR_SRC_ID = 1 << 1,
    SOFTHCADV_QP_INIT_ATTR_SOURCE_QPN = 1 << 2,
    SOFTHCADV_QP_INIT_ATTR_QP_ATTR = 1 << 3,
    SOFTHCADV_QP_INIT_ATTR_QP_SEMANTICS = 1 << 4,
}

#[repr(C)]
pub struct softhcadv_qp_init_attr {
    /// Use enum softhcadv_qp_init_attr_mask.
    pub comp_mask: u64,
    pub job_key: *mut softhcadv_job_key,
    /// Shown to receivers, and checked by nobody.
    pub src_id: u32,
    pub source_qpn: u32,
    pub qp_attr: *mut ibv_qp_attr,
    pub qp_attr_mask: c_int,
    pub semantics: *mut softhcadv_qp_semantics,
}

#[repr(C)]
pub enum softhcadv_mr_init_attr_mask {
    SOFTHCADV_REG_MR_MASK_IOVA = 1 << 0,
    SOFTHCADV_REG_MR_MASK_JKEY = 1 << 1,
    SOFTHCADV_REG_MR_MASK_RKEY = 1 << 2,
    SOFTHCADV_REG_MR_MASK_PARENT = 1 << 3,
}

#[repr(C)]
pub struct softhcadv_mr_init_attr {
    /// Use enum softhcadv_mr_init_attr_mask.
    pub comp_mask: u64,
    pub addr: *mut c_void,
    pub length: usize,
    pub iova: u64,
    pub access: c_int,
    pub job_key: *mut softhcadv_job_key,
    pub rkey: u64,
    pub parent: *mut ibv_mr,
}

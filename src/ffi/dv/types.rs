//! The structs and constants of the direct verbs. Their comments go into the C header.

#![allow(non_camel_case_types, dead_code, clippy::enum_variant_names)]

#[repr(C)]
pub enum softhcadv_context_mask {
    SOFTHCADV_CONTEXT_MASK_NOTIFY = 1 << 0,
    /// Heeded only in a mask that has no unknown bit.
    SOFTHCADV_CONTEXT_MASK_RU = 1 << 1,
}

#[repr(C)]
pub enum softhcadv_context_flags {
    SOFTHCADV_CONTEXT_FLAGS_WRITE_NOTIFY = 1 << 0,
    /// Registered private memory may be made shareable.
    SOFTHCADV_CONTEXT_FLAGS_ADOPTION = 1 << 1,
}

#[repr(C)]
pub enum softhcadv_ru_caps {
    SOFTHCADV_RU_CAP_RU = 1 << 0,
    SOFTHCADV_RU_CAP_IMM64 = 1 << 1,
    SOFTHCADV_RU_CAP_KEY64 = 1 << 2,
    SOFTHCADV_RU_CAP_USER_RKEY = 1 << 3,
    SOFTHCADV_RU_CAP_MR_UNRESTRICTED = 1 << 4,
    SOFTHCADV_RU_CAP_MR_JOB_RESTRICTED = 1 << 5,
    SOFTHCADV_RU_CAP_MR_QP_RESTRICTED = 1 << 6,
    SOFTHCADV_RU_CAP_MR_QP_JOB_RESTRICTED = 1 << 7,
}

#[repr(C)]
pub struct softhcadv_context {
    /// In: the optional fields that are wanted. Out: those that were filled.
    pub comp_mask: u64,
    /// Use enum softhcadv_context_flags. Always filled.
    pub flags: u64,
    /// These two come with SOFTHCADV_CONTEXT_MASK_NOTIFY.
    pub max_notify_regions: u32,
    pub max_notify_size: u32,
    /// These four come with SOFTHCADV_CONTEXT_MASK_RU. Use enum softhcadv_ru_caps.
    pub ru_caps: u32,
    pub max_job_ids: u32,
    pub max_job_keys: u32,
    pub max_addr_entries: u32,
}

#[repr(C)]
pub enum softhcadv_cq_init_attr_mask {
    SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS = 1 << 0,
}

#[repr(C)]
pub enum softhcadv_cq_create_flags {
    /// Needs a hardware scheduler, and is always refused.
    SOFTHCADV_CQ_CREATE_ENABLE_POE_MODE = 1 << 0,
    SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY = 1 << 1,
    /// Each of these enables one of the softhcadv_wc_read_ calls.
    SOFTHCADV_CQ_CREATE_WITH_IMM64 = 1 << 8,
    SOFTHCADV_CQ_CREATE_WITH_JOB_ID = 1 << 9,
    SOFTHCADV_CQ_CREATE_WITH_SRC_ID = 1 << 10,
}

/// The 64B modes round a notify's offset down to 64. DDR makes no difference.
#[repr(C)]
pub enum softhcadv_cq_notify_mode {
    SOFTHCADV_CQ_NOTIFY_MODE_64B_ALIGN,
    SOFTHCADV_CQ_NOTIFY_MODE_4B_ALIGN,
    SOFTHCADV_CQ_NOTIFY_MODE_DDR_64B_ALIGN,
    SOFTHCADV_CQ_NOTIFY_MODE_DDR_4B_ALIGN,
    /// The first value that is not a mode.
    SOFTHCADV_CQ_NOTIFY_MODE_GUARD,
}

#[repr(C)]
pub struct softhcadv_cq_init_attr {
    /// Use enum softhcadv_cq_init_attr_mask.
    pub comp_mask: u64,
    /// Use enum softhcadv_cq_create_flags.
    pub create_flags: u64,
    pub poe_channel: u8,
    /// Use enum softhcadv_cq_notify_mode.
    pub notify_mode: u8,
    /// From softhcadv_reg_notify().
    pub notify_idx: u16,
    /// Must be 0.
    pub reserved: u32,
}

#[repr(C)]
pub enum softhcadv_qp_semantics_mask {
    SOFTHCADV_QP_SEMANTICS_MASK_MSG_ORDER = 1 << 0,
    SOFTHCADV_QP_SEMANTICS_MASK_RAW = 1 << 1,
    SOFTHCADV_QP_SEMANTICS_MASK_WAR = 1 << 2,
    SOFTHCADV_QP_SEMANTICS_MASK_WAW = 1 << 3,
    SOFTHCADV_QP_SEMANTICS_MASK_PDU = 1 << 4,
    SOFTHCADV_QP_SEMANTICS_MASK_IMM = 1 << 5,
    SOFTHCADV_QP_SEMANTICS_MASK_USAGE = 1 << 6,
}

/// XAY: an X cannot pass a Y that was posted before it. R is a read, W a write
/// and S a send. Without a prefix, R and W cover both RDMA and atomics.
#[repr(C)]
pub enum softhcadv_qp_order {
    SOFTHCADV_QP_ORDER_ATOMIC_RAR = 1 << 0,
    SOFTHCADV_QP_ORDER_ATOMIC_RAW = 1 << 1,
    SOFTHCADV_QP_ORDER_ATOMIC_WAR = 1 << 2,
    SOFTHCADV_QP_ORDER_ATOMIC_WAW = 1 << 3,
    SOFTHCADV_QP_ORDER_RDMA_RAR = 1 << 4,
    SOFTHCADV_QP_ORDER_RDMA_RAW = 1 << 5,
    SOFTHCADV_QP_ORDER_RDMA_WAR = 1 << 6,
    SOFTHCADV_QP_ORDER_RDMA_WAW = 1 << 7,
    SOFTHCADV_QP_ORDER_RAS = 1 << 8,
    SOFTHCADV_QP_ORDER_SAR = 1 << 9,
    SOFTHCADV_QP_ORDER_SAS = 1 << 10,
    SOFTHCADV_QP_ORDER_SAW = 1 << 11,
    SOFTHCADV_QP_ORDER_WAS = 1 << 12,
    SOFTHCADV_QP_ORDER_RAR = 1 << 13,
    SOFTHCADV_QP_ORDER_RAW = 1 << 14,
    SOFTHCADV_QP_ORDER_WAR = 1 << 15,
    SOFTHCADV_QP_ORDER_WAW = 1 << 16,
}

#[repr(C)]
pub enum softhcadv_qp_usage {
    /// Immediate data consumes a receive.
    SOFTHCADV_QP_USAGE_IMM_DATA_RQ = 1 << 0,
}

#[repr(C)]
pub struct softhcadv_qp_semantics {
    /// Use enum softhcadv_qp_semantics_mask.
    pub comp_mask: u32,
    /// Use enum softhcadv_qp_order.
    pub msg_order: u32,
    /// The largest transfers for which target memory shows each order.
    pub max_rdma_raw_size: u32,
    pub max_rdma_war_size: u32,
    pub max_rdma_waw_size: u32,
    /// The port's active MTU, in bytes.
    pub max_pdu: u32,
    /// Use enum softhcadv_qp_usage.
    pub usage_flags: u32,
    /// In bits.
    pub imm_data_size: u8,
    pub reserved: [u8; 3],
}

const _: () = assert!(size_of::<softhcadv_context>() == 40);
const _: () = assert!(size_of::<softhcadv_cq_init_attr>() == 24);
const _: () = assert!(size_of::<softhcadv_qp_semantics>() == 32);

/*
 * The binary interface of softhcadv.h, which a released program depends on. Compiles as C and as
 * C++, and links only if the header gives the calls C linkage.
 */
#include <infiniband/softhcadv.h>

#include <assert.h>
#include <stddef.h>

#define IS(value, expected) static_assert((value) == (expected), #value " has changed")
#define FIELD(type, name, offset, size)          \
	IS(offsetof(struct type, name), offset); \
	IS(sizeof(((struct type *)0)->name), size)

IS(sizeof(struct softhcadv_context), 40);
FIELD(softhcadv_context, comp_mask, 0, 8);
FIELD(softhcadv_context, flags, 8, 8);
FIELD(softhcadv_context, max_notify_regions, 16, 4);
FIELD(softhcadv_context, max_notify_size, 20, 4);
FIELD(softhcadv_context, ru_caps, 24, 4);
FIELD(softhcadv_context, max_job_ids, 28, 4);
FIELD(softhcadv_context, max_job_keys, 32, 4);
FIELD(softhcadv_context, max_addr_entries, 36, 4);
IS(SOFTHCADV_CONTEXT_MASK_NOTIFY, 1);
IS(SOFTHCADV_CONTEXT_FLAGS_WRITE_NOTIFY, 1);
IS(SOFTHCADV_CONTEXT_FLAGS_ADOPTION, 2);

/* The layout and values of the hns provider. */
IS(sizeof(struct softhcadv_cq_init_attr), 24);
FIELD(softhcadv_cq_init_attr, comp_mask, 0, 8);
FIELD(softhcadv_cq_init_attr, create_flags, 8, 8);
FIELD(softhcadv_cq_init_attr, poe_channel, 16, 1);
FIELD(softhcadv_cq_init_attr, notify_mode, 17, 1);
FIELD(softhcadv_cq_init_attr, notify_idx, 18, 2);
FIELD(softhcadv_cq_init_attr, reserved, 20, 4);
IS(SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS, 1);
IS(SOFTHCADV_CQ_CREATE_ENABLE_POE_MODE, 1);
IS(SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY, 2);
IS(SOFTHCADV_CQ_NOTIFY_MODE_64B_ALIGN, 0);
IS(SOFTHCADV_CQ_NOTIFY_MODE_4B_ALIGN, 1);
IS(SOFTHCADV_CQ_NOTIFY_MODE_DDR_64B_ALIGN, 2);
IS(SOFTHCADV_CQ_NOTIFY_MODE_DDR_4B_ALIGN, 3);
IS(SOFTHCADV_CQ_NOTIFY_MODE_GUARD, 4);

/* The layout and values of the kernel's ABI. */
IS(sizeof(struct softhcadv_qp_semantics), 32);
FIELD(softhcadv_qp_semantics, comp_mask, 0, 4);
FIELD(softhcadv_qp_semantics, msg_order, 4, 4);
FIELD(softhcadv_qp_semantics, max_rdma_raw_size, 8, 4);
FIELD(softhcadv_qp_semantics, max_rdma_war_size, 12, 4);
FIELD(softhcadv_qp_semantics, max_rdma_waw_size, 16, 4);
FIELD(softhcadv_qp_semantics, max_pdu, 20, 4);
FIELD(softhcadv_qp_semantics, usage_flags, 24, 4);
FIELD(softhcadv_qp_semantics, imm_data_size, 28, 1);
FIELD(softhcadv_qp_semantics, reserved, 29, 3);
IS(SOFTHCADV_QP_SEMANTICS_MASK_MSG_ORDER, 1 << 0);
IS(SOFTHCADV_QP_SEMANTICS_MASK_RAW, 1 << 1);
IS(SOFTHCADV_QP_SEMANTICS_MASK_WAR, 1 << 2);
IS(SOFTHCADV_QP_SEMANTICS_MASK_WAW, 1 << 3);
IS(SOFTHCADV_QP_SEMANTICS_MASK_PDU, 1 << 4);
IS(SOFTHCADV_QP_SEMANTICS_MASK_IMM, 1 << 5);
IS(SOFTHCADV_QP_SEMANTICS_MASK_USAGE, 1 << 6);
IS(SOFTHCADV_QP_ORDER_ATOMIC_RAR, 1 << 0);
IS(SOFTHCADV_QP_ORDER_ATOMIC_RAW, 1 << 1);
IS(SOFTHCADV_QP_ORDER_ATOMIC_WAR, 1 << 2);
IS(SOFTHCADV_QP_ORDER_ATOMIC_WAW, 1 << 3);
IS(SOFTHCADV_QP_ORDER_RDMA_RAR, 1 << 4);
IS(SOFTHCADV_QP_ORDER_RDMA_RAW, 1 << 5);
IS(SOFTHCADV_QP_ORDER_RDMA_WAR, 1 << 6);
IS(SOFTHCADV_QP_ORDER_RDMA_WAW, 1 << 7);
IS(SOFTHCADV_QP_ORDER_RAS, 1 << 8);
IS(SOFTHCADV_QP_ORDER_SAR, 1 << 9);
IS(SOFTHCADV_QP_ORDER_SAS, 1 << 10);
IS(SOFTHCADV_QP_ORDER_SAW, 1 << 11);
IS(SOFTHCADV_QP_ORDER_WAS, 1 << 12);
IS(SOFTHCADV_QP_ORDER_RAR, 1 << 13);
IS(SOFTHCADV_QP_ORDER_RAW, 1 << 14);
IS(SOFTHCADV_QP_ORDER_WAR, 1 << 15);
IS(SOFTHCADV_QP_ORDER_WAW, 1 << 16);
IS(SOFTHCADV_QP_USAGE_IMM_DATA_RQ, 1);

IS(sizeof(struct softhcadv_job_attr), 20);
FIELD(softhcadv_job_attr, flags, 4, 4);
FIELD(softhcadv_job_attr, id, 8, 4);
FIELD(softhcadv_job_attr, max_addr_entries, 12, 4);
FIELD(softhcadv_job_attr, port_num, 16, 1);
FIELD(softhcadv_job_attr, sgid_index, 17, 1);

IS(sizeof(struct softhcadv_ah_attr), 40);
FIELD(softhcadv_ah_attr, remote_qpn, 32, 4);

IS(sizeof(struct softhcadv_job_key), 16);
FIELD(softhcadv_job_key, handle, 8, 4);
FIELD(softhcadv_job_key, jkey, 12, 4);

IS(sizeof(struct softhcadv_qp_init_attr), 48);
FIELD(softhcadv_qp_init_attr, job_key, 8, 8);
FIELD(softhcadv_qp_init_attr, src_id, 16, 4);
FIELD(softhcadv_qp_init_attr, source_qpn, 20, 4);
FIELD(softhcadv_qp_init_attr, qp_attr, 24, 8);
FIELD(softhcadv_qp_init_attr, qp_attr_mask, 32, 4);
FIELD(softhcadv_qp_init_attr, semantics, 40, 8);

IS(sizeof(struct softhcadv_mr_init_attr), 64);
FIELD(softhcadv_mr_init_attr, addr, 8, 8);
FIELD(softhcadv_mr_init_attr, length, 16, 8);
FIELD(softhcadv_mr_init_attr, iova, 24, 8);
FIELD(softhcadv_mr_init_attr, access, 32, 4);
FIELD(softhcadv_mr_init_attr, job_key, 40, 8);
FIELD(softhcadv_mr_init_attr, rkey, 48, 8);
FIELD(softhcadv_mr_init_attr, parent, 56, 8);

int main(void)
{
	return softhcadv_is_supported(NULL);
}

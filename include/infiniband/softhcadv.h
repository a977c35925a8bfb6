/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Direct verbs of softhca. Link with -lsofthca; softhca(7) has the overview.
 *
 * Calls return 0 or a positive errno. Constructors return NULL and set errno.
 * Another vendor's context gets EOPNOTSUPP.
 */

#ifndef __SOFTHCADV_H__
#define __SOFTHCADV_H__

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <infiniband/verbs.h>

enum softhcadv_context_mask {
	SOFTHCADV_CONTEXT_MASK_NOTIFY = 1 << 0,
};

enum softhcadv_context_flags {
	SOFTHCADV_CONTEXT_FLAGS_WRITE_NOTIFY = 1 << 0,
	/* Registered private memory may be made shareable. */
	SOFTHCADV_CONTEXT_FLAGS_ADOPTION = 1 << 1,
};

enum softhcadv_cq_init_attr_mask {
	SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS = 1 << 0,
};

enum softhcadv_cq_create_flags {
	/* Needs a hardware scheduler, and is always refused. */
	SOFTHCADV_CQ_CREATE_ENABLE_POE_MODE = 1 << 0,
	SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY = 1 << 1,
};

/* The 64B modes round a notify's offset down to 64. DDR makes no difference. */
enum softhcadv_cq_notify_mode {
	SOFTHCADV_CQ_NOTIFY_MODE_64B_ALIGN,
	SOFTHCADV_CQ_NOTIFY_MODE_4B_ALIGN,
	SOFTHCADV_CQ_NOTIFY_MODE_DDR_64B_ALIGN,
	SOFTHCADV_CQ_NOTIFY_MODE_DDR_4B_ALIGN,
	/* The first value that is not a mode. */
	SOFTHCADV_CQ_NOTIFY_MODE_GUARD,
};

enum softhcadv_qp_semantics_mask {
	SOFTHCADV_QP_SEMANTICS_MASK_MSG_ORDER = 1 << 0,
	SOFTHCADV_QP_SEMANTICS_MASK_RAW = 1 << 1,
	SOFTHCADV_QP_SEMANTICS_MASK_WAR = 1 << 2,
	SOFTHCADV_QP_SEMANTICS_MASK_WAW = 1 << 3,
	SOFTHCADV_QP_SEMANTICS_MASK_PDU = 1 << 4,
	SOFTHCADV_QP_SEMANTICS_MASK_IMM = 1 << 5,
	SOFTHCADV_QP_SEMANTICS_MASK_USAGE = 1 << 6,
};

/*
 * XAY: an X cannot pass a Y that was posted before it. R is a read, W a write
 * and S a send. Without a prefix, R and W cover both RDMA and atomics.
 */
enum softhcadv_qp_order {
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
};

enum softhcadv_qp_usage {
	/* Immediate data consumes a receive. */
	SOFTHCADV_QP_USAGE_IMM_DATA_RQ = 1 << 0,
};

struct softhcadv_context {
	/* In: the optional fields that are wanted. Out: those that were filled. */
	uint64_t comp_mask;
	/* Use enum softhcadv_context_flags. Always filled. */
	uint64_t flags;
	/* These two come with SOFTHCADV_CONTEXT_MASK_NOTIFY. */
	uint32_t max_notify_regions;
	uint32_t max_notify_size;
};

struct softhcadv_qp_semantics {
	/* Use enum softhcadv_qp_semantics_mask. */
	uint32_t comp_mask;
	/* Use enum softhcadv_qp_order. */
	uint32_t msg_order;
	/* The largest transfers for which target memory shows each order. */
	uint32_t max_rdma_raw_size;
	uint32_t max_rdma_war_size;
	uint32_t max_rdma_waw_size;
	/* The port's active MTU, in bytes. */
	uint32_t max_pdu;
	/* Use enum softhcadv_qp_usage. */
	uint32_t usage_flags;
	/* In bits. */
	uint8_t imm_data_size;
	uint8_t reserved[3];
};

struct softhcadv_cq_init_attr {
	/* Use enum softhcadv_cq_init_attr_mask. */
	uint64_t comp_mask;
	/* Use enum softhcadv_cq_create_flags. */
	uint64_t create_flags;
	uint8_t poe_channel;
	/* Use enum softhcadv_cq_notify_mode. */
	uint8_t notify_mode;
	/* From softhcadv_reg_notify(). */
	uint16_t notify_idx;
	/* Must be 0. */
	uint32_t reserved;
};

#ifdef __cplusplus
extern "C" {
#endif

/* Whether the other calls work on this device. */
bool softhcadv_is_supported(struct ibv_device *device);

int softhcadv_query_device(struct ibv_context *context,
			   struct softhcadv_context *attrs);

/* Pass sizeof(*semantics) as len. */
int softhcadv_query_qp_semantics(struct ibv_context *context,
				 enum ibv_qp_type type,
				 uint8_t port_num,
				 uint8_t sgid_index,
				 struct softhcadv_qp_semantics *semantics,
				 size_t len);

/* Registers memory for notify values: 1 byte to 16 MiB, aligned to 64. */
int softhcadv_reg_notify(struct ibv_context *context,
			 void *base,
			 size_t size,
			 uint16_t *notify_idx);

/* Gives EBUSY while a CQ uses the region. */
int softhcadv_dereg_notify(struct ibv_context *context, uint16_t notify_idx);

/* As ibv_create_cq_ex(). dv_attr may be NULL. */
struct ibv_cq_ex *softhcadv_create_cq_ex(struct ibv_context *context,
					 struct ibv_cq_init_attr_ex *attr,
					 struct softhcadv_cq_init_attr *dv_attr);

/*
 * A builder, like ibv_wr_rdma_write(). Once the payload is in place, value is
 * stored as 32 bits at offset in the notify region of the responder's receive CQ.
 */
void softhcadv_wr_write_notify(struct ibv_qp_ex *qp,
			       uint32_t rkey,
			       uint64_t remote_addr,
			       uint32_t offset,
			       uint8_t value);

/* Zeroed, page-aligned memory that peers on this host always reach at full speed. */
void *softhcadv_alloc(struct ibv_context *context,
		      size_t size);

/* Gives EBUSY while the memory is registered. */
int softhcadv_free(struct ibv_context *context, void *addr);

#ifdef __cplusplus
}
#endif

#endif /* __SOFTHCADV_H__ */

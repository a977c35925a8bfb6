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

/*
 * Experimental: the reliable unconnected QPs of Ultra Ethernet. See softhca_ru(7).
 * In their structs a member counts if comp_mask has its bit or, with a
 * comp_mask of 0, if it is not 0.
 */
#define SOFTHCADV_QPT_RU 11

/* In a QP number: the QP takes the requests of any job. */
#define SOFTHCADV_QPN_ABSOLUTE 2147483648

enum softhcadv_context_mask {
	SOFTHCADV_CONTEXT_MASK_NOTIFY = 1 << 0,
	/* Heeded only in a mask that has no unknown bit. */
	SOFTHCADV_CONTEXT_MASK_RU = 1 << 1,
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
	/* Each of these enables one of the softhcadv_wc_read_ calls. */
	SOFTHCADV_CQ_CREATE_WITH_IMM64 = 1 << 8,
	SOFTHCADV_CQ_CREATE_WITH_JOB_ID = 1 << 9,
	SOFTHCADV_CQ_CREATE_WITH_SRC_ID = 1 << 10,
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

enum softhcadv_ru_caps {
	SOFTHCADV_RU_CAP_RU = 1 << 0,
	SOFTHCADV_RU_CAP_IMM64 = 1 << 1,
	SOFTHCADV_RU_CAP_KEY64 = 1 << 2,
	SOFTHCADV_RU_CAP_USER_RKEY = 1 << 3,
	SOFTHCADV_RU_CAP_MR_UNRESTRICTED = 1 << 4,
	SOFTHCADV_RU_CAP_MR_JOB_RESTRICTED = 1 << 5,
	SOFTHCADV_RU_CAP_MR_QP_RESTRICTED = 1 << 6,
	SOFTHCADV_RU_CAP_MR_QP_JOB_RESTRICTED = 1 << 7,
};

enum softhcadv_job_attr_mask {
	SOFTHCADV_JOB_ATTR_FLAGS = 1 << 0,
	SOFTHCADV_JOB_ATTR_ID = 1 << 1,
	SOFTHCADV_JOB_ATTR_MAX_ADDR_ENTRIES = 1 << 2,
	SOFTHCADV_JOB_ATTR_PORT_NUM = 1 << 3,
	SOFTHCADV_JOB_ATTR_SGID_INDEX = 1 << 4,
};

enum softhcadv_qp_init_attr_mask {
	SOFTHCADV_QP_INIT_ATTR_JKEY = 1 << 0,
	SOFTHCADV_QP_INIT_ATTR_SRC_ID = 1 << 1,
	SOFTHCADV_QP_INIT_ATTR_SOURCE_QPN = 1 << 2,
	SOFTHCADV_QP_INIT_ATTR_QP_ATTR = 1 << 3,
	SOFTHCADV_QP_INIT_ATTR_QP_SEMANTICS = 1 << 4,
};

enum softhcadv_mr_init_attr_mask {
	SOFTHCADV_REG_MR_MASK_IOVA = 1 << 0,
	SOFTHCADV_REG_MR_MASK_JKEY = 1 << 1,
	SOFTHCADV_REG_MR_MASK_RKEY = 1 << 2,
	SOFTHCADV_REG_MR_MASK_PARENT = 1 << 3,
};

struct softhcadv_job;

struct softhcadv_context {
	/* In: the optional fields that are wanted. Out: those that were filled. */
	uint64_t comp_mask;
	/* Use enum softhcadv_context_flags. Always filled. */
	uint64_t flags;
	/* These two come with SOFTHCADV_CONTEXT_MASK_NOTIFY. */
	uint32_t max_notify_regions;
	uint32_t max_notify_size;
	/* These four come with SOFTHCADV_CONTEXT_MASK_RU. Use enum softhcadv_ru_caps. */
	uint32_t ru_caps;
	uint32_t max_job_ids;
	uint32_t max_job_keys;
	uint32_t max_addr_entries;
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

struct softhcadv_job_attr {
	/* Use enum softhcadv_job_attr_mask. */
	uint32_t comp_mask;
	/* Must be 0. */
	uint32_t flags;
	/* It has 24 bits. */
	uint32_t id;
	uint32_t max_addr_entries;
	uint8_t port_num;
	uint8_t sgid_index;
};

struct softhcadv_ah_attr {
	struct ibv_ah_attr ah_attr;
	uint32_t remote_qpn;
};

struct softhcadv_job_key {
	struct ibv_pd *pd;
	uint32_t handle;
	/* For softhcadv_wr_set_job_key(). */
	uint32_t jkey;
};

struct softhcadv_qp_init_attr {
	/* Use enum softhcadv_qp_init_attr_mask. */
	uint64_t comp_mask;
	struct softhcadv_job_key *job_key;
	/* Shown to receivers, and checked by nobody. */
	uint32_t src_id;
	uint32_t source_qpn;
	struct ibv_qp_attr *qp_attr;
	int qp_attr_mask;
	struct softhcadv_qp_semantics *semantics;
};

struct softhcadv_mr_init_attr {
	/* Use enum softhcadv_mr_init_attr_mask. */
	uint64_t comp_mask;
	void *addr;
	size_t length;
	uint64_t iova;
	int access;
	struct softhcadv_job_key *job_key;
	uint64_t rkey;
	struct ibv_mr *parent;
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

struct softhcadv_job *softhcadv_alloc_job(struct ibv_context *context,
					  const struct softhcadv_job_attr *attr);

/* Gives EBUSY while a key that was made through this handle exists. */
int softhcadv_dealloc_job(struct softhcadv_job *job);

/* Fills in every member. */
int softhcadv_query_job(struct softhcadv_job *job,
			struct softhcadv_job_attr *attr);

/* The descriptor is the caller's to close, and has FD_CLOEXEC. */
int softhcadv_export_job(struct softhcadv_job *job, int *fd);

/* The descriptor stays the caller's. */
struct softhcadv_job *softhcadv_import_job(struct ibv_context *context, int fd);

/* Replaces what was there, for every process that has the job. */
int softhcadv_insert_addr(struct softhcadv_job *job,
			  const struct softhcadv_ah_attr *attr,
			  uint32_t index);

int softhcadv_remove_addr(struct softhcadv_job *job, uint32_t index);

/* Gives ENOENT for an empty entry. */
int softhcadv_query_addr(struct softhcadv_job *job,
			 uint32_t index,
			 struct softhcadv_ah_attr *attr);

struct softhcadv_job_key *softhcadv_create_jkey(struct ibv_pd *pd,
						struct softhcadv_job *job);

/* Gives EBUSY while a QP or a region has it. */
int softhcadv_destroy_jkey(struct softhcadv_job_key *key);

/* A handle that also names the peer's QP. ibv_destroy_ah() ends it. */
struct ibv_ah *softhcadv_create_ah(struct ibv_pd *pd,
				   const struct softhcadv_ah_attr *attr);

/* Makes an RU QP, in RTS. attr->qp_type is SOFTHCADV_QPT_RU or IBV_QPT_DRIVER. */
struct ibv_qp *softhcadv_create_qp(struct ibv_context *context,
				   struct ibv_qp_init_attr_ex *attr,
				   const struct softhcadv_qp_init_attr *dv_attr);

/* ibv_dereg_mr() ends it. It cannot be registered again. */
struct ibv_mr *softhcadv_reg_mr(struct ibv_pd *pd,
				const struct softhcadv_mr_init_attr *attr);

/* Works for any region. Either pointer may be NULL. */
int softhcadv_query_mr_keys(struct ibv_mr *mr,
			    uint64_t *lkey64,
			    uint64_t *rkey64);

/* From now on peers reach the region only through this QP. */
int softhcadv_attach_mr(struct ibv_qp *qp, struct ibv_mr *mr);

int softhcadv_detach_mr(struct ibv_qp *qp, struct ibv_mr *mr);

/* Names a request's peer. With a NULL ah, that is entry index of its job's table. */
void softhcadv_wr_set_ru_addr(struct ibv_qp_ex *qp,
			      struct ibv_ah *ah,
			      uint32_t index);

/* Makes a request one of another job than its QP's. */
void softhcadv_wr_set_job_key(struct ibv_qp_ex *qp, uint32_t jkey);

/* imm_data is in network order. */
void softhcadv_wr_send_imm64(struct ibv_qp_ex *qp, uint64_t imm_data);

void softhcadv_wr_rdma_read64(struct ibv_qp_ex *qp,
			      uint64_t rkey,
			      uint64_t remote_addr);

void softhcadv_wr_rdma_write64(struct ibv_qp_ex *qp,
			       uint64_t rkey,
			       uint64_t remote_addr);

void softhcadv_wr_rdma_write64_imm64(struct ibv_qp_ex *qp,
				     uint64_t rkey,
				     uint64_t remote_addr,
				     uint64_t imm_data);

/* In network order. A sender's 32 bits are the lower half. */
uint64_t softhcadv_wc_read_imm64_data(struct ibv_cq_ex *cq);

/* UINT32_MAX if the sender had no job. */
uint32_t softhcadv_wc_read_job_id(struct ibv_cq_ex *cq);

uint32_t softhcadv_wc_read_src_id(struct ibv_cq_ex *cq);

#ifdef __cplusplus
}
#endif

#endif /* __SOFTHCADV_H__ */

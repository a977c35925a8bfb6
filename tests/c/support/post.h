/* Posts work through ibv_post_send or, with extended_api, through the ibv_wr_* builders. */
#ifndef SUPPORT_POST_H
#define SUPPORT_POST_H

#include "endpoint.h"

/* The immediate data of make_wr()'s requests, as it appears in a completion. */
#define IMMEDIATE 0x0badcafe

/*
 * A signaled request with one SGE, aimed at `remote_offset` in the peer's buffer, or at its UD QP.
 * Change what the case needs, then post it.
 */
struct ibv_send_wr make_wr(const struct endpoint *ep, enum ibv_wr_opcode opcode, uint64_t wr_id,
			   struct ibv_sge *sge, size_t remote_offset);

/* Posts a list of requests as one batch. Returns 0 or an errno. */
int post_wr(struct ibv_qp *qp, struct ibv_send_wr *wr);

/* Adds one request to a batch that ibv_wr_start() has opened. */
void build_wr(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr);

/* Posts make_wr()'s request for the same range of both buffers. It must be accepted. */
void post_op(struct endpoint *ep, enum ibv_wr_opcode opcode, uint64_t wr_id, size_t offset,
	     size_t length);

/* Posts one receive. Returns 0 or an errno. */
int post_recv_list(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge *sges, int count);

/* Posts a receive for a range of the buffer. It must be accepted. */
void post_recv(struct endpoint *ep, uint64_t wr_id, size_t offset, size_t length);

bool is_atomic(enum ibv_wr_opcode opcode);

#endif

/* Describes work once, as an ibv_send_wr, and posts it through either API. */
#include "post.h"

#define MAX_INLINE_PIECES 64

bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

struct ibv_send_wr make_wr(const struct endpoint *ep, enum ibv_wr_opcode opcode, uint64_t wr_id,
			   struct ibv_sge *sge, size_t remote_offset)
{
	struct ibv_send_wr wr = {
		.wr_id = wr_id,
		.sg_list = sge,
		.num_sge = sge ? 1 : 0,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = IMMEDIATE,
	};

	if (ep->qp->qp_type == IBV_QPT_UD) {
		wr.wr.ud.ah = ep->ah;
		wr.wr.ud.remote_qpn = ep->remote.qpn;
		wr.wr.ud.remote_qkey = QKEY;
	} else if (is_atomic(opcode)) {
		wr.wr.atomic.remote_addr = ep->remote.addr + remote_offset;
		wr.wr.atomic.rkey = ep->remote.rkey;
	} else {
		wr.wr.rdma.remote_addr = ep->remote.addr + remote_offset;
		wr.wr.rdma.rkey = ep->remote.rkey;
	}
	return wr;
}

/* Returns whether the operation takes data. */
static bool build_operation(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	switch (wr->opcode) {
	case IBV_WR_SEND:
		ibv_wr_send(qp);
		return true;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, wr->imm_data);
		return true;
	case IBV_WR_SEND_WITH_INV:
		ibv_wr_send_inv(qp, wr->invalidate_rkey);
		return true;
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
		return true;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
		return true;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
		return true;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
				      wr->wr.atomic.compare_add, wr->wr.atomic.swap);
		return true;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
					wr->wr.atomic.compare_add);
		return true;
	case IBV_WR_LOCAL_INV:
		ibv_wr_local_inv(qp, wr->invalidate_rkey);
		return false;
	case IBV_WR_BIND_MW:
		ibv_wr_bind_mw(qp, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
		return false;
	default:
		FAIL("no builder for opcode %d", wr->opcode);
	}
}

static void build_inline_data(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	struct ibv_data_buf pieces[MAX_INLINE_PIECES];

	CHECK_LE(wr->num_sge, MAX_INLINE_PIECES);
	for (int i = 0; i < wr->num_sge; i++) {
		pieces[i].addr = (void *)(uintptr_t)wr->sg_list[i].addr;
		pieces[i].length = wr->sg_list[i].length;
	}
	if (wr->num_sge == 1)
		ibv_wr_set_inline_data(qp, pieces[0].addr, pieces[0].length);
	else
		ibv_wr_set_inline_data_list(qp, wr->num_sge, pieces);
}

void build_wr(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
	if (!build_operation(qp, wr))
		return;

	if (qp->qp_base.qp_type == IBV_QPT_UD)
		ibv_wr_set_ud_addr(qp, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
	if (qp->qp_base.qp_type == IBV_QPT_XRC_SEND)
		ibv_wr_set_xrc_srqn(qp, wr->qp_type.xrc.remote_srqn);

	if (wr->send_flags & IBV_SEND_INLINE)
		build_inline_data(qp, wr);
	else if (wr->num_sge == 1)
		ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
	else
		ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

int post_wr(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	struct ibv_send_wr *refused;
	struct ibv_qp_ex *builder;

	if (!extended_api)
		return ibv_post_send(qp, wr, &refused);

	builder = MUST(ibv_qp_to_qp_ex(qp));
	ibv_wr_start(builder);
	for (; wr; wr = wr->next)
		build_wr(builder, wr);
	return ibv_wr_complete(builder);
}

void post_op(struct endpoint *ep, enum ibv_wr_opcode opcode, uint64_t wr_id, size_t offset,
	     size_t length)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, offset, length);
	struct ibv_send_wr wr = make_wr(ep, opcode, wr_id, &sge, offset);

	CHECK_OK(post_wr(ep->qp, &wr));
}

int post_recv_list(struct ibv_qp *qp, uint64_t wr_id, struct ibv_sge *sges, int count)
{
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = sges, .num_sge = count }, *refused;

	return ibv_post_recv(qp, &wr, &refused);
}

void post_recv(struct endpoint *ep, uint64_t wr_id, size_t offset, size_t length)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, offset, length);

	CHECK_OK(post_recv_list(ep->qp, wr_id, &sge, 1));
}

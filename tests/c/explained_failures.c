/* Bugs that end in an error completion. The harness reads the explanations. */
#include <fcntl.h>
#include <sys/mman.h>

#include "support/srq.h"
#include "twins.h"

MODES(elsewhere);

#define IMPATIENT OPTIONS(.timeout = BUG ? 10 : usual_timeout(), .retry_cnt = 1)

/* The initiator posts `wr` and a second request, whose flush needs no explanation. */
static void attempt(struct endpoint *ep, struct ibv_send_wr *wr, enum ibv_wc_status status)
{
	if (ep->initiator) {
		CHECK_OK(post_wr(ep->qp, wr));
		EXPECT_IF_BUG(ep->send_cq, wr->wr_id, status);
		if (BUG) {
			post_op(ep, IBV_WR_SEND, 8, 0, 8);
			EXPECT_WC(ep->send_cq, 8, IBV_WC_WR_FLUSH_ERR);
		}
	}
}

static void attempt_op(struct endpoint *ep, enum ibv_wr_opcode opcode, size_t offset,
		       enum ibv_wc_status status)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, opcode, 7, &sge, offset);

	peer_sync(ep->peer);
	attempt(ep, &wr, status);
	peer_sync(ep->peer);
}

/* The initiator will use another region on the same buffer. */
static struct ibv_mr *offer(struct endpoint *ep, struct ibv_pd *pd, int access)
{
	struct ibv_mr *mr = MUST(ibv_reg_mr(pd, ep->buffer.data, ep->buffer.size, access));

	ep->remote.rkey = peer_swap(ep->peer, mr->rkey);
	return mr;
}

TEST(write_past_the_end)
{
	struct endpoint *ep = connect_pair(OPTIONS(.size = MIB));

	attempt_op(ep, IBV_WR_RDMA_WRITE, MIB - 8 + BUG, IBV_WC_REM_ACCESS_ERR);
}

TEST(read_before_the_start)
{
	attempt_op(connect_pair(OPTIONS()), IBV_WR_RDMA_READ, BUG ? -16 : 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(deregistered_rkey)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_mr *mr = offer(ep, ep->pd, ACCESS_ALL);

	if (BUG)
		CHECK_OK(ibv_dereg_mr(mr));
	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(rkey_of_another_domain)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	offer(ep, BUG ? MUST(ibv_alloc_pd(ep->context)) : ep->pd, ACCESS_ALL);
	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(region_without_the_right)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	offer(ep, ep->pd, BUG ? IBV_ACCESS_LOCAL_WRITE : ACCESS_ALL);
	attempt_op(ep, IBV_WR_RDMA_READ, 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(own_key_as_rkey)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	if (BUG)
		ep->remote.rkey = ep->buffer.mr->rkey;
	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(qp_without_the_right)
{
	struct endpoint *ep = connect_pair(OPTIONS(.qp_access = BUG ? 0 : ACCESS_REMOTE));

	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_REM_INV_REQ_ERR);
}

TEST(misaligned_atomic)
{
	attempt_op(connect_pair(OPTIONS()), IBV_WR_ATOMIC_FETCH_AND_ADD, BUG ? 4 : 8,
		   IBV_WC_REM_INV_REQ_ERR);
}

TEST(second_element_too_long)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_sge sges[] = { buffer_sge(&ep->buffer, 0, 8),
				  buffer_sge(&ep->buffer, ep->buffer.size - 8, 8) };
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 7, sges, 0);

	wr.num_sge = 2;
	sges[1].length += BUG ? 3 : 0;
	attempt(ep, &wr, IBV_WC_LOC_PROT_ERR);
}

TEST(missing_lkey)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 7, &sge, 0);

	sge.lkey = BUG ? 0 : sge.lkey;
	attempt(ep, &wr, IBV_WC_LOC_PROT_ERR);
}

TEST(window_beyond_its_region)
{
	struct endpoint *ep = connect_pair(OPTIONS(.mr_access = ACCESS_ALL | IBV_ACCESS_MW_BIND));
	struct ibv_mw *mw = MUST(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_2));
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_BIND_MW, 7, NULL, 0);

	wr.bind_mw.mw = mw;
	wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){ ep->buffer.mr, (uintptr_t)ep->buffer.data,
							  ep->buffer.size + BUG, ACCESS_REMOTE };
	attempt(ep, &wr, IBV_WC_MW_BIND_ERR);
}

TEST(no_receive)
{
	struct endpoint *ep = connect_pair(OPTIONS(.rnr_retry = 3));

	if (!BUG)
		post_recv(ep, 1, 0, 8);
	attempt_op(ep, IBV_WR_SEND, 0, IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST(short_receive)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	if (!ep->initiator) {
		post_recv(ep, 1, 0, 8 - BUG);
		post_recv(ep, 2, 0, 8);
	}
	attempt_op(ep, IBV_WR_SEND, 0, IBV_WC_REM_INV_REQ_ERR);
	if (!ep->initiator)
		EXPECT_IF_BUG(ep->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
}

/* The sender's silence must not cost the receiver its reason. */
TEST(short_receive_of_a_quiet_sender)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep;

	if (peer->is_child)
		CHECK_OK(setenv("SOFTHCA_LOG", "off", 1));
	ep = endpoint_open(OPTIONS());
	endpoint_connect(ep, peer);
	post_recv(ep, 1, 0, 8 - BUG);
	attempt_op(ep, IBV_WR_SEND, 0, IBV_WC_REM_INV_REQ_ERR);
	if (!ep->initiator)
		EXPECT_IF_BUG(ep->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
}

TEST(read_only_receive)
{
	struct endpoint *ep = connect_pair(OPTIONS(.mr_access = BUG ? 0 : ACCESS_ALL));

	if (!ep->initiator)
		post_recv(ep, 1, 0, 8);
	attempt_op(ep, IBV_WR_SEND, 0, IBV_WC_REM_OP_ERR);
	if (!ep->initiator)
		EXPECT_IF_BUG(ep->recv_cq, 1, IBV_WC_LOC_PROT_ERR);
}

TEST(no_room_for_the_grh)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));

	post_recv(ep, 1, 0, BUG ? 8 : 8 + GRH_SIZE);
	peer_sync(ep->peer);
	if (ep->initiator)
		post_op(ep, IBV_WR_SEND, 7, 0, 8);
	else
		EXPECT_IF_BUG(ep->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
}

TEST(datagram_above_the_mtu)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 4096 + BUG);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 7, &sge, 0);

	attempt(ep, &wr, IBV_WC_LOC_LEN_ERR);
}

/* Its twin asks for the flush, and so needs no explanation. */
TEST(flushed_by_the_peers_bug)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	if (!ep->initiator)
		post_recv(ep, 1, 0, 8);
	attempt_op(ep, IBV_WR_RDMA_WRITE, BUG ? ep->buffer.size : 0, IBV_WC_REM_ACCESS_ERR);
	if (!BUG)
		move_qp(ep, IBV_QPS_ERR);
	if (!ep->initiator)
		EXPECT_WC(ep->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
}

TEST(peer_exited)
{
	struct endpoint *ep = connect_pair(IMPATIENT);
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 7, &sge, 0);

	if (BUG && ep->initiator)
		peer_kill(ep->peer);
	attempt(ep, &wr, IBV_WC_RETRY_EXC_ERR);
}

TEST(peer_in_init)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(IMPATIENT);

	exchange_addresses(ep, peer);
	if (BUG && !ep->initiator)
		move_qp(ep, IBV_QPS_INIT);
	else
		bring_up(ep);
	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_RETRY_EXC_ERR);
}

TEST(peer_destroyed)
{
	struct endpoint *ep = connect_pair(IMPATIENT);

	if (BUG && !ep->initiator)
		CHECK_OK(ibv_destroy_qp(ep->qp));
	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_RETRY_EXC_ERR);
}

TEST(peer_connected_elsewhere)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(IMPATIENT);

	exchange_addresses(ep, peer);
	if (BUG && !ep->initiator)
		ep->remote.qpn = ep->qp->qp_num;
	bring_up(ep);
	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_RETRY_EXC_ERR);
}

TEST(two_limited_members)
{
	attempt_op(connect_pair(OPTIONS(.timeout = BUG ? 10 : usual_timeout(), .pkey_index = BUG)),
		   IBV_WR_RDMA_WRITE, 0, IBV_WC_RETRY_EXC_ERR);
}

/* Only packets have sequence numbers. */
TEST(wrong_psn)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(IMPATIENT);

	exchange_addresses(ep, peer);
	ep->remote.psn -= BUG ? 100 : 0;
	bring_up(ep);
	attempt_op(ep, IBV_WR_RDMA_WRITE, 0, IBV_WC_RETRY_EXC_ERR);
}

TEST(cq_overrun)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(OPTIONS());

	CHECK_OK(ibv_resize_cq(ep->send_cq, BUG ? 2 : 3));
	endpoint_connect(ep, peer);
	for (int i = 0; ep->initiator && i < 3; i++)
		post_op(ep, IBV_WR_RDMA_WRITE, i, 0, 8);
	if (ep->initiator && BUG)
		EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_CQ_ERR);
}

/* The rest are explained only with --log=info. */

TEST(missing_attribute)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_qp_attr attr;
	int mask;

	ep->remote = endpoint_address(ep);
	move_qp(ep, IBV_QPS_INIT);
	mask = qp_attr_for(ep, IBV_QPS_RTR, &attr) & ~(BUG ? IBV_QP_MIN_RNR_TIMER : 0);
	CHECK_EQ(ibv_modify_qp(ep->qp, &attr, mask), BUG ? EINVAL : 0);
}

TEST(limit_passed)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_qp_init_attr_ex attr = qp_init_attr(ep);

	attr.cap.max_send_sge = 30 + BUG;
	CHECK_EQ(!ibv_create_qp_ex(ep->context, &attr), BUG);
}

TEST(send_queue_full)
{
	struct endpoint *ep = connect_pair(OPTIONS(.depth = 2));
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 7, &sge, 0);

	for (int i = 0; ep->initiator && i < 2 + BUG; i++)
		CHECK_EQ(post_wr(ep->qp, &wr), i < 2 ? 0 : ENOMEM);
}

TEST(unmapped_memory)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	void *page = mmap(NULL, 4096, BUG ? PROT_READ : PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK_EQ(!ibv_reg_mr(ep->pd, page, 4096, ACCESS_ALL), BUG);
}

TEST(cq_in_use)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	if (!BUG)
		CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_EQ(ibv_destroy_cq(ep->send_cq), BUG ? EBUSY : 0);
}

TEST(wrong_qkey)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 7, &sge, 0);

	post_recv(ep, 1, 0, 64);
	post_recv(ep, 2, 0, 64);
	peer_sync(ep->peer);
	if (ep->initiator) {
		wr.wr.ud.remote_qkey += BUG;
		CHECK_OK(post_wr(ep->qp, &wr));
		post_op(ep, IBV_WR_SEND, 8, 0, 8);
	} else {
		EXPECT_SUCCESS(ep->recv_cq, 1);
	}
}

TEST(datagram_for_the_dead)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));

	post_recv(ep, 1, 0, 64);
	peer_sync(ep->peer);
	if (BUG && ep->initiator)
		peer_kill(ep->peer);
	if (ep->initiator)
		post_op(ep, IBV_WR_SEND, 7, 0, 8);
}

TEST(datagram_between_limited_members)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD, .pkey_index = BUG));

	post_recv(ep, 1, 0, 64);
	peer_sync(ep->peer);
	if (ep->initiator)
		post_op(ep, IBV_WR_SEND, 7, 0, 8);
}

static void send_through(struct endpoint *ep, void *handle)
{
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 7, &(struct ibv_sge){}, 0);

	wr.wr.ud.ah = BUG ? handle : ep->ah;
	if (ep->initiator)
		CHECK_EQ(post_wr(ep->qp, &wr), BUG ? EINVAL : 0);
}

TEST(corrupt_address_handle)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));

	post_recv(ep, 1, 0, 64);
	post_recv(ep, 2, 0, 64);
	peer_sync(ep->peer);
	send_through(ep, ep->buffer.data);
	send_through(ep, MUST(calloc(1, KIB)));
}

TEST(opening_a_qp_that_is_not_there)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.type = IBV_QPT_XRC_SEND));
	struct ibv_xrcd *xrcd = MUST(open_domain(ep->context, NULL, O_CREAT));
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.xrcd = xrcd,
		.qp_type = IBV_QPT_XRC_RECV,
	};
	uint32_t qpn = endpoint_in_domain(ep, xrcd)->qp->qp_num;
	/* In this process, in no process, and beyond 24 bits. */
	const uint32_t wrong_bits[] = { 1 << 8, 1 << 16, 1 << 24 };

	FOR_EACH(bit, wrong_bits) {
		attr.qp_num = qpn ^ (BUG ? *bit : 0);
		CHECK_EQ(!ibv_open_qp(ep->context, &attr), BUG);
	}
	attr.qp_num = qpn;
	attr.xrcd = BUG ? MUST(open_domain(ep->context, NULL, O_CREAT)) : xrcd;
	CHECK_EQ(!ibv_open_qp(ep->context, &attr), BUG);
}

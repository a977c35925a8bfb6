/* Each case expects the failures that the harness asks --fault for. */
#include "support/test.h"

MODES(elsewhere);

static void third_request_fails(enum ibv_qp_type type)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = type));

	for (int i = 1; !ep->initiator && i <= 4; i++)
		post_recv(ep, i, 0, 64);
	peer_sync(ep->peer);
	if (ep->initiator) {
		for (int i = 1; i <= 4; i++)
			post_op(ep, IBV_WR_SEND, i, 0, 8);
		EXPECT_SUCCESS(ep->send_cq, 1);
		EXPECT_SUCCESS(ep->send_cq, 2);
		EXPECT_WC(ep->send_cq, 3, IBV_WC_RETRY_EXC_ERR);
		EXPECT_WC(ep->send_cq, 4, IBV_WC_WR_FLUSH_ERR);
		CHECK_EQ(qp_state(ep->qp), type == IBV_QPT_RC ? IBV_QPS_ERR : IBV_QPS_SQE);
	}
	peer_sync(ep->peer);
	if (!ep->initiator) {
		EXPECT_SUCCESS(ep->recv_cq, 1);
		EXPECT_SUCCESS(ep->recv_cq, 2);
		EXPECT_NO_WC(ep->recv_cq);
	}
}

TEST_EACH_API(third_rc_request_fails)
{
	third_request_fails(IBV_QPT_RC);
}

TEST_EACH_API(third_datagram_fails)
{
	third_request_fails(IBV_QPT_UD);
}

/* A call that is made to fail does nothing, and the next works. */
TEST_EACH_API(chosen_calls_fail)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr;

	CHECK_REFUSED(ibv_reg_mr(ep->pd, ep->buffer.data, 8, 0), ENOMEM);
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(ep->pd, ep->buffer.data, 8, 0))));
	CHECK_REFUSED(ibv_create_comp_channel(ep->context), EMFILE);
	ep->remote = endpoint_address(ep);
	bring_up(ep);
	wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);
	CHECK_EQ(post_wr(ep->qp, &wr), EAGAIN);
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, 8);
	EXPECT_SUCCESS(ep->send_cq, 2);
	CHECK_EQ(ibv_destroy_qp(ep->qp), EIO);
	endpoint_close(ep);
}

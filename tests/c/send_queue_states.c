/* SQD and SQE: the send queue stops while the receive queue carries on. */
#include "support/remote.h"

MODES(each_mode, virtio);

#define LENGTH 100

static void drain(struct endpoint *ep, bool notify)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = notify };

	CHECK_OK(ibv_modify_qp(ep->qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
}

static void resume(struct endpoint *ep)
{
	CHECK_OK(ibv_modify_qp(ep->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS },
			       IBV_QP_STATE));
}

static bool is_draining(struct endpoint *ep)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(ep->qp, &attr, IBV_QP_STATE, &init));
	CHECK_EQ(attr.qp_state, IBV_QPS_SQD);
	return attr.sq_draining;
}

static uint64_t post_receive(struct endpoint *ep, const struct request *unused)
{
	post_recv(ep, 0, 0, ep->buffer.size);
	return 0;
}

static uint64_t received_length(struct endpoint *ep, const struct request *unused)
{
	return EXPECT_SUCCESS(ep->recv_cq, 0).byte_len - (ep->ah ? GRH_SIZE : 0);
}

static void check_still_receives(struct endpoint *ep, uint64_t id)
{
	REMOTE_SENDS(ep, LENGTH, id);
	EXPECT_SUCCESS(ep->recv_cq, id);
	CHECK_PATTERN(ep->buffer.data + (ep->ah ? GRH_SIZE : 0), LENGTH, id);
}

TEST_EACH_API(sqd_holds_sends_until_rts)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };

	FOR_EACH(type, types) {
		struct endpoint *ep = with_remote(OPTIONS(.type = *type));

		note("type %d", *type);
		drain(ep, true);
		CHECK(EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_SQ_DRAINED).element.qp == ep->qp);
		CHECK(!is_draining(ep));

		remote_call(ep, post_receive, NULL);
		post_op(ep, IBV_WR_SEND, 1, 0, LENGTH);
		post_recv(ep, 2, 0, KIB);
		check_still_receives(ep, 2);
		EXPECT_NO_WC(ep->send_cq);

		resume(ep);
		CHECK_EQ(remote_call(ep, received_length, NULL), LENGTH);
		EXPECT_SUCCESS(ep->send_cq, 1);
	}
}

TEST(sqd_finishes_what_has_started)
{
	struct endpoint *ep = with_remote(OPTIONS());

	/* This one is waiting for a receive. */
	post_op(ep, IBV_WR_SEND, 1, 0, LENGTH);
	drain(ep, true);
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, LENGTH);
	EXPECT_NO_ASYNC_EVENT(ep->context);
	CHECK(is_draining(ep));

	remote_call(ep, post_receive, NULL);
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_SQ_DRAINED);
	CHECK(!is_draining(ep));
	EXPECT_SUCCESS(ep->send_cq, 1);
	EXPECT_NO_WC(ep->send_cq);

	move_qp(ep, IBV_QPS_ERR);
	EXPECT_WC(ep->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
}

TEST(sqd_is_silent_unless_asked_and_takes_changes)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .rnr_retry = 0 };

	CHECK_EQ(ibv_modify_qp(ep->qp, &attr, IBV_QP_RNR_RETRY), EINVAL);
	drain(ep, false);
	EXPECT_NO_ASYNC_EVENT(ep->context);
	CHECK_OK(ibv_modify_qp(ep->qp, &attr, IBV_QP_STATE | IBV_QP_RNR_RETRY));
	resume(ep);
	post_op(ep, IBV_WR_SEND, 1, 0, LENGTH);
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST_EACH_API(sqe_flushes_sends_until_rts)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_UC, IBV_QPT_UD };

	FOR_EACH(type, types) {
		struct endpoint *ep = with_remote(OPTIONS(.type = *type));
		struct ibv_sge outside = buffer_sge(&ep->buffer, ep->buffer.size, 1);
		struct ibv_send_wr bad = make_wr(ep, IBV_WR_SEND, 1, &outside, 0);
		struct ibv_send_wr behind = make_wr(ep, IBV_WR_SEND, 2, NULL, 0);

		note("type %d", *type);
		remote_call(ep, post_receive, NULL);
		post_recv(ep, 10, 0, KIB);
		bad.next = &behind;
		CHECK_OK(post_wr(ep->qp, &bad));
		EXPECT_WC(ep->send_cq, 1, IBV_WC_LOC_PROT_ERR);
		EXPECT_WC(ep->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
		CHECK_EQ(qp_state(ep->qp), IBV_QPS_SQE);

		post_op(ep, IBV_WR_SEND, 3, 0, 1);
		EXPECT_WC(ep->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
		check_still_receives(ep, 10);

		resume(ep);
		post_op(ep, IBV_WR_SEND, 4, 0, LENGTH);
		EXPECT_SUCCESS(ep->send_cq, 4);
		CHECK_EQ(remote_call(ep, received_length, NULL), LENGTH);
	}
}

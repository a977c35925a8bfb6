/* Shared receive queues, fed by several processes. */
#include "support/remote.h"
#include "support/srq.h"

MODES(each_mode);

#define SLOT 256
#define SENDERS 3
#define BURST 500

struct receiver {
	struct endpoint *ep[SENDERS];
	struct ibv_srq *srq;
};

static struct receiver connect_senders(const struct options *options)
{
	struct peer *remotes[SENDERS];
	struct receiver receiver;
	struct endpoint *base;

	FOR_EACH(remote, remotes)
		*remote = remote_spawn(options);
	base = endpoint_open(options);
	receiver.srq = create_srq(base);
	for (int i = 0; i < SENDERS; i++) {
		receiver.ep[i] = endpoint_on_srq(base, receiver.srq);
		remote_connect(receiver.ep[i], remotes[i]);
	}
	return receiver;
}

static void post_slots(const struct receiver *receiver, int first, int count)
{
	for (int slot = first; slot < first + count; slot++)
		CHECK_OK(post_srq_recv(receiver->ep[0], receiver->srq, slot, slot * SLOT, SLOT));
}

/* A message from this endpoint's remote must land in this slot. */
static void deliver(struct endpoint *ep, int slot)
{
	size_t header = ep->qp->qp_type == IBV_QPT_UD ? GRH_SIZE : 0, length = 1 + slot * 37 % 200;
	struct ibv_wc wc;

	REMOTE_SENDS(ep, length, slot);
	wc = EXPECT_SUCCESS(ep->recv_cq, slot);
	CHECK_EQ(wc.qp_num, ep->qp->qp_num);
	CHECK_EQ(wc.byte_len, header + length);
	CHECK_PATTERN(ep->buffer.data + slot * SLOT + header, length, slot);
}

TEST_EACH_API(receives_are_taken_in_order)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };

	FOR_EACH(type, types) {
		struct receiver receiver = connect_senders(OPTIONS(.type = *type));

		note("type %d", *type);
		post_slots(&receiver, 0, 12);
		for (int slot = 0; slot < 12; slot++)
			deliver(receiver.ep[slot % SENDERS], slot);
	}
}

static uint64_t send_burst(struct endpoint *ep, const struct request *request)
{
	for (int i = 0; i < BURST; i++)
		CHECK_OK(perform(ep, REQUEST(IBV_WR_SEND, .length = 1 + i % SLOT,
					     .seed = request->seed + i)));
	return 0;
}

TEST(racing_senders_never_share_a_receive)
{
	struct receiver receiver = connect_senders(OPTIONS(.depth = 8));
	struct endpoint *base = receiver.ep[0];
	int received[SENDERS] = {};

	for (int i = 0; i < SENDERS; i++)
		remote_start(receiver.ep[i], send_burst, REQUEST(.seed = i * BURST));
	post_slots(&receiver, 0, 8);
	for (int total = 0; total < SENDERS * BURST; total++) {
		struct ibv_wc wc = WAIT_WC(base->recv_cq);
		int sender = 0;

		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		while (receiver.ep[sender]->qp->qp_num != wc.qp_num)
			CHECK(++sender < SENDERS);
		CHECK_EQ(wc.byte_len, 1 + received[sender] % SLOT);
		CHECK_PATTERN(base->buffer.data + wc.wr_id * SLOT, wc.byte_len,
			      sender * BURST + received[sender]++);
		post_slots(&receiver, wc.wr_id, 1);
	}
	FOR_EACH(ep, receiver.ep)
		CHECK_OK(remote_result(*ep));
	EXPECT_NO_WC(base->recv_cq);
}

TEST(empty_queue_is_not_ready)
{
	struct receiver receiver = connect_senders(OPTIONS(.rnr_retry = 1));

	REMOTE_GETS(IBV_WC_RNR_RETRY_EXC_ERR, receiver.ep[0], IBV_WR_SEND, .length = 8);
	post_slots(&receiver, 0, 1);
	deliver(receiver.ep[1], 0);
}

static struct ibv_srq_attr query(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;

	CHECK_OK(ibv_query_srq(srq, &attr));
	return attr;
}

static int arm(struct ibv_srq *srq, uint32_t limit)
{
	return ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = limit }, IBV_SRQ_LIMIT);
}

TEST(limit_event_comes_once_per_arming)
{
	static const int thresholds[] = { 7, 3 };
	struct receiver receiver = connect_senders(OPTIONS());
	struct ibv_context *context = receiver.srq->context;
	int slot = 0, posted = 10;

	post_slots(&receiver, 0, posted);
	FOR_EACH(limit, thresholds) {
		CHECK_OK(arm(receiver.srq, *limit));
		CHECK_EQ(query(receiver.srq).srq_limit, *limit);
		for (; posted - slot > *limit; slot++)
			deliver(receiver.ep[slot % SENDERS], slot);
		EXPECT_NO_ASYNC_EVENT(context);

		deliver(receiver.ep[0], slot++);
		CHECK(EXPECT_ASYNC_EVENT(context, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq ==
		      receiver.srq);
		CHECK_EQ(query(receiver.srq).srq_limit, 0);
		deliver(receiver.ep[1], slot++);
		EXPECT_NO_ASYNC_EVENT(context);
	}
}

static void expect_last_wqe(struct endpoint *ep)
{
	CHECK(EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == ep->qp);
}

TEST(qp_in_error_leaves_the_receives)
{
	struct receiver receiver = connect_senders(OPTIONS());
	struct endpoint *moved = receiver.ep[0], *failed = receiver.ep[1];

	post_slots(&receiver, 0, 2);
	move_qp(moved, IBV_QPS_ERR);
	expect_last_wqe(moved);
	move_qp(moved, IBV_QPS_ERR);
	EXPECT_NO_ASYNC_EVENT(moved->context);

	REMOTE_GETS(IBV_WC_REM_ACCESS_ERR, failed, IBV_WR_RDMA_WRITE, .length = 8);
	EXPECT_ASYNC_EVENT(failed->context, IBV_EVENT_QP_ACCESS_ERR);
	expect_last_wqe(failed);

	EXPECT_NO_WC(moved->recv_cq);
	deliver(receiver.ep[2], 0);
	remote_connect(moved, moved->peer);
	deliver(moved, 1);
}

TEST(overlong_message_costs_one_receive)
{
	struct receiver receiver = connect_senders(OPTIONS());
	struct endpoint *ep = receiver.ep[0];

	post_slots(&receiver, 0, 2);
	REMOTE_GETS(IBV_WC_REM_INV_REQ_ERR, ep, IBV_WR_SEND, .length = SLOT + 1);
	CHECK_EQ(EXPECT_WC(ep->recv_cq, 0, IBV_WC_LOC_LEN_ERR).qp_num, ep->qp->qp_num);
	CHECK_BLANK(ep->buffer.data + SLOT, SLOT);
	deliver(receiver.ep[1], 1);
}

/* Purged completions must give their slots back. */
TEST(destroyed_qp_frees_its_slots)
{
	struct receiver receiver = connect_senders(OPTIONS(.depth = 2));

	post_slots(&receiver, 0, 2);
	REMOTE_SENDS(receiver.ep[0], 8, 0);
	REMOTE_SENDS(receiver.ep[0], 8, 0);
	CHECK_OK(ibv_destroy_qp(receiver.ep[0]->qp));
	EXPECT_NO_WC(receiver.ep[1]->recv_cq);
	post_slots(&receiver, 2, 2);
	deliver(receiver.ep[1], 2);
}

TEST(misuse_is_refused, once)
{
	struct endpoint *base = endpoint_open(OPTIONS(.depth = 4, .max_sge = 1));
	struct ibv_srq *srq = create_srq(base);
	struct endpoint *ep = endpoint_on_srq(base, srq);
	struct ibv_sge sges[2] = { buffer_sge(&ep->buffer, 0, 1), buffer_sge(&ep->buffer, 1, 1) };
	struct ibv_recv_wr wide = { .sg_list = sges, .num_sge = 2 }, *refused;

	CHECK_EQ(query(srq).max_wr, 4);
	CHECK_EQ(query(srq).max_sge, 1);
	CHECK_EQ(arm(srq, 5), EINVAL);
	CHECK_EQ(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 8 }, IBV_SRQ_MAX_WR),
		 EINVAL);
	CHECK_EQ(ibv_post_srq_recv(srq, &wide, &refused), EINVAL);
	for (int i = 0; i < 4; i++)
		CHECK_OK(post_srq_recv(ep, srq, i, 0, 1));
	CHECK_EQ(post_srq_recv(ep, srq, 4, 0, 1), ENOMEM);

	move_qp(ep, IBV_QPS_INIT);
	CHECK_EQ(post_recv_list(ep->qp, 0, sges, 1), EINVAL);
	CHECK_EQ(ibv_destroy_srq(srq), EBUSY);
	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_srq(srq));
	endpoint_close(base);
}

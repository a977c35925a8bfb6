/* CQs that are resized, overrun, or purged of a QP's completions. */
#include "support/remote.h"
#include "support/srq.h"

MODES(each_mode);

#define SLOT 16
#define ENTRIES 4

/* Connects the remote to a new QP that completes everything on `cq`. */
static struct endpoint *completing_on(const struct endpoint *base, struct ibv_cq *cq,
				      struct peer *remote)
{
	struct endpoint like = *base, *ep;

	like.send_cq = like.recv_cq = cq;
	ep = endpoint_on_srq(&like, NULL);
	remote_connect(ep, remote);
	return ep;
}

static struct endpoint *with_small_cq(void)
{
	struct endpoint *base = with_remote(OPTIONS());

	return completing_on(base, create_cq(base, ENTRIES), base->peer);
}

/* Leaves receive completions with these ids in the CQ. */
static void receive(struct endpoint *ep, int first, int count)
{
	for (int id = first; id < first + count; id++) {
		post_recv(ep, id, id * SLOT, SLOT);
		REMOTE_SENDS(ep, SLOT, id);
	}
}

static void take(struct endpoint *ep, int first, int count)
{
	for (int id = first; id < first + count; id++) {
		EXPECT_SUCCESS(ep->recv_cq, id);
		CHECK_PATTERN(ep->buffer.data + id * SLOT, SLOT, id);
	}
}

TEST_EACH_API(resizing_keeps_entries_in_order)
{
	struct endpoint *ep = with_small_cq();
	struct ibv_cq *cq = ep->recv_cq;

	/* The entries wrap around the end of the ring. */
	receive(ep, 0, 3);
	take(ep, 0, 3);
	receive(ep, 3, ENTRIES);
	CHECK_OK(ibv_resize_cq(cq, 40));
	CHECK_EQ(cq->cqe, 40);
	receive(ep, 3 + ENTRIES, 40 - ENTRIES);
	take(ep, 3, 35);

	CHECK_EQ(ibv_resize_cq(cq, 4), EINVAL);
	CHECK_EQ(ibv_resize_cq(cq, 0), EINVAL);
	CHECK_EQ(cq->cqe, 40);
	CHECK_OK(ibv_resize_cq(cq, 5));
	take(ep, 38, 5);
	EXPECT_NO_WC(cq);
	EXPECT_NO_ASYNC_EVENT(ep->context);
}

static uint64_t send_numbered(struct endpoint *ep, const struct request *request)
{
	for (uint64_t id = 0; id < request->seed; id++)
		CHECK_OK(perform(ep, REQUEST(IBV_WR_SEND, .length = SLOT, .seed = id)));
	return 0;
}

TEST(resizing_under_traffic_loses_nothing)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int depth = ep->options.depth, batches = 50;

	remote_start(ep, send_numbered, REQUEST(.seed = batches * depth));
	for (int batch = 0; batch < batches; batch++) {
		for (int id = batch * depth; id < (batch + 1) * depth; id++) {
			post_recv(ep, id, id * SLOT, SLOT);
			if (id % 16 == 8)
				CHECK_OK(ibv_resize_cq(ep->recv_cq, depth << id / 16 % 5));
		}
		take(ep, batch * depth, depth);
	}
	CHECK_OK(remote_result(ep));
}

static void expect_overrun(struct endpoint *ep)
{
	CHECK(EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_CQ_ERR).element.cq == ep->recv_cq);
	CHECK(EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_QP_FATAL).element.qp == ep->qp);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
	EXPECT_NO_ASYNC_EVENT(ep->context);
	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_cq(ep->recv_cq));
}

static void write_signaled(struct endpoint *ep, int count)
{
	for (int id = 0; id < count; id++)
		post_op(ep, IBV_WR_RDMA_WRITE, id, 0, 8);
}

TEST(sends_overrun_the_cq, once, virtio)
{
	struct endpoint *ep = with_small_cq();

	write_signaled(ep, ENTRIES);
	EXPECT_NO_ASYNC_EVENT(ep->context);
	write_signaled(ep, 1);
	expect_overrun(ep);
}

TEST(receives_overrun_the_cq, each_mode, virtio)
{
	struct endpoint *ep = with_small_cq();

	receive(ep, 0, ENTRIES);
	EXPECT_NO_ASYNC_EVENT(ep->context);
	post_recv(ep, ENTRIES, 0, SLOT);
	remote_call(ep, perform, REQUEST(IBV_WR_SEND, .length = SLOT));
	expect_overrun(ep);
}

TEST(overrun_can_be_ignored, once)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = ENTRIES,
					    .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
					    .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN };
	struct endpoint *base = with_remote(OPTIONS());
	struct ibv_cq *cq = ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(base->context, &attr)));
	struct endpoint *ep = completing_on(base, cq, base->peer);
	struct ibv_wc wc;

	write_signaled(ep, 3 * ENTRIES);
	receive(ep, 0, 3 * ENTRIES);
	EXPECT_NO_ASYNC_EVENT(ep->context);
	while (poll_wc(cq, &wc))
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);

	receive(ep, 50, 1);
	take(ep, 50, 1);
}

static void check_purge(bool by_reset)
{
	struct peer *second = remote_spawn(OPTIONS());
	struct endpoint *base = with_remote(OPTIONS());
	struct endpoint *leaving = completing_on(base, base->recv_cq, base->peer);
	struct endpoint *staying = completing_on(base, base->recv_cq, second);

	for (int id = 0; id < 5; id++) {
		receive(leaving, 100 + id, 1);
		receive(staying, id, 1);
		write_signaled(leaving, 1);
	}
	post_recv(leaving, 200, 0, 0);
	if (by_reset)
		move_qp(leaving, IBV_QPS_RESET);
	else
		CHECK_OK(ibv_destroy_qp(leaving->qp));
	take(staying, 0, 5);
	EXPECT_NO_WC(base->recv_cq);
}

TEST_EACH_API(destroying_a_qp_purges_its_completions, each_mode, virtio)
{
	check_purge(false);
}

TEST(resetting_a_qp_purges_its_completions, once, virtio)
{
	check_purge(true);
}

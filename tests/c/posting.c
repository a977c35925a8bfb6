/* What a post accepts and refuses, queue capacity, batches and selective signalling. */
#include "support/test.h"

MODES(each_mode, virtio);

#define DEPTH 8

/* A request that was refused must leave no trace: the next one is the first to arrive. */
static void expect_nothing_was_posted(struct endpoint *ep)
{
	if (ep->initiator) {
		post_op(ep, IBV_WR_SEND, 99, 0, 0);
		EXPECT_SUCCESS(ep->send_cq, 99);
	} else {
		post_recv(ep, 99, 0, KIB);
		CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 99).byte_len, 0);
		CHECK_UNTOUCHED(&ep->buffer);
	}
}

static struct ibv_qp_cap granted(struct endpoint *ep)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(ep->qp, &attr, IBV_QP_CAP, &init));
	return init.cap;
}

TEST_EACH_API(inline_above_the_limit_is_refused)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	uint32_t limit = granted(ep).max_inline_data;
	const uint32_t lengths[][2] = {
		{ limit + 1, 0 }, { limit, 1 }, { 16, UINT32_MAX - 7 }, { 1u << 31, 1u << 31 },
	};

	FOR_EACH(pair, lengths) {
		struct ibv_sge sges[] = { buffer_sge(&ep->buffer, 0, (*pair)[0]),
					  buffer_sge(&ep->buffer, 0, (*pair)[1]) };
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 1, sges, 0);

		note("%u and %u bytes", (*pair)[0], (*pair)[1]);
		wr.num_sge = (*pair)[1] ? 2 : 1;
		wr.send_flags |= IBV_SEND_INLINE;
		CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);
	}
	expect_nothing_was_posted(ep);
}

TEST_EACH_API(too_many_sges_are_refused)
{
	struct endpoint *ep = connect_pair(OPTIONS(.max_sge = 2));
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8), sges[] = { sge, sge, sge };
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 1, sges, 0);

	wr.num_sge = ARRAY_SIZE(sges);
	CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);
	CHECK_EQ(post_recv_list(ep->qp, 2, sges, ARRAY_SIZE(sges)), EINVAL);
	CHECK_EQ(post_recv_list(ep->qp, 3, sges, -1), EINVAL);
	expect_nothing_was_posted(ep);
}

TEST(opcode_must_suit_the_qp_type, once, virtio)
{
	const struct {
		enum ibv_qp_type type;
		enum ibv_wr_opcode opcode;
	} wrong[] = {
		{ IBV_QPT_UC, IBV_WR_RDMA_READ },
		{ IBV_QPT_UC, IBV_WR_ATOMIC_CMP_AND_SWP },
		{ IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD },
		{ IBV_QPT_UD, IBV_WR_RDMA_WRITE },
		{ IBV_QPT_UD, IBV_WR_RDMA_WRITE_WITH_IMM },
		{ IBV_QPT_UD, IBV_WR_RDMA_READ },
		{ IBV_QPT_UD, IBV_WR_ATOMIC_FETCH_AND_ADD },
		{ IBV_QPT_RC, IBV_WR_TSO },
		{ IBV_QPT_RC, 200 },
	};

	FOR_EACH(row, wrong) {
		struct endpoint *ep = endpoint_open(OPTIONS(.type = row->type));
		struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
		struct ibv_send_wr wr;

		note("type %d, opcode %d", row->type, row->opcode);
		ep->remote = endpoint_address(ep);
		bring_up(ep);
		wr = make_wr(ep, row->opcode, 1, &sge, 0);
		CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);
		CHECK_EQ(qp_state(ep->qp), IBV_QPS_RTS);
		endpoint_close(ep);
	}
}

TEST(send_list_stops_at_the_first_refusal)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wrs[3], *refused = NULL;

	for (int i = 0; i < 3; i++) {
		wrs[i] = make_wr(ep, IBV_WR_RDMA_WRITE, i, &sge, 0);
		wrs[i].next = i < 2 ? &wrs[i + 1] : NULL;
	}
	wrs[1].num_sge = 1000;
	CHECK_EQ(ibv_post_send(ep->qp, wrs, &refused), EINVAL);
	CHECK(refused == &wrs[1]);
	EXPECT_SUCCESS(ep->send_cq, 0);
	EXPECT_NO_WC(ep->send_cq);
}

TEST(receive_list_stops_at_the_first_refusal, once, virtio)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.depth = DEPTH));
	struct ibv_recv_wr wrs[DEPTH + 2] = {}, *refused = NULL;

	for (int i = 0; i < DEPTH + 2; i++) {
		wrs[i].wr_id = i;
		wrs[i].next = i < DEPTH + 1 ? &wrs[i + 1] : NULL;
	}
	CHECK_EQ(ibv_post_recv(ep->qp, wrs, &refused), EINVAL);
	CHECK(refused == &wrs[0]);

	move_qp(ep, IBV_QPS_INIT);
	CHECK_EQ(granted(ep).max_recv_wr, DEPTH);
	CHECK_EQ(ibv_post_recv(ep->qp, wrs, &refused), ENOMEM);
	CHECK(refused == &wrs[DEPTH]);

	move_qp(ep, IBV_QPS_ERR);
	for (int i = 0; i < DEPTH; i++)
		EXPECT_WC(ep->recv_cq, i, IBV_WC_WR_FLUSH_ERR);
	EXPECT_NO_WC(ep->recv_cq);
}

static int post_write(struct endpoint *ep, uint64_t wr_id, unsigned int flags)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, wr_id, &sge, 0);

	wr.send_flags = flags;
	return post_wr(ep->qp, &wr);
}

TEST_EACH_API(unsignaled_sends_fill_the_queue)
{
	struct endpoint *ep = connect_pair(OPTIONS(.depth = DEPTH));

	for (int i = 0; i < DEPTH; i++)
		CHECK_OK(post_write(ep, i, 0));
	EXPECT_NO_WC(ep->send_cq);
	CHECK_EQ(post_write(ep, DEPTH, IBV_SEND_SIGNALED), ENOMEM);
}

TEST_EACH_API(polling_frees_the_unsignaled_slots_before)
{
	struct endpoint *ep = connect_pair(OPTIONS(.depth = DEPTH));

	for (int round = 0; round < 5; round++) {
		for (int i = 1; i < DEPTH; i++)
			CHECK_OK(post_write(ep, 100, 0));
		CHECK_OK(post_write(ep, round, IBV_SEND_SIGNALED));
		CHECK_EQ(post_write(ep, 101, 0), ENOMEM);
		EXPECT_SUCCESS(ep->send_cq, round);
	}
	EXPECT_NO_WC(ep->send_cq);
}

TEST_EACH_API(signal_all_overrides_the_flag)
{
	struct endpoint *ep = connect_pair(OPTIONS(.signal_all = true));

	CHECK_OK(post_write(ep, 1, 0));
	EXPECT_SUCCESS(ep->send_cq, 1);
}

/* Opens a batch with `count` good writes that would change the peer's buffer. */
static struct ibv_qp_ex *start_batch(struct endpoint *ep, int count)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(ep->qp));
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 100);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);

	fill_pattern(ep->buffer.data, 100, 1);
	ibv_wr_start(qp);
	while (count--)
		build_wr(qp, &wr);
	return qp;
}

TEST(aborted_batch_is_rolled_back)
{
	struct endpoint *ep;

	extended_api = true;
	ep = connect_pair(OPTIONS(.depth = DEPTH));
	for (int round = 0; ep->initiator && round < 3; round++)
		ibv_wr_abort(start_batch(ep, DEPTH));
	expect_nothing_was_posted(ep);
}

TEST(failed_batch_is_rolled_back)
{
	struct ibv_qp_ex *qp;
	struct endpoint *ep;

	extended_api = true;
	ep = connect_pair(OPTIONS(.depth = DEPTH));
	if (ep->initiator) {
		/* A good request follows the bad one, and must not clear the error. */
		qp = start_batch(ep, 2);
		ibv_wr_send(qp);
		ibv_wr_set_inline_data(qp, ep->buffer.data, granted(ep).max_inline_data + 1);
		ibv_wr_send(qp);
		ibv_wr_set_inline_data(qp, ep->buffer.data, 1);
		CHECK_EQ(ibv_wr_complete(qp), EINVAL);

		CHECK_EQ(ibv_wr_complete(start_batch(ep, DEPTH + 1)), ENOMEM);
		CHECK_OK(ibv_wr_complete(start_batch(ep, 0)));
	}
	expect_nothing_was_posted(ep);
}

TEST(both_apis_share_one_queue)
{
	struct endpoint *ep;

	extended_api = true;
	ep = connect_pair(OPTIONS(.depth = DEPTH));
	for (int i = 0; i <= DEPTH; i++) {
		extended_api = i % 2;
		CHECK_EQ(post_write(ep, i, IBV_SEND_SIGNALED), i < DEPTH ? 0 : ENOMEM);
	}
	for (int i = 0; i < DEPTH; i++) {
		extended_api = i % 3;
		EXPECT_SUCCESS(ep->send_cq, i);
	}
}

TEST(unsupported_builders_are_refused, once, virtio)
{
	struct ibv_qp_init_attr_ex attr;
	struct endpoint *ep;

	extended_api = true;
	ep = endpoint_open(OPTIONS());
	attr = qp_init_attr(ep);
	attr.send_ops_flags |= IBV_QP_EX_WITH_TSO;
	CHECK_REFUSED(ibv_create_qp_ex(ep->context, &attr), EOPNOTSUPP);
}

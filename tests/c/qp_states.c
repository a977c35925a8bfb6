/* The QP state table of the InfiniBand specification, and what each state does with work. */
#include "support/test.h"

MODES(once, virtio);

#define STATES (IBV_QPS_ERR + 1)
#define ALT_PATH (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)

static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };

static const enum ibv_qp_state way_up[] = { IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD };

/* Besides these, every state may go to RESET, and every state but RESET to ERR. */
static const bool allowed[STATES][STATES] = {
	[IBV_QPS_RESET] = { [IBV_QPS_INIT] = true },
	[IBV_QPS_INIT] = { [IBV_QPS_INIT] = true, [IBV_QPS_RTR] = true },
	[IBV_QPS_RTR] = { [IBV_QPS_RTS] = true },
	[IBV_QPS_RTS] = { [IBV_QPS_RTS] = true, [IBV_QPS_SQD] = true },
	[IBV_QPS_SQD] = { [IBV_QPS_RTS] = true, [IBV_QPS_SQD] = true },
	[IBV_QPS_SQE] = { [IBV_QPS_RTS] = true },
};

static struct endpoint *open_facing_itself(const struct options *options)
{
	struct endpoint *ep = endpoint_open(options);

	ep->remote = endpoint_address(ep);
	return ep;
}

static void reach(struct endpoint *ep, enum ibv_qp_state state)
{
	if (state == IBV_QPS_SQE) {
		/* Only a failed send leads here. */
		struct ibv_sge no_key = { (uintptr_t)ep->buffer.data, 8, 0 };
		struct ibv_send_wr wr;

		bring_up(ep);
		wr = make_wr(ep, IBV_WR_SEND, 1, &no_key, 0);
		CHECK_OK(post_wr(ep->qp, &wr));
		EXPECT_WC(ep->send_cq, 1, IBV_WC_LOC_PROT_ERR);
	} else {
		move_qp(ep, IBV_QPS_RESET);
		FOR_EACH(step, way_up)
			if (*step <= state)
				move_qp(ep, *step);
		if (state == IBV_QPS_ERR)
			move_qp(ep, state);
	}
	CHECK_EQ(qp_state(ep->qp), state);
}

/* Tries one move, and checks that the QP made it or stayed where it was. */
static int try_move(struct endpoint *ep, enum ibv_qp_state from, struct ibv_qp_attr *attr, int mask)
{
	int error;

	note("type %d, state %d to %d, mask %#x", ep->options.type, from, attr->qp_state, mask);
	reach(ep, from);
	error = ibv_modify_qp(ep->qp, attr, mask);
	CHECK_EQ(qp_state(ep->qp), error ? from : attr->qp_state);
	return error;
}

static int required_mask(struct endpoint *ep, enum ibv_qp_state from, enum ibv_qp_state to,
			 struct ibv_qp_attr *attr)
{
	int mask = qp_attr_for(ep, to, attr);

	return allowed[from][to] && to != from + 1 ? IBV_QP_STATE : mask;
}

static bool can_be_in(enum ibv_qp_type type, enum ibv_qp_state state)
{
	return type != IBV_QPT_RC || state != IBV_QPS_SQE;
}

TEST(every_pair_of_states)
{
	FOR_EACH(type, types) {
		struct endpoint *ep = open_facing_itself(OPTIONS(.type = *type));

		for (int from = 0; from < STATES; from++) {
			for (int to = 0; to < STATES && can_be_in(*type, from); to++) {
				bool valid = allowed[from][to] || to == IBV_QPS_RESET ||
					     (to == IBV_QPS_ERR && from != IBV_QPS_RESET);
				struct ibv_qp_attr attr;
				int mask = required_mask(ep, from, to, &attr);

				CHECK_EQ(try_move(ep, from, &attr, mask), valid ? 0 : EINVAL);
			}
		}
		endpoint_close(ep);
	}
}

#define ACCESS IBV_QP_ACCESS_FLAGS
#define CURRENT IBV_QP_CUR_STATE
#define PKEY IBV_QP_PKEY_INDEX
#define RNR_TIMER IBV_QP_MIN_RNR_TIMER

/* The optional attributes of each move, for RC, UC and UD. Alternate paths are left out. */
static const struct move {
	enum ibv_qp_state from, to;
	int optional[ARRAY_SIZE(types)];
} moves[] = {
	{ IBV_QPS_RESET, IBV_QPS_INIT },
	{ IBV_QPS_INIT, IBV_QPS_INIT,
	  { PKEY | IBV_QP_PORT | ACCESS, PKEY | IBV_QP_PORT | ACCESS,
	    PKEY | IBV_QP_PORT | IBV_QP_QKEY } },
	{ IBV_QPS_INIT, IBV_QPS_RTR, { PKEY | ACCESS, PKEY | ACCESS, PKEY | IBV_QP_QKEY } },
	{ IBV_QPS_RTR, IBV_QPS_RTS,
	  { CURRENT | ACCESS | RNR_TIMER, CURRENT | ACCESS, CURRENT | IBV_QP_QKEY } },
	{ IBV_QPS_RTS, IBV_QPS_RTS,
	  { CURRENT | ACCESS | RNR_TIMER, CURRENT | ACCESS, CURRENT | IBV_QP_QKEY } },
	{ IBV_QPS_RTS, IBV_QPS_SQD,
	  { IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_EN_SQD_ASYNC_NOTIFY, IBV_QP_EN_SQD_ASYNC_NOTIFY } },
	{ IBV_QPS_SQD, IBV_QPS_SQD,
	  { IBV_QP_PORT | IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		    IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC | ACCESS | PKEY | RNR_TIMER,
	    IBV_QP_AV | ACCESS | PKEY, PKEY | IBV_QP_QKEY } },
	{ IBV_QPS_SQD, IBV_QPS_RTS,
	  { CURRENT | ACCESS | RNR_TIMER, CURRENT | ACCESS, CURRENT | IBV_QP_QKEY } },
	{ IBV_QPS_SQE, IBV_QPS_RTS, { 0, CURRENT | ACCESS, CURRENT | IBV_QP_QKEY } },
	{ IBV_QPS_RTS, IBV_QPS_ERR },
	{ IBV_QPS_RTS, IBV_QPS_RESET },
};

/* Flipping one bit of the required mask works only if it adds an optional attribute. */
TEST(every_attribute_of_every_move)
{
	FOR_EACH(type, types) {
		struct endpoint *ep = open_facing_itself(OPTIONS(.type = *type));

		FOR_EACH(move, moves) {
			struct ibv_qp_attr attr;
			int mask = required_mask(ep, move->from, move->to, &attr);

			attr.cur_qp_state = move->from;
			for (int bit = CURRENT; bit <= IBV_QP_DEST_QPN; bit <<= 1)
				if (!(bit & ALT_PATH) && can_be_in(*type, move->from))
					CHECK_EQ(try_move(ep, move->from, &attr, mask ^ bit),
						 bit & move->optional[type - types] ? 0 : EINVAL);
		}
		endpoint_close(ep);
	}
}

#define CHECK_BAD_VALUE(ep, to, field, value)                           \
	do {                                                            \
		struct ibv_qp_attr attr;                                \
		int mask = qp_attr_for(ep, to, &attr);                  \
		attr.field = value;                                     \
		CHECK_EQ(try_move(ep, (to) - 1, &attr, mask), EINVAL);  \
	} while (0)

TEST(values_out_of_range)
{
	struct endpoint *ep = open_facing_itself(OPTIONS());
	struct ibv_device_attr device;
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_device(ep->context, &device));
	CHECK_OK(ibv_query_port(ep->context, PORT, &port));
	CHECK_BAD_VALUE(ep, IBV_QPS_INIT, port_num, 0);
	CHECK_BAD_VALUE(ep, IBV_QPS_INIT, port_num, 2);
	CHECK_BAD_VALUE(ep, IBV_QPS_INIT, pkey_index, port.pkey_tbl_len);
	CHECK_BAD_VALUE(ep, IBV_QPS_RTR, path_mtu, 0);
	CHECK_BAD_VALUE(ep, IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1);
	CHECK_BAD_VALUE(ep, IBV_QPS_RTR, min_rnr_timer, 32);
	CHECK_BAD_VALUE(ep, IBV_QPS_RTR, max_dest_rd_atomic, device.max_qp_rd_atom + 1);
	CHECK_BAD_VALUE(ep, IBV_QPS_RTR, ah_attr.port_num, 2);
	/* No GRH, and not the port's LID. */
	CHECK_BAD_VALUE(ep, IBV_QPS_RTR, ah_attr.is_global, 0);
	CHECK_BAD_VALUE(ep, IBV_QPS_RTS, timeout, 32);
	CHECK_BAD_VALUE(ep, IBV_QPS_RTS, max_rd_atomic, device.max_qp_init_rd_atom + 1);
}

TEST(empty_gid_index_is_refused)
{
	struct endpoint *ep = open_facing_itself(OPTIONS());
	struct ibv_gid_entry entry;
	struct ibv_ah_attr path;
	struct ibv_qp_attr attr;
	int error;

	while (!(error = ibv_query_gid_ex(ep->context, PORT, ep->options.gid_index, &entry, 0)))
		ep->options.gid_index++;
	CHECK_EQ(error, ENODATA);
	CHECK_NE(try_move(ep, IBV_QPS_INIT, &attr, qp_attr_for(ep, IBV_QPS_RTR, &attr)), 0);
	path = path_to_remote(ep);
	CHECK(!ibv_create_ah(ep->pd, &path));
}

TEST(query_returns_what_was_set)
{
	struct endpoint *ep = connect_pair(
		OPTIONS(.mtu = IBV_MTU_512, .timeout = 19, .retry_cnt = 5, .rnr_retry = 4,
			.min_rnr_timer = 12, .depth = 33, .qp_access = IBV_ACCESS_REMOTE_READ,
			.signal_all = true));
	struct ibv_qp_attr set, got;
	struct ibv_qp_init_attr init;
	int mask = IBV_QP_CAP;

	FOR_EACH(state, way_up)
		mask |= qp_attr_for(ep, *state, &set);
	CHECK_OK(ibv_query_qp(ep->qp, &got, mask, &init));
	CHECK_EQ(got.path_mtu, set.path_mtu);
	CHECK_EQ(got.dest_qp_num, set.dest_qp_num);
	CHECK_EQ(got.rq_psn, set.rq_psn);
	CHECK_EQ(got.sq_psn, set.sq_psn);
	CHECK_EQ(got.qp_access_flags, set.qp_access_flags);
	CHECK_EQ(got.port_num, PORT);
	CHECK_EQ(got.timeout, set.timeout);
	CHECK_EQ(got.retry_cnt, set.retry_cnt);
	CHECK_EQ(got.rnr_retry, set.rnr_retry);
	CHECK_EQ(got.min_rnr_timer, set.min_rnr_timer);
	CHECK_EQ(got.max_rd_atomic, set.max_rd_atomic);
	CHECK_EQ(got.max_dest_rd_atomic, set.max_dest_rd_atomic);
	CHECK_OK(memcmp(&got.ah_attr.grh.dgid, &ep->remote.gid, sizeof(ep->remote.gid)));
	CHECK_EQ(got.cap.max_send_wr, 33);
	CHECK_EQ(init.cap.max_recv_wr, 33);
	CHECK_EQ(init.qp_type, IBV_QPT_RC);
	CHECK(init.sq_sig_all && init.send_cq == ep->send_cq && init.recv_cq == ep->recv_cq);
}

TEST_EACH_API(sending_needs_rts)
{
	struct endpoint *ep = open_facing_itself(OPTIONS());
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 1, NULL, 0);

	for (int state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
		reach(ep, state);
		CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);
	}
	move_qp(ep, IBV_QPS_RTS);
	post_recv(ep, 2, 0, KIB);
	EXPECT_NO_WC(ep->send_cq);
}

/* The sender retries while its peer is in INIT, and gets through once that is in RTR. */
TEST_EACH_API(receiving_needs_rtr, each_mode, virtio)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(OPTIONS(.timeout = 17));

	exchange_addresses(ep, peer);
	if (ep->initiator) {
		bring_up(ep);
		fill_pattern(ep->buffer.data, 100, 1);
		peer_sync(peer);
		post_op(ep, IBV_WR_SEND, 1, 0, 100);
		peer_sync(peer);
		EXPECT_SUCCESS(ep->send_cq, 1);
		return;
	}
	move_qp(ep, IBV_QPS_INIT);
	post_recv(ep, 2, 0, KIB);
	peer_sync(peer);
	peer_sync(peer);
	EXPECT_NO_WC(ep->recv_cq);
	move_qp(ep, IBV_QPS_RTR);
	EXPECT_SUCCESS(ep->recv_cq, 2);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, 100, 1);
}

static void expect_flushed(struct ibv_cq *cq, struct ibv_qp *qp, int first, int last)
{
	EXPECT_CQ_EVENT(cq);
	for (int id = first; id <= last; id++)
		CHECK_EQ(EXPECT_WC(cq, id, IBV_WC_WR_FLUSH_ERR).qp_num, qp->qp_num);
	EXPECT_NO_WC(cq);
}

/* The initiator's sends wait for a receive, and nothing is sent to its receives. */
static struct endpoint *with_work_outstanding(void)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true, .depth = 8));

	for (int id = 1; ep->initiator && id <= 5; id++) {
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, id, NULL, 0);

		wr.send_flags = id % 2 ? IBV_SEND_SIGNALED : 0;
		CHECK_OK(post_wr(ep->qp, &wr));
		post_recv(ep, id, 0, KIB);
	}
	return ep;
}

TEST_EACH_API(error_state_flushes_once_in_order, each_mode, virtio)
{
	struct endpoint *ep = with_work_outstanding();

	if (!ep->initiator)
		return;
	CHECK_OK(ibv_req_notify_cq(ep->send_cq, 0));
	move_qp(ep, IBV_QPS_ERR);
	expect_flushed(ep->send_cq, ep->qp, 1, 5);
	for (int id = 1; id <= 5; id++)
		EXPECT_WC(ep->recv_cq, id, IBV_WC_WR_FLUSH_ERR);

	move_qp(ep, IBV_QPS_ERR);
	CHECK_OK(ibv_req_notify_cq(ep->send_cq, 0));
	post_op(ep, IBV_WR_RDMA_WRITE, 6, 0, 8);
	post_op(ep, IBV_WR_SEND, 7, 0, 8);
	expect_flushed(ep->send_cq, ep->qp, 6, 7);

	CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
	post_recv(ep, 8, 0, KIB);
	post_recv(ep, 9, 0, KIB);
	expect_flushed(ep->recv_cq, ep->qp, 8, 9);
}

TEST_EACH_API(reset_discards_work_and_the_qp_works_again, each_mode, virtio)
{
	struct endpoint *ep = with_work_outstanding();

	move_qp(ep, IBV_QPS_RESET);
	EXPECT_NO_WC(ep->send_cq);
	EXPECT_NO_WC(ep->recv_cq);
	endpoint_connect(ep, ep->peer);
	for (int id = 11; id <= 18; id++) {
		post_recv(ep, id, 0, KIB);
		post_op(ep, IBV_WR_SEND, id, KIB, id);
	}
	for (int id = 11; id <= 18; id++) {
		CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, id).byte_len, id);
		EXPECT_SUCCESS(ep->send_cq, id);
	}
}

/* A peer that has no receive posted, does not answer, or dies. */
#include "support/test.h"

MODES(each_mode, virtio);

/* Time-out code 10 is 4.096 us * 2^10, and RNR timer code 18 is 5.12 ms. */
#define TIMEOUT_CODE 10
#define TIMEOUT_NS (4096 << TIMEOUT_CODE)
#define RNR_TIMER_CODE 18
#define RNR_TIMER_NS 5120000

static const enum ibv_wr_opcode needs_receive[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM };

TEST_EACH_API(rnr_retry_7_waits_for_the_receive)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	FOR_EACH(opcode, needs_receive) {
		if (ep->initiator) {
			fill_pattern(ep->buffer.data, 3000, *opcode);
			post_op(ep, *opcode, 1, 0, 3000);
			post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, 0);
			EXPECT_NO_WC(ep->send_cq);
		}
		peer_sync(ep->peer);
		if (!ep->initiator) {
			post_recv(ep, 3, 0, 3000);
			EXPECT_SUCCESS(ep->recv_cq, 3);
			CHECK_ONLY_PATTERN(&ep->buffer, 0, 3000, *opcode);
		}
		/* The sender is blocked here, so the retry cannot have relied on its polling. */
		peer_sync(ep->peer);
		if (ep->initiator) {
			EXPECT_SUCCESS(ep->send_cq, 1);
			EXPECT_SUCCESS(ep->send_cq, 2);
		}
	}
}

static void expect_gives_up(struct endpoint *ep, enum ibv_wr_opcode opcode,
			    enum ibv_wc_status status, uint64_t not_before_ns)
{
	uint64_t start = now_ns();

	post_op(ep, opcode, 1, 0, 8);
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, 8);
	EXPECT_WC(ep->send_cq, 1, status);
	CHECK_GE(now_ns() - start, not_before_ns);
	EXPECT_WC(ep->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
}

TEST_EACH_API(rnr_retry_below_7_runs_out)
{
	struct endpoint *ep = connect_pair(OPTIONS(.min_rnr_timer = RNR_TIMER_CODE));

	for (int retries = 0; retries < RNR_RETRY_FOR_EVER; retries++) {
		note("%d retries", retries);
		ep->options.rnr_retry = retries;
		endpoint_connect(ep, ep->peer);
		if (ep->initiator)
			expect_gives_up(ep, needs_receive[retries % 2], IBV_WC_RNR_RETRY_EXC_ERR,
					retries * RNR_TIMER_NS);
		peer_sync(ep->peer);
		CHECK(ep->initiator || qp_state(ep->qp) == IBV_QPS_RTS);
	}
}

#define IMPATIENT OPTIONS(.timeout = TIMEOUT_CODE, .retry_cnt = 2)

static void expect_no_answer(struct endpoint *ep, enum ibv_wr_opcode opcode)
{
	expect_gives_up(ep, opcode, IBV_WC_RETRY_EXC_ERR, 3 * TIMEOUT_NS);
}

TEST_EACH_API(silent_peer_exceeds_the_retries)
{
	const enum ibv_qp_state deaf[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_ERR };
	struct endpoint *ep = connect_pair(IMPATIENT);

	fill_pattern(ep->buffer.data, ep->initiator ? 8 : 0, 1);
	FOR_EACH(state, deaf) {
		note("the peer is in state %d", *state);
		endpoint_connect(ep, ep->peer);
		if (!ep->initiator) {
			move_qp(ep, *state == IBV_QPS_ERR ? IBV_QPS_ERR : IBV_QPS_RESET);
			move_qp(ep, *state);
		}
		peer_sync(ep->peer);
		if (ep->initiator)
			expect_no_answer(ep, IBV_WR_RDMA_WRITE);
		peer_sync(ep->peer);
		if (!ep->initiator)
			CHECK_UNTOUCHED(&ep->buffer);
	}
}

/* The new QP may take the old one's place in the device's tables, but is not connected to us. */
TEST_EACH_API(destroyed_peer_exceeds_the_retries)
{
	struct endpoint *ep = connect_pair(IMPATIENT);

	if (!ep->initiator) {
		CHECK_OK(ibv_destroy_qp(ep->qp));
		ep->qp = create_qp(ep);
		ep->remote = endpoint_address(ep);
		bring_up(ep);
	}
	peer_sync(ep->peer);
	if (ep->initiator)
		expect_no_answer(ep, IBV_WR_RDMA_WRITE);
}

/* A death takes a moment to be noticed, and until then work may seem to succeed. */
static void kill_under_traffic(enum ibv_wr_opcode opcode)
{
	struct endpoint *ep = connect_pair(OPTIONS(.timeout = short_timeout(), .retry_cnt = 1));
	struct ibv_wc wc;

	if (!ep->initiator) {
		for (int id = 0; id < 8; id++)
			post_recv(ep, id, 0, KIB);
		peer_sync(ep->peer);
		pause();
	}
	peer_sync(ep->peer);
	post_op(ep, opcode, 1, 0, 8);
	EXPECT_SUCCESS(ep->send_cq, 1);
	peer_kill(ep->peer);

	for (uint64_t start = now_ns();; keep_waiting(HERE, "an error", start)) {
		post_op(ep, opcode, 2, 0, 8);
		wc = WAIT_WC(ep->send_cq);
		if (wc.status != IBV_WC_SUCCESS)
			break;
	}
	CHECK_EQ(wc.status, IBV_WC_RETRY_EXC_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
	endpoint_close(ep);
}

TEST(killed_peer_exceeds_the_retries)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
					       IBV_WR_ATOMIC_FETCH_AND_ADD };

	FOR_EACH(opcode, opcodes) {
		note("opcode %d", *opcode);
		extended_api = !extended_api;
		kill_under_traffic(*opcode);
	}
}

/* The survivor would wait for a receive for ever, and is asleep on its channel. */
TEST_EACH_API(killed_peer_ends_an_rnr_wait)
{
	struct endpoint *ep = connect_pair(OPTIONS(.timeout = 14, .retry_cnt = 1, .channel = true));

	if (!ep->initiator)
		pause();
	CHECK_OK(ibv_req_notify_cq(ep->send_cq, 0));
	post_op(ep, IBV_WR_SEND, 1, 0, 8);
	EXPECT_NO_CQ_EVENT(ep->channel);
	peer_kill(ep->peer);
	EXPECT_CQ_EVENT(ep->send_cq);
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
}

/* A completed send has arrived, whatever then becomes of its sender. */
TEST_EACH_API(messages_outlive_their_sender)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	const size_t lengths[] = { 8, 5000 };

	FOR_EACH(length, lengths) {
		if (ep->initiator) {
			post_recv(ep, *length, *length, *length);
		} else {
			fill_pattern(ep->buffer.data, *length, 1);
			post_op(ep, IBV_WR_SEND, 1, 0, *length);
			EXPECT_SUCCESS(ep->send_cq, 1);
		}
	}
	peer_sync(ep->peer);
	if (!ep->initiator)
		pause();
	peer_kill(ep->peer);
	sleep_ms(QUIET_MS);
	FOR_EACH(length, lengths) {
		EXPECT_SUCCESS(ep->recv_cq, *length);
		CHECK_PATTERN(ep->buffer.data + *length, *length, 1);
	}
}

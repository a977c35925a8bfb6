/* Once a region or QP has been taken away, no peer touches the memory, even in mid-message. */
#include "support/test.h"

MODES(each_mode, virtio);

#define ROUNDS 4
#define DEPTH 4

/* Long enough that a copy is nearly always under way. */
#define SIZE (3 * MIB)

#define SENT 0x11
#define REUSED 0x22

/* Keeps the queue full until a request fails. */
static void flood(struct endpoint *ep, enum ibv_wr_opcode opcode)
{
	int outstanding = 0;

	memset(ep->buffer.data, SENT, SIZE);
	for (int count = 0;; count++, outstanding--) {
		for (; outstanding < DEPTH; outstanding++)
			post_op(ep, opcode, 1, 0, SIZE);
		if (WAIT_WC(ep->send_cq).status != IBV_WC_SUCCESS)
			break;
		if (!count)
			peer_sync(ep->peer);
	}
	/* The failed READ may have left anything but what the owner stored afterwards. */
	CHECK(!memchr(ep->buffer.data, REUSED, SIZE));
}

/* Waits for traffic, takes the memory back, and uses it for something else. */
static void reclaim(struct endpoint *ep, void (*take_away)(struct endpoint *), int round)
{
	peer_sync(ep->peer);
	usleep(round * 130);
	take_away(ep);
	/* The end first: a copy still running would get there last. */
	for (size_t end = SIZE; end; end -= 4 * KIB)
		memset(ep->buffer.data + end - 4 * KIB, REUSED, 4 * KIB);
}

static void revoke_under(enum ibv_wr_opcode opcode, struct peer *peer,
			 void (*take_away)(struct endpoint *))
{
	for (int round = 0; round < ROUNDS; round++) {
		struct endpoint *ep = endpoint_open(OPTIONS(.size = SIZE, .misalign = 100,
							    .timeout = 10, .rnr_retry = 0));

		note("opcode %d, round %d", opcode, round);
		endpoint_connect(ep, peer);
		for (int id = 0; id < ep->options.depth; id++)
			post_recv(ep, id, 0, SIZE);
		peer_sync(peer);
		if (ep->initiator)
			flood(ep, opcode);
		else
			reclaim(ep, take_away, round);
		peer_sync(peer);
		if (!ep->initiator)
			CHECK_FILLED(ep->buffer.data, SIZE, REUSED);
		endpoint_close(ep);
	}
}

static void revoke_under_each_opcode(void (*take_away)(struct endpoint *))
{
	struct peer *peer = peer_fork();

	revoke_under(IBV_WR_RDMA_WRITE, peer, take_away);
	revoke_under(IBV_WR_RDMA_READ, peer, take_away);
	revoke_under(IBV_WR_SEND, peer, take_away);
}

static void deregister(struct endpoint *ep)
{
	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
	ep->buffer.mr = NULL;
}

static void destroy(struct endpoint *ep)
{
	CHECK_OK(ibv_destroy_qp(ep->qp));
	ep->qp = NULL;
}

static void fail(struct endpoint *ep)
{
	move_qp(ep, IBV_QPS_ERR);
}

static void reset(struct endpoint *ep)
{
	move_qp(ep, IBV_QPS_RESET);
}

TEST(after_dereg_mr)
{
	revoke_under_each_opcode(deregister);
}

TEST(after_destroy_qp)
{
	revoke_under_each_opcode(destroy);
}

TEST(after_error_state)
{
	revoke_under_each_opcode(fail);
}

TEST(after_reset)
{
	revoke_under_each_opcode(reset);
}

/* A short message may travel inside its completion. Polling must not store it in freed memory. */
TEST_EACH_API(unpolled_message_does_not_outlive_its_region)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	if (ep->initiator) {
		fill_pattern(ep->buffer.data, 8, 1);
		post_op(ep, IBV_WR_SEND, 1, 0, 8);
		EXPECT_SUCCESS(ep->send_cq, 1);
		peer_sync(ep->peer);
		return;
	}
	post_recv(ep, 2, 0, KIB);
	peer_sync(ep->peer);
	deregister(ep);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, 8, 1);
	memset(ep->buffer.data, BLANK, 8);
	EXPECT_SUCCESS(ep->recv_cq, 2);
	CHECK_UNTOUCHED(&ep->buffer);
}

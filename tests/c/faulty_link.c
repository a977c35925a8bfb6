/* Traffic under the packet faults that tests/suite/packet_faults.rs asks for. */
#include "support/host.h"
#include "support/remote.h"

MODES(elsewhere);

#define DATAGRAMS 100

/* SYMPTOM names the counter that shows that the fault has struck. */
TEST(reliable_work_happens_once)
{
	struct endpoint *ep = with_remote(OPTIONS(.timeout = 14, .size = 40 * KIB));
	uint64_t *word = (uint64_t *)ep->buffer.data;

	for (int round = 0; round < 3; round++) {
		CHECK_CARRIES_DATA(ep, ep->buffer.mr);
		post_recv(ep, 1, 0, ep->buffer.size);
		REMOTE_SENDS(ep, ep->buffer.size, round);
		EXPECT_SUCCESS(ep->recv_cq, 1);
		CHECK_PATTERN(ep->buffer.data, ep->buffer.size, round);
		*word = 0;
		for (int i = 0; i < 5; i++)
			REMOTE_DOES(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, (uintptr_t)word,
				    ep->buffer.mr->rkey, sizeof(*word), 1);
		CHECK_EQ(*word, 5);
	}
	CHECK_GE(counter(MUST(getenv("SYMPTOM"))), 1);
}

static uint64_t send_and_close(struct endpoint *ep, const struct request *unused)
{
	for (int length = 0; length < DATAGRAMS; length++)
		CHECK_OK(perform(ep, REQUEST(IBV_WR_SEND, .length = length)));
	endpoint_close(ep);
	return 0;
}

/* Each is known by its length. */
TEST(print_the_datagrams_that_arrive)
{
	struct endpoint *ep = with_remote(OPTIONS(.type = IBV_QPT_UD, .depth = 3 * DATAGRAMS));

	for (int i = 0; i < 3 * DATAGRAMS; i++)
		post_recv(ep, 0, 0, KIB);
	remote_call(ep, send_and_close, NULL);
	/* This takes in all that has come, and flushes the other receives. */
	CHECK_OK(ibv_modify_qp(ep->qp, &(struct ibv_qp_attr){ IBV_QPS_ERR }, IBV_QP_STATE));
	for (struct ibv_wc wc; !(wc = WAIT_WC(ep->recv_cq)).status;)
		printf("%zu\n", wc.byte_len - GRH_SIZE);
}

/* Under delay=30ms. The target does not poll, so its device's thread must send the answer. */
TEST(round_trip_is_delayed_twice)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint64_t start = now_ns();

	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, (uintptr_t)ep->buffer.data, ep->buffer.mr->rkey, 8);
	CHECK_GE(now_ns() - start, 60000000);
}

TEST(total_loss_exceeds_the_retries)
{
	struct endpoint *ep = with_remote(OPTIONS(.timeout = 8, .retry_cnt = 2));

	post_recv(ep, 1, 0, KIB);
	REMOTE_GETS(IBV_WC_RETRY_EXC_ERR, ep, IBV_WR_SEND, .length = 8);
	CHECK_UNTOUCHED(&ep->buffer);
}

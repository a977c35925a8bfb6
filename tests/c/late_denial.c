/* Copies are denied when a connection is already in use, and its requests change to packets. */
#include "support/host.h"
#include "support/remote.h"
#include "support/srq.h"

MODES(copied);

#define LENGTH 500

static void both_receives_complete(struct endpoint *ep)
{
	uint64_t first;

	remote_call(ep, deny_copies, NULL);
	REMOTE_SENDS(ep, LENGTH, 1);
	first = WAIT_WC(ep->recv_cq).wr_id;
	REMOTE_SENDS(ep, LENGTH, 2);
	EXPECT_SUCCESS(ep->recv_cq, !first);
	CHECK_GE(counter("packets_sent"), 1);
}

TEST(srq_loses_no_receive)
{
	struct peer *remote = remote_spawn(OPTIONS());
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_srq *srq = create_srq(ep);

	ep = endpoint_on_srq(ep, srq);
	remote_connect(ep, remote);
	for (int id = 0; id < 2; id++)
		CHECK_OK(post_srq_recv(ep, srq, id, 0, KIB));
	both_receives_complete(ep);
}

TEST(ud_loses_no_receive)
{
	struct endpoint *ep = with_remote(OPTIONS(.type = IBV_QPT_UD));

	/* This finds out that copies work. */
	post_recv(ep, 2, 0, KIB);
	REMOTE_SENDS(ep, LENGTH, 1);
	EXPECT_SUCCESS(ep->recv_cq, 2);
	for (int id = 0; id < 2; id++)
		post_recv(ep, id, 0, KIB);
	both_receives_complete(ep);
}

/* The owner does the atomic and another QP finds copies denied, before the sender looks. */
TEST(atomic_happens_once)
{
	struct endpoint *ep = connect_pair(OPTIONS()), *other = endpoint_on_srq(ep, NULL);
	uint64_t *word = (uint64_t *)ep->buffer.data;
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, sizeof(*word));
	struct ibv_send_wr add = make_wr(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, &sge, 0);

	*word = 0;
	add.wr.atomic.compare_add = 1;
	endpoint_connect(other, ep->peer);
	if (ep->initiator) {
		peer_stop(ep->peer);
		CHECK_OK(post_wr(ep->qp, &add));
		deny_copies(ep, NULL);
		/* By now the device's thread looks at the atomic only every few milliseconds. */
		sleep_ms(QUIET_MS);
		peer_continue(ep->peer);
		peer_sync(ep->peer);
		post_op(other, IBV_WR_RDMA_WRITE, 2, KIB, LENGTH);
		for (int i = 0; i < 2; i++)
			CHECK_OK(WAIT_WC(ep->send_cq).status);
	} else {
		WAIT_UNTIL(*(volatile uint64_t *)word);
		peer_sync(ep->peer);
	}
	peer_sync(ep->peer);
	CHECK_EQ(*word, !ep->initiator);
}

/* A new queue knows nothing of the one whose memory it has taken. */
#include "support/filter.h"
#include "support/srq.h"
#include "support/test.h"

/* As in gVisor. An SRQ shows it, as a QP's move to RESET would hide an old head. */
TEST(where_no_hole_can_be_punched, mapped, copied, packets)
{
	struct peer *peer = peer_fork();
	struct endpoint *owner = endpoint_open(OPTIONS(.depth = 1024));

	filter_call(SYS_fallocate, SECCOMP_RET_ERRNO | EOPNOTSUPP);
	for (int round = 0; round < 3; round++) {
		struct ibv_srq *srq = create_srq(owner);
		struct endpoint *ep = endpoint_on_srq(owner, srq);

		ep->options.rnr_retry = 0;
		endpoint_connect(ep, peer);
		CHECK_OK(post_srq_recv(ep, srq, round, 0, KIB));
		peer_sync(peer);
		post_op(ep, IBV_WR_SEND, round, KIB, 8);
		EXPECT_SUCCESS(ep->send_cq, round);
		EXPECT_SUCCESS(ep->recv_cq, round);
		peer_sync(peer);
		CHECK_OK(ibv_destroy_qp(ep->qp));
		CHECK_OK(ibv_destroy_srq(srq));
	}
}

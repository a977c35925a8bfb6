/* What is particular to the provider as the driver of a virtio device. */
#include <infiniband/softhcadv.h>
#include <sys/wait.h>

#include "support/remote.h"

MODES(virtio);

static void announce(void)
{
	puts("ready");
	fflush(stdout);
}

TEST(what_the_abi_lacks_is_refused)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_srq_init_attr srq = { .attr = { 1, 1 } };
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND_WITH_INV, 0, &sge, 0);
	char on_the_stack[64] = {};

	CHECK(!softhcadv_is_supported(ep->context->device));
	CHECK_REFUSED(ibv_create_srq(ep->pd, &srq), EOPNOTSUPP);
	CHECK_REFUSED(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_2), EOPNOTSUPP);
	CHECK_REFUSED(ibv_reg_mr(ep->pd, ep->buffer.data, 8, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
	CHECK_REFUSED(ibv_reg_mr(ep->pd, on_the_stack, sizeof(on_the_stack), 0), EOPNOTSUPP);
	ep->remote = endpoint_address(ep);
	bring_up(ep);
	CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);
}

TEST(there_are_as_many_qps_and_cqs_as_it_says)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_qp_init_attr_ex init = qp_init_attr(ep);
	struct ibv_device_attr device;

	CHECK_OK(ibv_query_device(ep->context, &device));
	for (int count = 1; count < device.max_qp; count++)
		create_qp(ep);
	CHECK_REFUSED(ibv_create_qp_ex(ep->context, &init), ENOMEM);
	for (int count = 2; count < device.max_cq; count++)
		create_cq(ep, 1);
	CHECK_REFUSED(ibv_create_cq(ep->context, 1, NULL, NULL, 0), ENOMEM);
	CHECK_OK(ibv_destroy_qp(ep->qp));
	create_qp(ep);
}

/* The back end has been told where the pages are, so they must not move. */
TEST(a_fork_leaves_regions_in_place)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int status;
	pid_t child;

	fill_pattern(ep->buffer.data, KIB, 7);
	child = fork();
	if (!child) {
		CHECK_PATTERN(ep->buffer.data, KIB, 7);
		fill_pattern(ep->buffer.data, KIB, 8);
		_exit(0);
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_OK(status);
	CHECK_PATTERN(ep->buffer.data, KIB, 7);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

/* It spans several of the windows that the back end is given. */
TEST(a_large_region_carries_data)
{
	struct endpoint *ep = with_remote(OPTIONS(.size = 2 * MIB));
	struct buffer large = buffer_create(ep->pd, 40 * MIB, 3, ACCESS_ALL);

	for (size_t at = 15 * MIB; at < 40 * MIB; at += 8 * MIB)
		CHECK_REACHES(ep, (uintptr_t)large.data + at, large.mr->rkey, large.data + at, MIB);
	buffer_destroy(&large);
}

/* Its flush uses up the device's arming, and is then dropped with the QP. */
TEST(a_destroyed_qp_leaves_its_cq_armed)
{
	struct endpoint *ep = with_remote(OPTIONS(.channel = true));

	for (int round = 0; round < 50; round++) {
		struct endpoint other = *ep;
		struct ibv_wc wc;

		other.qp = create_qp(ep);
		move_qp(&other, IBV_QPS_INIT);
		post_recv(&other, 1, 0, KIB);
		post_recv(ep, 2, 0, KIB);
		CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
		move_qp(&other, IBV_QPS_ERR);
		CHECK_OK(ibv_destroy_qp(other.qp));
		REMOTE_SENDS(ep, 8, round);
		EXPECT_CQ_EVENT(ep->recv_cq);
		wc = WAIT_WC(ep->recv_cq);
		CHECK_EQ(wc.wr_id, 2);
	}
}

TEST(the_port_follows_the_back_ends)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_port_attr port;

	CHECK_OK(system("softhca port down --fabric default"));
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_PORT_ERR);
	CHECK_OK(ibv_query_port(ep->context, PORT, &port));
	CHECK_EQ(port.state, IBV_PORT_DOWN);
	CHECK_OK(system("softhca port up --fabric default"));
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_PORT_ACTIVE);
	EXPECT_NO_ASYNC_EVENT(ep->context);
}

TEST(a_killed_front_end_fails_its_peer)
{
	struct endpoint *ep = with_remote(OPTIONS(.timeout = short_timeout(), .retry_cnt = 1));
	struct ibv_wc wc;

	peer_kill(ep->peer);
	/* Its back end lives for a moment longer. */
	WAIT_UNTIL((post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 8), wc = WAIT_WC(ep->send_cq)).status);
	CHECK_EQ(wc.status, IBV_WC_RETRY_EXC_ERR);
}

TEST(fails_with_its_back_end, elsewhere)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.channel = true));

	ep->remote = endpoint_address(ep);
	bring_up(ep);
	/* The last receive takes the place that the first has left. */
	post_recv(ep, 0, 0, KIB);
	post_recv(ep, 1, 0, KIB);
	post_op(ep, IBV_WR_SEND, 0, KIB, 8);
	EXPECT_SUCCESS(ep->recv_cq, 0);
	EXPECT_SUCCESS(ep->send_cq, 0);
	post_recv(ep, 3, 0, KIB);
	CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
	announce();
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_DEVICE_FATAL);
	EXPECT_CQ_EVENT(ep->recv_cq);
	EXPECT_WC(ep->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	EXPECT_WC(ep->recv_cq, 3, IBV_WC_WR_FLUSH_ERR);
	post_op(ep, IBV_WR_SEND, 2, 0, 8);
	EXPECT_WC(ep->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	CHECK_REFUSED(ibv_alloc_pd(ep->context), EIO);
	endpoint_close(ep);

	/* The listener starts another. */
	endpoint_close(endpoint_open(OPTIONS()));
}

/* Has carried a message, and has a receive waiting. */
TEST(idles_until_it_is_killed, elsewhere)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	ep->remote = endpoint_address(ep);
	bring_up(ep);
	post_recv(ep, 1, 0, KIB);
	post_recv(ep, 2, 0, KIB);
	post_op(ep, IBV_WR_SEND, 3, KIB, 8);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	announce();
	sleep(60);
}

/* `softhca port` acts on programs that are running. */
#include <fcntl.h>

#include "support/remote.h"
#include "support/srq.h"

MODES(each_mode);

#define LENGTH 5000

/* For a QP that is meant to give up soon. */
#define IMPATIENT .timeout = 12, .retry_cnt = 2

static struct ibv_port_attr port_of(struct ibv_context *context)
{
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(context, PORT, &port));
	return port;
}

static void switch_port(const struct endpoint *ep, bool up)
{
	enum ibv_event_type event = up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;

	CHECK_OK(system(up ? "softhca port up" : "softhca port down"));
	CHECK_EQ(port_of(ep->context).state, up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN);
	CHECK_EQ(EXPECT_ASYNC_EVENT(ep->context, event).element.port_num, PORT);
}

TEST(each_change_raises_one_event, once)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	switch_port(ep, false);
	CHECK_OK(system("softhca port down"));
	switch_port(ep, true);
	CHECK_OK(system("softhca port up"));
	EXPECT_NO_ASYNC_EVENT(ep->context);
}

/* Enough requests that the sender takes its shortest way from then on. */
static uint64_t warm_up(struct endpoint *ep, const struct request *unused)
{
	struct request write = { IBV_WR_RDMA_WRITE, ep->remote.addr, ep->remote.rkey, 8 };

	for (int i = 0; i < 2000; i++)
		CHECK_OK(perform(ep, &write));
	return 0;
}

TEST(request_outlasts_a_short_outage)
{
	struct endpoint *ep = with_remote(OPTIONS(.timeout = 18));

	remote_call(ep, warm_up, NULL);
	memset(ep->buffer.data, BLANK, LENGTH);
	switch_port(ep, false);
	remote_start(ep, perform, REQUEST(IBV_WR_RDMA_WRITE, (uintptr_t)ep->buffer.data,
					  ep->buffer.mr->rkey, LENGTH, 1));
	CHECK(!is_readable(ep->peer->socket, QUIET_MS));
	CHECK_UNTOUCHED(&ep->buffer);
	switch_port(ep, true);
	CHECK_OK(remote_result(ep));
	CHECK_ONLY_PATTERN(&ep->buffer, 0, LENGTH, 1);
}

TEST(long_outage_exceeds_the_retries)
{
	struct endpoint *ep = endpoint_open(OPTIONS(IMPATIENT));

	/* The remote joins a fabric whose port is already down. */
	switch_port(ep, false);
	remote_connect(ep, remote_spawn(OPTIONS()));
	post_op(ep, IBV_WR_RDMA_READ, 1, 0, LENGTH);
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, LENGTH);
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	EXPECT_WC(ep->send_cq, 2, IBV_WC_WR_FLUSH_ERR);

	switch_port(ep, true);
	remote_connect(ep, ep->peer);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

TEST(xrc_request_exceeds_the_retries)
{
	struct peer *sender = remote_spawn(OPTIONS(.type = IBV_QPT_XRC_SEND, IMPATIENT));
	struct endpoint *ep = endpoint_open(OPTIONS(.type = IBV_QPT_XRC_SEND));
	struct ibv_xrcd *xrcd = MUST(open_domain(ep->context, NULL, O_CREAT));
	struct ibv_srq *srq = create_xrc_srq(ep, xrcd);

	ep = endpoint_in_domain(ep, xrcd);
	remote_connect(ep, sender);
	CHECK_OK(post_srq_recv(ep, srq, 1, 0, LENGTH));
	switch_port(ep, false);
	REMOTE_GETS(IBV_WC_RETRY_EXC_ERR, ep, IBV_WR_SEND, .length = 1, .srqn = srq_number(srq));
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_RTS);
	EXPECT_NO_WC(ep->recv_cq);
}

static void lose_one_message(enum ibv_qp_type type)
{
	struct endpoint *ep = with_remote(OPTIONS(.type = type));

	post_recv(ep, 1, 0, KIB);
	switch_port(ep, false);
	REMOTE_SENDS(ep, 100, 1);
	switch_port(ep, true);
	REMOTE_SENDS(ep, 200, 2);
	CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 1).byte_len, 200 + (type == IBV_QPT_UD) * GRH_SIZE);
}

TEST(uc_message_is_lost)
{
	lose_one_message(IBV_QPT_UC);
}

TEST(datagram_is_lost)
{
	lose_one_message(IBV_QPT_UD);
}

TEST(mtu_limits_datagrams_and_new_paths)
{
	struct endpoint *ud = with_remote(OPTIONS(.type = IBV_QPT_UD));
	struct endpoint *rc = with_remote(OPTIONS(.mtu = IBV_MTU_1024));
	struct ibv_qp_attr attr;
	int mask;

	CHECK_OK(system("softhca port mtu 512"));
	/* Nothing here asks the port before this: the change comes by itself. */
	WAIT_UNTIL(perform(ud, REQUEST(IBV_WR_SEND, .length = 513)) == IBV_WC_LOC_LEN_ERR);
	CHECK_EQ(port_of(rc->context).active_mtu, IBV_MTU_512);
	CHECK_CARRIES_DATA(rc, rc->buffer.mr);

	move_qp(rc, IBV_QPS_RESET);
	move_qp(rc, IBV_QPS_INIT);
	mask = qp_attr_for(rc, IBV_QPS_RTR, &attr);
	CHECK_EQ(ibv_modify_qp(rc->qp, &attr, mask), EINVAL);
	CHECK_OK(system("softhca port mtu 4096"));
	CHECK_OK(ibv_modify_qp(rc->qp, &attr, mask));
}

/* These two have the remote on another host, whose port stays up. */
TEST(other_host_is_not_reached, two_hosts)
{
	struct endpoint *ep = with_remote(OPTIONS(IMPATIENT));

	switch_port(ep, false);
	fill_pattern(ep->buffer.data, LENGTH, 1);
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RETRY_EXC_ERR);

	switch_port(ep, true);
	ep->options = *OPTIONS();
	remote_connect(ep, ep->peer);
	post_op(ep, IBV_WR_RDMA_READ, 2, 0, LENGTH);
	EXPECT_SUCCESS(ep->send_cq, 2);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(other_host_gets_no_answer, two_hosts)
{
	struct endpoint *ep = with_remote(OPTIONS(IMPATIENT));

	switch_port(ep, false);
	REMOTE_GETS(IBV_WC_RETRY_EXC_ERR, ep, IBV_WR_RDMA_WRITE, (uintptr_t)ep->buffer.data,
		    ep->buffer.mr->rkey, LENGTH);
	CHECK_UNTOUCHED(&ep->buffer);
}

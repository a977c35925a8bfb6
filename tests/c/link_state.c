/* The port follows its interface while programs run. Each case's remote is on the other host. */
#include <arpa/inet.h>
#include <infiniband/softhcadv.h>

#include "support/host.h"
#include "support/remote.h"

MODES(ipv4);

#define LENGTH (16 * KIB)

/* For a QP that is meant to give up soon. */
#define IMPATIENT .timeout = 12, .retry_cnt = 2

static struct ibv_port_attr port_of(const struct endpoint *ep)
{
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(ep->context, PORT, &port));
	return port;
}

static uint32_t max_pdu(const struct endpoint *ep)
{
	struct softhcadv_qp_semantics semantics;

	CHECK_OK(softhcadv_query_qp_semantics(ep->context, IBV_QPT_RC, PORT, 0, &semantics,
					      sizeof(semantics)));
	return semantics.max_pdu;
}

static void set_mtu(const struct endpoint *ep, int interface_mtu, enum ibv_mtu active_mtu)
{
	note("an interface MTU of %d", interface_mtu);
	administer("ip link set eth0 mtu %d", interface_mtu);
	WAIT_UNTIL(port_of(ep).active_mtu == active_mtu);
}

/* Writes and reads back until stop_traffic(). */
static uint64_t keep_busy(struct endpoint *ep, const struct request *unused)
{
	struct request request = { .addr = ep->remote.addr, .rkey = ep->remote.rkey,
				   .length = LENGTH };

	do {
		request.seed++;
		request.opcode = IBV_WR_RDMA_WRITE;
		CHECK_EQ(perform(ep, &request), IBV_WC_SUCCESS);
		request.opcode = IBV_WR_RDMA_READ;
		CHECK_EQ(perform(ep, &request), IBV_WC_SUCCESS);
	} while (!is_readable(ep->peer->socket, 0));
	peer_sync(ep->peer);
	return request.seed;
}

static struct endpoint *start_traffic(const struct options *options)
{
	struct endpoint *ep = with_remote(options);

	remote_start(ep, keep_busy, NULL);
	WAIT_UNTIL(*(volatile uint8_t *)ep->buffer.data != BLANK);
	return ep;
}

static void stop_traffic(struct endpoint *ep)
{
	peer_sync(ep->peer);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, LENGTH, remote_result(ep));
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

TEST(mtu_follows_the_interface)
{
	static const struct {
		int interface;
		enum ibv_mtu active;
	} steps[] = {
		/*
		 * Each differs from the one before, so that each change is seen to arrive. None goes
		 * back above 1280, where Linux would add an IPv6 address.
		 */
		{ 4191, IBV_MTU_2048 }, { 4192, IBV_MTU_4096 }, { 2143, IBV_MTU_1024 },
		{ 2144, IBV_MTU_2048 }, { 9000, IBV_MTU_4096 }, { 1119, IBV_MTU_512 },
		{ 1120, IBV_MTU_1024 }, { 607, IBV_MTU_256 },	{ 608, IBV_MTU_512 },
		{ 352, IBV_MTU_256 },
	};
	struct endpoint *ep = start_traffic(OPTIONS(.mtu = IBV_MTU_256));

	FOR_EACH(step, steps) {
		set_mtu(ep, step->interface, step->active);
		CHECK_EQ(max_pdu(ep), 128 << step->active);
		CHECK_EQ(port_of(ep).state, IBV_PORT_ACTIVE);
	}
	stop_traffic(ep);
	EXPECT_NO_ASYNC_EVENT(ep->context);
}

TEST(port_is_down_below_the_least_mtu)
{
	struct endpoint *ep = with_remote(OPTIONS());

	administer("ip link set eth0 mtu 351");
	WAIT_UNTIL(port_of(ep).state == IBV_PORT_DOWN);
	set_mtu(ep, 1500, IBV_MTU_1024);
	WAIT_UNTIL(port_of(ep).state == IBV_PORT_ACTIVE);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

TEST(only_new_paths_are_held_to_a_smaller_mtu)
{
	struct endpoint *ep = with_remote(OPTIONS(.mtu = IBV_MTU_2048));
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	int mask;

	set_mtu(ep, 1500, IBV_MTU_1024);
	CHECK_OK(ibv_query_qp(ep->qp, &attr, IBV_QP_PATH_MTU, &init));
	CHECK_EQ(attr.path_mtu, IBV_MTU_2048);
	CHECK_REACHES(ep, (uintptr_t)ep->buffer.data, ep->buffer.mr->rkey, ep->buffer.data, KIB);

	move_qp(ep, IBV_QPS_RESET);
	move_qp(ep, IBV_QPS_INIT);
	mask = qp_attr_for(ep, IBV_QPS_RTR, &attr);
	CHECK_EQ(ibv_modify_qp(ep->qp, &attr, mask), EINVAL);
	attr.path_mtu = IBV_MTU_1024;
	CHECK_OK(ibv_modify_qp(ep->qp, &attr, mask));
}

TEST(request_that_no_longer_fits_fails)
{
	struct endpoint *ep = with_remote(OPTIONS(.mtu = IBV_MTU_4096, IMPATIENT));

	set_mtu(ep, 1500, IBV_MTU_1024);
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
	post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, 1);
	CHECK_NE(WAIT_WC(ep->send_cq).status, IBV_WC_SUCCESS);
	EXPECT_WC(ep->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
}

TEST(requests_before_one_that_no_longer_fits_succeed)
{
	struct endpoint *ep = with_remote(OPTIONS(.mtu = IBV_MTU_4096, .timeout = 0));
	struct ibv_sge small = buffer_sge(&ep->buffer, 0, 1), large = buffer_sge(&ep->buffer, 0, LENGTH);
	struct ibv_send_wr first = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &small, 0);
	struct ibv_send_wr second = make_wr(ep, IBV_WR_RDMA_WRITE, 2, &large, 0);

	set_mtu(ep, 1500, IBV_MTU_1024);
	first.next = &second;
	CHECK_OK(post_wr(ep->qp, &first));
	EXPECT_SUCCESS(ep->send_cq, 1);
	EXPECT_WC(ep->send_cq, 2, IBV_WC_LOC_QP_OP_ERR);
}

TEST(response_that_no_longer_fits_fails)
{
	struct endpoint *ep = with_remote(OPTIONS(.mtu = IBV_MTU_4096, IMPATIENT));
	struct request *read = REQUEST(IBV_WR_RDMA_READ, (uintptr_t)ep->buffer.data,
				       ep->buffer.mr->rkey, LENGTH);

	set_mtu(ep, 1500, IBV_MTU_1024);
	CHECK_NE(remote_call(ep, perform, read), IBV_WC_SUCCESS);
}

TEST(datagram_that_no_longer_fits_fails)
{
	struct endpoint *ep = with_remote(OPTIONS(.type = IBV_QPT_UD));

	CHECK_EQ(perform(ep, REQUEST(IBV_WR_SEND, .length = 4096)), IBV_WC_SUCCESS);
	set_mtu(ep, 1500, IBV_MTU_1024);
	CHECK_EQ(perform(ep, REQUEST(IBV_WR_SEND, .length = 1024)), IBV_WC_SUCCESS);
	CHECK_EQ(perform(ep, REQUEST(IBV_WR_SEND, .length = 1025)), IBV_WC_LOC_LEN_ERR);
}

/* Takes events up to one of this type. Any before it must be about the port and its GIDs. */
static struct ibv_async_event wait_for_event(const struct endpoint *ep, enum ibv_event_type type)
{
	struct ibv_async_event event;

	for (;;) {
		CHECK(is_readable(ep->context->async_fd, DEADLINE_MS));
		CHECK_OK(ibv_get_async_event(ep->context, &event));
		ibv_ack_async_event(&event);
		if (event.event_type == type)
			return event;
		if (type != IBV_EVENT_DEVICE_FATAL || event.event_type != IBV_EVENT_PORT_ERR)
			CHECK_EQ(event.event_type, IBV_EVENT_GID_CHANGE);
	}
}

static void expect_port(const struct endpoint *ep, bool active)
{
	enum ibv_event_type type = active ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;

	CHECK_EQ(wait_for_event(ep, type).element.port_num, PORT);
	CHECK_EQ(port_of(ep).state, active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN);
}

TEST(traffic_outlasts_a_short_outage)
{
	struct endpoint *ep = start_traffic(OPTIONS(.timeout = 18));
	struct endpoint *bystander = endpoint_open(OPTIONS());

	administer("ip link set eth0 down");
	expect_port(ep, false);
	expect_port(bystander, false);
	administer("ip link set eth0 up");
	expect_port(ep, true);
	expect_port(bystander, true);
	stop_traffic(ep);
}

static uint64_t set_link(struct endpoint *ep, const struct request *request)
{
	administer("ip link set eth0 %s", request->seed ? "up" : "down");
	expect_port(ep, request->seed);
	return 0;
}

TEST(lost_carrier_exceeds_the_retries)
{
	struct endpoint *ep = with_remote(OPTIONS(IMPATIENT));

	remote_call(ep, set_link, REQUEST(.seed = false));
	expect_port(ep, false);
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, LENGTH);
	EXPECT_WC(ep->send_cq, 1, IBV_WC_RETRY_EXC_ERR);

	remote_call(ep, set_link, REQUEST(.seed = true));
	expect_port(ep, true);
	ep->options = *OPTIONS();
	remote_connect(ep, ep->peer);
	CHECK_EQ(perform(ep, REQUEST(IBV_WR_RDMA_WRITE, ep->remote.addr, ep->remote.rkey, LENGTH)),
		 IBV_WC_SUCCESS);
}

/* The index of a GID, or -1. */
static int find_gid(const struct endpoint *ep, const char *text)
{
	union ibv_gid wanted, gid;

	CHECK_EQ(inet_pton(AF_INET6, text, &wanted), 1);
	for (int index = 0; index < port_of(ep).gid_tbl_len; index++)
		if (!ibv_query_gid(ep->context, PORT, index, &gid) && !memcmp(&gid, &wanted, 16))
			return index;
	return -1;
}

TEST(gids_follow_the_addresses, two_hosts)
{
	/* Over IPv6, whose GID must stay put when an IPv4 address is added. */
	struct endpoint *ep = start_traffic(OPTIONS(.gid_index = 1));

	administer("ip address add 192.0.2.101/24 dev eth0");
	CHECK_EQ(EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_GID_CHANGE).element.port_num, PORT);
	CHECK_GE(find_gid(ep, "::ffff:192.0.2.101"), 0);
	CHECK_EQ(find_gid(ep, "::ffff:192.0.2.1"), 0);
	CHECK_EQ(find_gid(ep, "2001:db8::1"), 1);

	administer("ip address delete 192.0.2.101/24 dev eth0");
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_GID_CHANGE);
	CHECK_EQ(find_gid(ep, "::ffff:192.0.2.101"), -1);
	stop_traffic(ep);
}

TEST(new_address_carries_traffic)
{
	struct endpoint *ep = with_remote(OPTIONS());

	administer("ip address add 192.0.2.101/24 dev eth0");
	EXPECT_ASYNC_EVENT(ep->context, IBV_EVENT_GID_CHANGE);
	ep->options.gid_index = find_gid(ep, "::ffff:192.0.2.101");
	remote_connect(ep, ep->peer);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

static uint64_t expect_removal(struct endpoint *ep, const struct request *unused)
{
	wait_for_event(ep, IBV_EVENT_DEVICE_FATAL);
	return 0;
}

TEST(removal_is_fatal_to_the_device)
{
	struct endpoint *ep = with_remote(OPTIONS(.timeout = 15));

	/* With no receive posted, this is sent again and again. */
	post_op(ep, IBV_WR_SEND, 1, 0, LENGTH);
	administer("ip link delete eth0");
	expect_removal(ep, NULL);
	remote_call(ep, expect_removal, NULL);
	CHECK_NE(WAIT_WC(ep->send_cq).status, IBV_WC_SUCCESS);
	endpoint_close(ep);
}

/* What only shows between two hosts. The first remote of each case is on the other one. */
#include <netinet/ip.h>

#include "support/remote.h"

MODES(ipv4, ipv6);

#define MULTICAST_QPN 0xffffff
#define LENGTH 300
#define PROCESSES 40

/* tests/suite/modes.rs looks for the same values on the wire. */
#define TRAFFIC_CLASS 0x68
#define HOP_LIMIT 9
#define MARKED(...) OPTIONS(.traffic_class = TRAFFIC_CLASS, .hop_limit = HOP_LIMIT, __VA_ARGS__)

static bool is_ipv4(const union ibv_gid *gid)
{
	return IN6_IS_ADDR_V4MAPPED((struct in6_addr *)gid->raw);
}

static uint64_t post_receive(struct endpoint *ep, const struct request *unused)
{
	post_recv(ep, 0, KIB, KIB);
	return 0;
}

/* Returns the sender's QP number. */
static uint64_t hear(struct endpoint *ep, const struct request *request)
{
	struct ibv_wc wc = EXPECT_SUCCESS(ep->recv_cq, 0);

	CHECK_EQ(wc.byte_len, GRH_SIZE + LENGTH);
	CHECK_PATTERN(ep->buffer.data + KIB + GRH_SIZE, LENGTH, request->seed);
	return wc.src_qp;
}

TEST(rc_packets_are_marked, dscp_and_hop_limit)
{
	struct endpoint *ep = with_remote(MARKED(.type = IBV_QPT_RC));

	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

TEST(ud_receiver_sees_the_ip_header)
{
	struct endpoint *ep = with_remote(MARKED(.type = IBV_QPT_UD));
	union ibv_gid own = endpoint_address(ep).gid;
	struct ibv_grh *grh = (struct ibv_grh *)(ep->buffer.data + KIB);
	struct iphdr *ip = (struct iphdr *)(grh + 1) - 1;

	post_receive(ep, NULL);
	REMOTE_SENDS(ep, LENGTH, 1);
	CHECK_EQ(hear(ep, REQUEST(.seed = 1)), ep->remote.qpn);
	if (is_ipv4(&own)) {
		CHECK_EQ(ip->version, 4);
		CHECK_EQ(ip->tos, TRAFFIC_CLASS);
		CHECK_EQ(ip->ttl, HOP_LIMIT);
		CHECK_OK(memcmp(&ip->saddr, ep->remote.gid.raw + 12, 4));
		CHECK_OK(memcmp(&ip->daddr, own.raw + 12, 4));
	} else {
		CHECK_EQ(ntohl(grh->version_tclass_flow) >> 20, 6 << 8 | TRAFFIC_CLASS);
		CHECK_EQ(grh->hop_limit, HOP_LIMIT);
		CHECK_OK(memcmp(&grh->sgid, &ep->remote.gid, sizeof(own)));
		CHECK_OK(memcmp(&grh->dgid, &own, sizeof(own)));
	}
}

/* Of an IPv6 group. */
static uint8_t scope = 0xe;

static union ibv_gid group_for(const struct endpoint *ep)
{
	union ibv_gid own = endpoint_address(ep).gid;

	if (is_ipv4(&own))
		return (union ibv_gid){ .raw = { [10] = 0xff, 0xff, 239, 1, 2, 3 } };
	return (union ibv_gid){ .raw = { 0xff, scope, [15] = 1 } };
}

/* Posts two receives, so that a second copy would show. */
static uint64_t join(struct endpoint *ep, const struct request *unused)
{
	union ibv_gid group = group_for(ep);

	post_receive(ep, NULL);
	post_receive(ep, NULL);
	return ibv_attach_mcast(ep->qp, &group, 0);
}

static uint64_t publish(struct endpoint *ep, const struct request *request)
{
	struct endpoint to_group = *ep;
	struct ibv_ah_attr path;

	to_group.remote = (struct address){ .gid = group_for(ep), .qpn = MULTICAST_QPN };
	path = path_to_remote(&to_group);
	to_group.ah = MUST(ibv_create_ah(ep->pd, &path));
	return perform(&to_group, request);
}

static uint64_t hear_once(struct endpoint *ep, const struct request *request)
{
	uint32_t sender = hear(ep, request);
	union ibv_gid group = group_for(ep);

	if (!is_ipv4(&group))
		CHECK_OK(memcmp(&((struct ibv_grh *)(ep->buffer.data + KIB))->dgid, &group, sizeof(group)));
	EXPECT_NO_WC(ep->recv_cq);
	return sender;
}

static void give_each_member_one_copy(void)
{
	struct endpoint *far = with_remote(OPTIONS(.type = IBV_QPT_UD));
	struct endpoint *near = with_remote(OPTIONS(.type = IBV_QPT_UD));
	struct request *message = REQUEST(IBV_WR_SEND, .length = LENGTH, .seed = 1);
	union ibv_gid group = group_for(far);

	CHECK_OK(join(far, NULL));
	CHECK_OK(remote_call(far, join, NULL));
	CHECK_OK(remote_call(near, join, NULL));
	CHECK_OK(remote_call(far, publish, message));
	CHECK_EQ(hear_once(far, message), far->remote.qpn);
	CHECK_EQ(remote_call(far, hear_once, message), far->remote.qpn);
	CHECK_EQ(remote_call(near, hear_once, message), far->remote.qpn);

	/* The host stays in the group for the member that is left. */
	CHECK_OK(ibv_detach_mcast(far->qp, &group, 0));
	message->seed++;
	CHECK_OK(remote_call(far, publish, message));
	CHECK_EQ(remote_call(near, hear_once, message), far->remote.qpn);
	EXPECT_NO_WC(far->recv_cq);
}

TEST(each_member_of_a_group_gets_one_copy)
{
	give_each_member_one_copy();
}

/* perftest's default group has this scope, which means nothing to a NIC. */
TEST(interface_local_group_crosses_the_link)
{
	scope = 1;
	give_each_member_one_copy();
}

/* Sends to the QP whose number is the seed. */
static uint64_t send_to(struct endpoint *ep, const struct request *request)
{
	ep->remote.qpn = request->seed;
	return perform(ep, request);
}

TEST(packets_find_their_process_as_others_come_and_go)
{
	struct endpoint *far = with_remote(OPTIONS(.type = IBV_QPT_UD)), *near[PROCESSES];

	FOR_EACH(each, near)
		*each = with_remote(OPTIONS(.type = IBV_QPT_UD));
	for (int round = 0; round < 3; round++) {
		FOR_EACH(each, near) {
			struct request *message =
				REQUEST(IBV_WR_SEND, .length = LENGTH, .seed = (*each)->remote.qpn);

			note("round %d, process %td", round, each - near);
			remote_call(*each, post_receive, NULL);
			CHECK_OK(remote_call(far, send_to, message));
			CHECK_EQ(remote_call(*each, hear, message), far->remote.qpn);
		}
		for (int i = round; i < PROCESSES; i += 3) {
			peer_kill(near[i]->peer);
			near[i] = with_remote(OPTIONS(.type = IBV_QPT_UD));
		}
	}
}

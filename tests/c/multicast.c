/* UD multicast between the processes of a fabric. */
#include "support/host.h"
#include "support/remote.h"
#include "support/srq.h"

MODES(each_mode);

#define MULTICAST_QPN 0xffffff
#define LENGTH 300
#define UD OPTIONS(.type = IBV_QPT_UD)

static union ibv_gid groups[] = {
	{ .raw = { 0xff, 0x0e, [15] = 1 } },
	/* 239.1.2.3, as RoCE writes it. */
	{ .raw = { [10] = 0xff, 0xff, 239, 1, 2, 3 } },
};

/* A device with nothing but an IPv4 address cannot send to an IPv6 group. */
__attribute__((constructor)) static void choose_groups(void)
{
	if (is_set("SOFTHCA_ADDR")) {
		groups[0] = groups[1];
		groups[0].raw[15]++;
	}
}

/* These run in any process. The seed is the group's index, and also the message's pattern. */

static uint64_t join(struct endpoint *ep, const struct request *request)
{
	return ibv_attach_mcast(ep->qp, &groups[request->seed], 0);
}

static uint64_t leave(struct endpoint *ep, const struct request *request)
{
	return ibv_detach_mcast(ep->qp, &groups[request->seed], 0);
}

static uint64_t post_receives(struct endpoint *ep, const struct request *unused)
{
	for (int i = 0; i < 8; i++)
		post_recv(ep, 0, KIB, KIB);
	return 0;
}

static uint64_t publish(struct endpoint *ep, const struct request *request)
{
	struct endpoint to_group = *ep;
	struct ibv_ah_attr path;

	to_group.remote = (struct address){ .gid = groups[request->seed], .qpn = MULTICAST_QPN };
	path = path_to_remote(&to_group);
	to_group.ah = MUST(ibv_create_ah(ep->pd, &path));
	CHECK_OK(perform(&to_group, REQUEST(IBV_WR_SEND, .length = LENGTH, .seed = request->seed)));
	return ibv_destroy_ah(to_group.ah);
}

static uint64_t hear_nothing(struct endpoint *ep, const struct request *unused)
{
	EXPECT_NO_WC(ep->recv_cq);
	return 0;
}

/* Returns the sender's QP number. */
static uint64_t hear_once(struct endpoint *ep, const struct request *request)
{
	struct ibv_wc wc = EXPECT_SUCCESS(ep->recv_cq, 0);

	CHECK_EQ(wc.byte_len, GRH_SIZE + LENGTH);
	CHECK_EQ(wc.qp_num, ep->qp->qp_num);
	CHECK(wc.wc_flags & IBV_WC_GRH);
	CHECK_PATTERN(ep->buffer.data + KIB + GRH_SIZE, LENGTH, request->seed);
	/* Either form of header ends with the destination address. */
	CHECK_OK(memcmp(ep->buffer.data + KIB + GRH_SIZE - 4, groups[request->seed].raw + 12, 4));
	hear_nothing(ep, NULL);
	return wc.src_qp;
}

/* Returns an endpoint here that controls a remote. Both have receives posted. */
static struct endpoint *listening_pair(void)
{
	struct endpoint *ep = with_remote(UD);

	post_receives(ep, NULL);
	remote_call(ep, post_receives, NULL);
	return ep;
}

TEST(each_member_gets_one_copy)
{
	struct endpoint *first = listening_pair(), *second = listening_pair();

	for (uint64_t index = 0; index < ARRAY_SIZE(groups); index++) {
		struct request *group = REQUEST(.seed = index);

		note("group %d", (int)index);
		CHECK_OK(join(first, group));
		CHECK_OK(join(second, group));
		CHECK_OK(join(second, group));
		CHECK_OK(remote_call(first, join, group));

		CHECK_OK(remote_call(second, publish, group));
		CHECK_EQ(hear_once(first, group), second->remote.qpn);
		CHECK_EQ(hear_once(second, group), second->remote.qpn);
		CHECK_EQ(remote_call(first, hear_once, group), second->remote.qpn);
		remote_call(second, hear_nothing, NULL);
	}
}

TEST_EACH_API(membership_changes_take_effect_at_once)
{
	struct endpoint *ep = listening_pair();
	struct request *group = REQUEST(.seed = 0), *other = REQUEST(.seed = 1);

	CHECK_OK(join(ep, other));
	for (int round = 0; round < 2; round++) {
		CHECK_OK(remote_call(ep, publish, group));
		hear_nothing(ep, NULL);
		CHECK_OK(join(ep, group));
		CHECK_OK(remote_call(ep, publish, group));
		hear_once(ep, group);
		CHECK_OK(leave(ep, group));
	}
}

TEST(sender_hears_itself_and_survives_a_dead_member)
{
	struct endpoint *ep = listening_pair();
	struct request *group = REQUEST(.seed = 0);

	CHECK_OK(remote_call(ep, join, group));
	CHECK_OK(join(ep, group));
	CHECK_OK(publish(ep, group));
	CHECK_EQ(hear_once(ep, group), ep->qp->qp_num);

	peer_kill(ep->peer);
	CHECK_OK(publish(ep, group));
	hear_once(ep, group);
}

/* On a network a membership has its own socket, which a program must not starve by using another. */
TEST(member_hears_while_busy_with_other_traffic, udp)
{
	struct endpoint *ep = listening_pair(), *busy = endpoint_open(OPTIONS());
	struct request *group = REQUEST(.seed = 0);
	struct ibv_wc wc;

	busy->remote = endpoint_address(busy);
	bring_up(busy);
	CHECK_OK(join(ep, group));
	for (int round = 0; round < 2000 || !poll_wc(ep->recv_cq, &wc); round++) {
		CHECK_LE(round, 200000);
		if (round == 2000)
			remote_start(ep, publish, group);
		post_recv(busy, 1, KIB, 8);
		post_op(busy, IBV_WR_SEND, 2, 0, 8);
		EXPECT_SUCCESS(busy->recv_cq, 1);
		EXPECT_SUCCESS(busy->send_cq, 2);
	}
	CHECK_EQ(wc.src_qp, ep->remote.qpn);
	CHECK_OK(remote_result(ep));
}

TEST(misuse_is_refused, once)
{
	struct endpoint *ep = endpoint_open(UD);
	union ibv_gid unicast = endpoint_address(ep).gid;
	struct request *group = REQUEST(.seed = 0);

	CHECK_EQ(join(endpoint_open(OPTIONS()), group), EINVAL);
	CHECK_EQ(ibv_attach_mcast(ep->qp, &unicast, 0), EINVAL);
	CHECK_EQ(leave(ep, group), EINVAL);
	CHECK_OK(join(ep, group));
	CHECK_EQ(ibv_destroy_qp(ep->qp), EBUSY);
	CHECK_OK(leave(ep, group));
	endpoint_close(ep);
}

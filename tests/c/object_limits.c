/* Each reported count of objects can be reached, and the next one is refused until one is freed. */
#include "support/srq.h"
#include "support/test.h"

#define MAX_PROCESSES 250

/* Its own objects count too: one PD, MR and QP, and two CQs. */
static struct endpoint *ep;

static struct ibv_device_attr_ex open_and_query(void)
{
	struct ibv_device_attr_ex attr;

	ep = endpoint_open(OPTIONS(.type = IBV_QPT_UD, .depth = 1, .max_sge = 1));
	ep->remote = endpoint_address(ep);
	CHECK_OK(ibv_query_device_ex(ep->context, NULL, &attr));
	return attr;
}

#define CHECK_ROOM_FOR(count, make, destroy)                    \
	do {                                                    \
		typeof(make) last = NULL;                       \
		for (long left = (count); left; left--)         \
			if (!(last = (make)))                   \
				FAIL("%ld short: %m", left);    \
		CHECK_REFUSED(make, ENOMEM);                    \
		CHECK_OK(destroy(last));                        \
		MUST(make);                                     \
	} while (0)

TEST(protection_domains)
{
	CHECK_ROOM_FOR(open_and_query().orig_attr.max_pd - 1, ibv_alloc_pd(ep->context),
		       ibv_dealloc_pd);
}

TEST(regions)
{
	int limit = open_and_query().orig_attr.max_mr;

	CHECK_GE(limit, 1000000);
	CHECK_ROOM_FOR(limit - 1, ibv_reg_mr(ep->pd, ep->buffer.data, 8, ACCESS_ALL), ibv_dereg_mr);
}

TEST(windows)
{
	CHECK_ROOM_FOR(open_and_query().orig_attr.max_mw, ibv_alloc_mw(ep->pd, IBV_MW_TYPE_2),
		       ibv_dealloc_mw);
}

TEST(address_handles)
{
	int limit = open_and_query().orig_attr.max_ah;
	struct ibv_ah_attr path = path_to_remote(ep);

	CHECK_ROOM_FOR(limit, ibv_create_ah(ep->pd, &path), ibv_destroy_ah);
}

TEST(cqs)
{
	CHECK_ROOM_FOR(open_and_query().orig_attr.max_cq - 2,
		       ibv_create_cq(ep->context, 1, NULL, NULL, 0), ibv_destroy_cq);
}

TEST(qps)
{
	int limit = open_and_query().orig_attr.max_qp;
	struct ibv_qp_init_attr_ex attr = qp_init_attr(ep);

	CHECK_GE(limit, 65000);
	CHECK_ROOM_FOR(limit - 1, ibv_create_qp_ex(ep->context, &attr), ibv_destroy_qp);
}

TEST(srqs)
{
	struct ibv_srq_init_attr attr = { .attr = { .max_wr = 1, .max_sge = 1 } };

	CHECK_ROOM_FOR(open_and_query().orig_attr.max_srq, ibv_create_srq(ep->pd, &attr),
		       ibv_destroy_srq);
}

TEST(device_memory)
{
	struct ibv_alloc_dm_attr attr = { .length = open_and_query().max_dm_size + 1 };

	CHECK_REFUSED(ibv_alloc_dm(ep->context, &attr), EINVAL);
	attr.length /= 2;
	CHECK_ROOM_FOR(2, ibv_alloc_dm(ep->context, &attr), ibv_free_dm);
}

static union ibv_gid group(int number)
{
	return (union ibv_gid){ .raw = { 0xff, 0x0e, [14] = number >> 8, number } };
}

static int join(struct ibv_qp *qp, int number)
{
	union ibv_gid gid = group(number);

	return ibv_attach_mcast(qp, &gid, 0);
}

TEST(multicast_groups_and_members)
{
	struct ibv_device_attr attr = open_and_query().orig_attr;
	union ibv_gid first = group(0);

	CHECK_LE(attr.max_total_mcast_qp_attach, attr.max_mcast_grp * attr.max_mcast_qp_attach);
	for (int number = 0; number < attr.max_mcast_grp; number++)
		CHECK_OK(join(ep->qp, number));
	CHECK_EQ(join(ep->qp, attr.max_mcast_grp), ENOMEM);
	CHECK_OK(ibv_detach_mcast(ep->qp, &first, 0));
	CHECK_OK(join(ep->qp, attr.max_mcast_grp));

	for (int members = 1; members < attr.max_mcast_qp_attach; members++)
		CHECK_OK(join(create_qp(ep), 1));
	CHECK_EQ(join(create_qp(ep), 1), ENOMEM);
}

static struct ibv_context *try_to_open(void)
{
	static struct ibv_device **list;

	list = list ?: MUST(ibv_get_device_list(NULL));
	return ibv_open_device(MUST(list[0]));
}

/* Sends one datagram to the hub. The first process is the hub, and waits for all of them. */
static void call_hub(struct peer *parent, const struct address *hub)
{
	int callers = hub ? 0 : MAX_PROCESSES;

	ep = endpoint_open(OPTIONS(.type = IBV_QPT_UD, .size = KIB, .depth = callers + 1));
	ep->remote = hub ? *hub : endpoint_address(ep);
	bring_up(ep);
	for (int i = 0; i < callers; i++)
		post_recv(ep, i, 0, KIB);
	post_op(ep, IBV_WR_SEND, 0, 0, 8);
	EXPECT_SUCCESS(ep->send_cq, 0);
	peer_send(parent, &ep->remote, sizeof(ep->remote));
	for (int i = 0; i < callers; i++)
		EXPECT_SUCCESS(ep->recv_cq, i);
}

TEST(processes)
{
	struct address hub;
	struct peer *last = NULL;

	for (int i = 0; i < MAX_PROCESSES; i++) {
		last = peer_fork();
		if (!last->is_child)
			return call_hub(last, i ? &hub : NULL);
		peer_recv(last, &hub, sizeof(hub));
	}
	CHECK(!try_to_open());
	peer_kill(last);
	WAIT_UNTIL(try_to_open());
}

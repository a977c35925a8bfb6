/* The GID and P_Key tables, and the P_Key and Q_Key checks with their counters. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include "support/remote.h"

#define FULL_MEMBER 0
#define LIMITED_MEMBER 1
#define USE_OWN_QKEY 0x80000000

static struct ibv_port_attr query_port(struct ibv_context *context)
{
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(context, PORT, &port));
	return port;
}

TEST(gid_queries_agree)
{
	static const union ibv_gid loopback = { .raw = { [10] = 0xff, 0xff, 127, 0, 0, 1 } };
	struct ibv_context *context = open_device();
	int length = query_port(context).gid_tbl_len;
	struct ibv_gid_entry table[length], entry, *next = table;
	ssize_t used = ibv_query_gid_table(context, table, length, 0);
	union ibv_gid gid;

	CHECK_GE(used, 1);
	CHECK_OK(memcmp(&table[0].gid, &loopback, sizeof(gid)));
	CHECK_EQ(table[0].ndev_ifindex, if_nametoindex("lo"));
	for (int index = 0; index < length; index++) {
		int error = ibv_query_gid_ex(context, PORT, index, &entry, 0);

		note("index %d", index);
		CHECK_OK(ibv_query_gid(context, PORT, index, &gid));
		if (error) {
			CHECK_EQ(error, ENODATA);
			CHECK_FILLED(&gid, sizeof(gid), 0);
			continue;
		}
		CHECK_EQ(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
		CHECK_OK(memcmp(&entry.gid, &gid, sizeof(gid)));
		CHECK_OK(memcmp(&entry, next++, sizeof(entry)));
	}
	CHECK_EQ(next - table, used);
	CHECK_NE(ibv_query_gid(context, PORT, length, &gid), 0);
	CHECK_NE(ibv_query_gid(context, PORT + 1, 0, &gid), 0);
}

static bool has_ipv4_gid(struct ibv_context *context, const struct in_addr *address)
{
	union ibv_gid wanted = { .raw = { [10] = 0xff, 0xff } }, gid;

	memcpy(wanted.raw + 12, address, sizeof(*address));
	for (int index = 0; !ibv_query_gid(context, PORT, index, &gid); index++)
		if (!memcmp(&gid, &wanted, sizeof(gid)))
			return true;
	return false;
}

TEST(gid_table_holds_each_local_address)
{
	struct ibv_context *context = open_device();
	struct ifaddrs *list;

	CHECK_OK(getifaddrs(&list));
	for (struct ifaddrs *each = list; each; each = each->ifa_next) {
		struct sockaddr_in *address = (struct sockaddr_in *)each->ifa_addr;

		note("%s", each->ifa_name);
		if (address && address->sin_family == AF_INET && (each->ifa_flags & IFF_UP))
			CHECK(has_ipv4_gid(context, &address->sin_addr));
	}
}

TEST(pkey_table_has_both_memberships)
{
	static const uint16_t pkeys[] = { [FULL_MEMBER] = 0xffff, [LIMITED_MEMBER] = 0x7fff };
	struct endpoint *ep = endpoint_open(OPTIONS(.pkey_index = ARRAY_SIZE(pkeys)));
	struct ibv_qp_attr attr;
	int mask = qp_attr_for(ep, IBV_QPS_INIT, &attr);
	__be16 pkey;

	CHECK_EQ(query_port(ep->context).pkey_tbl_len, ARRAY_SIZE(pkeys));
	FOR_EACH(want, pkeys) {
		CHECK_OK(ibv_query_pkey(ep->context, PORT, want - pkeys, &pkey));
		CHECK_EQ(ntohs(pkey), *want);
		CHECK_EQ(ibv_get_pkey_index(ep->context, PORT, pkey), want - pkeys);
	}
	CHECK_NE(ibv_query_pkey(ep->context, PORT, ARRAY_SIZE(pkeys), &pkey), 0);
	CHECK_EQ(ibv_modify_qp(ep->qp, &attr, mask), EINVAL);
}

static void expect_dropped(struct endpoint *ep)
{
	EXPECT_NO_WC(ep->recv_cq);
	CHECK_UNTOUCHED(&ep->buffer);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_RTS);
}

TEST(two_limited_members_cannot_talk, each_mode)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_UD, IBV_QPT_UC, IBV_QPT_RC };

	FOR_EACH(type, types) {
		struct endpoint *ep = with_remote(OPTIONS(.type = *type,
							  .pkey_index = LIMITED_MEMBER,
							  .timeout = 14, .retry_cnt = 1));
		uint32_t before = query_port(ep->context).bad_pkey_cntr;

		note("type %d", *type);
		post_recv(ep, 1, 0, KIB);
		REMOTE_GETS(*type == IBV_QPT_RC ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS, ep,
			    IBV_WR_SEND, .length = 100);
		WAIT_UNTIL(query_port(ep->context).bad_pkey_cntr > before);
		expect_dropped(ep);

		ep->options.pkey_index = FULL_MEMBER;
		remote_connect(ep, ep->peer);
		before = query_port(ep->context).bad_pkey_cntr;
		post_recv(ep, 2, 0, KIB);
		REMOTE_SENDS(ep, 100, 0);
		EXPECT_SUCCESS(ep->recv_cq, 2);
		CHECK_EQ(query_port(ep->context).bad_pkey_cntr, before);
		CHECK_EQ(query_port(ep->context).qkey_viol_cntr, 0);
	}
}

TEST_EACH_API(wrong_qkey_is_dropped_and_counted, each_mode)
{
	struct endpoint *ep = with_remote(OPTIONS(.type = IBV_QPT_UD));
	uint32_t before = query_port(ep->context).qkey_viol_cntr;

	post_recv(ep, 1, 0, KIB);
	for (int i = 1; i <= 3; i++)
		REMOTE_DOES(ep, IBV_WR_SEND, .length = 100, .qkey = QKEY + i);
	WAIT_UNTIL(query_port(ep->context).qkey_viol_cntr == before + 3);
	expect_dropped(ep);

	REMOTE_DOES(ep, IBV_WR_SEND, .length = 100, .qkey = USE_OWN_QKEY);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	CHECK_EQ(query_port(ep->context).qkey_viol_cntr, before + 3);
	CHECK_EQ(query_port(ep->context).bad_pkey_cntr, 0);
}

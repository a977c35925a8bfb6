/* How connecting fails, and what the connection manager refuses. */
#include <rdma/rdma_cma_abi.h>

#include "cm.h"

/* Reasons for a rejection, and the results of a lookup. */
enum { NO_SUCH_SERVICE = 8, BY_CONSUMER = 28, VENDOR_OPTION = 35 };
enum { LOOKUP_UNSUPPORTED = 1, LOOKUP_REJECTED = 2 };

/* For documentation; no host has it. */
#define ELSEWHERE "198.51.100.1"

static void set_flag(struct rdma_cm_id *id, int option)
{
	CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, option, &(int){ 1 }, sizeof(int)));
}

TEST(no_listener_rejects)
{
	struct rdma_cm_id *other = listen_on("127.0.0.9", RDMA_PS_TCP, 1);
	struct rdma_cm_id *lookup = resolve(new_id(new_channel(), RDMA_PS_UDP), LOOPBACK, 7000);

	EXPECT_EVENT(request(resolved_id(LOOPBACK, 7000)), REJECTED, NO_SUCH_SERVICE);
	EXPECT_EVENT(request(resolved_id(LOOPBACK, port_of(other))), REJECTED, NO_SUCH_SERVICE);
	EXPECT_EVENT(request(lookup), UNREACHABLE, LOOKUP_UNSUPPORTED);
}

TEST(a_rejection_carries_its_reason_and_data)
{
	static const struct {
		enum rdma_port_space ps;
		int (*reject)(struct rdma_cm_id *, const void *, uint8_t);
		enum rdma_cm_event_type event;
		int status, room;
	} ways[] = {
		{ RDMA_PS_TCP, rdma_reject, RDMA_CM_EVENT_REJECTED, BY_CONSUMER, 148 },
		{ RDMA_PS_TCP, rdma_reject_ece, RDMA_CM_EVENT_REJECTED, VENDOR_OPTION, 148 },
		{ RDMA_PS_UDP, rdma_reject, RDMA_CM_EVENT_UNREACHABLE, LOOKUP_REJECTED, 136 },
	};
	uint8_t why[256];

	fill_pattern(why, sizeof(why), 3);
	FOR_EACH(way, ways) {
		struct rdma_cm_id *listener = listen_on(LOOPBACK, way->ps, 1), *passive;
		struct rdma_cm_id *active = new_id(new_channel(), way->ps);
		struct event event;

		request(resolve(active, LOOPBACK, port_of(listener)));
		passive = EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id;
		CHECK_FAILS(way->reject(passive, why, way->room + 1), EINVAL);
		CHECK_OK(way->reject(passive, why, way->room));
		event = expect_event(HERE, active->channel, way->event, way->status);
		CHECK_PATTERN(event.data, way->room, 3);
		CHECK_FAILS(way->reject(passive, NULL, 0), EINVAL);
	}
}

TEST(requests_that_nobody_will_answer_are_rejected)
{
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	struct rdma_cm_id *first = request(resolved_id(LOOPBACK, port_of(listener))), *unread;

	/* The backlog is full. */
	EXPECT_EVENT(request(resolved_id(LOOPBACK, port_of(listener))), REJECTED, BY_CONSUMER);
	CHECK_OK(rdma_destroy_id(EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id));
	EXPECT_EVENT(first, REJECTED, BY_CONSUMER);

	unread = request(resolved_id(LOOPBACK, port_of(listener)));
	EXPECT_NO_EVENT(unread);
	CHECK_OK(rdma_destroy_id(listener));
	EXPECT_EVENT(unread, REJECTED, BY_CONSUMER);
}

TEST(a_withdrawn_request_cannot_be_accepted)
{
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1), *passive;

	CHECK_OK(rdma_destroy_id(request(resolved_id(LOOPBACK, port_of(listener)))));
	passive = EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id;
	CHECK_FAILS(rdma_accept(passive, &(struct rdma_conn_param){ .qp_num = 8 }), EINVAL);
	CHECK_OK(rdma_destroy_id(passive));
}

TEST(a_used_port_is_refused)
{
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1), *ids[4];
	int port = port_of(listener);

	FOR_EACH(id, ids)
		*id = new_id(new_channel(), RDMA_PS_TCP);
	CHECK_FAILS(rdma_bind_addr(ids[0], address(LOOPBACK, port)), EADDRNOTAVAIL);
	CHECK_FAILS(rdma_bind_addr(ids[0], address("0.0.0.0", port)), EADDRNOTAVAIL);
	CHECK_FAILS(rdma_bind_addr(ids[0], address("::", port)), EADDRNOTAVAIL);
	CHECK_OK(rdma_bind_addr(new_id(new_channel(), RDMA_PS_UDP), address(LOOPBACK, port)));
	set_flag(ids[0], RDMA_OPTION_ID_AFONLY);
	CHECK_OK(rdma_bind_addr(ids[0], address("::", port)));

	/* Closing the channel is enough to free the port. */
	rdma_destroy_event_channel(listener->channel);
	for (int i = 1; i < 3; i++) {
		set_flag(ids[i], RDMA_OPTION_ID_REUSEADDR);
		CHECK_OK(rdma_bind_addr(ids[i], address(LOOPBACK, port)));
	}
	CHECK_FAILS(rdma_bind_addr(ids[3], address(LOOPBACK, port)), EADDRNOTAVAIL);
	CHECK_FAILS(rdma_listen(ids[1], 1), EADDRNOTAVAIL);
	CHECK_OK(rdma_destroy_id(ids[2]));
	CHECK_OK(rdma_listen(ids[1], 1));
}

enum { REUSE = 1, ONE_FAMILY = 2, BOTH_FAMILIES = 4, LISTEN = 8, RESOLVE = 16, LATE = 32 };

static void set_options(struct rdma_cm_id *id, int how)
{
	if (how & REUSE)
		set_flag(id, RDMA_OPTION_ID_REUSEADDR);
	if (how & (ONE_FAMILY | BOTH_FAMILIES))
		CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY,
					 &(int){ how & ONE_FAMILY }, sizeof(int)));
}

/* Returns 0, or the errno of the first step that fails. */
static int occupy(struct rdma_event_channel *channel, const char *ip, int how)
{
	struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);

	set_options(id, how & LATE ? 0 : how);
	if (rdma_bind_addr(id, address(ip, 7000)))
		return errno;
	set_options(id, how & LATE ? how : 0);
	if (how & RESOLVE)
		resolve(id, OWN_IPV4, 9);
	return how & LISTEN && rdma_listen(id, 1) ? errno : 0;
}

/* The answers are those of Linux's cma_check_port(). */
TEST(addresses_clash_as_in_linux, lone_host)
{
	static const struct {
		const char *first;
		int first_how;
		const char *second;
		int second_how, error;
	} rows[] = {
		{ OWN_IPV4, 0, OWN_IPV4, 0, EADDRINUSE },
		{ OWN_IPV6, 0, OWN_IPV6, 0, EADDRINUSE },
		{ OWN_IPV4, 0, OWN_IPV6, 0, 0 },
		{ OWN_IPV6, 0, LINK_LOCAL, 0, 0 },
		{ "0.0.0.0", 0, "0.0.0.0", 0, EADDRNOTAVAIL },
		{ "0.0.0.0", 0, OWN_IPV4, 0, EADDRNOTAVAIL },
		{ OWN_IPV4, 0, "0.0.0.0", 0, EADDRNOTAVAIL },
		{ OWN_IPV4, 0, LOOPBACK, 0, EADDRNOTAVAIL },
		{ "127.0.0.9", 0, LOOPBACK, 0, EADDRNOTAVAIL },
		{ "::1", 0, OWN_IPV6, 0, EADDRNOTAVAIL },
		{ "::", 0, OWN_IPV4, 0, EADDRNOTAVAIL },
		{ "0.0.0.0", 0, OWN_IPV6, 0, EADDRNOTAVAIL },
		{ "0.0.0.0", 0, OWN_IPV6, ONE_FAMILY, 0 },
		{ "::", ONE_FAMILY, "0.0.0.0", 0, 0 },
		{ "::", ONE_FAMILY | LATE, "0.0.0.0", 0, 0 },
		{ "::", ONE_FAMILY, "0.0.0.0", BOTH_FAMILIES, EADDRNOTAVAIL },
		{ "::", ONE_FAMILY, "::", ONE_FAMILY, EADDRNOTAVAIL },
		{ OWN_IPV4, REUSE, OWN_IPV4, REUSE, 0 },
		{ OWN_IPV4, REUSE | LATE, OWN_IPV4, REUSE, 0 },
		{ OWN_IPV4, REUSE, OWN_IPV4, 0, EADDRINUSE },
		{ OWN_IPV4, 0, OWN_IPV4, REUSE, EADDRINUSE },
		{ OWN_IPV4, REUSE | LISTEN, OWN_IPV4, REUSE, EADDRINUSE },
		{ OWN_IPV4, REUSE, OWN_IPV4, REUSE | LISTEN, EADDRINUSE },
		{ "0.0.0.0", REUSE, OWN_IPV4, REUSE | LISTEN, EADDRNOTAVAIL },
		{ "0.0.0.0", RESOLVE, OWN_IPV4, 0, EADDRINUSE },
		{ "0.0.0.0", RESOLVE, OWN_IPV6, 0, 0 },
	};

	FOR_EACH(row, rows) {
		struct rdma_event_channel *channel = new_channel();

		note("%s (%d), then %s (%d)", row->first, row->first_how, row->second,
		     row->second_how);
		CHECK_OK(occupy(channel, row->first, row->first_how));
		CHECK_EQ(occupy(channel, row->second, row->second_how), row->error);
		rdma_destroy_event_channel(channel);
	}
}

TEST(ipv6_keeps_to_itself_with_bindv6only, elsewhere)
{
	struct rdma_event_channel *channel = new_channel();

	CHECK_OK(occupy(channel, "::", LISTEN));
	CHECK_OK(occupy(channel, "0.0.0.0", LISTEN));
}

TEST(foreign_addresses_are_refused, elsewhere)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);

	CHECK_FAILS(rdma_bind_addr(id, address(ELSEWHERE, 0)), EADDRNOTAVAIL);
	CHECK_FAILS(rdma_bind_addr(id, address(LOOPBACK, 80)), EACCES);
	CHECK_OK(rdma_resolve_addr(id, NULL, address(ELSEWHERE, 7000), DEADLINE_MS));
	EXPECT_EVENT(id, ADDR_ERROR, -ENODEV);
	resolve(id, LOOPBACK, 7000);
}

TEST(a_killed_peer_disconnects)
{
	struct peer *peer = peer_fork();
	struct rdma_cm_id *id;

	if (!peer->is_child) {
		id = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
		peer_swap(peer, port_of(id));
		id = EXPECT_EVENT(id, CONNECT_REQUEST, 0).cm.id;
		add_qp(id, NULL);
		CHECK_OK(rdma_accept(id, NULL));
		pause();
	}
	id = resolved_id(LOOPBACK, peer_swap(peer, 0));
	add_qp(id, NULL);
	CHECK_OK(rdma_connect(id, NULL));
	EXPECT_EVENT(id, ESTABLISHED, 0);
	peer_kill(peer);
	EXPECT_EVENT(id, DISCONNECTED, 0);
	CHECK_OK(rdma_bind_addr(new_id(id->channel, RDMA_PS_TCP), rdma_get_peer_addr(id)));
}

TEST(calls_out_of_turn_are_refused)
{
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	struct rdma_cm_id *id = resolved_id(LOOPBACK, port_of(listener));
	uint8_t data[57] = {};
	struct rdma_conn_param param = { data, sizeof(data), .qp_num = 7 };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
	int mask = 0;

	CHECK_FAILS(rdma_connect(id, &param), EINVAL);
	param.private_data_len = 0;
	CHECK_FAILS(rdma_connect(listener, &param), EINVAL);
	CHECK_FAILS(rdma_accept(id, &param), EINVAL);
	CHECK_FAILS(rdma_reject(id, NULL, 0), EINVAL);
	CHECK_FAILS(rdma_disconnect(id), EINVAL);
	CHECK_FAILS(rdma_listen(id, 1), EINVAL);
	CHECK_FAILS(rdma_resolve_route(id, 1), EINVAL);
	CHECK_FAILS(rdma_bind_addr(id, address(LOOPBACK, 0)), EINVAL);
	CHECK_FAILS(rdma_init_qp_attr(id, &attr, &mask), EINVAL);
	CHECK_FAILS(rdma_join_multicast(id, address("239.1.2.3", 0), NULL), EINVAL);
	CHECK_FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &mask, 4), EINVAL);
	CHECK_FAILS(rdma_set_option(id, RDMA_OPTION_ID, 99, &mask, 4), ENOSYS);
	check_carries(id, establish(id, listener, NULL));
}

TEST(malformed_commands_get_errors)
{
	struct pair pair = connect_ids(LOOPBACK, LOOPBACK);
	struct ucma_abi_destroy_id_resp response;
	struct ucma_abi_destroy_id good = { UCMA_CMD_DESTROY_ID, sizeof(good) - 8, sizeof(response),
					    (uintptr_t)&response, .id = 1 << 30 }, bad;
	int fd = new_channel()->fd;

#define CHECK_DAMAGED(change, size, error)                 \
	do {                                               \
		bad = good;                                \
		change;                                    \
		CHECK_FAILS(write(fd, &bad, size), error); \
	} while (0)

	CHECK_DAMAGED(, sizeof(bad), ENOENT);
	for (size_t size = 0; size < sizeof(bad); size++)
		CHECK_DAMAGED(, size, EINVAL);
	CHECK_DAMAGED(bad.cmd = 1000, sizeof(bad), EINVAL);
	CHECK_DAMAGED(bad.cmd = UCMA_CMD_GET_OPTION, sizeof(bad), ENOSYS);
	CHECK_DAMAGED(bad.cmd = UCMA_CMD_CONNECT, sizeof(bad), EINVAL);
	CHECK_DAMAGED(bad.out = 1, sizeof(bad), ENOSPC);
	CHECK_DAMAGED(bad.response = 0, sizeof(bad), EFAULT);
	/* The pair's ids, which belong to other channels. */
	for (int id = 0; id < 3; id++)
		CHECK_DAMAGED(bad.id = id, sizeof(bad), EINVAL);
	check_carries(pair.active, pair.passive);
}

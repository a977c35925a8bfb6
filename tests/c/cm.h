/* What the connection manager's test programs share. */
#ifndef CM_H
#define CM_H

#include <fcntl.h>
#include <netdb.h>
#include <rdma/rdma_verbs.h>

#include "support/test.h"

#define LOOPBACK "127.0.0.1"

/* Tests in a namespace have these, beside loopback. */
#define OWN_IPV4 "192.0.2.1"
#define OWN_IPV6 "2001:db8::1"
#define LINK_LOCAL "fe80::1%eth0"

/* For librdmacm's calls, which return -1 and set errno. */
#define CHECK_FAILS(call, error)        \
	do {                            \
		CHECK_EQ(call, -1);     \
		CHECK_EQ(errno, error); \
	} while (0)

/* A copy of an event that has been acknowledged. */
struct event {
	struct rdma_cm_event cm;
	uint8_t data[256];
};

/* A connection within one process, with a channel for each end. */
struct pair {
	struct rdma_cm_id *listener, *active, *passive;
};

static inline struct rdma_event_channel *new_channel(void)
{
	return MUST(rdma_create_event_channel());
}

static inline struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space ps)
{
	struct rdma_cm_id *id;

	CHECK_OK(rdma_create_id(channel, &id, NULL, ps));
	return id;
}

/* Good until the next call. */
static inline struct sockaddr *address(const char *ip, int port)
{
	static struct sockaddr_storage storage;
	struct addrinfo *found;
	char service[8];

	snprintf(service, sizeof(service), "%d", port);
	CHECK_OK(getaddrinfo(ip, service, &(struct addrinfo){ .ai_flags = AI_NUMERICHOST }, &found));
	memcpy(&storage, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return (struct sockaddr *)&storage;
}

static inline int port_of(struct rdma_cm_id *id)
{
	return be16toh(rdma_get_src_port(id));
}

#define EXPECT_EVENT(id, type, status) \
	expect_event(HERE, (id)->channel, RDMA_CM_EVENT_##type, status)
#define EXPECT_NO_EVENT(id) expect_unreadable(HERE, (id)->channel->fd, "a CM event")

/* Skips TIMEWAIT_EXIT, which comes a second after a disconnection, unless that is wanted. */
static inline struct event expect_event(const char *where, struct rdma_event_channel *channel,
					enum rdma_cm_event_type type, int status)
{
	struct rdma_cm_event *got;
	struct event copy = {};

	do {
		if (!is_readable(channel->fd, DEADLINE_MS) || rdma_get_cm_event(channel, &got))
			fail_at(where, "no %s", rdma_event_str(type));
		copy.cm = *got;
		if (got->param.conn.private_data_len)
			memcpy(copy.data, got->param.conn.private_data,
			       got->param.conn.private_data_len);
		CHECK_OK(rdma_ack_cm_event(got));
	} while (copy.cm.event != type && copy.cm.event == RDMA_CM_EVENT_TIMEWAIT_EXIT);
	if (copy.cm.event != type || copy.cm.status != status)
		fail_at(where, "got %s with status %d, wanted %s with %d",
			rdma_event_str(copy.cm.event), copy.cm.status, rdma_event_str(type), status);
	return copy;
}

static inline struct rdma_cm_id *listen_on(const char *ip, enum rdma_port_space ps, int backlog)
{
	struct rdma_cm_id *id = new_id(new_channel(), ps);

	CHECK_OK(rdma_bind_addr(id, address(ip, 0)));
	CHECK_OK(rdma_listen(id, backlog));
	return id;
}

static inline struct rdma_cm_id *resolve(struct rdma_cm_id *id, const char *ip, int port)
{
	CHECK_OK(rdma_resolve_addr(id, NULL, address(ip, port), DEADLINE_MS));
	EXPECT_EVENT(id, ADDR_RESOLVED, 0);
	CHECK_OK(rdma_resolve_route(id, DEADLINE_MS));
	EXPECT_EVENT(id, ROUTE_RESOLVED, 0);
	return id;
}

static inline struct rdma_cm_id *resolved_id(const char *ip, int port)
{
	return resolve(new_id(new_channel(), RDMA_PS_TCP), ip, port);
}

/* With `cq` NULL, librdmacm makes CQs and their channels. */
static inline void add_qp(struct rdma_cm_id *id, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .qp_type = id->qp_type,
					 .cap = { 2, 2, 1, 1, 64 }, .sq_sig_all = 1 };

	CHECK_OK(rdma_create_qp(id, NULL, &attr));
}

/* Sends a request that names no real QP. */
static inline struct rdma_cm_id *request(struct rdma_cm_id *id)
{
	CHECK_OK(rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 7 }));
	return id;
}

/* Connects a resolved id to its listener, and returns the other end. */
static inline struct rdma_cm_id *establish(struct rdma_cm_id *active, struct rdma_cm_id *listener,
					   struct ibv_cq *cq)
{
	struct rdma_cm_id *passive;

	add_qp(active, cq);
	CHECK_OK(rdma_connect(active, NULL));
	passive = EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id;
	add_qp(passive, cq);
	CHECK_OK(rdma_accept(passive, NULL));
	CHECK(EXPECT_EVENT(active, ESTABLISHED, 0).cm.id == active);
	CHECK(EXPECT_EVENT(passive, ESTABLISHED, 0).cm.id == passive);
	return passive;
}

static inline struct pair connect_ids(const char *listen_ip, const char *connect_ip)
{
	struct pair pair = { .listener = listen_on(listen_ip, RDMA_PS_TCP, 1) };

	pair.active = resolved_id(connect_ip, port_of(pair.listener));
	pair.passive = establish(pair.active, pair.listener, NULL);
	return pair;
}

/* Sends one message, and checks it on arrival. The two ids may share one CQ. */
static inline void check_carries(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	uint8_t sent[32], received[sizeof(sent)] = {};
	struct ibv_mr *mr = MUST(rdma_reg_msgs(to, received, sizeof(received)));

	fill_pattern(sent, sizeof(sent), from->qp->qp_num);
	CHECK_OK(rdma_post_recv(to, NULL, received, sizeof(received), mr));
	CHECK_OK(rdma_post_send(from, NULL, sent, sizeof(sent), NULL, IBV_SEND_INLINE));
	EXPECT_SUCCESS(from->qp->send_cq, 0);
	EXPECT_SUCCESS(to->qp->recv_cq, 0);
	CHECK_PATTERN(received, sizeof(sent), from->qp->qp_num);
	CHECK_OK(rdma_dereg_mr(mr));
}

#endif

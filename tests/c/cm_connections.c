/* Connections, lookups and multicast through librdmacm, when all goes well. */
#include "cm.h"

static bool is_at(struct sockaddr *found, const char *ip, int port)
{
	return !memcmp(found, address(ip, port), found->sa_family == AF_INET ? 8 : 24);
}

TEST(every_local_address_works, lone_host)
{
	static const char *const routes[][2] = {
		{ LOOPBACK, LOOPBACK }, { "0.0.0.0", LOOPBACK }, { "0.0.0.0", "127.0.0.9" },
		{ OWN_IPV4, OWN_IPV4 }, { "0.0.0.0", OWN_IPV4 }, { "::1", "::1" },
		{ "::", "::1" },	{ OWN_IPV6, OWN_IPV6 },	 { "::", OWN_IPV4 },
		{ "::", LINK_LOCAL },	{ LINK_LOCAL, LINK_LOCAL },
	};

	FOR_EACH(route, routes) {
		const char *ip = (*route)[1];
		struct pair pair;

		note("%s to %s", ip, (*route)[0]);
		pair = connect_ids((*route)[0], ip);
		CHECK(is_at(rdma_get_local_addr(pair.passive), ip, port_of(pair.listener)));
		CHECK(is_at(rdma_get_peer_addr(pair.passive), ip, port_of(pair.active)));
		CHECK(is_at(rdma_get_local_addr(pair.active), ip, port_of(pair.active)));
		check_carries(pair.active, pair.passive);
		check_carries(pair.passive, pair.active);
	}
}

TEST(only_a_specific_address_has_a_device)
{
	struct rdma_cm_id *any = listen_on("0.0.0.0", RDMA_PS_TCP, 1);
	struct rdma_cm_id *one = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	struct rdma_cm_id *unbound = new_id(new_channel(), RDMA_PS_TCP);

	CHECK(!any->verbs);
	CHECK(!strcmp(one->verbs->device->name, "softhca0"));
	CHECK_EQ(one->port_num, 1);
	CHECK_OK(rdma_listen(unbound, 1));
	CHECK_GE(port_of(unbound), 1024);
	CHECK_NE(port_of(any), port_of(one));
}

static struct ibv_qp_attr attributes(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(id->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT, &init));
	return attr;
}

TEST(parameters_and_options_reach_both_qps, each_mode)
{
	uint8_t question[56], answer[196], tos = 0x68, timeout = 12;
	struct rdma_conn_param ask = { question, sizeof(question), .responder_resources = 2,
				       .initiator_depth = 3, .retry_count = 15, .rnr_retry_count = 4 };
	struct rdma_conn_param grant = { answer, sizeof(answer), .responder_resources = 1,
					 .initiator_depth = 2, .rnr_retry_count = 5 };
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1), *passive;
	struct rdma_cm_id *active = new_id(new_channel(), RDMA_PS_TCP);
	struct ibv_qp_attr ours, theirs;
	struct event event;

	fill_pattern(question, sizeof(question), 1);
	fill_pattern(answer, sizeof(answer), 2);
	CHECK_OK(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
	CHECK_OK(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	add_qp(resolve(active, LOOPBACK, port_of(listener)), NULL);
	CHECK_OK(rdma_connect(active, &ask));

	event = EXPECT_EVENT(listener, CONNECT_REQUEST, 0);
	CHECK(event.cm.listen_id == listener);
	CHECK_EQ(event.cm.param.conn.private_data_len, sizeof(question));
	CHECK_PATTERN(event.data, sizeof(question), 1);
	CHECK_EQ(event.cm.param.conn.responder_resources, 3);
	CHECK_EQ(event.cm.param.conn.initiator_depth, 2);
	CHECK_EQ(event.cm.param.conn.qp_num, active->qp->qp_num);
	passive = event.cm.id;
	add_qp(passive, NULL);
	CHECK_OK(rdma_accept(passive, &grant));
	event = EXPECT_EVENT(active, ESTABLISHED, 0);
	CHECK_PATTERN(event.data, sizeof(answer), 2);

	ours = attributes(active);
	theirs = attributes(passive);
	CHECK(ours.qp_state == IBV_QPS_RTS && theirs.qp_state == IBV_QPS_RTS);
	CHECK(ours.max_rd_atomic == 1 && theirs.max_dest_rd_atomic == 1);
	CHECK(ours.max_dest_rd_atomic == 2 && theirs.max_rd_atomic == 2);
	CHECK(ours.retry_cnt == 7 && theirs.retry_cnt == 7);
	CHECK(ours.rnr_retry == 5 && theirs.rnr_retry == 4);
	CHECK(ours.timeout == timeout && theirs.timeout == timeout);
	CHECK(ours.ah_attr.grh.traffic_class == tos && theirs.ah_attr.grh.traffic_class == tos);
	CHECK(ours.sq_psn == theirs.rq_psn && ours.rq_psn == theirs.sq_psn);
}

TEST(both_ends_hear_of_a_disconnection)
{
	struct pair pair = connect_ids(LOOPBACK, LOOPBACK);

	CHECK_OK(rdma_disconnect(pair.passive));
	EXPECT_EVENT(pair.active, DISCONNECTED, 0);
	CHECK_EQ(attributes(pair.active).qp_state, IBV_QPS_RTS);
	EXPECT_NO_EVENT(pair.passive);
	CHECK_OK(rdma_disconnect(pair.active));
	EXPECT_EVENT(pair.passive, DISCONNECTED, 0);
	EXPECT_EVENT(pair.active, TIMEWAIT_EXIT, 0);
	EXPECT_EVENT(pair.passive, TIMEWAIT_EXIT, 0);
	CHECK_OK(rdma_disconnect(pair.active));
	EXPECT_NO_EVENT(pair.active);
}

/*
 * Over packets, its acknowledgement may still be in a socket when the sender ends the QP. The
 * sender's polling keeps the device's own thread from taking it.
 */
TEST(a_message_that_arrived_is_not_flushed_by_the_disconnection, packets)
{
	struct peer *peer = peer_fork();
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1), *id;
	int port = peer_swap(peer, port_of(listener));
	struct ibv_wc wc;

	for (int round = 0; round < 50; round++) {
		if (peer->is_child) {
			id = EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id;
			add_qp(id, NULL);
			CHECK_OK(rdma_post_recvv(id, NULL, NULL, 0));
			CHECK_OK(rdma_post_recvv(id, NULL, NULL, 0));
			CHECK_OK(rdma_accept(id, NULL));
			EXPECT_EVENT(id, ESTABLISHED, 0);
			EXPECT_SUCCESS(id->recv_cq, 0);
			EXPECT_SUCCESS(id->recv_cq, 0);
			CHECK_OK(rdma_disconnect(id));
			EXPECT_EVENT(id, DISCONNECTED, 0);
			continue;
		}
		id = resolved_id(LOOPBACK, port);
		add_qp(id, NULL);
		CHECK_OK(rdma_connect(id, NULL));
		EXPECT_EVENT(id, ESTABLISHED, 0);
		CHECK_OK(rdma_post_sendv(id, NULL, NULL, 0, 0));
		EXPECT_SUCCESS(id->send_cq, 0);
		for (uint64_t start = now_ns(); now_ns() - start < 2000000;)
			CHECK(!poll_wc(id->send_cq, &wc));
		CHECK_OK(rdma_post_sendv(id, NULL, NULL, 0, 0));
		EXPECT_EVENT(id, DISCONNECTED, 0);
		CHECK_OK(rdma_disconnect(id));
		EXPECT_SUCCESS(id->send_cq, 0);
	}
}

TEST(an_id_without_a_qp_establishes_by_hand)
{
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1);

	for (int notify = 0; notify < 2; notify++) {
		struct rdma_cm_id *active = request(resolved_id(LOOPBACK, port_of(listener)));
		struct rdma_cm_id *passive = EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id;

		CHECK_OK(rdma_accept(passive, &(struct rdma_conn_param){ .qp_num = 8 }));
		CHECK_EQ(EXPECT_EVENT(active, CONNECT_RESPONSE, 0).cm.param.conn.qp_num, 8);
		EXPECT_NO_EVENT(passive);
		CHECK_OK(notify ? rdma_notify(passive, IBV_EVENT_COMM_EST) : rdma_establish(active));
		EXPECT_EVENT(passive, ESTABLISHED, 0);
		CHECK_FAILS(rdma_notify(passive, IBV_EVENT_COMM_EST), EISCONN);
	}
}

TEST(a_request_waits_for_a_port_that_is_about_to_listen)
{
	enum { HAS_CHANNEL, HAS_ID, HAS_PORT };

	for (int moment = HAS_CHANNEL; moment <= HAS_PORT; moment++) {
		struct rdma_cm_id *active = resolved_id(LOOPBACK, 7000 + moment), *listener;
		struct rdma_event_channel *channel = new_channel();

		if (moment == HAS_CHANNEL)
			request(active);
		listener = new_id(channel, RDMA_PS_TCP);
		if (moment == HAS_ID)
			request(active);
		CHECK_OK(rdma_bind_addr(listener, rdma_get_peer_addr(active)));
		if (moment == HAS_PORT)
			request(active);
		CHECK_OK(rdma_listen(listener, 1));
		EXPECT_EVENT(listener, CONNECT_REQUEST, 0);
	}
}

/* Sends a datagram to what an event describes. */
static void check_datagram(struct rdma_cm_id *from, struct rdma_ud_param *ud, struct rdma_cm_id *to)
{
	struct buffer buffer = buffer_create(to->pd, 4 * KIB, 0, ACCESS_ALL);
	struct ibv_ah *ah = MUST(ibv_create_ah(from->pd, &ud->ah_attr));
	char text[] = "datagram";

	CHECK_EQ(ud->qkey, RDMA_UDP_QKEY);
	CHECK_OK(rdma_post_recv(to, NULL, buffer.data, buffer.size, buffer.mr));
	CHECK_OK(rdma_post_ud_send(from, NULL, text, sizeof(text), NULL, IBV_SEND_INLINE, ah,
				   ud->qp_num));
	EXPECT_SUCCESS(from->send_cq, 0);
	EXPECT_SUCCESS(to->recv_cq, 0);
	CHECK(!strcmp((char *)buffer.data + GRH_SIZE, text));
}

TEST(a_lookup_finds_a_datagram_service, each_mode)
{
	uint8_t question[180], answer[136];
	struct rdma_cm_id *listener = listen_on("0.0.0.0", RDMA_PS_UDP, 1), *passive;
	struct rdma_cm_id *active = new_id(new_channel(), RDMA_PS_UDP);
	struct event event;

	fill_pattern(question, sizeof(question), 1);
	fill_pattern(answer, sizeof(answer), 2);
	add_qp(resolve(active, LOOPBACK, port_of(listener)), NULL);
	CHECK_OK(rdma_connect(active, &(struct rdma_conn_param){ question, sizeof(question) }));
	event = EXPECT_EVENT(listener, CONNECT_REQUEST, 0);
	CHECK_PATTERN(event.data, sizeof(question), 1);
	passive = event.cm.id;
	add_qp(passive, NULL);
	CHECK_OK(rdma_accept(passive, &(struct rdma_conn_param){ answer, sizeof(answer) }));
	event = EXPECT_EVENT(active, ESTABLISHED, 0);
	CHECK_PATTERN(event.data, sizeof(answer), 2);
	check_datagram(active, &event.cm.param.ud, passive);
}

TEST(multicast_reaches_members, lone_host)
{
	static const char *const groups[] = { "239.1.2.3", "ff0e::123" };

	FOR_EACH(group, groups) {
		struct rdma_cm_id *ids[2];
		struct event event;

		note("%s", *group);
		FOR_EACH(id, ids) {
			*id = new_id(new_channel(), RDMA_PS_UDP);
			CHECK_OK(rdma_resolve_addr(*id, NULL, address(*group, 0), DEADLINE_MS));
			EXPECT_EVENT(*id, ADDR_RESOLVED, 0);
			add_qp(*id, NULL);
			CHECK_OK(rdma_join_multicast(*id, address(*group, 0), id));
			event = EXPECT_EVENT(*id, MULTICAST_JOIN, 0);
			CHECK(event.cm.param.ud.private_data == id);
		}
		check_datagram(ids[0], &event.cm.param.ud, ids[1]);
		CHECK_FAILS(rdma_join_multicast(ids[0], address(*group, 0), NULL), EADDRINUSE);
		CHECK_OK(rdma_leave_multicast(ids[0], address(*group, 0)));

		CHECK_OK(rdma_join_multicast(ids[0], address(*group, 0), NULL));
		CHECK_OK(rdma_leave_multicast(ids[0], address(*group, 0)));
		EXPECT_NO_EVENT(ids[0]);
	}
}

/* UD datagrams, and what UD and UC silently drop. */
#include <netinet/ip.h>

#include "support/test.h"

MODES(each_mode, virtio);

#define UD_MTU 4096

static void send_pattern(struct endpoint *ep, enum ibv_wr_opcode opcode, size_t length,
			 uint64_t seed)
{
	fill_pattern(ep->buffer.data, length, seed);
	post_op(ep, opcode, seed, 0, length);
	CHECK_EQ(EXPECT_SUCCESS(ep->send_cq, seed).opcode, IBV_WC_SEND);
}

/* The receive must be at the start of the buffer, and have the id `seed`. */
static struct ibv_wc expect_pattern(struct endpoint *ep, size_t length, uint64_t seed)
{
	size_t header = ep->options.type == IBV_QPT_UD ? GRH_SIZE : 0;
	struct ibv_wc wc = EXPECT_SUCCESS(ep->recv_cq, seed);

	CHECK_EQ(wc.opcode, IBV_WC_RECV);
	CHECK_EQ(wc.byte_len, header + length);
	CHECK_PATTERN(ep->buffer.data + header, length, seed);
	return wc;
}

static void datagram_sizes(const struct options *options)
{
	const size_t lengths[] = { 0, 1, 7, 8, 24, 33, 1000, UD_MTU - 1, UD_MTU };
	struct endpoint *ep = connect_pair(options);

	FOR_EACH(length, lengths) {
		bool immediate = *length % 2;
		struct ibv_wc wc;

		note("%zu bytes", *length);
		if (!ep->initiator)
			post_recv(ep, *length, 0, GRH_SIZE + *length);
		peer_sync(ep->peer);
		if (ep->initiator) {
			send_pattern(ep, immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, *length,
				     *length);
			continue;
		}
		wc = expect_pattern(ep, *length, *length);
		CHECK_EQ(wc.src_qp, ep->remote.qpn);
		CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_IMM), immediate);
		CHECK(!immediate || wc.imm_data == IMMEDIATE);
		memset(ep->buffer.data, BLANK, wc.byte_len);
		CHECK_UNTOUCHED(&ep->buffer);
	}
}

TEST_EACH_API(ud_sizes_up_to_the_mtu, each_mode, ipv4, ipv6, virtio)
{
	datagram_sizes(OPTIONS(.type = IBV_QPT_UD));
}

TEST(ud_addressed_by_lid)
{
	datagram_sizes(OPTIONS(.type = IBV_QPT_UD, .no_grh = true));
}

/* RoCE v2 over IPv4 puts the IP header in the second half of the GRH's space. */
TEST_EACH_API(ud_reply_from_the_header)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));
	struct iphdr *ip = (struct iphdr *)(ep->buffer.data + GRH_SIZE) - 1;
	struct ibv_wc wc;

	post_recv(ep, ep->initiator ? 2 : 1, 0, KIB);
	peer_sync(ep->peer);
	if (ep->initiator) {
		struct ibv_sge sge = buffer_sge(&ep->buffer, 2 * KIB, 100);
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 1, &sge, 0);

		fill_pattern(ep->buffer.data + 2 * KIB, 100, 1);
		CHECK_OK(post_wr(ep->qp, &wr));
		expect_pattern(ep, 200, 2);
		return;
	}
	wc = expect_pattern(ep, 100, 1);
	CHECK(wc.wc_flags & IBV_WC_GRH);
	/* UCX reads the packet's type from here, and 2 is IPv4. */
	CHECK_EQ(wc.sl, 2);
	CHECK_EQ(ip->version, 4);
	CHECK_EQ(ntohl(ip->saddr), INADDR_LOOPBACK);
	CHECK_EQ(ntohl(ip->daddr), INADDR_LOOPBACK);
	ep->ah = MUST(ibv_create_ah_from_wc(ep->pd, &wc, (struct ibv_grh *)ep->buffer.data, PORT));
	ep->remote.qpn = wc.src_qp;
	send_pattern(ep, IBV_WR_SEND, 200, 2);
}

TEST_EACH_API(ud_reaches_many_processes)
{
	struct peer *peers[3];
	struct endpoint *ep;

	FOR_EACH(peer, peers) {
		*peer = peer_fork();
		if ((*peer)->is_child)
			continue;
		ep = endpoint_open(OPTIONS(.type = IBV_QPT_UD));
		endpoint_connect(ep, *peer);
		post_recv(ep, ep->qp->qp_num, 0, KIB);
		peer_sync(*peer);
		expect_pattern(ep, 500, ep->qp->qp_num);
		return;
	}
	ep = endpoint_open(OPTIONS(.type = IBV_QPT_UD));
	ep->remote = endpoint_address(ep);
	bring_up(ep);
	FOR_EACH(peer, peers) {
		exchange_addresses(ep, *peer);
		/* Once for the peer's endpoint_connect(), once for its receive. */
		peer_sync(*peer);
		peer_sync(*peer);
		send_pattern(ep, IBV_WR_SEND, 500, ep->remote.qpn);
	}
}

/* What was sent before must be gone, and the connection must still work. */
static void expect_dropped(struct endpoint *ep)
{
	peer_sync(ep->peer);
	if (!ep->initiator) {
		EXPECT_NO_WC(ep->recv_cq);
		post_recv(ep, 9, 0, KIB);
		EXPECT_NO_WC(ep->recv_cq);
		CHECK_UNTOUCHED(&ep->buffer);
	}
	peer_sync(ep->peer);
	if (ep->initiator)
		send_pattern(ep, IBV_WR_SEND, 200, 9);
	else
		expect_pattern(ep, 200, 9);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_RTS);
}

static void send_without_receive(enum ibv_qp_type type)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = type));

	if (ep->initiator)
		send_pattern(ep, IBV_WR_SEND, 100, 1);
	expect_dropped(ep);
}

TEST_EACH_API(ud_without_receive_is_dropped)
{
	send_without_receive(IBV_QPT_UD);
}

TEST_EACH_API(uc_without_receive_is_dropped)
{
	send_without_receive(IBV_QPT_UC);
}

TEST_EACH_API(ud_to_unknown_qp_is_dropped)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));

	if (ep->initiator) {
		ep->remote.qpn ^= 0x800000;
		send_pattern(ep, IBV_WR_SEND, 100, 1);
		ep->remote.qpn ^= 0x800000;
	}
	expect_dropped(ep);
}

TEST_EACH_API(uc_write_with_bad_key_is_dropped)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UC));

	if (ep->initiator) {
		fill_pattern(ep->buffer.data, 100, 1);
		ep->remote.rkey ^= 1;
		post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 100);
		EXPECT_SUCCESS(ep->send_cq, 1);
	}
	expect_dropped(ep);
}

TEST_EACH_API(ud_above_the_mtu_fails)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));

	if (ep->initiator) {
		post_op(ep, IBV_WR_SEND, 1, 0, UD_MTU + 1);
		EXPECT_WC(ep->send_cq, 1, IBV_WC_LOC_LEN_ERR);
		CHECK_EQ(qp_state(ep->qp), IBV_QPS_SQE);
		CHECK_OK(ibv_modify_qp(ep->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS },
				       IBV_QP_STATE));
	}
	expect_dropped(ep);
}

TEST_EACH_API(ud_receive_needs_room_for_the_header)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));
	size_t room = GRH_SIZE + 99;

	if (!ep->initiator)
		post_recv(ep, 1, 0, room);
	peer_sync(ep->peer);
	if (ep->initiator) {
		send_pattern(ep, IBV_WR_SEND, 100, 1);
	} else {
		EXPECT_WC(ep->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
		CHECK_BLANK(ep->buffer.data + room, ep->buffer.size - room);
	}
}

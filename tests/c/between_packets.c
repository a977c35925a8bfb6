/* What happens between the packets of a message, or on other QPs, does it no harm. */
#include <fcntl.h>

#include "support/mock.h"
#include "support/srq.h"

MODES(mock_peer);

#define PSN 100
#define MTU 1024

static void accepted(const struct packet *packet)
{
	uint32_t psn = get_number(packet, 9, 3);

	mock_send(packet);
	mock_expect_answer(ACK, psn);
}

static void check_two_packets(const struct endpoint *ep)
{
	CHECK_PATTERN(ep->buffer.data, MTU, 1);
	CHECK_PATTERN(ep->buffer.data + MTU, MTU, 1);
	CHECK_BLANK(ep->buffer.data + 2 * MTU, ep->buffer.size - 2 * MTU);
}

/* A full packet with one 4-byte header after the BTH. */
static struct packet *with_word(const struct endpoint *ep, enum opcode opcode, uint32_t psn,
				uint32_t word)
{
	struct packet *packet = packet_to(ep, opcode, psn);

	put_number(packet, word, 4);
	put_pattern(packet, MTU, 1);
	return packet;
}

TEST(stray_packet_for_another_srq)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_xrcd *xrcd = MUST(open_domain(ep->context, NULL, O_CREAT));
	struct ibv_srq *srq = create_xrc_srq(ep, xrcd), *other = create_xrc_srq(ep, xrcd);

	ep = face_mock(endpoint_in_domain(ep, xrcd), PSN);
	CHECK_OK(post_srq_recv(ep, srq, 1, 0, 2 * MTU));
	CHECK_OK(post_srq_recv(ep, srq, 2, 2 * MTU, 2 * MTU));
	accepted(with_word(ep, XRC | RC_SEND_FIRST, PSN, srq_number(srq)));
	mock_send(with_word(ep, XRC | RC_SEND_ONLY, PSN + 2, srq_number(other)));
	mock_expect_answer(NAK_SEQUENCE, PSN + 1);
	accepted(with_word(ep, XRC | RC_SEND_LAST, PSN + 1, srq_number(srq)));
	EXPECT_SUCCESS(ep->recv_cq, 1);
	check_two_packets(ep);
}

static void abandon_a_send(bool destroying)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_srq *srq = create_srq(ep);
	struct endpoint *first = face_mock(endpoint_on_srq(ep, srq), PSN);

	ep = face_mock(endpoint_on_srq(ep, srq), PSN);
	CHECK_OK(post_srq_recv(ep, srq, 1, 0, 2 * MTU));
	accepted(with_payload(first, RC_SEND_FIRST, PSN, MTU));
	if (destroying)
		CHECK_OK(ibv_destroy_qp(first->qp));
	else
		CHECK_OK(ibv_modify_qp(first->qp, &(struct ibv_qp_attr){}, IBV_QP_STATE));
	accepted(with_payload(ep, RC_SEND_FIRST, PSN, MTU));
	accepted(with_payload(ep, RC_SEND_LAST, PSN + 1, MTU));
	EXPECT_SUCCESS(ep->recv_cq, 1);
	check_two_packets(ep);
}

TEST(a_reset_qp_gives_its_receive_back_to_the_srq)
{
	abandon_a_send(false);
}

TEST(a_destroyed_qp_gives_its_receive_back_to_the_srq)
{
	abandon_a_send(true);
}

TEST(modifying_a_drained_qp)
{
	struct endpoint *ep = connect_to_mock(OPTIONS(), PSN);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .min_rnr_timer = 5 };

	accepted(rdma(ep, RC_WRITE_FIRST, PSN, 0, 2 * MTU, MTU));
	CHECK_OK(ibv_modify_qp(ep->qp, &attr, IBV_QP_STATE));
	CHECK_OK(ibv_modify_qp(ep->qp, &attr, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER));
	accepted(with_payload(ep, RC_WRITE_LAST, PSN + 1, MTU));
	check_two_packets(ep);
}

static uint32_t bind_window(struct endpoint *ep)
{
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_BIND_MW, 0, NULL, 0);

	wr.bind_mw.mw = MUST(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_2));
	wr.bind_mw.rkey = ibv_inc_rkey(wr.bind_mw.mw->rkey);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){ ep->buffer.mr, (uintptr_t)ep->buffer.data,
							  MTU, IBV_ACCESS_REMOTE_READ };
	CHECK_OK(post_wr(ep->qp, &wr));
	EXPECT_SUCCESS(ep->send_cq, 0);
	return wr.bind_mw.rkey;
}

TEST(full_cqe_ring_before_a_send_with_invalidate)
{
	enum { LONGEST_RING = 4095 };
	struct endpoint *ep = connect_to_mock(
		OPTIONS(.depth = 2 * LONGEST_RING, .mr_access = ACCESS_ALL | IBV_ACCESS_MW_BIND), PSN);
	struct endpoint *other = face_mock(endpoint_on_srq(ep, NULL), PSN);
	uint32_t rkey = bind_window(ep);

	post_recv(ep, 1, 0, 2 * MTU);
	accepted(with_payload(ep, RC_SEND_FIRST, PSN, MTU));
	for (int i = 0; i < LONGEST_RING; i++) {
		post_recv(other, 0, 0, 0);
		accepted(packet_to(other, RC_SEND_ONLY, PSN + i));
	}
	mock_send(with_word(ep, RC_SEND_LAST_WITH_INV, PSN + 1, rkey));
	mock_expect_answer(NAK_SEQUENCE, PSN + 1);
	for (int i = 0; i < LONGEST_RING; i++)
		EXPECT_SUCCESS(ep->recv_cq, 0);
	accepted(with_word(ep, RC_SEND_LAST_WITH_INV, PSN + 1, rkey));
	CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 1).invalidated_rkey, rkey);
	check_two_packets(ep);
}

/* The time-outs add up to 0.2 s. Polls are counted, as a busy machine stretches both alike. */
TEST(slow_polling_delays_no_time_out)
{
	enum { QPS = 64, POLL_NS = 200000, MOST_POLLS = 10000 };
	struct endpoint *ep = endpoint_open(OPTIONS(.timeout = 8));
	struct ibv_wc wc;

	for (int i = 0; i < QPS; i++)
		post_op(face_mock(endpoint_on_srq(ep, NULL), PSN), IBV_WR_SEND, 1, 0, 8);
	for (int polls = 0; !poll_wc(ep->send_cq, &wc); polls++) {
		CHECK_LE(polls, MOST_POLLS);
		for (uint64_t start = now_ns(); now_ns() - start < POLL_NS;)
			;
	}
	CHECK_EQ(wc.status, IBV_WC_RETRY_EXC_ERR);
}

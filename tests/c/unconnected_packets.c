/* A mock peer sends an SRD or RU QP packets of its own making: good, repeated and mangled. */
#include <arpa/inet.h>

#include "station.h"
#include "support/mock.h"
#include "support/rounds.h"

MODES(mock_peer, efa_mock_peer);

#define REQUEST 0xe0
#define ANSWER 0xe1
#define REQUEST_SIZE 72
#define STRIDE 256
/* The lower half of the buffer is all that the mock has a key for. */
#define OPEN (32 * KIB)

enum verdict { DONE, REFUSED, MOVED, PLACED, GAP };

static struct station *st;
static struct endpoint face;
static struct contact mock;
static uint32_t rkey;

static void start(void)
{
	st = station_open(PLAN());
	rkey = MUST(ibv_reg_mr(st->pd, st->buffer.data, OPEN, RIGHTS))->rkey;
	mock = (struct contact){ .qpn = on_efa() ? 0x1256 : MOCK_QPN, .qkey = QKEY };
	CHECK_EQ(inet_pton(AF_INET6, "::ffff:" MOCK_ADDRESS, &mock.gid), 1);
	mock = reach(st, mock);
	mock_start();
	/* Packets carry the QP's own number, of which EFA shows two bytes. */
	face.qp = MUST(calloc(1, sizeof(*face.qp)));
	face.qp->qp_num = on_efa() ? st->qp->qp_num >> 8 << 16 | (st->qp->qp_num & 0xff) : st->qp->qp_num;
}

/* Packet `index` of request `number`, with all before that taken to be unfinished. */
static struct packet *request(uint64_t channel, enum ibv_wr_opcode opcode, uint32_t number,
			      uint32_t length, uint32_t index)
{
	struct packet *packet = packet_to(&face, REQUEST, number);
	size_t left = length - index * STRIDE;

	put_number(packet, channel, 8);
	put_number(packet, number, 4);
	put_number(packet, number < 63 ? number : 63, 1);
	put_number(packet, opcode, 1);
	put_number(packet, (on_efa() ? IBV_QPT_DRIVER : SOFTHCADV_QPT_RU) << 8, 2);
	put_number(packet, MOCK_QPN, 4);
	put_number(packet, mock.qpn, 4);
	put_number(packet, st->qp->qp_num, 4);
	put_number(packet, on_efa() ? QKEY : JOB, 4);
	put_number(packet, 0, 4);
	put_number(packet, length, 4);
	put_number(packet, index, 4);
	put_number(packet, 1 << 16 | STRIDE, 4);
	put_number(packet, (uintptr_t)st->buffer.data, 8);
	put_number(packet, rkey, 8);
	put_number(packet, 0, 8);
	if (opcode != IBV_WR_RDMA_READ)
		put_pattern(packet, left < STRIDE ? left : STRIDE, 1);
	return packet;
}

static void exchange(const struct packet *packet, enum verdict verdict)
{
	mock_send(packet);
	packet = mock_receive();
	CHECK_EQ(packet->bytes[0], ANSWER);
	CHECK_EQ(get_number(packet, BTH_SIZE + 16, 1), verdict);
}

TEST(a_request_is_carried_out_once_and_its_answer_repeated)
{
	start();
	exchange(request(1, IBV_WR_SEND, 0, 8, 0), REFUSED);
	receive(st, 1, 0, KIB);
	receive(st, 2, KIB, KIB);
	/* Its sender may have been told that it failed. */
	exchange(request(1, IBV_WR_SEND, 0, 8, 0), REFUSED);
	exchange(request(1, IBV_WR_SEND, 2, 2 * STRIDE, 1), GAP);
	exchange(request(1, IBV_WR_SEND, 2, 2 * STRIDE, 0), PLACED);
	exchange(request(1, IBV_WR_SEND, 1, 8, 0), DONE);
	exchange(request(1, IBV_WR_SEND, 2, 2 * STRIDE, 1), DONE);
	exchange(request(1, IBV_WR_SEND, 1, 8, 0), DONE);
	CHECK_EQ(EXPECT_SUCCESS(st->recv_cq, 2).byte_len, 8);
	CHECK_EQ(EXPECT_SUCCESS(st->recv_cq, 1).byte_len, 2 * STRIDE);

	CHECK_OK(ibv_modify_qp(st->qp, &(struct ibv_qp_attr){ IBV_QPS_RESET }, IBV_QP_STATE));
	if (on_efa())
		start_efa_qp(st->qp, RNR_RETRY_FOR_EVER);
	else
		CHECK_OK(ibv_modify_qp(st->qp, &(struct ibv_qp_attr){ IBV_QPS_RTS }, IBV_QP_STATE));
	receive(st, 3, 0, KIB);
	exchange(request(1, IBV_WR_SEND, 1, 8, 0), DONE);
	EXPECT_NO_WC(st->recv_cq);
}

TEST(a_sender_that_moves_on_leaves_its_receive)
{
	start();
	receive(st, 1, 0, KIB);
	exchange(request(1, IBV_WR_SEND, 0, 2 * STRIDE, 0), PLACED);
	exchange(request(2, IBV_WR_SEND, 0, 8, 0), REFUSED);
	exchange(request(1, IBV_WR_RDMA_WRITE, 64, 8, 0), DONE);
	EXPECT_NO_WC(st->recv_cq);
	exchange(request(2, IBV_WR_SEND, 1, 8, 0), DONE);
	EXPECT_SUCCESS(st->recv_cq, 1);
}

static void mangle(struct packet *packet)
{
	static const uint8_t edges[] = { 0, 1, 0x3f, 0x40, 0x7f, 0x80, 0xff };

	for (int changes = random_below(4); changes; changes--) {
		uint8_t *byte = &packet->bytes[random_below(BTH_SIZE + REQUEST_SIZE)];

		*byte = random_below(2) ? edges[random_below(sizeof(edges))] : random_below(256);
	}
	if (!random_below(8))
		packet->size = random_below(packet->size / 4 + 1) * 4;
}

TEST(mangled_packets_harm_nothing)
{
	struct ibv_wc wc;
	int received = 0;

	CHECK_OK(setenv("SOFTHCA_LOG", "off", 1));
	start();
	for (int id = 0; id < 64; id++)
		receive(st, id, 0, 4 * STRIDE);
	for (long round = 0; round < 1000 * test_rounds(20); round++) {
		uint32_t length = 4 * random_below(STRIDE), count = length ? (length - 1) / STRIDE + 1 : 1;
		struct packet *packet = request(round / 256, random_below(IBV_WR_RDMA_READ + 1),
						round / 4 % 64, length, random_below(count));

		mangle(packet);
		mock_send(packet);
		for (; poll_wc(st->recv_cq, &wc); received++)
			receive(st, wc.wr_id, 0, 4 * STRIDE);
		if (round % 64 == 0)
			usleep(100);
	}
	CHECK_GE(received, 100);
	CHECK_GE(counter("malformed"), 100);
	CHECK_BLANK(st->buffer.data + OPEN, st->buffer.size - OPEN);
	CHECK_GUARDS(&st->buffer);
	CHECK_EQ(qp_state(st->qp), IBV_QPS_RTS);
	EXPECT_NO_ASYNC_EVENT(st->context);
}

TEST(mangled_answers_harm_nothing, efa_mock_peer)
{
	const int count = 100 * test_rounds(3);

	CHECK_OK(setenv("SOFTHCA_LOG", "off", 1));
	start();
	for (int id = 0; id < count; id++) {
		struct packet asked;
		struct ibv_wc wc;

		mock_discard_now();
		post_to(st, &mock, id % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, id, 0, 4 * random_below(3000));
		asked = *mock_receive_any();
		for (uint64_t start = now_ns(); !poll_wc(st->send_cq, &wc);) {
			struct packet *answer = packet_to(&face, ANSWER, 0);

			/* The request's channel and number, and then any verdict with any data. */
			put_number(answer, get_number(&asked, BTH_SIZE, 8), 8);
			put_number(answer, get_number(&asked, BTH_SIZE + 8, 4), 4);
			put_number(answer, random_below(8) ? random_below(12) : random_below(1ull << 32), 4);
			put_number(answer, random_below(8) << 24 | random_below(2) << 16, 4);
			put_pattern(answer, 4 * random_below(1024), 1);
			mock_send(answer);
			keep_waiting(HERE, "the request ends", start);
		}
		CHECK_EQ(wc.wr_id, id);
	}
	CHECK_BLANK(st->buffer.data + 12000, st->buffer.size - 12000);
	CHECK_GUARDS(&st->buffer);
}

/* Programs that lean on order that is not promised. Only --fault relaxed makes them fail. */
#include "twins.h"

MODES(elsewhere);

#define SIZE (16 * KIB)

static struct endpoint *connect_with_data(enum ibv_qp_type type)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = type));

	fill_pattern(ep->buffer.data, SIZE, ep->initiator ? 1 : 2);
	peer_sync(ep->peer);
	return ep;
}

/* READs the peer's data into the second half of the buffer, and posts `next` behind it. */
static void read_then(struct endpoint *ep, struct ibv_send_wr next)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, SIZE, SIZE);
	struct ibv_send_wr read = make_wr(ep, IBV_WR_RDMA_READ, 1, &sge, 0);

	next.send_flags |= BUG ? 0 : IBV_SEND_FENCE;
	read.next = &next;
	CHECK_OK(post_wr(ep->qp, &read));
	EXPECT_SUCCESS(ep->send_cq, 1);
	EXPECT_SUCCESS(ep->send_cq, 2);
}

TEST(write_passes_a_read)
{
	struct endpoint *ep = connect_with_data(IBV_QPT_RC);
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, SIZE);

	if (ep->initiator) {
		read_then(ep, make_wr(ep, IBV_WR_RDMA_WRITE, 2, &sge, 0));
		CHECK_PATTERN(ep->buffer.data + SIZE, SIZE, 2);
	}
}

TEST(send_passes_a_read)
{
	struct endpoint *ep = connect_with_data(IBV_QPT_RC);
	struct ibv_sge sge = buffer_sge(&ep->buffer, SIZE, SIZE);

	post_recv(ep, 3, SIZE, SIZE);
	peer_sync(ep->peer);
	if (ep->initiator) {
		read_then(ep, make_wr(ep, IBV_WR_SEND, 2, &sge, 0));
	} else {
		EXPECT_SUCCESS(ep->recv_cq, 3);
		CHECK_PATTERN(ep->buffer.data + SIZE, SIZE, 2);
	}
}

TEST(datagrams_change_places)
{
	struct endpoint *ep = connect_with_data(IBV_QPT_UD);
	struct ibv_sge sges[] = { buffer_sge(&ep->buffer, 0, 1), buffer_sge(&ep->buffer, 0, 2) };
	struct ibv_send_wr first = make_wr(ep, IBV_WR_SEND, 1, &sges[0], 0);
	struct ibv_send_wr second = make_wr(ep, IBV_WR_SEND, 2, &sges[1], 0);
	uint32_t lengths[2];

	post_recv(ep, 3, SIZE, 64);
	post_recv(ep, 4, SIZE, 64);
	peer_sync(ep->peer);
	if (ep->initiator) {
		first.next = &second;
		CHECK_OK(post_wr(ep->qp, &first));
		EXPECT_SUCCESS(ep->send_cq, 1);
		EXPECT_SUCCESS(ep->send_cq, 2);
		return;
	}
	for (int i = 0; i < 2; i++)
		lengths[i] = EXPECT_SUCCESS(ep->recv_cq, 3 + i).byte_len - GRH_SIZE;
	CHECK_EQ(lengths[0] * lengths[1], 2);
	CHECK(!BUG || lengths[0] == 1);
}

/* A busy machine can hide one race, so these two try until they lose one or their time is up. */
static bool keep_trying(struct endpoint *ep, int round)
{
	peer_sync(ep->peer);
	return round < (BUG && *getenv("SOFTHCA_FAULT") ? 5000 : 20);
}

TEST(end_of_a_write_lands_first)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	volatile uint8_t *data = ep->buffer.data;

	for (int round = 0; keep_trying(ep, round); round++) {
		uint8_t value = round % 100;

		if (ep->initiator) {
			memset(ep->buffer.data, value, SIZE + 1);
			post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, SIZE);
			post_op(ep, IBV_WR_RDMA_WRITE, 2, SIZE, 1);
			EXPECT_SUCCESS(ep->send_cq, 1);
			EXPECT_SUCCESS(ep->send_cq, 2);
			continue;
		}
		for (uint64_t start = now_ns(); data[SIZE - BUG] != value;)
			CHECK_LE(now_ns() - start, DEADLINE_MS * 1000000ull);
		CHECK_EQ(data[0], value);
	}
}

TEST(buffer_is_read_late)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	for (int round = 0; keep_trying(ep, round); round++) {
		if (ep->initiator) {
			ep->buffer.data[0] = 1;
			post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 1);
			ep->buffer.data[0] += BUG;
			EXPECT_SUCCESS(ep->send_cq, 1);
		}
		peer_sync(ep->peer);
		CHECK(ep->initiator || ep->buffer.data[0] == 1);
	}
}

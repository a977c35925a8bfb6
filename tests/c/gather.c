/* Scatter/gather lists and inline data. */
#include "support/test.h"

MODES(each_mode, virtio);

#define PIECES 3
#define TOTAL 108

struct piece {
	size_t offset, length;
};

/* Out of address order, and cut at different places on the two sides. */
static const struct piece initiator_pieces[PIECES] = { { 9000, 100 }, { 3, 1 }, { 4093, 7 } };
static const struct piece target_pieces[PIECES] = { { 20001, 5 }, { 8190, 60 }, { 1, 43 } };

static void list_sges(const struct endpoint *ep, const struct piece *pieces, struct ibv_sge *sges)
{
	for (int i = 0; i < PIECES; i++)
		sges[i] = buffer_sge(&ep->buffer, pieces[i].offset, pieces[i].length);
}

static void spread_pattern(struct endpoint *ep, const struct piece *pieces)
{
	uint8_t message[TOTAL], *next = message;

	fill_pattern(message, TOTAL, 1);
	for (int i = 0; i < PIECES; next += pieces[i++].length)
		memcpy(ep->buffer.data + pieces[i].offset, next, pieces[i].length);
}

static void check_pieces(struct endpoint *ep, const struct piece *pieces)
{
	uint8_t message[TOTAL], *next = message;

	for (int i = 0; i < PIECES; next += pieces[i++].length) {
		memcpy(next, ep->buffer.data + pieces[i].offset, pieces[i].length);
		memset(ep->buffer.data + pieces[i].offset, BLANK, pieces[i].length);
	}
	CHECK_PATTERN(message, TOTAL, 1);
	CHECK_UNTOUCHED(&ep->buffer);
}

static void post_pieces(struct endpoint *ep, enum ibv_wr_opcode opcode, unsigned int flags)
{
	struct ibv_sge sges[PIECES];
	struct ibv_send_wr wr = make_wr(ep, opcode, 1, sges, 0);

	list_sges(ep, initiator_pieces, sges);
	wr.num_sge = PIECES;
	wr.send_flags |= flags;
	CHECK_OK(post_wr(ep->qp, &wr));
}

static void send_list_into_list(unsigned int flags)
{
	struct endpoint *ep = connect_pair(OPTIONS(.max_inline = TOTAL));
	struct ibv_sge sges[PIECES];

	if (ep->initiator) {
		spread_pattern(ep, initiator_pieces);
		post_pieces(ep, IBV_WR_SEND, flags);
		EXPECT_SUCCESS(ep->send_cq, 1);
	} else {
		list_sges(ep, target_pieces, sges);
		CHECK_OK(post_recv_list(ep->qp, 2, sges, PIECES));
		CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 2).byte_len, TOTAL);
		check_pieces(ep, target_pieces);
	}
}

TEST_EACH_API(send_gathers_and_scatters)
{
	send_list_into_list(0);
}

TEST_EACH_API(inline_list_is_concatenated)
{
	send_list_into_list(IBV_SEND_INLINE);
}

TEST_EACH_API(write_gathers_and_read_scatters)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	if (ep->initiator) {
		spread_pattern(ep, initiator_pieces);
		post_pieces(ep, IBV_WR_RDMA_WRITE, 0);
		EXPECT_SUCCESS(ep->send_cq, 1);
		memset(ep->buffer.data, BLANK, ep->buffer.size);
		post_pieces(ep, IBV_WR_RDMA_READ, 0);
		CHECK_EQ(EXPECT_SUCCESS(ep->send_cq, 1).byte_len, TOTAL);
		check_pieces(ep, initiator_pieces);
	}
	peer_sync(ep->peer);
	if (!ep->initiator)
		CHECK_ONLY_PATTERN(&ep->buffer, 0, TOTAL, 1);
}

/* Each piece has its own region. Some are empty, and together they span several MiB. */
TEST_EACH_API(longest_list_across_regions)
{
	enum { COUNT = 30 };
	struct endpoint *ep = connect_pair(OPTIONS(.max_sge = COUNT));
	struct buffer parts[COUNT];
	struct ibv_sge sges[COUNT];
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 1, sges, 0);
	size_t total = 0;
	uint8_t *message, *next;

	for (int i = 0; i < COUNT; i++) {
		int rank = ep->initiator ? i : COUNT - 1 - i;

		parts[i] = buffer_create(ep->pd, rank * 7001 + 1, rank, ACCESS_ALL);
		sges[i] = buffer_sge(&parts[i], 0, rank % 7 == 3 ? 0 : parts[i].size);
		total += sges[i].length;
	}
	next = message = MUST(malloc(total));

	if (ep->initiator) {
		fill_pattern(message, total, 1);
		for (int i = 0; i < COUNT; next += sges[i++].length)
			memcpy(parts[i].data, next, sges[i].length);
		wr.num_sge = COUNT;
		CHECK_OK(post_wr(ep->qp, &wr));
		EXPECT_SUCCESS(ep->send_cq, 1);
	} else {
		CHECK_OK(post_recv_list(ep->qp, 2, sges, COUNT));
		CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 2).byte_len, total);
		for (int i = 0; i < COUNT; next += sges[i++].length)
			memcpy(next, parts[i].data, sges[i].length);
		CHECK_PATTERN(message, total, 1);
	}
	FOR_EACH(part, parts)
		buffer_destroy(part);
	free(message);
}

/* The receive is posted late, so the device must have kept its own copy. */
TEST_EACH_API(inline_data_is_copied_when_posted)
{
	const size_t lengths[] = { 1, 8, 63, 64, 65, 511, 512 };
	struct endpoint *ep = connect_pair(OPTIONS(.max_inline = 512));

	FOR_EACH(length, lengths) {
		uint8_t unregistered[512];
		struct ibv_sge sge = { (uintptr_t)unregistered, *length, 0 };
		struct ibv_send_wr send = make_wr(ep, IBV_WR_SEND, 1, &sge, 0);
		struct ibv_send_wr write = make_wr(ep, IBV_WR_RDMA_WRITE, 2, &sge, KIB);

		note("%zu bytes", *length);
		if (ep->initiator) {
			fill_pattern(unregistered, *length, *length);
			send.send_flags = write.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
			send.next = &write;
			CHECK_OK(post_wr(ep->qp, &send));
			explicit_bzero(unregistered, sizeof(unregistered));
		}
		peer_sync(ep->peer);
		if (ep->initiator) {
			EXPECT_SUCCESS(ep->send_cq, 1);
			EXPECT_SUCCESS(ep->send_cq, 2);
			peer_sync(ep->peer);
		} else {
			post_recv(ep, 3, 0, KIB);
			CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, 3).byte_len, *length);
			peer_sync(ep->peer);
			CHECK_PATTERN(ep->buffer.data, *length, *length);
			CHECK_PATTERN(ep->buffer.data + KIB, *length, *length);
		}
	}
}

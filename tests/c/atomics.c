/* Compare-and-swap and fetch-and-add. */
#include "support/test.h"

MODES(each_mode, virtio);

#define WORD sizeof(uint64_t)
#define MISALIGN 64

/* In the region's partial first page, in a whole page, and in the partial last page. */
static const size_t offsets[] = { 0, 32 * KIB, 64 * KIB - WORD };

static uint64_t *word_at(struct endpoint *ep, size_t offset)
{
	return (uint64_t *)(ep->buffer.data + offset);
}

/* Returns the old value, which is fetched to the same offset of the local buffer. */
static uint64_t atomic(struct endpoint *ep, enum ibv_wr_opcode opcode, size_t offset,
		       uint64_t compare_add, uint64_t swap)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, offset, WORD);
	struct ibv_send_wr wr = make_wr(ep, opcode, 1, &sge, offset);
	struct ibv_wc wc;

	wr.wr.atomic.compare_add = compare_add;
	wr.wr.atomic.swap = swap;
	CHECK_OK(post_wr(ep->qp, &wr));
	wc = EXPECT_SUCCESS(ep->send_cq, 1);
	CHECK_EQ(wc.opcode,
		 opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
	CHECK_EQ(wc.byte_len, WORD);
	return *word_at(ep, offset);
}

static uint64_t fetch_add(struct endpoint *ep, size_t offset, uint64_t add)
{
	return atomic(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, offset, add, 0);
}

static uint64_t compare_swap(struct endpoint *ep, size_t offset, uint64_t compare, uint64_t swap)
{
	return atomic(ep, IBV_WR_ATOMIC_CMP_AND_SWP, offset, compare, swap);
}

TEST_EACH_API(return_the_old_value)
{
	const uint64_t first = 0x01020304ffffffff, swapped = 0xfedcba9876543210;
	struct endpoint *ep = connect_pair(OPTIONS(.misalign = MISALIGN));

	FOR_EACH(offset, offsets) {
		note("offset %zu", *offset);
		if (!ep->initiator)
			*word_at(ep, *offset) = first;
		peer_sync(ep->peer);
		if (ep->initiator) {
			CHECK_EQ(fetch_add(ep, *offset, 1), first);
			CHECK_EQ(compare_swap(ep, *offset, first, 5), first + 1);
			CHECK_EQ(compare_swap(ep, *offset, first + 1, swapped), first + 1);
			CHECK_EQ(fetch_add(ep, *offset, -2), swapped);
		}
		peer_sync(ep->peer);
		CHECK_EQ(*word_at(ep, *offset), ep->initiator ? swapped : swapped - 2);
		memset(word_at(ep, *offset), BLANK, WORD);
		CHECK_UNTOUCHED(&ep->buffer);
	}
}

/* More are outstanding than max_rd_atomic allows on the wire. */
TEST_EACH_API(pipelined_in_order, each_mode, lossy, virtio)
{
	enum { COUNT = 60 };
	struct endpoint *ep = connect_pair(OPTIONS());

	*word_at(ep, 0) = 0;
	peer_sync(ep->peer);
	if (!ep->initiator)
		return;
	for (int i = 0; i < COUNT; i++) {
		struct ibv_sge sge = buffer_sge(&ep->buffer, i * WORD, WORD);
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, i, &sge, 0);

		wr.wr.atomic.compare_add = 3;
		CHECK_OK(post_wr(ep->qp, &wr));
	}
	for (int i = 0; i < COUNT; i++) {
		EXPECT_SUCCESS(ep->send_cq, i);
		CHECK_EQ(*word_at(ep, i * WORD), 3 * i);
	}
}

#define CLIENTS 3
#define ROUNDS 300

static void add_remotely(struct peer *owner)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	endpoint_connect(ep, owner);
	peer_sync(owner);
	for (int round = 0; round < ROUNDS; round++)
		FOR_EACH(offset, offsets)
			fetch_add(ep, *offset, 1);
	peer_sync(owner);
}

/* Three processes add through the device while the owner adds with its CPU. */
TEST(no_update_is_lost)
{
	struct peer *clients[CLIENTS];
	struct endpoint *ep;
	uint64_t own = 0;

	FOR_EACH(client, clients) {
		*client = peer_fork();
		if (!(*client)->is_child)
			return add_remotely(*client);
	}
	ep = endpoint_open(OPTIONS(.misalign = MISALIGN));
	memset(ep->buffer.data, 0, ep->buffer.size);
	FOR_EACH(client, clients) {
		ep->qp = create_qp(ep);
		endpoint_connect(ep, *client);
	}
	FOR_EACH(client, clients)
		peer_sync(*client);
	FOR_EACH(client, clients) {
		for (uint64_t start = now_ns(); !is_readable((*client)->socket, 0);) {
			for (int i = 0; i < 2000; i++, own++)
				FOR_EACH(offset, offsets)
					__sync_fetch_and_add(word_at(ep, *offset), 1);
			keep_waiting(HERE, "a client", start);
		}
		peer_sync(*client);
	}
	FOR_EACH(offset, offsets)
		CHECK_EQ(*word_at(ep, *offset), own + CLIENTS * ROUNDS);
}

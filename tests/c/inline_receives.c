/* Small SENDs into memory that the sender has not mapped travel beside their completions. */
#include "support/pages.h"
#include "support/remote.h"
#include "support/rounds.h"

MODES(copied);

#define SMALL 100
#define GRH 40

/*
 * Returns once the initiator sends inline, which it does until traffic stops for a while.
 * A message has gone inline if it is not in its buffer when its sender is told so.
 */
static struct endpoint *connect_inline(const struct options *options)
{
	struct endpoint *ep = connect_pair(options);

	for (uint64_t start = now_ns(), streak = 0; streak < 2; keep_waiting(HERE, "inlining", start)) {
		uint8_t *last = ep->buffer.data + (options->type == IBV_QPT_UD ? GRH : 0), is_there;

		*last = ep->initiator;
		if (!ep->initiator)
			post_recv(ep, 0, 0, GRH + 1);
		peer_sync(ep->peer);
		if (ep->initiator) {
			ep->buffer.data[0] = 1;
			post_op(ep, IBV_WR_SEND, 0, 0, 1);
			EXPECT_SUCCESS(ep->send_cq, 0);
		}
		peer_sync(ep->peer);
		is_there = *last;
		streak = peer_swap(ep->peer, is_there) & is_there ? 0 : streak + 1;
		if (!ep->initiator)
			EXPECT_SUCCESS(ep->recv_cq, 0);
	}
	memset(ep->buffer.data, BLANK, ep->buffer.size);
	return ep;
}

static void send_pattern(struct endpoint *ep, size_t offset, size_t length, uint64_t seed)
{
	fill_pattern(ep->buffer.data + offset, length, seed);
	post_op(ep, IBV_WR_SEND, seed, offset, length);
	EXPECT_SUCCESS(ep->send_cq, seed);
}

static void carry_any_size(const struct options *options)
{
	static const size_t sizes[] = { 1, 7, 8, 9, 63, 64, 65, 1000 };
	struct endpoint *ep = connect_inline(options);
	size_t skip = options->type == IBV_QPT_UD ? GRH : 0;

	FOR_EACH(size, sizes)
		if (!ep->initiator)
			post_recv(ep, *size, (size - sizes) * 2 * KIB + 1, skip + *size);
	peer_sync(ep->peer);
	if (ep->initiator) {
		/* With its progress thread stopped, the owner cannot stop inlining. */
		peer_stop(ep->peer);
		forbid_copies(ep, NULL);
		FOR_EACH(size, sizes)
			send_pattern(ep, 0, *size, *size);
		peer_continue(ep->peer);
		return;
	}
	FOR_EACH(size, sizes) {
		uint8_t *data = ep->buffer.data + (size - sizes) * 2 * KIB + 1;

		CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, *size).byte_len, skip + *size);
		CHECK_PATTERN(data + skip, *size, *size);
		CHECK_BLANK(data - 1, options->no_grh ? 1 + skip : 1);
		CHECK_BLANK(data + skip + *size, 16);
	}
}

TEST_EACH_API(small_sends_need_no_system_call)
{
	carry_any_size(OPTIONS());
}

TEST(datagrams_need_none)
{
	carry_any_size(OPTIONS(.type = IBV_QPT_UD));
}

TEST(datagrams_without_a_grh_leave_its_room_alone)
{
	carry_any_size(OPTIONS(.type = IBV_QPT_UD, .no_grh = true));
}

/* The owner posts `count` receives into the start of its buffer, and is then stopped. */
static struct endpoint *with_stopped_owner(int count)
{
	struct endpoint *ep = connect_inline(OPTIONS());

	for (int i = 0; i < count && !ep->initiator; i++)
		post_recv(ep, i, 0, 4 * KIB);
	peer_sync(ep->peer);
	if (ep->initiator)
		peer_stop(ep->peer);
	return ep;
}

static void resume(struct endpoint *ep)
{
	if (ep->initiator)
		peer_continue(ep->peer);
	peer_sync(ep->peer);
}

TEST(a_read_finds_the_send_before_it)
{
	struct endpoint *ep = with_stopped_owner(1);

	if (ep->initiator) {
		send_pattern(ep, 0, SMALL, 1);
		memset(ep->buffer.data, BLANK, SMALL);
		post_op(ep, IBV_WR_RDMA_READ, 2, 0, SMALL);
		EXPECT_SUCCESS(ep->send_cq, 2);
		CHECK_PATTERN(ep->buffer.data, SMALL, 1);
	}
	resume(ep);
}

TEST(later_writes_and_long_sends_are_not_overwritten)
{
	struct endpoint *ep = with_stopped_owner(3);

	if (ep->initiator) {
		send_pattern(ep, 0, SMALL, 1);
		send_pattern(ep, 0, 4 * KIB, 2);
		send_pattern(ep, 0, SMALL, 3);
		fill_pattern(ep->buffer.data, 4 * KIB, 2);
		post_op(ep, IBV_WR_RDMA_WRITE, 4, 0, SMALL);
		EXPECT_SUCCESS(ep->send_cq, 4);
	}
	resume(ep);
	for (int i = 0; i < 3 && !ep->initiator; i++)
		EXPECT_SUCCESS(ep->recv_cq, i);
	CHECK_PATTERN(ep->buffer.data, 4 * KIB, 2);
}

TEST(a_bad_receive_fails_its_sender)
{
	struct endpoint *ep = connect_inline(OPTIONS());
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, SMALL);

	sge.lkey++;
	if (!ep->initiator)
		CHECK_OK(post_recv_list(ep->qp, 1, &sge, 1));
	peer_sync(ep->peer);
	if (ep->initiator)
		post_op(ep, IBV_WR_SEND, 1, 0, SMALL);
	EXPECT_WC(ep->initiator ? ep->send_cq : ep->recv_cq, 1,
		  ep->initiator ? IBV_WC_REM_OP_ERR : IBV_WC_LOC_PROT_ERR);
}

/* Returns in the owner when a message has been sent to it, which it has not polled for. */
static struct endpoint *with_unpolled_message(void)
{
	struct endpoint *ep = connect_inline(OPTIONS());

	if (!ep->initiator)
		post_recv(ep, 1, 0, SMALL);
	peer_sync(ep->peer);
	if (ep->initiator)
		send_pattern(ep, 0, SMALL, 1);
	peer_sync(ep->peer);
	return ep;
}

TEST(a_program_that_never_polls_sees_the_bytes)
{
	struct endpoint *ep = with_unpolled_message();

	WAIT_UNTIL(((volatile uint8_t *)ep->buffer.data)[SMALL - 1] != BLANK);
	CHECK_PATTERN(ep->buffer.data, SMALL, 1);
}

TEST(bytes_are_placed_before_their_region_goes)
{
	struct endpoint *ep = with_unpolled_message();

	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
	CHECK_PATTERN(ep->buffer.data, SMALL, 1);
	memset(ep->buffer.data, BLANK, SMALL);
	if (!ep->initiator)
		EXPECT_SUCCESS(ep->recv_cq, 1);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(bytes_are_placed_before_their_qp_goes)
{
	struct endpoint *ep = with_unpolled_message();

	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_PATTERN(ep->buffer.data, SMALL, 1);
}

/* Sizes on both sides of the limit, with WRITEs between, while the owner polls. */
TEST(a_mixed_stream_arrives_whole)
{
	const int slots = 16, slot = 4 * KIB;
	struct endpoint *ep = connect_inline(OPTIONS(.size = (slots + 1) * slot));

	for (int i = 0; i < slots && !ep->initiator; i++)
		post_recv(ep, i, i * slot, slot);
	for (long i = 0, count = test_rounds(20) * 1000; i < count; i++) {
		size_t length = 1 + random_below(random_below(8) ? 300 : slot);
		bool writes = !random_below(10);

		if (ep->initiator) {
			send_pattern(ep, 0, length, i);
			if (writes) {
				post_op(ep, IBV_WR_RDMA_WRITE, 0, slots * slot, 8);
				EXPECT_SUCCESS(ep->send_cq, 0);
			}
			continue;
		}
		CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, i % slots).byte_len, length);
		CHECK_PATTERN(ep->buffer.data + i % slots * slot, length, i);
		post_recv(ep, i % slots, i % slots * slot, slot);
	}
}

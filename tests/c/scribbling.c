/*
 * A peer writes random bytes over the fabric's shared segments, under traffic. Work may fail or
 * stall, but every call returns, nothing crashes, and no byte outside a writable region changes.
 */
#include <dirent.h>
#include <fcntl.h>

#include "support/rounds.h"
#include "support/srq.h"
#include "support/test.h"
#include "support/usage.h"

#define PAGE 4096
#define MAX_PAGES 4096
#define DEPTH 32
#define SEND_ID 0x1111222233334444
#define RECEIVE_ID 0x5555666677778888

/* The pages of the segments that hold anything. */
static struct page {
	int fd;
	off_t offset;
} pages[MAX_PAGES];
static size_t page_count;

static void list_pages_of(int fd)
{
	/* The last quarter is the program's own memory, once that is adopted. */
	off_t adopted = lseek(fd, 0, SEEK_END) / 4 * 3;

	for (off_t at = 0; (at = lseek(fd, at, SEEK_DATA)) >= 0 && at < adopted;)
		for (off_t end = lseek(fd, at, SEEK_HOLE); at < end; at += PAGE)
			if (page_count < MAX_PAGES)
				pages[page_count++] = (struct page){ fd, at };
}

/* Through descriptors of our own, which outlast the device's. */
static int open_segments(int segments[2])
{
	DIR *dir = MUST(opendir("/proc/self/fd"));
	int count = 0;

	for (struct dirent *entry; count < 2 && (entry = readdir(dir));) {
		char target[64] = "";

		if (readlinkat(dirfd(dir), entry->d_name, target, sizeof(target) - 1) > 0 &&
		    strstr(target, "/memfd:softhca") && atoi(entry->d_name) != segments[0])
			segments[count++] = openat(dirfd(dir), entry->d_name, O_RDWR);
	}
	closedir(dir);
	return count;
}

static void overwrite(const struct page *page, size_t offset, size_t length)
{
	uint8_t bytes[PAGE];

	for (size_t i = 0; i < length; i++)
		bytes[i] = random_below(256);
	CHECK_EQ(pwrite(page->fd, bytes, length, page->offset + offset), length);
}

/* Most of a page is unused, so this prefers the cache lines that are not. */
static size_t pick_offset(const struct page *page)
{
	uint64_t words[PAGE / 8];
	size_t at = random_below(ARRAY_SIZE(words));

	CHECK_EQ(pread(page->fd, words, PAGE, page->offset), PAGE);
	for (int tries = random_below(4) ? ARRAY_SIZE(words) : 0; tries && !words[at]; tries--)
		at = (at + 1) % ARRAY_SIZE(words);
	return at * 8 / 64 * 64 + random_below(64);
}

/* Damages `length` bytes in a few places, or with 0 every byte of every page. */
static void scribble(const int segments[2], size_t length)
{
	page_count = 0;
	list_pages_of(segments[0]);
	list_pages_of(segments[1]);
	for (size_t i = 0; i < (length ? 8 : page_count); i++) {
		const struct page *page = &pages[length ? random_below(page_count) : i];

		if (length)
			overwrite(page, pick_offset(page) / length * length, length);
		else
			overwrite(page, 0, PAGE);
	}
}

struct side {
	struct endpoint *ep;
	struct ibv_srq *srq;
	long outstanding;
};

static void poll_both(struct side *side)
{
	struct ibv_wc wc;

	for (; poll_wc(side->ep->send_cq, &wc); side->outstanding--)
		CHECK_EQ(wc.wr_id, SEND_ID);
	while (poll_wc(side->ep->recv_cq, &wc))
		CHECK_EQ(wc.wr_id, RECEIVE_ID);
}

static void send_and_receive(struct side *side)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND,	  IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD,
	};
	struct endpoint *ep = side->ep;
	enum ibv_qp_type type = ep->qp->qp_type;
	enum ibv_wr_opcode opcode =
		opcodes[random_below(type == IBV_QPT_UD ? 2 : type == IBV_QPT_UC ? 4 : 6)];
	struct ibv_sge all = buffer_sge(&ep->buffer, 0, ep->buffer.size);
	struct ibv_sge part = buffer_sge(&ep->buffer, 0, is_atomic(opcode) ? 8 : random_below(KIB));
	struct ibv_send_wr wr = make_wr(ep, opcode, SEND_ID, &part, ep->buffer.size - KIB);
	int error = side->srq ? post_srq_recv(ep, side->srq, RECEIVE_ID, 0, all.length) :
				post_recv_list(ep->qp, RECEIVE_ID, &all, 1);

	CHECK(!error || error == ENOMEM);
	error = post_wr(ep->qp, &wr);
	CHECK(!error || error == ENOMEM);
	side->outstanding += !error;
}

/* Damage can fail the QP on the way. */
static void restart(struct side *side)
{
	for (enum ibv_qp_state state = IBV_QPS_RESET; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr;

		if (ibv_modify_qp(side->ep->qp, &attr, qp_attr_for(side->ep, state, &attr)))
			CHECK_EQ(qp_state(side->ep->qp), IBV_QPS_ERR);
	}
	side->outstanding = 0;
}

static void take_step(struct side *side)
{
	struct endpoint *ep = side->ep;
	struct buffer spare;

	switch (random_below(40)) {
	case 0:
		restart(side);
		break;
	case 1:
		spare = buffer_create(ep->pd, 16 * KIB, 0, ACCESS_ALL);
		buffer_destroy(&spare);
		break;
	case 2:
		CHECK_OK(ibv_destroy_qp(create_qp(ep)));
		CHECK_OK(ibv_destroy_cq(create_cq(ep, DEPTH)));
		break;
	case 3:
		CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
		break;
	default:
		send_and_receive(side);
		poll_both(side);
	}
}

static struct side open_side(struct peer *peer, enum ibv_qp_type type, bool shared)
{
	struct side side = { endpoint_open(OPTIONS(.type = type, .depth = DEPTH, .size = 16 * KIB,
						   .misalign = 8, .channel = true)) };

	if (shared) {
		struct endpoint *plain = side.ep;

		side.srq = create_srq(plain);
		side.ep = endpoint_on_srq(plain, side.srq);
		CHECK_OK(ibv_destroy_qp(plain->qp));
	}
	endpoint_connect(side.ep, peer);
	return side;
}

/* A move to ERR still completes every request. */
static void stop(struct side *side)
{
	move_qp(side->ep, IBV_QPS_ERR);
	WAIT_UNTIL((poll_both(side), !side->outstanding));
}

static void close_side(struct side *side)
{
	CHECK_OK(ibv_destroy_qp(side->ep->qp));
	side->ep->qp = NULL;
	if (side->srq)
		CHECK_OK(ibv_destroy_srq(side->srq));
	endpoint_close(side->ep);
}

static void run_round(struct peer *peer, size_t length)
{
	struct side sides[] = { open_side(peer, IBV_QPT_RC, false), open_side(peer, IBV_QPT_RC, true),
				open_side(peer, IBV_QPT_UC, false), open_side(peer, IBV_QPT_UD, false) };
	struct buffer readable = buffer_create(sides[0].ep->pd, KIB, 0, IBV_ACCESS_REMOTE_READ);
	bool scribbles = !peer->is_child;
	int segments[2] = { -1, -1 };

	if (scribbles)
		CHECK_EQ(open_segments(segments), 2);
	for (int step = 0; step < 100; step++)
		send_and_receive(&sides[step % ARRAY_SIZE(sides)]);
	peer_sync(peer);
	/* The healthy side goes on until the other has had enough. */
	for (int step = 0; scribbles ? step < 400 : !is_readable(peer->socket, 0); step++) {
		take_step(&sides[random_below(ARRAY_SIZE(sides))]);
		if (scribbles && step % (length ? 20 : 200) == 0)
			scribble(segments, length);
	}
	peer_sync(peer);
	if (scribbles)
		CHECK_OK(system("softhca status >/dev/null"));
	FOR_EACH(side, sides)
		stop(side);
	/* Damage can hide a copy that is under way, so memory is only freed when there is none. */
	peer_sync(peer);
	if (scribbles) {
		scribble(segments, length);
		close(segments[0]);
		close(segments[1]);
	}
	CHECK_UNTOUCHED(&readable);
	buffer_destroy(&readable);
	FOR_EACH(side, sides)
		close_side(side);
}

TEST(a_healthy_process_survives, mapped, copied, packets)
{
	static const size_t lengths[] = { 1, 4, 8, 64, PAGE, 0 };
	struct peer *peer = peer_fork();
	struct endpoint *ep;
	pid_t service = service_pid();

	random_stream(peer->is_child);
	for (long round = 0; round < test_rounds(ARRAY_SIZE(lengths)); round++) {
		note("round %ld", round);
		run_round(peer, lengths[round % ARRAY_SIZE(lengths)]);
	}
	CHECK_EQ(service_pid(), service);

	ep = endpoint_open(OPTIONS());
	endpoint_connect(ep, peer);
	fill_pattern(ep->buffer.data, KIB, peer->is_child);
	post_recv(ep, 1, KIB, KIB);
	post_op(ep, IBV_WR_SEND, 2, 0, KIB);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	EXPECT_SUCCESS(ep->send_cq, 2);
	CHECK_PATTERN(ep->buffer.data + KIB, KIB, !peer->is_child);
}

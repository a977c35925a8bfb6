/*
 * Each ordering that softhcadv_query_qp_semantics advertises. Two requests meet at one word of the
 * target, the last of the first request, and the outcome must be that of running them in turn.
 */
#include <fcntl.h>
#include <infiniband/softhcadv.h>

#include "support/pages.h"
#include "support/srq.h"
#include "support/test.h"

MODES(each_mode);

#define WORD sizeof(uint64_t)

/* More than one doorbell moves. */
#define LARGE (2 * MIB + 8 * KIB)

/* Ids of requests and receives. The marker follows both, since UC says nothing of arrival. */
enum { FIRST, SECOND, MARKER };

/* FETCH is an atomic that only reads, and ADD one that writes too. */
enum operation { SEND, WRITE, READ, ADD, FETCH };

static const enum ibv_wr_opcode opcodes[] = {
	[SEND] = IBV_WR_SEND,
	[WRITE] = IBV_WR_RDMA_WRITE,
	[READ] = IBV_WR_RDMA_READ,
	[ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
	[FETCH] = IBV_WR_ATOMIC_FETCH_AND_ADD,
};

#define BIT(name) SOFTHCADV_QP_ORDER_##name

static const struct rule {
	uint32_t bits;
	enum operation operations[2];
} rules[] = {
	{ BIT(ATOMIC_RAR) | BIT(RAR), { FETCH, FETCH } },
	{ BIT(ATOMIC_RAW) | BIT(RAW), { ADD, FETCH } },
	{ BIT(ATOMIC_WAW) | BIT(WAW), { ADD, ADD } },
	{ BIT(RDMA_RAR) | BIT(RAR), { READ, READ } },
	{ BIT(RDMA_RAW) | BIT(RAW), { WRITE, READ } },
	{ BIT(RDMA_WAW) | BIT(WAW), { WRITE, WRITE } },
	{ BIT(RAS), { SEND, READ } },
	{ BIT(RAS), { SEND, FETCH } },
	{ BIT(SAS), { SEND, SEND } },
	{ BIT(SAW), { WRITE, SEND } },
	{ BIT(SAW), { ADD, SEND } },
	{ BIT(WAS), { SEND, WRITE } },
	{ BIT(WAS), { SEND, ADD } },
	{ BIT(RAR), { READ, FETCH } },
	{ BIT(RAR), { FETCH, READ } },
	{ BIT(RAW), { WRITE, FETCH } },
	{ BIT(RAW), { ADD, READ } },
	{ BIT(WAW), { WRITE, ADD } },
	{ BIT(WAW), { ADD, WRITE } },
};

struct trial {
	const enum operation *operations;
	/* Of the first request. The second moves one word. */
	size_t length;
	/* Whether the target polls meanwhile, or only afterwards. */
	bool target_polls;
};

/* With XRC: the target's queue, and its number as the initiator knows it. */
static struct ibv_srq *srq;
static uint32_t srqn;

static uint64_t operand(int which)
{
	return which == FIRST ? 0x1111111111111111 : 0x2222222222222222;
}

static size_t length_of(const struct trial *trial, int which)
{
	return which == FIRST ? trial->length : WORD;
}

static bool reads_only(const struct trial *trial)
{
	return trial->operations[FIRST] == READ || trial->operations[FIRST] == FETCH;
}

/* The word, which starts at 0, after the first `count` requests. */
static uint64_t model(const struct trial *trial, int count)
{
	uint64_t word = 0;

	for (int i = 0; i < count; i++) {
		if (trial->operations[i] == SEND || trial->operations[i] == WRITE)
			word = operand(i);
		if (trial->operations[i] == ADD)
			word += operand(i);
	}
	return word;
}

static void initiate(struct endpoint *ep, const struct trial *trial)
{
	uint64_t *words = (uint64_t *)(ep->buffer.data + LARGE - WORD);
	struct ibv_send_wr wrs[3];
	struct ibv_sge sges[2];

	memset(ep->buffer.data + LARGE - trial->length, (uint8_t)operand(FIRST), trial->length);
	words[SECOND] = operand(SECOND);
	wrs[MARKER] = make_wr(ep, IBV_WR_SEND, MARKER, NULL, 0);
	wrs[MARKER].qp_type.xrc.remote_srqn = srqn;
	for (int i = FIRST; i <= SECOND; i++) {
		size_t length = length_of(trial, i);

		sges[i] = buffer_sge(&ep->buffer, LARGE - length + i * WORD, length);
		wrs[i] = make_wr(ep, opcodes[trial->operations[i]], i, &sges[i], LARGE - length);
		if (trial->operations[i] == ADD)
			wrs[i].wr.atomic.compare_add = operand(i);
		wrs[i].qp_type.xrc.remote_srqn = srqn;
		wrs[i].next = &wrs[i + 1];
	}

	peer_sync(ep->peer);
	CHECK_OK(post_wr(ep->qp, wrs));
	for (int i = FIRST; i <= MARKER; i++)
		EXPECT_SUCCESS(ep->send_cq, i);
	peer_sync(ep->peer);

	if (reads_only(trial))
		CHECK_GE(words[SECOND], words[FIRST]);
	else if (trial->operations[SECOND] >= READ)
		CHECK_EQ(words[SECOND], model(trial, 1));
}

static void receive_last(struct endpoint *ep, int id, size_t length)
{
	if (srq)
		CHECK_OK(post_srq_recv(ep, srq, id, LARGE - length, length));
	else
		post_recv(ep, id, LARGE - length, length);
}

static void take_completions(struct endpoint *ep, const struct trial *trial)
{
	size_t body = reads_only(trial) ? 0 : trial->length - WORD;

	for (int i = FIRST; i <= MARKER; i++) {
		if (i != MARKER && trial->operations[i] != SEND)
			continue;
		EXPECT_SUCCESS(ep->recv_cq, i);
		CHECK_FILLED(ep->buffer.data + LARGE - WORD - body, body, (uint8_t)operand(FIRST));
	}
}

static void be_target(struct endpoint *ep, const struct trial *trial)
{
	uint64_t *word = (uint64_t *)(ep->buffer.data + LARGE - WORD);

	memset(ep->buffer.data + LARGE - trial->length, 0, trial->length);
	for (int i = FIRST; i <= SECOND; i++)
		if (trial->operations[i] == SEND)
			receive_last(ep, i, length_of(trial, i));
	receive_last(ep, MARKER, 0);
	peer_sync(ep->peer);

	/* The word only grows, so a read that passed an earlier one would find less. */
	while (reads_only(trial) && !is_readable(ep->peer->socket, 0))
		__atomic_fetch_add(word, 1, __ATOMIC_SEQ_CST);

	if (trial->target_polls)
		take_completions(ep, trial);
	peer_sync(ep->peer);
	if (!trial->target_polls)
		take_completions(ep, trial);
	if (!reads_only(trial))
		CHECK_EQ(*word, model(trial, 2));
}

static struct softhcadv_qp_semantics semantics_of(const struct endpoint *ep)
{
	struct softhcadv_qp_semantics semantics;

	CHECK_OK(softhcadv_query_qp_semantics(ep->context, ep->qp->qp_type, PORT, 0, &semantics,
					      sizeof(semantics)));
	return semantics;
}

static void try_rule(struct endpoint *ep, const struct rule *rule)
{
	static const size_t lengths[] = { WORD, 3 * WORD, 4 * KIB + WORD, LARGE };

	FOR_EACH(length, lengths) {
		if (rule->operations[FIRST] >= ADD && *length != WORD)
			continue;
		for (int round = 0; round < 4; round++) {
			struct trial trial = { rule->operations, *length, round % 2 };

			note("rule %td, %zu bytes, round %d", rule - rules, *length, round);
			(ep->initiator ? initiate : be_target)(ep, &trial);
		}
	}
}

static void try_advertised_rules(struct endpoint *ep)
{
	uint32_t advertised = semantics_of(ep).msg_order, tried = 0;

	FOR_EACH(rule, rules) {
		bool possible = ep->qp->qp_type != IBV_QPT_UC ||
				(rule->operations[FIRST] < READ && rule->operations[SECOND] < READ);

		if (possible && (rule->bits & advertised)) {
			try_rule(ep, rule);
			tried |= rule->bits;
		}
	}
	CHECK_NE(advertised, 0);
	CHECK_EQ(advertised & ~tried, 0);
}

TEST_EACH_API(rc_keeps_its_order)
{
	try_advertised_rules(connect_pair(OPTIONS(.size = LARGE + PAGE)));
}

TEST(uc_keeps_its_order)
{
	try_advertised_rules(connect_pair(OPTIONS(.type = IBV_QPT_UC, .size = LARGE + PAGE)));
}

TEST(xrc_keeps_its_order)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(OPTIONS(.type = IBV_QPT_XRC_SEND,
						    .size = LARGE + PAGE));

	if (!peer->is_child) {
		struct ibv_xrcd *xrcd = MUST(open_domain(ep->context, NULL, O_CREAT));

		srq = create_xrc_srq(ep, xrcd);
		ep = endpoint_in_domain(ep, xrcd);
	}
	srqn = peer_swap(peer, srq ? srq_number(srq) : 0);
	endpoint_connect(ep, peer);
	try_advertised_rules(ep);
}

/* The largest WRITE, gathered from one buffer, then a READ and a WRITE of its end. */
static void overtake_largest(struct endpoint *ep, size_t size, size_t piece)
{
	struct ibv_sge pieces[size / piece], sges[2];
	uint64_t *words = (uint64_t *)(ep->buffer.data + piece - WORD);
	struct ibv_send_wr wrs[3];

	words[0] = operand(FIRST);
	words[2] = operand(SECOND);
	FOR_EACH(sge, pieces)
		*sge = buffer_sge(&ep->buffer, 0, piece);
	wrs[0] = make_wr(ep, IBV_WR_RDMA_WRITE, 0, pieces, 0);
	wrs[0].num_sge = ARRAY_SIZE(pieces);
	for (int i = 1; i <= 2; i++) {
		sges[i - 1] = buffer_sge(&ep->buffer, piece + (i - 1) * WORD, WORD);
		wrs[i] = make_wr(ep, i == 1 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, i, &sges[i - 1],
				 size - WORD);
		wrs[i - 1].next = &wrs[i];
	}
	CHECK_OK(post_wr(ep->qp, wrs));
	for (int i = 0; i <= 2; i++)
		EXPECT_SUCCESS(ep->send_cq, i);
	CHECK_EQ(words[1], operand(FIRST));
}

TEST(order_holds_at_the_advertised_size, mapped, copied, udp)
{
	size_t pieces = 16, size = 2048 * MIB, piece = size / pieces;
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(
		OPTIONS(.size = PAGE + (peer->is_child ? piece : 0), .max_sge = pieces));
	uint8_t *target = map_pages(NULL, size);

	CHECK_EQ(semantics_of(ep).max_rdma_raw_size, size);
	CHECK_EQ(semantics_of(ep).max_rdma_waw_size, size);
	endpoint_connect(ep, peer);
	ep->remote.addr = peer_swap(peer, (uintptr_t)target);
	ep->remote.rkey = peer_swap(peer, register_memory(ep, target, size)->rkey);

	/* Getting this much memory can take longer than a completion may. */
	for (size_t offset = 0; !ep->initiator && offset < size; offset += 4 * KIB)
		target[offset] = BLANK;
	peer_sync(peer);
	if (ep->initiator)
		overtake_largest(ep, size, piece);
	peer_sync(peer);
	for (size_t end = piece; !ep->initiator && end <= size; end += piece)
		CHECK_EQ(*(uint64_t *)(target + end - WORD), operand(end < size ? FIRST : SECOND));
}

/* Only the last byte of a message is ordered, which is less than this call would promise. */
TEST(data_in_order_is_not_claimed, once, virtio)
{
	static const enum operation operations[] = { SEND, WRITE, READ };
	struct endpoint *ep = connect_pair(OPTIONS());

	FOR_EACH(operation, operations)
		CHECK_EQ(ibv_query_qp_data_in_order(ep->qp, opcodes[*operation], 0), 0);
}

/* After many requests from one thread, a QP takes the fast path. Every rule must still hold. */
#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>

#include "support/test.h"
#include "support/trace.h"

#define DEPTH 16

/* The fast path needs adopted pages, which without pauses only registration gives. */
__attribute__((constructor)) static void adopt_somehow(void)
{
	if (!CAN_PAUSE)
		CHECK_OK(setenv("SOFTHCA_ADOPT", "always", 1));
}

/* For the initiator. It writes only blanks. */
static void *write_many(void *endpoint)
{
	struct endpoint *ep = endpoint;

	for (int i = 0; i < 1200; i++) {
		post_op(ep, IBV_WR_RDMA_WRITE, 0, ep->buffer.size / 2, 8);
		EXPECT_SUCCESS(ep->send_cq, 0);
	}
	return NULL;
}

/* Tells the target how many instructions the initiator takes to post a list of 0 to 2 WRITEs. */
static int cost_of_posting(struct endpoint *ep, int count)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, ep->buffer.size / 2, 8);
	struct ibv_send_wr last = make_wr(ep, IBV_WR_RDMA_WRITE, 0, &sge, ep->buffer.size / 2);
	struct ibv_send_wr first = last;

	if (!ep->initiator)
		return count_instructions(ep->peer);
	first.next = count == 2 ? &last : NULL;
	watched_from_here(ep->peer);
	CHECK(!count || !post_wr(ep->qp, &first));
	watched_until_here();
	while (count--)
		EXPECT_SUCCESS(ep->send_cq, 0);
	return 0;
}

/*
 * A list is always queued, and its requests share the cost of the call. So a lone request is
 * cheaper than one of those only if it is not queued.
 */
static bool takes_the_fast_path(struct endpoint *ep)
{
	int nothing, list, lone;

	/* The first use of a function has the loader look it up. */
	cost_of_posting(ep, 0);
	nothing = cost_of_posting(ep, 0);
	list = cost_of_posting(ep, 2) - nothing;
	lone = cost_of_posting(ep, 1) - nothing;
	note("%d instructions for one request, and %d for two", lone, list);
	/* Only the target knows. */
	return peer_swap(ep->peer, lone < list / 2) || lone < list / 2;
}

/* Connects afresh, and makes the initiator's QP a busy one. */
static void warm_up(struct endpoint *ep)
{
	peer_sync(ep->peer);
	endpoint_connect(ep, ep->peer);
	/* A timer of the last connection may bring the progress thread by, which ends the streak. */
	for (int attempt = 1;; attempt++) {
		if (ep->initiator)
			write_many(ep);
		if (takes_the_fast_path(ep))
			break;
		if (attempt == 3)
			FAIL("a lone request does not take the fast path");
	}
}

static struct endpoint *busy_pair(const struct options *options)
{
	struct endpoint *ep = connect_pair(options);

	warm_up(ep);
	return ep;
}

TEST_EACH_API(every_opcode_and_size_arrives)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
					       IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
					       IBV_WR_RDMA_READ };
	const size_t sizes[] = { 0, 1, 4, 7, 8, 9, 64, 65, 128 };
	struct endpoint *ep = busy_pair(OPTIONS(.max_inline = 128, .signal_all = true));
	uint64_t id = 0;

	for (size_t i = 0; i < ARRAY_SIZE(opcodes) * ARRAY_SIZE(sizes) * 2; i++) {
		const enum ibv_wr_opcode *opcode = &opcodes[i / 2 / ARRAY_SIZE(sizes)];
		const size_t *size = &sizes[i / 2 % ARRAY_SIZE(sizes)];
		bool inlined = i % 2;
		bool reads = *opcode == IBV_WR_RDMA_READ;
		bool received = !reads && *opcode != IBV_WR_RDMA_WRITE;
		struct ibv_sge sge = buffer_sge(&ep->buffer, 3, *size);
		struct ibv_send_wr wr = make_wr(ep, *opcode, ++id, &sge, 3);

		note("opcode %d, %zu bytes, inline %d", *opcode, *size, inlined);
		memset(ep->buffer.data, BLANK, 256);
		if (ep->initiator != reads)
			fill_pattern(ep->buffer.data + 3, *size, id);
		if (!ep->initiator && received)
			post_recv(ep, id, 3, 200);
		peer_sync(ep->peer);
		if (ep->initiator) {
			wr.send_flags = inlined && !reads ? IBV_SEND_INLINE : 0;
			CHECK_OK(post_wr(ep->qp, &wr));
			EXPECT_SUCCESS(ep->send_cq, id);
		} else if (received) {
			struct ibv_wc wc = EXPECT_SUCCESS(ep->recv_cq, id);

			CHECK_EQ(wc.byte_len, *size);
			CHECK(*opcode == IBV_WR_SEND || wc.imm_data == IMMEDIATE);
		}
		peer_sync(ep->peer);
		CHECK_ONLY_PATTERN(&ep->buffer, 3, *size, id);
	}
}

TEST_EACH_API(bad_requests_are_refused)
{
	struct endpoint *ep = busy_pair(OPTIONS(.type = IBV_QPT_UC, .depth = DEPTH));
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 65);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);

	if (!ep->initiator)
		return;
	wr.send_flags = IBV_SEND_INLINE;
	CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);
	wr = make_wr(ep, IBV_WR_RDMA_READ, 1, &sge, 0);
	CHECK_EQ(post_wr(ep->qp, &wr), EINVAL);

	wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);
	for (int round = 0; round < 3; round++) {
		for (int i = 1; i <= DEPTH; i++) {
			wr.send_flags = i == DEPTH ? IBV_SEND_SIGNALED : 0;
			CHECK_OK(post_wr(ep->qp, &wr));
		}
		CHECK_EQ(post_wr(ep->qp, &wr), ENOMEM);
		EXPECT_SUCCESS(ep->send_cq, 1);
	}
	EXPECT_NO_WC(ep->send_cq);
}

TEST_EACH_API(bad_accesses_fail)
{
	enum { PAST_THEIRS, PAST_OURS, WRONG_RKEY, WRONG_LKEY, PEER_IN_ERR, OURS_IN_ERR, CASES };
	const enum ibv_wc_status statuses[] = { IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_PROT_ERR,
						IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_PROT_ERR,
						IBV_WC_RETRY_EXC_ERR,  IBV_WC_WR_FLUSH_ERR };
	struct endpoint *ep = connect_pair(OPTIONS(.timeout = 8, .retry_cnt = 1));
	size_t size = ep->buffer.size;

	fill_pattern(ep->buffer.data, ep->initiator ? 8 : 0, 1);
	for (int bad = 0; bad < CASES; bad++) {
		struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);

		warm_up(ep);
		note("case %d", bad);
		if (bad == (ep->initiator ? OURS_IN_ERR : PEER_IN_ERR))
			move_qp(ep, IBV_QPS_ERR);
		peer_sync(ep->peer);
		wr.wr.rdma.remote_addr += bad == PAST_THEIRS ? size - 7 : 0;
		sge.addr += bad == PAST_OURS ? size - 7 : 0;
		wr.wr.rdma.rkey += bad == WRONG_RKEY;
		sge.lkey += bad == WRONG_LKEY;
		if (ep->initiator) {
			CHECK_OK(post_wr(ep->qp, &wr));
			EXPECT_WC(ep->send_cq, 1, statuses[bad]);
		}
		peer_sync(ep->peer);
		if (!ep->initiator)
			CHECK_UNTOUCHED(&ep->buffer);
	}
}

TEST_EACH_API(nothing_passes_what_waits)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	fill_pattern(ep->buffer.data, ep->initiator ? 8 : 0, 1);
	for (int drained = 0; drained < 2; drained++) {
		warm_up(ep);
		if (ep->initiator && drained)
			move_qp(ep, IBV_QPS_SQD);
		if (ep->initiator) {
			post_op(ep, drained ? IBV_WR_RDMA_WRITE : IBV_WR_SEND, 1, 64, 8);
			post_op(ep, IBV_WR_RDMA_WRITE, 2, 0, 8);
			EXPECT_NO_WC(ep->send_cq);
		}
		peer_sync(ep->peer);
		if (!ep->initiator)
			CHECK_UNTOUCHED(&ep->buffer);
	}
}

TEST(an_aborted_request_does_nothing)
{
	struct endpoint *ep;

	extended_api = true;
	ep = busy_pair(OPTIONS());
	if (ep->initiator) {
		struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(ep->qp);
		struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 8);
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);

		fill_pattern(ep->buffer.data, 8, 1);
		ibv_wr_start(qp);
		build_wr(qp, &wr);
		ibv_wr_abort(qp);
		ibv_wr_start(qp);
		CHECK_OK(ibv_wr_complete(qp));
		EXPECT_NO_WC(ep->send_cq);
	}
	peer_sync(ep->peer);
	if (!ep->initiator)
		CHECK_UNTOUCHED(&ep->buffer);
}

/*
 * A busy thread leaves out its fences, and whoever comes second makes up for them. The races that
 * this prevents are too rare to provoke, so these two cases look for the system call.
 */
TEST(deregistering_fences_a_busy_sender)
{
	struct endpoint *ep = busy_pair(OPTIONS());

	if (ep->initiator) {
		CHECK(count_successful_calls(ep->peer, SYS_membarrier,
					     MEMBARRIER_CMD_GLOBAL_EXPEDITED));
	} else {
		watched_from_here(ep->peer);
		CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
		watched_until_here();
	}
}

TEST(a_second_thread_fences_the_busy_one, once, virtio)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	pthread_t busy;

	if (ep->initiator) {
		CHECK_OK(pthread_create(&busy, NULL, write_many, ep));
		CHECK_OK(pthread_join(busy, NULL));
		watched_from_here(ep->peer);
		post_op(ep, IBV_WR_RDMA_WRITE, 0, 0, 8);
		watched_until_here();
	} else {
		CHECK(count_successful_calls(ep->peer, SYS_membarrier,
					     MEMBARRIER_CMD_PRIVATE_EXPEDITED));
	}
}

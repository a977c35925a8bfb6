/* A request with a bad key, range, right, PD or length fails as on hardware and changes no byte. */
#include <sys/mman.h>

#include "support/host.h"
#include "support/test.h"

MODES(each_mode, virtio);

#define SIZE (64 * KIB)
#define WORD sizeof(uint64_t)

static const struct operation {
	enum ibv_wr_opcode opcode;
	size_t length;
	int right;
} remote_operations[] = {
	{ IBV_WR_RDMA_WRITE, 8, IBV_ACCESS_REMOTE_WRITE },
	{ IBV_WR_RDMA_WRITE, 20000, IBV_ACCESS_REMOTE_WRITE },
	{ IBV_WR_RDMA_WRITE_WITH_IMM, 100, IBV_ACCESS_REMOTE_WRITE },
	{ IBV_WR_RDMA_WRITE_WITH_IMM, 1024, IBV_ACCESS_REMOTE_WRITE },
	{ IBV_WR_RDMA_WRITE_WITH_IMM, 1025, IBV_ACCESS_REMOTE_WRITE },
	{ IBV_WR_RDMA_READ, 20000, IBV_ACCESS_REMOTE_READ },
	{ IBV_WR_ATOMIC_FETCH_AND_ADD, WORD, IBV_ACCESS_REMOTE_ATOMIC },
	{ IBV_WR_ATOMIC_CMP_AND_SWP, WORD, IBV_ACCESS_REMOTE_ATOMIC },
};

enum fault { WRONG_KEY, STALE_KEY, OTHER_PD, BEFORE_START, PAST_END, WRAPS, NO_RIGHT };

/* Both buffers have their own contents, so that a byte moved either way shows. */
static void prepare(struct endpoint *ep)
{
	fill_pattern(ep->buffer.data, SIZE, ep->initiator);
	endpoint_connect(ep, ep->peer);
}

static void check_unchanged(struct endpoint *ep)
{
	peer_sync(ep->peer);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, SIZE, ep->initiator);
}

/* Makes a key and an address in this side's buffer that have the fault. */
static struct ibv_sge faulty_sge(struct endpoint *ep, enum fault fault, size_t length, int right)
{
	struct ibv_pd *pd = fault == OTHER_PD ? MUST(ibv_alloc_pd(ep->context)) : ep->pd;
	int access = ACCESS_ALL & ~(fault == NO_RIGHT ? right : 0);
	struct ibv_sge sge = { (uintptr_t)ep->buffer.data + 4 * KIB, length };
	size_t size = 32 * KIB, step = length == WORD ? WORD : 1;
	struct ibv_mr *mr;

	if (!(access & IBV_ACCESS_LOCAL_WRITE))
		access = 0;
	mr = MUST(ibv_reg_mr(pd, (void *)(uintptr_t)sge.addr, size, access));
	sge.lkey = right & ACCESS_REMOTE ? mr->rkey : mr->lkey;

	if (fault == WRONG_KEY)
		sge.lkey ^= 0x40000080;
	if (fault == STALE_KEY) {
		CHECK_OK(ibv_dereg_mr(mr));
		/* The new region is likely to take the old one's place in the device's table. */
		MUST(ibv_reg_mr(pd, (void *)(uintptr_t)sge.addr, size, access));
	}
	if (fault == BEFORE_START)
		sge.addr -= step;
	if (fault == PAST_END)
		sge.addr += size - length + step;
	if (fault == WRAPS)
		sge.addr = -(uint64_t)WORD;
	return sge;
}

/* Posts the request unsignaled, since a failure completes regardless, and a good one behind it. */
static void expect_failure(struct endpoint *ep, struct ibv_send_wr *wr, enum ibv_wc_status status)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 100);
	struct ibv_send_wr behind = make_wr(ep, IBV_WR_RDMA_WRITE, 2, &sge, 0);

	post_recv(ep, 3, 0, KIB);
	wr->wr_id = 1;
	wr->send_flags = 0;
	wr->next = &behind;
	/* On a wire, a WRITE can pass a READ whose own buffer is checked when the data comes. */
	if (is_set("SOFTHCA_WIRE") && wr->opcode == IBV_WR_RDMA_READ &&
	    status == IBV_WC_LOC_PROT_ERR)
		behind.send_flags |= IBV_SEND_FENCE;
	CHECK_OK(post_wr(ep->qp, wr));
	CHECK_EQ(EXPECT_WC(ep->send_cq, 1, status).qp_num, ep->qp->qp_num);
	EXPECT_WC(ep->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	EXPECT_WC(ep->recv_cq, 3, IBV_WC_WR_FLUSH_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
}

/* The responder fails too. It learns of it from the receive that was used, or else from an event. */
static void expect_responder_failure(struct endpoint *ep, const struct operation *operation,
				     enum ibv_wc_status status)
{
	bool denied = status == IBV_WC_REM_ACCESS_ERR;
	enum ibv_event_type type = denied ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR;

	/* Only the last packet of a WRITE takes a receive. */
	if (denied && operation->opcode == IBV_WR_RDMA_WRITE_WITH_IMM &&
	    operation->length <= 128 << ep->options.mtu) {
		EXPECT_WC(ep->recv_cq, 4, IBV_WC_LOC_ACCESS_ERR);
	} else {
		EXPECT_WC(ep->recv_cq, 4, IBV_WC_WR_FLUSH_ERR);
		CHECK(EXPECT_ASYNC_EVENT(ep->context, type).element.qp == ep->qp);
	}
	EXPECT_WC(ep->recv_cq, 5, IBV_WC_WR_FLUSH_ERR);
	CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
	CHECK(!is_readable(ep->context->async_fd, 0));
}

/* `target` is what the responder gives out. The initiator's is ignored. */
static void fail_remotely(struct endpoint *ep, const struct operation *operation,
			  struct ibv_sge target, enum ibv_wc_status status)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, operation->length);
	struct address good = ep->remote;
	struct ibv_send_wr wr;

	for (int id = 4; id <= 5 && !ep->initiator; id++)
		post_recv(ep, id, 0, KIB);
	ep->remote.addr = peer_swap(ep->peer, target.addr);
	ep->remote.rkey = peer_swap(ep->peer, target.lkey);
	wr = make_wr(ep, operation->opcode, 1, &sge, 0);
	ep->remote = good;
	if (is_atomic(wr.opcode))
		wr.wr.atomic.compare_add = 1;

	if (ep->initiator)
		expect_failure(ep, &wr, status);
	else
		expect_responder_failure(ep, operation, status);
	check_unchanged(ep);
}

TEST_EACH_API(bad_remote_region)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	for (enum fault fault = 0; fault <= NO_RIGHT; fault++) {
		FOR_EACH(op, remote_operations) {
			note("fault %d, opcode %d, %zu bytes", fault, op->opcode, op->length);
			prepare(ep);
			fail_remotely(ep, op, faulty_sge(ep, fault, op->length, op->right),
				      IBV_WC_REM_ACCESS_ERR);
		}
	}
}

static struct ibv_sge remote_view(struct endpoint *ep, size_t offset)
{
	return (struct ibv_sge){ (uintptr_t)ep->buffer.data + offset, .lkey = ep->buffer.mr->rkey };
}

TEST_EACH_API(operation_not_enabled_in_the_qp)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	FOR_EACH(op, remote_operations) {
		note("opcode %d", op->opcode);
		ep->options.qp_access = ACCESS_REMOTE & ~op->right;
		prepare(ep);
		fail_remotely(ep, op, remote_view(ep, 0), IBV_WC_REM_INV_REQ_ERR);
	}
}

TEST_EACH_API(misaligned_atomic)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	FOR_EACH(op, remote_operations) {
		if (!is_atomic(op->opcode))
			continue;
		prepare(ep);
		fail_remotely(ep, op, remote_view(ep, 4), IBV_WC_REM_INV_REQ_ERR);
	}
}

TEST_EACH_API(bad_local_region)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	struct endpoint *ep = connect_pair(OPTIONS());

	for (enum fault fault = 0; fault <= NO_RIGHT; fault++) {
		FOR_EACH(opcode, opcodes) {
			struct ibv_sge sge = faulty_sge(ep, fault, 100, IBV_ACCESS_LOCAL_WRITE);
			struct ibv_send_wr wr = make_wr(ep, *opcode, 1, &sge, 0);

			/* Reading local memory needs no right. */
			if (fault == NO_RIGHT && *opcode != IBV_WR_RDMA_READ)
				continue;
			note("fault %d, opcode %d", fault, *opcode);
			prepare(ep);
			if (!ep->initiator)
				post_recv(ep, 4, 0, KIB);
			peer_sync(ep->peer);
			if (ep->initiator)
				expect_failure(ep, &wr, IBV_WC_LOC_PROT_ERR);
			check_unchanged(ep);
			CHECK_EQ(qp_state(ep->qp), ep->initiator ? IBV_QPS_ERR : IBV_QPS_RTS);
		}
	}
}

/* The result has nowhere to go, which shows only when it comes back. */
TEST_EACH_API(atomic_with_a_bad_local_region_still_happens)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	uint64_t *word = (uint64_t *)ep->buffer.data;

	for (enum fault fault = 0; fault <= NO_RIGHT; fault++) {
		struct ibv_sge sge = faulty_sge(ep, fault, WORD, IBV_ACCESS_LOCAL_WRITE);
		const enum ibv_wc_status statuses[] = { IBV_WC_LOC_PROT_ERR, IBV_WC_REM_ACCESS_ERR,
							IBV_WC_REM_INV_REQ_ERR };

		FOR_EACH(status, statuses) {
			struct ibv_send_wr wr = make_wr(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, &sge, 0);

			note("fault %d, status %d", fault, *status);
			wr.wr.atomic.compare_add = 5;
			wr.wr.atomic.rkey += *status == IBV_WC_REM_ACCESS_ERR;
			wr.wr.atomic.remote_addr += *status == IBV_WC_REM_INV_REQ_ERR;
			*word = 0;
			endpoint_connect(ep, ep->peer);
			if (ep->initiator) {
				CHECK_OK(post_wr(ep->qp, &wr));
				EXPECT_WC(ep->send_cq, 1, *status);
			}
			peer_sync(ep->peer);
			CHECK_EQ(*word, !ep->initiator && *status == IBV_WC_LOC_PROT_ERR ? 5 : 0);
		}
	}
}

/* A message that needs a receive waits for one before its key is looked at. */
TEST_EACH_API(bad_key_without_a_receive_is_not_ready, each_mode)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND_WITH_INV };
	struct endpoint *ep =
		connect_pair(OPTIONS(.rnr_retry = 1, .send_ops = IBV_QP_EX_WITH_SEND_WITH_INV));

	FOR_EACH(opcode, opcodes) {
		struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 100);
		struct ibv_send_wr wr = make_wr(ep, *opcode, 1, &sge, 0);

		wr.wr.rdma.rkey++;
		prepare(ep);
		if (ep->initiator)
			expect_failure(ep, &wr, IBV_WC_RNR_RETRY_EXC_ERR);
		check_unchanged(ep);
		CHECK_EQ(qp_state(ep->qp), ep->initiator ? IBV_QPS_ERR : IBV_QPS_RTS);
	}
}

static void fail_receive(struct endpoint *ep, struct ibv_sge into, size_t length,
			 enum ibv_wc_status sender_status, enum ibv_wc_status receiver_status)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, length);
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 1, &sge, 0);

	prepare(ep);
	if (!ep->initiator) {
		CHECK_OK(post_recv_list(ep->qp, 4, &into, 1));
		post_recv(ep, 5, 0, SIZE);
	}
	peer_sync(ep->peer);
	if (ep->initiator) {
		expect_failure(ep, &wr, sender_status);
	} else {
		EXPECT_WC(ep->recv_cq, 4, receiver_status);
		EXPECT_WC(ep->recv_cq, 5, IBV_WC_WR_FLUSH_ERR);
		CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
	}
}

/* Short messages take another path than long ones. */
static const size_t send_lengths[] = { 8, 1000 };

TEST_EACH_API(bad_receive_region)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	for (enum fault fault = 0; fault <= NO_RIGHT; fault++) {
		FOR_EACH(length, send_lengths) {
			note("fault %d, %zu bytes", fault, *length);
			fail_receive(ep, faulty_sge(ep, fault, *length, IBV_ACCESS_LOCAL_WRITE),
				     *length, IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR);
			check_unchanged(ep);
		}
	}
}

TEST_EACH_API(receive_one_byte_short)
{
	struct endpoint *ep = connect_pair(OPTIONS());

	FOR_EACH(length, send_lengths) {
		fail_receive(ep, buffer_sge(&ep->buffer, 0, *length - 1), *length,
			     IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR);
		/* What the receive did offer may have been written. */
		fill_pattern(ep->buffer.data, *length - 1, ep->initiator);
		check_unchanged(ep);
	}
}

/* The second total is 0 in 32 bits. The memory is never touched, so it costs nothing. */
TEST_EACH_API(message_above_the_maximum, each_mode)
{
	const size_t gib = 1024 * MIB;
	struct endpoint *ep = connect_pair(OPTIONS(.max_sge = 8));
	void *zeros = mmap(NULL, gib, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = MUST(ibv_reg_mr(ep->pd, zeros, gib, 0));
	struct ibv_sge whole = { (uintptr_t)zeros, gib, mr->lkey };
	struct ibv_sge sges[] = { whole, whole, whole, whole };
	struct ibv_port_attr port;

	CHECK_OK(ibv_query_port(ep->context, PORT, &port));
	CHECK(port.max_msg_sz < 3 * gib);
	for (int count = 3; count <= 4; count++) {
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_RDMA_WRITE, 1, sges, 0);

		wr.num_sge = count;
		prepare(ep);
		if (ep->initiator)
			expect_failure(ep, &wr, IBV_WC_LOC_LEN_ERR);
		check_unchanged(ep);
	}
}

TEST_EACH_API(work_before_a_failure_succeeds)
{
	struct endpoint *ep = connect_pair(OPTIONS());
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, 100);
	struct ibv_send_wr good = make_wr(ep, IBV_WR_RDMA_WRITE, 1, &sge, 0);
	struct ibv_send_wr bad = make_wr(ep, IBV_WR_RDMA_WRITE, 2, &sge, SIZE);

	if (ep->initiator) {
		fill_pattern(ep->buffer.data, 100, 1);
		good.next = &bad;
		CHECK_OK(post_wr(ep->qp, &good));
		EXPECT_SUCCESS(ep->send_cq, 1);
		EXPECT_WC(ep->send_cq, 2, IBV_WC_REM_ACCESS_ERR);
	}
	peer_sync(ep->peer);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, 100, 1);
}

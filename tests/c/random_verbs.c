/*
 * Seeded random verbs on two sides with a few RC connections between them. After each step, every
 * result, completion, event, QP state and byte of memory must be what the model says.
 */
#include "support/srq.h"
#include "support/test.h"
#include "verbs_model.h"

#define SEEDS 8
#define STEPS 2500

static uint64_t random_state;

static uint32_t below(uint32_t limit)
{
	random_state = random_state * 6364136223846793005 + 1442695040888963407;
	return (random_state >> 32) * limit >> 32;
}

static bool one_in(uint32_t odds)
{
	return !below(odds);
}

#define PICK(array) (&(array)[below(ARRAY_SIZE(array))])

static void replace_region(struct model_qp *qp)
{
	struct side *side = qp->side;
	struct region *region = PICK(side->regions);

	if (region->mr) {
		CHECK_EQ(ibv_dealloc_pd(region->mr->pd), EBUSY);
		CHECK_OK(ibv_dereg_mr(region->mr));
		region->mr = NULL;
		if (one_in(8))
			return;
	}
	region->start = below(ARENA_SIZE / 2);
	region->length = 64 + below(ARENA_SIZE / 2 - 64);
	region->access = one_in(8) ? below(ACCESS_ALL + 1) : ACCESS_ALL;
	region->mr = ibv_reg_mr(one_in(16) ? side->foreign_pd : side->base->pd,
				side->base->buffer.data + region->start, region->length,
				region->access);
	CHECK_EQ(region->mr ? 0 : errno, model_register(region->access));
	if (region->mr) {
		region->lkey = region->mr->lkey;
		region->rkey = region->mr->rkey;
	}
}

/* Mostly inside a region and with its key, though the region may be gone or lack the right. */
static struct ibv_sge draw_range(struct side *side, uint32_t length, bool remote)
{
	struct region *region = PICK(side->regions);
	uint64_t start = (uintptr_t)side->base->buffer.data + region->start;
	uint32_t room = region->length > length ? region->length - length : 0;
	struct ibv_sge range = { start + below(room + 1), length,
				 remote ? region->rkey : region->lkey };

	if (one_in(16))
		range.addr = (one_in(2) ? start : start + room) + below(3) - 1;
	if (one_in(64))
		range.lkey ^= 1u << below(32);
	return range;
}

static void post_receive(struct model_qp *qp)
{
	struct ibv_sge sge = draw_range(qp->side, one_in(4) ? 1 + below(64) : 2 * KIB, false);
	uint64_t id = model_next_id();

	CHECK_EQ(post_recv_list(qp->ep->qp, id, &sge, 1), model_post_recv(qp, id, sge));
}

static struct ibv_send_wr draw_request(struct model_qp *qp, struct ibv_sge *local)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
						      IBV_WR_ATOMIC_FETCH_AND_ADD };
	enum ibv_wr_opcode opcode = *PICK(opcodes);
	uint32_t length = is_atomic(opcode) ? 8 : 1 + below(one_in(2) ? 64 : 2 * KIB);
	struct ibv_sge remote = draw_range(qp->peer->side, length, true);
	struct ibv_send_wr wr = make_wr(qp->ep, opcode, model_next_id(), local, 0);

	*local = draw_range(qp->side, length, false);
	if (is_atomic(opcode)) {
		wr.wr.atomic.remote_addr = remote.addr & ~7;
		wr.wr.atomic.rkey = remote.lkey;
		wr.wr.atomic.compare_add = random_state;
	} else {
		wr.wr.rdma.remote_addr = remote.addr;
		wr.wr.rdma.rkey = remote.lkey;
	}
	/* Without the fence, a WRITE could pass a READ. */
	wr.send_flags = IBV_SEND_FENCE | (one_in(2) ? IBV_SEND_SIGNALED : 0);
	return wr;
}

/* The last request that fits is signaled, so that a batch leaves the send queue empty. */
static void post_batch(struct model_qp *qp)
{
	int count = 1 + below(one_in(8) ? DEPTH + 1 : 3), fitting = count < DEPTH ? count : DEPTH;
	int error = model_admit(qp, count);
	bool runs = !error || (error == ENOMEM && !extended_api);
	struct ibv_send_wr wrs[count];
	struct ibv_sge sges[count];

	if (!model_has_prompt_answer(qp))
		return;
	for (int i = 0; i < count; i++) {
		do
			wrs[i] = draw_request(qp, &sges[i]);
		while (model_count_faults(qp, &wrs[i]) > (one_in(4) ? 1 : 0) && runs);
		wrs[i].next = i + 1 < count ? &wrs[i + 1] : NULL;
		if (i == fitting - 1)
			wrs[i].send_flags |= IBV_SEND_SIGNALED;
		if (runs && i < fitting)
			model_execute(qp, &wrs[i]);
	}
	CHECK_EQ(post_wr(qp->ep->qp, wrs), error);
}

static void modify(struct model_qp *qp, enum ibv_qp_state state, bool drop_attribute)
{
	struct ibv_qp_attr attr;
	int mask = qp_attr_for(qp->ep, state, &attr);

	if (state == qp->state)
		mask = IBV_QP_STATE;
	/* Clears the lowest bit but that of the state. */
	drop_attribute &= mask != IBV_QP_STATE;
	if (drop_attribute)
		mask = ((mask - 1) & (mask - 2)) | IBV_QP_STATE;
	CHECK_EQ(ibv_modify_qp(qp->ep->qp, &attr, mask),
		 drop_attribute ? EINVAL : model_move(qp, state));
}

static void change_state(struct model_qp *qp)
{
	static const enum ibv_qp_state states[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR,
						    IBV_QPS_RTS,   IBV_QPS_SQE,	 IBV_QPS_ERR };
	bool forward = qp->state < IBV_QPS_RTS && one_in(2);
	enum ibv_qp_state state = forward ? qp->state + 1 : *PICK(states);

	/* Devices differ on this move. */
	if (qp->state != IBV_QPS_RESET || state != IBV_QPS_ERR)
		modify(qp, state, one_in(8));
}

static void reconnect(struct model_qp *qp)
{
	struct model_qp *ends[] = { qp, qp->peer };

	if (model_is_connected(qp) && !one_in(16))
		return;
	FOR_EACH(end, ends) {
		modify(*end, IBV_QPS_RESET, false);
		(*end)->ep->connections++;
	}
	if (one_in(4)) {
		CHECK_OK(ibv_destroy_qp(qp->ep->qp));
		qp->ep->qp = create_qp(qp->ep);
	}
	FOR_EACH(end, ends) {
		(*end)->ep->remote = endpoint_address((*end)->peer->ep);
		for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
			modify(*end, state, false);
	}
}

static void handle_cq(struct model_qp *qp)
{
	struct ibv_cq *cq = qp->ep->recv_cq;

	CHECK_EQ(ibv_destroy_cq(cq), EBUSY);
	if (one_in(4))
		CHECK_OK(ibv_resize_cq(cq, 2 * DEPTH + below(100)));
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	qp->side->armed = true;
}

static void check_completions(struct ibv_cq *cq, struct expected_cq *expected)
{
	struct ibv_wc wc;

	for (int i = 0; i < expected->count; i++) {
		const struct ibv_wc *want = &expected->entries[i];

		wc = EXPECT_WC(cq, want->wr_id, want->status);
		CHECK_EQ(wc.qp_num, want->qp_num);
		if (wc.status != IBV_WC_SUCCESS)
			continue;
		CHECK_EQ(wc.opcode, want->opcode);
		if (wc.opcode & IBV_WC_RECV)
			CHECK_EQ(wc.byte_len, want->byte_len);
	}
	expected->count = 0;
	CHECK(!poll_wc(cq, &wc));
}

static void check_queues(struct side *side)
{
	struct endpoint *base = side->base;
	struct ibv_async_event event;

	if (side->armed && side->receives.count) {
		EXPECT_CQ_EVENT(base->recv_cq);
		side->armed = false;
	}
	CHECK(!is_readable(base->channel->fd, 0));
	check_completions(base->send_cq, &side->sends);
	check_completions(base->recv_cq, &side->receives);
	FOR_EACH(qp, side->qps)
		WAIT_UNTIL(qp_state(qp->ep->qp) == qp->state);
	while (is_readable(base->context->async_fd, 0)) {
		CHECK_OK(ibv_get_async_event(base->context, &event));
		ibv_ack_async_event(&event);
	}
}

static void check_memory(struct side *side)
{
	struct buffer *arena = &side->base->buffer;

	memcpy(side->memory + side->undefined.start, arena->data + side->undefined.start,
	       side->undefined.length);
	side->undefined.length = 0;
	CHECK_OK(memcmp(arena->data, side->memory, ARENA_SIZE));
	CHECK_GUARDS(arena);
}

static void open_side(struct side *side, struct side *other)
{
	struct endpoint *base = endpoint_open(
		OPTIONS(.size = ARENA_SIZE, .depth = DEPTH, .rnr_retry = 0, .channel = true));

	*side = (struct side){ .base = base, .foreign_pd = MUST(ibv_alloc_pd(base->context)) };
	CHECK_OK(ibv_resize_cq(base->recv_cq, 2 * DEPTH));
	fill_pattern(base->buffer.data, ARENA_SIZE, below(UINT32_MAX));
	memcpy(side->memory, base->buffer.data, ARENA_SIZE);

	/* Moves the endpoint's own region away, so that the model knows every key to the arena. */
	CHECK_OK(ibv_dereg_mr(base->buffer.mr));
	base->buffer.mr = buffer_create(side->foreign_pd, 1, 0, 0).mr;
	for (int i = 0; i < CONNECTIONS; i++) {
		struct endpoint *ep = endpoint_on_srq(base, NULL);

		ep->remote = endpoint_address(ep);
		side->qps[i] = (struct model_qp){ ep, side, &other->qps[i] };
	}
	for (int i = 0; i < 4 * REGIONS; i++)
		replace_region(side->qps);
}

static void run_seed(int seed)
{
	/* Listed as often as they should be drawn. */
	static void (*const actions[])(struct model_qp *) = {
		post_batch, post_batch, post_batch, post_batch,
		post_receive, post_receive, post_receive, post_receive,
		reconnect, reconnect, replace_region, change_state, handle_cq,
	};
	static struct side sides[2];

	random_state = seed;
	open_side(&sides[0], &sides[1]);
	open_side(&sides[1], &sides[0]);
	for (int step = 0; step < STEPS; step++) {
		struct side *side = PICK(sides);
		struct model_qp *qp = PICK(side->qps);

		note("seed %d, step %d", seed, step);
		(*PICK(actions))(qp);
		FOR_EACH(each, sides)
			check_queues(each);
		FOR_EACH(each, sides)
			check_memory(each);
	}
}

TEST_EACH_API(device_follows_the_model, each_mode)
{
	static const enum ibv_wc_status outcomes[] = {
		IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR,
		IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR,
		IBV_WC_RNR_RETRY_EXC_ERR,
	};

	for (int seed = 1; seed <= SEEDS; seed++)
		run_seed(seed);
	FOR_EACH(status, outcomes) {
		note("how often the steps led to \"%s\"", ibv_wc_status_str(*status));
		CHECK_GE(model_outcomes[*status], 10);
	}
}

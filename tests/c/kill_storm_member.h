/*
 * One process of the kill storm. It keeps a link to every member, itself included, with traffic of
 * every kind. Everything completes on one CQ, and the receives are shared among all links.
 *
 * A message's token decides its length and bytes. Reliable tokens count up, so that a lost,
 * repeated or misplaced message shows.
 */
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>

#include "support/bystanders.h"
#include "support/pages.h"
#include "support/rounds.h"
#include "support/srq.h"
#include "support/test.h"

#define MEMBERS 5
#define DEPTH 16
#define WINDOW (32 * KIB)
/* Longer than one doorbell moves. */
#define LONGEST (MIB + 64 * KIB)
#define POOL (LONGEST + 64 * KIB)

/* The first three also name the receive queues: UC shares RC's. */
enum kind { RC, XRC, UD, UC, XRC_TARGET, KINDS };
#define QUEUES 3

enum phase { STORM, COUNT_RECEIVES, COUNT_MESSAGES, LEAVE };

/* What one member tells another. Each stamp names the generations of both. */
struct offer {
	_Atomic uint64_t made, connected, progress, sent[2];
	struct address addresses[KINDS];
	uint32_t srqn;
};

/* Shared by all processes. */
static struct board {
	_Atomic int phase;
	struct {
		/* `doomed` is set to `generation` before a kill, which then raises that. */
		_Atomic uint32_t generation, doomed;
		_Atomic int phase_done;
		struct offer to[MEMBERS];
	} members[MEMBERS];
} *board;

struct flow {
	struct link *link;
	struct endpoint *ep;
	enum kind kind;
	enum ibv_wr_opcode opcode;
	bool busy, failed, emptied;
	uint32_t sent, received, written, completed;
	uint64_t sum;
};

struct link {
	struct link *next;
	int peer;
	uint32_t generation, srqn;
	bool connected, open;
	/* For each kind: a window for the peer, and room for what we fetch. */
	struct buffer buffer;
	struct flow flows[KINDS];
};

static struct {
	int slot;
	uint32_t generation;
	/* Its QP is the UD one. */
	struct endpoint *ep;
	struct ibv_xrcd *xrcd;
	struct ibv_srq *srqs[2];
	struct ibv_mr *pool, *inbox;
	struct link *links;
	bool hoarding;
	uint32_t hoarded[QUEUES];
} me;

static uint32_t mix(uint32_t token)
{
	return (token * 0x9e3779b97f4a7c15) >> 32;
}

static uint8_t *bytes_of(uint32_t token)
{
	return (uint8_t *)me.pool->addr + mix(token) % (POOL - LONGEST);
}

static uint32_t length_of(uint32_t token, enum kind kind, bool is_send)
{
	uint32_t choice = mix(mix(token));

	if (kind == UD || choice % 2)
		return choice / 2 % KIB;
	return is_send && choice % 64 == 0 ? LONGEST : choice % WINDOW;
}

static uint32_t first_token(int sender, uint32_t generation, int receiver, enum kind kind)
{
	return mix(((generation * MEMBERS + sender) * MEMBERS + receiver) * KINDS + kind);
}

static uint8_t *receive_buffer(uint64_t id)
{
	return (uint8_t *)me.inbox->addr + id * LONGEST;
}

static void post_receive(uint64_t id)
{
	struct ibv_sge sge = { (uintptr_t)receive_buffer(id), LONGEST, me.inbox->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *refused;

	if (id / DEPTH == UD)
		CHECK_OK(ibv_post_recv(me.ep->qp, &wr, &refused));
	else
		CHECK_OK(ibv_post_srq_recv(me.srqs[id / DEPTH], &wr, &refused));
}

static bool is_doomed(const struct link *link)
{
	return board->members[link->peer].doomed >= link->generation;
}

static bool is_dead(const struct link *link)
{
	return board->members[link->peer].generation != link->generation;
}

static struct offer *our_offer(const struct link *link)
{
	return &board->members[me.slot].to[link->peer];
}

static struct offer *their_offer(const struct link *link)
{
	return &board->members[link->peer].to[me.slot];
}

static uint64_t stamp(uint32_t from, uint32_t to)
{
	return (uint64_t)from << 32 | to;
}

static struct endpoint *make_flow(enum kind kind)
{
	struct endpoint model = *me.ep;
	struct ibv_qp_init_attr_ex attr;

	if (kind == XRC_TARGET)
		return endpoint_in_domain(&model, me.xrcd);
	if (kind == UD)
		return memcpy(MUST(malloc(sizeof(model))), &model, sizeof(model));
	model.options.type = kind == RC ? IBV_QPT_RC : kind == UC ? IBV_QPT_UC : IBV_QPT_XRC_SEND;
	attr = qp_init_attr(&model);
	attr.srq = kind == XRC ? NULL : me.srqs[RC];
	return endpoint_with(&model, &attr);
}

static void add_link(int peer, uint32_t generation)
{
	struct link *link = MUST(malloc(sizeof(*link)));

	*link = (struct link){ me.links, peer, generation };
	link->buffer = buffer_create(me.ep->pd, 2 * KINDS * WINDOW, 8 * random_below(2),
				     ACCESS_ALL);
	memset(link->buffer.data, 0, link->buffer.size);
	our_offer(link)->made = 0;
	for (enum kind kind = 0; kind < KINDS; kind++) {
		struct flow *flow = &link->flows[kind];

		*flow = (struct flow){ link, make_flow(kind), kind };
		flow->ep->ah = NULL;
		flow->ep->buffer = link->buffer;
		our_offer(link)->addresses[kind] = endpoint_address(flow->ep);
	}
	our_offer(link)->srqn = srq_number(me.srqs[XRC]);
	our_offer(link)->made = stamp(me.generation, generation);
	me.links = link;
}

static void connect_link(struct link *link)
{
	const struct offer *offer = their_offer(link);
	uint64_t wanted = stamp(link->generation, me.generation);

	if (offer->made != wanted)
		return;
	link->srqn = offer->srqn;
	FOR_EACH(flow, link->flows) {
		static const enum kind partners[KINDS] = { RC, XRC_TARGET, UD, UC, XRC };

		flow->ep->remote = offer->addresses[partners[flow->kind]];
	}
	/* Its successor may have begun to write. */
	if (offer->made != wanted)
		return;
	FOR_EACH(flow, link->flows) {
		struct ibv_ah_attr path = path_to_remote(flow->ep);

		if (flow->kind == UD)
			flow->ep->ah = MUST(ibv_create_ah(me.ep->pd, &path));
		else
			bring_up(flow->ep);
	}
	link->connected = true;
	our_offer(link)->connected = stamp(me.generation, link->generation);
}

static uint8_t *fetched(const struct flow *flow)
{
	return flow->link->buffer.data + (KINDS + flow->kind) * WINDOW;
}

static void post_request(struct flow *flow)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND, IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
	};
	int choices = flow->kind == UD ? 1 : flow->kind == UC ? 2 : ARRAY_SIZE(opcodes);
	enum ibv_wr_opcode opcode = flow->opcode = opcodes[random_below(choices)];
	bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
	uint32_t token = first_token(me.slot, me.generation, flow->link->peer, flow->kind) +
			 flow->sent;
	struct ibv_sge sge = { (uintptr_t)fetched(flow), 8, flow->link->buffer.mr->lkey };
	/* The counter is in the window that no flow writes to. */
	size_t offset = is_atomic(opcode) ? XRC_TARGET * WINDOW + 8 * flow->kind :
					    flow->kind * WINDOW;
	struct ibv_send_wr wr = make_wr(flow->ep, opcode, (uintptr_t)flow, &sge, offset);

	if (opcode == IBV_WR_RDMA_READ) {
		sge.length = flow->written ? length_of(flow->written, flow->kind, false) : 0;
	} else if (is_atomic(opcode)) {
		wr.wr.atomic.compare_add = opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? flow->sum : 1;
		wr.wr.atomic.swap = flow->sum + 1;
	} else {
		if (opcode == IBV_WR_RDMA_WRITE)
			token = random_below(UINT32_MAX);
		else
			flow->sent++;
		if (!is_send)
			flow->written = token;
		sge = (struct ibv_sge){ (uintptr_t)bytes_of(token),
					length_of(token, flow->kind, is_send), me.pool->lkey };
	}
	wr.imm_data = token;
	wr.qp_type.xrc.remote_srqn = flow->link->srqn;
	flow->busy = true;
	CHECK_OK(post_wr(flow->ep->qp, &wr));
}

static void finish_request(const struct ibv_wc *wc)
{
	struct flow *flow = (struct flow *)wc->wr_id;

	note("member %d, kind %d to %d, opcode %d", me.slot, flow->kind, flow->link->peer,
	     flow->opcode);
	flow->busy = false;
	if (wc->status != IBV_WC_SUCCESS) {
		CHECK_EQ(wc->status, flow->failed ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
		CHECK(is_doomed(flow->link) && (flow->kind < UD || flow->failed));
		flow->failed = true;
		return;
	}
	flow->completed++;
	if (flow->opcode == IBV_WR_RDMA_READ)
		CHECK_OK(memcmp(fetched(flow), bytes_of(flow->written), wc->byte_len));
	if (is_atomic(flow->opcode))
		CHECK_EQ(*(uint64_t *)fetched(flow), flow->sum++);
}

static struct flow *flow_of(uint32_t qpn)
{
	for (struct link *link = me.links; link; link = link->next)
		FOR_EACH(flow, link->flows)
			if (flow->ep->qp->qp_num == qpn)
				return flow;
	FAIL("there is no QP %#x", qpn);
}

static void check_message(const struct ibv_wc *wc)
{
	struct flow *flow = flow_of(wc->qp_num);
	struct link *link = flow->link;
	size_t skip = flow->kind == UD ? GRH_SIZE : 0;
	uint32_t token = wc->imm_data;

	note("member %d, kind %d from %d", me.slot, flow->kind, link->peer);
	if (wc->status != IBV_WC_SUCCESS) {
		CHECK_EQ(wc->status, IBV_WC_WR_FLUSH_ERR);
		CHECK(is_doomed(link) && flow->kind != UD);
		return;
	}
	if (flow->kind == XRC_TARGET)
		flow = &link->flows[XRC];
	if (flow->kind != UD) {
		uint32_t first = first_token(link->peer, link->generation, me.slot, flow->kind);

		if (!(wc->wc_flags & IBV_WC_WITH_IMM))
			token = first + flow->received;
		CHECK_GE(token - first, flow->received);
		CHECK(token - first == flow->received || flow->kind == UC);
		flow->received = token - first + 1;
	}
	CHECK_EQ(wc->byte_len - skip, length_of(token, flow->kind, wc->opcode == IBV_WC_RECV));
	if (wc->opcode == IBV_WC_RECV)
		CHECK_OK(memcmp(receive_buffer(wc->wr_id) + skip, bytes_of(token),
				wc->byte_len - skip));
}

static bool take_completion(void)
{
	struct ibv_wc wc;

	if (!poll_wc(me.ep->send_cq, &wc))
		return false;
	if (wc.wr_id >= QUEUES * DEPTH) {
		finish_request(&wc);
		return true;
	}
	check_message(&wc);
	CHECK(!(me.hoarded[wc.wr_id / DEPTH] & 1u << wc.wr_id % DEPTH));
	if (me.hoarding)
		me.hoarded[wc.wr_id / DEPTH] |= 1u << wc.wr_id % DEPTH;
	else
		post_receive(wc.wr_id);
	return true;
}

static void close_link(struct link *link)
{
	struct link **place = &me.links;

	FOR_EACH(flow, link->flows) {
		if (!link->connected || flow->kind == UD)
			continue;
		flow->failed = true;
		move_qp(flow->ep, IBV_QPS_ERR);
	}
	/* Only then have they given back the shared receives that they had taken. */
	while (link->connected && !(link->flows[RC].emptied && link->flows[UC].emptied)) {
		struct ibv_async_event event =
			EXPECT_ASYNC_EVENT(me.ep->context, IBV_EVENT_QP_LAST_WQE_REACHED);

		flow_of(event.element.qp->qp_num)->emptied = true;
	}
	for (uint64_t start = now_ns(); take_completion() || link->flows[UD].busy;)
		if (link->flows[UD].busy)
			keep_waiting(HERE, "a datagram to leave", start);
	FOR_EACH(flow, link->flows) {
		if (flow->kind != UD)
			CHECK_OK(ibv_destroy_qp(flow->ep->qp));
		else if (flow->ep->ah)
			CHECK_OK(ibv_destroy_ah(flow->ep->ah));
		free(flow->ep);
	}
	buffer_destroy(&link->buffer);
	while (*place != link)
		place = &(*place)->next;
	*place = link->next;
	free(link);
}

/* A link to a dead member goes on until its reliable QPs have failed by themselves. */
static void tend_link(struct link *link, bool sending)
{
	struct flow *flows = link->flows;

	if (!link->connected)
		connect_link(link);
	link->open |= link->connected &&
		      their_offer(link)->connected == stamp(link->generation, me.generation);
	if (is_dead(link) && (!link->open || (flows[RC].failed && flows[XRC].failed)))
		return close_link(link);
	for (enum kind kind = 0; kind < XRC_TARGET && link->open && sending; kind++)
		if (!flows[kind].busy && !flows[kind].failed && !(kind >= UD && is_dead(link)))
			post_request(&flows[kind]);
	if (!is_dead(link) && flows[RC].completed > 2 && flows[XRC].completed > 2) {
		flows[RC].completed = flows[XRC].completed = 0;
		our_offer(link)->progress++;
	}
}

static void doze(void)
{
	struct ibv_cq *cq = me.ep->send_cq;

	CHECK_OK(ibv_req_notify_cq(cq, 0));
	if (!take_completion() && is_readable(cq->channel->fd, 1))
		EXPECT_CQ_EVENT(cq);
}

/* One turn of the member's loop. Returns how many links it has. */
static int work(bool sending)
{
	bool linked[MEMBERS] = {};
	int count = 0, taken = 0;

	for (struct link *link = me.links, *next; link; link = next, count++) {
		next = link->next;
		linked[link->peer] |= !is_dead(link);
		tend_link(link, sending);
	}
	for (int peer = 0; peer < MEMBERS; peer++)
		if (!linked[peer])
			add_link(peer, board->members[peer].generation);
	while (taken < 100 && take_completion())
		taken++;
	if (!taken)
		doze();
	/* Keeps a wait for a time slice from being all that anyone does. */
	sched_yield();
	return count;
}

#define WORK_UNTIL(condition, sending)                                      \
	for (uint64_t start_ = now_ns(); work(sending), !(condition);)      \
		if (now_ns() - start_ > DEADLINE_MS * UINT64_C(1000000))    \
			FAIL("member %d timed out waiting for %s", me.slot, #condition)

/* No receive has been lost, if all of them can be used up. */
static void count_receives(void)
{
	WORK_UNTIL(work(true) == MEMBERS, true);
	me.hoarding = true;
	for (int queue = 0; queue < QUEUES; queue++)
		WORK_UNTIL(me.hoarded[queue] == (1u << DEPTH) - 1, true);
	me.hoarding = false;
	memset(me.hoarded, 0, sizeof(me.hoarded));
	for (int id = 0; id < QUEUES * DEPTH; id++)
		post_receive(id);
}

static void count_messages(void)
{
	for (struct link *link = me.links; link; link = link->next)
		for (enum kind kind = RC; kind <= XRC; kind++)
			our_offer(link)->sent[kind] = stamp(1, link->flows[kind].sent);
	for (struct link *link = me.links; link; link = link->next) {
		for (enum kind kind = RC; kind <= XRC; kind++) {
			_Atomic uint64_t *sent = &their_offer(link)->sent[kind];
			struct flow *flow = &link->flows[kind];

			WORK_UNTIL(*sent == stamp(1, flow->received), false);
			WORK_UNTIL(!flow->busy, false);
		}
	}
}

/* Has pages swapped under threads that write and sleep, if the mode adopts. */
static void *keep_swapping(void *memory)
{
	for (; board->phase == STORM; sleep_ms(20))
		CHECK_OK(ibv_dereg_mr(register_memory(me.ep, memory, WRITTEN_SIZE)));
	return NULL;
}

static void __attribute__((noreturn)) be_member(int slot, void *pool)
{
	struct endpoint *ep;
	pthread_t swapper;

	me.slot = slot;
	me.generation = board->members[slot].generation;
	random_stream(me.generation * MEMBERS + slot);
	extended_api = random_below(2);
	ep = me.ep = endpoint_open(OPTIONS(.type = IBV_QPT_UD, .depth = DEPTH, .channel = true));
	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_cq(ep->recv_cq));
	ep->recv_cq = ep->send_cq;
	CHECK_OK(ibv_resize_cq(ep->send_cq, 4096));
	ep->qp = create_qp(ep);
	ep->remote = endpoint_address(ep);
	bring_up(ep);
	me.xrcd = MUST(open_domain(ep->context, "domain", O_CREAT));
	me.srqs[RC] = create_srq(ep);
	me.srqs[XRC] = create_xrc_srq(ep, me.xrcd);
	me.pool = register_memory(ep, pool, POOL);
	me.inbox = register_memory(ep, map_pages(NULL, QUEUES * DEPTH * LONGEST),
				   QUEUES * DEPTH * LONGEST);
	for (int id = 0; id < QUEUES * DEPTH; id++)
		post_receive(id);

	start_sleepers(false);
	swapper = start_thread(keep_swapping, start_writers());
	while (board->phase == STORM)
		work(true);
	CHECK_OK(pthread_join(swapper, NULL));
	count_receives();
	board->members[slot].phase_done = COUNT_RECEIVES;
	WORK_UNTIL(board->phase == COUNT_MESSAGES, true);
	count_messages();
	board->members[slot].phase_done = COUNT_MESSAGES;
	WORK_UNTIL(board->phase == LEAVE, false);
	exit(0);
}

/* The rules of RC QPs, CQs and keys, in plain terms, for random_verbs.c. It calls no verb. */
#ifndef VERBS_MODEL_H
#define VERBS_MODEL_H

#include "support/host.h"
#include "support/test.h"

#define ARENA_SIZE (32 * KIB)
#define REGIONS 4
#define CONNECTIONS 2
#define DEPTH 6

/* A range of the arena. Its keys are kept after it is deregistered. */
struct region {
	struct ibv_mr *mr;
	size_t start, length;
	uint32_t lkey, rkey;
	int access;
};

struct receive {
	uint64_t id;
	struct ibv_sge sge;
};

struct model_qp {
	struct endpoint *ep;
	struct side *side;
	struct model_qp *peer;
	enum ibv_qp_state state;
	/* Whether the connection has carried packets, and whether one end was reset since. */
	bool used, out_of_step;
	struct receive receives[DEPTH];
	int receive_count;
};

struct expected_cq {
	struct ibv_wc entries[2 * DEPTH];
	int count;
};

/* A device context, whose QPs share a send CQ, a receive CQ and an arena. */
struct side {
	struct endpoint *base;
	struct ibv_pd *foreign_pd;
	struct region regions[REGIONS];
	struct model_qp qps[CONNECTIONS];
	struct expected_cq sends, receives;
	bool armed;
	/* What the arena must hold, but for the buffer of a receive that failed. */
	uint8_t memory[ARENA_SIZE];
	struct {
		size_t start, length;
	} undefined;
};

/* How many completions there were with each status. */
static int model_outcomes[IBV_WC_GENERAL_ERR];

static uint64_t model_next_id(void)
{
	static uint64_t id;

	return ++id;
}

static int model_register(int access)
{
	bool peers_write = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);

	return peers_write && !(access & IBV_ACCESS_LOCAL_WRITE) ? EINVAL : 0;
}

/* The model's bytes for a range, or NULL if its key does not allow this. */
static uint8_t *reach(struct side *side, struct ibv_sge range, int access)
{
	uint64_t start = range.addr - (uintptr_t)side->base->buffer.data;

	FOR_EACH(region, side->regions) {
		uint32_t key = access & ACCESS_REMOTE ? region->rkey : region->lkey;

		if (region->mr && key == range.lkey && region->mr->pd == side->base->pd &&
		    (region->access & access) == access && start >= region->start &&
		    start < ARENA_SIZE && start + range.length <= region->start + region->length)
			return side->memory + start;
	}
	return NULL;
}

static void complete(struct model_qp *qp, struct expected_cq *cq, struct ibv_wc wc)
{
	wc.qp_num = qp->ep->qp->qp_num;
	cq->entries[cq->count++] = wc;
	model_outcomes[wc.status]++;
}

static void complete_receive(struct model_qp *qp, struct ibv_wc wc)
{
	wc.wr_id = qp->receives[0].id;
	memmove(qp->receives, qp->receives + 1, --qp->receive_count * sizeof(qp->receives[0]));
	complete(qp, &qp->side->receives, wc);
}

static void enter_error(struct model_qp *qp)
{
	qp->state = IBV_QPS_ERR;
	while (qp->receive_count)
		complete_receive(qp, (struct ibv_wc){ .status = IBV_WC_WR_FLUSH_ERR });
}

static void enter_reset(struct model_qp *qp)
{
	bool both = qp->peer->state == IBV_QPS_RESET;

	qp->state = IBV_QPS_RESET;
	qp->receive_count = 0;
	qp->used = qp->peer->used = qp->used && !both;
	qp->out_of_step = qp->peer->out_of_step = qp->used;
}

static int model_move(struct model_qp *qp, enum ibv_qp_state to)
{
	bool forward = to == qp->state + 1 && to <= IBV_QPS_RTS;
	bool stays = to == qp->state && (to == IBV_QPS_INIT || to == IBV_QPS_RTS);

	if (to == IBV_QPS_RESET)
		enter_reset(qp);
	else if (to == IBV_QPS_ERR)
		enter_error(qp);
	else if (forward || stays)
		qp->state = to;
	else
		return EINVAL;
	return 0;
}

static int model_post_recv(struct model_qp *qp, uint64_t id, struct ibv_sge sge)
{
	if (qp->state == IBV_QPS_RESET)
		return EINVAL;
	if (qp->receive_count == DEPTH)
		return ENOMEM;
	qp->receives[qp->receive_count++] = (struct receive){ id, sge };
	if (qp->state == IBV_QPS_ERR)
		enter_error(qp);
	return 0;
}

/* What posting a batch to an empty send queue returns. */
static int model_admit(const struct model_qp *qp, int count)
{
	if (qp->state < IBV_QPS_RTS)
		return EINVAL;
	return count > DEPTH ? ENOMEM : 0;
}

static bool model_is_connected(const struct model_qp *qp)
{
	return qp->state == IBV_QPS_RTS && !qp->out_of_step &&
	       (qp->peer->state == IBV_QPS_RTR || qp->peer->state == IBV_QPS_RTS) &&
	       qp->ep->remote.qpn == qp->peer->ep->qp->qp_num &&
	       qp->peer->ep->remote.qpn == qp->ep->qp->qp_num;
}

/* False if a send would only time out. */
static bool model_has_prompt_answer(const struct model_qp *qp)
{
	return qp->state != IBV_QPS_RTS || model_is_connected(qp);
}

/* What a request finds at both ends. */
struct route {
	uint8_t *local, *remote;
	bool takes_receive, no_receive, too_long, unreachable;
};

static struct route find_route(struct model_qp *qp, const struct ibv_send_wr *wr)
{
	bool atomic = is_atomic(wr->opcode), reads = wr->opcode == IBV_WR_RDMA_READ;
	struct ibv_sge sge = *wr->sg_list;
	struct model_qp *peer = qp->peer;
	struct route route = {
		.local = reach(qp->side, sge, atomic || reads ? IBV_ACCESS_LOCAL_WRITE : 0),
		.takes_receive = wr->opcode == IBV_WR_SEND ||
				 wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM,
	};

	route.no_receive = route.takes_receive && !peer->receive_count;
	if (wr->opcode != IBV_WR_SEND) {
		sge.addr = atomic ? wr->wr.atomic.remote_addr : wr->wr.rdma.remote_addr;
		sge.lkey = atomic ? wr->wr.atomic.rkey : wr->wr.rdma.rkey;
		route.remote = reach(peer->side, sge, atomic ? IBV_ACCESS_REMOTE_ATOMIC :
						      reads  ? IBV_ACCESS_REMOTE_READ :
							       IBV_ACCESS_REMOTE_WRITE);
		route.unreachable = !route.remote;
	} else if (!route.no_receive) {
		struct ibv_sge whole = peer->receives[0].sge, used = whole;

		route.too_long = sge.length > whole.length;
		used.length = route.too_long ? whole.length : sge.length;
		route.remote = reach(peer->side, used, IBV_ACCESS_LOCAL_WRITE);
		route.unreachable = !route.remote;
		/* A device may check the whole buffer or only what it fills. */
		if (route.remote && !reach(peer->side, whole, IBV_ACCESS_LOCAL_WRITE))
			route.too_long = route.unreachable = true;
	}
	return route;
}

/* With more than one fault, devices may differ on which they report. */
static int model_count_faults(struct model_qp *qp, const struct ibv_send_wr *wr)
{
	struct route route = find_route(qp, wr);
	bool in_packets = wr->sg_list->length > KIB && is_set("SOFTHCA_WIRE");

	if (qp->state != IBV_QPS_RTS)
		return 0;
	return !route.local + route.no_receive + route.too_long + route.unreachable +
	       /* The peer may have done an addition whose result has nowhere to go. */
	       (!route.local && is_atomic(wr->opcode)) +
	       /* Or have taken the packets before the one that runs out of the receive's region. */
	       (in_packets && wr->opcode == IBV_WR_SEND && route.unreachable) +
	       /* Or have placed the packets before the one that needs the receive. */
	       (route.no_receive && wr->opcode != IBV_WR_SEND && wr->sg_list->length > KIB);
}

static enum ibv_wc_status fail_responder(struct model_qp *peer, const struct route *route,
					 bool send)
{
	struct ibv_wc wc = { .status = route->too_long ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR };

	if (route->too_long) {
		peer->side->undefined.start = route->remote - peer->side->memory;
		peer->side->undefined.length = peer->receives[0].sge.length;
	}
	if (send)
		complete_receive(peer, wc);
	enter_error(peer);
	if (!send)
		return IBV_WC_REM_ACCESS_ERR;
	return route->too_long ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

static enum ibv_wc_status carry_out(struct model_qp *qp, const struct ibv_send_wr *wr)
{
	struct route route = find_route(qp, wr);
	uint32_t length = wr->sg_list->length;
	bool send = wr->opcode == IBV_WR_SEND;

	if (qp->state == IBV_QPS_ERR)
		return IBV_WC_WR_FLUSH_ERR;
	qp->used = qp->peer->used = true;
	if (!route.local)
		return IBV_WC_LOC_PROT_ERR;
	if (route.no_receive)
		return IBV_WC_RNR_RETRY_EXC_ERR;
	/* A message of one packet has taken its receive by the time that its key is checked. */
	if (route.unreachable && wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && length <= KIB)
		complete_receive(qp->peer, (struct ibv_wc){ .status = IBV_WC_LOC_ACCESS_ERR });
	if (route.too_long || route.unreachable)
		return fail_responder(qp->peer, &route, send);

	if (wr->opcode == IBV_WR_RDMA_READ || is_atomic(wr->opcode))
		memcpy(route.local, route.remote, length);
	else
		memcpy(route.remote, route.local, length);
	if (is_atomic(wr->opcode)) {
		uint64_t word;

		memcpy(&word, route.remote, sizeof(word));
		word += wr->wr.atomic.compare_add;
		memcpy(route.remote, &word, sizeof(word));
	}
	if (route.takes_receive)
		complete_receive(qp->peer, (struct ibv_wc){
			.opcode = send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
			.byte_len = length,
		});
	return IBV_WC_SUCCESS;
}

static void model_execute(struct model_qp *qp, const struct ibv_send_wr *wr)
{
	static const enum ibv_wc_opcode opcodes[] = {
		[IBV_WR_SEND] = IBV_WC_SEND,
		[IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
		[IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
		[IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
	};
	enum ibv_wc_status status = carry_out(qp, wr);

	if (status != IBV_WC_SUCCESS || (wr->send_flags & IBV_SEND_SIGNALED))
		complete(qp, &qp->side->sends,
			 (struct ibv_wc){ wr->wr_id, status, opcodes[wr->opcode] });
	if (status != IBV_WC_SUCCESS)
		enter_error(qp);
}

#endif

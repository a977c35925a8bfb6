/* An unconnected QP with all that it needs: SRD under `softhca run --efa`, and otherwise RU. */
#ifndef STATION_H
#define STATION_H

#include <infiniband/efadv.h>
#include <infiniband/softhcadv.h>

#include "support/host.h"
#include "support/test.h"

#define JOB 7
#define EFA_MAX_SEND 8928
#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
#define ALL_OPS                                                                       \
	(IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ | \
	 IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM)

struct plan {
	size_t size;
	uint32_t depth;
	bool channel;
	/* For SRD. */
	uint8_t rnr_retry;
	/* For RU. A qpn of 0 leaves the choice to the device. */
	uint32_t job, qpn, src_id;
	struct softhcadv_qp_semantics *semantics;
};

#define PLAN(...)                                                                        \
	(&(struct plan){ .size = 64 * KIB, .depth = 256, .rnr_retry = RNR_RETRY_FOR_EVER, \
			 .job = JOB, __VA_ARGS__ })

/* How to reach a QP and its buffer. */
struct contact {
	union ibv_gid gid;
	uint64_t addr;
	uint32_t qpn, rkey, qkey;
	struct ibv_ah *ah;
};

struct station {
	struct plan plan;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *recv_cq;
	struct softhcadv_job *job;
	struct softhcadv_job_key *key;
	struct ibv_qp *qp;
	struct buffer buffer;
	/* Set by meet_peer(). */
	struct peer *peer;
	struct contact remote;
};

static inline bool on_efa(void)
{
	return is_set("SOFTHCA_EFA");
}

static inline struct ibv_qp_init_attr_ex init_attr_of(const struct station *st)
{
	return (struct ibv_qp_init_attr_ex){
		.send_cq = st->send_cq,
		.recv_cq = st->recv_cq,
		.cap = { st->plan.depth, st->plan.depth, 2, 2, 32 },
		.qp_type = IBV_QPT_DRIVER,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = st->pd,
		.send_ops_flags = ALL_OPS,
	};
}

/* Takes an SRD or a UD QP from RESET to RTS. */
static inline struct ibv_qp *start_efa_qp(struct ibv_qp *qp, uint8_t rnr_retry)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY };
	int retry_mask = rnr_retry == RNR_RETRY_FOR_EVER ? 0 : IBV_QP_RNR_RETRY;

	CHECK_OK(ibv_modify_qp(qp, &attr,
			       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	attr.rnr_retry = rnr_retry;
	CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | retry_mask));
	return qp;
}

/* Another QP in RTS, on the station's CQs. */
static inline struct ibv_qp *add_qp(const struct station *st)
{
	struct ibv_qp_init_attr_ex attr = init_attr_of(st);
	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	struct softhcadv_qp_init_attr ru = { .job_key = st->key,
					     .src_id = st->plan.src_id,
					     .source_qpn = st->plan.qpn,
					     .semantics = st->plan.semantics };

	if (!on_efa())
		return MUST(softhcadv_create_qp(st->context, &attr, &ru));
	return start_efa_qp(MUST(efadv_create_qp_ex(st->context, &attr, &efa, sizeof(efa))),
			    st->plan.rnr_retry);
}

/* With every field of a completion that the transport can add. */
static inline struct ibv_cq *add_cq(const struct station *st)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = 4096 + st->plan.depth,
					    .channel = st->channel,
					    .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct efadv_cq_init_attr efa = { .wc_flags = EFADV_WC_EX_WITH_SGID };
	struct softhcadv_cq_init_attr ru = { .comp_mask = SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS,
					     .create_flags = SOFTHCADV_CQ_CREATE_WITH_IMM64 |
							     SOFTHCADV_CQ_CREATE_WITH_JOB_ID |
							     SOFTHCADV_CQ_CREATE_WITH_SRC_ID };

	return ibv_cq_ex_to_cq(on_efa() ? MUST(efadv_create_cq(st->context, &attr, &efa, sizeof(efa))) :
					  MUST(softhcadv_create_cq_ex(st->context, &attr, &ru)));
}

static inline struct softhcadv_job *add_job(struct ibv_context *context, uint32_t id)
{
	return MUST(softhcadv_alloc_job(
		context, &(struct softhcadv_job_attr){ .id = id, .max_addr_entries = 8 }));
}

static inline struct station *station_open(const struct plan *plan)
{
	struct station *st = MUST(calloc(1, sizeof(*st)));

	st->plan = *plan;
	st->context = open_device();
	st->pd = MUST(ibv_alloc_pd(st->context));
	if (plan->channel)
		st->channel = MUST(ibv_create_comp_channel(st->context));
	st->send_cq = add_cq(st);
	st->recv_cq = add_cq(st);
	if (!on_efa()) {
		st->job = add_job(st->context, plan->job);
		st->key = MUST(softhcadv_create_jkey(st->pd, st->job));
	}
	st->qp = add_qp(st);
	st->buffer = buffer_create(st->pd, plan->size, 0, RIGHTS);
	return st;
}

static inline struct contact contact_of(const struct station *st)
{
	struct contact own = { .addr = (uintptr_t)st->buffer.data,
			       .qpn = st->qp->qp_num,
			       .rkey = st->buffer.mr->rkey,
			       .qkey = QKEY };

	CHECK_OK(ibv_query_gid(st->context, PORT, 0, &own.gid));
	return own;
}

static inline struct softhcadv_ah_attr path_to(struct contact to)
{
	return (struct softhcadv_ah_attr){
		{ .grh = { .dgid = to.gid, .hop_limit = 64 }, .is_global = 1, .port_num = PORT },
		to.qpn
	};
}

/* The contact, with an address handle in the station's PD. */
static inline struct contact reach(const struct station *st, struct contact to)
{
	struct softhcadv_ah_attr path = path_to(to);

	to.ah = on_efa() ? MUST(ibv_create_ah(st->pd, &path.ah_attr)) :
			   MUST(softhcadv_create_ah(st->pd, &path));
	return to;
}

/* The same host and buffer, through another QP. */
static inline struct contact through(const struct station *st, struct contact to, uint32_t qpn)
{
	to.qpn = qpn;
	return reach(st, to);
}

/* Both sides call it. */
static inline struct contact meet_peer(struct station *st, struct peer *peer)
{
	struct contact own = contact_of(st), theirs;

	peer_send(peer, &own, sizeof(own));
	peer_recv(peer, &theirs, sizeof(theirs));
	st->peer = peer;
	st->remote = reach(st, theirs);
	peer_sync(peer);
	return st->remote;
}

/* Forks. The first process is the one whose `peer->is_child`. */
static inline struct station *station_pair(const struct plan *plan)
{
	struct peer *peer = peer_fork();
	struct station *st = station_open(plan);

	meet_peer(st, peer);
	return st;
}

/* Begins a batch and its first request, which is signalled. */
static inline struct ibv_qp_ex *begin(const struct station *st, uint64_t wr_id)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(st->qp));

	ibv_wr_start(qp);
	qp->wr_id = wr_id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static inline void set_peer(struct ibv_qp_ex *qp, const struct contact *to)
{
	if (on_efa())
		ibv_wr_set_ud_addr(qp, to->ah, to->qpn, to->qkey);
	else
		softhcadv_wr_set_ru_addr(qp, to->ah, 0);
}

/* The offset is the same on both sides, and any immediate data is the wr_id. */
static inline void build(const struct station *st, struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode,
			 const struct contact *to, size_t offset, size_t length)
{
	switch (opcode) {
	case IBV_WR_SEND:
		ibv_wr_send(qp);
		break;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, qp->wr_id);
		break;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(qp, to->rkey, to->addr + offset);
		break;
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, to->rkey, to->addr + offset);
		break;
	default:
		ibv_wr_rdma_write_imm(qp, to->rkey, to->addr + offset, qp->wr_id);
	}
	ibv_wr_set_sge(qp, st->buffer.mr->lkey, (uintptr_t)st->buffer.data + offset, length);
	set_peer(qp, to);
}

static inline void post_to(const struct station *st, const struct contact *to,
			   enum ibv_wr_opcode opcode, uint64_t wr_id, size_t offset, size_t length)
{
	struct ibv_qp_ex *qp = begin(st, wr_id);

	build(st, qp, opcode, to, offset, length);
	CHECK_OK(ibv_wr_complete(qp));
}

/* Posts one request, and gives its completion, which must have this status. */
#define TRY(st, to, opcode, length, status) \
	(post_to(st, to, opcode, __LINE__, 0, length), EXPECT_WC((st)->send_cq, __LINE__, status))

static inline void receive_on(const struct station *st, struct ibv_qp *qp, uint64_t wr_id,
			      size_t offset, size_t length)
{
	struct ibv_sge sge = buffer_sge(&st->buffer, offset, length);
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK_OK(ibv_post_recv(qp, &wr, &bad));
}

static inline void receive(const struct station *st, uint64_t wr_id, size_t offset, size_t length)
{
	receive_on(st, st->qp, wr_id, offset, length);
}

/* Waits for an entry, and leaves it current. */
static inline struct ibv_cq_ex *start_entry(struct ibv_cq *cq)
{
	WAIT_UNTIL(!ibv_start_poll((struct ibv_cq_ex *)cq, &(struct ibv_poll_cq_attr){ 0 }));
	return (struct ibv_cq_ex *)cq;
}

#endif

/* Makes, connects and destroys endpoints. */
#include "endpoint.h"

#define MAX_RD_ATOMIC 16

uint8_t usual_timeout(void)
{
	return atoi(getenv("ACK_TIMEOUT") ?: "17");
}

struct ibv_context *open_device(void)
{
	struct ibv_device **list = MUST(ibv_get_device_list(NULL));
	struct ibv_context *context = NULL;

	for (struct ibv_device **device = list; *device; device++)
		if (!strcmp(ibv_get_device_name(*device), "softhca0"))
			context = MUST(ibv_open_device(*device));
	ibv_free_device_list(list);
	if (!context)
		FAIL("there is no device softhca0");
	return context;
}

struct ibv_cq *create_cq(struct endpoint *ep, int entries)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = entries,
		.cq_context = ep,
		.channel = ep->channel,
		.wc_flags = IBV_WC_STANDARD_FLAGS | ep->options.wc_flags,
	};

	if (extended_api)
		return ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(ep->context, &attr)));
	return MUST(ibv_create_cq(ep->context, entries, ep, ep->channel, 0));
}

static uint64_t usual_send_ops(enum ibv_qp_type type)
{
	uint64_t ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;

	if (type != IBV_QPT_UD)
		ops |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (type != IBV_QPT_UD && type != IBV_QPT_UC)
		ops |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
		       IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	return ops;
}

struct ibv_qp_init_attr_ex qp_init_attr(const struct endpoint *ep)
{
	const struct options *options = &ep->options;
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = ep->send_cq,
		.recv_cq = ep->recv_cq,
		.cap = {
			.max_send_wr = options->depth,
			.max_recv_wr = options->depth,
			.max_send_sge = options->max_sge,
			.max_recv_sge = options->max_sge,
			.max_inline_data = options->max_inline,
		},
		.qp_type = options->type,
		.sq_sig_all = options->signal_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = ep->pd,
	};

	if (extended_api) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		attr.send_ops_flags = usual_send_ops(options->type) | options->send_ops;
	}
	return attr;
}

struct ibv_qp *create_qp(const struct endpoint *ep)
{
	struct ibv_qp_init_attr_ex attr = qp_init_attr(ep);

	/* With only a PD in comp_mask, libibverbs turns this into ibv_create_qp. */
	return MUST(ibv_create_qp_ex(ep->context, &attr));
}

struct endpoint *endpoint_open(const struct options *options)
{
	struct endpoint *ep = MUST(calloc(1, sizeof(*ep)));

	ep->options = *options;
	ep->context = open_device();
	ep->pd = MUST(ibv_alloc_pd(ep->context));
	if (options->channel)
		ep->channel = MUST(ibv_create_comp_channel(ep->context));
	ep->send_cq = create_cq(ep, options->depth);
	ep->recv_cq = create_cq(ep, options->depth);
	ep->qp = create_qp(ep);
	ep->buffer = buffer_create(ep->pd, options->size, options->misalign, options->mr_access);
	return ep;
}

void endpoint_close(struct endpoint *ep)
{
	if (ep->qp)
		CHECK_OK(ibv_destroy_qp(ep->qp));
	if (ep->ah)
		CHECK_OK(ibv_destroy_ah(ep->ah));
	CHECK_OK(ibv_destroy_cq(ep->send_cq));
	CHECK_OK(ibv_destroy_cq(ep->recv_cq));
	if (ep->channel)
		CHECK_OK(ibv_destroy_comp_channel(ep->channel));
	buffer_destroy(&ep->buffer);
	CHECK_OK(ibv_dealloc_pd(ep->pd));
	CHECK_OK(ibv_close_device(ep->context));
	free(ep);
}

/*
 * At first just short of the wrap, so that longer cases cross it. Then far ahead each time, so
 * that a late packet of the last connection is not taken for a new one.
 */
static uint32_t first_psn(const struct endpoint *ep)
{
	uint32_t reconnections = ep->connections ? ep->connections - 1 : 0;

	return (0xffffff - ep->qp->qp_num % 16 + reconnections * 0x100000) & 0xffffff;
}

struct address endpoint_address(const struct endpoint *ep)
{
	struct ibv_port_attr port;
	struct address address;

	/* Clears the padding too, which is sent to the peer. */
	memset(&address, 0, sizeof(address));
	CHECK_OK(ibv_query_port(ep->context, PORT, &port));
	CHECK_OK(ibv_query_gid(ep->context, PORT, ep->options.gid_index, &address.gid));
	address.lid = port.lid;
	address.qpn = ep->qp->qp_num;
	address.psn = first_psn(ep);
	address.addr = (uintptr_t)ep->buffer.data;
	address.rkey = ep->buffer.mr->rkey;
	return address;
}

void exchange_addresses(struct endpoint *ep, struct peer *peer)
{
	struct address own;

	ep->connections++;
	own = endpoint_address(ep);
	ep->peer = peer;
	ep->initiator = peer->is_child;
	peer_send(peer, &own, sizeof(own));
	peer_recv(peer, &ep->remote, sizeof(ep->remote));
}

struct ibv_ah_attr path_to_remote(const struct endpoint *ep)
{
	if (ep->options.no_grh)
		return (struct ibv_ah_attr){ .dlid = ep->remote.lid, .port_num = PORT };
	return (struct ibv_ah_attr){
		.grh.dgid = ep->remote.gid,
		.grh.sgid_index = ep->options.gid_index,
		.grh.traffic_class = ep->options.traffic_class,
		.grh.hop_limit = ep->options.hop_limit,
		.is_global = 1,
		.port_num = PORT,
	};
}

static int required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
	bool connected = type != IBV_QPT_UD;
	bool reliable = connected && type != IBV_QPT_UC;
	int mask = IBV_QP_STATE;

	if (state == IBV_QPS_INIT)
		mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			(connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
	if (state == IBV_QPS_RTR && connected)
		mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	if (state == IBV_QPS_RTR && reliable)
		mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	if (state == IBV_QPS_RTS)
		mask |= IBV_QP_SQ_PSN;
	if (state == IBV_QPS_RTS && reliable)
		mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC;
	return mask;
}

int qp_attr_for(const struct endpoint *ep, enum ibv_qp_state state, struct ibv_qp_attr *attr)
{
	const struct options *options = &ep->options;

	*attr = (struct ibv_qp_attr){
		.qp_state = state,
		.pkey_index = options->pkey_index,
		.port_num = PORT,
		.qp_access_flags = options->qp_access,
		.qkey = QKEY,
		.ah_attr = path_to_remote(ep),
		.path_mtu = options->mtu,
		.dest_qp_num = ep->remote.qpn,
		.rq_psn = ep->remote.psn,
		.max_dest_rd_atomic = MAX_RD_ATOMIC,
		.min_rnr_timer = options->min_rnr_timer,
		.sq_psn = first_psn(ep),
		.timeout = options->timeout,
		.retry_cnt = options->retry_cnt,
		.rnr_retry = options->rnr_retry,
		.max_rd_atomic = MAX_RD_ATOMIC,
	};
	return required_mask(ep->qp->qp_type, state);
}

void move_qp(struct endpoint *ep, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr;
	int mask = qp_attr_for(ep, state, &attr);
	int error = ibv_modify_qp(ep->qp, &attr, mask);

	if (error)
		FAIL("cannot move the QP to state %d: %s", state, strerror(error));
}

void bring_up(struct endpoint *ep)
{
	move_qp(ep, IBV_QPS_RESET);
	move_qp(ep, IBV_QPS_INIT);
	move_qp(ep, IBV_QPS_RTR);
	move_qp(ep, IBV_QPS_RTS);
	if (ep->qp->qp_type == IBV_QPT_UD) {
		struct ibv_ah_attr path = path_to_remote(ep);

		if (ep->ah)
			CHECK_OK(ibv_destroy_ah(ep->ah));
		ep->ah = MUST(ibv_create_ah(ep->pd, &path));
	}
}

void endpoint_connect(struct endpoint *ep, struct peer *peer)
{
	exchange_addresses(ep, peer);
	bring_up(ep);
	peer_sync(peer);
}

struct endpoint *connect_pair(const struct options *options)
{
	struct peer *peer = peer_fork();
	struct endpoint *ep = endpoint_open(options);

	endpoint_connect(ep, peer);
	return ep;
}

enum ibv_qp_state qp_state(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

/* Uses a device through the handle of one libibverbs, and imports no symbol from any. */
#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "support/check.h"

#define VERB(name) ((typeof(&(name)))MUST(dlsym(library, #name)))

static __thread void *library;

/* Brings up a UD queue pair, which needs the fewest attributes. */
static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_UD, .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 },
	};
	struct ibv_qp *qp = MUST(VERB(ibv_create_qp)(pd, &init));
	struct ibv_qp_attr attr = { .port_num = 1 };
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN,
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK_OK(VERB(ibv_modify_qp)(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
	return qp;
}

/* The completion channel and the GID are the parts that go through the preload. */
static void send_to_self(struct ibv_context *context)
{
	struct {
		char sent[8];
		struct ibv_grh grh;
		char received[8];
	} *data = MUST(calloc(1, sizeof(*data)));
	struct ibv_comp_channel *channel = MUST(VERB(ibv_create_comp_channel)(context));
	struct ibv_cq *cq = MUST(VERB(ibv_create_cq)(context, 2, NULL, channel, 0)), *woken;
	struct ibv_pd *pd = MUST(VERB(ibv_alloc_pd)(context));
	struct ibv_mr *mr = MUST(VERB(ibv_reg_mr)(pd, data, sizeof(*data), IBV_ACCESS_LOCAL_WRITE));
	struct ibv_qp *qp = create_qp(pd, cq);
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };
	struct ibv_sge from = { (uintptr_t)data->sent, sizeof(data->sent), mr->lkey };
	struct ibv_sge to = { (uintptr_t)&data->grh, sizeof(*data) - sizeof(data->sent), mr->lkey };
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .sg_list = &from, .num_sge = 1 }, *bad_send;
	struct ibv_recv_wr recv = { .sg_list = &to, .num_sge = 1 }, *bad_recv;
	struct ibv_wc wc;
	void *cq_context;

	strcpy(data->sent, "hello");
	CHECK_OK(VERB(ibv_query_gid)(context, 1, 0, &path.grh.dgid));
	send.wr.ud.ah = MUST(VERB(ibv_create_ah)(pd, &path));
	send.wr.ud.remote_qpn = qp->qp_num;
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	CHECK_OK(ibv_post_recv(qp, &recv, &bad_recv));
	CHECK_OK(ibv_post_send(qp, &send, &bad_send));
	CHECK_OK(VERB(ibv_get_cq_event)(channel, &woken, &cq_context));
	CHECK(woken == cq);
	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 1);
	CHECK_EQ(wc.status, IBV_WC_SUCCESS);
	CHECK_OK(strcmp(data->received, data->sent));
}

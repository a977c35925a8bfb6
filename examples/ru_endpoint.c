/* The set-up that the RU examples share. */
#include <endian.h>
#include <err.h>
#include <errno.h>

#include "ru_endpoint.h"

#define PORT 1

static struct ibv_cq_ex *create_recv_cq(struct ibv_context *context)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = QUEUE_DEPTH,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
	};
	struct softhcadv_cq_init_attr dv_attr = {
		.comp_mask = SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS,
		.create_flags = SOFTHCADV_CQ_CREATE_WITH_IMM64 | SOFTHCADV_CQ_CREATE_WITH_JOB_ID |
				SOFTHCADV_CQ_CREATE_WITH_SRC_ID,
	};

	return check_new(softhcadv_create_cq_ex(context, &attr, &dv_attr),
			 "softhcadv_create_cq_ex");
}

void ru_endpoint_init(struct ru_endpoint *endpoint, struct ibv_context *context,
		      struct softhcadv_job *job, uint32_t qp_num, uint32_t rank)
{
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_DRIVER,
		.cap = { .max_send_wr = QUEUE_DEPTH, .max_send_sge = 1,
			 .max_recv_wr = QUEUE_DEPTH, .max_recv_sge = 1 },
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
	};
	struct softhcadv_qp_init_attr dv_attr = {
		.comp_mask = SOFTHCADV_QP_INIT_ATTR_JKEY | SOFTHCADV_QP_INIT_ATTR_SRC_ID |
			     SOFTHCADV_QP_INIT_ATTR_SOURCE_QPN,
		.src_id = rank,
		.source_qpn = qp_num,
	};

	endpoint->pd = check_new(ibv_alloc_pd(context), "ibv_alloc_pd");
	endpoint->key = check_new(softhcadv_create_jkey(endpoint->pd, job), "softhcadv_create_jkey");
	endpoint->send_cq = check_new(ibv_create_cq(context, QUEUE_DEPTH, NULL, NULL, 0),
				      "ibv_create_cq");
	endpoint->recv_cq = create_recv_cq(context);

	attr.pd = endpoint->pd;
	attr.send_cq = endpoint->send_cq;
	attr.recv_cq = ibv_cq_ex_to_cq(endpoint->recv_cq);
	dv_attr.job_key = endpoint->key;
	/* It starts in RTS: there is nothing to connect. */
	endpoint->qp = check_new(softhcadv_create_qp(context, &attr, &dv_attr),
				 "softhcadv_create_qp");
	endpoint->qp_ex = ibv_qp_to_qp_ex(endpoint->qp);
}

struct softhcadv_ah_attr local_address(struct ibv_context *context, uint32_t qp_num)
{
	struct softhcadv_ah_attr address = {
		.ah_attr = { .is_global = 1, .port_num = PORT, .grh.hop_limit = 64 },
		.remote_qpn = qp_num,
	};

	if (ibv_query_gid(context, PORT, 0, &address.ah_attr.grh.dgid))
		err(1, "ibv_query_gid");
	return address;
}

struct arrival wait_for_arrival(struct ru_endpoint *endpoint)
{
	struct ibv_cq_ex *cq = endpoint->recv_cq;
	struct ibv_poll_cq_attr attr = { 0 };
	struct arrival arrival;
	int error;

	do
		error = ibv_start_poll(cq, &attr);
	while (error == ENOENT);
	check(error, "ibv_start_poll");
	if (cq->status != IBV_WC_SUCCESS)
		errx(1, "receive failed: %s", ibv_wc_status_str(cq->status));
	arrival = (struct arrival){
		.immediate = be64toh(softhcadv_wc_read_imm64_data(cq)),
		.length = ibv_wc_read_byte_len(cq),
		.job_id = softhcadv_wc_read_job_id(cq),
		.src_id = softhcadv_wc_read_src_id(cq),
	};
	ibv_end_poll(cq);
	return arrival;
}

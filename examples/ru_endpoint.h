/*
 * What the RU examples share: a reliable unconnected queue pair in a job. See softhca_ru(7).
 * Each function prints a message and exits if it fails.
 */
#ifndef RU_ENDPOINT_H
#define RU_ENDPOINT_H

#include "endpoint.h"

struct ru_endpoint {
	struct ibv_pd *pd;
	struct softhcadv_job_key *key;
	struct ibv_cq *send_cq;
	struct ibv_cq_ex *recv_cq;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qp_ex;
};

/* What a completion says of a message that has come. */
struct arrival {
	uint64_t immediate;	/* in host order */
	uint32_t length;
	uint32_t job_id;
	uint32_t src_id;
};

/* Makes a queue pair of the job, with the number qp_num. Its peers see rank as src_id. */
void ru_endpoint_init(struct ru_endpoint *endpoint, struct ibv_context *context,
		      struct softhcadv_job *job, uint32_t qp_num, uint32_t rank);

/* The address of the queue pair with this number on the context's own port. */
struct softhcadv_ah_attr local_address(struct ibv_context *context, uint32_t qp_num);

/* Polls until one message has come. */
struct arrival wait_for_arrival(struct ru_endpoint *endpoint);

#endif

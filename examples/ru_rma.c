/*
 * Remote memory access over reliable unconnected queue pairs. A server lets one job use a region,
 * under a 64-bit key that it has chosen. A client writes it, reads it back, and is refused when it
 * speaks for another job. The two exchange no numbers, keys or addresses: all are constants.
 */
#include <endian.h>
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "ru_endpoint.h"

#define JOB_ID 7
#define OTHER_JOB_ID 8
#define SERVER_RANK 0
#define CLIENT_RANK 1
/* An absolute number: the queue pair takes requests of any job, so the region must choose. */
#define SERVER_QP_NUM (SOFTHCADV_QPN_ABSOLUTE | 0x200)
#define CLIENT_QP_NUM 0x201
#define RKEY 0x1122334455667788
#define WRITTEN 0xfeedface00c0ffee
#define SIZE 100000

static struct ru_endpoint endpoint;
static uint8_t buffer[SIZE];

/* Processes that allocate the same id are in the same job, each with a table of its own. */
static struct softhcadv_job *alloc_job(struct ibv_context *context, uint32_t id)
{
	struct softhcadv_job_attr attr = { .id = id, .max_addr_entries = 1 };
	struct softhcadv_job *job = check_new(softhcadv_alloc_job(context, &attr),
					      "softhcadv_alloc_job");
	struct softhcadv_ah_attr server = local_address(context, SERVER_QP_NUM);

	check(softhcadv_insert_addr(job, &server, SERVER_RANK), "softhcadv_insert_addr");
	return job;
}

static void fill_buffer(void)
{
	for (int at = 0; at < SIZE; at++)
		buffer[at] = at % 251;
}

static void check_buffer(const char *when)
{
	for (int at = 0; at < SIZE; at++)
		if (buffer[at] != at % 251)
			errx(1, "byte %d is wrong %s", at, when);
}

static void run_server(struct ibv_context *context, int sock)
{
	struct softhcadv_mr_init_attr attr = {
		.comp_mask = SOFTHCADV_REG_MR_MASK_JKEY | SOFTHCADV_REG_MR_MASK_RKEY,
		.addr = buffer,
		.length = SIZE,
		/* Zero-based: peers give offsets, not our addresses. */
		.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
			  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED,
		.rkey = RKEY,
	};
	struct ibv_recv_wr wr = { 0 }, *bad;
	struct arrival arrival;

	ru_endpoint_init(&endpoint, context, alloc_job(context, JOB_ID), SERVER_QP_NUM, SERVER_RANK);
	attr.job_key = endpoint.key;
	check_new(softhcadv_reg_mr(endpoint.pd, &attr), "softhcadv_reg_mr");
	/* Immediate data uses up a receive, which needs no buffer. */
	check(ibv_post_recv(endpoint.qp, &wr, &bad), "ibv_post_recv");
	meet_peer(sock);

	arrival = wait_for_arrival(&endpoint);
	if (arrival.immediate != WRITTEN || arrival.length != SIZE || arrival.job_id != JOB_ID ||
	    arrival.src_id != CLIENT_RANK)
		errx(1, "the completion of the write is wrong");
	check_buffer("at the server");
}

/* Completes the request that has been begun, as one of key's job, and waits for its status. */
static void finish(struct softhcadv_job_key *key, struct ibv_mr *mr, enum ibv_wc_status expected)
{
	struct ibv_qp_ex *qp = endpoint.qp_ex;
	struct ibv_wc wc;
	int count;

	softhcadv_wr_set_job_key(qp, key->jkey);
	softhcadv_wr_set_ru_addr(qp, NULL, SERVER_RANK);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)buffer, SIZE);
	check(ibv_wr_complete(qp), "ibv_wr_complete");
	do
		count = ibv_poll_cq(endpoint.send_cq, 1, &wc);
	while (count == 0);
	if (count < 0)
		errx(1, "ibv_poll_cq failed");
	if (wc.status != expected)
		errx(1, "a request ended in \"%s\", not \"%s\"", ibv_wc_status_str(wc.status),
		     ibv_wc_status_str(expected));
}

static void run_client(struct ibv_context *context, int sock)
{
	struct softhcadv_job_key *other_key;
	struct ibv_qp_ex *qp;
	struct ibv_mr *mr;

	ru_endpoint_init(&endpoint, context, alloc_job(context, JOB_ID), CLIENT_QP_NUM, CLIENT_RANK);
	qp = endpoint.qp_ex;
	other_key = check_new(softhcadv_create_jkey(endpoint.pd, alloc_job(context, OTHER_JOB_ID)),
			      "softhcadv_create_jkey");
	mr = check_new(ibv_reg_mr(endpoint.pd, buffer, SIZE, IBV_ACCESS_LOCAL_WRITE), "ibv_reg_mr");
	meet_peer(sock);

	/* Requests keep no order unless the queue pair asks for one, so each waits for the last. */
	fill_buffer();
	ibv_wr_start(qp);
	softhcadv_wr_rdma_write64_imm64(qp, RKEY, 0, htobe64(WRITTEN));
	finish(endpoint.key, mr, IBV_WC_SUCCESS);

	/* The right key is not enough for another job. softhca says why on stderr. */
	memset(buffer, 0, SIZE);
	ibv_wr_start(qp);
	softhcadv_wr_rdma_write64(qp, RKEY, 0);
	finish(other_key, mr, IBV_WC_REM_ACCESS_ERR);

	/* Only that request has failed: the queue pair goes on. */
	ibv_wr_start(qp);
	softhcadv_wr_rdma_read64(qp, RKEY, 0);
	finish(endpoint.key, mr, IBV_WC_SUCCESS);
	check_buffer("after reading it back");

	printf("job %d wrote and read %d bytes, and job %d was refused\n", JOB_ID, SIZE,
	       OTHER_JOB_ID);
}

int main(void)
{
	int sock;
	pid_t child = fork_peer(&sock);
	struct ibv_context *context = open_softhca();

	if (child)
		run_client(context, sock);
	else
		run_server(context, sock);
	exit_with_peer(child, sock);
}

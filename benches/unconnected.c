/*
 * RU beside RC, for which there is no stock program. Both share their loops, and differ only in
 * their set-up and in that an RU request names its peer.
 */
#include <err.h>
#include <stdio.h>
#include <unistd.h>

#include "../examples/ru_endpoint.h"
#include "bench.h"

#define BATCH (QUEUE_DEPTH / 2)
/* Enough for the buffers to be adopted. */
#define WARM_UP 10000

struct side {
	struct ibv_qp_ex *qp;
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_mr *mr;
	/* NULL for RC. */
	struct ibv_ah *ah;
	struct address peer;
	size_t size;
	pid_t child;
	int sock;
};

static void start(struct side *side, const struct run *run, bool unconnected)
{
	struct softhcadv_job_attr job = { .id = 1, .max_addr_entries = 1 };
	struct ibv_qp_init_attr_ex attr = {
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1 },
		.qp_type = unconnected ? IBV_QPT_DRIVER : IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
	};
	size_t half = (run->size + PAGE - 1) / PAGE * PAGE;
	struct softhcadv_qp_init_attr dv_attr = { 0 };
	struct ibv_context *context;
	struct endpoint end;

	*side = (struct side){ .size = run->size };
	side->child = fork_peer(&side->sock);
	pin_to(side->child ? run->client_cpu : run->server_cpu);
	context = open_softhca();
	attr.send_cq = side->send_cq = ibv_create_cq(context, QUEUE_DEPTH, NULL, NULL, 0);
	attr.recv_cq = side->recv_cq = ibv_create_cq(context, QUEUE_DEPTH, NULL, NULL, 0);
	endpoint_init(&end, check_new(attr.send_cq, "ibv_create_cq"), alloc_pages(2 * half), 2 * half);
	check(ibv_destroy_qp(end.qp), "ibv_destroy_qp");
	side->mr = end.mr;
	attr.pd = end.mr->pd;
	if (unconnected)
		dv_attr.job_key = softhcadv_create_jkey(attr.pd, softhcadv_alloc_job(context, &job));
	end.qp = check_new(unconnected ? softhcadv_create_qp(context, &attr, &dv_attr) :
					 ibv_create_qp_ex(context, &attr), "creating the QP");
	end.address.qp_num = end.qp->qp_num;
	side->qp = ibv_qp_to_qp_ex(end.qp);
	if (write(side->sock, &end.address, sizeof(end.address)) != sizeof(end.address) ||
	    read(side->sock, &side->peer, sizeof(side->peer)) != sizeof(side->peer))
		err(1, "exchanging addresses");
	if (unconnected) {
		struct softhcadv_ah_attr path = local_address(context, side->peer.qp_num);

		side->ah = check_new(softhcadv_create_ah(attr.pd, &path), "softhcadv_create_ah");
	} else {
		endpoint_connect(&end, &side->peer);
	}
}

static void post_receive(struct side *side)
{
	struct ibv_sge sge = { (uintptr_t)side->mr->addr, side->size, side->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	check(ibv_post_recv(&side->qp->qp_base, &wr, &bad), "ibv_post_recv");
}

static void post(struct side *side, bool is_send)
{
	ibv_wr_start(side->qp);
	side->qp->wr_flags = IBV_SEND_SIGNALED;
	if (is_send)
		ibv_wr_send(side->qp);
	else
		ibv_wr_rdma_write(side->qp, side->peer.rkey, side->peer.buffer);
	ibv_wr_set_sge(side->qp, side->mr->lkey, (uintptr_t)side->mr->addr + side->mr->length / 2,
		       side->size);
	if (side->ah)
		softhcadv_wr_set_ru_addr(side->qp, side->ah, 0);
	check(ibv_wr_complete(side->qp), "ibv_wr_complete");
	wait_for_completion(side->send_cq);
}

static void ping_pong(struct side *side, long rounds)
{
	while (rounds--) {
		if (!side->child)
			wait_for_completion(side->recv_cq);
		post(side, true);
		post_receive(side);
		if (side->child)
			wait_for_completion(side->recv_cq);
	}
}

static void stream(struct side *side, long writes)
{
	while (side->child && writes--)
		post(side, false);
}

static void measure(const struct run *run, bool unconnected, void (*loop)(struct side *, long))
{
	struct side side;
	double began;

	start(&side, run, unconnected);
	for (int i = 0; i < BATCH; i++)
		post_receive(&side);
	meet_peer(side.sock);
	loop(&side, WARM_UP);
	began = now_ns();
	loop(&side, run->iterations);
	if (side.child)
		printf("%f\n", (now_ns() - began) / run->iterations / (loop == ping_pong ? 2 : 1));
	exit_with_peer(side.child, side.sock);
}

static void ru_send(const struct run *run)
{
	measure(run, true, ping_pong);
}

static void rc_send(const struct run *run)
{
	measure(run, false, ping_pong);
}

static void ru_write(const struct run *run)
{
	measure(run, true, stream);
}

static void rc_write(const struct run *run)
{
	measure(run, false, stream);
}

int main(int argc, char **argv)
{
	static const struct test tests[] = {
		{ "ru_send", ru_send },	  { "rc_send", rc_send }, { "ru_write", ru_write },
		{ "rc_write", rc_write }, { NULL, NULL },
	};

	return bench_main(argc, argv, tests);
}

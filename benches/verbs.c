/*
 * What perftest cannot measure: write with notify, the ibv_wr_* builders (it uses them only on
 * devices that it knows), and the cost of an idle device. The tests that are compared with each
 * other share their set-up and their loop, and differ only in the calls in question.
 */
#include <err.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "../examples/endpoint.h"
#include "bench.h"

/* Half the queue, so that it is never full while the last signalled request is being waited for. */
#define SIGNAL_EVERY (QUEUE_DEPTH / 2)
#define WARM_UP (16 * SIGNAL_EVERY)

struct side {
	struct endpoint endpoint;
	struct address peer;	/* its buffer is where our messages go */
	struct ibv_sge source;
	struct ibv_send_wr wr;
	_Atomic uint32_t *notify;
	pid_t child;		/* 0 in the server */
	int sock;
};

/* Memory is of the ordinary kind, so --adopt picks the way to it, as it does for perftest. */
static void start(struct side *side, const struct run *run)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = 2 * QUEUE_DEPTH };
	struct softhcadv_cq_init_attr dv_attr = {
		.comp_mask = SOFTHCADV_CQ_INIT_ATTR_MASK_CREATE_FLAGS,
		.create_flags = SOFTHCADV_CQ_CREATE_ENABLE_NOTIFY,
	};
	size_t half = (run->size + PAGE - 1) / PAGE * PAGE;
	struct ibv_context *context;
	struct ibv_cq_ex *cq;
	char *buffer;

	side->child = fork_peer(&side->sock);
	pin_to(side->child ? run->client_cpu : run->server_cpu);
	context = open_softhca();
	buffer = alloc_pages(2 * half);
	side->notify = alloc_pages(PAGE);
	check(softhcadv_reg_notify(context, (void *)side->notify, PAGE, &dv_attr.notify_idx),
	      "softhcadv_reg_notify");
	cq = check_new(softhcadv_create_cq_ex(context, &attr, &dv_attr), "softhcadv_create_cq_ex");
	endpoint_init(&side->endpoint, ibv_cq_ex_to_cq(cq), buffer, 2 * half);
	side->peer = endpoint_connect_over(&side->endpoint, side->sock);

	side->source = (struct ibv_sge){
		.addr = (uintptr_t)buffer + half,
		.length = run->size,
		.lkey = side->endpoint.mr->lkey,
	};
	side->wr = (struct ibv_send_wr){
		.opcode = IBV_WR_RDMA_WRITE,
		.sg_list = &side->source,
		.num_sge = 1,
		.wr.rdma = { .remote_addr = side->peer.buffer, .rkey = side->peer.rkey },
	};
}

static inline unsigned int send_flags(long i)
{
	return i % SIGNAL_EVERY == 0 ? IBV_SEND_SIGNALED : 0;
}

static inline struct ibv_qp_ex *begin_request(struct side *side, long i)
{
	struct ibv_qp_ex *qp = side->endpoint.qp_ex;

	ibv_wr_start(qp);
	qp->wr_flags = send_flags(i);
	return qp;
}

static inline void end_request(struct side *side)
{
	struct ibv_qp_ex *qp = side->endpoint.qp_ex;
	int error;

	ibv_wr_set_sge(qp, side->source.lkey, side->source.addr, side->source.length);
	error = ibv_wr_complete(qp);
	if (error)
		check(error, "ibv_wr_complete");
}

static void post_receive(struct side *side)
{
	struct ibv_recv_wr wr = { 0 }, *bad;

	check(ibv_post_recv(side->endpoint.qp, &wr, &bad), "ibv_post_recv");
}

static inline void send_notify(struct side *side, long i)
{
	softhcadv_wr_write_notify(begin_request(side, i), side->peer.rkey, side->peer.buffer, 0, i);
	end_request(side);
	if (send_flags(i))
		wait_for_completion(side->endpoint.qp->send_cq);
}

static inline void await_notify(struct side *side, long i)
{
	while (atomic_load_explicit(side->notify, memory_order_acquire) != (uint8_t)i)
		;
}

/* Replaces the last receive after sending, when the peer is busy and it costs no latency. */
static inline void send_immediate(struct side *side, long i)
{
	ibv_wr_rdma_write_imm(begin_request(side, i), side->peer.rkey, side->peer.buffer, i);
	end_request(side);
	post_receive(side);
}

/* Sends complete to the same CQ, and are passed over. */
static inline void await_immediate(struct side *side, long i)
{
	struct ibv_wc wc;

	for (;;) {
		int count = ibv_poll_cq(side->endpoint.qp->recv_cq, 1, &wc);

		if (count < 0 || (count && wc.status != IBV_WC_SUCCESS))
			errx(1, "round %ld failed", i);
		if (count && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM)
			return;
	}
}

static inline void post_with_builders(struct side *side, long i)
{
	ibv_wr_rdma_write(begin_request(side, i), side->peer.rkey, side->peer.buffer);
	end_request(side);
}

static inline void post_with_list(struct side *side, long i)
{
	struct ibv_send_wr *bad;
	int error;

	side->wr.send_flags = send_flags(i);
	error = ibv_post_send(side->endpoint.qp, &side->wr, &bad);
	if (error)
		check(error, "ibv_post_send");
}

typedef void step_fn(struct side *side, long i);

static inline void ping_pong(const struct run *run, step_fn send, step_fn await)
{
	struct side side;
	double began = 0;

	start(&side, run);
	for (int i = 0; i < QUEUE_DEPTH / 2; i++)
		post_receive(&side);
	meet_peer(side.sock);

	for (long i = 1; i <= WARM_UP + run->iterations; i++) {
		if (i == WARM_UP + 1)
			began = now_ns();
		if (side.child)
			send(&side, i);
		await(&side, i);
		if (!side.child)
			send(&side, i);
	}
	if (side.child)
		printf("%f\n", (now_ns() - began) / run->iterations / 2);
	exit_with_peer(side.child, side.sock);
}

/* One request for each doorbell, to a server that sleeps. */
static inline void stream(const struct run *run, step_fn post)
{
	struct side side;
	double began = 0;

	start(&side, run);
	for (long i = 1; side.child && i <= WARM_UP + run->iterations; i++) {
		if (i == WARM_UP + 1)
			began = now_ns();
		post(&side, i);
		if (send_flags(i) && i > SIGNAL_EVERY)
			wait_for_completion(side.endpoint.qp->send_cq);
	}
	if (side.child)
		printf("%f\n", (now_ns() - began) / run->iterations);
	exit_with_peer(side.child, side.sock);
}

static void write_notify(const struct run *run)
{
	ping_pong(run, send_notify, await_notify);
}

static void write_with_imm(const struct run *run)
{
	ping_pong(run, send_immediate, await_immediate);
}

static void builders(const struct run *run)
{
	stream(run, post_with_builders);
}

static void post_send(const struct run *run)
{
	stream(run, post_with_list);
}

/* Bytes resident in this whole process, libraries included, once it has a device open. */
static void idle_memory(const struct run *run)
{
	FILE *statm;
	long pages;

	pin_to(run->client_cpu);
	open_softhca();
	statm = check_new(fopen("/proc/self/statm", "r"), "/proc/self/statm");
	if (fscanf(statm, "%*d %ld", &pages) != 1)
		errx(1, "cannot read /proc/self/statm");
	printf("%ld\n", pages * sysconf(_SC_PAGESIZE));
}

/* The share of a core that the process uses while it sleeps for ITERATIONS microseconds. */
static void idle_cpu(const struct run *run)
{
	clock_t before;

	pin_to(run->client_cpu);
	open_softhca();
	/* Lets the device's thread finish starting. */
	usleep(50000);
	before = clock();
	usleep(run->iterations);
	printf("%f\n", (clock() - before) * 1e6 / CLOCKS_PER_SEC / run->iterations);
}

int main(int argc, char **argv)
{
	static const struct test tests[] = {
		{ "write_notify", write_notify },
		{ "write_with_imm", write_with_imm },
		{ "builders", builders },
		{ "post_send", post_send },
		{ "idle_memory", idle_memory },
		{ "idle_cpu", idle_cpu },
		{ NULL, NULL },
	};

	return bench_main(argc, argv, tests);
}

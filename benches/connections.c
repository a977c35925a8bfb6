/* What a connection costs through librdmacm, and through TCP on loopback. */
#define _GNU_SOURCE
#include <err.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "bench.h"
#include "usage.h"

#define MUST(call)				\
	do {					\
		if (call)			\
			err(1, "%s", #call);	\
	} while (0)

/* Freed QP numbers rest for a while, so memory is level only after the first thousand cycles. */
#define WARM_UP (run->iterations / 5)

/* What each side keeps from one connection to the next. */
static struct rdma_event_channel *channel;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct sockaddr_in server = { .sin_family = AF_INET };
static pid_t server_pid;

/* Runs `serve` in a child, which must write its port to the descriptor that it is given. */
static void start_server(const struct run *run, void (*serve)(const struct run *run, int announce))
{
	int ends[2];

	server.sin_addr.s_addr = htobe32(INADDR_LOOPBACK);
	MUST(pipe(ends));
	server_pid = fork_pinned(run);
	if (!server_pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		serve(run, ends[1]);
	}
	close(ends[1]);
	MUST(read(ends[0], &server.sin_port, sizeof(in_port_t)) != sizeof(in_port_t));
}

static void serve_tcp(const struct run *run, int announce)
{
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	char *message = alloc_pages(run->size);

	MUST(bind(listener, &server, sizeof(server)) || listen(listener, 16));
	MUST(getsockname(listener, &server, &(socklen_t){ sizeof(server) }));
	MUST(write(announce, &server.sin_port, sizeof(in_port_t)) < 0);
	for (;;) {
		int connection = accept(listener, NULL, NULL);

		MUST(recv(connection, message, run->size, MSG_WAITALL) != (ssize_t)run->size);
		MUST(read(connection, message, 1) || close(connection));
	}
}

/* Connects, sends one message, disconnects, and waits until the server has done so too. */
static void tcp_cycle(const struct run *run)
{
	char *message = alloc_pages(run->size);
	double start = 0;

	start_server(run, serve_tcp);
	for (long i = -WARM_UP; i < run->iterations; i++) {
		int connection;

		if (!i)
			start = now_ns();
		connection = socket(AF_INET, SOCK_STREAM, 0);
		MUST(connect(connection, &server, sizeof(server)));
		MUST(write(connection, message, run->size) < 0 || shutdown(connection, SHUT_WR));
		MUST(read(connection, message, 1) || close(connection));
	}
	printf("%f\n", (now_ns() - start) / run->iterations);
}

/* Returns the event's id, and its type through `type`. */
static struct rdma_cm_id *next_event(enum rdma_cm_event_type *type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	MUST(rdma_get_cm_event(channel, &event));
	if (event->status)
		errx(1, "%s with status %d", rdma_event_str(event->event), event->status);
	id = event->id;
	*type = event->event;
	MUST(rdma_ack_cm_event(event));
	return id;
}

static void expect(enum rdma_cm_event_type wanted)
{
	enum rdma_cm_event_type type;

	next_event(&type);
	if (type != wanted)
		errx(1, "%s in place of %s", rdma_event_str(type), rdma_event_str(wanted));
}

static void add_qp(const struct run *run, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };

	if (!cq) {
		struct ibv_pd *pd = ibv_alloc_pd(id->verbs);

		MUST(!pd || !(cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0)));
		mr = ibv_reg_mr(pd, alloc_pages(run->size), run->size, IBV_ACCESS_LOCAL_WRITE);
		MUST(!mr);
	}
	attr.send_cq = attr.recv_cq = cq;
	MUST(rdma_create_qp(id, mr->pd, &attr));
}

static void complete(void)
{
	struct ibv_wc wc;

	while (!ibv_poll_cq(cq, 1, &wc))
		;
	if (wc.status)
		errx(1, "%s", ibv_wc_status_str(wc.status));
}

static void destroy(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	MUST(rdma_destroy_id(id));
}

static void serve_cm(const struct run *run, int announce)
{
	enum rdma_cm_event_type type;
	struct rdma_cm_id *id;
	bool awaited = false;

	MUST(!(channel = rdma_create_event_channel()));
	MUST(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(rdma_bind_addr(id, (struct sockaddr *)&server) || rdma_listen(id, 16));
	MUST(write(announce, &id->route.addr.src_sin.sin_port, sizeof(in_port_t)) < 0);
	for (;;) {
		id = next_event(&type);
		if (type == RDMA_CM_EVENT_ESTABLISHED)
			continue;
		/* The client has sent its message by the time that it does anything else. */
		if (awaited)
			complete();
		awaited = type == RDMA_CM_EVENT_CONNECT_REQUEST;
		if (awaited) {
			add_qp(run, id);
			MUST(rdma_post_recv(id, NULL, mr->addr, run->size, mr));
			MUST(rdma_accept(id, NULL));
		} else {
			destroy(id);
		}
	}
}

static void start_cm(const struct run *run)
{
	start_server(run, serve_cm);
	MUST(!(channel = rdma_create_event_channel()));
}

/* Makes `count` connections, each with a QP of its own, and sends one message on each. */
static void connect_cm(const struct run *run, long count, bool keep)
{
	while (count--) {
		struct rdma_cm_id *id;

		MUST(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
		MUST(rdma_resolve_addr(id, NULL, (struct sockaddr *)&server, 1000));
		expect(RDMA_CM_EVENT_ADDR_RESOLVED);
		MUST(rdma_resolve_route(id, 1000));
		expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
		add_qp(run, id);
		MUST(rdma_connect(id, NULL));
		expect(RDMA_CM_EVENT_ESTABLISHED);
		MUST(rdma_post_send(id, NULL, mr->addr, run->size, mr, IBV_SEND_SIGNALED));
		complete();
		if (keep)
			continue;
		MUST(rdma_disconnect(id));
		expect(RDMA_CM_EVENT_DISCONNECTED);
		destroy(id);
	}
}

static long sum_over_all(long (*usage)(pid_t pid))
{
	return usage(getpid()) + usage(server_pid) + usage(service_pid());
}

/* Prints the time over `divisor`, and the memory and descriptors gained by all processes. */
static void measure_cm(const struct run *run, bool keep, long divisor)
{
	long memory, descriptors;
	double start, time;

	start_cm(run);
	connect_cm(run, keep ? 1 : WARM_UP, false);
	memory = sum_over_all(memory_of);
	descriptors = sum_over_all(descriptors_of);
	start = now_ns();
	connect_cm(run, run->iterations, keep);
	time = now_ns() - start;
	printf("%f %ld %ld\n", time / divisor, sum_over_all(memory_of) - memory,
	       sum_over_all(descriptors_of) - descriptors);
}

/* The same cycle as tcp_cycle(), with a new QP on each side every time. */
static void cm_cycle(const struct run *run)
{
	measure_cm(run, false, run->iterations);
}

/* One listener ends up holding every connection. */
static void cm_hold(const struct run *run)
{
	measure_cm(run, true, 1);
}

int main(int argc, char **argv)
{
	static const struct test tests[] = {
		{ "tcp_cycle", tcp_cycle },
		{ "cm_cycle", cm_cycle },
		{ "cm_hold", cm_hold },
		{ NULL, NULL },
	};

	return bench_main(argc, argv, tests);
}

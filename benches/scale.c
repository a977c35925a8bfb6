/*
 * Many QPs, regions, processes or bytes. The tests of growth take their count as ITERATIONS, and
 * print the nanoseconds of the whole job and the bytes of memory that all its processes gained.
 */
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../examples/endpoint.h"
#include "bench.h"
#include "usage.h"

#define DEPTH 16
#define IDLE_QPS 10000
#define WARM_UP 2048
#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

/* What the processes of a test share. */
static struct board {
	pthread_barrier_t barrier;
	_Atomic long memory;
	/* The QP numbers or keys that each rank shows the others. */
	uint32_t numbers[];
} *board;

/* This process. Rank 0 is the parent, which keeps the time and prints. */
static int rank;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *messages;
static long memory_before;
static double began;

static void meet(void)
{
	pthread_barrier_wait(&board->barrier);
}

/* The others would wait for ever for a rank that has failed. */
static void fail_with_child(int signal, siginfo_t *info, void *unused)
{
	(void)signal, (void)unused;
	if (info->si_status)
		_exit(1);
}

/* Forks into `ranks` processes on the two CPUs, with room on the board for `numbers`. */
static void start_ranks(const struct run *run, int ranks, long numbers)
{
	struct sigaction action = { .sa_sigaction = fail_with_child,
				    .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP };
	pthread_barrierattr_t shared;

	board = alloc_shared(sizeof(*board) + numbers * sizeof(board->numbers[0]));
	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&board->barrier, &shared, ranks);
	sigaction(SIGCHLD, &action, NULL);
	for (int next = 1; next < ranks && !rank; next++) {
		pid_t child = fork();

		if (child < 0)
			err(1, "fork");
		if (!child) {
			rank = next;
			prctl(PR_SET_PDEATHSIG, SIGKILL);
		}
	}
	pin_to(rank % 2 ? run->server_cpu : run->client_cpu);
}

static void end_ranks(void)
{
	meet();
	while (wait(NULL) > 0)
		;
}

static void open_device(int completions)
{
	struct ibv_context *context = open_softhca();

	pd = check_new(ibv_alloc_pd(context), "ibv_alloc_pd");
	cq = check_new(ibv_create_cq(context, completions, NULL, NULL, 0), "ibv_create_cq");
	messages = check_new(ibv_reg_mr(pd, alloc_pages(PAGE), PAGE, ACCESS), "ibv_reg_mr");
}

static long own_memory(void)
{
	return memory_of(getpid()) + (rank ? 0 : memory_of(service_pid()));
}

static void note_memory(void)
{
	meet();
	memory_before = own_memory();
	meet();
}

static void start_clock(void)
{
	meet();
	began = now_ns();
	meet();
}

/* Adds up the memory gained since note_memory(). The clock stands still meanwhile. */
static void count_memory(void)
{
	double paused;

	meet();
	paused = now_ns();
	board->memory += own_memory() - memory_before;
	meet();
	began += now_ns() - paused;
}

static void report(void)
{
	meet();
	if (!rank)
		printf("%f %ld\n", now_ns() - began, board->memory);
}

static struct ibv_qp *create_qp(void)
{
	struct ibv_qp_init_attr attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { DEPTH, DEPTH, 1, 1, 0 },
	};

	return check_new(ibv_create_qp(pd, &attr), "ibv_create_qp");
}

static void post_receive(struct ibv_qp *qp)
{
	struct ibv_sge sge = { (uintptr_t)messages->addr, PAGE / 2, messages->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	check(ibv_post_recv(qp, &wr, &bad), "ibv_post_recv");
}

static void post_send(struct ibv_qp *qp, size_t size, unsigned int flags)
{
	struct ibv_sge sge = { (uintptr_t)messages->addr + PAGE / 2, size, messages->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_SEND, .send_flags = flags, .sg_list = &sge, .num_sge = 1,
	};

	check(ibv_post_send(qp, &wr, &bad), "ibv_post_send");
}

/* Writes the whole of a region to the peer, and waits. */
static void write_to(struct ibv_qp *qp, struct ibv_mr *from, void *to, uint32_t rkey)
{
	struct ibv_sge sge = { (uintptr_t)from->addr, from->length, from->lkey };
	struct ibv_send_wr *bad, wr = {
		.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
		.sg_list = &sge, .num_sge = 1, .wr.rdma = { (uintptr_t)to, rkey },
	};

	check(ibv_post_send(qp, &wr, &bad), "ibv_post_send");
	wait_for_completion(cq);
}

/* Brings a QP to RTS, and fills its receive queue. */
static void connect_qp(struct ibv_qp *qp, uint32_t peer_qp_num)
{
	static struct address peer;

	if (!peer.qp_num && ibv_query_gid(pd->context, 1, 0, &peer.gid))
		err(1, "ibv_query_gid");
	peer.qp_num = peer_qp_num;
	endpoint_connect(&(struct endpoint){ .qp = qp }, &peer);
	for (int i = 0; i < DEPTH; i++)
		post_receive(qp);
}

/* Connects `count` QPs to as many of the other rank's. The board needs twice as many numbers. */
static struct ibv_qp **connect_two_ranks(long count)
{
	struct ibv_qp **qps = check_new(calloc(count, sizeof(*qps)), "calloc");

	for (long i = 0; i < count; i++) {
		qps[i] = create_qp();
		board->numbers[2 * i + rank] = qps[i]->qp_num;
	}
	meet();
	for (long i = 0; i < count; i++)
		connect_qp(qps[i], board->numbers[2 * i + !rank]);
	meet();
	return qps;
}

/* Goes once round the queues of each QP in both directions, so that all their pages are in use. */
static void use_qps(const struct run *run, struct ibv_qp **qps, long count)
{
	const long batch = QUEUE_DEPTH;

	for (long first = 0; first < count; first += batch) {
		long end = first + batch < count ? first + batch : count;

		for (long i = first * DEPTH; i < end * DEPTH; i++)
			post_send(qps[i / DEPTH], run->size, IBV_SEND_SIGNALED);
		for (long i = first * DEPTH; i < end * DEPTH; i++) {
			wait_for_completion(cq);
			wait_for_completion(cq);
		}
		for (long i = first * DEPTH; i < end * DEPTH; i++)
			post_receive(qps[i / DEPTH]);
		meet();
	}
}

/* Two processes each create, connect, use and destroy that many QPs. Also prints bytes per QP. */
static void qps(const struct run *run)
{
	struct ibv_qp **all;

	start_ranks(run, 2, 2 * run->iterations);
	open_device(2 * DEPTH * QUEUE_DEPTH);
	note_memory();
	start_clock();
	all = connect_two_ranks(run->iterations);
	use_qps(run, all, run->iterations);
	count_memory();
	for (long i = 0; i < run->iterations; i++)
		check(ibv_destroy_qp(all[i]), "ibv_destroy_qp");
	report();
	if (!rank)
		printf("%ld\n", board->memory / run->iterations / 2);
	end_ranks();
}

/* One way of a SEND ping-pong. The idle QPs have been used, and complete to the same CQ. */
static void ping_pong_beside(const struct run *run, long idle)
{
	struct ibv_qp **all;

	start_ranks(run, 2, 2 * (idle + 1));
	open_device(2 * DEPTH * QUEUE_DEPTH);
	all = connect_two_ranks(idle + 1);
	use_qps(run, all, idle + 1);
	for (long i = -WARM_UP; i < run->iterations; i++) {
		unsigned int flags = i % (DEPTH / 2) ? 0 : IBV_SEND_SIGNALED;

		if (!i)
			began = now_ns();
		if (rank)
			wait_for_completion(cq);
		post_send(all[idle / 2], run->size, flags);
		if (flags)
			wait_for_completion(cq);
		if (i > -WARM_UP)
			post_receive(all[idle / 2]);
		if (!rank)
			wait_for_completion(cq);
	}
	if (!rank)
		printf("%f\n", (now_ns() - began) / run->iterations / 2);
	end_ranks();
}

static void lone_qp(const struct run *run)
{
	ping_pong_beside(run, 0);
}

static void crowded_qp(const struct run *run)
{
	ping_pong_beside(run, IDLE_QPS);
}

static struct ibv_mr **register_all(char *pages, size_t size, long count)
{
	struct ibv_mr **mrs = check_new(calloc(count, sizeof(*mrs)), "calloc");

	for (long i = 0; i < count; i++)
		mrs[i] = check_new(ibv_reg_mr(pd, pages + i * size, size, ACCESS), "ibv_reg_mr");
	return mrs;
}

static void deregister_all(struct ibv_mr **mrs, long count)
{
	for (long i = 0; i < count; i++)
		check(ibv_dereg_mr(mrs[i]), "ibv_dereg_mr");
}

/* Prints the time to register and to deregister one region, all of whose pages are in use. */
static void time_registration(const struct run *run)
{
	char *pages = alloc_pages(run->size * run->iterations);
	double start = now_ns();

	for (long i = 0; i < run->iterations; i++) {
		struct ibv_mr *mr = ibv_reg_mr(pd, pages + i * run->size, run->size, ACCESS);

		check(ibv_dereg_mr(check_new(mr, "ibv_reg_mr")), "ibv_dereg_mr");
	}
	printf("%f\n", (now_ns() - start) / run->iterations);
}

static void registration(const struct run *run)
{
	pin_to(run->client_cpu);
	open_device(1);
	time_registration(run);
}

/* The same after ibv_fork_init, beside 10,000 regions and as many mappings. */
static void crowded_registration(const struct run *run)
{
	const long crowd = 10000;

	pin_to(run->client_cpu);
	if (ibv_fork_init())
		errx(1, "ibv_fork_init failed");
	open_device(1);
	register_all(alloc_pages(crowd * PAGE), PAGE, crowd);
	for (long i = 0; i < crowd; i++)
		alloc_shared(PAGE);
	time_registration(run);
}

static void check_written(const char *bytes, size_t size)
{
	if (bytes[0] != 1 || memcmp(bytes, bytes + 1, size - 1))
		errx(1, "the data did not arrive");
}

/* One process registers that many pages one by one, another writes to each, and they are freed. */
static void regions(const struct run *run)
{
	long count = run->iterations;
	/* Mapped before the fork, so that both know the address. */
	char *pages = check_new(aligned_alloc(PAGE, count * PAGE), "aligned_alloc");
	struct ibv_mr **mrs = NULL;
	struct ibv_qp *qp;

	start_ranks(run, 2, count + 2);
	open_device(DEPTH);
	qp = connect_two_ranks(1)[0];
	memset(rank ? pages : messages->addr, !rank, rank ? count * PAGE : PAGE);
	note_memory();
	start_clock();
	if (rank)
		mrs = register_all(pages, PAGE, count);
	for (long i = 0; rank && i < count; i++)
		board->numbers[i] = mrs[i]->rkey;
	meet();
	for (long i = 0; !rank && i < count; i++)
		write_to(qp, messages, pages + i * PAGE, board->numbers[i]);
	count_memory();
	if (rank)
		deregister_all(mrs, count);
	report();
	if (rank)
		check_written(pages, count * PAGE);
	end_ranks();
}

/* That many processes open the device, and each connects and sends to every other. */
static void processes(const struct run *run)
{
	int ranks = run->iterations;
	struct ibv_qp *to[ranks];

	start_ranks(run, ranks, ranks * ranks);
	note_memory();
	start_clock();
	open_device(2 * ranks);
	for (int peer = 0; peer < ranks; peer++) {
		to[peer] = peer == rank ? NULL : create_qp();
		board->numbers[rank * ranks + peer] = to[peer] ? to[peer]->qp_num : 0;
	}
	meet();
	for (int peer = 0; peer < ranks; peer++)
		if (to[peer])
			connect_qp(to[peer], board->numbers[peer * ranks + rank]);
	meet();
	for (int peer = 0; peer < ranks; peer++)
		if (to[peer])
			post_send(to[peer], run->size, IBV_SEND_SIGNALED);
	/* With more processes than CPUs, nobody may spin for one that has yet to send. */
	meet();
	for (int i = 0; i < 2 * (ranks - 1); i++)
		wait_for_completion(cq);
	count_memory();
	report();
	end_ranks();
}

/* The first WRITE of that many MiB between two new regions. The memory includes both. */
static void message(const struct run *run)
{
	size_t size = run->iterations << 20;
	char *pages = check_new(aligned_alloc(PAGE, size), "aligned_alloc");
	struct ibv_mr *mr;
	struct ibv_qp *qp;

	start_ranks(run, 2, 2);
	open_device(DEPTH);
	qp = connect_two_ranks(1)[0];
	note_memory();
	mr = register_all(memset(pages, 1 + rank, size), size, 1)[0];
	board->numbers[rank] = mr->rkey;
	start_clock();
	if (!rank)
		write_to(qp, mr, pages, board->numbers[1]);
	count_memory();
	report();
	check_written(pages, size);
	end_ranks();
}

int main(int argc, char **argv)
{
	static const struct test tests[] = {
		{ "qps", qps },
		{ "lone_qp", lone_qp },
		{ "crowded_qp", crowded_qp },
		{ "registration", registration },
		{ "crowded_registration", crowded_registration },
		{ "regions", regions },
		{ "processes", processes },
		{ "message", message },
		{ NULL, NULL },
	};

	return bench_main(argc, argv, tests);
}

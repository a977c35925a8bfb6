/* No write is lost while pages are swapped, whoever makes it. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

#include "support/pages.h"
#include "support/remote.h"

MODES(mapped);

#define SIZE (4 * MIB)
#define STRIDE (256 * KIB)
#define SWAPS 16

/* A writer counts its sweeps in one word of each stride, so a lost write shows in the next. */
static uint8_t *memory;
static atomic_ulong sweeps;
static atomic_bool stopping;

/* Untouched pages are not copied, which would make a swap too short to race with. */
static void map_counters(void)
{
	memory = memset(map_pages(NULL, SIZE), BLANK, SIZE);
	for (size_t offset = 0; offset < SIZE; offset += STRIDE)
		*(uint64_t *)(memory + offset) = 0;
}

/* A writer that sleeps often gets a turn in the middle of a swap, even on one core. */
static void nap(void)
{
	usleep(50);
}

static void sweep(void)
{
	for (size_t offset = 0; offset < SIZE; offset += STRIDE) {
		volatile uint64_t *counter = (uint64_t *)(memory + offset);

		CHECK_EQ(*counter, sweeps);
		*counter = sweeps + 1;
	}
	sweeps++;
}

static void *keep_sweeping(void *unused)
{
	while (!stopping) {
		sweep();
		nap();
	}
	return NULL;
}

static pthread_t start_sweeper(void)
{
	unsigned long before = sweeps;
	pthread_t thread;

	stopping = false;
	CHECK_OK(pthread_create(&thread, NULL, keep_sweeping, NULL));
	WAIT_UNTIL(sweeps > before);
	return thread;
}

static void stop_sweeper(pthread_t thread)
{
	stopping = true;
	CHECK_OK(pthread_join(thread, NULL));
	sweep();
}

TEST(thread_started_after_adoption_loses_nothing)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_mr *regions[SWAPS];

	FOR_EACH(mr, regions) {
		map_counters();
		*mr = ADOPT(ep, memory, SIZE);
	}
	FOR_EACH(mr, regions) {
		pthread_t sweeper;

		memory = (*mr)->addr;
		sweeps = 0;
		sweeper = start_sweeper();
		CHECK_OK(ibv_dereg_mr(*mr));
		stop_sweeper(sweeper);
		WAIT_UNTIL(!count_adopted(memory, SIZE));
		CHECK_EQ(count_mappings(memory, SIZE), 1);
	}

	/* The pages act as anonymous ones again: the old file does not show through. */
	CHECK_OK(madvise(memory, SIZE, MADV_DONTNEED));
	CHECK_FILLED(memory, SIZE, 0);
}

static void sweep_on_signal(int signal)
{
	sweep();
}

TEST(signal_handler_loses_nothing)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct sigaction action = { .sa_handler = sweep_on_signal, .sa_flags = SA_RESTART };
	struct timeval period = { .tv_usec = 200 };

	map_counters();
	CHECK_OK(sigaction(SIGALRM, &action, NULL));
	CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL));
	for (int i = 0; i < SWAPS; i++) {
		unsigned long before;

		CHECK_OK(ibv_dereg_mr(ADOPT(ep, memory, SIZE)));
		before = sweeps;
		WAIT_UNTIL(sweeps > before);
	}
}

static uint64_t access_counter(struct endpoint *ep, enum ibv_wr_opcode opcode, size_t offset,
			       uint64_t value)
{
	struct ibv_sge sge = buffer_sge(&ep->buffer, 0, sizeof(value));
	struct ibv_send_wr wr = make_wr(ep, opcode, 0, &sge, offset);
	uint64_t *word = (uint64_t *)ep->buffer.data;

	*word = value;
	if (is_atomic(opcode))
		wr.wr.atomic.compare_add = value;
	CHECK_OK(post_wr(ep->qp, &wr));
	EXPECT_SUCCESS(ep->send_cq, 0);
	return *word;
}

/* Sweeps by WRITE or by atomic, from one peer_sync() until the next. */
static uint64_t sweep_from_afar(struct endpoint *ep, const struct request *request)
{
	ep->remote.addr = request->addr;
	ep->remote.rkey = request->rkey;
	peer_sync(ep->peer);
	do {
		for (size_t offset = 0; offset < SIZE; offset += STRIDE) {
			if (is_atomic(request->opcode)) {
				CHECK_EQ(access_counter(ep, request->opcode, offset, 1), sweeps);
				continue;
			}
			CHECK_EQ(access_counter(ep, IBV_WR_RDMA_READ, offset, 0), sweeps);
			access_counter(ep, IBV_WR_RDMA_WRITE, offset, sweeps + 1);
		}
		sweeps++;
		nap();
	} while (!is_readable(ep->peer->socket, 0));
	peer_sync(ep->peer);
	return sweeps;
}

/* The peer comes in through an on-demand region, which is never adopted itself. */
static void swap_under_peer(enum ibv_wr_opcode opcode)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *overlap;

	map_counters();
	overlap = MUST(ibv_reg_mr(ep->pd, memory, SIZE, ACCESS_ALL | IBV_ACCESS_ON_DEMAND));
	remote_start(ep, sweep_from_afar, REQUEST(opcode, (uintptr_t)memory, overlap->rkey));
	peer_sync(ep->peer);
	for (int i = 0; i < SWAPS; i++) {
		struct ibv_mr *mr = ADOPT(ep, memory, SIZE);

		sleep_ms(1);
		CHECK_OK(ibv_dereg_mr(mr));
		sleep_ms(1);
	}
	peer_sync(ep->peer);
	sweeps = remote_result(ep);
	sweep();
}

TEST(peer_loses_nothing)
{
	swap_under_peer(IBV_WR_RDMA_WRITE);
}

/* An atomic on memory that the peer has not mapped is done by the owner's progress thread. */
TEST(progress_thread_loses_nothing)
{
	swap_under_peer(IBV_WR_ATOMIC_FETCH_AND_ADD);
}

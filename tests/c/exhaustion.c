/*
 * Something runs out at a random step of setting up a connection. A step then works or gives an
 * errno, and works once there is enough again. Everything can be destroyed meanwhile.
 */
#include <malloc.h>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "support/remote.h"
#include "support/rounds.h"
#include "support/usage.h"

MODES(mapped, udp);

#define PAGE ((size_t)getpagesize())

/* `begin` leaves little or none, and `end` undoes that. */
struct shortage {
	void (*begin)(void), (*end)(void);
	int error;
};

static void set_limit(pid_t pid, int resource, rlim_t value)
{
	struct rlimit limit;

	CHECK_OK(prlimit(pid, resource, NULL, &limit));
	limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
	CHECK_OK(prlimit(pid, resource, &limit, NULL));
}

static int hoard[1024], hoarded;

static void take_descriptors(void)
{
	set_limit(0, RLIMIT_NOFILE, random_below(2) ? 64 : 300);
	while ((hoard[hoarded] = dup(STDERR_FILENO)) >= 0)
		hoarded++;
	for (int left = random_below(2) * random_below(10); left; left--)
		close(hoard[--hoarded]);
}

static void free_descriptors(void)
{
	while (hoarded)
		close(hoard[--hoarded]);
	set_limit(0, RLIMIT_NOFILE, ARRAY_SIZE(hoard));
}

static void take_the_services_descriptors(void)
{
	set_limit(service_pid(), RLIMIT_NOFILE,
		  usage_of(service_pid()).descriptors + random_below(2) * random_below(8));
}

static void free_the_services_descriptors(void)
{
	set_limit(service_pid(), RLIMIT_NOFILE, RLIM_INFINITY);
}

static void **blocks;

/* For when the heap cannot grow. */
static void empty_the_heap(void)
{
	for (size_t size = 64 * KIB; size >= 16; size = size > 2 * KIB ? size / 2 : size - 16)
		for (void **block; (block = malloc(size)); blocks = block)
			*block = blocks;
}

static void free_blocks(long count)
{
	for (void **next; blocks && count--; blocks = next) {
		next = *blocks;
		free(blocks);
	}
}

static void take_memory(void)
{
	rlim_t used = status_field(getpid(), "VmSize:") * KIB;

	set_limit(0, RLIMIT_AS, used);
	empty_the_heap();
	/* The few blocks that libibverbs needs, or any address space up to more than enough. */
	if (random_below(2))
		free_blocks(random_below(50));
	else
		set_limit(0, RLIMIT_AS, used + random_below(PAGE << random_below(19)));
}

static void free_memory(void)
{
	set_limit(0, RLIMIT_AS, RLIM_INFINITY);
	free_blocks(-1);
}

/* Every second page of this range that is readable costs two mappings. */
static char *comb;
static size_t teeth, max_mappings;

static void remove_teeth(size_t count)
{
	teeth -= count;
	CHECK_OK(mprotect(comb + teeth * 2 * PAGE, count * 2 * PAGE, PROT_NONE));
}

static void take_mappings(void)
{
	while (!mprotect(comb + (teeth * 2 + 1) * PAGE, PAGE, PROT_READ))
		teeth++;
	remove_teeth(random_below(2) * random_below(6));
}

static void free_mappings(void)
{
	remove_teeth(100);
}

static struct ibv_device *device;
static struct address remote_address;
static struct rdma_event_channel *cm_channel;
static struct ibv_srq *srq;
static uint8_t memory[64 * KIB] __attribute__((aligned(64 * KIB)));

static int move(struct endpoint *ep, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr;
	int mask = qp_attr_for(ep, state, &attr);

	return errno = ibv_modify_qp(ep->qp, &attr, mask);
}

enum { STEPS = 11 };

static bool take_step(struct endpoint *ep, int step)
{
	struct ibv_srq_init_attr largest = { .attr = { .max_wr = 32768, .max_sge = 30 } };
	struct ibv_qp_init_attr_ex attr = qp_init_attr(ep);

	switch (step) {
	case 0:
		return (ep->context = ibv_open_device(device));
	case 1:
		return (ep->pd = ibv_alloc_pd(ep->context));
	case 2:
		return (ep->channel = ibv_create_comp_channel(ep->context));
	case 3:
		return (ep->send_cq = ibv_create_cq(ep->context, 64, ep, ep->channel, 0));
	case 4:
		return (ep->recv_cq = ibv_create_cq(ep->context, 100000, ep, NULL, 0));
	case 5:
		return (ep->qp = ibv_create_qp_ex(ep->context, &attr));
	case 6:
		return (srq = ibv_create_srq(ep->pd, &largest));
	case 7:
		return (ep->buffer.mr = ibv_reg_mr(ep->pd, memory, sizeof(memory), ACCESS_ALL));
	case 8:
		return !move(ep, IBV_QPS_INIT);
	case 9:
		return !move(ep, IBV_QPS_RTR);
	default:
		return (cm_channel = rdma_create_event_channel());
	}
}

static void set_up(struct endpoint *ep, const struct shortage *shortage, long *failures)
{
	int first = random_below(2) * random_below(STEPS);
	bool is_short = false;

	for (int step = 0; step < STEPS; step++) {
		if (step == first) {
			shortage->begin();
			is_short = true;
		}
		if (take_step(ep, step))
			continue;
		/* EAGAIN is for a thread that cannot start. */
		if (!is_short || (errno != shortage->error && errno != EAGAIN))
			FAIL("step %d gave \"%s\"", step, strerror(errno));
		++*failures;
		shortage->end();
		is_short = false;
		if (!take_step(ep, step))
			FAIL("step %d still gives \"%s\"", step, strerror(errno));
		first = step + 1 + random_below(3);
	}
	if (is_short)
		shortage->end();
}

static uint64_t answer(struct endpoint *ep, const struct request *unused)
{
	post_recv(ep, 1, 0, sizeof(memory));
	EXPECT_SUCCESS(ep->recv_cq, 1);
	post_op(ep, IBV_WR_SEND, 2, 0, sizeof(memory));
	EXPECT_SUCCESS(ep->send_cq, 2);
	return 0;
}

/* The first message has to map the peer's queues and region. It goes on when it can. */
static void exchange(struct endpoint *ep, const struct shortage *shortage, uint64_t seed)
{
	fill_pattern(memory, sizeof(memory), seed);
	remote_start(ep, answer, NULL);
	shortage->begin();
	post_recv(ep, 1, 0, sizeof(memory));
	post_op(ep, IBV_WR_SEND, 2, 0, sizeof(memory));
	sleep_ms(1);
	shortage->end();
	EXPECT_SUCCESS(ep->send_cq, 2);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	remote_result(ep);
}

static void tear_down(struct endpoint *ep)
{
	rdma_destroy_event_channel(cm_channel);
	CHECK_OK(ibv_destroy_srq(srq));
	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
	CHECK_OK(ibv_destroy_cq(ep->recv_cq));
	CHECK_OK(ibv_destroy_cq(ep->send_cq));
	CHECK_OK(ibv_destroy_comp_channel(ep->channel));
	CHECK_OK(ibv_dealloc_pd(ep->pd));
	CHECK_OK(ibv_close_device(ep->context));
}

static void run_rounds(const struct shortage *shortage, long rounds)
{
	struct endpoint *first = with_remote(OPTIONS());
	struct peer *remote = first->peer;
	struct usage before;
	long failures = 0;

	remote_address = first->remote;
	endpoint_close(first);
	device = MUST(ibv_get_device_list(NULL))[0];
	/* librdmacm looks for devices once, and the preload keeps its socket. */
	rdma_destroy_event_channel(MUST(rdma_create_event_channel()));
	before = usage_of(getpid());
	for (long round = 0; round < rounds || !failures; round++) {
		struct endpoint ep = { .options = *OPTIONS(), .remote = remote_address,
				       .buffer = { memory, sizeof(memory) } };

		note("round %ld", round);
		set_up(&ep, shortage, &failures);
		remote_connect(&ep, remote);
		exchange(&ep, shortage, round);
		shortage->begin();
		tear_down(&ep);
		shortage->end();
		CHECK_PATTERN(memory, sizeof(memory), round);
	}
	CHECK_EQ(usage_of(getpid()).descriptors, before.descriptors);
}

TEST(descriptors)
{
	run_rounds(&(struct shortage){ take_descriptors, free_descriptors, EMFILE },
		   test_rounds(25));
}

TEST(the_services_descriptors)
{
	run_rounds(&(struct shortage){ take_the_services_descriptors,
				       free_the_services_descriptors, ENFILE },
		   test_rounds(25));
}

/* The limit would also keep the stack from growing. */
static void __attribute__((noinline)) grow_the_stack(void)
{
	char room[512 * KIB];

	explicit_bzero(room, sizeof(room));
}

TEST(memory, mapped, packets)
{
	/* A thread's arena has 64 MiB more, which take long to use up. */
	mallopt(M_ARENA_MAX, 1);
	grow_the_stack();
	run_rounds(&(struct shortage){ take_memory, free_memory, ENOMEM }, test_rounds(25));
}

TEST(mappings, once)
{
	FILE *file = MUST(fopen("/proc/sys/vm/max_map_count", "r"));

	CHECK_EQ(fscanf(file, "%zu", &max_mappings), 1);
	if (max_mappings > 2 * MIB)
		skip("vm.max_map_count is too large to reach");
	comb = mmap(NULL, max_mappings * 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(comb != MAP_FAILED);
	run_rounds(&(struct shortage){ take_mappings, free_mappings, ENOMEM }, test_rounds(6));
}

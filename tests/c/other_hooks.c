/* Programs in which another library hooks libc too: loading/interposer.c. */
#include <dirent.h>
#include <fcntl.h>
#include <sys/socket.h>

#include "loading/interposer.h"
#include "support/pages.h"
#include "support/remote.h"

MODES(beside_other_hooks);

#define SIZE (16 * PAGE)

static const int advice_that_differs[] = { MADV_DONTNEED, MADV_FREE, MADV_DONTFORK, MADV_DOFORK };

/* Not static: the compiler takes it that libc cannot call back into this file. */
__thread struct hooked_call last;
__thread int calls;

static void record(const struct hooked_call *call)
{
	last = *call;
	calls++;
}

#define CHECK_SEEN(function, ...)                     \
	do {                                          \
		calls = 0;                            \
		(void)!function(__VA_ARGS__);         \
		CHECK_EQ(calls, 1);                   \
		CHECK(!strcmp(last.name, #function)); \
	} while (0)

static void check_advice_is_seen(void *pages)
{
	FOR_EACH(advice, advice_that_differs) {
		CHECK_SEEN(madvise, pages, SIZE, *advice);
		CHECK_EQ(last.arguments[0], pages);
		CHECK_EQ(last.arguments[1], SIZE);
		CHECK_EQ((int)last.arguments[2], *advice);
	}
	CHECK_SEEN(madvise, pages, SIZE, MADV_NORMAL);
}

TEST(every_call_reaches_the_next_hook)
{
	uint8_t *pages = map_pattern(SIZE, 1);
	struct endpoint *ep;
	char target[64];

	CHECK_EQ(interposer_early_calls, 1);
	interposer_before = record;
	check_advice_is_seen(pages);
	ep = endpoint_open(OPTIONS());
	check_advice_is_seen(pages);
	ADOPT(ep, pages + PAGE, 2 * PAGE);
	check_advice_is_seen(pages);
	CHECK(has_vm_flag(pages + PAGE, "dc"));

	CHECK_SEEN(mprotect, pages, SIZE, PROT_READ);
	CHECK_SEEN(munmap, pages, SIZE);
	CHECK_SEEN(mlockall, 0);
	CHECK_SEEN(write, -1, "", 0);
	CHECK_SEEN(socket, AF_UNIX, SOCK_DGRAM, 0);
	CHECK_SEEN(open, "/dev/infiniband/uverbs0", O_RDONLY);
	CHECK_SEEN(access, "/sys/class/infiniband", F_OK);
	CHECK_SEEN(opendir, "/sys/class/infiniband");
	CHECK_SEEN(readlink, "/proc/self", target, sizeof(target));
	CHECK_SEEN(realpath, "/", NULL);
}

struct ibv_mr *cached;

static void evict(const struct hooked_call *call)
{
	struct ibv_mr *mr = cached;

	cached = NULL;
	if (mr)
		CHECK_OK(ibv_dereg_mr(mr));
}

TEST(a_hook_on_madvise_can_deregister)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	for (int after = 0; after < 2; after++) {
		interposer_before = after ? NULL : evict;
		interposer_after = after ? evict : NULL;
		FOR_EACH(advice, advice_that_differs) {
			uint8_t *pages = map_pattern(SIZE, 1);

			note("advice %d, after %d", *advice, after);
			cached = ADOPT(ep, pages, SIZE);
			CHECK_OK(madvise(pages, SIZE, *advice));
			CHECK(!cached && !is_adopted(pages));
			CHECK_EQ(has_vm_flag(pages, "dc"), *advice == MADV_DONTFORK);
			if (*advice == MADV_DONTNEED)
				CHECK_FILLED(pages, SIZE, 0);
		}
	}
}

/* As a registration cache does. */
TEST(a_hook_on_munmap_can_deregister)
{
	struct endpoint *ep = endpoint_open(OPTIONS());

	for (int after = 0; after < 2; after++) {
		uint8_t *pages = map_pattern(SIZE, 1);
		long before = segment_bytes();

		cached = ADOPT(ep, pages, SIZE);
		interposer_before = after ? NULL : evict;
		interposer_after = after ? evict : NULL;
		CHECK_OK(munmap(pages, SIZE));
		interposer_before = interposer_after = NULL;
		CHECK(!cached);
		CHECK_LE(segment_bytes() - before, SIZE / 2);
	}
}

__thread int allocations;

static void count_allocation(void)
{
	allocations++;
}

/* Between them, these allocate and free under most of the device's locks. */
static void use_many_verbs(struct endpoint *ep, void *pages)
{
	struct endpoint other = *ep;

	CHECK_OK(ibv_dereg_mr(MUST(register_memory(ep, pages, SIZE))));
	CHECK_OK(ibv_dealloc_mw(MUST(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1))));
	CHECK_OK(ibv_destroy_cq(create_cq(ep, 16)));
	other.qp = create_qp(ep);
	bring_up(&other);
	CHECK_OK(ibv_destroy_qp(other.qp));
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, KIB);
	EXPECT_SUCCESS(ep->send_cq, 1);
}

/* So no hook inside the allocator can call a verb under one of the device's locks. */
TEST(verbs_do_not_enter_the_programs_allocator)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *pages = map_pattern(SIZE, 1);

	/* The first use of thread-local storage allocates. */
	use_many_verbs(ep, pages);
	interposer_in_allocator = count_allocation;
	use_many_verbs(ep, pages);
	CHECK_EQ(allocations, 0);
	CHECK_OK(fclose(MUST(fopen("/dev/null", "r"))));
	CHECK_GE(allocations, 1);
}

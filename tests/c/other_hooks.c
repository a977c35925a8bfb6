/* Programs in which another library hooks libc too: loading/interposer.c. */
#include <dirent.h>
#include <fcntl.h>
#include <sys/socket.h>

#include "loading/interposer.h"
#include "support/pages.h"
#include "support/remote.h"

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

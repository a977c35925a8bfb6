/* Adopted pages behave as the program's own when it unmaps, moves, drops or forks them. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "support/pages.h"
#include "support/remote.h"

MODES(mapped);

#define SIZE (64 * KIB)

static struct ibv_mr *adopt_pattern(struct endpoint *ep, uint64_t seed)
{
	return ADOPT(ep, map_pattern(SIZE, seed), SIZE);
}

static void give_back_parts_of_an_arena(int flags)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_mr *regions[100];
	size_t size = ARRAY_SIZE(regions) * 2 * SIZE;
	uint8_t *arena = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);

	fill_pattern(arena, size, 1);
	FOR_EACH(mr, regions)
		*mr = ADOPT(ep, arena + (mr - regions) * 2 * SIZE + PAGE, SIZE);
	FOR_EACH(mr, regions)
		CHECK_OK(ibv_dereg_mr(*mr));
	CHECK_EQ(count_mappings(arena, size), 1);
	CHECK_PATTERN(arena, size, 1);
}

TEST(giving_back_leaves_no_mappings)
{
	give_back_parts_of_an_arena(MAP_PRIVATE | MAP_ANONYMOUS);
}

/* jemalloc maps its arenas so. */
TEST(giving_back_leaves_no_mappings_in_unreserved_memory)
{
	give_back_parts_of_an_arena(MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
}

TEST(overlapping_regions_outlive_each_other)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(2 * SIZE, 1);
	struct ibv_mr *first = ADOPT(ep, memory, SIZE);
	struct ibv_mr *inside = register_memory(ep, memory + PAGE, 2 * PAGE);
	struct ibv_mr *across = register_memory(ep, memory + SIZE / 2, SIZE);

	CHECK_CARRIES_DATA(ep, first);
	CHECK_CARRIES_DATA(ep, inside);
	CHECK_CARRIES_DATA(ep, across);
	CHECK_OK(ibv_dereg_mr(first));
	CHECK_CARRIES_DATA(ep, inside);
	CHECK_CARRIES_DATA(ep, across);
	CHECK_OK(ibv_dereg_mr(inside));
	CHECK_CARRIES_DATA(ep, across);
	CHECK_OK(ibv_dereg_mr(across));
	CHECK_EQ(count_adopted(memory, 2 * SIZE), 0);
}

/* Returns a region that is still registered, though its address now has another owner. */
static struct ibv_mr *stale_region(struct endpoint *ep, uint64_t new_seed)
{
	struct ibv_mr *mr = adopt_pattern(ep, 1);

	fill_pattern(map_pages(mr->addr, SIZE), SIZE, new_seed);
	return mr;
}

TEST(next_owner_survives_deregistration)
{
	struct ibv_mr *stale = stale_region(endpoint_open(OPTIONS()), 2);
	uint8_t *memory = stale->addr;

	CHECK_OK(ibv_dereg_mr(stale));
	CHECK_PATTERN(memory, SIZE, 2);
}

TEST(next_owner_survives_fork)
{
	struct ibv_mr *stale = stale_region(endpoint_open(OPTIONS()), 2);

	peer_fork();
	CHECK_PATTERN(stale->addr, SIZE, 2);
}

TEST(next_owner_can_drop_its_pages)
{
	struct ibv_mr *stale = stale_region(endpoint_open(OPTIONS()), 2);

	CHECK_OK(madvise(stale->addr, SIZE, MADV_DONTNEED));
	CHECK_FILLED(stale->addr, SIZE, 0);
}

TEST(next_owner_can_register)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *stale = stale_region(ep, 2);
	struct ibv_mr *fresh = register_memory(ep, stale->addr, SIZE);

	CHECK_PATTERN(fresh->addr, SIZE, 2);
	CHECK_CARRIES_DATA(ep, fresh);
	CHECK_OK(ibv_dereg_mr(stale));
	CHECK_CARRIES_DATA(ep, fresh);
}

TEST(partly_unmapped_region_keeps_the_rest)
{
	struct ibv_mr *mr = adopt_pattern(endpoint_open(OPTIONS()), 1);
	uint8_t *memory = mr->addr;

	CHECK_OK(munmap(memory + SIZE / 2, SIZE / 2));
	fill_pattern(map_pages(memory + SIZE - PAGE, PAGE), PAGE, 2);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_PATTERN(memory, SIZE / 2, 1);
	CHECK_EQ(count_mappings(memory + SIZE / 2, PAGE), 0);
	CHECK_PATTERN(memory + SIZE - PAGE, PAGE, 2);
}

/* What realloc does to a large block. */
static uint8_t *move_and_grow(void *memory, size_t size)
{
	void *place = map_pages(NULL, size);

	CHECK(mremap(memory, SIZE, size, MREMAP_MAYMOVE | MREMAP_FIXED, place) == place);
	return place;
}

TEST(growing_does_not_reach_a_neighbour)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_mr *regions[] = { adopt_pattern(ep, 1), adopt_pattern(ep, 1),
				     adopt_pattern(ep, 1) };
	size_t size = 16 * SIZE;

	FOR_EACH(mr, regions) {
		uint8_t *grown = move_and_grow((*mr)->addr, size);

		CHECK_PATTERN(grown, SIZE, 1);
		CHECK_FILLED(grown + SIZE, size - SIZE, 0);
		memset(grown, 2, size);
	}
}

TEST(moved_pages_outlive_their_region)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_mr *mr = adopt_pattern(ep, 1);
	uint8_t *moved = move_and_grow(mr->addr, 2 * SIZE);

	fill_pattern(moved, 2 * SIZE, 2);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_PATTERN(moved, 2 * SIZE, 2);
	CHECK_OK(ibv_dereg_mr(adopt_pattern(ep, 3)));
	CHECK_PATTERN(moved, 2 * SIZE, 2);
}

static uint8_t *grow(uint8_t *memory, size_t size)
{
	uint8_t *grown = mremap(memory, size, 2 * size, MREMAP_MAYMOVE);

	CHECK(grown != MAP_FAILED);
	CHECK_PATTERN(grown, size, 1);
	CHECK_FILLED(grown + size, size, 0);
	return grown;
}

TEST(a_partly_adopted_mapping_can_grow)
{
	struct endpoint *ep = with_remote(OPTIONS());

	for (size_t part = 0; part < 3; part++) {
		uint8_t *memory = map_pattern(3 * SIZE, 1), *grown;
		struct ibv_mr *mr = ADOPT(ep, memory + part * SIZE, SIZE);

		note("part %zu", part);
		grown = grow(memory, 3 * SIZE);
		CHECK_REACHES(ep, (uintptr_t)mr->addr, mr->rkey, grown + part * SIZE, SIZE);
		CHECK_OK(ibv_dereg_mr(mr));
		fill_pattern(grown, 6 * SIZE, 1);
		grow(grown, 6 * SIZE);
	}
}

TEST(neighbours_leave_one_mapping_in_any_order)
{
	NEED_PAUSES();
	static const int orders[][3] = { { 0, 1, 2 }, { 1, 0, 2 }, { 1, 2, 0 }, { 2, 1, 0 }, { 0, 2, 1 } };
	struct endpoint *ep = endpoint_open(OPTIONS());

	start_idle_thread();
	FOR_EACH(order, orders) {
		uint8_t *memory = map_pattern(5 * SIZE, 1);
		struct ibv_mr *regions[3];

		FOR_EACH(mr, regions)
			*mr = ADOPT(ep, memory + (1 + mr - regions) * SIZE, SIZE);
		FOR_EACH(index, *order)
			CHECK_OK(ibv_dereg_mr(regions[*index]));
		WAIT_UNTIL(count_mappings(memory, 5 * SIZE) == 1);
		grow(memory, 5 * SIZE);
	}
}

TEST(what_grows_back_is_zero)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = adopt_pattern(ep, 1);
	uint8_t *memory = mr->addr;

	CHECK(mremap(memory, SIZE, PAGE, 0) == memory);
	memory = mremap(memory, PAGE, SIZE, MREMAP_MAYMOVE);
	CHECK(memory != MAP_FAILED);
	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, (uintptr_t)mr->addr, mr->rkey, SIZE, 2);
	CHECK_PATTERN(memory, PAGE, 2);
	CHECK_FILLED(memory + PAGE, SIZE - PAGE, 0);
}

TEST(churn_leaves_nothing_behind_with_fork_init)
{
	NEED_PAUSES();
	struct endpoint *ep;
	struct ibv_mr *regions[50];
	size_t size = 4 * PAGE * ARRAY_SIZE(regions);
	uint8_t *memory = map_pattern(size, 1);
	long before;

	CHECK_OK(ibv_fork_init());
	ep = endpoint_open(OPTIONS());
	/* Pages at the very edge may merge with the mapping next door instead. */
	CHECK_OK(ibv_dereg_mr(ADOPT(ep, memory + PAGE + 16, PAGE)));
	before = segment_bytes();
	FOR_EACH(mr, regions)
		*mr = ADOPT(ep, memory + (mr - regions) * 4 * PAGE + PAGE + 16, PAGE);
	start_idle_thread();
	FOR_EACH(mr, regions)
		CHECK_OK(ibv_dereg_mr(*mr));
	WAIT_UNTIL(count_mappings(memory, size) == 1);
	CHECK_LE(segment_bytes() - before, size / 4);
	CHECK_PATTERN(memory, size, 1);
}

TEST(a_small_region_does_not_keep_a_large_ones_pages)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(MIB, 1);
	struct ibv_mr *large = ADOPT(ep, memory, MIB), *small = ADOPT(ep, memory + SIZE, 100);

	CHECK_OK(ibv_dereg_mr(large));
	CHECK(!is_adopted(memory) && !is_adopted(memory + SIZE + PAGE));
	CHECK_PATTERN(memory, MIB, 1);
	remote_call(ep, forbid_copies, NULL);
	CHECK_CARRIES_DATA(ep, small);
}

static void *keep_allocating(void *blocks)
{
	for (;;) {
		free(((void **)blocks)[0]);
		((void **)blocks)[0] = memset(MUST(malloc(2000)), 1, 2000);
	}
	return NULL;
}

/* In a child, libc resets streams and arenas before any fork handler has run. */
TEST(fork_finds_the_heap_around_a_small_region)
{
	struct endpoint *ep = with_remote(OPTIONS());
	void *blocks[1], *memory;
	struct ibv_mr *mr;
	pthread_t thread;
	FILE *stream;

	do {
		stream = MUST(fopen("/dev/null", "w"));
		memory = MUST(calloc(1, 600));
	} while ((uintptr_t)stream / PAGE != (uintptr_t)memory / PAGE);
	blocks[0] = MUST(malloc(2000));
	mr = ADOPT(ep, memory, 600);
	CHECK(is_adopted(stream));
	CHECK_OK(pthread_create(&thread, NULL, keep_allocating, blocks));
	for (int round = 0, status; round < 20; round++) {
		pid_t child = fork_bound();

		if (!child)
			_exit(fclose(stream) || !memset(MUST(malloc(2000)), 2, 2000));
		CHECK_EQ(waitpid(child, &status, 0), child);
		CHECK_OK(status);
		CHECK_CARRIES_DATA(ep, mr);
	}
	_exit(0);
}

TEST(dropped_pages_read_as_zero)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = memset(map_pages(NULL, 2 * SIZE), 1, 2 * SIZE);
	struct ibv_mr *mr = ADOPT(ep, memory, SIZE);

	/* Half of the range is adopted and half is not. */
	CHECK_OK(madvise(memory + SIZE / 2, SIZE, MADV_DONTNEED));
	CHECK_FILLED(memory, SIZE / 2, 1);
	CHECK_FILLED(memory + SIZE / 2, SIZE, 0);
	CHECK_FILLED(memory + SIZE / 2 + SIZE, SIZE / 2, 1);
	CHECK_CARRIES_DATA(ep, mr);
}

/* jemalloc drops freed pages, and then trusts them to be zero. */
TEST(jemalloc_calloc_is_zero, elsewhere)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	int reused = 0;

	if (!dlsym(RTLD_DEFAULT, "mallctl"))
		skip("jemalloc is not installed");
	for (int i = 1; i <= 8; i++) {
		uint8_t *block = memset(MUST(malloc(MIB)), i, MIB);

		ADOPT(ep, block, MIB);
		free(block);
		block = MUST(calloc(1, MIB));
		CHECK_FILLED(block, MIB, 0);
		reused += count_adopted(block, MIB);
	}
	CHECK_GE(reused, 1);
}

TEST(forked_child_gets_a_snapshot)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = adopt_pattern(ep, 1);
	struct peer *other = peer_fork();

	if (other->is_child) {
		fill_pattern(mr->addr, SIZE, 2);
		peer_sync(other);
		peer_sync(other);
		CHECK_PATTERN(mr->addr, SIZE, 2);
		CHECK_CARRIES_DATA(ep, mr);
	} else {
		peer_sync(other);
		CHECK_PATTERN(mr->addr, SIZE, 1);
		fill_pattern(mr->addr, SIZE, 3);
		peer_sync(other);
	}
}

static uint8_t *seen_by_handlers;

static void write_before_fork(void)
{
	fill_pattern(seen_by_handlers, SIZE, 2);
}

static void read_and_write_in_child(void)
{
	CHECK_PATTERN(seen_by_handlers, SIZE, 2);
	fill_pattern(seen_by_handlers, SIZE, 3);
}

/* Handlers that are older than the device's run last before a fork, and first in the child. */
TEST(earlier_fork_handlers_can_use_the_pages)
{
	CHECK_OK(pthread_atfork(write_before_fork, NULL, read_and_write_in_child));
	seen_by_handlers = adopt_pattern(endpoint_open(OPTIONS()), 1)->addr;
	CHECK_PATTERN(seen_by_handlers, SIZE, peer_fork()->is_child ? 2 : 3);
}

/* A bare clone runs no atfork handlers. Its child may crash, but must not write to the parent. */
TEST(bare_clone_cannot_write_to_its_parent)
{
	struct ibv_mr *mr = adopt_pattern(endpoint_open(OPTIONS()), 1);
	pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);

	if (!child) {
		signal(SIGSEGV, _exit);
		memset(mr->addr, 2, SIZE);
		_exit(0);
	}
	CHECK_EQ(waitpid(child, NULL, 0), child);
	CHECK_PATTERN(mr->addr, SIZE, 1);
}

static void check_kept_from_child(void *memory)
{
	if (!peer_fork()->is_child)
		CHECK_EQ(count_mappings(memory, SIZE), 0);
}

TEST(own_dontfork_is_honoured)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);

	CHECK_OK(madvise(memory, SIZE, MADV_DONTFORK));
	ADOPT(ep, memory, SIZE);
	check_kept_from_child(memory);
}

TEST(fork_init_is_honoured)
{
	CHECK_OK(ibv_fork_init());
	check_kept_from_child(adopt_pattern(endpoint_open(OPTIONS()), 1)->addr);
}

TEST(own_flags_are_restored)
{
	static const struct {
		int advice;
		const char *name;
	} flags[] = { { MADV_DONTFORK, "dc" }, { MADV_DONTDUMP, "dd" }, { MADV_WIPEONFORK, "wf" } };
	struct endpoint *ep = endpoint_open(OPTIONS());

	FOR_EACH(set, flags) {
		uint8_t *memory = map_pattern(SIZE, 1);

		note("with %s", set->name);
		CHECK_OK(madvise(memory, SIZE, set->advice));
		CHECK_OK(ibv_dereg_mr(register_memory(ep, memory, SIZE)));
		FOR_EACH(flag, flags)
			CHECK_EQ(has_vm_flag(memory, flag->name), flag == set);
	}
}

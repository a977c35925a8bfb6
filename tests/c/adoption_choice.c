/* Which memory is adopted, and that the rest carries data all the same. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include "support/pages.h"
#include "support/remote.h"

MODES(mapped);

#define SIZE (64 * KIB)
#define MAX_ADOPTIONS 1024

static void check_left_alone(struct endpoint *ep, void *memory)
{
	struct ibv_mr *mr = register_memory(ep, memory, SIZE);

	CHECK_EQ(count_adopted(memory, SIZE), 0);
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_dereg_mr(mr));
}

TEST(heap_is_adopted_and_given_back)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = MUST(aligned_alloc(PAGE, SIZE));
	struct ibv_mr *mr;

	fill_pattern(memory, SIZE, 1);
	mr = ADOPT(ep, memory, SIZE);
	CHECK_PATTERN(memory, SIZE, 1);
	remote_call(ep, forbid_copies, NULL);
	CHECK_CARRIES_DATA(ep, mr);

	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, (uintptr_t)memory, mr->rkey, SIZE, 2);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_EQ(count_adopted(memory, SIZE), 0);
	CHECK_PATTERN(memory, SIZE, 2);
}

/* Run wherever the surroundings must rule adoption out. */
TEST(nothing_is_adopted, elsewhere)
{
	check_left_alone(with_remote(OPTIONS()), map_pattern(SIZE, 1));
}

TEST(partial_pages_are_adopted_whole)
{
	struct endpoint *ep = with_remote(OPTIONS(.size = 4 * PAGE, .misalign = 100));
	uint8_t *data = ep->buffer.data;

	CHECK(is_adopted(data) && is_adopted(data + 4 * PAGE - 1));
	CHECK(!is_adopted(data - PAGE) && !is_adopted(data + 5 * PAGE - 1));
	remote_call(ep, forbid_copies, NULL);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
	CHECK_GUARDS(&ep->buffer);
}

static void register_own_frame(void)
{
	uint8_t frame[SIZE];

	memset(frame, 1, SIZE);
	check_left_alone(with_remote(OPTIONS()), frame);
}

TEST(stack_is_left_alone)
{
	register_own_frame();
}

/* Unlike the main stack, this one is ordinary anonymous memory. */
TEST(coroutine_stack_is_left_alone)
{
	ucontext_t caller, coroutine;

	CHECK_OK(getcontext(&coroutine));
	coroutine.uc_stack = (stack_t){ .ss_sp = map_pages(NULL, MIB), .ss_size = MIB };
	coroutine.uc_link = &caller;
	makecontext(&coroutine, register_own_frame, 0);
	CHECK_OK(swapcontext(&caller, &coroutine));
}

TEST(locked_pages_are_left_alone)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);

	CHECK_OK(mlock(memory, SIZE));
	check_left_alone(ep, memory);
	CHECK(has_vm_flag(memory, "lo"));
}

TEST(private_file_mapping_is_left_alone)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int file = open("file", O_RDWR | O_CREAT, 0600);
	uint8_t *memory;

	CHECK_EQ(write(file, map_pattern(SIZE, 1), SIZE), SIZE);
	memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
	check_left_alone(ep, memory);

	/* Dropping the private copies shows the file again. */
	CHECK_OK(madvise(memory, SIZE, MADV_DONTNEED));
	CHECK_PATTERN(memory, SIZE, 1);
}

TEST(shared_anonymous_memory_stays_shared)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE,
			       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	uint8_t *alias = mremap(memory, 0, SIZE, MREMAP_MAYMOVE);

	CHECK(alias != MAP_FAILED);
	check_left_alone(ep, memory);
	CHECK_OK(memcmp(memory, alias, SIZE));
}

TEST(read_only_pages_stay_read_only)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_mr *mr;

	CHECK_OK(mprotect(memory, SIZE, PROT_READ));
	mr = MUST(ibv_reg_mr(ep->pd, memory, SIZE, IBV_ACCESS_REMOTE_READ));
	CHECK(!has_vm_flag(memory, "wr"));
	REMOTE_DOES(ep, IBV_WR_RDMA_READ, (uintptr_t)memory, mr->rkey, SIZE, 1);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK(!has_vm_flag(memory, "wr"));
	CHECK_PATTERN(memory, SIZE, 1);
}

TEST(nothing_is_adopted_beside_aio)
{
	struct endpoint *ep = with_remote(OPTIONS());
	aio_context_t aio = 0;

	if (syscall(SYS_io_setup, 1, &aio))
		skip("the kernel refuses AIO");
	check_left_alone(ep, map_pattern(SIZE, 1));
}

TEST(nothing_is_adopted_beside_io_uring)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct iovec pinned = { map_pattern(SIZE, 1), SIZE };
	int ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){});

	if (ring < 0)
		skip("the kernel refuses io_uring");
	CHECK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, ring, IORING_OFF_SQ_RING) != MAP_FAILED);
	CHECK_OK(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &pinned, 1));
	check_left_alone(ep, pinned.iov_base);
}

/* A real provider maps its doorbells from its device node. A plain file stands in for that. */
TEST(nothing_is_adopted_beside_a_real_device)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int node;

	CHECK_OK(mkdir("dev", 0700) || mkdir("dev/infiniband", 0700));
	node = open("dev/infiniband/uverbs1", O_RDWR | O_CREAT, 0600);
	CHECK(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, node, 0) != MAP_FAILED);
	check_left_alone(ep, map_pattern(SIZE, 1));
}

static void write_id_map(const char *path, unsigned int id)
{
	int map = open(path, O_WRONLY);

	CHECK_GE(dprintf(map, "%u %u 1", id, id), 0);
	close(map);
}

/* Gives this process a /dev of its own, with the node that an administrator would make. */
static void make_device_node(void)
{
	static const char *nodes[] = { "dev/null", "dev/infiniband/uverbs0" };
	unsigned int uid = getuid(), gid = getgid();

	if (unshare(CLONE_NEWUSER | CLONE_NEWNS))
		skip("the kernel refuses user namespaces");
	CHECK_GE(dprintf(open("/proc/self/setgroups", O_WRONLY | O_CLOEXEC), "deny"), 0);
	write_id_map("/proc/self/uid_map", uid);
	write_id_map("/proc/self/gid_map", gid);

	CHECK_OK(mkdir("dev", 0700) || mkdir("dev/infiniband", 0700));
	FOR_EACH(node, nodes) {
		CHECK_OK(mknod(*node, S_IFREG | 0600, 0));
		CHECK_OK(mount("/dev/null", *node, NULL, MS_BIND, NULL));
	}
	CHECK_OK(mount("dev", "/dev", NULL, MS_BIND | MS_REC, NULL));
}

TEST(nothing_is_adopted_without_the_preload)
{
	make_device_node();
	CHECK_OK(unsetenv("LD_PRELOAD"));
	CHECK_OK(execl("/proc/self/exe", "adoption_choice", "nothing_is_adopted", NULL));
}

static void ignore_event(int kind, void *event, void *argument)
{
}

/* UCX then sends the program's calls straight on to libc. */
TEST(nothing_is_adopted_when_the_hooks_are_bypassed)
{
	const int vm_unmapped = 1 << 17;
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pattern(4 * PAGE, 1);
	int (*set_handler)(int events, int priority, void *handler, void *argument);
	struct ibv_mr *mr;
	void *ucx;

	setenv("UCX_MEM_MMAP_HOOK_MODE", "reloc", 1);
	if (!(ucx = dlopen("libucs.so.0", RTLD_NOW)))
		skip("UCX is not installed");
	set_handler = MUST(dlsym(ucx, "ucm_set_event_handler"));
	CHECK_OK(set_handler(vm_unmapped, 0, ignore_event, NULL));
	mr = register_memory(ep, memory, 4 * PAGE);
	CHECK_OK(madvise(memory, 4 * PAGE, MADV_DONTNEED));
	CHECK_FILLED(memory, 4 * PAGE, 0);
	CHECK(region_is(mr, "copied: another library"));
}

TEST(adoptions_have_a_budget)
{
	struct endpoint *ep = with_remote(OPTIONS());
	size_t regions = 2 * MAX_ADOPTIONS, size = regions * 2 * PAGE;
	uint8_t *arena = map_pages(NULL, size);
	struct ibv_mr *last = NULL;

	for (size_t i = 0; i < regions; i++)
		last = register_memory(ep, memset(arena + i * 2 * PAGE, 1, PAGE), PAGE);
	CHECK_GE(count_adopted(arena, size), MAX_ADOPTIONS / 2);
	CHECK_LE(count_adopted(arena, size), MAX_ADOPTIONS);
	CHECK_CARRIES_DATA(ep, last);
}

/* Growing or writing a file past the limit would raise SIGXFSZ. */
TEST(file_size_limit_is_respected)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_mr *mr;

	CHECK_OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ SIZE / 2, SIZE / 2 }));
	mr = register_memory(ep, memory, SIZE);
	CHECK_PATTERN(memory, SIZE, 1);
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_dereg_mr(mr));
}

TEST(untouched_pages_cost_nothing)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	/* The one touch may bring a huge page, which is a table's worth of pages. */
	size_t size = 256 * MIB, few = size / PAGE / 16 + PAGE / 8;
	uint8_t *memory = map_pages(NULL, size), *touched = memory + size / 2;
	struct ibv_mr *mr;

	fill_pattern(touched, PAGE, 1);
	mr = ADOPT(ep, memory, size);
	CHECK_LE(resident_pages(memory, size), few);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_LE(resident_pages(memory, size), few);
	CHECK_PATTERN(touched, PAGE, 1);
	CHECK_FILLED(memory, PAGE, 0);
}

/* Each shares its first and its last page with another. */
TEST(small_neighbours_are_all_mapped)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_mr *regions[16];

	for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
		regions[i] = register_memory(ep, memory + i * 7 % ARRAY_SIZE(regions) * 3000, 3000);
	remote_call(ep, forbid_copies, NULL);
	FOR_EACH(mr, regions) {
		CHECK_CARRIES_DATA(ep, *mr);
		CHECK_OK(ibv_dereg_mr(*mr));
	}
	CHECK_EQ(count_adopted(memory, SIZE), 0);
}

static long peak_resident_kib(void)
{
	struct rusage usage;

	CHECK_OK(getrusage(RUSAGE_SELF, &usage));
	return usage.ru_maxrss;
}

TEST(a_swap_needs_no_second_copy)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	size_t size = 96 * MIB;
	uint8_t *memory = memset(map_pages(NULL, size), 1, size);
	long before = peak_resident_kib();
	struct ibv_mr *mr = ADOPT(ep, memory, size);

	CHECK_EQ(count_adopted(memory, size), 1);
	CHECK(is_adopted(memory) && is_adopted(memory + size - 1));
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_FILLED(memory, size, 1);
	CHECK_LE(peak_resident_kib() - before, 16 * KIB);
}

TEST(what_is_hardly_used_is_left_alone, once)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = register_memory(ep, map_pattern(SIZE, 1), SIZE);

	CHECK_CARRIES_DATA(ep, mr);
	sleep_ms(QUIET_MS);
	CHECK(!is_adopted(mr->addr));
	CHECK(region_is(mr, "copied: it has not been copied enough"));
}

static void heat(struct endpoint *ep, struct ibv_mr *mr, uint8_t *address)
{
	WAIT_UNTIL((CHECK_REACHES(ep, (uintptr_t)address, mr->rkey, address, SIZE),
		    is_adopted(address) && is_adopted(address + SIZE - 1)));
}

TEST(what_is_used_is_adopted_under_threads, once)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = MUST(malloc(SIZE));
	struct ibv_mr *mr;

	start_idle_thread();
	mr = register_memory(ep, memory, SIZE);
	heat(ep, mr, memory);
	WAIT_UNTIL(region_is(mr, "mapped: its pages were adopted"));
	remote_call(ep, forbid_copies, NULL);
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_dereg_mr(mr));
	WAIT_UNTIL(!count_adopted(memory, SIZE));
}

TEST(only_the_hot_parts_of_a_huge_region_are_adopted, once)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());
	size_t size = 4096 * MIB;
	uint8_t *memory = map_pages(NULL, size);
	struct ibv_mr *mr = register_memory(ep, memory, size);

	heat(ep, mr, memory + size / 4);
	heat(ep, mr, memory + size / 4 * 3);
	CHECK_EQ(count_adopted(memory, size), 2);
	CHECK(!is_adopted(memory) && !is_adopted(memory + size / 2));
	CHECK_LE(resident_pages(memory, size), 16 * MIB / PAGE);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_EQ(count_mappings(memory, size), 1);
}

TEST(a_window_follows_its_regions_adoption, once)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(2 * SIZE, 1);
	struct ibv_mr *mr = MUST(ibv_reg_mr(ep->pd, memory, 2 * SIZE,
					    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
	struct ibv_mw *mw = MUST(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = { mr, (uintptr_t)memory + SIZE, SIZE, ACCESS_REMOTE },
	};

	CHECK_OK(ibv_bind_mw(ep->qp, mw, &bind));
	EXPECT_SUCCESS(ep->send_cq, 0);
	heat(ep, &(struct ibv_mr){ .rkey = mw->rkey }, memory + SIZE);
	WAIT_UNTIL(region_is(mr, "mapped"));
	remote_call(ep, forbid_copies, NULL);
	CHECK_REACHES(ep, (uintptr_t)memory + SIZE, mw->rkey, memory + SIZE, SIZE);
}

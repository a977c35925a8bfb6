/* A region's pages go on serving when the program unmaps or protects them, as pinned pages do. */
#include <fcntl.h>
#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "support/bystanders.h"
#include "support/remote.h"

MODES(each_mode, virtio);

#define SIZE (64 * KIB)
#define NEXT_OWNER 7

TEST(registration_faults_pages_in, once, virtio)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pages(NULL, MIB);

	register_memory(ep, memory + 100, MIB - 200);
	CHECK_EQ(resident_pages(memory, MIB), MIB / PAGE);
}

static void by_munmap(uint8_t *memory, size_t size)
{
	CHECK_OK(munmap(memory, size));
}

static void by_system_call(uint8_t *memory, size_t size)
{
	CHECK_OK(syscall(SYS_munmap, memory, size));
}

static void by_mapping_over(uint8_t *memory, size_t size)
{
	map_pages(memory, size);
}

static void by_moving_over(uint8_t *memory, size_t size)
{
	CHECK(mremap(map_pages(NULL, size), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, memory) == memory);
}

static void by_moving_away(uint8_t *memory, size_t size)
{
	uint8_t *place = map_pages(NULL, size);

	CHECK(mremap(memory, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, place) == place);
	CHECK_OK(munmap(place, size));
}

static void (*const unmappings[])(uint8_t *, size_t) = {
	by_munmap, by_system_call, by_mapping_over, by_moving_over, by_moving_away,
};

/* Something else may have been mapped there already. */
static uint8_t *take_address(void *address, size_t size)
{
	void *taken = mmap(address, size, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);

	return taken == address ? memset(taken, NEXT_OWNER, size) : NULL;
}

/* The region held pattern 1. */
static void check_serves_on(struct endpoint *ep, const struct ibv_mr *mr)
{
	uint64_t addr = (uintptr_t)mr->addr;

	REMOTE_DOES(ep, IBV_WR_RDMA_READ, addr, mr->rkey, SIZE, 1);
	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, addr, mr->rkey, SIZE, 2);
	REMOTE_DOES(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, addr + SIZE - 8, mr->rkey, 8, 0);
	REMOTE_DOES(ep, IBV_WR_RDMA_READ, addr, mr->rkey, SIZE, 2);
}

TEST(unmapped_pages_serve_on_and_spare_the_next_owner)
{
	struct endpoint *ep = with_remote(OPTIONS());

	FOR_EACH(unmap, unmappings) {
		uint8_t *memory = map_pattern(SIZE, 1), *next;
		struct ibv_mr *mr = register_memory(ep, memory, SIZE);

		note("unmapping %td", unmap - unmappings);
		REMOTE_DOES(ep, IBV_WR_RDMA_READ, (uintptr_t)memory, mr->rkey, SIZE, 1);
		(*unmap)(memory, SIZE);
		if (*unmap == by_mapping_over || *unmap == by_moving_over)
			next = memset(memory, NEXT_OWNER, SIZE);
		else
			next = take_address(memory, SIZE);
		check_serves_on(ep, mr);
		CHECK_OK(ibv_dereg_mr(mr));
		if (next)
			CHECK_FILLED(next, SIZE, NEXT_OWNER);
	}
}

TEST(the_rest_of_a_region_stays_the_programs)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1), *middle = memory + 2 * PAGE;
	struct ibv_mr *regions[] = { register_memory(ep, memory, SIZE),
				     register_memory(ep, memory, SIZE) };

	CHECK_OK(munmap(middle, PAGE));
	memset(map_pages(middle, PAGE), NEXT_OWNER, PAGE);
	check_serves_on(ep, regions[0]);
	CHECK_OK(ibv_dereg_mr(regions[0]));
	REMOTE_DOES(ep, IBV_WR_RDMA_READ, (uintptr_t)memory, regions[1]->rkey, SIZE, 2);
	CHECK_PATTERN(memory, 2 * PAGE, 2);
	CHECK_FILLED(middle, PAGE, NEXT_OWNER);
	CHECK_REACHES(ep, (uintptr_t)middle + PAGE, regions[1]->rkey, middle + PAGE, PAGE);
}

TEST(a_region_follows_its_pages_through_mremap)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1), *place = map_pages(NULL, 2 * SIZE);
	struct ibv_mr *mr = register_memory(ep, memory, SIZE);

	CHECK(mremap(memory, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, place) == place);
	CHECK_REACHES(ep, (uintptr_t)memory, mr->rkey, place, SIZE);
}

TEST(a_failed_mapping_changes_nothing)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = register_memory(ep, map_pattern(SIZE, 1), SIZE);

	CHECK(mmap(mr->addr, SIZE, PROT_READ, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
	CHECK_EQ(errno, EBADF);
	CHECK(munmap(mr->addr + 1, PAGE) == -1 && errno == EINVAL);
	CHECK_PATTERN(mr->addr, SIZE, 1);
	CHECK_CARRIES_DATA(ep, mr);
}

static struct ibv_mr *register_block(struct endpoint *ep, size_t size)
{
	uint8_t *block = MUST(malloc(size));

	fill_pattern(block, SIZE, 1);
	return register_memory(ep, block, size);
}

TEST(a_freed_block_serves_on)
{
	struct endpoint *ep = with_remote(OPTIONS());

	mallopt(M_MMAP_THRESHOLD, 128 * KIB);
	for (int grows = 0; grows < 2; grows++) {
		struct ibv_mr *mr = register_block(ep, MIB);
		uint8_t *next;

		if (grows)
			CHECK_PATTERN(MUST(realloc(mr->addr, 64 * MIB)), SIZE, 1);
		else
			free(mr->addr);
		next = memset(MUST(malloc(MIB)), NEXT_OWNER, MIB);
		check_serves_on(ep, mr);
		CHECK_FILLED(next, MIB, NEXT_OWNER);
	}
}

TEST(a_detached_segment_serves_on, each_mode)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int id = shmget(IPC_PRIVATE, SIZE, 0600);
	uint8_t *memory = shmat(id, NULL, 0), *other = shmat(id, NULL, 0);
	struct ibv_mr *mr;

	CHECK_OK(shmctl(id, IPC_RMID, NULL));
	fill_pattern(memory, SIZE, 1);
	mr = register_memory(ep, memory, SIZE);
	CHECK_OK(shmdt(memory));
	check_serves_on(ep, mr);
	CHECK_PATTERN(other, SIZE, 2);
}

/* Its pages are gone before anyone can know, unless they were adopted. */
TEST(a_trimmed_heap_fails_requests_and_says_why, copied, packets)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int log = open("log", O_RDWR | O_CREAT, 0600), saved = dup(2);
	char text[1000] = "";
	struct ibv_mr *mr;
	uint8_t *volatile last, *volatile next;

	mallopt(M_MMAP_THRESHOLD, 16 * MIB);
	mallopt(M_TRIM_THRESHOLD, MIB);
	mr = register_block(ep, 4 * MIB);
	last = mr->addr + mr->length - SIZE;
	free(mr->addr);
	CHECK((uint8_t *)sbrk(0) < last);
	next = memset(MUST(malloc(4 * MIB)), NEXT_OWNER, 4 * MIB);
	/* The compiler does not know that `last` is in that block, and would drop the memset. */
	__asm__ volatile("" : : "r"(next) : "memory");
	CHECK(next <= last && last < next + 4 * MIB);
	dup2(log, 2);
	REMOTE_IS_DENIED(ep, IBV_WR_RDMA_WRITE, (uintptr_t)last, mr->rkey, SIZE, 2);
	CHECK_OK(post_wr(ep->qp, &(struct ibv_send_wr){
		.opcode = IBV_WR_SEND, .num_sge = 1,
		.sg_list = &(struct ibv_sge){ (uintptr_t)last, 8, mr->lkey } }));
	EXPECT_WC(ep->send_cq, 0, IBV_WC_LOC_PROT_ERR);
	dup2(saved, 2);
	CHECK(pread(log, text, sizeof(text) - 1, 0) > 0 && strstr(text, "has freed or unmapped"));
	CHECK_FILLED(last, SIZE, NEXT_OWNER);
}

static uint64_t receive_pattern(struct endpoint *ep, const struct request *request)
{
	post_recv(ep, 1, 0, SIZE);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	CHECK_PATTERN(ep->buffer.data, SIZE, request->seed);
	return 0;
}

TEST_EACH_API(a_waiting_send_carries_the_old_pages)
{
	struct endpoint *ep = with_remote(OPTIONS());

	FOR_EACH(unmap, unmappings) {
		struct ibv_mr *mr = register_memory(ep, map_pattern(SIZE, 1), SIZE);
		struct ibv_sge sge = { (uintptr_t)mr->addr, SIZE, mr->lkey };
		struct ibv_send_wr wr = make_wr(ep, IBV_WR_SEND, 1, &sge, 0);

		CHECK_OK(post_wr(ep->qp, &wr));
		(*unmap)(mr->addr, SIZE);
		take_address(mr->addr, SIZE);
		remote_call(ep, receive_pattern, REQUEST(.seed = 1));
		EXPECT_SUCCESS(ep->send_cq, 1);
	}
}

TEST(protected_pages_serve_on, once, mapped, packets, udp, virtio)
{
	NEED_PAUSES();
	static const int protections[] = { PROT_READ, PROT_NONE };
	struct endpoint *ep = with_remote(OPTIONS());

	start_idle_thread();
	FOR_EACH(protection, protections) {
		uint8_t *memory = map_pattern(SIZE, 1);
		struct ibv_mr *mr = register_memory(ep, memory, SIZE);

		CHECK_OK(mprotect(memory, SIZE, *protection));
		check_serves_on(ep, mr);
		CHECK_OK(ibv_dereg_mr(mr));
		CHECK(!has_vm_flag(memory, "wr"));
		CHECK_OK(mprotect(memory, SIZE, PROT_READ));
		CHECK_PATTERN(memory, SIZE, 2);
	}
}

/* Locked pages are never adopted, so they cannot have a second protection. */
TEST(protected_pages_that_cannot_be_kept_fail_requests_until_they_are_opened, each_mode)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_mr *mr;

	CHECK_OK(mlock(memory, SIZE));
	mr = register_memory(ep, memory, SIZE);
	CHECK_CARRIES_DATA(ep, mr);
	fill_pattern(memory, SIZE, 1);
	CHECK_OK(mprotect(memory, SIZE, PROT_READ));
	REMOTE_DOES(ep, IBV_WR_RDMA_READ, (uintptr_t)memory, mr->rkey, SIZE, 1);
	REMOTE_IS_DENIED(ep, IBV_WR_RDMA_WRITE, (uintptr_t)memory, mr->rkey, SIZE, 2);
	CHECK_OK(mprotect(memory, SIZE, PROT_READ | PROT_WRITE));
	CHECK_CARRIES_DATA(ep, mr);
}

/* Writes and reads back, from one peer_sync() until the next. */
static uint64_t keep_writing(struct endpoint *ep, const struct request *request)
{
	struct request next = *request;

	peer_sync(ep->peer);
	do {
		next.seed++;
		next.opcode = IBV_WR_RDMA_WRITE;
		CHECK_OK(perform(ep, &next));
		next.opcode = IBV_WR_RDMA_READ;
		CHECK_OK(perform(ep, &next));
	} while (!is_readable(ep->peer->socket, 0));
	peer_sync(ep->peer);
	return 0;
}

TEST(unmapping_under_traffic_loses_nothing)
{
	struct endpoint *ep = with_remote(OPTIONS());

	FOR_EACH(unmap, unmappings) {
		uint8_t *memory = map_pattern(SIZE, 1), *next[SIZE / PAGE];
		struct ibv_mr *mr = register_memory(ep, memory, SIZE);

		remote_start(ep, keep_writing, REQUEST(0, (uintptr_t)memory, mr->rkey, SIZE));
		peer_sync(ep->peer);
		FOR_EACH(page, next) {
			(*unmap)(memory + (page - next) * PAGE, PAGE);
			*page = take_address(memory + (page - next) * PAGE, PAGE);
			usleep(200);
		}
		peer_sync(ep->peer);
		remote_result(ep);
		FOR_EACH(page, next)
			if (*page)
				CHECK_FILLED(*page, PAGE, NEXT_OWNER);
	}
}

TEST(kept_pages_are_freed_with_their_region, once, mapped, virtio)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	size_t mappings = 0;
	long bytes = 0;

	for (int round = 0; round < 40; round++) {
		struct ibv_mr *mr = register_memory(ep, map_pattern(SIZE, 1), SIZE);

		if (round == 10) {
			mappings = count_mappings(NULL, -1);
			bytes = segment_bytes();
		}
		unmappings[round % 2](mr->addr, SIZE);
		CHECK_OK(ibv_dereg_mr(mr));
	}
	CHECK_LE(count_mappings(NULL, -1), mappings + 2);
	CHECK_LE(segment_bytes(), bytes + SIZE);
}

/* Regions beyond the plain kind: re-registered, null, in device memory, and paged on demand. */
#include "support/pages.h"
#include "support/remote.h"

MODES(each_mode);

#define SIZE (16 * KIB)
#define ON_DEMAND (ACCESS_ALL | IBV_ACCESS_ON_DEMAND)

#define CHECK_UNWRITABLE(ep, addr, rkey) \
	REMOTE_IS_DENIED(ep, IBV_WR_RDMA_WRITE, (uintptr_t)(addr), rkey, 8)

/* Runs one operation between `sge` and the start of the remote's buffer. */
static enum ibv_wc_status transfer(struct endpoint *ep, enum ibv_wr_opcode opcode,
				   struct ibv_sge sge)
{
	struct ibv_send_wr wr = make_wr(ep, opcode, 0, &sge, 0);

	CHECK_OK(post_wr(ep->qp, &wr));
	return WAIT_WC(ep->send_cq).status;
}

/* The remote's SEND of a pattern must complete on a receive for `sge`. */
static void receive_into(struct endpoint *ep, struct ibv_sge sge, uint64_t seed)
{
	CHECK_OK(post_recv_list(ep->qp, seed, &sge, 1));
	REMOTE_SENDS(ep, sge.length, seed);
	CHECK_EQ(EXPECT_SUCCESS(ep->recv_cq, seed).byte_len, sge.length);
}

/* What the remote's buffer holds, fetched into ours. */
static uint8_t *remote_bytes(struct endpoint *ep)
{
	CHECK_OK(transfer(ep, IBV_WR_RDMA_READ, buffer_sge(&ep->buffer, 0, SIZE)));
	return ep->buffer.data;
}

TEST(rereg_changes_rights)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = ep->buffer.mr;

	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
			      IBV_ACCESS_LOCAL_WRITE));
	CHECK_UNWRITABLE(ep, mr->addr, mr->rkey);
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ACCESS_ALL));
	CHECK_CARRIES_DATA(ep, mr);
}

TEST(rereg_changes_memory)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *old = map_pattern(SIZE, 1), *new = map_pattern(2 * SIZE, 2);
	struct ibv_mr *mr = register_memory(ep, old, SIZE);

	REMOTE_DOES(ep, IBV_WR_RDMA_READ, (uintptr_t)old, mr->rkey, SIZE, 1);
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, new, 2 * SIZE, 0));
	CHECK(mr->addr == new && mr->length == 2 * SIZE);
	CHECK_PATTERN(new, 2 * SIZE, 2);
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_UNWRITABLE(ep, old, mr->rkey);
	CHECK_PATTERN(old, SIZE, 1);
	CHECK_EQ(count_adopted(old, SIZE), 0);
}

TEST(rereg_changes_domain)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_pd *other = MUST(ibv_alloc_pd(ep->context));
	struct ibv_mr *mr = ep->buffer.mr;

	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0));
	CHECK_UNWRITABLE(ep, mr->addr, mr->rkey);
	CHECK_EQ(ibv_dealloc_pd(other), EBUSY);
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, ep->pd, NULL, 0, 0));
	CHECK_OK(ibv_dealloc_pd(other));
	CHECK_CARRIES_DATA(ep, mr);
}

TEST(rereg_is_checked_like_registration)
{
	static const int bad_rights[] = { ACCESS_ALL, IBV_ACCESS_REMOTE_WRITE };
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_mr *mr;

	CHECK_OK(mprotect(memory, SIZE, PROT_READ));
	mr = MUST(ibv_reg_mr(ep->pd, memory, SIZE, IBV_ACCESS_REMOTE_READ));
	FOR_EACH(access, bad_rights)
		CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, *access),
			 IBV_REREG_MR_ERR_CMD);
	CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)PAGE, PAGE, 0),
		 IBV_REREG_MR_ERR_CMD);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_PATTERN(memory, SIZE, 1);
}

static uint64_t read_zeros(struct endpoint *ep, const struct request *request)
{
	ep->remote.addr = request->addr;
	ep->remote.rkey = request->rkey;
	post_op(ep, IBV_WR_RDMA_READ, 1, 0, SIZE);
	EXPECT_SUCCESS(ep->send_cq, 1);
	CHECK_FILLED(ep->buffer.data, SIZE, 0);
	fill_pattern(ep->buffer.data, SIZE, 4);
	return 0;
}

TEST_EACH_API(null_region_gives_zeros_and_discards)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *null = MUST(ibv_alloc_null_mr(ep->pd));
	struct ibv_sge nothing = { (uintptr_t)ep->buffer.data, SIZE, null->lkey };

	receive_into(ep, nothing, 1);
	nothing.length = 8;
	receive_into(ep, nothing, 2);
	nothing.length = SIZE;
	CHECK_OK(transfer(ep, IBV_WR_RDMA_READ, nothing));
	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, nothing.addr, null->lkey, SIZE, 3);
	CHECK_OK(remote_call(ep, read_zeros, REQUEST(.addr = nothing.addr, .rkey = null->lkey)));
	CHECK_UNTOUCHED(&ep->buffer);

	CHECK_OK(transfer(ep, IBV_WR_RDMA_WRITE, nothing));
	CHECK_FILLED(remote_bytes(ep), SIZE, 0);
	CHECK_OK(ibv_dereg_mr(null));
}

static struct ibv_dm *alloc_dm(struct endpoint *ep, size_t length)
{
	return ibv_alloc_dm(ep->context, &(struct ibv_alloc_dm_attr){ .length = length });
}

TEST(device_memory_carries_data)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_dm *dm = MUST(alloc_dm(ep, 2 * SIZE));
	size_t offset = 64;
	struct ibv_mr *mr =
		MUST(ibv_reg_dm_mr(ep->pd, dm, offset, SIZE, ACCESS_ALL | IBV_ACCESS_ZERO_BASED));
	struct ibv_sge all = { 0, SIZE, mr->lkey };
	uint8_t *copy = map_pattern(SIZE, 1);

	CHECK_OK(ibv_memcpy_to_dm(dm, offset, copy, SIZE));
	REMOTE_DOES(ep, IBV_WR_RDMA_READ, 0, mr->rkey, SIZE, 1);
	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, 0, mr->rkey, SIZE, 2);
	CHECK_OK(ibv_memcpy_from_dm(copy, dm, offset, SIZE));
	CHECK_PATTERN(copy, SIZE, 2);
	CHECK_UNWRITABLE(ep, SIZE - 7, mr->rkey);

	receive_into(ep, all, 3);
	REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, (uintptr_t)ep->buffer.data, ep->buffer.mr->rkey,
		    SIZE, 4);
	CHECK_OK(transfer(ep, IBV_WR_RDMA_WRITE, all));
	CHECK_PATTERN(remote_bytes(ep), SIZE, 3);

	CHECK_EQ(ibv_free_dm(dm), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_OK(ibv_free_dm(dm));
}

TEST(device_memory_has_bounds, once)
{
	static const uint64_t offsets[] = { 96, UINT64_MAX - 3 };
	struct endpoint *ep = endpoint_open(OPTIONS());
	struct ibv_dm *dm = MUST(alloc_dm(ep, 100));

	CHECK_REFUSED(alloc_dm(ep, 0), EINVAL);
	FOR_EACH(offset, offsets) {
		CHECK_EQ(ibv_memcpy_to_dm(dm, *offset, ep->buffer.data, 8), EFAULT);
		CHECK_EQ(ibv_memcpy_from_dm(ep->buffer.data, dm, *offset, 8), EFAULT);
		CHECK_REFUSED(ibv_reg_dm_mr(ep->pd, dm, *offset, 8, IBV_ACCESS_ZERO_BASED), EINVAL);
	}
	CHECK_REFUSED(ibv_reg_dm_mr(ep->pd, dm, 0, 8, IBV_ACCESS_LOCAL_WRITE), EINVAL);
	CHECK_UNTOUCHED(&ep->buffer);
}

/* Between pages that stay, so that nothing else is mapped there while it is a hole. */
static uint8_t *make_hole(void)
{
	uint8_t *hole = map_pages(NULL, 3 * SIZE) + SIZE;

	CHECK_OK(mprotect(hole, SIZE, PROT_NONE));
	return hole;
}

static void check_follows_mappings(struct endpoint *ep, struct ibv_mr *mr, uint8_t *hole)
{
	uint64_t addr = (uintptr_t)hole;
	struct ibv_sge sge = { addr, SIZE, mr->lkey };

	for (int seed = 1; seed <= 2; seed++) {
		uint64_t *word = (uint64_t *)map_pages(hole, SIZE);

		REMOTE_DOES(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, addr, mr->rkey, 8, 5);
		CHECK_EQ(*word, 5);
		CHECK_REACHES(ep, addr, mr->rkey, hole, SIZE);
		receive_into(ep, sge, seed);
		CHECK_PATTERN(hole, SIZE, seed);
		fill_pattern(hole, SIZE, 10 + seed);
		CHECK_OK(transfer(ep, IBV_WR_RDMA_WRITE, sge));
		CHECK_PATTERN(remote_bytes(ep), SIZE, 10 + seed);
	}
}

TEST(on_demand_region_follows_mappings)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *hole = make_hole();
	struct ibv_mr *mr;

	CHECK_OK(munmap(hole, SIZE));
	mr = MUST(ibv_reg_mr(ep->pd, hole, SIZE, ON_DEMAND));
	check_follows_mappings(ep, mr, hole);
	CHECK_UNWRITABLE(ep, hole + SIZE - 7, mr->rkey);
}

TEST(implicit_region_covers_everything)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = MUST(ibv_reg_mr(ep->pd, NULL, SIZE_MAX, ON_DEMAND));
	/* valgrind does not see a peer write to it. */
	uint8_t on_stack[100] = {};

	check_follows_mappings(ep, mr, make_hole());
	CHECK_REACHES(ep, (uintptr_t)on_stack, mr->rkey, on_stack, sizeof(on_stack));
	CHECK(!ibv_reg_mr(ep->pd, NULL, SIZE_MAX, ACCESS_ALL));
}

/* A fault that cannot be served fails the request, and crashes neither process. */
TEST(on_demand_fault_fails_the_request)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
						      IBV_WR_ATOMIC_FETCH_AND_ADD };
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *hole = make_hole();
	struct ibv_mr *mr = MUST(ibv_reg_mr(ep->pd, hole, SIZE, ON_DEMAND));

	FOR_EACH(opcode, opcodes) {
		note("opcode %d", *opcode);
		REMOTE_IS_DENIED(ep, *opcode, (uintptr_t)hole, mr->rkey, 8);
	}
	FOR_EACH(opcode, opcodes) {
		note("opcode %d, from the hole", *opcode);
		CHECK_EQ(transfer(ep, *opcode, (struct ibv_sge){ (uintptr_t)hole, 8, mr->lkey }),
			 IBV_WC_LOC_PROT_ERR);
		remote_connect(ep, ep->peer);
	}
}

static int advise(struct endpoint *ep, enum ibv_advise_mr_advice advice, struct ibv_sge sge)
{
	return ibv_advise_mr(ep->pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1);
}

TEST(advice_brings_pages_in, once)
{
	const enum ibv_advise_mr_advice write = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pages(NULL, SIZE);
	struct ibv_mr *mr = MUST(ibv_reg_mr(ep->pd, memory, SIZE, ON_DEMAND));
	struct ibv_mr *read_only = MUST(ibv_reg_mr(ep->pd, memory, SIZE, IBV_ACCESS_ON_DEMAND));
	uint64_t addr = (uintptr_t)memory;
	struct ibv_sge all = { addr, SIZE, mr->lkey };

	CHECK_OK(advise(ep, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, all));
	CHECK_EQ(resident_pages(memory, SIZE), 0);
	CHECK_OK(advise(ep, write, all));
	CHECK_EQ(resident_pages(memory, SIZE), SIZE / PAGE);
	CHECK_OK(advise(ep, IBV_ADVISE_MR_ADVICE_PREFETCH, all));

	CHECK_EQ(advise(ep, write, (struct ibv_sge){ addr + 1, SIZE, mr->lkey }), EFAULT);
	CHECK_NE(advise(ep, write, (struct ibv_sge){ addr, SIZE, read_only->lkey }), 0);
	CHECK_NE(advise(ep, write, (struct ibv_sge){ addr, SIZE, ibv_inc_rkey(mr->lkey) }), 0);
	CHECK_NE(advise(ep, write, buffer_sge(&ep->buffer, 0, SIZE)), 0);
	CHECK_EQ(ibv_advise_mr(ep->pd, write, IBV_ADVISE_MR_FLAG_FLUSH << 1, &all, 1), EINVAL);
	CHECK_EQ(advise(ep, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT + 1, all), EOPNOTSUPP);
}

/* Memory windows of both types, and the ways to invalidate them. */
#include "support/remote.h"
#include "support/srq.h"

MODES(each_mode);

/* The window's place in the buffer. */
#define START (4 * KIB + 8)
#define LENGTH (12 * KIB)

#define READ_WRITE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

/* The region itself grants peers nothing. */
#define WINDOW_OPTIONS(...)                                                       \
	OPTIONS(.mr_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,         \
		.send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |   \
			    IBV_QP_EX_WITH_SEND_WITH_INV, __VA_ARGS__)

static const enum ibv_mw_type both_types[] = { IBV_MW_TYPE_1, IBV_MW_TYPE_2 };

static uint64_t window_start(const struct endpoint *ep)
{
	return (uintptr_t)ep->buffer.data + START;
}

static struct ibv_mw_bind_info usual_range(const struct endpoint *ep, unsigned int access)
{
	return (struct ibv_mw_bind_info){ ep->buffer.mr, window_start(ep), LENGTH, access };
}

static enum ibv_wc_status finish(struct endpoint *ep, enum ibv_wc_opcode opcode)
{
	struct ibv_wc wc = WAIT_WC(ep->send_cq);

	if (wc.status == IBV_WC_SUCCESS)
		CHECK_EQ(wc.opcode, opcode);
	else
		remote_connect(ep, ep->peer);
	return wc.status;
}

/* Binds in the way of the window's type. On success mw->rkey is the new key. */
static enum ibv_wc_status bind_window(struct endpoint *ep, struct ibv_mw *mw,
				      struct ibv_mw_bind_info range)
{
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_BIND_MW, 0, NULL, 0);
	uint32_t old_rkey = mw->rkey;
	enum ibv_wc_status status;

	if (mw->type == IBV_MW_TYPE_1) {
		CHECK_OK(ibv_bind_mw(ep->qp, mw,
				     &(struct ibv_mw_bind){ 0, IBV_SEND_SIGNALED, range }));
	} else {
		wr.bind_mw.mw = mw;
		wr.bind_mw.rkey = ibv_inc_rkey(old_rkey);
		wr.bind_mw.bind_info = range;
		CHECK_OK(post_wr(ep->qp, &wr));
		mw->rkey = wr.bind_mw.rkey;
	}
	status = finish(ep, IBV_WC_BIND_MW);
	if (status != IBV_WC_SUCCESS)
		mw->rkey = old_rkey;
	return status;
}

static struct ibv_mw *bound_window(struct endpoint *ep, enum ibv_mw_type type, unsigned int access)
{
	struct ibv_mw *mw = MUST(ibv_alloc_mw(ep->pd, type));

	note("type %d", type);
	CHECK_OK(bind_window(ep, mw, usual_range(ep, access)));
	return mw;
}

static enum ibv_wc_status invalidate(struct endpoint *ep, uint32_t rkey)
{
	struct ibv_send_wr wr = make_wr(ep, IBV_WR_LOCAL_INV, 0, NULL, 0);

	wr.invalidate_rkey = rkey;
	CHECK_OK(post_wr(ep->qp, &wr));
	return finish(ep, IBV_WC_LOCAL_INV);
}

#define CHECK_OPEN(ep, rkey) \
	CHECK_REACHES(ep, window_start(ep), rkey, (ep)->buffer.data + START, LENGTH)
#define CHECK_CLOSED(ep, rkey) REMOTE_IS_DENIED(ep, IBV_WR_RDMA_WRITE, window_start(ep), rkey, 1)

TEST_EACH_API(window_grants_its_range_and_rights)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	uint64_t start = window_start(ep);

	FOR_EACH(type, both_types) {
		uint32_t rkey = bound_window(ep, *type, IBV_ACCESS_REMOTE_WRITE)->rkey;

		REMOTE_DOES(ep, IBV_WR_RDMA_WRITE, start, rkey, LENGTH, *type);
		REMOTE_IS_DENIED(ep, IBV_WR_RDMA_WRITE, start - 1, rkey, 2);
		rkey = bound_window(ep, *type, IBV_ACCESS_REMOTE_WRITE)->rkey;
		REMOTE_IS_DENIED(ep, IBV_WR_RDMA_WRITE, start + LENGTH - 1, rkey, 2);
		rkey = bound_window(ep, *type, IBV_ACCESS_REMOTE_WRITE)->rkey;
		REMOTE_IS_DENIED(ep, IBV_WR_RDMA_READ, start, rkey, 8);
		CHECK_CLOSED(ep, ep->buffer.mr->rkey);
		CHECK_CLOSED(ep, MUST(ibv_alloc_mw(ep->pd, *type))->rkey);
		CHECK_ONLY_PATTERN(&ep->buffer, START, LENGTH, *type);

		rkey = bound_window(ep, *type, IBV_ACCESS_REMOTE_ATOMIC)->rkey;
		*(uint64_t *)start = 1;
		REMOTE_DOES(ep, IBV_WR_ATOMIC_FETCH_AND_ADD, start, rkey, 8, 2);
		CHECK_EQ(*(uint64_t *)start, 3);
	}
}

TEST(type_1_is_rebound_and_unbound)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	struct ibv_mw *mw = bound_window(ep, IBV_MW_TYPE_1, READ_WRITE);
	uint32_t first_rkey = mw->rkey;

	CHECK_OK(bind_window(ep, mw, usual_range(ep, READ_WRITE)));
	CHECK_NE(mw->rkey, first_rkey);
	CHECK_CLOSED(ep, first_rkey);
	CHECK_EQ(invalidate(ep, mw->rkey), IBV_WC_MW_BIND_ERR);
	CHECK_OPEN(ep, mw->rkey);

	CHECK_OK(bind_window(ep, mw, (struct ibv_mw_bind_info){}));
	CHECK_CLOSED(ep, mw->rkey);
	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
}

TEST_EACH_API(type_2_is_invalidated_before_it_is_rebound)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	struct ibv_mw *mw = bound_window(ep, IBV_MW_TYPE_2, READ_WRITE);

	CHECK_OPEN(ep, mw->rkey);
	CHECK_OK(invalidate(ep, mw->rkey));
	CHECK_CLOSED(ep, mw->rkey);
	CHECK_OK(bind_window(ep, mw, usual_range(ep, READ_WRITE)));
	CHECK_OPEN(ep, mw->rkey);
	CHECK_EQ(bind_window(ep, mw, usual_range(ep, READ_WRITE)), IBV_WC_MW_BIND_ERR);
	CHECK_EQ(invalidate(ep, ibv_inc_rkey(mw->rkey)), IBV_WC_MW_BIND_ERR);
	CHECK_EQ(invalidate(ep, ep->buffer.mr->rkey), IBV_WC_MW_BIND_ERR);
}

TEST(type_2_can_be_zero_based)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	struct ibv_mw *mw = bound_window(ep, IBV_MW_TYPE_2, READ_WRITE | IBV_ACCESS_ZERO_BASED);

	CHECK_REACHES(ep, 100, mw->rkey, ep->buffer.data + START + 100, LENGTH - 100);
	CHECK_CLOSED(ep, mw->rkey);
}

TEST_EACH_API(only_type_2_is_tied_to_its_qp)
{
	struct peer *second = remote_spawn(WINDOW_OPTIONS());
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	struct endpoint *other = endpoint_on_srq(ep, NULL);
	uint32_t rkey;

	remote_connect(other, second);
	CHECK_OPEN(other, bound_window(ep, IBV_MW_TYPE_1, READ_WRITE)->rkey);
	rkey = bound_window(ep, IBV_MW_TYPE_2, READ_WRITE)->rkey;
	CHECK_CLOSED(other, rkey);
	CHECK_EQ(invalidate(other, rkey), IBV_WC_MW_BIND_ERR);
	CHECK_OPEN(ep, rkey);
}

TEST_EACH_API(send_invalidates_the_window)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	struct ibv_mw *mw = bound_window(ep, IBV_MW_TYPE_2, READ_WRITE);
	struct ibv_wc wc;

	post_recv(ep, 1, 0, 100);
	REMOTE_DOES(ep, IBV_WR_SEND_WITH_INV, .rkey = mw->rkey, .length = 100, .seed = 1);
	wc = EXPECT_SUCCESS(ep->recv_cq, 1);
	CHECK_EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
	CHECK_EQ(wc.invalidated_rkey, mw->rkey);
	CHECK_CLOSED(ep, mw->rkey);
	CHECK_ONLY_PATTERN(&ep->buffer, 0, 100, 1);

	CHECK_OK(bind_window(ep, mw, usual_range(ep, READ_WRITE)));
	CHECK_OPEN(ep, mw->rkey);
}

/* The window closes on arrival, not when its owner gets round to polling. */
TEST(invalidation_needs_no_poll)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	struct ibv_mw *mw = bound_window(ep, IBV_MW_TYPE_2, READ_WRITE);

	post_recv(ep, 1, 0, 0);
	REMOTE_DOES(ep, IBV_WR_SEND_WITH_INV, .rkey = mw->rkey);
	CHECK_CLOSED(ep, mw->rkey);
	CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
}

TEST(send_cannot_invalidate_other_keys)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	uint32_t type_1 = bound_window(ep, IBV_MW_TYPE_1, READ_WRITE)->rkey;
	uint32_t type_2 = bound_window(ep, IBV_MW_TYPE_2, READ_WRITE)->rkey;
	const uint32_t rkeys[] = { ibv_inc_rkey(type_2), type_1, ep->buffer.mr->rkey, 0 };

	FOR_EACH(rkey, rkeys) {
		note("key %#x", *rkey);
		post_recv(ep, 1, 0, 100);
		REMOTE_GETS(IBV_WC_REM_INV_REQ_ERR, ep, IBV_WR_SEND_WITH_INV, .rkey = *rkey);
		EXPECT_WC(ep->recv_cq, 1, IBV_WC_REM_INV_REQ_ERR);
		CHECK_EQ(qp_state(ep->qp), IBV_QPS_ERR);
		remote_connect(ep, ep->peer);
	}
	CHECK_OPEN(ep, type_1);
}

TEST_EACH_API(bad_binds_fail, once)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());
	struct ibv_mr *mr = ep->buffer.mr;
	uint64_t base = (uintptr_t)mr->addr;
	const struct ibv_mw_bind_info ranges[] = {
		{ mr, base - 1, 2, READ_WRITE },
		{ mr, base + 1, mr->length, READ_WRITE },
		{ mr, base + 1, UINT64_MAX, READ_WRITE },
		{ MUST(ibv_reg_mr(ep->pd, mr->addr, 8, ACCESS_ALL)), base, 8, READ_WRITE },
		{ MUST(ibv_reg_mr(ep->pd, mr->addr, 8, IBV_ACCESS_MW_BIND)), base, 8, READ_WRITE },
	};
	struct ibv_pd *other_pd = MUST(ibv_alloc_pd(ep->context));

	FOR_EACH(type, both_types) {
		struct ibv_mw *mw = MUST(ibv_alloc_mw(ep->pd, *type));

		FOR_EACH(range, ranges) {
			note("type %d, range %td", *type, range - ranges);
			CHECK_EQ(bind_window(ep, mw, *range), IBV_WC_MW_BIND_ERR);
		}
	}
	CHECK_EQ(bind_window(ep, MUST(ibv_alloc_mw(other_pd, IBV_MW_TYPE_2)),
			     usual_range(ep, READ_WRITE)), IBV_WC_MW_BIND_ERR);
	CHECK_EQ(ibv_dealloc_pd(other_pd), EBUSY);
	CHECK_REFUSED(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_2 + 1), EINVAL);
}

TEST(bound_window_holds_its_region)
{
	struct endpoint *ep = with_remote(WINDOW_OPTIONS());

	FOR_EACH(type, both_types) {
		struct ibv_mw *mw = bound_window(ep, *type, READ_WRITE);
		uint32_t rkey = mw->rkey;

		CHECK_EQ(ibv_dereg_mr(ep->buffer.mr), EBUSY);
		CHECK_OPEN(ep, rkey);
		CHECK_OK(ibv_dealloc_mw(mw));
		CHECK_CLOSED(ep, rkey);
	}
	endpoint_close(ep);
}

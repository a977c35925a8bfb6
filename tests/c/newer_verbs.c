/* Verbs that older headers lack: atomic write, flush and ibv_alloc_buf. Needs rdma-core 64. */
#include "support/pages.h"
#include "support/remote.h"

MODES(newest_rdma_core);

#define FLUSHABLE (ACCESS_ALL | IBV_ACCESS_FLUSH_GLOBAL)
#define WRITES 20000

static struct endpoint *with_new_builders(int qp_access)
{
	extended_api = true;
	return with_remote(OPTIONS(.mr_access = FLUSHABLE, .qp_access = qp_access,
				   .send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE | IBV_QP_EX_WITH_FLUSH));
}

static struct ibv_qp_ex *start_batch(struct endpoint *ep)
{
	struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(ep->qp));

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static enum ibv_wc_status finish_batch(struct endpoint *ep, enum ibv_wc_opcode opcode)
{
	struct ibv_wc wc;

	CHECK_OK(ibv_wr_complete(ibv_qp_to_qp_ex(ep->qp)));
	wc = WAIT_WC(ep->send_cq);
	if (wc.status == IBV_WC_SUCCESS)
		CHECK_EQ(wc.opcode, opcode);
	return wc.status;
}

static uint64_t write_atomically(struct endpoint *ep, const struct request *request)
{
	ibv_wr_atomic_write(start_batch(ep), request->rkey, request->addr, &request->seed);
	return finish_batch(ep, IBV_WC_ATOMIC_WRITE);
}

/* Flushes at the level in `seed`. */
static uint64_t flush(struct endpoint *ep, const struct request *request)
{
	ibv_wr_flush(start_batch(ep), request->rkey, request->addr, request->length,
		     IBV_FLUSH_GLOBAL, request->seed);
	return finish_batch(ep, IBV_WC_FLUSH);
}

static enum ibv_wc_status attempt(struct endpoint *ep, remote_task *task, const struct ibv_mr *mr,
				  size_t offset, uint32_t length, uint64_t seed)
{
	struct request request = { .addr = (uintptr_t)mr->addr + offset, mr->rkey, length, seed };
	enum ibv_wc_status status = remote_call(ep, task, &request);

	if (status != IBV_WC_SUCCESS)
		remote_connect(ep, ep->peer);
	return status;
}

static struct ibv_mr *alias(struct endpoint *ep, int access)
{
	return ibv_reg_mr(ep->pd, ep->buffer.data, ep->buffer.size, access);
}

TEST(atomic_write_stores_one_word)
{
	struct endpoint *ep = with_new_builders(ACCESS_REMOTE);
	struct ibv_mr *mr = MUST(alias(ep, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	uint64_t value;

	fill_pattern(&value, sizeof(value), 1);
	CHECK_OK(attempt(ep, write_atomically, mr, 16, 0, value));
	CHECK_EQ(attempt(ep, write_atomically, mr, 36, 0, 0), IBV_WC_REM_INV_REQ_ERR);
	CHECK_EQ(attempt(ep, write_atomically, mr, mr->length, 0, 0), IBV_WC_REM_ACCESS_ERR);
	CHECK_EQ(attempt(ep, write_atomically, MUST(alias(ep, IBV_ACCESS_REMOTE_READ)), 0, 0, 0),
		 IBV_WC_REM_ACCESS_ERR);
	CHECK_ONLY_PATTERN(&ep->buffer, 16, sizeof(value), 1);
}

/* Each value is one byte, repeated. The last is all ones. */
static uint64_t write_many(struct endpoint *ep, const struct request *request)
{
	struct request each = *request;

	for (int left = WRITES; left--;) {
		each.seed = left ? left % UINT8_MAX * (UINT64_MAX / UINT8_MAX) : UINT64_MAX;
		CHECK_OK(write_atomically(ep, &each));
	}
	return 0;
}

TEST(atomic_write_is_never_torn)
{
	struct endpoint *ep = with_new_builders(ACCESS_REMOTE);
	uint64_t *word = (uint64_t *)ep->buffer.data, seen;

	remote_start(ep, write_many, REQUEST(.addr = (uintptr_t)word, ep->buffer.mr->rkey));
	WAIT_UNTIL((seen = __atomic_load_n(word, __ATOMIC_RELAXED)) == UINT64_MAX ||
		   seen % (UINT64_MAX / UINT8_MAX));
	CHECK_EQ(seen, UINT64_MAX);
	CHECK_OK(remote_result(ep));
}

TEST(flush_needs_its_rights_and_range)
{
	struct endpoint *ep = with_new_builders(ACCESS_REMOTE | IBV_ACCESS_FLUSH_GLOBAL);
	struct ibv_mr *mr = ep->buffer.mr;

	CHECK_OK(attempt(ep, flush, mr, 0, mr->length, IBV_FLUSH_RANGE));
	CHECK_OK(attempt(ep, flush, mr, 0, 1, IBV_FLUSH_MR));
	CHECK_EQ(attempt(ep, flush, mr, 1, mr->length, IBV_FLUSH_RANGE), IBV_WC_REM_ACCESS_ERR);
	CHECK_EQ(attempt(ep, flush, MUST(alias(ep, ACCESS_ALL)), 0, 1, IBV_FLUSH_RANGE),
		 IBV_WC_REM_ACCESS_ERR);

	ep->options.qp_access = ACCESS_REMOTE;
	remote_connect(ep, ep->peer);
	CHECK_EQ(attempt(ep, flush, mr, 0, 1, IBV_FLUSH_RANGE), IBV_WC_REM_INV_REQ_ERR);
	CHECK_REFUSED(alias(ep, FLUSHABLE | IBV_ACCESS_FLUSH_PERSISTENT), EOPNOTSUPP);
	CHECK_UNTOUCHED(&ep->buffer);
}

TEST(alloc_buf_is_mapped_despite_threads)
{
	struct endpoint *ep = with_remote(OPTIONS());
	size_t size = 3 * PAGE + 100;
	struct ibv_buf *handle;
	struct ibv_mr *mr;
	uint8_t *memory;

	start_idle_thread();
	memory = MUST(ibv_alloc_buf(ep->pd, size, &handle));
	CHECK_EQ((uintptr_t)memory % PAGE, 0);
	mr = MUST(ibv_reg_buf_mr(ep->pd, handle, memory + 1, size - 1, ACCESS_ALL));
	remote_call(ep, forbid_copies, NULL);
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_dereg_mr(mr));
	ibv_free_buf(handle);
	CHECK_EQ(count_adopted(memory, size), 0);
}

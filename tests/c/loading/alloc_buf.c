/* ibv_alloc_buf, which needs the headers and the library of rdma-core 64 or later. */
#include <sys/mman.h>

#include "support/remote.h"

#define SIZE (64 * KIB)

/* The tests turn adoption off, and the remote dies if it copies: so this is the mapped way. */
TEST(buffers_are_mapped)
{
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_buf *buf;
	uint8_t *data = MUST(ibv_alloc_buf(ep->pd, SIZE, &buf));
	struct ibv_mr *whole = MUST(ibv_reg_buf_mr(ep->pd, buf, data, SIZE, ACCESS_ALL));
	struct ibv_mr *part = MUST(ibv_reg_buf_mr(ep->pd, buf, data + 100, 5000, ACCESS_ALL));
	struct ibv_mr *plain = MUST(ibv_reg_mr(ep->pd, data, SIZE, ACCESS_ALL));

	CHECK_EQ((uintptr_t)data % sysconf(_SC_PAGESIZE), 0);
	remote_call(ep, forbid_copies, NULL);
	CHECK_CARRIES_DATA(ep, whole);
	CHECK_CARRIES_DATA(ep, part);
	CHECK_CARRIES_DATA(ep, plain);

	CHECK_OK(ibv_dereg_mr(whole));
	CHECK_OK(ibv_dereg_mr(part));
	CHECK_OK(ibv_dereg_mr(plain));
	ibv_free_buf(buf);
	/* This fails only where nothing is mapped. */
	CHECK_EQ(msync(data, SIZE, MS_ASYNC), -1);
}

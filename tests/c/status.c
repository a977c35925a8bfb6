/* Scenes for `softhca status`. Each prints numbers that the test looks for, and then stays. */
#include <fcntl.h>
#include <infiniband/softhcadv.h>
#include <sys/prctl.h>

#include "support/pages.h"
#include "support/remote.h"
#include "support/srq.h"

MODES(elsewhere);

static void __attribute__((noreturn)) stay(void)
{
	puts("ready");
	CHECK_OK(fflush(stdout));
	for (;;)
		pause();
}

static uint64_t post_three(struct endpoint *ep, const struct request *unused)
{
	for (int i = 0; i < 3; i++)
		post_recv(ep, i, 0, KIB);
	return 0;
}

/* 5,100 bytes have moved, two SENDs wait for receives, and a second QP is in INIT. */
TEST(connection)
{
	struct endpoint *ep = with_remote(OPTIONS(.depth = 16));
	struct endpoint *shared = endpoint_on_srq(ep, create_srq(ep));

	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 3000);
	post_op(ep, IBV_WR_RDMA_READ, 2, 0, 1800);
	remote_call(ep, post_three, NULL);
	for (int id = 3; id < 8; id++)
		post_op(ep, IBV_WR_SEND, id, 0, 100);
	for (int id = 1; id < 6; id++)
		EXPECT_SUCCESS(ep->send_cq, id);
	for (int id = 0; id < 5; id++)
		post_recv(ep, id, 0, KIB);
	REMOTE_SENDS(ep, 7, 1);

	move_qp(shared, IBV_QPS_INIT);
	CHECK_OK(post_srq_recv(ep, shared->qp->srq, 1, 0, KIB));
	CHECK_OK(ibv_destroy_qp(create_qp(ep)));
	printf("qpn %u\npeer %u\npeer_pid %d\nshared %u\n", ep->qp->qp_num, ep->remote.qpn,
	       ep->peer->pid, shared->qp->qp_num);
	stay();
}

TEST(xrc)
{
	struct peer *sender = remote_spawn(OPTIONS(.type = IBV_QPT_XRC_SEND));
	struct endpoint *ep = endpoint_open(OPTIONS(.type = IBV_QPT_XRC_SEND));
	struct ibv_xrcd *xrcd = MUST(open_domain(ep->context, NULL, O_CREAT));
	struct ibv_srq *srq = create_xrc_srq(ep, xrcd);

	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_qp(endpoint_in_domain(ep, xrcd)->qp));
	CHECK_OK(ibv_destroy_srq(create_xrc_srq(ep, xrcd)));
	ep = endpoint_in_domain(ep, xrcd);
	remote_connect(ep, sender);
	CHECK_OK(post_srq_recv(ep, srq, 1, 0, KIB));
	printf("qpn %u\npeer %u\nsrq %u\n", ep->qp->qp_num, ep->remote.qpn, srq_number(srq));
	stay();
}

/* Each is named by the way and the reason that it must be shown with. */
static void region(struct ibv_pd *pd, const char *way, void *start, size_t size, int access)
{
	printf("%s %u\n", way, MUST(ibv_reg_mr(pd, start, size, access))->rkey);
}

TEST(regions)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	const size_t size = 4 * PAGE;
	uint8_t *locked = map_pages(NULL, size), *fixed = map_pages(NULL, size), stack[16 * KIB];
	void *nameless = mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	CHECK_OK(mlock(locked, size));
	CHECK_OK(mprotect(fixed, size, PROT_READ));
	CHECK_OK(ibv_dereg_mr(MUST(ibv_reg_mr(pd, map_pages(NULL, size), size, 0))));
	region(pd, "mapped: its pages were adopted", map_pages(NULL, size), size, 0);
	region(pd, "mapped: the device allocated it", MUST(softhcadv_alloc(context, size)), size,
	       0);
	region(pd, "copied: it is the caller's stack or thread data", stack, sizeof(stack),
	       IBV_ACCESS_LOCAL_WRITE);
	region(pd, "copied: its pages are locked", locked, size, 0);
	region(pd, "copied: it is not plain read-write memory", fixed, size, 0);
	region(pd, "copied: it is shared memory that peers cannot open", nameless, size, 0);
	region(pd, "copied: it is registered on demand", map_pages(NULL, size), size,
	       IBV_ACCESS_ON_DEMAND);
	stay();
}

TEST(odd_name)
{
	CHECK_OK(prctl(PR_SET_NAME, "a\033[2J\"\n\\\233z"));
	open_device();
	stay();
}

/* Nobody has posted a receive for any of these. */
TEST(drops)
{
	struct endpoint *ud = with_remote(OPTIONS(.type = IBV_QPT_UD));
	struct endpoint *uc = with_remote(OPTIONS(.type = IBV_QPT_UC));

	for (int i = 0; i < 3; i++) {
		CHECK_OK(perform(ud, REQUEST(IBV_WR_SEND, .length = 10)));
		CHECK_OK(perform(uc, REQUEST(IBV_WR_SEND, .length = 10)));
	}
	stay();
}

/* Programs that call mlockall, as those that care about latency do. */
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "support/pages.h"
#include "support/remote.h"
#include "support/usage.h"

MODES(leave_to_lock);

/* Larger pages round every mapping up. Both bounds are under the usual limit of 8 MiB. */
#define FEW_MIB_IN_KIB (PAGE > 4 * KIB ? 7 * 1024 : 6 * 1024)

static long resident_kib(void)
{
	return usage_of(getpid()).resident_kib;
}

static void connect_and_use(struct endpoint *ep, struct peer *remote)
{
	remote_connect(ep, remote);
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, ep->buffer.size);
	EXPECT_SUCCESS(ep->send_cq, 1);
	post_recv(ep, 2, 0, KIB);
	REMOTE_SENDS(ep, KIB, 1);
	EXPECT_SUCCESS(ep->recv_cq, 2);
}

static void check_is_locked(void *pages)
{
	CHECK(has_vm_flag(pages, "lo") && !has_vm_flag(pages, "lf"));
	CHECK_EQ(resident_pages(pages, 4 * PAGE), 4);
}

static void lock_then_open(int flags)
{
	struct peer *remote = remote_spawn(OPTIONS());
	struct endpoint *ep;
	long before, open;

	CHECK_OK(mlockall(flags));
	before = resident_kib();
	ep = endpoint_open(OPTIONS());
	open = resident_kib();
	connect_and_use(ep, remote);
	fprintf(stderr, "opening: %ld KiB, a peer: %ld KiB, locked in all: %ld KiB\n", open - before,
		resident_kib() - open, status_field(getpid(), "VmLck:"));
	CHECK_LE(open - before, FEW_MIB_IN_KIB);
	CHECK_LE(resident_kib() - open, FEW_MIB_IN_KIB);
	check_is_locked(map_pages(NULL, 4 * PAGE));
}

static void need_leave_to_lock(void)
{
	struct rlimit limit;

	CHECK_OK(getrlimit(RLIMIT_MEMLOCK, &limit));
	if (geteuid() && limit.rlim_cur != RLIM_INFINITY)
		skip("RLIMIT_MEMLOCK is not unlimited");
}

/* Where the hard limit is lower and cannot be raised, root checks only what is resident. */
TEST(the_device_works_under_the_usual_limit, leave_to_lock_in_each_mode)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = { 0 };

	if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 * MIB, 8 * MIB }))
		need_leave_to_lock();
	else
		CHECK_OK(syscall(SYS_capset, &header, none));
	lock_then_open(MCL_FUTURE);
}

TEST(locking_first_costs_little)
{
	need_leave_to_lock();
	lock_then_open(MCL_CURRENT | MCL_FUTURE);
}

TEST(locking_last_costs_little)
{
	uint8_t *plain = map_pages(NULL, 4 * PAGE), *adopted = map_pages(NULL, 4 * PAGE);
	struct peer *remote;
	struct endpoint *ep;
	long before;

	need_leave_to_lock();
	remote = remote_spawn(OPTIONS());
	ep = endpoint_open(OPTIONS());
	ADOPT(ep, adopted, 4 * PAGE);
	connect_and_use(ep, remote);
	before = resident_kib();
	CHECK_OK(mlockall(MCL_CURRENT | MCL_FUTURE));
	fprintf(stderr, "locking: %ld KiB\n", resident_kib() - before);
	CHECK_LE(resident_kib() - before, FEW_MIB_IN_KIB);
	check_is_locked(plain);
	check_is_locked(adopted);
	check_is_locked(map_pages(NULL, 4 * PAGE));
	CHECK_CARRIES_DATA(ep, ep->buffer.mr);
}

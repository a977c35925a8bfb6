/* Empty polls give the core to another task that wants it. */
#include <sched.h>
#include <signal.h>

#include "support/filter.h"
#include "support/test.h"

static volatile int yields;

static void count_yield(int signal)
{
	yields++;
}

static void poll_until(struct ibv_cq *cq, bool (*is_done)(void))
{
	struct ibv_wc wc;

	for (uint64_t start = now_ns(); !is_done();) {
		CHECK(!poll_wc(cq, &wc));
		CHECK_LE(now_ns() - start, DEADLINE_MS * 1000000ull);
	}
}

static bool has_yielded(void)
{
	return yields;
}

/* Whether the last 100,000 polls have made no yield. */
static bool has_stopped_yielding(void)
{
	static int seen, polls;

	polls = seen == yields ? polls + 1 : 0;
	seen = yields;
	return polls > 100 * 1000;
}

/* The rival sleeps for `rest_us` after each 150 us of work. */
static void check_yields_to_a_rival(int rest_us)
{
	struct endpoint *ep = endpoint_open(OPTIONS());
	cpu_set_t here;
	pid_t rival;

	CPU_ZERO(&here);
	CPU_SET(sched_getcpu(), &here);
	CHECK_OK(sched_setaffinity(0, sizeof(here), &here));
	rival = fork_bound();
	for (uint64_t start = now_ns(); !rival;)
		if (rest_us && now_ns() - start > 150000 && !usleep(rest_us))
			start = now_ns();
	signal(SIGSYS, count_yield);
	filter_call(SYS_sched_yield, SECCOMP_RET_TRAP);
	poll_until(ep->recv_cq, has_yielded);
	CHECK_OK(kill(rival, SIGKILL));
	poll_until(ep->recv_cq, has_stopped_yielding);
}

TEST_EACH_API(polling_yields_only_while_the_core_is_wanted)
{
	check_yields_to_a_rival(0);
}

/* As a peer does that has begun to yield already. */
TEST(a_rival_that_takes_less_than_a_slice_is_noticed)
{
	check_yields_to_a_rival(2000);
}

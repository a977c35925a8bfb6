/* What the device costs the process that uses it, and what it leaves alone. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "support/test.h"
#include "support/usage.h"

MODES(each_mode);

static void exchange_messages(struct endpoint *ep)
{
	fill_pattern(ep->buffer.data, 200, ep->initiator);
	memset(ep->buffer.data + 8 * KIB, BLANK, 200);
	post_recv(ep, 1, 8 * KIB, KIB);
	post_op(ep, IBV_WR_SEND, 2, 0, 200);
	EXPECT_SUCCESS(ep->recv_cq, 1);
	EXPECT_SUCCESS(ep->send_cq, 2);
	CHECK_PATTERN(ep->buffer.data + 8 * KIB, 200, !ep->initiator);
	peer_sync(ep->peer);
}

/* How often the device's thread and the service have been woken. */
static long activity(void)
{
	long total = status_field(service_pid(), "voluntary_ctxt_switches:") +
		     status_field(service_pid(), "nonvoluntary_ctxt_switches:");
	struct rusage all, own;

	CHECK_OK(getrusage(RUSAGE_THREAD, &own));
	CHECK_OK(getrusage(RUSAGE_SELF, &all));
	return total + all.ru_nvcsw - own.ru_nvcsw;
}

static long cpu_ms(pid_t pid)
{
	struct timespec used;
	clockid_t clock;

	CHECK_OK(clock_getcpuclockid(pid, &clock));
	CHECK_OK(clock_gettime(clock, &used));
	return used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

TEST(idle_device_sleeps_and_is_small)
{
	struct endpoint *ep = connect_pair(OPTIONS(.channel = true));
	long wakeups, used_ms;

	exchange_messages(ep);
	post_recv(ep, 1, 0, KIB);
	CHECK_OK(ibv_req_notify_cq(ep->recv_cq, 0));
	sleep_ms(200);

	wakeups = activity();
	used_ms = cpu_ms(getpid()) + cpu_ms(service_pid());
	sleep_ms(700);
	CHECK_LE(activity() - wakeups, 2);
	CHECK_LE(cpu_ms(getpid()) + cpu_ms(service_pid()) - used_ms, 10);
	CHECK_LE(usage_of(getpid()).resident_kib, 10 * 1024);
	CHECK_LE(usage_of(service_pid()).resident_kib, 10 * 1024);
}

static void reconnect_with_new_objects(struct endpoint *ep, int cycle)
{
	CHECK_OK(ibv_destroy_qp(ep->qp));
	CHECK_OK(ibv_destroy_cq(ep->recv_cq));
	/* A forced adoption costs as much as ten connections. */
	if (cycle % 10 == 0) {
		CHECK_OK(ibv_dereg_mr(ep->buffer.mr));
		ep->buffer.mr = MUST(ibv_reg_mr(ep->pd, ep->buffer.data, ep->buffer.size, ACCESS_ALL));
	}
	ep->recv_cq = create_cq(ep, ep->options.depth);
	ep->qp = create_qp(ep);
	endpoint_connect(ep, ep->peer);
	exchange_messages(ep);
}

TEST(ten_thousand_connections_leak_nothing)
{
	struct endpoint *ep = connect_pair(OPTIONS(.size = 16 * KIB, .channel = true));
	struct usage own, service;

	/* Until QP numbers are reused, which is after 1024, each may touch a new page. */
	for (int cycle = 0; cycle < 1100; cycle++)
		reconnect_with_new_objects(ep, cycle);
	own = usage_of(getpid());
	service = usage_of(service_pid());
	for (int cycle = 0; cycle < 10000; cycle++)
		reconnect_with_new_objects(ep, cycle);
	check_flat(getpid(), own);
	check_flat(service_pid(), service);
}

static void use_device_once(struct peer *peer)
{
	struct endpoint *ep = endpoint_open(OPTIONS(.channel = true));

	endpoint_connect(ep, peer);
	exchange_messages(ep);
	endpoint_close(ep);
}

TEST(closing_the_device_releases_everything)
{
	struct peer *peer = peer_fork();
	struct usage unused = usage_of(getpid()), used;

	/* The device's heap is touched bit by bit. */
	for (int cycle = 0; cycle < 50; cycle++)
		use_device_once(peer);
	WAIT_UNTIL(usage_of(getpid()).threads == unused.threads);
	used = usage_of(getpid());
	CHECK_EQ(used.descriptors, unused.descriptors);
	for (int cycle = 0; cycle < 200; cycle++)
		use_device_once(peer);
	check_flat(getpid(), used);
}

TEST(signals_are_left_alone)
{
	struct sigaction before[SIGSYS + 1] = {}, after;
	struct endpoint *ep;
	sigset_t mask;

	for (int signal = 1; signal <= SIGSYS; signal++)
		CHECK_OK(sigaction(signal, NULL, &before[signal]));
	CHECK(before[SIGPIPE].sa_handler == SIG_DFL && before[SIGSEGV].sa_handler == SIG_DFL);
	ep = connect_pair(OPTIONS(.channel = true));
	exchange_messages(ep);

	CHECK_OK(pthread_sigmask(SIG_SETMASK, NULL, &mask));
	for (int signal = 1; signal <= SIGSYS; signal++) {
		note("%s", strsignal(signal));
		CHECK_OK(sigaction(signal, NULL, &after));
		CHECK(after.sa_handler == before[signal].sa_handler);
		CHECK(!sigismember(&mask, signal));
	}

	/* If the device's thread took this signal, the process would die. */
	sigaddset(&mask, SIGUSR1);
	CHECK_OK(pthread_sigmask(SIG_SETMASK, &mask, NULL));
	CHECK_OK(kill(getpid(), SIGUSR1));
	sleep_ms(QUIET_MS);
	CHECK_EQ(sigwaitinfo(&mask, NULL), SIGUSR1);
}

static void *use_while_cancelled(void *endpoint)
{
	struct endpoint *ep = endpoint;
	struct buffer buffer;

	CHECK_OK(pthread_cancel(pthread_self()));
	/* The first datagram has to find its destination. */
	post_op(ep, IBV_WR_SEND, 1, 0, 8);
	buffer = buffer_create(ep->pd, 64 * KIB, 0, ACCESS_ALL);
	buffer_destroy(&buffer);
	CHECK_OK(ibv_close_device(ep->context));
	pthread_testcancel();
	return NULL;
}

TEST(cancellation_waits_for_a_verb_to_end, once)
{
	struct endpoint *ep = connect_pair(OPTIONS(.type = IBV_QPT_UD));
	pthread_t thread;
	void *result;

	CHECK_OK(pthread_create(&thread, NULL, use_while_cancelled, ep));
	CHECK_OK(pthread_join(thread, &result));
	CHECK(result == PTHREAD_CANCELED);
}

/* A service started for this process must not be its child, to be found by wait(). */
TEST(no_child_process_appears, once)
{
	open_device();
	CHECK_EQ(waitpid(-1, NULL, WNOHANG | __WALL), -1);
	CHECK_EQ(errno, ECHILD);
}

static void wait_for_success(pid_t child)
{
	int status;

	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, 0);
}

TEST(forked_children_do_not_disturb_the_parent)
{
	enum { EXITS, EXECS, OPENS_THE_DEVICE };
	struct endpoint *ep = connect_pair(OPTIONS());
	uint8_t *kept = ep->buffer.data + 32 * KIB;

	fill_pattern(kept, 32 * KIB, 5);
	for (int action = EXITS; action <= OPENS_THE_DEVICE; action++) {
		pid_t child = fork_bound();

		if (!child) {
			CHECK_PATTERN(kept, 32 * KIB, 5);
			memset(ep->buffer.data, 0, ep->buffer.size);
			if (action == EXECS)
				CHECK_OK(execlp("true", "true", NULL));
			if (action == OPENS_THE_DEVICE)
				endpoint_close(endpoint_open(OPTIONS()));
			exit(0);
		}
		exchange_messages(ep);
		wait_for_success(child);
		exchange_messages(ep);
		CHECK_PATTERN(kept, 32 * KIB, 5);
	}
	endpoint_close(ep);
}

TEST(descriptors_close_on_exec)
{
	const char *count = "exit $(ls /proc/self/fd | wc -l)";
	int inherited = system(count);

	exchange_messages(connect_pair(OPTIONS(.channel = true)));
	CHECK_EQ(system(count), inherited);
}

TEST(memlock_limit_does_not_matter)
{
	const size_t size = 1024 * MIB, last = size - KIB;
	struct endpoint *ep;
	struct buffer *buffer;

	CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 64 * KIB, 64 * KIB }));
	ep = connect_pair(OPTIONS());
	ep->send_cq = create_cq(ep, 1000000);
	ep->qp = create_qp(ep);
	buffer = &ep->buffer;
	buffer->data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	/* One huge page is 32 MiB where a page is 16 KiB. A kernel without them refuses this. */
	madvise(buffer->data, size, MADV_NOHUGEPAGE);
	buffer->mr = MUST(ibv_reg_mr(ep->pd, buffer->data, size, ACCESS_ALL));
	endpoint_connect(ep, ep->peer);

	if (ep->initiator) {
		fill_pattern(buffer->data + last, KIB, 1);
		post_op(ep, IBV_WR_RDMA_WRITE, 1, last, KIB);
		EXPECT_SUCCESS(ep->send_cq, 1);
	}
	peer_sync(ep->peer);
	CHECK_PATTERN(buffer->data + last, KIB, 1);
	CHECK_OK(ibv_dereg_mr(buffer->mr));
	CHECK_PATTERN(buffer->data + last, KIB, 1);
	/* Memory is spent only as it is used. */
	CHECK_LE(status_field(getpid(), "VmHWM:"), 32 * 1024);
}

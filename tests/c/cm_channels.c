/* Event channels as descriptors: waiting, signals, threads, fork, and many connections. */
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "cm.h"
#include "support/usage.h"

#define MANY 10000

/* Leaves one event waiting. */
static struct rdma_cm_id *id_with_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);

	CHECK_OK(rdma_resolve_addr(id, NULL, address(LOOPBACK, 7000), DEADLINE_MS));
	return id;
}

TEST(readable_exactly_while_events_wait)
{
	struct rdma_event_channel *channel = new_channel();
	struct epoll_event watch = { .events = EPOLLIN | EPOLLET };
	int epoll = epoll_create1(0);
	struct rdma_cm_event *event;
	struct rdma_cm_id *ids[3];

	CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &watch));
	CHECK_OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	for (int round = 0; round < 2; round++) {
		CHECK_FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
		CHECK_EQ(epoll_wait(epoll, &watch, 1, 0), 0);
		FOR_EACH(id, ids)
			*id = id_with_event(channel);
		CHECK_EQ(epoll_wait(epoll, &watch, 1, 0), 1);
		CHECK_OK(rdma_destroy_id(ids[0]));
		CHECK(EXPECT_EVENT(ids[1], ADDR_RESOLVED, 0).cm.id == ids[1]);
		CHECK(is_readable(channel->fd, 0));
		CHECK_OK(rdma_destroy_id(ids[2]));
		CHECK(!is_readable(channel->fd, 0));
	}
}

/* Waits on the epoll descriptor as an outer event loop would. */
static int next_edge(int epoll, int timeout_ms)
{
	struct epoll_event event;

	return is_readable(epoll, timeout_ms) && epoll_wait(epoll, &event, 1, 0) ? event.events : 0;
}

TEST(each_event_is_an_edge_and_a_channel_is_never_writable)
{
	struct epoll_event watch = { .events = EPOLLIN | EPOLLOUT | EPOLLET };
	struct rdma_event_channel *channel = new_channel();
	int epoll = epoll_create1(0);
	struct rdma_cm_id *ids[4];

	CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &watch));
	FOR_EACH(id, ids) {
		CHECK_EQ(next_edge(epoll, 0), 0);
		*id = id_with_event(channel);
		CHECK_EQ(next_edge(epoll, DEADLINE_MS), EPOLLIN);
	}
	/* Taking one is no news. */
	EXPECT_EVENT(ids[0], ADDR_RESOLVED, 0);
	CHECK_EQ(next_edge(epoll, 0), 0);
	FOR_EACH(id, ids)
		CHECK_OK(rdma_destroy_id(*id));
	CHECK(!is_readable(channel->fd, 0));
}

TEST(more_events_than_a_pipe_holds_all_arrive_or_go)
{
	struct rdma_event_channel *channel = new_channel();
	int count = fcntl(channel->fd, F_SETPIPE_SZ, 1) + 10;
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 3), *id;

	for (int i = 0; i < count; i++)
		id = id_with_event(channel);
	for (int i = 0; i < count; i++)
		EXPECT_EVENT(id, ADDR_RESOLVED, 0);
	CHECK(!is_readable(channel->fd, 0));

	for (int i = 0; i < 3; i++)
		request(resolved_id(LOOPBACK, port_of(listener)));
	channel = listener->channel;
	CHECK_OK(rdma_destroy_id(listener));
	CHECK(!is_readable(channel->fd, 0));
}

/* Some containers deny this call. */
TEST(a_withdrawn_event_is_not_readable_without_vmsplice)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_vmsplice, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct rdma_event_channel *channel = new_channel();

	CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		       &(struct sock_fprog){ ARRAY_SIZE(filter), filter }));
	CHECK_OK(rdma_destroy_id(id_with_event(channel)));
	CHECK(!is_readable(channel->fd, 0));
	EXPECT_EVENT(id_with_event(channel), ADDR_RESOLVED, 0);
}

TEST(events_migrate_with_their_id)
{
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1), *passive;
	struct rdma_cm_id *active = request(resolved_id(LOOPBACK, port_of(listener)));
	struct rdma_event_channel *old = listener->channel;

	CHECK_OK(rdma_migrate_id(listener, new_channel()));
	CHECK(!is_readable(old->fd, 0));
	rdma_destroy_event_channel(old);
	passive = EXPECT_EVENT(listener, CONNECT_REQUEST, 0).cm.id;
	CHECK_OK(rdma_migrate_id(passive, new_channel()));
	CHECK_OK(rdma_accept(passive, &(struct rdma_conn_param){ .qp_num = 8 }));
	EXPECT_EVENT(active, CONNECT_RESPONSE, 0);
	CHECK_OK(rdma_establish(active));
	EXPECT_EVENT(passive, ESTABLISHED, 0);
	EXPECT_NO_EVENT(listener);
}

TEST(synchronous_ids_wait_in_each_call)
{
	struct peer *peer = peer_fork();
	struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP), *listener = id;

	if (peer->is_child) {
		CHECK_OK(rdma_listen(listener, 1));
		peer_swap(peer, port_of(listener));
		CHECK_OK(rdma_get_request(listener, &id));
		CHECK_OK(rdma_reject(id, NULL, 0));
		CHECK_OK(rdma_get_request(listener, &id));
		add_qp(id, NULL);
		CHECK_OK(rdma_accept(id, NULL));
	} else {
		int port = peer_swap(peer, 0);

		for (int attempt = 0; attempt < 2; attempt++) {
			id = new_id(NULL, RDMA_PS_TCP);
			CHECK_OK(rdma_resolve_addr(id, NULL, address(LOOPBACK, port), DEADLINE_MS));
			CHECK_OK(rdma_resolve_route(id, DEADLINE_MS));
			add_qp(id, NULL);
			CHECK_EQ(rdma_connect(id, NULL) ? errno : 0, attempt ? 0 : ECONNREFUSED);
		}
	}
	CHECK_EQ(id->event->event, RDMA_CM_EVENT_ESTABLISHED);
	CHECK_OK(rdma_disconnect(id));
	CHECK_EQ(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
}

static void ignore(int signal)
{
}

/* Returns the next event, or NULL. */
static void *wait_in_thread(void *channel)
{
	struct rdma_cm_event *event;

	return rdma_get_cm_event(channel, &event) ? NULL : event;
}

static pthread_t start_waiter(struct rdma_event_channel *channel)
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, wait_in_thread, channel));
	sleep_ms(QUIET_MS);
	return thread;
}

static void *join(pthread_t thread)
{
	void *result;

	CHECK_OK(pthread_join(thread, &result));
	return result;
}

TEST(a_wait_obeys_signals_and_cancellation)
{
	struct sigaction action = { .sa_handler = ignore, .sa_flags = SA_RESTART };
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } };
	struct rdma_event_channel *channel = new_channel();
	pthread_t thread = start_waiter(channel);

	CHECK_OK(pthread_cancel(thread));
	CHECK(join(thread) == PTHREAD_CANCELED);

	CHECK_OK(sigaction(SIGALRM, &action, NULL));
	thread = start_waiter(channel);
	CHECK_OK(pthread_kill(thread, SIGALRM));
	sleep_ms(QUIET_MS);
	id_with_event(channel);
	CHECK(join(thread));

	action.sa_flags = 0;
	CHECK_OK(sigaction(SIGALRM, &action, NULL));
	CHECK_OK(setitimer(ITIMER_REAL, &often, NULL));
	CHECK(!wait_in_thread(channel));
	CHECK_EQ(errno, EINTR);
	CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){}, NULL));
}

TEST(each_event_wakes_one_waiter)
{
	struct rdma_event_channel *channel = new_channel();
	pthread_t threads[4];

	FOR_EACH(thread, threads)
		*thread = start_waiter(channel);
	FOR_EACH(thread, threads)
		id_with_event(channel);
	FOR_EACH(thread, threads)
		CHECK(join(*thread));
	CHECK(!is_readable(channel->fd, 0));
}

static sigjmp_buf way_out;

static void jump_out(int signal)
{
	siglongjmp(way_out, 1);
}

static void *cause_an_event(void *channel)
{
	sleep_ms(QUIET_MS);
	return id_with_event(channel);
}

/* As a time-out or a cancellation may. O_ASYNC sends the signal just as the waiter wakes. */
TEST(a_waiter_that_leaves_as_it_wakes_silences_no_later_event)
{
	struct f_owner_ex owner = { F_OWNER_TID, gettid() };
	struct rdma_event_channel *channel = new_channel();
	static pthread_t thread;

	signal(SIGIO, jump_out);
	CHECK_OK(fcntl(channel->fd, F_SETOWN_EX, &owner));
	for (volatile int round = 0; round < 5; round++) {
		struct rdma_cm_id *later;

		CHECK_OK(fcntl(channel->fd, F_SETFL, O_ASYNC));
		if (!sigsetjmp(way_out, 1)) {
			CHECK_OK(pthread_create(&thread, NULL, cause_an_event, channel));
			for (;;)
				wait_in_thread(channel);
		}
		CHECK_OK(fcntl(channel->fd, F_SETFL, 0));
		join(thread);
		later = id_with_event(channel);
		while (EXPECT_EVENT(later, ADDR_RESOLVED, 0).cm.id != later)
			;
	}
}

/* Makes calls on a channel of its own, and with BUG set on its parent's. */
TEST(a_child_uses_a_channel, elsewhere)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	struct peer *peer = peer_fork();

	if (!peer->is_child && !getenv("BUG")) {
		rdma_destroy_event_channel(id->channel);
		id = new_id(new_channel(), RDMA_PS_TCP);
	}
	new_id(id->channel, RDMA_PS_TCP);
	new_id(id->channel, RDMA_PS_TCP);
}

/* With a call that takes none of librdmacm's own locks, which a child would find held. */
static void make_a_call(struct rdma_cm_id *id)
{
	CHECK_OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ 4 }, 1));
}

static void *keep_busy(void *id)
{
	for (;;)
		make_a_call(id);
	return NULL;
}

static struct rdma_cm_id *handlers_id;
static _Atomic int handled;

static void call_from_handler(int signal)
{
	make_a_call(handlers_id);
	handled++;
}

TEST(a_signal_handler_can_make_calls)
{
	pthread_t thread;

	handlers_id = new_id(new_channel(), RDMA_PS_TCP);
	signal(SIGUSR1, call_from_handler);
	CHECK_OK(pthread_create(&thread, NULL, keep_busy, handlers_id));
	for (int i = 1; i <= 20; i++) {
		sleep_ms(1);
		CHECK_OK(pthread_kill(thread, SIGUSR1));
		WAIT_UNTIL(handled == i);
	}
}

static void *open_while_cancelled(void *fd)
{
	CHECK_OK(pthread_cancel(pthread_self()));
	*(int *)fd = open("/dev/infiniband/rdma_cm", O_RDWR);
	pthread_testcancel();
	return NULL;
}

TEST(cancellation_waits_for_a_call_to_end)
{
	pthread_t thread;
	int fd = -1;

	CHECK_OK(pthread_create(&thread, NULL, open_while_cancelled, &fd));
	CHECK(join(thread) == PTHREAD_CANCELED);
	CHECK_GE(fd, 0);
	EXPECT_EVENT(id_with_event(new_channel()), ADDR_RESOLVED, 0);
}

TEST(fork_does_not_wait_for_the_service)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	pid_t service = service_pid(), child;
	pthread_t thread;

	CHECK_OK(kill(service, SIGSTOP));
	CHECK_OK(pthread_create(&thread, NULL, keep_busy, id));
	sleep_ms(QUIET_MS);
	child = fork_bound();
	if (!child)
		_exit(0);
	CHECK_EQ(waitpid(child, NULL, 0), child);
	CHECK_OK(kill(service, SIGCONT));
}

TEST(hooks_leave_dlerror_alone)
{
	CHECK(!dlopen("/no/such/library.so", RTLD_NOW));
	CHECK_EQ(write(STDERR_FILENO, "", 0), 0);
	CHECK_OK(eaccess("/", F_OK));
	CHECK(dlerror());
}

TEST(fork_is_safe_while_another_thread_is_in_a_call)
{
	struct pair pair = connect_ids(LOOPBACK, LOOPBACK);
	pthread_t thread;
	int status;

	CHECK_OK(pthread_create(&thread, NULL, keep_busy, pair.listener));
	for (int i = 0; i < 20; i++) {
		pid_t child = fork_bound();

		if (!child)
			_exit(!port_of(listen_on("0.0.0.0", RDMA_PS_TCP, 1)));
		CHECK_EQ(waitpid(child, &status, 0), child);
		CHECK_EQ(status, 0);
	}
	EXPECT_NO_EVENT(pair.active);
	check_carries(pair.active, pair.passive);
}

TEST(closing_every_descriptor_is_survived)
{
	int reused[2];

	new_id(new_channel(), RDMA_PS_TCP);
	for (int fd = 3; fd < 300; fd++)
		close(fd);
	for (int fd = 3; fd < 300; fd += 2)
		CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, reused));
	CHECK(port_of(listen_on("0.0.0.0", RDMA_PS_TCP, 1)));
	for (int fd = 3; fd < 300; fd++)
		CHECK(!is_readable(fd, 0));
}

TEST(a_dead_service_fails_old_channels_only)
{
	struct rdma_cm_id *old = listen_on("0.0.0.0", RDMA_PS_TCP, 1), *id;
	struct rdma_cm_event *event;

	CHECK_OK(kill(service_pid(), SIGKILL));
	CHECK_FAILS(rdma_get_cm_event(old->channel, &event), ENODEV);
	CHECK(port_of(listen_on("0.0.0.0", RDMA_PS_TCP, 1)));
	CHECK_FAILS(rdma_create_id(old->channel, &id, NULL, RDMA_PS_TCP), ENODEV);
}

static void destroy(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	CHECK_OK(rdma_destroy_id(id));
}

TEST(one_listener_holds_ten_thousand_connections)
{
	static struct rdma_cm_id *active[MANY], *passive[MANY];
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	struct ibv_cq *cq = MUST(ibv_create_cq(listener->verbs, 16, NULL, NULL, 0));
	struct rdma_event_channel *channel = new_channel();

	for (int i = 0; i < MANY; i++) {
		active[i] = resolve(new_id(channel, RDMA_PS_TCP), LOOPBACK, port_of(listener));
		passive[i] = establish(active[i], listener, cq);
	}
	for (int i = 0; i < MANY; i++)
		check_carries(active[i], passive[i]);
	rdma_destroy_event_channel(channel);
	for (int i = 0; i < MANY; i++)
		destroy(EXPECT_EVENT(listener, DISCONNECTED, 0).cm.id);
}

static void cycle(struct rdma_cm_id *listener, struct ibv_cq *cq, int count)
{
	while (count--) {
		struct rdma_cm_id *active = resolved_id(LOOPBACK, port_of(listener));
		struct rdma_cm_id *passive = establish(active, listener, cq);
		struct rdma_event_channel *channel = active->channel;

		check_carries(active, passive);
		CHECK_OK(rdma_disconnect(active));
		EXPECT_EVENT(passive, DISCONNECTED, 0);
		destroy(passive);
		destroy(active);
		rdma_destroy_event_channel(channel);
	}
}

TEST(ten_thousand_cycles_leak_nothing)
{
	struct rdma_cm_id *listener = listen_on(LOOPBACK, RDMA_PS_TCP, 1);
	struct ibv_cq *cq = MUST(ibv_create_cq(listener->verbs, 16, NULL, NULL, 0));
	pid_t pids[] = { getpid(), service_pid() };
	struct usage before[2];

	cycle(listener, cq, 200);
	for (int i = 0; i < 2; i++)
		before[i] = usage_of(pids[i]);
	cycle(listener, cq, MANY);
	for (int i = 0; i < 2; i++) {
		note(i ? "the service" : "the program");
		check_flat(pids[i], before[i]);
	}
}

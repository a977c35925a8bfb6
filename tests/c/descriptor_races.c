/* One thread forks, or reuses a descriptor's number, while another is inside the device. */
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "cm.h"
#include "support/remote.h"
#include "support/rounds.h"
#include "support/srq.h"
#include "support/usage.h"

MODES(own_libc_hooks);

/* Where the device keeps its descriptors. */
#define FIRST 256
#define TOP 300

/* These are not static: the compiler takes it that libc cannot call back into this file. */
__thread long mallocs;
/* Runs once, when this thread next checks that a number is still the device's. */
__thread void (*on_check)(int fd);
/* The same, before it next copies to a peer. */
__thread void (*on_copy)(void);

void *__libc_malloc(size_t size);

void *malloc(size_t size)
{
	mallocs++;
	return __libc_malloc(size);
}

long hook_syscall(long, long, long, long, long, long, long) __asm__("syscall");
long hook_syscall(long number, long a, long b, long c, long d, long e, long f)
{
	static typeof(&hook_syscall) next;
	typeof(on_check) run = on_check;

	if (!next)
		next = dlsym(RTLD_NEXT, "syscall");
	if (run && number == SYS_fcntl && (int)b == F_GETSIG) {
		on_check = NULL;
		run(a);
	}
	return next(number, a, b, c, d, e, f);
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *from, unsigned long from_count,
			  const struct iovec *to, unsigned long to_count, unsigned long flags)
{
	typeof(on_copy) run = on_copy;

	on_copy = NULL;
	if (run)
		run();
	return syscall(SYS_process_vm_writev, pid, from, from_count, to, to_count, flags);
}

static pthread_t start(void *(*body)(void *), void *argument)
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, body, argument));
	return thread;
}

static void check_succeeds(pid_t child)
{
	int status;

	WAIT_UNTIL(waitpid(child, &status, WNOHANG) == child);
	CHECK_EQ(status, 0);
}

static sem_t paused;

static void pause_here(int fd)
{
	sem_post(&paused);
	sleep_ms(2 * QUIET_MS);
}

/* Stops at the nth check from now. */
static int checks_left;

static void pause_later(int fd)
{
	if (checks_left--)
		on_check = pause_later;
	else
		pause_here(fd);
}

static void *close_slowly(void *context)
{
	on_check = pause_later;
	CHECK_OK(ibv_close_device(context));
	if (checks_left >= 0)
		sem_post(&paused);
	return NULL;
}

TEST(a_child_keeps_none_of_them_whatever_another_thread_was_doing)
{
	for (int step = 0; !step || checks_left < 0; step++) {
		pthread_t thread;
		pid_t child;

		note("step %d", step);
		checks_left = step;
		thread = start(close_slowly, open_device());
		CHECK_OK(sem_wait(&paused));
		if (!(child = fork_bound())) {
			for (int fd = FIRST; fd < TOP; fd++)
				CHECK_EQ(fcntl(fd, F_GETFD), -1);
			_exit(0);
		}
		check_succeeds(child);
		CHECK_OK(pthread_join(thread, NULL));
		CHECK(step || checks_left < 0);
	}
}

/* This verb allocates, on the device's own heap, and makes no system call. */
static void *keep_allocating(void *region)
{
	struct ibv_mr *mr = region;
	struct ibv_sge sge = { (uintptr_t)mr->addr, 1, mr->lkey };

	for (mallocs = 0;;) {
		CHECK_OK(ibv_advise_mr(mr->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, 0, &sge, 1));
		CHECK_EQ(mallocs, 0);
	}
}

TEST(a_child_can_allocate_whatever_another_thread_was_doing)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));

	start(keep_allocating, MUST(ibv_reg_mr(pd, &pd, 1, IBV_ACCESS_ON_DEMAND)));
	for (long round = 0; round < test_rounds(30); round++) {
		pid_t child = fork_bound();

		if (!child)
			_exit(!ibv_alloc_pd(context));
		check_succeeds(child);
	}
}

/* Another thread may have held the allocator's locks, and the heap may still have holes. */
TEST(the_fork_handlers_do_not_allocate)
{
	ibv_free_device_list(MUST(ibv_get_device_list(NULL)));
	for (int opened = 0; opened < 2; opened++, open_device()) {
		pid_t child;

		mallocs = 0;
		if (!(child = fork()))
			_exit(mallocs);
		CHECK_EQ(mallocs, 0);
		check_succeeds(child);
	}
}

static int find_port(void)
{
	for (int fd = FIRST; fd < TOP; fd++) {
		int protocol = 0;

		getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){ sizeof(protocol) });
		if (protocol == IPPROTO_UDP)
			return fd;
	}
	FAIL("the device has no UDP socket");
}

static struct ibv_cq *polled;
static int port_fd;

static void poll_meanwhile(int fd)
{
	struct ibv_wc wc;

	if (fd == port_fd)
		poll_wc(polled, &wc);
	else
		on_check = poll_meanwhile;
}

/* A check serves for some microseconds, but only once it is over. */
static void send_and_poll_on_a_reused_number(void)
{
	struct endpoint *ep = with_remote(OPTIONS());
	int ends[2];

	polled = ep->recv_cq;
	port_fd = find_port();
	CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
	CHECK_EQ(write(ends[1], "x", 1), 1);
	for (int i = 0; i < 8; i++) {
		post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 8);
		EXPECT_SUCCESS(ep->send_cq, 1);
	}
	/* The last check has run out by now. */
	for (uint64_t start = now_ns(); now_ns() - start < 25000;)
		;
	CHECK_EQ(dup2(ends[0], port_fd), port_fd);
	on_check = poll_meanwhile;
	post_op(ep, IBV_WR_RDMA_WRITE, 1, 0, 8);
	CHECK(is_readable(port_fd, 0));
}

TEST(a_socket_is_not_trusted_while_it_is_being_checked)
{
	for (int round = 0; round < 5; round++) {
		pid_t child = fork_bound();

		if (!child) {
			send_and_poll_on_a_reused_number();
			peers_finish();
			_exit(0);
		}
		check_succeeds(child);
	}
}

#define WARM_UP 16

static struct endpoint neighbour;
static struct ibv_srq *srq;
static bool was_deregistered;

static uint64_t offer_receives(struct endpoint *ep, const struct request *unused)
{
	srq = create_xrc_srq(ep, MUST(open_domain(ep->context, "domain", O_CREAT)));
	for (int i = 0; i < ep->options.depth; i++)
		CHECK_OK(post_srq_recv(ep, srq, i, 0, KIB));
	return srq_number(srq);
}

static uint64_t deregister(struct endpoint *ep, const struct request *unused)
{
	return ibv_dereg_mr(ep->buffer.mr);
}

static uint64_t send_soon(struct endpoint *ep, const struct request *request)
{
	sleep_ms(1);
	perform(ep, request);
	return 0;
}

/* With one that is never ready, or the device's thread would first wait for the poller's locks. */
static void replace_them_meanwhile(void)
{
	int quiet = eventfd(0, EFD_NONBLOCK);

	for (int fd = FIRST; fd < TOP; fd++)
		CHECK_EQ(dup2(quiet, fd), fd);
	remote_start(&neighbour, deregister, NULL);
	was_deregistered = is_readable(neighbour.peer->socket, 10 * QUIET_MS);
}

TEST(a_poller_that_fills_a_neighbours_receive_is_still_waited_for)
{
	const struct options *options = OPTIONS(.type = IBV_QPT_XRC_SEND, .timeout = 18, .retry_cnt = 0,
						.depth = 1024);
	struct peer *sender = remote_spawn(options);
	struct request send = { IBV_WR_SEND, .length = KIB };
	struct endpoint *ep;
	struct ibv_wc wc;

	neighbour.peer = remote_spawn(options);
	send.srqn = remote_call(&neighbour, offer_receives, NULL);
	ep = endpoint_open(options);
	ep = endpoint_in_domain(ep, MUST(open_domain(ep->context, "domain", O_CREAT)));
	remote_connect(ep, sender);
	/* The device's own thread takes the first messages, and then leaves them to the poller. */
	for (int sent = 0; sent <= WARM_UP || on_copy; sent++) {
		CHECK_LE(sent, options->depth);
		if (sent == WARM_UP)
			on_copy = replace_them_meanwhile;
		remote_start(ep, send_soon, &send);
		while (!is_readable(sender->socket, 0))
			poll_wc(ep->recv_cq, &wc);
		remote_result(ep);
	}
	CHECK(!was_deregistered);
	CHECK_OK(remote_result(&neighbour));
}

/* Puts a pipe with one byte in it at `fd`. The channel lives on under another number. */
static void plant_a_byte(int fd)
{
	int ends[2];

	CHECK_GE(dup(fd), 0);
	CHECK_OK(pipe(ends));
	CHECK_EQ(write(ends[1], "x", 1), 1);
	CHECK_EQ(dup2(ends[0], fd), fd);
}

static atomic_int caller;

static void *destroy_id(void *id)
{
	caller = gettid();
	rdma_destroy_id(id);
	return NULL;
}

static void *get_event(void *channel)
{
	struct rdma_cm_event *event;

	caller = gettid();
	rdma_get_cm_event(channel, &event);
	return NULL;
}

static bool waits_in(pid_t thread, long call)
{
	char path[64];
	long found = -1;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/self/task/%d/syscall", thread);
	file = MUST(fopen(path, "r"));
	(void)!fscanf(file, "%ld", &found);
	fclose(file);
	return found == call;
}

static pthread_t start_until_in(long call, void *(*body)(void *), void *argument)
{
	pthread_t thread;

	caller = 0;
	thread = start(body, argument);
	WAIT_UNTIL(caller && waits_in(caller, call));
	return thread;
}

/* Once one thread has stopped, the others run no more of their own code. */
static bool is_stopping(pid_t pid)
{
	char path[64], state;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	file = MUST(fopen(path, "r"));
	CHECK_EQ(fscanf(file, "%*d %*s %c", &state), 1);
	fclose(file);
	return state == 'T';
}

/* Stops the service, and starts a thread that waits for it to destroy an id. */
static pthread_t hold_up_destroying(struct rdma_cm_id *id)
{
	CHECK_OK(kill(service_pid(), SIGSTOP));
	WAIT_UNTIL(is_stopping(service_pid()));
	return start_until_in(SYS_recvmsg, destroy_id, id);
}

static struct rdma_cm_id *id_with_an_event(void)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);

	CHECK_OK(rdma_resolve_addr(id, NULL, address(LOOPBACK, 1), DEADLINE_MS));
	CHECK(is_readable(id->channel->fd, DEADLINE_MS));
	return id;
}

TEST(a_wait_for_an_event_leaves_a_reused_number_alone)
{
	struct rdma_event_channel *channel = id_with_an_event()->channel;
	pthread_t destroyer = hold_up_destroying(new_id(new_channel(), RDMA_PS_TCP));

	start_until_in(SYS_futex, get_event, channel);
	plant_a_byte(channel->fd);
	CHECK_OK(kill(service_pid(), SIGCONT));
	CHECK_OK(pthread_join(destroyer, NULL));
	sleep_ms(5 * QUIET_MS);
	CHECK(is_readable(channel->fd, 0));
}

TEST(withdrawing_an_event_leaves_a_reused_number_alone)
{
	struct rdma_cm_id *id = id_with_an_event();
	struct rdma_event_channel *channel = id->channel;
	pthread_t destroyer = hold_up_destroying(id);

	plant_a_byte(channel->fd);
	CHECK_OK(kill(service_pid(), SIGCONT));
	CHECK_OK(pthread_join(destroyer, NULL));
	CHECK(is_readable(channel->fd, 0));
}

/* The program cannot tell that its threads are paused for a swap. */
#include <fcntl.h>
#include <glob.h>
#include <linux/userfaultfd.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "support/bystanders.h"
#include "support/filter.h"
#include "support/remote.h"
#include "support/rounds.h"
#include "support/usage.h"

MODES(mapped);

#define SIZE WRITTEN_SIZE

/* Two pauses. */
static void swap(struct endpoint *ep, uint8_t *memory)
{
	CHECK_OK(ibv_dereg_mr(ADOPT(ep, memory, SIZE)));
	WAIT_UNTIL(!count_adopted(memory, SIZE));
}

static void unexpected(int signal)
{
	FAIL("signal %d", signal);
}

TEST(threads_lose_no_write_and_sleep_on)
{
	NEED_PAUSES();
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = start_writers();
	long descriptors;

	start_sleepers(true);
	signal(SIGCHLD, unexpected);
	descriptors = usage_of(getpid()).descriptors;
	for (long round = test_rounds(100); round; round--) {
		unsigned long sweeps = writer_sweeps;

		swap(ep, memory);
		WAIT_UNTIL(writer_sweeps > sweeps);
	}
	CHECK_EQ(count_mappings(memory - PAGE, SIZE + 2 * PAGE), 1);
	CHECK_EQ(usage_of(getpid()).descriptors, descriptors);
	CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
}

static long bare_epoll_wait(long set, struct epoll_event *event, long ms)
{
	return syscall(SYS_epoll_pwait, set, event, 1, ms, NULL, 0);
}

static atomic_int timeouts;

static void *keep_timing_out(void *unused)
{
	struct epoll_event event;

	for (int set = epoll_create1(0);; timeouts++) {
		uint64_t start = now_ns();

		CHECK_EQ(bare_epoll_wait(set, &event, 40), 0);
		CHECK_GE(now_ns() - start, 40 * 1000 * 1000);
	}
	return NULL;
}

TEST(time_outs_end_however_often_it_pauses)
{
	NEED_PAUSES();
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);

	start_thread(keep_timing_out, NULL);
	for (uint64_t start = now_ns(); timeouts < 5; swap(ep, memory))
		CHECK_LE(now_ns() - start, DEADLINE_MS * 1000000ull);
}

static int stream[2];
static atomic_int transfers;

/* Far more than a socket holds, so that each call blocks partway. */
#define MESSAGE MIB

static void *keep_sending(void *unused)
{
	uint8_t *data = map_pattern(MESSAGE, 1);
	struct iovec parts[] = { { data, 1000 }, { data + 1000, MESSAGE - 1000 } };

	for (; !usleep(500); transfers++)
		switch (transfers % 4) {
		case 0:
			CHECK_EQ(write(stream[0], data, MESSAGE), MESSAGE);
			break;
		case 1:
			CHECK_EQ(writev(stream[0], parts, 2), MESSAGE);
			break;
		case 2:
			CHECK_EQ(send(stream[0], data, MESSAGE, 0), MESSAGE);
			break;
		default:
			CHECK_EQ(sendmsg(stream[0], &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, 0),
				 MESSAGE);
		}
	return NULL;
}

static void *keep_receiving(void *unused)
{
	uint8_t *data = map_pages(NULL, MESSAGE), *sent = map_pattern(MESSAGE, 1);
	struct iovec parts[] = { { data, 5000 }, { data + 5000, MESSAGE - 5000 } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };
	int zeros = open("/dev/zero", O_RDONLY);

	for (int round = 0;; round++) {
		CHECK_EQ(read(zeros, data, MESSAGE), MESSAGE);
		CHECK_EQ(round % 2 ? recv(stream[1], data, MESSAGE, MSG_WAITALL) :
				     recvmsg(stream[1], &message, MSG_WAITALL), MESSAGE);
		CHECK_OK(memcmp(data, sent, MESSAGE));
	}
	return NULL;
}

static void start_transfers(void)
{
	CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, stream));
	start_thread(keep_sending, NULL);
	start_thread(keep_receiving, NULL);
}

TEST(blocking_transfers_are_whole)
{
	NEED_PAUSES();
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);

	start_transfers();
	for (long round = test_rounds(100); round > 0 || transfers < 100; round--)
		swap(ep, memory);
}

static atomic_int handled, interrupted;
static atomic_int waiter;
static bool tracers_are_killed;

static void count_signal(int signal)
{
	handled++;
}

static void *wait_for_signals(void *unused)
{
	struct epoll_event event;
	sigset_t none;

	sigemptyset(&none);
	for (int set = epoll_create1(0);; interrupted = handled) {
		CHECK(epoll_pwait(set, &event, 1, -1, &none) == -1 && errno == EINTR);
		CHECK(handled > interrupted || tracers_are_killed);
	}
	return NULL;
}

/* Each signal must be handled, and must end one wait. */
static void *keep_signalling(void *unused)
{
	pthread_t thread = start_thread(wait_for_signals, NULL);

	for (int sent = 1;; sent++) {
		CHECK_OK(pthread_kill(thread, SIGRTMIN));
		WAIT_UNTIL(interrupted >= sent);
		CHECK_EQ(interrupted, sent);
		CHECK_EQ(handled, sent);
	}
	return NULL;
}

static void start_signals(void)
{
	sigset_t blocked;

	sigemptyset(&blocked);
	sigaddset(&blocked, SIGRTMIN);
	CHECK_OK(pthread_sigmask(SIG_BLOCK, &blocked, NULL));
	signal(SIGRTMIN, count_signal);
	start_thread(keep_signalling, NULL);
}

TEST(signals_arrive_and_still_interrupt)
{
	NEED_PAUSES();
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);

	start_signals();
	for (long round = test_rounds(100); round > 0 || handled < 100; round--)
		swap(ep, memory);
}

static atomic_ulong births;

/* Each thread counts itself in the memory, and starts the next. */
static void *be_born(void *memory)
{
	CHECK_EQ((*(volatile uint64_t *)memory)++, births++);
	CHECK_OK(pthread_detach(start_thread(be_born, memory)));
	return NULL;
}

TEST(threads_that_are_born_meanwhile_lose_no_write)
{
	NEED_PAUSES();
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pages(NULL, SIZE);

	start_thread(be_born, memory);
	for (long round = test_rounds(50); round > 0 || births < 100; round--)
		swap(ep, memory);
}

static pid_t field_of(pid_t process, pid_t thread, const char *name)
{
	char path[64], text[1024] = "", *found;
	int file;

	snprintf(path, sizeof(path), "/proc/%d/task/%d/status", process, thread);
	file = open(path, O_RDONLY);
	(void)!read(file, text, sizeof(text) - 1);
	close(file);
	found = strstr(text, name);
	return found ? atoi(found + strlen(name)) : 0;
}

static void *tell_thread_id(void *id)
{
	*(atomic_int *)id = gettid();
	for (;;)
		pause();
	return NULL;
}

static pid_t start_named_thread(void)
{
	start_thread(tell_thread_id, &waiter);
	WAIT_UNTIL(waiter);
	return waiter;
}

/* Kills the process that holds `thread`, or that one's parent, at any point of a pause. */
static void __attribute__((noreturn)) keep_killing(pid_t program, pid_t thread, atomic_int *kills)
{
	for (;;) {
		pid_t tracer = field_of(program, thread, "TracerPid:");
		pid_t keeper = tracer ? field_of(tracer, tracer, "PPid:") : 0;

		if (!keeper || field_of(keeper, keeper, "PPid:") != program)
			continue;
		for (uint64_t end = now_ns() + random_below(600 * 1000); now_ns() < end;)
			;
		if (field_of(program, thread, "TracerPid:") == tracer)
			*kills += !kill(random_below(4) ? tracer : keeper, SIGKILL);
		/* The other of the two must live to finish the work. */
		WAIT_UNTIL(field_of(program, thread, "TracerPid:") != tracer);
		sleep_ms(random_below(5));
	}
}

TEST(a_tracer_that_is_killed_does_no_harm)
{
	NEED_PAUSES();
	atomic_int *kills = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t program = getpid(), thread = start_named_thread(), killer = fork_bound();
	struct endpoint *ep;
	uint8_t *memory;

	if (!killer)
		keep_killing(program, thread, kills);
	ep = endpoint_open(OPTIONS());
	memory = start_writers();
	start_sleepers(true);
	tracers_are_killed = true;
	start_signals();
	for (uint64_t start = now_ns(); *kills < test_rounds(20);) {
		CHECK_OK(ibv_dereg_mr(register_memory(ep, memory, SIZE)));
		CHECK_LE(now_ns() - start, (*kills + 1) * (DEADLINE_MS * 1000000ull));
	}
	CHECK_OK(kill(killer, SIGKILL));
	WAIT_UNTIL(!count_adopted(memory, SIZE));
	swap(ep, memory);
}

static void check_stays_copied(struct endpoint *ep, uint8_t *memory, const char *way)
{
	struct ibv_mr *mr = register_memory(ep, memory, SIZE);

	CHECK(!is_adopted(memory));
	CHECK(region_is(mr, way));
	CHECK_CARRIES_DATA(ep, mr);
	CHECK_OK(ibv_dereg_mr(mr));
}

static void deny_ptrace(uint32_t action)
{
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = start_writers();
	struct ibv_mr *earlier = ADOPT(ep, memory, SIZE);
	unsigned long sweeps;

	start_sleepers(true);
	filter_call(SYS_ptrace, action);
	check_stays_copied(ep, map_pattern(SIZE, 1), "copied: ptrace is denied");
	CHECK_OK(ibv_dereg_mr(earlier));
	CHECK(!is_adopted(memory));
	sweeps = writer_sweeps;
	WAIT_UNTIL(writer_sweeps > sweeps + 4);
}

/* As before Linux 5.14, which has no MADV_POPULATE_WRITE. */
TEST(pages_that_cannot_be_copied_back_stay_in_their_file)
{
	NEED_PAUSES();
	struct endpoint *ep = endpoint_open(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_mr *regions[] = { ADOPT(ep, memory, SIZE), ADOPT(ep, map_pattern(SIZE, 2), SIZE) };

	start_idle_thread();
	filter_call(SYS_ptrace, SECCOMP_RET_ERRNO | EPERM);
	filter_call(SYS_madvise, SECCOMP_RET_ERRNO | EINVAL);
	FOR_EACH(mr, regions)
		CHECK_OK(ibv_dereg_mr(*mr));
	CHECK_PATTERN(memory, SIZE, 1);
}

TEST(without_ptrace_memory_is_copied)
{
	NEED_PAUSES();
	deny_ptrace(SECCOMP_RET_ERRNO | EPERM);
}

TEST(a_filter_that_kills_for_ptrace_spares_the_program)
{
	NEED_PAUSES();
	deny_ptrace(SECCOMP_RET_KILL_PROCESS);
}

/* The remote does what gdb and strace do. */
static uint64_t attach(struct endpoint *ep, const struct request *thread)
{
	return ptrace(PTRACE_SEIZE, (pid_t)thread->addr, 0, 0);
}

TEST(under_a_debugger_memory_is_copied)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());

	start_sleepers(true);
	CHECK_OK(remote_call(ep, attach, REQUEST(.addr = start_named_thread())));
	check_stays_copied(ep, map_pattern(SIZE, 1), "copied: a debugger or strace is attached");
}

static bool a_thread_sleeps_in(long call)
{
	bool found = false;
	glob_t files;

	CHECK_OK(glob("/proc/self/task/*/syscall", 0, NULL, &files));
	for (char **path = files.gl_pathv; *path; path++) {
		FILE *file = fopen(*path, "r");
		long number;

		found |= file && fscanf(file, "%ld", &number) == 1 && number == call;
		if (file)
			fclose(file);
	}
	globfree(&files);
	return found;
}

static atomic_bool is_released;

/* No hook finishes this call, so it shows a pause. Once it is awake, one may cut it short. */
static void *write_and_block(void *unused)
{
	uint8_t *data = map_pattern(MESSAGE, 1);
	long moved = syscall(SYS_write, stream[0], data, MESSAGE);

	CHECK(is_released && moved > 0);
	CHECK_EQ(write(stream[0], data + moved, MESSAGE - moved), MESSAGE - moved);
	return NULL;
}

static pthread_t block_a_writer(void)
{
	pthread_t writer;

	CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, stream));
	writer = start_thread(write_and_block, NULL);
	WAIT_UNTIL(a_thread_sleeps_in(SYS_write));
	return writer;
}

static void release_writer(pthread_t writer)
{
	is_released = true;
	CHECK_EQ(recv(stream[1], map_pages(NULL, MESSAGE), MESSAGE, MSG_WAITALL), MESSAGE);
	CHECK_OK(pthread_join(writer, NULL));
}

TEST(a_blocked_write_puts_the_pause_off, once)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());
	struct ibv_mr *mr = register_memory(ep, map_pattern(SIZE, 1), SIZE);
	pthread_t writer = block_a_writer();

	WAIT_UNTIL((CHECK_CARRIES_DATA(ep, mr), region_is(mr, "copied: a thread is in a system call")));
	release_writer(writer);
	WAIT_UNTIL((CHECK_CARRIES_DATA(ep, mr), is_adopted(mr->addr)));
}

TEST(pages_that_wait_to_be_given_back_can_be_registered_and_protected)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());
	uint8_t *memory = map_pattern(SIZE, 1);
	struct ibv_mr *mr = ADOPT(ep, memory, SIZE);
	pthread_t writer = block_a_writer();

	CHECK_OK(ibv_dereg_mr(mr));
	mr = register_memory(ep, memory, SIZE);
	CHECK_OK(mprotect(memory, SIZE, PROT_READ));
	release_writer(writer);
	swap(ep, map_pattern(SIZE, 3));
	CHECK_PATTERN(memory, SIZE, 1);
	REMOTE_DOES(ep, IBV_WR_RDMA_READ, (uintptr_t)memory, mr->rkey, SIZE, 1);
	CHECK_OK(ibv_dereg_mr(mr));
	WAIT_UNTIL(!count_adopted(memory, SIZE));
	CHECK_PATTERN(memory, SIZE, 1);
}

ssize_t __recv_chk(int socket, void *data, size_t size, size_t room, int flags);

static void *receive_two_bytes(void *is_bare)
{
	char data[2];

	if (is_bare)
		CHECK(syscall(SYS_recvfrom, stream[1], data, 2, MSG_WAITALL, NULL, NULL) > 0 &&
		      is_released);
	else
		CHECK_EQ(__recv_chk(stream[1], data, 2, sizeof(data), MSG_WAITALL), 2);
	return NULL;
}

/* A fortified call is finished like a plain one. A bare one that sleeps puts the pause off. */
TEST(half_a_receive_is_never_returned, once)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());

	CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, stream));
	for (long bare = 0; bare < 2; bare++) {
		struct ibv_mr *mr = register_memory(ep, map_pattern(SIZE, 1), SIZE);
		const char *way = bare ? "copied: a thread is in a system call" : "mapped";
		pthread_t reader;

		CHECK_EQ(write(stream[0], "a", 1), 1);
		reader = start_thread(receive_two_bytes, (void *)bare);
		WAIT_UNTIL(a_thread_sleeps_in(SYS_recvfrom));
		WAIT_UNTIL((CHECK_CARRIES_DATA(ep, mr), region_is(mr, way)));
		is_released = bare;
		CHECK_EQ(write(stream[0], "b", 1), 1);
		CHECK_OK(pthread_join(reader, NULL));
	}
}

/* Nobody reads the descriptor, so a fault or an event would hang the case. */
TEST(userfaultfd_keeps_its_watch_and_sees_no_fault)
{
	NEED_PAUSES();
	struct endpoint *ep = with_remote(OPTIONS());
	int watch = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
	size_t size = 80 * MIB;
	uint8_t *memory = map_pages(NULL, size);
	struct uffdio_api api = { UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMAP };
	struct uffdio_register range = { { (uintptr_t)memory, size }, UFFDIO_REGISTER_MODE_WP };

	if (watch < 0 || ioctl(watch, UFFDIO_API, &api) || ioctl(watch, UFFDIO_REGISTER, &range))
		skip("the kernel refuses userfaultfd");
	start_idle_thread();
	check_stays_copied(ep, memory, "copied: userfaultfd watches it");
	register_memory(ep, memory, size);
	CHECK_EQ(resident_pages(memory, size), size / PAGE);
}

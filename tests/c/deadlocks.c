/* Verbs that meet signal handlers, fork handlers, the loader and each other. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "cm.h"
#include "support/bystanders.h"

static struct rdma_cm_id *volatile doomed;

static void end_connection(int signal)
{
	CHECK_OK(rdma_disconnect(doomed));
	CHECK_OK(rdma_destroy_id(doomed));
	doomed = NULL;
}

/* Most of such a poll is spent with the sockets locked, and then the handler is slow. */
TEST(a_handler_ends_a_connection_inside_a_poll, packets)
{
	enum { TRIES = 20, SLOW_NS = 100000000 };
	struct pair pair = connect_ids(LOOPBACK, LOOPBACK);
	uint64_t start;
	struct ibv_wc wc;
	int tries = 0;

	signal(SIGALRM, end_connection);
	do {
		doomed = connect_ids(LOOPBACK, LOOPBACK).active;
		check_carries(pair.active, pair.passive);
		start = now_ns();
		ualarm(1000, 0);
		while (doomed)
			CHECK_EQ(ibv_poll_cq(pair.passive->recv_cq, 1, &wc), 0);
	} while (++tries < TRIES && now_ns() - start < SLOW_NS);
	check_carries(pair.active, pair.passive);
}

static void *await_event(void *context)
{
	struct ibv_async_event event;

	ibv_get_async_event(context, &event);
	return NULL;
}

TEST(closing_the_device_wakes_no_reader_of_events)
{
	enum { SERVICE_LINGERS_MS = 2500 };
	struct ibv_context *context = open_device();
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, await_event, context));
	sleep_ms(10 * QUIET_MS);
	CHECK_OK(ibv_close_device(context));
	sleep_ms(SERVICE_LINGERS_MS);
	CHECK_EQ(pthread_tryjoin_np(thread, NULL), EBUSY);
}

static struct ibv_context *used_before_fork;
static int joined = -1;

static void *make_cq(void *context)
{
	return MUST(ibv_create_cq(context, 1, NULL, MUST(ibv_create_comp_channel(context)), 0));
}

static void wait_for_a_verb(void)
{
	struct timespec deadline = { .tv_sec = time(NULL) + DEADLINE_MS / 1000 };
	pthread_t thread;

	if (used_before_fork) {
		CHECK_OK(pthread_create(&thread, NULL, make_cq, used_before_fork));
		joined = pthread_timedjoin_np(thread, NULL, &deadline);
	}
}

static void watch_forks(void)
{
	CHECK_OK(pthread_atfork(wait_for_a_verb, NULL, NULL));
}

/* This runs before every library's constructor. */
__attribute__((used, section(".preinit_array"))) static void (*early)(void) = watch_forks;

TEST(an_early_fork_handler_waits_for_a_verb)
{
	used_before_fork = open_device();
	if (!fork())
		_exit(0);
	CHECK_OK(joined);
}

static int dlopens;

void *dlopen(const char *file, int flags)
{
	dlopens++;
	return ((typeof(&dlopen))dlsym(RTLD_NEXT, "dlopen"))(file, flags);
}

/* libibverbs holds its list's lock meanwhile, which a constructor may want under the loader's. */
TEST(only_the_first_listing_calls_the_loader)
{
	MUST(ibv_get_device_list(NULL));
	CHECK_GE(dlopens, 1);
	dlopens = 0;
	MUST(ibv_get_device_list(NULL)[0]);
	CHECK_EQ(dlopens, 0);
}

void _IO_list_lock(void), _IO_list_unlock(void);

/* As an allocator does whose `munmap` another library has patched: fork takes its lock too. */
static void *unmap_under_a_lock_of_libc(void *is_locked)
{
	uint8_t *pages = map_pages(NULL, PAGE);

	_IO_list_lock();
	*(atomic_bool *)is_locked = true;
	sleep_ms(QUIET_MS);
	CHECK_OK(munmap(pages, PAGE));
	_IO_list_unlock();
	return NULL;
}

TEST(fork_waits_for_a_thread_that_unmaps)
{
	atomic_bool is_locked = false;
	pid_t child;

	endpoint_open(OPTIONS());
	start_thread(unmap_under_a_lock_of_libc, &is_locked);
	WAIT_UNTIL(is_locked);
	alarm(DEADLINE_MS / 1000);
	child = fork();
	if (!child)
		_exit(0);
	CHECK_EQ(waitpid(child, NULL, 0), child);
}

static void *volatile spare_page;
static volatile long handled;

static void protect_spare_page(int signal)
{
	handled += !mprotect(spare_page, PAGE, PROT_READ);
}

TEST(a_handler_changes_mappings_inside_a_hook)
{
	struct itimerval often = { { 0, 50 }, { 0, 50 } };

	endpoint_open(OPTIONS());
	spare_page = map_pages(NULL, PAGE);
	signal(SIGALRM, protect_spare_page);
	CHECK_OK(setitimer(ITIMER_REAL, &often, NULL));
	while (handled < 5000)
		CHECK_OK(mprotect(spare_page, PAGE, PROT_READ));
	CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){}, NULL));
}

/* A process ends with its last thread, as if by exit(0), although the device has a thread too. */
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

#include "support/remote.h"
#include "support/usage.h"

MODES(once, virtio);

static struct endpoint *ep;
static pthread_t main_thread;
static int report[2];

static void say(char step)
{
	CHECK_EQ(write(report[1], &step, 1), 1);
}

/* The device still works, and the handler has the program's signal mask. */
static void at_exit(void)
{
	sigset_t mask;

	CHECK_OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
	CHECK(!sigismember(&mask, SIGTERM));
	endpoint_close(endpoint_open(OPTIONS()));
	endpoint_close(ep);
	say('e');
}

/* Runs `program` in a child, whose reports must be `steps`. */
static void check_ends(void (*program)(void), const char *steps)
{
	char seen[8] = "";
	pid_t child;
	int status;

	CHECK_OK(pipe(report));
	if (!(child = fork_bound())) {
		main_thread = pthread_self();
		CHECK_OK(atexit(at_exit));
		program();
		pthread_exit(NULL);
	}
	close(report[1]);
	WAIT_UNTIL(waitpid(child, &status, WNOHANG) == child);
	CHECK_EQ(status, 0);
	CHECK_EQ(read(report[0], seen, sizeof(seen) - 1), strlen(steps));
	CHECK(!strcmp(seen, steps));
}

static pthread_t start(void *(*body)(void *))
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, body, NULL));
	return thread;
}

static void open_it(void)
{
	ep = endpoint_open(OPTIONS());
}

static void *opener(void *unused)
{
	open_it();
	return NULL;
}

TEST(the_main_thread_is_last)
{
	check_ends(open_it, "e");
	/* Now the child inherits a device that is open. */
	open_it();
	check_ends(open_it, "e");
}

static void *outlive_main(void *unused)
{
	CHECK_OK(pthread_join(main_thread, NULL));
	if (!ep)
		open_it();
	sleep_ms(10 * QUIET_MS);
	say('w');
	return NULL;
}

static void leave_a_worker(void)
{
	start(outlive_main);
}

static void open_and_leave_a_worker(void)
{
	open_it();
	leave_a_worker();
}

TEST(a_thread_that_never_used_the_device_is_last)
{
	check_ends(open_and_leave_a_worker, "we");
}

TEST(the_device_is_opened_after_the_main_thread_has_ended)
{
	check_ends(leave_a_worker, "we");
}

static long wakeups_of_other_threads(void)
{
	DIR *tasks = MUST(opendir("/proc/self/task"));
	long count = 0;

	for (struct dirent *task; (task = readdir(tasks));)
		if (atoi(task->d_name) && atoi(task->d_name) != getpid())
			count += status_field(atoi(task->d_name), "voluntary_ctxt_switches:");
	closedir(tasks);
	return count;
}

static void open_in_a_thread_and_idle(void)
{
	long before;

	CHECK_OK(pthread_join(start(opener), NULL));
	WAIT_UNTIL(usage_of(getpid()).threads == 2);
	WAIT_UNTIL((before = wakeups_of_other_threads(), sleep_ms(250),
		    wakeups_of_other_threads() == before));
	say('i');
}

TEST(nothing_polls_while_the_main_thread_lives)
{
	check_ends(open_in_a_thread_and_idle, "ie");
}

static void open_and_close_everything(void)
{
	open_it();
	for (int fd = 256; fd < 300; fd++)
		close(fd);
	CHECK_OK(ibv_close_device(ep->context));
	open_it();
}

TEST(the_device_has_been_lost_and_opened_again)
{
	check_ends(open_and_close_everything, "e");
}

#include <signal.h>
#include <sys/auxv.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "pages.h"
#include "trace.h"

void watched_from_here(struct peer *watcher)
{
	peer_sync(watcher);
	peer_sync(watcher);
	CHECK_OK(raise(SIGUSR1));
}

void watched_until_here(void)
{
	CHECK_OK(raise(SIGUSR1));
}

static int next_stop(const struct peer *watched)
{
	int status;

	CHECK_EQ(waitpid(watched->pid, &status, __WALL), watched->pid);
	CHECK(WIFSTOPPED(status));
	return WSTOPSIG(status);
}

static void attach(struct peer *watched)
{
	peer_sync(watched);
	CHECK_OK(ptrace(PTRACE_SEIZE, watched->pid, NULL, PTRACE_O_TRACESYSGOOD));
	peer_sync(watched);
	CHECK_EQ(next_stop(watched), SIGUSR1);
}

/* Runs to the next stop. Returns false at the end of what is watched, and lets the process go. */
static bool resume(const struct peer *watched, int request)
{
	int signal;

	CHECK_OK(ptrace(request, watched->pid, NULL, NULL));
	signal = next_stop(watched);
	if ((signal & 0x7f) == SIGTRAP)
		return true;
	CHECK_EQ(signal, SIGUSR1);
	CHECK_OK(ptrace(PTRACE_DETACH, watched->pid, NULL, NULL));
	return false;
}

bool is_reading_the_clock(const struct peer *stepped)
{
	siginfo_t trap;

	CHECK_OK(ptrace(PTRACE_GETSIGINFO, stepped->pid, NULL, &trap));
	return (uintptr_t)trap.si_addr - getauxval(AT_SYSINFO_EHDR) < 2 * PAGE;
}

int count_instructions(struct peer *watched)
{
	int count = 0;

	attach(watched);
	while (resume(watched, PTRACE_SINGLESTEP))
		count += !is_reading_the_clock(watched);
	return count;
}

int count_successful_calls(struct peer *watched, long number, uint64_t first_argument)
{
	bool matches = false;
	int count = 0;

	attach(watched);
	while (resume(watched, PTRACE_SYSCALL)) {
		struct __ptrace_syscall_info call;

		CHECK(ptrace(PTRACE_GET_SYSCALL_INFO, watched->pid, sizeof(call), &call) > 0);
		if (call.op == PTRACE_SYSCALL_INFO_ENTRY)
			matches = call.entry.nr == number && call.entry.args[0] == first_argument;
		else
			count += matches && !call.exit.is_error;
	}
	return count;
}

/* What the machine can do with no RDMA device in the way. */
#define _GNU_SOURCE
#include <err.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench.h"

static void spin_until(_Atomic long *word, long value)
{
	while (atomic_load_explicit(word, memory_order_acquire) != value)
		;
}

/* One way of a ping-pong in which each side spins on a cache line that the other writes. */
static void cache_line(const struct run *run)
{
	char *pages = alloc_shared(2 * PAGE);
	_Atomic long *ping = (void *)pages, *pong = (void *)(pages + PAGE);
	pid_t child = fork_pinned(run);
	double start = 0;

	/* The first round waits for the child to start, and is not timed. */
	for (long round = 1; round <= run->iterations + 1; round++) {
		if (round == 2)
			start = now_ns();
		if (child) {
			atomic_store_explicit(ping, round, memory_order_release);
			spin_until(pong, round);
		} else {
			spin_until(ping, round);
			atomic_store_explicit(pong, round, memory_order_release);
		}
	}
	if (child) {
		printf("%f\n", (now_ns() - start) / run->iterations / 2);
		waitpid(child, NULL, 0);
	}
}

/* One buffer copied to another again and again, which is what ib_write_bw asks for. */
static void copy(const struct run *run)
{
	char *from = alloc_pages(run->size), *to = alloc_shared(run->size);
	double start;

	pin_to(run->client_cpu);
	start = now_ns();
	for (long i = 0; i < run->iterations; i++) {
		memcpy(to, from, run->size);
		/* Keeps the compiler from dropping the copies that nobody reads. */
		__asm__ volatile("" : : "r"(to) : "memory");
	}
	printf("%f\n", (now_ns() - start) / run->iterations);
}

/* The same into a sleeping process, with one system call for each message. */
static void vm_write(const struct run *run)
{
	struct iovec from = { alloc_pages(run->size), run->size };
	struct iovec to = { alloc_pages(run->size), run->size };
	pid_t child = fork_pinned(run);
	double start = now_ns();
	long done = 0;

	while (!child)
		pause();
	while (done < run->iterations &&
	       process_vm_writev(child, &from, 1, &to, 1, 0) == (ssize_t)run->size)
		done++;
	if (done == run->iterations)
		printf("%f\n", (now_ns() - start) / done);
	kill(child, SIGKILL);
	if (done != run->iterations)
		err(1, "process_vm_writev");
	waitpid(child, NULL, 0);
}

int main(int argc, char **argv)
{
	static const struct test tests[] = {
		{ "cache_line", cache_line },
		{ "memcpy", copy },
		{ "process_vm_writev", vm_write },
		{ NULL, NULL },
	};

	return bench_main(argc, argv, tests);
}

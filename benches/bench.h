/*
 * What the benchmark's C programs share. Each is run as
 *
 *	PROGRAM TEST SIZE ITERATIONS CLIENT_CPU SERVER_CPU
 *
 * forks its own peer, and prints only numbers. Most tests print one: nanoseconds per message.
 */
#ifndef BENCH_H
#define BENCH_H

#include <stddef.h>
#include <sys/types.h>

#define PAGE 4096

struct run {
	size_t size;
	long iterations;
	int client_cpu;
	int server_cpu;
};

struct test {
	const char *name;
	void (*run)(const struct run *run);
};

/* Runs the test that the command line names. The table ends with a NULL name. */
int bench_main(int argc, char **argv, const struct test *tests);

void pin_to(int cpu);

/* fork(), with the parent on the client's CPU and the child on the server's. */
pid_t fork_pinned(const struct run *run);

double now_ns(void);

/* Whole pages of ordinary memory, zeroed and already faulted in. */
void *alloc_pages(size_t size);

/* The same, shared with the processes that are forked afterwards. */
void *alloc_shared(size_t size);

#endif

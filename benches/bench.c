/* The command line, the clock and the pinning of the benchmark's C programs. */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "bench.h"

int bench_main(int argc, char **argv, const struct test *tests)
{
	struct run run;

	if (argc != 6)
		errx(2, "expected TEST SIZE ITERATIONS CLIENT_CPU SERVER_CPU");
	run = (struct run){
		.size = atol(argv[2]),
		.iterations = atol(argv[3]),
		.client_cpu = atoi(argv[4]),
		.server_cpu = atoi(argv[5]),
	};
	for (; tests->name; tests++) {
		if (!strcmp(tests->name, argv[1])) {
			tests->run(&run);
			return 0;
		}
	}
	errx(2, "no test named %s", argv[1]);
}

void pin_to(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		err(1, "cannot move to CPU %d", cpu);
}

pid_t fork_pinned(const struct run *run)
{
	pid_t child = fork();

	if (child < 0)
		err(1, "fork");
	pin_to(child ? run->client_cpu : run->server_cpu);
	return child;
}

double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

void *alloc_pages(size_t size)
{
	size_t rounded = (size + PAGE - 1) / PAGE * PAGE;
	void *pages = aligned_alloc(PAGE, rounded);

	if (!pages)
		err(1, "aligned_alloc");
	return memset(pages, 0, rounded);
}

void *alloc_shared(size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE,
			   MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (pages == MAP_FAILED)
		err(1, "mmap");
	return pages;
}

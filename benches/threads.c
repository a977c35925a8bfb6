/* Preloaded into a stock program to give it a second thread: BENCH_THREAD is "idle" or "busy". */
#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *idle(void *unused)
{
	for (;;)
		pause();
	return unused;
}

/* Writes to the heap and makes system calls, on the program's own core. */
static void *busy(void *unused)
{
	for (size_t size = 1;; size = size * 5 % 65521) {
		char *volatile block = malloc(size);

		memset(block, getppid(), size);
		free(block);
	}
	return unused;
}

__attribute__((constructor)) static void start(void)
{
	const char *kind = getenv("BENCH_THREAD");
	pthread_t thread;

	if (kind && pthread_create(&thread, NULL, strcmp(kind, "busy") ? idle : busy, NULL))
		errx(1, "cannot start a thread");
	/* The program's children get none. */
	unsetenv("BENCH_THREAD");
}

#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "bystanders.h"
#include "wait.h"

atomic_ulong writer_sweeps;

pthread_t start_thread(void *(*run)(void *), void *argument)
{
	pthread_t thread;

	CHECK_OK(pthread_create(&thread, NULL, run, argument));
	return thread;
}

/* Each writer counts its sweeps in one word of each page, so a lost write shows in the next. */
static void __attribute__((noreturn)) sweep(uint8_t *first, int *through_pipe)
{
	for (uint64_t count = 1;; count++, writer_sweeps++) {
		for (size_t offset = 0; offset < WRITTEN_SIZE; offset += PAGE) {
			volatile uint64_t *word = (uint64_t *)(first + offset);

			CHECK_EQ(*word, count - 1);
			if (through_pipe) {
				CHECK_EQ(write(through_pipe[1], &count, 8), 8);
				CHECK_EQ(read(through_pipe[0], (void *)word, 8), 8);
			} else {
				*word = count;
			}
		}
		/* One that sleeps often gets a turn in the middle of a swap, even on one core. */
		usleep(50);
	}
}

static void *write_directly(void *memory)
{
	sweep(memory, NULL);
}

static void *write_through_kernel(void *memory)
{
	int ends[2];

	CHECK_OK(pipe(ends));
	sweep((uint8_t *)memory + 64, ends);
}

uint8_t *start_writers(void)
{
	uint8_t *memory = memset(map_pages(NULL, 3 * WRITTEN_SIZE), 0, 3 * WRITTEN_SIZE);

	start_thread(write_directly, memory + WRITTEN_SIZE);
	start_thread(write_through_kernel, memory + WRITTEN_SIZE);
	WAIT_UNTIL(writer_sweeps > 4);
	return memory + WRITTEN_SIZE;
}

enum call { POLL, SLEEP, READ, RECV_ALL, EPOLL, SIGWAIT, TIMED_RECV, CALLS };

static atomic_int asleep;

static void *sleep_in(void *which)
{
	struct timeval long_time = { .tv_sec = 1 << 20 };
	int ends[2], set = epoll_create1(0);
	struct epoll_event event;
	sigset_t never;
	long result = 0;

	CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	sigemptyset(&never);
	sigaddset(&never, SIGRTMAX);
	asleep++;
	switch ((enum call)(uintptr_t)which) {
	case POLL:
		result = poll(NULL, 0, -1);
		break;
	case SLEEP:
		result = sleep(long_time.tv_sec);
		break;
	case READ:
		result = read(ends[0], &event, 1);
		break;
	case RECV_ALL:
		CHECK_EQ(write(ends[1], "", 1), 1);
		result = recv(ends[0], &event, 2, MSG_WAITALL);
		break;
	case EPOLL:
		result = epoll_wait(set, &event, 1, -1);
		break;
	case SIGWAIT:
		result = sigwaitinfo(&never, NULL);
		break;
	default:
		CHECK_OK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &long_time, sizeof(long_time)));
		result = recv(ends[0], &event, 1, 0);
	}
	FAIL("call %d returned %ld: %s", (int)(uintptr_t)which, result, strerror(errno));
}

void start_sleepers(bool all)
{
	uintptr_t count = all ? CALLS : RECV_ALL;

	for (uintptr_t which = 0; which < count; which++)
		start_thread(sleep_in, (void *)which);
	WAIT_UNTIL(asleep == count);
}

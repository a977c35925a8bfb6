/*
 * Two ranks swap data by messages, MPI_Put and MPI_Allreduce, and check every word. Each buffer is
 * a new mapping, often where the last one was, so a registration cache that misses an munmap shows.
 */
#include <mpi.h>
#include <sys/mman.h>

#include "support/check.h"

enum way { MESSAGE, PUT, SUM, WAYS };

static long word(int rank, int round, long index)
{
	return (index * 1000 + round) * 2 + rank;
}

static long exchange(enum way way, int rank, int round, long count)
{
	size_t size = count * sizeof(long);
	long *out = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	long *in = out + count;
	int peer = 1 - rank;
	MPI_Win window;

	CHECK(out != MAP_FAILED);
	for (long i = 0; i < count; i++)
		out[i] = word(rank, round, i);
	/* By default, MPI aborts on any error. */
	if (way == MESSAGE) {
		MPI_Sendrecv(out, count, MPI_LONG, peer, 0, in, count, MPI_LONG, peer, 0,
			     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	} else if (way == PUT) {
		MPI_Win_create(in, size, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
		MPI_Win_fence(0, window);
		MPI_Put(out, count, MPI_LONG, peer, 0, count, MPI_LONG, window);
		MPI_Win_fence(0, window);
		MPI_Win_free(&window);
	} else {
		MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	}
	for (long i = 0; i < count; i++)
		CHECK_EQ(in[i], word(peer, round, i) + (way == SUM ? word(rank, round, i) : 0));
	CHECK_OK(munmap(out, 2 * size));
	return size;
}

int main(int argc, char **argv)
{
	long bytes = 0;
	int rank, ranks, round = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	CHECK_EQ(ranks, 2);
	for (long count = 1; count <= 1 << 18; count *= 8)
		for (int turn = 0; turn < 3 * WAYS; turn++)
			bytes += exchange(turn % WAYS, rank, round++, count);
	printf("rank %d checked %ld bytes\n", rank, bytes);
	return MPI_Finalize();
}

/* Sums vectors of several sizes over all MPI ranks, and checks every element. */
#include <mpi.h>

#include "support/check.h"

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);

	for (long count = 1; count <= 1 << 18; count *= 64) {
		long *mine = MUST(calloc(count, sizeof(long)));
		long *sum = MUST(calloc(count, sizeof(long)));

		for (long i = 0; i < count; i++)
			mine[i] = (count + i) << 8 * rank;
		CHECK_OK(MPI_Allreduce(mine, sum, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD));
		for (long i = 0; i < count; i++)
			CHECK_EQ(sum[i], (count + i) * (((1L << 8 * ranks) - 1) / 255));
		free(mine);
		free(sum);
	}
	printf("rank %d of %d has the right sums\n", rank, ranks);
	return MPI_Finalize();
}

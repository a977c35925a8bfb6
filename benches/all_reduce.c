/* Run by mpirun as: all_reduce SIZE ITERATIONS. Prints the nanoseconds of one MPI_Allreduce. */
#include <err.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "expected SIZE ITERATIONS");

	long count = atol(argv[1]) / sizeof(long), iterations = atol(argv[2]);
	long *mine = calloc(count, sizeof(long)), *sums = calloc(count, sizeof(long));
	double start = 0;
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (long i = -iterations / 10; i < iterations; i++) {
		if (!i)
			start = MPI_Wtime();
		mine[count - 1] = i;
		MPI_Allreduce(mine, sums, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		if (sums[count - 1] != i * ranks)
			errx(1, "the sum is wrong");
	}
	if (!rank)
		printf("%f\n", (MPI_Wtime() - start) * 1e9 / iterations);
	return MPI_Finalize();
}

/*
 * An MPI job to break: it sums a vector over all ranks again and again, and checks every result.
 * It goes on for as many seconds as its argument says, and reports about once a second.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT (1 << 16)

static long mine[COUNT], sum[COUNT];

static void check_one_sum(int rank, int ranks, long round)
{
	for (long i = 0; i < COUNT; i++)
		mine[i] = (round + i) * (rank + 1);
	/* By default, MPI ends the job on any error. */
	MPI_Allreduce(mine, sum, COUNT, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (long i = 0; i < COUNT; i++) {
		if (sum[i] != (round + i) * ranks * (ranks + 1) / 2) {
			fprintf(stderr, "element %ld of sum %ld is wrong\n", i, round);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
	}
}

int main(int argc, char **argv)
{
	double seconds = argc > 1 ? atof(argv[1]) : 1, start, elapsed, next_report = 0;
	char node[MPI_MAX_PROCESSOR_NAME];
	int rank, ranks, length;
	long round = 0;

	setlinebuf(stdout);
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Get_processor_name(node, &length);

	start = MPI_Wtime();
	do {
		check_one_sum(rank, ranks, round++);
		/* All ranks must agree on when to stop. */
		elapsed = MPI_Wtime() - start;
		MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
		if (rank == 0 && elapsed >= next_report) {
			printf("%.1f s: sum %ld is right\n", elapsed, round);
			next_report = elapsed + 1;
		}
	} while (elapsed < seconds);
	printf("rank %d on %s checked %ld sums\n", rank, node, round);
	return MPI_Finalize();
}

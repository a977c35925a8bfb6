#!/bin/sh
# Takes node1's first NIC away from a running MPI job, and gives it back after some seconds.
#   mpicc -o mpi_sums examples/mpi_sums.c
#   softhca cluster --nodes 2 --expect-traffic -- examples/pull_cable.sh 2 ./mpi_sums 5
set -eu
seconds=$1
shift

mpirun --hostfile "$SOFTHCA_HOSTFILE" -n 2 "$@" &
job=$!

# Wait until the job has moved a megabyte, unless it ends first.
while kill -0 $job 2>/dev/null && ! softhca status | grep -Eq '^bytes [0-9]{7}'; do
	sleep 0.1
done
softhca port down --node node1 --device softhca0
echo "the cable is out"
{
	sleep "$seconds"
	softhca port up --node node1 --device softhca0
	echo "the cable is back"
} &

wait $job

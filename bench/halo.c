// A halo exchange between two MPI ranks: 1,000 messages of 64 bytes each way, whose sizes the receiver probes.
// Prints `halo 64 microseconds`: the median on the slower rank.
//   mpicc -O3 bench/halo.c -o target/halo && mpirun -n 2 target/halo
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MESSAGES = 1000, BYTES = 64, ROUNDS = 501 };

static int compare(const void *left, const void *right) {
  const double difference = *(const double *)left - *(const double *)right;
  return (difference > 0) - (difference < 0);
}

static void exchange(int other) {
  static unsigned char outgoing[MESSAGES][BYTES];
  static unsigned char incoming[MESSAGES][BYTES];
  static MPI_Request requests[MESSAGES];
  for (int number = 0; number < MESSAGES; number++) {
    for (int at = 0; at < BYTES; at++) {
      outgoing[number][at] = (unsigned char)number;
    }
    MPI_Isend(outgoing[number], BYTES, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[number]);
  }
  for (int number = 0; number < MESSAGES; number++) {
    MPI_Status status;
    int bytes = 0;
    MPI_Probe(other, 0, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    MPI_Recv(incoming[number], bytes, MPI_BYTE, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
  if (incoming[MESSAGES - 1][0] != (unsigned char)(MESSAGES - 1)) {
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

int main(int argc, char **argv) {
  int rank = 0;
  double times[ROUNDS];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int round = 0; round < ROUNDS; round++) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    exchange(1 - rank);
    times[round] = MPI_Wtime() - start;
  }
  MPI_Allreduce(MPI_IN_PLACE, times, ROUNDS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  qsort(times, ROUNDS, sizeof times[0], compare);
  if (rank == 0) {
    printf("halo %d %.3f\n", BYTES, times[ROUNDS / 2] * 1e6);
  }
  return MPI_Finalize();
}

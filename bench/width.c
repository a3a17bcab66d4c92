// What crates/rankwise/benches/width.rs measures, on two MPI ranks. Prints `name bytes microseconds`.
// With an argument, it measures the tables of sizes instead, as a peer for compare.py.
//   mpicc -O3 bench/width.c -o target/width && mpirun -n 2 target/width
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MESSAGES = 1000, BYTES = 64, FEWEST = 9, MOST = 301, LARGEST = 9600000, TOTAL = 64U << 20U, GROUP = 10 };

static _Alignas(BYTES) double input[TOTAL / sizeof(double)];
static _Alignas(BYTES) double output[TOTAL / sizeof(double)];
static int rank;
static int other;
static int count;

static int compare(const void *left, const void *right) {
  const double difference = *(const double *)left - *(const double *)right;
  return (difference > 0) - (difference < 0);
}

// Runs the statements on fresh input after a barrier, and prints the median on the slower rank.
#define ROW(name, ...)                                                             \
  do {                                                                             \
    double times[MOST];                                                            \
    const int bytes = count * (int)sizeof(double);                                 \
    const int wanted = TOTAL / (bytes + 1);                                        \
    const int rounds = wanted < FEWEST ? FEWEST : (wanted > MOST ? MOST : wanted); \
    for (int round = 0; round < rounds; round++) {                                 \
      const double start = prepare(round);                                         \
      __VA_ARGS__;                                                                 \
      times[round] = MPI_Wtime() - start;                                          \
    }                                                                              \
    report(name, times, rounds);                                                   \
  } while (0)

// A call in its blocking form and in its non-blocking one.
#define ROWS(name, blocking, started, ...)                                               \
  ROW(name, blocking(__VA_ARGS__, MPI_COMM_WORLD));                                      \
  ROW(name ",wait", MPI_Request request; started(__VA_ARGS__, MPI_COMM_WORLD, &request); \
      MPI_Wait(&request, MPI_STATUS_IGNORE))

static double prepare(int round) {
  for (int at = 0; at < count; at++) {
    input[at] = round;
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return MPI_Wtime();
}

static void report(const char *name, double *times, int rounds) {
  MPI_Allreduce(MPI_IN_PLACE, times, rounds, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  qsort(times, rounds, sizeof times[0], compare);
  if (rank == 0) {
    printf("%s %zu %.3f\n", name, count * sizeof(double), times[rounds / 2] * 1e6);
  }
}

// A receive of a length that is not known.
static void probe(void *into) {
  MPI_Status status;
  int bytes = 0;
  MPI_Probe(other, 0, MPI_COMM_WORLD, &status);
  MPI_Get_count(&status, MPI_BYTE, &bytes);
  MPI_Recv(into, bytes, MPI_BYTE, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

// Sends `messages` runs of `bytes` bytes, and takes in as many.
static void exchange(int messages, int bytes) {
  static MPI_Request requests[MESSAGES];
  for (long number = 0; number < messages; number++) {
    MPI_Isend((char *)input + (number * bytes), bytes, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[number]);
  }
  for (long number = 0; number < messages; number++) {
    probe((char *)output + (number * bytes));
  }
  MPI_Waitall(messages, requests, MPI_STATUSES_IGNORE);
}

static void group(void) {
  const long part = count / GROUP;
  for (long number = 0; number < GROUP; number++) {
    MPI_Allreduce(input + (number * part), output + (number * part), (int)part, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  }
}

// rankwise buffers no send, so the like of its send is the synchronous one.
static void transfer(int probed) {
  if (rank == 0) {
    MPI_Ssend(input, count, MPI_DOUBLE, other, 0, MPI_COMM_WORLD);
  } else if (probed) {
    probe(output);
  } else {
    MPI_Recv(output, count, MPI_DOUBLE, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
}

// NOLINTNEXTLINE(readability-function-cognitive-complexity): it is a table.
static void sized(void) {
  const int half = count / 2;
  const int halves[] = {half, half};
  const int starts[] = {0, half};
  ROWS("all_reduce", MPI_Allreduce, MPI_Iallreduce, input, output, count, MPI_DOUBLE, MPI_MAX);
  ROWS("reduce", MPI_Reduce, MPI_Ireduce, input, output, count, MPI_DOUBLE, MPI_MAX, 1);
  ROWS("reduce_scatter", MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, input, output, half, MPI_DOUBLE, MPI_MAX);
  ROWS("broadcast", MPI_Bcast, MPI_Ibcast, input, count, MPI_DOUBLE, 1);
  ROWS("all_gather", MPI_Allgather, MPI_Iallgather, input, half, MPI_DOUBLE, output, half, MPI_DOUBLE);
  ROWS("all_gather_v", MPI_Allgatherv, MPI_Iallgatherv, input, half, MPI_DOUBLE, output, halves, starts, MPI_DOUBLE);
  ROWS("gather", MPI_Gather, MPI_Igather, input, half, MPI_DOUBLE, output, half, MPI_DOUBLE, 1);
  ROWS("scatter", MPI_Scatter, MPI_Iscatter, input, half, MPI_DOUBLE, output, half, MPI_DOUBLE, 1);
  ROWS("all_to_all", MPI_Alltoall, MPI_Ialltoall, input, half, MPI_DOUBLE, output, half, MPI_DOUBLE);
  ROWS("all_to_all_v", MPI_Alltoallv, MPI_Ialltoallv, input, halves, starts, MPI_DOUBLE, output, halves, starts,
       MPI_DOUBLE);
  ROW("send_recv", MPI_Sendrecv(input, count, MPI_DOUBLE, other, 0, output, count, MPI_DOUBLE, other, 0, MPI_COMM_WORLD,
                                MPI_STATUS_IGNORE));
  ROW("send", transfer(0));
  ROW("group_of_10", group());
  ROW("message", transfer(1));
  ROW("sparse", exchange(1, bytes));
}

// NOLINTNEXTLINE(readability-function-cognitive-complexity): it is a table.
static void tables_of_sizes(void) {
  enum { STEP = 16 };
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (count = BYTES / sizeof(double); count <= TOTAL / (int)sizeof(double); count *= STEP) {
    const int whole = 2 * count;
    const int block = whole / ranks;
    ROW("all_reduce", MPI_Allreduce(input, output, whole, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD));
    ROW("reduce_scatter", MPI_Reduce_scatter_block(input, output, block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD));
    ROW("broadcast", MPI_Bcast(input, whole, MPI_FLOAT, 0, MPI_COMM_WORLD));
    ROW("all_gather", MPI_Allgather(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD));
    ROW("all_to_all", MPI_Alltoall(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD));
  }
}

int main(int argc, char **argv) {
  const int sizes[] = {160, 48000, LARGEST};
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (argc > 1) {
    tables_of_sizes();
    return MPI_Finalize();
  }
  other = 1 - rank;
  for (size_t size = 0; size < sizeof sizes / sizeof sizes[0]; size++) {
    count = sizes[size] / (int)sizeof(double);
    sized();
  }
  count = 0;
  ROW("barrier", MPI_Barrier(MPI_COMM_WORLD));
  ROW("split", MPI_Comm child; MPI_Comm_split(MPI_COMM_WORLD, 0, rank, &child); MPI_Comm_free(&child));
  ROW("halo", exchange(MESSAGES, BYTES));
  return MPI_Finalize();
}

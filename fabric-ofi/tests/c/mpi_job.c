// A short MPI job that checks its own data: large and small messages, probes, collectives, windows.
#include <mpi.h>
#include <stdio.h>

#define WANT(condition) \
    ((condition) ? 0 : (fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition), MPI_Abort(WORLD, 1)))
#define WORLD MPI_COMM_WORLD

enum { LONGEST = 1 << 18 };
static int rank, size, left, right, in[LONGEST], out[LONGEST];

static void ring(void) {
    for (int len = 1; len <= LONGEST; len *= 8) {
        for (int i = 0; i < len; i++) out[i] = rank * len + i;
        MPI_Sendrecv(out, len, MPI_INT, right, len, in, len, MPI_INT, left, len, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < len; i++) WANT(in[i] == left * len + i);
    }
}

static void probe_and_cancel(void) {
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    int count, cancelled;
    MPI_Issend(out, 5000, MPI_INT, right, 3, WORLD, &request);
    MPI_Mprobe(MPI_ANY_SOURCE, 3, WORLD, &message, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    WANT(count == 5000 && status.MPI_SOURCE == left);
    MPI_Mrecv(in, count, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Irecv(in, 1, MPI_INT, left, 4, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    WANT(cancelled);
}

static void all_to_all(void) {
    for (int i = 0; i < size; i++) out[i] = rank * size + i;
    MPI_Alltoall(out, 1, MPI_INT, in, 1, MPI_INT, WORLD);
    for (int i = 0; i < size; i++) WANT(in[i] == i * size + rank);
}

static void window(void) {
    static long cells[2];
    long mine = rank + 1, before;
    MPI_Win win;
    MPI_Win_create(cells, sizeof cells, sizeof *cells, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    MPI_Put(&mine, 1, MPI_LONG, right, 0, 1, MPI_LONG, win);
    MPI_Fetch_and_op(&mine, &before, MPI_LONG, 0, 1, MPI_SUM, win);
    MPI_Win_fence(0, win);
    WANT(cells[0] == left + 1 && cells[1] == (rank ? 0 : size * (size + 1) / 2));
    MPI_Win_free(&win);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
    ring(), probe_and_cancel(), all_to_all(), window();
    return MPI_Finalize();
}

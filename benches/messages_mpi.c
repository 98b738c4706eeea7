/* Prints the microseconds of one message between two ranks: messages_mpi lat|rate|bw BYTES COUNT. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64 };
static int rank, size;
static char *bytes;

static void ping_pong(int count)
{
    for (int turn = 0; turn < count; turn++)
        if (turn % 2 == rank)
            MPI_Send(bytes, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(bytes, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void stream(int count)
{
    MPI_Request requests[WINDOW];
    for (int done = 0; done < count; done += WINDOW) {
        for (int i = 0; i < WINDOW; i++)
            if (rank == 0)
                MPI_Isend(bytes, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
            else
                MPI_Irecv(bytes, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        if (rank == 0)
            MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv)
{
    void (*run)(int) = strcmp(argv[1], "lat") ? stream : ping_pong;
    int count = atoi(argv[3]) / WINDOW * WINDOW;
    size = atoi(argv[2]);
    bytes = memset(malloc(size), 1, size);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    run(count / 10);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    run(count);
    if (rank == 0)
        printf("%f\n", (MPI_Wtime() - start) * 1e6 / count);
    return MPI_Finalize();
}

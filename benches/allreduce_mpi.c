/* Prints the microseconds of one allreduce in place: allreduce_mpi BYTES COUNT. allreduce.rs is its twin. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static double lap(double *values, int len, int count)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int round = 0; round < count; round++) {
        values[0] = 1;
        MPI_Allreduce(MPI_IN_PLACE, values, len, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    return (MPI_Wtime() - start) * 1e6 / count;
}

int main(int argc, char **argv)
{
    int rank, size, len = atoi(argv[1]) / 8, count = atoi(argv[2]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double *values = calloc(len, sizeof *values);
    lap(values, len, count / 10);
    double micros = lap(values, len, count);
    if (rank == 0)
        printf("%f\n", micros);
    MPI_Finalize();
    return values[0] != size;
}

/* Noticing a launcher, and joining the other processes that it has started. */
#include <stdlib.h>

#include "base/error.h"
#include "base/module.h"
#include "ranks/ranks.h"

/* Open MPI's mpirun, other MPIs' mpiexec, and Slurm's srun. The innermost launcher comes first. */
static const char *const SIZE_VARIABLES[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};

static long launched_processes(void)
{
    for (size_t i = 0; i < ISO_COUNT(SIZE_VARIABLES); i++) {
        const char *size = getenv(SIZE_VARIABLES[i]);
        if (size)
            return strtol(size, NULL, 10);
    }
    return 1;
}

iso_status iso_ranks_join(iso_ranks **ranks)
{
    const long launched = launched_processes();
    *ranks = NULL;
    if (launched <= 1)
        return ISO_OK;
    iso_mpi_open_function *open =
        (iso_mpi_open_function *)iso_module_symbol("libisobit-mpi.so", "ISOBIT_MPI_MODULE", "iso_mpi_open");
    if (!open)
        return iso_fail(
            ISO_UNSUPPORTED,
            "this is one of %ld ranks, but this build has no MPI module (%s); build with Open MPI "
            "installed, or give each process --alone and its own --out",
            launched, iso_error_message());
    iso_peers *peers;
    ISO_TRY(open(ISOBIT_VERSION, iso_set_error, &peers));
    const int count = peers->count;
    if (count == launched)
        return iso_ranks_open(peers, ranks);
    peers->link.close(&peers->link, true);
    return iso_fail(ISO_INVALID,
                    "%ld processes were started, but MPI finds %d; use the mpirun of the MPI that isobit was "
                    "built with, srun --mpi=pmix, or --alone",
                    launched, count);
}

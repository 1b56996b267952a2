# Your site's settings, which every script here reads. Edit them, or set them in the environment.

# Modules to load, such as "openmpi/4.1 python/3.14".
: "${MPIFACT_MODULES:=}"
# The MPI library that mpi4py uses: mpich, openmpi, cray or intel. With site, srun uses the site's default plugin.
: "${MPIFACT_MPI:=site}"
# Options for every job, such as "--partition=compute --account=lab --time=4:00:00".
: "${MPIFACT_SBATCH:=}"
# The directory that holds mpifact. If it is not there, mpifact must be on the PATH.
: "${MPIFACT_BIN:=$MPIFACT_SCRIPTS/../.venv/bin}"

for name in $MPIFACT_MODULES; do module load "$name"; done
export PATH="$MPIFACT_BIN:$PATH"
case $MPIFACT_MPI in
    site | mpich | openmpi | cray | intel) ;;
    *) echo "MPIFACT_MPI must be site, mpich, openmpi, cray or intel, not $MPIFACT_MPI" >&2; exit 2 ;;
esac

# Setup and functions shared by the .sbatch scripts.
source "$MPIFACT_SCRIPTS/site.sh"
export SLURM_EXPORT_ENV=ALL  # Some sites configure srun to export no environment variables.

# Select the srun MPI plugin that the MPI library needs.
case $MPIFACT_MPI in
    site)  # The MPICH wheel needs PMI-2, which is also the best guess if the site has no MpiDefault.
        program=$(command -v mpifact)
        if [[ -z ${SLURM_MPI_TYPE:-} ]] && { [[ -e ${program%/*}/hydra_pmi_proxy ]] ||
            scontrol show config | grep -Eq '^MpiDefault *= *(none|\(null\))'; }; then
            export SLURM_MPI_TYPE=pmi2
        fi ;;
    mpich) export SLURM_MPI_TYPE=pmi2 ;;
    openmpi) export SLURM_MPI_TYPE=pmix ;;
    cray) export SLURM_MPI_TYPE=cray_shasta ;;
    intel)
        program=$(command -v srun)
        for library in "${program%/*}"/../lib{64,,/*}/libpmi2.so*; do
            [[ -e $library ]] && : "${I_MPI_PMI_LIBRARY:=$library}"
        done
        export SLURM_MPI_TYPE=pmi2 I_MPI_PMI_LIBRARY="${I_MPI_PMI_LIBRARY:?set it to the libpmi2.so of SLURM}" ;;
esac

# Runs mpifact. Exit status 75 means that a signal stopped it with a checkpoint saved, so the job is requeued.
resumable() {
    local status=0 job=$SLURM_JOB_ID
    # The SLURM_JOB_ID of an array's last task is the id of the whole array.
    [[ -n ${SLURM_ARRAY_JOB_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    srun $srun_options mpifact "$@" --resume || status=$?
    if ((status == 75)); then
        scontrol requeue "$job" && sleep 600  # SLURM ends this script.
    fi
    return "$status"
}
srun_options=

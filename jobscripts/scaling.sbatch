#!/usr/bin/env bash
# One fit on 1, 2, 4, ... of the job's tasks. Results go to DIR/N, and times to DIR/scaling.csv:
#   jobscripts/submit --ntasks=64 scaling.sbatch DIR sals train.h5 --iterations=10 --tolerance=0
#SBATCH --job-name=scaling
#SBATCH --signal=USR1@120 --requeue --open-mode=append
source "${MPIFACT_SCRIPTS:?submit this with jobscripts/submit}/job.sh"

output_directory=$1
table=processes,iterations,milliseconds
for ((tasks = 1; tasks <= SLURM_NTASKS; tasks *= 2)); do
    srun_options="--ntasks=$tasks --nodes=$((tasks < SLURM_JOB_NUM_NODES ? tasks : SLURM_JOB_NUM_NODES))"
    resumable "${@:2}" --no-text --output="$output_directory/$tasks" || exit
    table+=$'\n'$tasks,$(tail -n 1 "$output_directory/$tasks/performance.out" | cut -d, -f1,2)
done
echo "$table" >"$output_directory/scaling.csv"

#!/usr/bin/env bash
# A job array over a file that has a line of options for each fit. Line N's result goes to DIR/N:
#   jobscripts/submit --array=1-12 --ntasks=8 sweep.sbatch LINES DIR sals train.h5
#SBATCH --job-name=sweep
#SBATCH --signal=USR1@120 --requeue --open-mode=append
source "${MPIFACT_SCRIPTS:?submit this with jobscripts/submit}/job.sh"

line=$(sed -n "${SLURM_ARRAY_TASK_ID:?give --array}p" "$1")
read -ra options <<<"${line:?$1 has no line $SLURM_ARRAY_TASK_ID}"
resumable "${@:3}" "${options[@]}" --output="$2/$SLURM_ARRAY_TASK_ID"

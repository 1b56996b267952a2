#!/usr/bin/env bash
# Boolean factorization, with the options of mpifact dbtf:
#   jobscripts/submit --ntasks=64 dbtf.sbatch log.h5 --rank=30 -o blocks
#SBATCH --job-name=dbtf
#SBATCH --signal=USR1@120 --requeue --open-mode=append
source "${MPIFACT_SCRIPTS:?submit this with jobscripts/submit}/job.sh"

resumable dbtf "$@"

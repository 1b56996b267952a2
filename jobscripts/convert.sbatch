#!/usr/bin/env bash
# Writes a store, with the options of mpifact convert:
#   jobscripts/submit --ntasks=16 convert.sbatch train.tns -o train.h5
#SBATCH --job-name=convert
#SBATCH --signal=USR1@120 --requeue --open-mode=append
source "${MPIFACT_SCRIPTS:?submit this with jobscripts/submit}/job.sh"

resumable convert "$@"

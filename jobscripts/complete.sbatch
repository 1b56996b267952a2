#!/usr/bin/env bash
# Completion, with the options of mpifact sals or mpifact cdtf:
#   jobscripts/submit --ntasks=64 complete.sbatch sals train.h5 --test=test.tns -o model
#SBATCH --job-name=complete
#SBATCH --signal=USR1@120 --requeue --open-mode=append
source "${MPIFACT_SCRIPTS:?submit this with jobscripts/submit}/job.sh"

resumable "$@"

#!/usr/bin/env bash
# Runs one of the CDTF/SALS manual's commands: manual.sh run_cdtf_single.sh ARGUMENTS...
# MPIFACT_OPTIONS adds options of mpifact's own, such as --force.
set -euo pipefail
MPIFACT_SCRIPTS=$(cd "$(dirname "$0")" && pwd)
source "$MPIFACT_SCRIPTS/site.sh"

script=$(basename "$1")
shift
variant=${script#run_} && variant=${variant%_*}
case $variant in
    cdtf)         names="training output M Tout Tin N K regularization useWeight nonNegative lambda I" ;;
    sals)         names="training output M Tout Tin N K C useWeight lambda I" ;;
    cdtf_bias)    names="training output M Tout Tin N K regularization useWeight nonNegative lambda lambdaBias I" ;;
    sals_bias)    names="training output M Tout Tin N K C useWeight lambda lambdaBias I" ;;
    cdtf_coupled) names="training coupled_tensor output M Tout Tin Nx Ny K useWeight lambda I J" ;;
    sals_coupled) names="training coupled_tensor output M Tout Tin Nx Ny K C useWeight lambda I J" ;;
esac
[[ $script == *_slurm.sh ]] && names+=" memory"

refuse() {
    local usage=${names/ I/ I_1 ... I_N}
    printf '%s: %s\nusage: %s %s [test] [query]\n' "$script" "$1" "$script" "${usage/ J/ J_1 ... J_Ny}" >&2
    exit 2
}

model=parafac
read -ra options <<<"--init=random --tolerance=0 ${MPIFACT_OPTIONS:-}"  # Bash before 4.4 fails on an empty array.
for name in $names; do
    count=1
    case $name in I) count=$order ;; J) count=$coupled_order ;; esac
    (($# >= count)) || refuse "$name is missing"
    given=$(IFS=,; echo "${*:1:count}")
    shift "$count"
    case $name in M | N | Nx | Ny | memory)
        [[ $given =~ ^[1-9][0-9]*$ ]] || refuse "$name must be a whole number above 0, not $given" ;;
    esac
    case $name=$given in
        training=*) training=$given ;;
        output=*) output=$given ;;
        M=*) processes=$given ;;
        N=* | Nx=*) order=$given ;;
        Ny=*) coupled_order=$given ;;
        memory=*) megabytes=$given ;;
        coupled_tensor=*) options+=("--coupled=$given") ;;
        Tout=*) options+=("--iterations=$given") ;;
        Tin=*) options+=("--inner=$given") ;;
        K=*) options+=("--rank=$given") ;;
        C=*) options+=("--subset=$given") ;;
        I=*) options+=("--shape=$given") ;;
        J=*) options+=("--coupled-shape=$given") ;;
        lambda=*) options+=("--lambda=$given") ;;
        lambdaBias=*) options+=("--lambda-bias=$given") && model=bias ;;
        regularization=[12]) options+=("--penalty=l$given") ;;
        useWeight=1) options+=(--weighted) ;;
        nonNegative=1) options+=(--nonneg) ;;
        useWeight=0 | nonNegative=0) ;;
        *) refuse "$name cannot be $given" ;;
    esac
done
(($# <= 2)) || refuse "there are too many arguments"
arguments=("${variant%_*}" "$training" "--output=$output" "--model=$model" "${options[@]}")
arguments+=(${1:+"--test=$1"} ${2:+"--query=$2"})

if [[ $script == *_slurm.sh ]]; then
    "$MPIFACT_SCRIPTS/submit" --wait "--ntasks=$processes" "--mem-per-cpu=${megabytes}M" complete.sbatch "${arguments[@]}"
else
    ${MPIRUN:-mpirun} -n "$processes" mpifact "${arguments[@]}"
fi
# The manual calls the directory biased_terms, and its Java program bias_terms.
[[ $model != bias || -e $output/bias_terms ]] || ln -sfn biased_terms "$output/bias_terms"

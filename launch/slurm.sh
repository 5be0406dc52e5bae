#!/usr/bin/env bash
# Submits a jaxsocial command to Slurm. When the job is preempted or nears its time limit, it saves,
# goes back into the queue and continues.
#
#   launch/slurm.sh [OPTIONS] -- train|sweep|evaluate|prepare ...
#
#   --nodes N       how many (1)
#   --gpus N        GPUs on each node, with a process for each; TYPE:N for a type, as h100:8 (none)
#   --processes N   processes on each node, for jobs without GPUs (1)
#   --array N       prepare only: split the clips over N such jobs, which may run at any time
#   --warning N     seconds before the time limit at which the job saves and stops (180)
#   --restarts N    the most times that the job requeues itself (100)
#   --program PATH  the jaxsocial to run (the one on the PATH, or in .venv)
#   --dry-run       print the submission and its script, and run nothing
#
# Any other option goes to sbatch: --time=4:00:00, -p gpu, --cpus-per-task=8, --exclusive, ...
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=1 gpus='' gpu_type='' processes='' array='' warning=180 restarts=100 others=()
option() {
    case $1 in
    --gpus | --gpus-per-node)
        gpus=${2##*:} gpu_type=${2%"${2##*:}"}
        check_number "$1" "$gpus"
        ;;
    --nodes | --processes | --array | --warning | --restarts)
        check_number "$1" "$2"
        printf -v "${1#--}" %s "$2"
        ;;
    --*) others+=("$1=$2") ;;
    *) others+=("$1" "$2") ;;
    esac
}
flag() {
    case $1 in
    --gpus | --nodes | --processes | --array | --warning | --restarts | --program) needs_value "$1" ;;
    *) others+=("$1") ;;
    esac
}
parse "$@"
program=${program:-$(installed_program)}
[[ -z $gpus || -z $processes ]] || fail "--gpus starts a process for each GPU. Leave out --processes."
[[ -z $array || ${command[0]} == prepare ]] || fail "--array is for prepare. Use --nodes."

# Seconds that processes may outlive the first to end. Those of prepare end at any time.
if [[ ${command[0]} == prepare ]]; then stragglers=0; else stragglers=600; fi

submit=(sbatch "--job-name=jaxsocial-${command[0]}" "--nodes=$nodes"
    "--ntasks-per-node=${gpus:-${processes:-1}}" --requeue --open-mode=append
    "--signal=B:USR1@$warning" ${gpus:+"--gpus-per-node=$gpu_type$gpus"}
    ${array:+"--array=0-$((array - 1))"} ${others[@]+"${others[@]}"})

# The batch script, which stands alone: Slurm runs a copy of it.
script() {
    echo '#!/usr/bin/env bash'
    echo "jobs=${array:-1} restarts=$restarts stragglers=$stragglers"
    echo "set -- $(quote "$program" "${command[@]}")"
    cat <<'SCRIPT'
# The bare number of an array's last job stands for the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export JAXSOCIAL_COORDINATOR=$host:$((20000 + SLURM_JOB_ID % 10000))
export JAXSOCIAL_PROCESSES=$((jobs * SLURM_NTASKS))
export JAXSOCIAL_JOB=$SLURM_CLUSTER_NAME-$job # --overwrite acts once, not at each restart
# Some versions of srun do not inherit this. Without it, the tasks share all of the job's cores.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
task='export JAXSOCIAL_PROCESS=$((${SLURM_ARRAY_TASK_ID:-0} * SLURM_NTASKS + SLURM_PROCID))'
SCRIPT
    # shellcheck disable=SC2016
    [[ -z $gpus ]] || echo 'task+=" JAXSOCIAL_LOCAL_DEVICES=\$SLURM_LOCALID"'
    cat <<'SCRIPT'

warned=false
trap 'warned=true; scancel --signal=TERM "$job"' USR1
trap : TERM # the processes get it too, and need time to save
# srun would take over the --export=NONE of a job or a site, and drop the variables above.
srun --export=ALL --kill-on-bad-exit=0 --wait="$stragglers" sh -c "$task"'; exec "$@"' sh "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal ends a wait early
wait "$step"
status=$?

# A job that was cancelled, or that Slurm has requeued itself, is no longer RUNNING.
if [[ $status != 0 && ($warned == true || $status == 143) &&
    $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
    if ((${SLURM_RESTART_COUNT:-0} < restarts)); then
        scontrol requeue "$job"
    else
        echo "Stopped after $restarts restarts. Submit the same command to continue." >&2
    fi
fi
exit "$status"
SCRIPT
}

if $dry_run; then
    end=END_OF_JOB_$$ # no argument holds this
    printf '%s\n' "$(quote "${submit[@]}") <<'$end'" "$(script)" "$end"
    exit
fi
check_program sbatch
script | "${submit[@]}"

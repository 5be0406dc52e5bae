#!/usr/bin/env bash
# Runs a jaxsocial command on every worker of a TPU VM or pod slice, through gcloud. The TPU must
# exist and have jaxsocial installed. Paths are the workers': on a slice, use gs:// or a shared mount.
#
#   launch/tpu.sh --name TPU [OPTIONS] -- train|sweep|evaluate|prepare ...
#
#   --name TPU         the TPU's name
#   --zone ZONE        its zone (gcloud's default)
#   --project PROJECT  its project (gcloud's default)
#   --workers N        how many workers it has (asked of gcloud; 2 in a dry run)
#   --directory PATH   where the command runs (the home folder)
#   --grace N          seconds to save after a signal or a failure, before disconnecting (120)
#   --program PATH     the workers' jaxsocial (the one on their PATH, or in ~/.local/bin)
#   --dry-run          print the commands, and run nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

name='' workers='' directory=. grace=120 location=()
option() {
    case $1 in
    --zone | --project) location+=("$1=$2") ;;
    --name | --directory) printf -v "${1#--}" %s "$2" ;;
    --workers | --grace) check_number "$1" "$2" && printf -v "${1#--}" %s "$2" ;;
    *) fail "Unknown option $1. See $0 --help." ;;
    esac
}
parse "$@"
[[ $name ]] || fail "Say which TPU with --name."
program=${program:-jaxsocial}

tpu_vm() {
    local line=(gcloud compute tpus tpu-vm "$1" "$name" ${location[@]+"${location[@]}"} "${@:2}")
    if $dry_run; then quote "${line[@]}"; else ${replace-} "${line[@]}"; fi
}
# The workers' shells expand what is escaped here.
enter="PATH=\$PATH:\$HOME/.local/bin; cd $(quote "$directory") || exit 2"
job=$(date +%s)-$$ # gcloud repeats a command whose connection broke; --overwrite must act once
pid_file="\"\$HOME/.jaxsocial-$job.pid\""

start() {
    local settings=("JAXSOCIAL_JOB=$job" "JAXSOCIAL_PROCESSES=$workers" "JAXSOCIAL_PROCESS=$1") line
    if [[ $workers != 1 && ${command[0]} == prepare ]]; then
        # Each worker takes a chip of its own, and does not wait for the rest of the slice.
        settings+=("TPU_PROCESS_BOUNDS=1,1,1" "TPU_CHIPS_PER_PROCESS_BOUNDS=1,1,1" TPU_VISIBLE_CHIPS=0)
    elif [[ $workers != 1 ]]; then
        settings+=(JAXSOCIAL_COORDINATOR=auto)
    fi
    line="$enter; $(quote env "${settings[@]}" "$program" "${command[@]}") & echo \$! >$pid_file"
    replace="exec" tpu_vm ssh "--worker=$1" \
        "--command=$line; wait \$!; code=\$?; rm -f $pid_file; exit \$code"
}
# ssh passes no signal on, so a second connection sends it.
stop() {
    tpu_vm ssh --worker=all "--command=[ ! -f $pid_file ] || kill -TERM \$(cat $pid_file)" >&2
}

describe=(describe "--format=value(networkEndpoints[].ipAddress)")
if $dry_run; then
    [[ $workers ]] || tpu_vm "${describe[@]}"
    workers=${workers:-2}
else
    check_program gcloud
    workers=${workers:-$(tpu_vm "${describe[@]}" | tr ';' ' ' | awk '{n += NF} END {print n + 0}')}
    [[ $workers != 0 ]] || fail "The TPU $name has no workers. Start it first."
fi
# This also lets gcloud hand out its SSH key once, before the connections that run side by side.
tpu_vm ssh --worker=all "--command=$enter; command -v $(quote "$program") >/dev/null" ||
    fail "Cannot run $program on every worker of $name. Install it there, or give --program."
if $dry_run; then
    for ((i = 0; i < workers; i++)); do start "$i"; done
else
    together "$workers" "$grace"
fi

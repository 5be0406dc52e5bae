#!/usr/bin/env bash
# Runs a jaxsocial command as several processes on this host, which meet on loopback.
#
#   launch/local.sh [OPTIONS] -- train|sweep|evaluate|prepare ...
#
#   --processes N   how many (2)
#   --gpus N        GPUs for each process (1)
#   --cpu N         use no GPU, and give each process N CPU devices
#   --port N        the coordinator's port (a free one)
#   --grace N       seconds to save after a signal or a failure, before the kill (60)
#   --program PATH  the jaxsocial to run (the one on the PATH, or in .venv)
#   --dry-run       print the commands, and run nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

processes=2 gpus=1 cpu='' port='' grace=60
option() {
    case $1 in
    --processes | --gpus | --cpu | --port | --grace) check_number "$1" "$2" ;;
    *) fail "Unknown option $1. See $0 --help." ;;
    esac
    printf -v "${1#--}" %s "$2"
}
parse "$@"
program=${program:-$(installed_program)}
free_port='import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
port=${port:-$(python3 -c "$free_port")}

# Calls $2 with the command line of process $1.
with_line() {
    local devices=("JAX_PLATFORMS=cpu" "JAX_NUM_CPU_DEVICES=$cpu")
    if [[ -z $cpu ]]; then
        devices=("JAXSOCIAL_LOCAL_DEVICES=$(seq $(($1 * gpus)) $((($1 + 1) * gpus - 1)) | paste -sd, -)")
    fi
    "$2" env "JAXSOCIAL_COORDINATOR=127.0.0.1:$port" "JAXSOCIAL_PROCESSES=$processes" \
        "JAXSOCIAL_PROCESS=$1" "${devices[@]}" "$program" "${command[@]}"
}
start() { with_line "$1" exec >"$results/$1"; }
stop() { kill -TERM "$@" 2>/dev/null; }

if $dry_run; then
    for ((i = 0; i < processes; i++)); do with_line "$i" quote; done
    exit
fi
check_program "$program"
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT
together "$processes" "$grace"

# One result is printed: that of process 0, or of the process that joined the dataset.
result=$results/0
if [[ ${command[0]} == prepare ]]; then
    joined=$(grep -l -E '^fingerprint: |"fingerprint": ' "$results"/* | sed -n 1p) || true
    result=${joined:-$result}
fi
cat "$result"

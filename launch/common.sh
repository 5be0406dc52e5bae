# shellcheck shell=bash
# What the launchers share. They source this file.

# The comment at the top of the launcher.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

fail() {
    printf 'Error: %s\n' "$1" >&2
    exit 2
}

check_number() {
    [[ $2 =~ ^[1-9][0-9]{0,5}$ ]] || fail "$1 takes a whole number of 1 or more, not '$2'."
}

needs_value() { fail "$1 is unknown or needs a value. See $0 --help."; }

# A launcher that takes options without a value replaces this.
flag() { needs_value "$1"; }

# Calls the launcher's `option NAME VALUE` or `flag NAME` for each option. Sets `command`, `program`
# and `dry_run`.
# shellcheck disable=SC2034
parse() {
    dry_run=false program=
    while [[ $# -gt 0 && $1 != -- ]]; do
        case $1 in
        -h | --help) usage && exit ;;
        --dry-run) dry_run=true ;;
        --*=*) set_option "${1%%=*}" "${1#*=}" ;;
        -?*)
            if [[ $# -gt 1 && $2 != -* ]]; then
                set_option "$1" "$2"
                shift
            else
                flag "$1"
            fi
            ;;
        *) fail "'$1' is no option. Put -- before the command. See $0 --help." ;;
        esac
        shift
    done
    case ${2-} in
    train | sweep | evaluate | prepare) command=("${@:2}") ;;
    *) fail "After --, give train, sweep, evaluate or prepare, and its arguments." ;;
    esac
}

# shellcheck disable=SC2034
set_option() {
    if [[ $1 == --program ]]; then program=$2; else option "$1" "$2"; fi
}

# The jaxsocial on the PATH, or else the one that `make` installs in this checkout.
installed_program() {
    command -v jaxsocial || echo "$(cd "$(dirname "$0")/.." && pwd)/.venv/bin/jaxsocial"
}

check_program() {
    command -v "$1" >/dev/null || fail "Cannot find $1. Install it, or see $0 --help."
}

# The words as a line that any POSIX shell reads back unchanged. Unlike printf's %q, this needs
# neither bash nor the same locale at the other end.
quote() {
    local word line='' escaped="'\\''"
    for word; do
        [[ $word =~ ^[A-Za-z0-9_./:,+-][A-Za-z0-9_./:,+=-]*$ ]] || word="'${word//\'/$escaped}'"
        line+=" $word"
    done
    printf '%s\n' "${line# }"
}

# Runs `start I` for each I below $1. A failure or a signal calls `stop PID...`, and what is left
# $2 seconds later is killed. Returns the status of the first failure.
together() {
    local i code pids=() status=0 signalled=false deadline=
    trap signalled=true HUP INT TERM
    for ((i = 0; i < $1; i++)); do
        start "$i" </dev/null &
        pids[i]=$!
    done
    while [[ ${#pids[@]} -gt 0 ]]; do
        if [[ -z $deadline && ($status != 0 || $signalled == true) ]]; then
            stop "${pids[@]}" || true
            deadline=$((SECONDS + $2))
        elif [[ $deadline && $SECONDS -gt $deadline ]]; then
            kill -KILL "${pids[@]}" 2>/dev/null || true
        fi
        sleep 0.1 || true
        for i in "${!pids[@]}"; do
            kill -0 "${pids[i]}" 2>/dev/null && continue
            wait "${pids[i]}" && code=0 || code=$?
            unset "pids[i]"
            if [[ $status == 0 && $code != 0 ]]; then
                status=$code
                echo "Process $i ended with status $code." >&2
            fi
        done
    done
    return "$status"
}

# shellcheck shell=bash
# Starting a daemon in the rig, waiting until it answers, and starting it again.

declare -A daemon_pids

# start_daemon NAME CMD...: its output goes to $TCX_RIG_STATE/log/NAME.log.
start_daemon() {
    mkdir -p "$TCX_RIG_STATE"/{log,daemons}
    { env --null && printf '%s\0' "${@:2}"; } >"$TCX_RIG_STATE/daemons/$1.command"
    restart_daemon "$1"
}

# restart_daemon NAME: with the environment and the command that it first had.
restart_daemon() {
    local command
    mapfile -d '' command <"$TCX_RIG_STATE/daemons/$1.command"
    setsid env --chdir=/ --default-signal=INT,QUIT --ignore-environment "${command[@]}" \
        </dev/null >>"$TCX_RIG_STATE/log/$1.log" 2>&1 &
    # shellcheck disable=SC2034 # For the scripts that source this one.
    daemon_pids[$1]=$!
    echo $! >"$TCX_RIG_STATE/daemons/$1.pid"
}

# daemon_pid NAME: whichever shell started it.
daemon_pid() { cat "$TCX_RIG_STATE/daemons/$1.pid"; }

# has_ended PID: its last thread has gone, and its files are closed.
has_ended() { [[ $(ps -L -o state= -p "$1" || true) =~ ^Z?$ ]]; }

# await_daemon NAME PROBE...: waits until PROBE succeeds. If the daemon ends first, or a minute
# passes, prints its log and fails.
await_daemon() {
    local name=$1 deadline=$((SECONDS + 60)) fault=
    until "${@:2}" >/dev/null 2>&1; do
        kill -0 "$(daemon_pid "$name")" 2>/dev/null || fault="ended as it started"
        ((SECONDS < deadline)) || fault="did not answer within a minute"
        if [[ -n $fault ]]; then
            cat "$TCX_RIG_STATE/log/$name.log" >&2
            die "$name $fault: its log is above"
        fi
        sleep 0.05
    done
}

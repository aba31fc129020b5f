# shellcheck shell=bash
# Starting a daemon in the rig, and waiting until it answers.

declare -A daemon_pids

# start_daemon NAME CMD...: its output goes to $TCX_RIG_STATE/log/NAME.log.
start_daemon() {
    mkdir -p "$TCX_RIG_STATE/log"
    setsid env --default-signal=INT,QUIT "${@:2}" </dev/null >>"$TCX_RIG_STATE/log/$1.log" 2>&1 &
    daemon_pids[$1]=$!
}

# await_daemon NAME PROBE...: waits until PROBE succeeds. If the daemon ends first, or a minute
# passes, prints its log and fails.
await_daemon() {
    local name=$1 deadline=$((SECONDS + 60)) fault=
    until "${@:2}" >/dev/null 2>&1; do
        kill -0 "${daemon_pids[$name]}" 2>/dev/null || fault="ended as it started"
        ((SECONDS < deadline)) || fault="did not answer within a minute"
        if [[ -n $fault ]]; then
            cat "$TCX_RIG_STATE/log/$name.log" >&2
            die "$name $fault: its log is above"
        fi
        sleep 0.05
    done
}

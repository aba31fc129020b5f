# shellcheck shell=bash
# Killing the rig's processes, bringing its daemons back, and measuring both.

RIG_DAEMONS=(deploy host containerd dockerd)
[[ ${TCX_RIG_NO_TCX:-} != 1 ]] || RIG_DAEMONS=(containerd dockerd)

# qemu_pid VM
qemu_pid() { pgrep --full -- "^qemu-system.* -name tcx-$1"; }

# shim_pid CONTAINER-ID
shim_pid() { pgrep --full -- "^[^ ]*containerd-shim-tcx-v2 .*-id $1 .*serve$"; }

# root_vm_pid [HOST]
root_vm_pid() { awk 'NR == 2 { print $1 }' "$TCX_RIG_STATE/${1:-host}/root-vm/qemu.pid"; }

# has_root_vm HOST: its present Root VM is attested.
has_root_vm() {
    [[ $(grep -E 'VM root-vm | serving ' "$TCX_RIG_STATE/log/$1.log" | tail -n 1) == *"is attested" ]] &&
        ! has_ended "$(root_vm_pid "$1")"
}

# kill_outright PID: returns when it has ended.
kill_outright() {
    disown "$1" 2>/dev/null || true
    kill -KILL "$1"
    eventually has_ended "$1"
}

# How many times a daemon of tcx has begun to serve.
times_served() { grep -c ' serving ' "$TCX_RIG_STATE/log/$1.log"; }

has_served_more_than() { (($(times_served "$1") > $2)); }

# revive NAME: starts a daemon again if it has ended, and waits until it answers.
revive() {
    local before
    has_ended "$(daemon_pid "$1")" || return 0
    case $1 in
    containerd)
        restart_daemon containerd
        await_daemon containerd ctr --connect-timeout 1s version
        ;;
    dockerd)
        # dockerd takes its unreaped predecessor for a running one.
        rm -f /run/docker.pid
        restart_daemon dockerd
        await_daemon dockerd docker version
        ;;
    *)
        before=$(times_served "$1")
        restart_daemon "$1"
        await_daemon "$1" has_served_more_than "$1" "$before"
        ;;
    esac
}

# stop_and_revive NAME
stop_and_revive() {
    kill "$(daemon_pid "$1")"
    eventually has_ended "$(daemon_pid "$1")"
    revive "$1"
}

# configure_host LINE...: restarts the Host Service, with these after its usual configuration.
configure_host() {
    local file=$TCX_HOST_STATE.toml
    [[ -e $file.usual ]] || cp "$file" "$file.usual"
    printf '%s\n' "$@" | cat "$file.usual" - >"$file"
    stop_and_revive host
    eventually has_root_vm host
}

# pool_has READY: VMs, in all its classes.
pool_has() { [[ $(tcx-host pool --json | jq '[.classes[].ready] | add') == "$1" ]]; }

# last_start: warm or cold.
last_start() { tcx-host starts | awk 'END { print $3 }'; }

has_live_restore() { [[ $(docker info --format '{{.LiveRestoreEnabled}}') == "$1" ]]; }

# live_restore true|false
live_restore() {
    local config
    config=$(jq --argjson wanted "$1" '."live-restore" = $wanted' /etc/docker/daemon.json)
    echo "$config" >/etc/docker/daemon.json
    kill -HUP "$(daemon_pid dockerd)"
    eventually has_live_restore "$1"
}

# Undoes every fault, however the case ended.
heal_rig() {
    local name
    pkill -CONT --runstates T || true
    for name in "${RIG_DAEMONS[@]}"; do
        revive "$name"
    done
    ! grep -q '"live-restore": true' /etc/docker/daemon.json || live_restore false
}

# open_files PID
open_files() { find "/proc/$1/fd" -mindepth 1 2>/dev/null | wc -l; }

# memory_kib PID FIELD: a field of its status, such as RssAnon.
memory_kib() { awk -v field="$2:" '$1 == field { print $2 }' "/proc/$1/status"; }

# assert_at_most LIMIT FOUND WHAT
assert_at_most() { [[ $2 =~ ^[0-9]+$ && $2 -le $1 ]] || fail "$3 is '$2', and may be $1 at most"; }

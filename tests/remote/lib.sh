# shellcheck shell=bash
# What cases do to the remote hosts, and to the links to them.

# shellcheck disable=SC2034 # For the cases.
LAYERS=$TCX_HOST_STATE/owners/tenant/layers DISKS=$TCX_HOST_STATE/owners/tenant/disks

# terms LINE...: restarts the first host with these under [remote], until the case ends.
terms() {
    cp "$TCX_HOST_STATE.toml"{.saved,}
    [[ -z $1 ]] || printf '%s\n' "$@" >>"$TCX_HOST_STATE.toml"
    kill_outright "$(daemon_pid host)"
    revive host
    eventually has_root_vm host
}

# cut_link SECONDS: the first host's packets are lost, and nobody is told.
cut_link() {
    ip link set host nomaster
    sleep "$1"
    ip link set host master hosts
}

# The bytes that have gone to the first host.
sent() { ip -json -stats link show host | jq '.[0].stats64.tx.bytes'; }

count() { find "$1" -mindepth 1 -maxdepth 1 | wc -l; }

has_count() { (($(count "$1") == $2)); }

# as_owner NAME CMD...: runs it while this machine's containers are another owner's, who is enrolled if need be.
as_owner() (
    [[ -d $1 ]] || tcx --home "$1" enrol "$(tcx-deploy token owner "$1")" 2>/dev/null
    cp /etc/tcx/remote.json saved
    trap 'cp saved /etc/tcx/remote.json' EXIT
    jq --arg home "$PWD/$1" '.home = $home' saved >/etc/tcx/remote.json
    "${@:2}"
)

clear_suite() {
    ip link set host master hosts
    tc qdisc del dev host root 2>/dev/null || true
    tcx host use host
    cmp --silent "$TCX_HOST_STATE.toml"{,.saved} || terms ''
}

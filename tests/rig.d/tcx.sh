# shellcheck shell=bash
# The rig's domain, its host and its tenant.
source "$TCX_CHECKOUT/tests/rig.d/hardware.sh"
source "$TCX_CHECKOUT/tests/rig.d/remote.sh"

RIG_HOSTS=(host)
[[ -z $TCX_RIG_REMOTE ]] || RIG_HOSTS+=(second)

start_tcx() {
    export TCX_DEPLOY_STATE=$TCX_RIG_STATE/deploy TCX_HOST_STATE=$TCX_RIG_STATE/host
    # A copy, which tests may change.
    mkdir "$TCX_RIG_STATE/guests"
    cp -rL "$TCX_GUESTS" "$TCX_RIG_STATE/guests/$TCX_PLATFORM"
    chmod -R u+w,a+rX "$TCX_RIG_STATE/guests"
    export TCX_GUESTS=$TCX_RIG_STATE/guests
    install -m 755 "$TCX_CHECKOUT/tests/rig.d/qemu" /usr/local/bin/rig-qemu
    install -m 666 /dev/null /run/rig-qemu-last

    is_simulated || reach_vendor
    if [[ -n $TCX_RIG_REMOTE ]]; then
        start_remote_hosts
    else
        start_domain deploy 7443
        enrol_host host 7444 rig
        start_host host
        install -D -m 644 "$TCX_HOST_STATE.toml" /etc/tcx/host.toml
        ln -s "$TCX_HOST_STATE/run" /run/tcx
    fi

    export TCX_HOME=$HOME/.config/tcx
    tcx enrol "$(tcx-deploy token owner tenant)" 2>/dev/null
    [[ -z $TCX_RIG_REMOTE ]] || use_remote_hosts
    # Cases kill these, which this shell would remark on.
    disown -a
}

# start_domain NAME PORT [ADDRESS]: creates the domain of $TCX_DEPLOY_STATE, and serves it.
start_domain() {
    if is_simulated; then
        tcx-deploy init --address "${3:-127.0.0.1}:$2" --allow-sim &>/dev/null
    else
        tcx-deploy init --address "${3:-127.0.0.1}:$2" >/dev/null
        accept_any_firmware >/dev/null
    fi
    tcx-deploy reference add "$TCX_GUESTS" >/dev/null
    start_daemon "$1" tcx-deploy serve --listen "${3:-127.0.0.1}:$2"
    await_daemon "$1" grep -q "serving domain" "$TCX_RIG_STATE/log/$1.log"
}

# enrol_host NAME PORT [NAME-IN-THE-DOMAIN [ADDRESS]]: its configuration is $TCX_RIG_STATE/NAME.toml.
enrol_host() {
    local state=$TCX_RIG_STATE/$1 debug=false
    [[ ${TCX_DEBUG_GUEST:-} != 1 ]] || debug=true
    cat >"$state.toml" <<END
platform = "$TCX_PLATFORM"
state_dir = "$state"
run_dir = "$state/run"
guests = "$TCX_GUESTS"
qemu = "rig-qemu"
listen = "${4:-127.0.0.1}:$2"
address = "${4:-127.0.0.1}:$2"
debug = $debug
END
    tcx-host --config "$state.toml" enrol "$(tcx-deploy token host "${3:-$1}")" >/dev/null
}

# start_host NAME [WRAPPER...]: its Root VM boots in the background.
start_host() {
    start_daemon "$1" env -i "PATH=$PATH" "${@:2}" tcx-host --config "$TCX_RIG_STATE/$1.toml" serve
    await_daemon "$1" test -S "$TCX_RIG_STATE/$1/run/host.sock"
}

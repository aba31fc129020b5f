# shellcheck shell=bash
# The upgrade of docs/install.md, in a rig that began with earlier programs. $TCX_NEW has the new ones.

# replace NAME...
replace() {
    local name
    for name; do
        ! cmp --silent "$TCX_NEW/bin/$name" "/usr/local/bin/$name" || fail "$name is the new one already"
        cp --remove-destination "$TCX_NEW/bin/$name" /usr/local/bin
    done
}

restart() {
    kill "$(daemon_pid "$1")"
    eventually has_ended "$(daemon_pid "$1")"
    revive "$1"
}

upgrade_the_domain() {
    replace tcx-deploy
    restart deploy
    tcx-deploy reference add "$TCX_NEW" >/dev/null
}

upgrade_the_host() {
    replace tcx tcx-host containerd-shim-tcx-v2
    cp -r --remove-destination "$TCX_NEW/sim" "$TCX_GUESTS"
    restart host
    tcx-host check ready --wait 2m
}

clear_suite() { :; }

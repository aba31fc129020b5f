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

upgrade_the_domain() {
    replace tcx-deploy
    stop_and_revive deploy
    tcx-deploy reference add "$TCX_NEW" >/dev/null
}

upgrade_the_host() {
    replace tcx tcx-host containerd-shim-tcx-v2
    cp -r --remove-destination "$TCX_NEW/sim" "$TCX_GUESTS"
    stop_and_revive host
    tcx-host check ready --wait 2m
}

clear_suite() { :; }

# shellcheck shell=bash
# What tests/install does on its new machine, as root and as the user alice.
set -euo pipefail
# shellcheck source=tests/vm/lib/assert.sh
source /given/assert.sh
exec 2>&1

step() { echo "== $*"; }

as_alice() { sudo --user alice --login -- "$@"; }

# follow PAGE [FIRST]: alice types its commands, from the one that matches FIRST. Prints all that she sees.
follow() {
    sed -n "/${2:-.}/,\$p" "/given/$1" >/tmp/typed
    [[ -s /tmp/typed ]] || fail "the $1 has no commands"
    cp -r /given/target /home/alice/ 2>/dev/null || true
    as_alice bash -euo pipefail /tmp/typed </dev/null &>/tmp/seen || fail "a command of the $1 failed: $(</tmp/seen)"
    cat /tmp/seen
}

# Docker has settings and images of the machine's own.
furnish() {
    docker load --quiet --input /given/images.tar >/dev/null
    printf '{\n\t"log-level":  "warn",\n\t"runtimes": {"other": {"path": "/bin/true"}}\n}\n' >/etc/docker/daemon.json
    cp /etc/docker/daemon.json /etc/containerd/config.toml /tmp
}

engines_are_as_they_were() {
    cmp /tmp/daemon.json /etc/docker/daemon.json
    cmp /tmp/config.toml /etc/containerd/config.toml
    assert_lacks "$(docker info --format '{{json .Runtimes}}')" '"tcx"'
}

# has_served SEEN: the getting-started page's container answered, and was attested.
has_served() {
    assert_contains "$1" $'\nThe launch code is 1234.'
    assert_contains "$1" 'Verified, but simulated: not confidential. This domain runs on one machine: nothing is hidden from this host.'
}

has_no_vm() { ! pgrep --list-full --full 'qemu-system|vhost-device-vsock|tcx-(host|deploy) '; }

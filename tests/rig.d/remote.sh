# shellcheck shell=bash
# Two hosts for `--remote`, each in a network namespace of its name. The rig's own is the tenant's, and
# has the Deploy Service. The link to a host has its name on this side, and "tenant" on that.

# Addresses reserved for documentation.
TENANT_ADDRESS=198.51.100.1

start_remote_hosts() {
    local host number=1
    ip link add hosts type bridge
    ip address add "$TENANT_ADDRESS/24" dev hosts
    ip link set hosts up
    # Docker would drop what passes between them.
    iptables --wait --insert FORWARD --in-interface hosts --out-interface hosts --jump ACCEPT
    start_domain deploy 7443 "$TENANT_ADDRESS"
    for host in "${RIG_HOSTS[@]}"; do
        number=$((number + 1))
        ip netns add "$host"
        ip link add "$host" master hosts up type veth peer tenant netns "$host"
        on_host "$host" ip address add "198.51.100.$number/24" dev tenant
        on_host "$host" ip link set tenant up
        on_host "$host" ip link set lo up
        enrol_host "$host" 7444 "$host" "198.51.100.$number"
        echo '[remote]' >>"$TCX_RIG_STATE/$host.toml"
        cp "$TCX_RIG_STATE/$host.toml"{,.saved}
        start_host "$host" nsenter "--net=/run/netns/$host"
    done
}

# on_host HOST CMD...
on_host() { nsenter "--net=/run/netns/$1" "${@:2}"; }

use_remote_hosts() {
    local host
    for host in "${RIG_HOSTS[@]}"; do
        await_daemon "$host" tcx host add "$host"
    done
    tcx host use host 2>/dev/null
}

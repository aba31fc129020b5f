# shellcheck shell=bash
# containerd's CRI plug-in, with tcx's handlers as they are shipped, and a network for pods.

# Before containerd starts.
configure_cri() {
    local config=$TCX_CHECKOUT/tests/rig.d/kubernetes
    cat "$config/containerd.toml" "$TCX_CHECKOUT/packaging/kubernetes/containerd.toml" >/etc/containerd/config.toml
    install -D -m 644 "$config/cni.conflist" /etc/cni/net.d/pods.conflist
    # Whichever registry an image names, it comes from the rig's.
    mkdir -p /etc/containerd/certs.d/_default
    printf 'server = "%s"\n[host."%s"]\n' "http://$REGISTRY"{,} >/etc/containerd/certs.d/_default/hosts.toml

    # The kubelet wants a default route. This one leads to an empty bridge.
    export NODE_IP=198.51.100.1
    ip link add node up type bridge
    ip address add "$NODE_IP/24" dev node
    ip route add default dev node
    # No name server exists, so let a query fail at once.
    ip route add unreachable 192.0.2.1
    ip route add unreachable 10.96.0.10
    # dockerd will drop all other forwarded traffic.
    iptables --append FORWARD --in-interface cni0 --jump ACCEPT
    iptables --append FORWARD --out-interface cni0 --jump ACCEPT
}

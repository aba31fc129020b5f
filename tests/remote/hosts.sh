# shellcheck shell=bash
# Choosing a host, and what an owner has there.

host_of() { tcx attest --json "$1" | jq -r .host; }

test_a_container_runs_where_it_is_sent_and_stays_with_its_files() {
    local before
    await_root_vm second
    assert_eq 'host:in use second:added' "$(tcx host ls --json | jq -r '.[] | .name + ":" + .state' | xargs)"
    refused 'no host absent' tcx host add absent
    refused 'is second, not third' tcx host add third 198.51.100.3:7444
    refused 'is in use' tcx host rm host
    refused 'tcx host add third' run --annotation io.tcx.host=third busybox true
    refused 'tcx host use' run --annotation io.tcx.host=local busybox true

    docker run -d --name app --runtime tcx busybox sh -c 'echo run >>/runs; wc -l </runs; trap exit TERM; sleep 600 & wait'
    eventually logged app 1
    docker stop app
    tcx host use second
    before=$(sent)
    docker start app
    assert_at_most 500000 $(($(sent) - before)) "what a second start sends"
    eventually logged app 2
    assert_eq host "$(host_of app)"
    assert_contains "$(tcx host ls | grep '^host ')" '1/16 VMs'
    docker run -d --name other --runtime tcx busybox sleep 600
    assert_eq second "$(host_of other)"
    assert_contains "$(docker exec other ping -c 1 "$(address_of app)")" '1 packets received'

    # A removed container's disk goes at the next start on its host.
    docker rm --force app
    docker run -d --name last --runtime tcx --annotation io.tcx.host=host busybox sleep 600
    assert_eq "$(docker inspect --format '{{.Id}}' last)" "$(ls "$DISKS")"
}

full_one_owner_cannot_see_reach_or_starve_another() {
    local id
    terms 'vms = 1' 'disk_mib = 1024'
    refused 'lower io.tcx.disk-mib' run busybox true
    id=$(docker run -d --runtime tcx --annotation io.tcx.disk-mib=64 busybox sleep 600)
    refused 'quota on this host is 1' run --annotation io.tcx.disk-mib=64 busybox true

    assert_eq ran "$(as_owner neighbour run --annotation io.tcx.disk-mib=64 busybox echo ran)"
    assert_eq '[]' "$(tcx --home neighbour ps --json)"
    refused 'no host has a VM' tcx --home neighbour exec "$id" true
    refused 'remove them first' tcx --home neighbour host add host
    assert_eq '' "$(comm -12 <(ls "$LAYERS") <(ls "$TCX_HOST_STATE/owners/neighbour/layers"))"
    docker exec "$id" true
}

full_a_layer_is_collected_when_nothing_has_used_it() {
    docker run -d --name app --runtime tcx nginx
    terms 'keep_layers = 4'
    # Its own two, and the one that Docker adds.
    eventually has_count "$LAYERS" 3
    sleep 8
    has_count "$LAYERS" 3
    docker rm --force app
    eventually has_count "$LAYERS" 0
}

full_a_vm_has_an_address_on_its_hosts_own_network() {
    local own=(--annotation io.tcx.host-address=true) serve='echo served >/tmp/page; exec httpd -f -v -h /tmp' inner
    refused 'remote.address_range' run "${own[@]}" busybox true
    terms 'address_range = "198.51.100.64/30"' 'addresses = 2'
    # As its operator would. This is the rig's namespace of that host.
    on_host host sysctl --quiet net.ipv4.conf.tenant.{forwarding,proxy_arp}=1

    docker run -d --name app --runtime tcx "${own[@]}" busybox sh -c "$serve"
    docker run -d --name bare --runtime tcx "${own[@]}" --network none --cap-add NET_ADMIN busybox sh -c "$serve"
    refused 'all 2 of your addresses' run "${own[@]}" busybox true
    assert_eq '198.51.100.65 198.51.100.66' "$(tcx ps --json | jq -r '.[].address' | sort | xargs)"
    assert_eq served "$(on_host second curl --silent --max-time 20 198.51.100.65/page)"
    assert_eq served "$(on_host second curl --silent --max-time 20 198.51.100.66/page)"

    # With no other network, it goes out there too, and under no other address.
    on_host second python3 "$TCX_CHECKOUT/tests/remote/capture.py" >wire &
    eventually grep -q listening wire
    docker exec bare sh -c 'ip address add 198.51.100.99/32 dev host0; ping -c 1 -W 2 -I 198.51.100.99 -p 66 198.51.100.3
        ping -c 1 -W 20 -p 67 198.51.100.3'
    pkill --parent $!
    grep -q gggggggg wire
    exits 1 grep -q ffffffff wire

    # The host does not reach the container's address on its owner's network.
    inner=$(address_of app)
    on_host host ip route add "$inner" via 198.51.100.65 dev "$(on_host host ip -json route get 198.51.100.65 | jq -r '.[0].dev')" onlink
    on_host host bash -c "echo inner >/dev/udp/$inner/9; echo outer >/dev/udp/198.51.100.65/9"
    # Of those two, it counts one that came to a closed port.
    eventually docker exec app grep -qE '^Udp: [0-9]+ [1-9]' /proc/net/snmp
    docker exec app grep -E '^Udp: [0-9]+ 1 ' /proc/net/snmp

    docker rm --force app bare
    assert_eq '' "$(on_host host ip route show root 198.51.100.64/30)"
}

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
    assert_contains "$(docker exec other ping -c 1 "$(docker inspect --format '{{.NetworkSettings.IPAddress}}' app)")" '1 packets received'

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
    refused 'your quota on this host is 1' run --annotation io.tcx.disk-mib=64 busybox true

    tcx --home other enrol "$(tcx-deploy token owner neighbour)"
    assert_eq '[]' "$(tcx --home other ps --json)"
    refused 'no host has a VM' tcx --home other exec "$id" true
    refused 'remove them first' tcx --home other host add host

    cp /etc/tcx/remote.json saved
    trap 'cp saved /etc/tcx/remote.json' EXIT
    jq --arg home "$PWD/other" '.home = $home' saved >/etc/tcx/remote.json
    assert_eq ran "$(run --annotation io.tcx.disk-mib=64 busybox echo ran)"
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

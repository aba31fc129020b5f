# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# Sealed images under grants, and what the tenant can see of them.

# places_with TEXT: the files that hold it, of the registry, Docker, containerd, the Host Service,
# the Deploy Service, their logs and this case's own host-side files.
places_with() {
    grep --recursive --devices=skip --files-with-matches --fixed-strings --no-messages -- "$1" \
        "$TCX_RIG_STATE"/{registry,docker,containerd,host,deploy,log} /run/{containerd,docker} /etc/tcx || true
}

has_spoken() { [[ $(docker logs app | tcx logs --running - 2>&1 | wc -l) == 2 ]]; }

test_the_secret_is_nowhere_on_the_host() {
    local secret="secret-$RANDOM$RANDOM$RANDOM" grant
    # In a layer and in the configuration, in the grant, on the writable disk, and in the output.
    python3 -B "$VM_TESTS/fixtures/images.py" layout secret "$secret"
    tcx image seal oci:layout "$REGISTRY/hidden"
    grant=$(tcx grant "$REGISTRY/hidden" --env "B=$secret" -- sh -c \
        'echo "$(cat /secret) $A $B" >/copy; busybox sync; cat /copy; echo "$B" >&2; trap exit TERM
        while :; do busybox sleep 0.1; done')
    docker run -d --name app --runtime tcx "$REGISTRY/hidden"
    eventually has_spoken
    assert_eq "" "$(places_with "$secret")"
    assert_lacks "$(docker inspect app "$REGISTRY/hidden"; docker logs app 2>&1; tcx-deploy audit)" "$secret"
    docker logs app | exits 3 tcx logs - >/dev/null

    docker stop app
    docker logs app >log
    tcx logs --grant "$grant" - <log >out 2>err
    assert_eq "$secret $secret $secret" "$(<out)"
    assert_eq "$secret" "$(<err)"
    assert_eq "" "$(places_with "$secret")"
    refused "missing" tcx logs <(sed 2d log)
    refused "not a sealed record" tcx logs <(sed '2i forged' log)
    refused "not of 000000000000" tcx logs --grant 000000000000 log

    # The search does find what is there.
    docker run --name plain busybox echo "$secret"
    assert_contains "$(places_with "$secret")" json.log
}

test_ps_and_attest() {
    local grant id verdict="Verified: confidential" is_confidential=true
    ! is_simulated || verdict="simulated: not confidential" is_confidential=false
    sealed attested
    grant=$(tcx grant "$REGISTRY/attested" -- sleep 600)
    id=$(docker run -d --name web --runtime tcx "$REGISTRY/attested")
    assert_contains "$(tcx ps | grep "^${id::12}" | xargs)" "rig tenant granted"
    ! is_simulated || assert_contains "$(tcx ps)" "$verdict"

    tcx attest web >checklist
    assert_eq "platform measurement Root owner mode image grant" "$(awk '/^\[ ok \]/ { print $4 }' checklist | xargs)"
    assert_contains "$(tail -n 1 checklist)" "$verdict"
    # As from another machine: over the network alone.
    TCX_HOST_SOCKET=/nowhere tcx attest --json --grant "${grant::12}" "${id::8}" >report
    assert_eq "true $is_confidential $TCX_PLATFORM granted tenant $grant" \
        "$(jq -r '[.ok, .confidential, .platform, .mode, .owner, .grant] | join(" ")' report)"

    exits 1 tcx attest web --grant 0123456789abcdef >failed
    assert_contains "$(<failed)" "[FAIL] grant"
    exits 1 tcx attest web --json --image "$grant" >failed
    assert_eq "false wrong-image" "$(jq -r '[.ok, (.checks[].code // empty)] | join(" ")' failed)"
    refused "no host has a VM" tcx attest absent

    TCX_HOME=$PWD/other tcx enrol "$(tcx-deploy token owner onlooker)"
    assert_eq "" "$(TCX_HOME=$PWD/other TCX_HOST_SOCKET=/nowhere tcx ps --quiet)"
    TCX_HOME=$PWD/other exits 1 tcx attest web >failed
    assert_contains "$(<failed)" "[FAIL] owner"
}

test_attest_says_that_local_mode_hides_nothing() {
    docker run -d --name local --runtime tcx busybox sleep 600
    exits 1 tcx attest local >failed
    assert_contains "$(<failed)" "bound to owner rig.host"
    assert_contains "$(tcx attest local --owner rig.host)" "nothing is hidden from the host"
}

test_a_grant_must_exist_and_stand() {
    local image=$REGISTRY/standing first second
    sealed standing
    refused_without_keys "makes one with \`tcx grant IMAGE\`" "$image"

    first=$(tcx grant "$image" --logs host -- echo first)
    second=$(tcx grant replace "${first::12}" "$image" --logs host -- echo second)
    assert_eq "revoked active" "$(tcx grant ls --json | jq -r --arg a "$first" --arg b "$second" \
        '[(.[] | select(.id == $a)), (.[] | select(.id == $b)) | .state] | join(" ")')"
    assert_eq second "$(run "$image")"

    tcx grant revoke "$second"
    refused_without_keys "was revoked" "$image"
    assert_contains "$(tcx grant ls | grep "^${second::12}" | xargs)" "revoked $image"
}

test_another_owners_grant_is_refused() {
    local theirs
    sealed mine
    tcx grant "$REGISTRY/mine" -- true
    export TCX_HOME=$PWD/other
    tcx enrol "$(tcx-deploy token owner neighbour)"
    refused "only its owner can grant it" tcx grant "$REGISTRY/mine"
    sealed theirs
    theirs=$(tcx grant "$REGISTRY/theirs" --logs host -- sh)
    refused_without_keys "another owner's" --annotation "io.tcx.grant=$theirs" "$REGISTRY/mine"
}

test_expiry_is_not_by_the_hosts_clock() {
    local grant now
    sealed expiring
    grant=$(tcx grant "$REGISTRY/expiring" --logs host --expires 2s -- date +%s)
    sleep 2
    qemu_arguments -rtc "base=$(date -u -d '-1 year' +%FT%T)"
    refused_without_keys "expired at" "$REGISTRY/expiring"

    assert_eq "$grant" "$(tcx grant renew "$grant" --expires 1h)"
    for offset in -1 +1; do
        qemu_arguments -rtc "base=$(date -u -d "$offset day" +%FT%T)"
        now=$(run "$REGISTRY/expiring")
        ((${now:-0} - $(date +%s) > -600 && now - $(date +%s) < 600)) || fail "the container's clock says $now"
    done
}

test_the_host_cannot_change_what_runs() {
    local image=$REGISTRY/fixed
    sealed fixed
    tcx grant "$image" --logs host --env A=granted -- sh -c 'echo "$A"'
    refused "does not allow these arguments (args)" run "$image" cat /etc/passwd
    refused 'does not allow this value of the variable "A" (env)' run --env A=changed "$image"
    refused "does not allow stdin" run -i "$image"
}

test_the_host_cannot_move_localhost() {
    sealed loopback
    tcx grant "$REGISTRY/loopback" --logs host -- sh -c 'ping -4 -c 1 localhost | head -n 1; cat /etc/hosts'
    echo '192.0.2.7 localhost other' >hosts
    run --volume "$PWD/hosts:/etc/hosts" "$REGISTRY/loopback" >found
    assert_contains "$(<found)" "PING localhost (127.0.0.1)"
    assert_eq $'192.0.2.7\tother' "$(grep 192.0.2.7 found)"
}

test_granting_again_loses_no_limit() {
    local grant=(tcx grant "$REGISTRY/again" --max-binds 1) before
    sealed again
    "${grant[@]}" --expires 1h -- true 2>warnings
    ! is_simulated || assert_contains "$(<warnings)" "any of its hosts can take"
    before=$(tcx grant ls | grep again)
    "${grant[@]}" -- true
    assert_eq "$before" "$(tcx grant ls | grep again)"
    run "$REGISTRY/again"
    refused "has had all 1 of its starts" "${grant[@]}" -- true
}

test_the_host_may_do_what_is_granted_and_no_more() {
    sealed open
    tcx grant "$REGISTRY/open" --logs host --stdin --signal USR1 --host-env CHOICE -- sh -c \
        'trap "echo got USR1" USR1; trap "echo got HUP" HUP; trap "exit 5" TERM
        read -r line; echo "$line $CHOICE"; while :; do sleep 0.1; done'
    docker run -i --name app --runtime tcx --env CHOICE=free "$REGISTRY/open" <<<typed &>/dev/null &
    eventually logged app "typed free"
    refused "does not allow the signal SIGHUP" docker kill --signal HUP app
    docker kill --signal USR1 app
    eventually logged app "got USR1"
    docker stop --time 60 app
    exits 5 wait $!
    assert_lacks "$(docker logs app)" "got HUP"
}

has_health() { [[ $(docker inspect --format '{{.State.Health.Status}}' "$1") == "$2" ]]; }

test_the_host_runs_a_granted_health_check_and_reads_none_of_it() {
    local check='echo "$WORD"; test ! -e /sick'
    sealed checked "HEALTHCHECK --interval=1s --timeout=60s --retries=1 CMD $check"
    tcx grant "$REGISTRY/checked" --env WORD=hidden --exec "$check" --exec '["touch", "/sick"]' -- sleep 600
    docker run -d --name app --runtime tcx "$REGISTRY/checked"
    eventually has_health app healthy
    assert_contains "$(! docker exec app cat /etc/passwd 2>&1)" "does not allow this command (exec)"
    assert_contains "$(! docker exec --env A=b app touch /sick 2>&1)" "leave out -e"
    docker exec app touch /sick
    eventually has_health app unhealthy
    assert_lacks "$(docker inspect app)" hidden
}

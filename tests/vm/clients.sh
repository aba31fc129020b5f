# shellcheck shell=bash
# Under Docker, what tests/story shows for pods: credentials, sealed directories, TLS ports and further domains.

test_a_credential_ships_a_directory_and_a_stranger_verifies_it() {
    local id ci address stranger pin
    ci=TCX_CREDENTIAL=$(tcx credential create shipping --allow seal,grant)
    mkdir -p model/deep
    echo weights >model/deep/index.html
    env "$ci" tcx image seal-dir model "$REGISTRY/model"
    env "$ci" tcx image seal docker-daemon:busybox "$REGISTRY/served" --mount "/www=$REGISTRY/model"
    id=$(env "$ci" tcx grant "$REGISTRY/served" --verifiable --deny-owner all --tls 80 --tls-name web.example --logs host \
        -- sh -c 'touch /www/a; exec httpd -f -h /www')
    env "$ci" tcx grant export "$id" >expect.json
    tcx domain root >root.pem
    docker run --detach --name served --runtime tcx "$REGISTRY/served"
    eventually logged served 'Read-only file system'
    address=$(address_of served)
    stranger=(env -i "PATH=$PATH" tcx verify https://web.example/deep/ --connect "$address:80" --expect expect.json)
    eventually "${stranger[@]}" --allow-sim --release "$TCX_GUESTS"
    assert_eq weights "$("${stranger[@]}" --allow-sim --fetch)"
    ! is_simulated || refused 'give --allow-sim' "${stranger[@]}" --fetch
    assert_eq weights "$(curl --silent --show-error --cacert root.pem --resolve "web.example:80:$address" https://web.example:80/deep/)"
    pin=$("${stranger[@]}" --allow-sim | grep -o 'curl .*')
    assert_eq weights "$($pin --silent --show-error "https://$address:80/deep/")"
    assert_contains "$(openssl s_client -connect "$address:80" </dev/null | openssl x509 -text)" 'NIST CURVE: P-256'
    assert_eq '' "$(curl --silent --max-time 20 "http://$address/deep/")"
    refused 'denies its owner exec' tcx exec served true
    refused 'denies its owner cp' tcx cp served:/www/deep/index.html .
    refused 'denies its owner logs' tcx logs served

    tcx credential revoke shipping
    refused 'shipping was revoked' env "$ci" tcx grant ls
    refused 'TCX_CREDENTIAL is empty' env TCX_CREDENTIAL= tcx grant ls
    assert_contains "$(tcx audit)" 'credential=shipping sealed-by=shipping'
}

full_a_directory_that_is_mounted_on_a_file_says_so() {
    mkdir model
    touch model/weights
    tcx image seal-dir model oci:sealed
    refused 'seal-dir' tcx image seal docker-daemon:busybox "$REGISTRY/on-file" --mount /model=model
    tcx image seal docker-daemon:busybox "$REGISTRY/on-file" --mount /bin/sh=oci:sealed
    tcx grant "$REGISTRY/on-file" -- true
    refused 'has a file where a sealed directory' run "$REGISTRY/on-file"
}

full_a_verifiable_grant_takes_no_vm_from_the_pool() {
    local plain pinned
    sealed pinned
    plain=$(tcx grant "$REGISTRY/pinned" -- true)
    pinned=$(tcx grant "$REGISTRY/pinned" --verifiable -- true)
    trap configure_host EXIT
    configure_host '[[pool]]' 'vms = 1'
    eventually pool_has 1
    run --annotation "io.tcx.grant=$pinned" "$REGISTRY/pinned"
    assert_eq cold "$(last_start)"
    run --annotation "io.tcx.grant=$plain" "$REGISTRY/pinned"
    assert_eq warm "$(last_start)"
}

leave_domain() {
    docker ps --all --quiet | xargs --no-run-if-empty docker rm --force
    tcx-host domain rm "$1"
    kill_outright "$(daemon_pid "$2")"
    stop_and_revive host
}

full_two_domains_share_a_host_and_neither_gets_the_others_keys() {
    local first second as_first=(env "TCX_HOME=$TCX_HOME") first_state=$TCX_DEPLOY_STATE before
    sealed firsts
    tcx grant "$REGISTRY/firsts" --logs host -- sh -c 'echo first; sleep 600'
    docker run --detach --name first --runtime tcx "$REGISTRY/firsts"
    # Its owner has the same name as the first's.
    own_domain second 7463
    sealed seconds
    tcx grant "$REGISTRY/seconds" --logs host -- sh -c 'echo second; sleep 600'
    tcx-deploy token host rig >host.token
    refused 'tcx-host domain add' tcx-host enrol - <host.token
    refused 'write `- <host.token' tcx-host domain add host.token
    tcx-host domain add - <host.token
    read -r first second < <(tcx-host domain ls --json | jq --raw-output '[.[].domain] | join(" ")')
    # shellcheck disable=SC2064 # The variable is gone by then.
    trap "leave_domain $second second-deploy" EXIT
    stop_and_revive host
    docker run --detach --name second --runtime tcx "$REGISTRY/seconds"
    eventually logged second second
    assert_eq 2 "$(pgrep --count --full -- '^qemu-system.* -name tcx-root-vm')"
    assert_eq 1 "$(binds)"

    # Each owner reaches its own VM, and not the other's.
    tcx exec second true
    "${as_first[@]}" tcx exec first true
    exits 1 tcx exec first true
    exits 1 "${as_first[@]}" tcx exec second true

    # The host starts each image under the other's Root VM.
    before=$(TCX_DEPLOY_STATE=$first_state binds)
    refused_without_keys 'another domain' --annotation "io.tcx.domain=$second" "$REGISTRY/firsts"
    refused_without_keys 'another domain' --annotation "io.tcx.domain=$first" "$REGISTRY/seconds"
    assert_eq "$before" "$(TCX_DEPLOY_STATE=$first_state binds)"
    refused 'still run here' tcx-host domain rm "$second"
    refused 'its first domain' tcx-host domain rm "$first"
}

# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# What a remote host sees, and what it is given.

test_no_secret_shows_on_the_hosts_wire_or_disk() {
    local capture name
    for name in image mount; do echo "secret-of-the-$name" >"$name"; done
    head -c 2000000 /dev/urandom >filler
    docker build --quiet --tag private --file - . <<<$'FROM busybox\nCOPY image /www/page\nCOPY filler /' &>/dev/null
    nsenter --net=/run/netns/host python3 "$TCX_CHECKOUT/tests/remote/capture.py" >wire &
    capture=$!
    eventually grep -q listening wire

    docker run --interactive --name app --runtime tcx --env VARIABLE=secret-of-the-environment --publish 127.0.0.1:8080:80 \
        --volume "$PWD/mount:/mount" private sh -c 'httpd -h /www; cat - /mount | tee /written; echo $VARIABLE secret-of-the-command
        sync; until [ -e /done ]; do sleep 0.2; done' <<<secret-of-the-input >out &
    eventually grep -q command out
    assert_eq secret-of-the-image "$(curl --silent --max-time 20 '127.0.0.1:8080/page?secret-of-the-request')"
    assert_eq 'secret-of-the-input secret-of-the-mount secret-of-the-environment secret-of-the-command' "$(xargs <out)"
    assert_eq 'true remote host' "$(tcx attest --json app | jq -r '[.ok, .mode, .host] | join(" ")')"
    docker exec app touch /done
    wait $!

    # The capture has the upload, and finds what is sent in the clear.
    echo a-plain-word >/dev/udp/198.51.100.2/9
    eventually grep -q a-plain-word wire
    kill "$capture"
    (($(stat -c %s wire) > $(stat -c %s filler))) || fail "the capture is too small"
    has_count "$DISKS" 1
    # A sparse disk is read as its blocks alone.
    assert_eq 0 "$(tar --create --sparse --absolute-names --warning=none wire "$TCX_HOST_STATE" "$TCX_RIG_STATE"/log/{host,deploy}.log |
        grep --count --text secret-of-the || true)"
}

test_a_sealed_image_runs_as_its_owners_and_as_nobody_elses() {
    sealed mine 'USER www-data' 'WORKDIR /tmp' 'ENV PATH=/bin B=image' 'ENTRYPOINT ["sh", "-c"]' 'CMD ["echo $IMAGE $B $PATH $PWD $(id -u)"]'
    assert_eq 'mine run /bin /tmp 33' "$(run --env B=run "$REGISTRY/mine")"
    assert_eq 'other 0' "$(run --user 0:1 "$REGISTRY/mine" 'echo other $(id -u)' | xargs)"
    refused_without_keys 'io.tcx.host=local' --annotation io.tcx.grant=000000000000 "$REGISTRY/mine"
    tcx --home other enrol "$(tcx-deploy token owner sealer)"
    TCX_HOME=$PWD/other sealed theirs
    refused_without_keys 'sealed by owner sealer' "$REGISTRY/theirs"
}

# The shim asks the Deploy Service itself, whatever a host's own checks are worth.
full_a_host_that_is_not_the_chosen_one_gets_no_key() {
    cp /etc/tcx/remote.json saved
    trap 'cp saved /etc/tcx/remote.json' EXIT
    await_root_vm second
    jq '.hosts.host = .hosts.second' saved >/etc/tcx/remote.json
    refused_without_keys 'not good for host second' busybox true
}

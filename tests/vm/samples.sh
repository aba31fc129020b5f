# shellcheck shell=bash
# What an earlier release stored, opened by this one. tests/samples/README.md says what it is.

# serve_sample NAME PORT: the domain in $TCX_DEPLOY_STATE, with this release's guests.
serve_sample() {
    tcx-deploy reference add "$TCX_GUESTS"
    start_daemon "$1-deploy" tcx-deploy serve --listen "127.0.0.1:$2"
    await_daemon "$1-deploy" grep -q "serving domain" "$TCX_RIG_STATE/log/$1-deploy.log"
}

test_what_a_container_stored_under_an_earlier_release_opens_whole() {
    local id
    only_simulated "the sample's domain is a simulated one"
    tar --extract --no-same-owner --file "$TCX_CHECKOUT/tests/samples/container/stored-1.tar.gz"
    export TCX_DEPLOY_STATE=$PWD/deploy TCX_HOME=$PWD/tenant
    assert_eq $'run\nrun' "$(tcx logs - <log 2>/dev/null)"
    tcx verify --evidence bundle.json --at "$(jq --raw-output .made bundle.json)"
    assert_contains "$(tcx-deploy reference ls)" "$(tcx-deploy reference add references.json)"

    trap stop_daemons EXIT
    serve_sample sample 7481
    enrol_host heir 7482
    mv owners "$TCX_RIG_STATE/heir"
    use_host heir
    assert_eq added "$(TCX_REMOTE_CONFIG=remote.json tcx host ls --json | jq --raw-output '.[] | select(.name == "sample").state')"

    docker load --quiet --input image.tar
    id=$(docker create --runtime tcx --annotation io.tcx.disk-mib=64 sample)
    mv tcx-disk "$TCX_RIG_STATE/docker/containers/$id"
    # Two lines from the kept disk, two from the volume, and the data that it sealed.
    assert_eq $'run\nrun\nrun\nrun\nrun' "$(docker start --attach "$id" | tcx logs - 2>/dev/null)"
    docker rm "$id"
}

full_a_directory_that_an_earlier_release_sealed_is_mounted_in_a_new_image() {
    local sample=$TCX_CHECKOUT/tests/samples/vendor
    only_simulated "the sample's domain is a simulated one"
    tar --extract --no-same-owner --file "$sample/directory.tar.gz"
    export TCX_DEPLOY_STATE=$PWD/deploy
    TCX_CREDENTIAL=$(<"$sample/credential")
    export TCX_CREDENTIAL
    install -D -m 600 "$sample/deploy-8.db" deploy/deploy.db
    install -m 600 "$sample/master.key" deploy

    trap stop_daemons EXIT
    serve_sample vendor 7483
    enrol_host customer 7484
    use_host customer
    tcx image seal docker-daemon:busybox "$REGISTRY/heir" --mount /www=oci:directory
    tcx grant "$REGISTRY/heir" --logs host -- cat /www/deep/model
    assert_eq weights "$(run "$REGISTRY/heir")"
}

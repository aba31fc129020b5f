# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# An upgrade under containers that run.

SERVE='trap exit TERM; echo >>/runs; echo >>/data/runs; echo "run $(wc -l </runs) $(wc -l </data/runs) $WORD" | tee /tmp/index.html
httpd -f -h /tmp & wait'

page() { curl --silent --fail --max-time 5 --retry 30 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/; }

measurement() { tcx attest --json app | jq --exit-status --raw-output 'select(.ok).measurement'; }

test_a_container_runs_through_an_upgrade_and_then_starts_with_all_that_it_stored() {
    local id vm before
    sealed elder
    tcx volume create data --size 64M
    printf %s kept | tcx secret set word
    tcx grant "$REGISTRY/elder" --volume data:/data --secret-env WORD=word -- sh -c "$SERVE"
    id=$(docker run --detach --name app --runtime tcx -p 127.0.0.1:8080:80 "$REGISTRY/elder")
    docker run --detach --name local --runtime tcx busybox sleep 600 >/dev/null
    assert_eq "run 1 1 kept" "$(page)"
    vm=$(qemu_pid "$id") before=$(measurement)

    upgrade_the_domain
    assert_eq "$before" "$(measurement)"
    assert_eq "an old host" "$(run busybox echo an old host)"
    upgrade_the_host
    assert_eq "run 1 1 kept" "$(page)"
    assert_eq "$vm" "$(qemu_pid "$id")"
    eventually measurement
    assert_eq "$before" "$(measurement)"
    assert_eq "run 1 1 kept" "$(tcx exec app -- cat /tmp/index.html)"
    assert_eq "an old shim" "$(docker exec local echo an old shim)"

    docker restart --time 60 app >/dev/null
    assert_eq "run 2 2 kept" "$(page)"
    [[ $(measurement) != "$before" ]] || fail "the container still has the earlier guest"
    docker stop --time 60 app >/dev/null
    assert_eq $'run 1 1 kept\nrun 2 2 kept' "$(docker logs app | tcx logs - 2>/dev/null)"
    docker rm --force app local >/dev/null
}

# shellcheck shell=bash
# The recipes of docs/operating.md.
source "$TCX_CHECKOUT/tests/vm/lib/faults.sh"
source "$TCX_CHECKOUT/tests/vm/lib/postgres.sh"

# answers PORT/PATH STATUS
answers() { [[ $(curl --silent --output /dev/null --write-out '%{http_code}' "http://127.0.0.1:$1") == "$2" ]]; }

# metric PORT SERIES
metric() { curl --silent --fail "http://127.0.0.1:$1/metrics" | awk -v series="$2" '$1 == series { print $2 }'; }

# end_daemon NAME: as a crash would.
end_daemon() {
    kill_outright "$(daemon_pid "$1")"
    unset "daemon_pids[$1]"
}

# serve_domain NAME ARG...
serve_domain() {
    start_daemon "$1" tcx-deploy serve "${@:2}"
    await_daemon "$1" grep -q "serving domain" "$TCX_RIG_STATE/log/$1.log"
}

test_a_start_is_seen_in_metrics_and_logs_and_runs_again_from_a_backup() {
    local grant release
    export TCX_DEPLOY_CONFIG=$PWD/deploy.toml
    printf '\xef\xbb\xbfmonitor = "127.0.0.1:9461"\r\nlog = "json"\r\n' >deploy.toml
    own_domain watched 7461
    enrol_host watched 7462
    printf '%s\n' 'monitor = "127.0.0.1:9462"' 'log = "json"' >>"$TCX_RIG_STATE/watched.toml"
    use_host watched
    sealed watched
    grant=$(tcx grant "$REGISTRY/watched" --logs host -- echo hello)
    eventually answers 9462/readyz 200
    assert_eq hello "$(run "$REGISTRY/watched")"

    assert_eq 1 "$(metric 9462 'tcx_host_start_phase_seconds_count{kind="cold",phase="bind"}')"
    assert_eq 1 "$(metric 9462 'tcx_host_attestations_total{guest="agent",outcome="ok"}')"
    assert_eq 1 "$(metric 9461 'tcx_deploy_calls_total{call="bind",outcome="ok"}')"
    assert_eq false "$(jq 'select(.event == "started").warm' "$TCX_RIG_STATE/log/watched.log")"
    assert_eq "bind watched" "$(tcx audit --keys --grant "$grant" --json | jq -r '"\(.kind) \(.actor)"')"
    assert_contains "$(tcx audit --keys)" " grant=${grant:0:12} mode=granted "
    release=$(tcx-deploy reference ls --json | jq -r '.[0].release')
    assert_eq "watched attested $release" "$(tcx domain hosts --json | jq -r '.[] | "\(.name) \(.state) \(.root_vm.release)"')"
    ! is_simulated || assert_contains "$(tcx domain hosts)" "simulated: not confidential"
    assert_contains "$(tcx-deploy reference rm --dry-run "$release")" $'host watched\twould be refused'

    tcx-deploy backup backup
    end_daemon watched-deploy
    mv deploy/master.key .
    rm -r --one-file-system deploy
    refused "cannot read the master key" tcx-deploy restore backup
    export TCX_DEPLOY_MASTER_KEY=$PWD/master.key
    tcx-deploy restore backup
    serve_domain restored --listen 127.0.0.1:7461
    answers 9461/healthz 200
    answers 9461/readyz 503
    refused_without_keys confirm-restore "$REGISTRY/watched"
    tcx-deploy confirm-restore
    answers 9461/readyz 200
    assert_eq hello "$(run "$REGISTRY/watched")"
}

test_one_token_enrols_several_hosts() {
    local name
    own_domain racks 7463
    tcx-deploy token host rack --count 2 >ticket
    for name in a b c; do
        printf '%s\n' "platform = \"$TCX_PLATFORM\"" "state_dir = \"$PWD/$name\"" >"$name.toml"
    done
    tcx-host --config a.toml enrol - <ticket
    tcx-host --config b.toml enrol --name b - <ticket
    refused "all the hosts" tcx-host --config c.toml enrol --name c - <ticket
    assert_eq "rack.b rack.rig" "$(tcx-deploy host ls --json | jq -r '.[].name' | xargs)"
    echo 'listn = "a:1"' >typo.toml
    refused "typo.toml: line 1, listn: unknown field" tcx-deploy --config typo.toml host ls
    refused "typo.toml: line 1, listn: unknown field" tcx-host --config typo.toml pool
}

test_each_command_writes_its_manual_and_completions() {
    local program
    for program in tcx tcx-host tcx-deploy; do
        "$program" manual pages
        "$program" completions bash >script
        assert_contains "$(bash -c "source ./script; complete -p $program")" "-F _tcx"
        exits 2 "$program" --nonsense
    done
    assert_contains "$(<pages/tcx-grant-revoke.1)" "tcx grant revoke 3f9c"
    assert_contains "$(<pages/tcx-deploy-backup.1)" "/backups/monday"
}

test_no_acknowledged_write_is_lost_to_a_crash() {
    local round writer count=0
    own_domain crashing 7464
    for round in 1 2 3 4 5; do
        for writer in a b c; do
            (while name=$round$writer$((count += 1)) && printf x | tcx secret set "$name" 2>/dev/null; do
                echo "$name" >>acknowledged
            done) &
        done
        eventually grep -qs "^${round}c3" acknowledged
        kill_outright "$(daemon_pid crashing-deploy)"
        wait
        revive crashing-deploy
    done
    assert_eq "" "$(tcx secret ls --json | jq -r '.[].name' | sort | comm -13 - <(sort acknowledged))"
}

# seconds: 1800
full_fifty_starts_outlast_one_of_two_replicas_on_postgresql() {
    local replica
    cp /etc/hosts hosts
    printf '%s\n' '127.0.0.2 replicas' '127.0.0.3 replicas' >>/etc/hosts
    echo 'multi on' >/etc/host.conf
    start_postgres
    trap 'cp hosts /etc/hosts; stop_postgres; stop_daemons' EXIT
    export TCX_DEPLOY_CONFIG=$PWD/deploy.toml TCX_DEPLOY_STATE=$PWD/deploy TCX_HOME=$PWD/tenant
    on_database() { printf '%s\n' "database = \"postgresql://postgres@$1\"" "database_ca = \"$PWD/$2\"" >deploy.toml; }
    openssl req -x509 -newkey ed25519 -nodes -subj /CN=other -keyout /dev/null -out other-ca.pem
    on_database localhost other-ca.pem
    refused "invalid peer certificate" tcx-deploy init --address replicas:7465
    on_database 127.0.0.1 postgres-ca.pem
    refused "invalid peer certificate" tcx-deploy init --address replicas:7465
    on_database localhost postgres-ca.pem
    if is_simulated; then
        tcx-deploy init --address replicas:7465 --allow-sim
    else
        tcx-deploy init --address replicas:7465
        accept_any_firmware
    fi
    tcx-deploy reference add "$TCX_GUESTS"
    for replica in 2 3; do
        echo "monitor = \"127.0.0.1:946$replica\"" | cat deploy.toml - >"$replica.toml"
        serve_domain "replica-$replica" --config "$PWD/$replica.toml" --listen "127.0.0.$replica:7465"
    done
    tcx enrol "$(tcx-deploy token owner tenant)"
    enrol_host replicated 7466
    start_host replicated
    cp "$TCX_RIG_STATE/replicated.toml" /etc/tcx/host.toml
    sealed replicated
    tcx grant "$REGISTRY/replicated" --logs host --max-binds 50 -- echo hello

    seq 50 | xargs -P "$(($(nproc) + 1))" -I{} docker run --rm --runtime tcx "$REGISTRY/replicated" >said &
    local starts=$! bound='tcx_deploy_calls_total{call="bind",outcome="ok"}'
    # The one that has been doing the work ends just as another bind is committed.
    until (($(binds) >= 10)); do kill -0 "$starts"; done
    [[ -n $(metric 9462 "$bound") ]] && replica=2 || replica=3
    end_daemon "replica-$replica"
    wait "$starts"
    assert_eq "50 50" "$(grep -c hello said) $(binds)"
    echo "measured: the survivor answered $(metric "946$((5 - replica))" "$bound") binds"
    [[ ! -e deploy/deploy.db ]] || fail "the domain is not in PostgreSQL"
}

test_an_image_and_a_container_outlast_the_rotation_of_every_key() {
    local grant
    own_domain turning 7471
    enrol_host turning 7472
    use_host turning
    sealed elder
    grant=$(tcx grant "$REGISTRY/elder" -- sh -c 'echo private; exec sleep 600')
    docker run --detach --name elder --runtime tcx "$REGISTRY/elder" >/dev/null
    cp -r "$TCX_HOME" stolen

    tcx-deploy ca export root.key
    refused "--root-key" tcx-deploy ca rotate
    tcx-deploy ca rotate --root-key root.key
    tcx identity rotate
    refused "host turning" tcx-deploy ca retire
    tcx-host renew
    end_daemon turning
    start_host turning
    tcx-host check ready --wait 2m
    assert_eq "offline []" "$(tcx-deploy status --json | jq --raw-output '"\(.root_key) \(.not_renewed)"')"
    tcx-deploy ca retire
    assert_eq still-accepted "$(tcx-deploy accept --dry-run --json | jq --raw-output '.hosts[0].effect')"

    refused "[retired-key]" tcx --home stolen grant ls
    eventually tcx attest elder >/dev/null
    assert_eq "1 sleep 600" "$(tcx top --json elder | jq --raw-output '.[0] | "\(.pid) \(.command)"')"
    docker kill elder >/dev/null
    assert_eq private "$(docker logs elder | tcx logs - 2>/dev/null)"
    docker rm elder >/dev/null
    tcx grant replace "$grant" "$REGISTRY/elder" --logs host -- echo again
    assert_eq revoked "$(tcx grant show --json "$grant" | jq --raw-output .state)"
    assert_eq again "$(run "$REGISTRY/elder")"
}

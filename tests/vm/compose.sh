# shellcheck shell=bash
# examples/compose, as its README runs it.

export DB_PASSWORD="it's a\\secret" COMPOSE_FILE=$TCX_CHECKOUT/examples/compose/compose.yaml

visit() { curl --fail --silent --max-time 30 --output page http://127.0.0.1:8080/; }

visit_number() { sed -n 's/^Visit //p' page; }

web_reaches() { docker compose exec -T web nc -w 5 "$1" "$2" -e true; }

take_down() {
    (($? == 0)) || docker compose logs --tail 15
    docker compose down --volumes --timeout 0 &>/dev/null
}

full_three_vms_serve_a_page_from_the_database() {
    local began service visits address
    [[ -v TCX_RIG_MARIADB ]] || fail "this rig has no Compose: start it with TCX_RIG_COMPOSE=1"
    import_root "$TCX_RIG_MARIADB" debian-mariadb
    import_root "$TCX_RIG_PYMYSQL" debian-pymysql
    docker compose build --quiet
    trap take_down EXIT

    began=$SECONDS
    docker compose up --wait
    eventually visit
    echo "measured: the first page came $((SECONDS - began)) s after \`docker compose up\`"
    visits=$(visit_number)
    visit
    assert_eq "Visit $((visits + 1))" "$(<page)"

    for service in web app db; do
        docker compose exec -T "$service" cat /proc/version /proc/sys/kernel/random/boot_id >"$service.kernel"
        assert_contains "$(<"$service.kernel")" -tcx
    done
    assert_eq 3 "$(tail --quiet --lines 1 ./*.kernel | sort -u | wc -l)"
    # mem_limit sizes the VM.
    (($(docker compose exec -T db sed -n 's/MemTotal:\(.*\)kB/\1/p' /proc/meminfo) > 512 * 1024)) ||
        fail "the database's VM is smaller than its limit"
    # Only the application is on both networks.
    web_reaches app 8000
    address=$(docker inspect --format '{{.NetworkSettings.Networks.shop_back.IPAddress}}' shop-db-1)
    docker compose exec -T app bash -c ": </dev/tcp/$address/3306"
    exits 1 web_reaches "$address" 3306

    # The visits outlive the containers, in the volume.
    docker compose down
    export SEALED_APP=$REGISTRY/shop-app:sealed COMPOSE_FILE=$COMPOSE_FILE:${COMPOSE_FILE%/*}/sealed.yaml
    tcx image seal docker-daemon:shop-app "$SEALED_APP"
    tcx grant "$SEALED_APP" --env DB_PASSWORD
    docker compose up --wait
    eventually visit
    (($(visit_number) > visits + 1)) || fail "the database forgot its visits: $(<page)"
    assert_contains "$(tcx attest shop-app-1)" granted
    assert_lacks "$(docker inspect shop-app-1)" DB_PASSWORD
}

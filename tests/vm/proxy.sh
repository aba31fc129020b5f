# shellcheck shell=bash
# `tcx-host proxy`, for containers that have no network.

# proxy CONTAINER OPTION...: its pid is then in $proxy.
proxy() {
    tcx-host proxy "$(docker inspect --format '{{.Id}}' "$1" | cut -c -12)" "${@:2}" 2>proxy.log &
    proxy=$!
    eventually grep -q 'of the VM' proxy.log
}

listens() { docker exec app netstat -ltn | grep -q ":$1 "; }

# through TARGET: what the container gets from a CONNECT request, and a line after it.
through() { printf 'CONNECT %s HTTP/1.1\r\n\r\nhello\n' "$1" | docker exec -i app nc 127.0.0.1 3128 | tr -d '\r' | xargs; }

test_tcp_goes_in_and_out_of_a_vm_with_no_network() {
    local id proxy servers=()
    id=$(docker run -d --name app --runtime tcx --network none --annotation io.tcx.proxy-in=80,81 --annotation io.tcx.proxy-out=3128,5432 \
        busybox sh -c 'nc -ll -p 80 -e sha256sum & nc -ll -p 81 -e cat /dev/zero & wait')
    refused '--proxy-in 82' tcx-host proxy "$id" --in 9082=82
    refused '--proxy-out 82' tcx-host proxy "$id" --out 82=localhost:1
    refused 'add --allow-from' tcx-host proxy "$id" --in 0.0.0.0:9080=80
    refused 'add --allow-to' tcx-host proxy "$id" --out 3128
    refused 'no VM' tcx-host proxy absent --in 9080=80

    # These answer only after the half-close.
    socat -t 60 tcp-listen:9001,bind=127.0.0.1,fork,reuseaddr exec:sha256sum &
    servers+=($!)
    socat -t 60 tcp-listen:9002,bind=127.0.0.1,fork,reuseaddr exec:'wc -c' &
    servers+=($!)
    proxy app --in 9080=80 --in 9081=81 --allow-from 127.0.0.1 --out 5432=127.0.0.1:9001 --out 3128 --allow-to localhost:9002
    eventually listens 80
    head -c 2M /dev/urandom >sent
    assert_eq "$(sha256sum <sent)" "$(socat -t 60 - tcp:127.0.0.1:9080 <sent)"
    assert_eq '' "$(socat -t 60 - tcp:127.0.0.1:9080,bind=127.0.0.2 </dev/null)"
    assert_eq "$(sha256sum <sent)" "$(docker exec -i app nc 127.0.0.1 5432 <sent)"
    assert_eq 'HTTP/1.1 200 OK 6' "$(through localhost:9002)"
    assert_contains "$(through localhost:9001)" 403
    assert_contains "$(<proxy.log)" 'refused port 9001 of localhost'

    # A reader that stalls stops the writer, and one that leaves ends it.
    exec 3</dev/tcp/127.0.0.1/9081
    head -c 1M <&3 >/dev/null
    sleep 8
    assert_at_most 16384 "$(memory_kib "$proxy" RssAnon)" "the proxy's memory in KiB"
    docker exec app pidof cat
    exec 3<&-
    eventually docker exec app sh -c '! pidof cat'

    docker rm --force app
    wait "$proxy"
    kill "${servers[@]}"
}

full_tls_passes_through_to_a_granted_server() {
    local proxy
    openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout key -out certificate 2>/dev/null
    echo 'events {} http { server { listen 127.0.0.1:443 ssl; ssl_certificate /certificate; ssl_certificate_key /key; return 200 private; } }' >tls.conf
    sealed tls 'COPY --from=nginx / /' 'COPY key certificate tls.conf /'
    tcx grant "$REGISTRY/tls" --proxy-in 443 -- nginx -c /tls.conf -g 'daemon off;'
    docker run -d --name app --runtime tcx --network none "$REGISTRY/tls"
    proxy app --in 9443=443
    eventually curl --silent --fail --max-time 20 --cacert certificate --output page https://localhost:9443
    assert_eq private "$(<page)"

    # It outlasts the Host Service.
    kill_outright "$(daemon_pid host)"
    revive host
    assert_eq private "$(curl --silent --max-time 60 --cacert certificate https://localhost:9443)"
    kill "$proxy"
}

# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# Wrapped ports in the guest's real kernel, under grants.

fetch() { docker exec client wget -T 20 -qO- "$1"; }

status_at() { curl --silent --max-time 20 --write-out '%{http_code}' "$1" || true; }

test_a_granted_server_is_reached_only_through_the_wrapping() {
    local v4 v6 id
    docker network create --ipv6 --subnet fd00:7::/64 wrapped >/dev/null
    trap 'docker rm --force server client >/dev/null; docker network rm wrapped' EXIT
    sealed wrapped
    # One listens everywhere, one on its address alone, and one is not wrapped.
    id=$(tcx grant "$REGISTRY/wrapped" --name server --wrap '80=rig.host/client 81=rig.host/client' --probe 80=/page -- sh -c \
        'cd /tmp; echo served >page; seq 200000 >long; httpd -p 80; httpd -p $(ip -4 -o address show eth0 | grep -o "inet [0-9.]*" | cut -c 6-):81; exec httpd -f -p 82')
    assert_contains "$(tcx grant show "$id")" 'Its port 80 takes only mutual TLS, from rig.host/client.'
    refused 'differ from grant' run --annotation io.tcx.wrap='82=*' "$REGISTRY/wrapped"
    docker run -d --name server --runtime tcx --network wrapped "$REGISTRY/wrapped"
    docker run -d --name client --runtime tcx --network wrapped --annotation io.tcx.name=client --annotation io.tcx.wrap='80=client' \
        --annotation io.tcx.wrap-out='80=tenant/server,client 81=tenant/server 83=*' busybox sh -c 'echo own >/tmp/page; httpd -f -h /tmp'
    v4=$(address_of server) v6=$(docker inspect --format '{{.NetworkSettings.Networks.wrapped.GlobalIPv6Address}}' server)
    eventually curl --silent --fail --max-time 5 "$v4:82/page"

    assert_eq 'served served served served' "$(for at in "$v4" "[$v6]" "$v4:81" "$v4:82"; do fetch "http://$at/page"; done | xargs)"
    fetch "$v4/long" | cmp - <(seq 200000)
    assert_eq 'own own' "$(for at in localhost "$(address_of client)"; do fetch "$at/page"; done | xargs)"
    assert_eq '200 200 000 000 000' "$(for at in "$v4/page" "[$v6]/page" "$v4/long" "[$v6]/long" "$v4:81/page"; do
        status_at "$at" && echo
    done | xargs)"
    has_failed server 'plain traffic was dropped'

    # A listener that is no VM's hears only the beginning of a handshake.
    socat -T 2 -u tcp-listen:83,reuseaddr create:heard &
    exits 1 fetch "$(docker network inspect --format '{{range .IPAM.Config}}{{println .Gateway}}{{end}}' wrapped | grep -F .):83/secret"
    wait $!
    assert_eq 1603 "$(xxd -p -l 2 heard)"
    exits 1 grep -q secret heard
    has_failed client 'no VM of this domain answers there'
}

full_no_change_of_the_network_lets_plain_text_out() {
    local capture
    docker network create --ipv6 --subnet fd00:7::/64 wrapped >/dev/null
    docker network create --subnet 192.0.2.0/24 later >/dev/null
    trap 'docker rm --force server client >/dev/null; docker network rm wrapped later' EXIT
    image_of socat /usr/bin/socat
    python3 "$TCX_CHECKOUT/tests/remote/capture.py" >wire &
    capture=$!
    docker run -d --name server --runtime tcx --network wrapped --ip6 fd00:7::7 --annotation io.tcx.wrap='84=* 85=*' socat sh -c \
        'socat -u tcp6-listen:85,bind=[fd00:7::7],fork - & socat tcp-listen:84,fork system:"while echo ticking; do sleep 0.2; done"'
    docker run -d --name client --runtime tcx --network wrapped --cap-add NET_ADMIN --annotation io.tcx.wrap-out='83=* 84=* 85=*' socat sh -c \
        'ip address add 10.9.9.9/32 dev eth0; until socat -u tcp:server:84,bind=10.9.9.9 -; do sleep 1; done'

    # The address to which the agent passes the server's words goes.
    eventually logged client ticking
    docker exec client ip address del 10.9.9.9/32 dev eth0
    sleep 3

    # A socket is bound to an interface that came later.
    docker network connect later client
    eventually docker exec client sh -c 'ip route | grep -q eth1'
    socat -u tcp-listen:83,reuseaddr create:heard &
    exits 1 docker exec client sh -c 'echo ticking | socat -u - tcp:192.0.2.1:83,so-bindtodevice=eth1,connect-timeout=5'
    kill $!

    # One that writes and exits is heard, by a server that has only its IPv6 address.
    run --network wrapped --annotation io.tcx.wrap-out='85=*' socat sh -c 'seq 20000 | socat -u - tcp:[fd00:7::7]:85'
    eventually logged server 20000

    docker exec client ping -c 1 -W 20 -p 67 192.0.2.1
    kill "$capture"
    grep -q gggggggg wire
    exits 1 grep -q ticking wire
}

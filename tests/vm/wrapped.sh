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

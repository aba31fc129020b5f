# shellcheck shell=bash
# `tcx image seal` and `tcx grant` with registries that have a private authority, passwords or no TLS.

# The rig's own name is not loopback's, so tcx makes no exception for it.
LOCKED=rig:5001

# start_locked_registry [AUTH]: by default with a password file, in which alice's is "sesame".
start_locked_registry() {
    local key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes) auth=${1:-'{"htpasswd": {"realm": "test", "path": "htpasswd"}}'}
    # shellcheck disable=SC2016 # A bcrypt hash.
    echo 'alice:$2b$04$7cGHDKuKy/j/r3gPxVKSTOi4nMbUKbAF8US5QDGPLmidO.eRdMt4y' >htpasswd
    openssl req -x509 "${key[@]}" -keyout ca.key -out ca.crt -subj /CN=authority 2>/dev/null
    openssl req -x509 "${key[@]}" -keyout key.pem -out cert.pem -subj /CN=registry -CA ca.crt -CAkey ca.key \
        -addext subjectAltName=DNS:rig,IP:127.0.0.1 -addext basicConstraints=CA:FALSE 2>/dev/null
    jq -n --argjson auth "$auth" '{version: "0.1", storage: {filesystem: {rootdirectory: "storage"}}, auth: $auth,
        http: {addr: "127.0.0.1:5001", tls: {certificate: "cert.pem", key: "key.pem"}}}' >registry.yml
    trap 'stop_daemons || true; remove_tree /etc/docker/certs.d' EXIT
    start_daemon locked env --chdir="$PWD" docker-registry serve registry.yml
    await_daemon locked curl --max-time 5 --cacert ca.crt "https://$LOCKED/v2/"
    export DOCKER_CONFIG=$PWD/docker
    mkdir docker
}

# trust CERTS.D
trust() { install -D -m 644 ca.crt "$1/$LOCKED/ca.crt"; }

log_in() { docker login --username alice --password-stdin "$1" <<<sesame &>/dev/null; }

seal_to() { tcx image seal "$REGISTRY/busybox" "$1" >/dev/null; }

# make_helper NAME: a credential helper, which keeps one login in the file NAME.
make_helper() {
    cat >"docker-credential-$1" <<END
#!/bin/sh
case \$1 in
store) cat >"$PWD/$1" ;;
get) jq -e --arg server "\$(cat)" 'select(.ServerURL == \$server)' "$PWD/$1" 2>/dev/null ||
    { echo credentials not found in native keychain; exit 1; } ;;
esac
END
    chmod +x "docker-credential-$1"
    PATH=$PWD:$PATH
}

test_a_private_authority_is_found_where_docker_keeps_it() {
    local dir
    start_locked_registry '{}'
    refused "/etc/docker/certs.d/$LOCKED/ca.crt" seal_to "$LOCKED/app"
    SSL_CERT_FILE=ca.crt seal_to "$LOCKED/app"
    for dir in "$DOCKER_CONFIG" "$PWD/rootless/docker" /etc/docker; do
        trust "$dir/certs.d"
        XDG_CONFIG_HOME=$PWD/rootless seal_to "$LOCKED/app"
        remove_tree "$dir/certs.d"
    done

    trust /etc/docker/certs.d
    # It is trusted for that registry alone.
    refused "unknown authority" seal_to 127.0.0.1:5001/app
    install -D ca.crt docker/certs.d/localhost:5001/ca.crt
    refused "name that host" seal_to localhost:5001/app
    echo junk >"/etc/docker/certs.d/$LOCKED/other.crt"
    refused "other.crt is not a certificate" seal_to "$LOCKED/app"
}

test_a_password_from_docker_login_seals_and_grants_and_the_image_runs() {
    start_locked_registry
    trust /etc/docker/certs.d
    refused "config.json has none; check the name, or run \`docker login $LOCKED\`" seal_to "$LOCKED/app"
    log_in "$LOCKED"
    tcx image seal "$REGISTRY/nginx" "$LOCKED/app"
    refused "already sealed" tcx image seal "$LOCKED/app" oci:out
    refused "has no image app:2; check the name and the tag" tcx grant "$LOCKED/app:2"
    refused "has no image other:latest" tcx grant "$LOCKED/other"
    DOCKER_CONFIG=$PWD/absent refused "docker login $LOCKED" tcx grant "$LOCKED/app"
    tcx grant "$LOCKED/app" --logs host -- echo pulled
    assert_eq pulled "$(run "$LOCKED/app")"

    jq -n --arg name "$LOCKED" '{auths: {($name): {auth: ("alice:mistyped" | @base64)}}}' >docker/config.json
    refused "denied access with the password from $DOCKER_CONFIG/config.json" tcx grant "$LOCKED/app"
}

test_credential_helpers_are_asked_as_docker_asks_them() {
    start_locked_registry
    trust /etc/docker/certs.d
    make_helper store
    make_helper own
    configure() { jq -n --arg name "$LOCKED" "$1" >docker/config.json; }

    configure '{credsStore: "store"}'
    refused "docker-credential-store has none" seal_to "$LOCKED/app"
    log_in "$LOCKED"
    assert_contains "$(<store)" sesame
    # shellcheck disable=SC2016 # It is jq's.
    configure '{credsStore: "store", auths: {($name): {auth: ("alice:stale" | @base64)}}}'
    seal_to "$LOCKED/app"

    # shellcheck disable=SC2016
    configure '{credsStore: "store", credHelpers: {($name): "own"}}'
    refused "docker-credential-own has none" tcx grant "$LOCKED/app"
    mv store own
    tcx grant revoke "$(tcx grant "$LOCKED/app")"

    printf '#!/bin/sh\necho %s; exit 1\n' "'locked {\"Secret\": \"sesame\"}'" >docker-credential-own
    refused 'docker-credential-own failed (exit status: 1) and said "locked";' tcx grant "$LOCKED/app"
    configure '{credsStore: "absent"}'
    refused "docker-credential-absent, which is not on PATH" tcx grant "$LOCKED/app"
    # A registry that wants no password does not mind.
    seal_to "$REGISTRY/unhelped"
}

test_a_registry_that_takes_tokens() {
    openssl req -x509 -newkey rsa:2048 -nodes -keyout token.key -out token.crt -subj /CN=tokens 2>/dev/null
    start_locked_registry '{"token": {"realm": "http://127.0.0.1:5002/", "service": "locked", "issuer": "tokens",
        "rootcertbundle": "token.crt"}}'
    start_daemon tokens env --chdir="$PWD" python3 -B "$VM_TESTS/fixtures/tokens.py" 5002
    await_daemon tokens curl --max-time 5 http://127.0.0.1:5002/
    trust /etc/docker/certs.d

    refused "docker login $LOCKED" seal_to "$LOCKED/app"
    log_in "$LOCKED"
    seal_to "$LOCKED/app"
    # Anyone may pull.
    tcx grant revoke "$(DOCKER_CONFIG=$PWD/absent tcx grant "$LOCKED/app")"
}

test_plain_http_is_used_only_on_request() {
    local plain=rig:${REGISTRY#*:}
    refused "write http://$plain/asked:latest" seal_to "$plain/asked"
    tcx image seal "http://$plain/busybox" "http://$plain/asked"
    refused "does not speak TLS" tcx grant "$plain/asked"
    tcx grant revoke "$(tcx grant "http://$plain/asked")"
}

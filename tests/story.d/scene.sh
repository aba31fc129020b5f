# shellcheck shell=bash
# What each party has before the tutorial begins.

# An ACME server, which validates names by the rig's /etc/hosts. Its authority goes to the client.
start_acme() {
    mkdir "$TCX_RIG_STATE/acme"
    local own=$TCX_RIG_STATE/acme/server
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=localhost \
        -addext basicConstraints=CA:false -addext subjectAltName=DNS:localhost -keyout "$own.key" -out "$own.pem" 2>/dev/null
    jq -n --arg own "$own" '{pebble: {listenAddress: "127.0.0.1:14000", managementListenAddress: "127.0.0.1:15000",
        certificate: "\($own).pem", privateKey: "\($own).key", httpPort: 80, tlsPort: 443}}' >"$own.json"
    start_daemon pebble env PEBBLE_VA_NOSLEEP=1 pebble -config "$own.json"
    await_daemon pebble curl --fail --cacert "$own.pem" https://localhost:15000/roots/0
    curl --fail --silent --cacert "$own.pem" https://localhost:15000/roots/0 | give client authority.pem
    give vendor acme.pem <"$own.pem"
}

set_up_vendor() {
    local simulated=()
    ! is_simulated || simulated=(--allow-sim)
    tcx measure --guests "$TCX_GUESTS" | give vendor release.json
    printf '%s\n' 'acme.directory = "https://localhost:14000/dir"' 'acme.ca = "/home/own/acme.pem"' | give vendor deploy.toml
    printf '%s\n' TCX_DEPLOY_{STATE=/home/own/domain,CONFIG=/home/own/deploy.toml} | give vendor .env
    as vendor tcx-deploy init --address 127.0.0.1:7453 "${simulated[@]}" &>/dev/null
    is_simulated || as vendor bash -c "$(declare -f accept_any_firmware); accept_any_firmware" >/dev/null
    as vendor tcx-deploy reference add release.json >/dev/null
    daemon_as vendor vendor tcx-deploy serve --listen 127.0.0.1:7453
    await_daemon vendor grep -q "serving domain" "$TCX_RIG_STATE/log/vendor.log"
    as vendor tcx-deploy token owner vendor | as vendor tcx enrol - &>/dev/null
}

# The rig reaches no mirror, so its debian:13 has the packages already.
set_up_ci() {
    tar --create --exclude './dev/*' --exclude './usr/share/[dlm]*' --directory "$TCX_RIG_PROGRAMS_ROOT" . \
        --directory "$TCX_RIG_STORY_ROOT" ./usr/lib/python3/dist-packages/psycopg2 | docker import - debian:13 >/dev/null
    tar --create --directory "$TCX_CHECKOUT/examples/notes" . | as ci tar --extract --no-overwrite-dir
    tar --create --directory "$TCX_CHECKOUT/examples" --transform s/^postgresql/db/ postgresql | as ci tar --extract
    as ci sed -i /apt-get/d api/Dockerfile db/Dockerfile
    as ci tar --extract --gzip <"$TCX_RIG_ARCHIVE/tcx-linux-amd64.tar.gz"
    # shellcheck disable=SC2016 # For its shell.
    printf '%s\n' 'PATH=$HOME/tcx/bin:$PATH' 'TCX_CREDENTIAL=$(cat ci.credential 2>/dev/null || true)' \
        "REGISTRY=$REGISTRY" "MODEL_MB=$STORY_MODEL_MB" | give ci .env
}

# The rig has no systemd and no storage class.
set_up_customer() {
    # shellcheck disable=SC2016 # For the stand-in.
    install /dev/stdin /usr/local/bin/systemctl <<'END'
#!/bin/bash
[[ $* == "restart tcx-host" ]] || exit 1
for library in assert tcx faults; do source "$TCX_CHECKOUT/tests/vm/lib/$library.sh"; done
stop_and_revive host
END
    (cd "$CUSTOMER" && storage data-db-0)
}

# lead_name ADDRESS: in place, as every party's namespace has this file.
lead_name() { echo "$1 notes.example" >>/etc/hosts; }

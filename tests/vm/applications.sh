# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# The recipes of docs/applications.md.

# api ROUTE CURL-OPTION...: in the container whose id is $id.
api() { tcx exec -i "$id" -- curl --silent --fail-with-body --unix-socket /run/tcx/api.sock "tcx/v1/$1" "${@:2}"; }

has_key() { [[ $(tcx exec "$id" -- cat /run/secrets/tls.key) == "$1" ]]; }

test_an_application_gets_secrets_evidence_and_sealing() {
    local id grant nonce=0123456789abcdef
    image_of curl /usr/bin/curl
    sealed application 'COPY --from=curl / /'
    printf %s secret-of-the-database | tcx secret set db-password
    grant=$(tcx grant "$REGISTRY/application" --attestation --key-service --name shop --secret tls-key=tls.key:440:33 \
        --secret-env PASSWORD=db-password --secret-arg db-password -- sh -c 'echo "$0" >/tmp/argument; exec sleep 600' '--password={{db-password}}')
    refused 'tcx secret set tls-key' run "$REGISTRY/application"
    printf %s secret-of-the-first-key | tcx secret set tls-key
    assert_contains "$(tcx secret ls --json | jq -r '.[].name' | xargs)" 'db-password tls-key'
    id=$(docker run -d --runtime tcx "$REGISTRY/application")
    printf %s secret-of-the-second-key | tcx secret set tls-key

    assert_eq 'secret-of-the-database --password=secret-of-the-database 440:0:33 tmpfs' "$(tcx exec "$id" -- sh -c \
        'echo $PASSWORD; cat /tmp/argument; stat -c %a:%u:%g /run/secrets/tls.key; stat -f -c %T /run/secrets' | xargs)"
    printf %s "$nonce" | xxd -r -p | api attest --data-binary @- >bundle.json
    tcx verify --evidence bundle.json --report-data "$nonce" --grant "$grant"
    exits 1 tcx verify --evidence bundle.json --report-data 00
    exits 1 tcx verify --evidence bundle.json --owner another
    refused 'give --domain and --owner' tcx --home nobody verify --evidence bundle.json
    api seal --data-binary @- <<<kept >blob
    eventually has_key secret-of-the-second-key
    docker inspect "$id" >inspected
    assert_eq 0 "$(tar --create --sparse --absolute-names --warning=none inspected "$TCX_HOST_STATE" "$TCX_RIG_STATE/log" /run/containerd \
        "$(dirname "$(jq -r '.[0].HostsPath' inspected)")" | grep --count --text secret-of-the || true)"
    docker rm --force "$id"

    tcx grant replace "$grant" "$REGISTRY/application" --key-service --name shop -- sleep 601
    id=$(docker run -d --runtime tcx "$REGISTRY/application")
    assert_eq kept "$(api unseal --data-binary @- <blob)"
    tcx secret rm db-password tls-key
}

# copies_of_key: how often nginx's memory holds the key, as it is written or as OpenSSL keeps it.
copies_of_key() {
    tcx exec "$id" -- bash -c 'for process in $(grep -lx nginx /proc/[0-9]*/comm | xargs dirname); do
        grep " rw" $process/maps | while IFS="- " read -r from to _; do
            dd if=$process/mem bs=4096 skip=$((0x$from / 4096)) count=$(((0x$to - 0x$from) / 4096)) status=none
        done; done' >memory
    grep -q served memory || fail "that is not nginx's memory"
    openssl ec -in key.pem -outform DER 2>/dev/null | python3 -c 'import sys
key, memory = sys.stdin.buffer.read()[7:39], open("memory", "rb").read()
print(memory.count(key) + memory.count(key[::-1]))'
}

# serves PORT CURL-OPTION...
serves() { curl --silent --fail --max-time 30 --cacert certificate.pem --connect-to "::$(address_of "$id"):$1" https://shop.example "${@:2}"; }

pkcs11() { tcx exec -i "$id" -- pkcs11-tool --module /usr/lib/libtcx_pkcs11.so "$@"; }

full_nginx_and_openssl_serve_tls_with_a_key_that_they_never_hold() {
    local id grant options=(--secret tls-certificate=tls.crt --cap-add SYS_PTRACE --logs host) gcm
    [[ -v TCX_RIG_PKCS11_ROOT ]] || fail "this rig has no PKCS#11 module: start it with TCX_RIG_PKCS11=1"
    import_root "$TCX_RIG_PKCS11_ROOT" debian-pkcs11
    cp /usr/local/bin/libtcx_pkcs11.so "$TCX_CHECKOUT"/examples/pkcs11/* .
    sed 's|"engine:.*"|/run/secrets/tls-key|' nginx.conf >plain.conf
    sealed pkcs11 'FROM debian-pkcs11' 'COPY libtcx_pkcs11.so /usr/lib/' 'COPY *.conf *.cnf /'
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=shop.example -keyout key.pem -out certificate.pem 2>/dev/null
    tcx secret set tls-key <key.pem
    tcx secret set tls-certificate <certificate.pem

    # The search finds a key that nginx does hold.
    grant=$(tcx grant "$REGISTRY/pkcs11" "${options[@]}" --secret tls-key -- nginx -c /plain.conf)
    id=$(docker run -d --runtime tcx "$REGISTRY/pkcs11")
    eventually serves 443
    (($(copies_of_key) > 0))
    docker rm --force "$id"

    tcx grant replace "$grant" "$REGISTRY/pkcs11" "${options[@]}" --key tls=tls-key --env OPENSSL_CONF=/engine.cnf -- nginx -c /nginx.conf
    id=$(docker run -d --name app --runtime tcx "$REGISTRY/pkcs11")
    trap 'docker logs --tail 20 app' EXIT
    eventually serves 443
    assert_eq 'served served' "$({ serves 443 --tlsv1.3 && serves 443 --tls-max 1.2; } | xargs)"
    copies_of_key >copies
    assert_eq 0 "$(<copies)"

    tcx exec "$id" -- env OPENSSL_CONF=/openssl.cnf openssl s_server -www -naccept 1 -port 4433 -cert /run/secrets/tls.crt -key 'pkcs11:token=tcx;object=tls' &
    eventually serves 4433 --output page
    wait $!

    # Every other mechanism, against this side's OpenSSL.
    seq 200 >text
    pkcs11 --hash --mechanism SHA256 <text >digest
    openssl dgst -sha256 -binary text | cmp - digest
    assert_eq 100 "$(pkcs11 --generate-random 100 | wc -c)"
    pkcs11 --keypairgen --key-type EC:prime256v1 --label own </dev/null
    api keys/own </dev/null >own.pem
    pkcs11 --sign --id "$(printf own | xxd -p)" --mechanism ECDSA-SHA256 --signature-format openssl <text >signature
    openssl dgst -sha256 -verify own.pem -signature signature text
    openssl pkey -in key.pem -pubout -outform DER | tcx exec -i "$id" -- sh -c 'cat >/peer'
    pkcs11 --derive --id "$(printf own | xxd -p)" --mechanism ECDH1-DERIVE --input-file /peer --output-file /shared </dev/null
    tcx exec "$id" -- cat /shared | cmp - <(openssl pkeyutl -derive -inkey key.pem -peerkey own.pem)
    pkcs11 --keygen --key-type AES:32 --label aes </dev/null
    gcm=(--id "$(printf aes | xxd -p)" --mechanism AES-GCM --iv 000102030405060708090a0b --tag-bits-len 128 --aad 0102)
    pkcs11 --encrypt "${gcm[@]}" <text >encrypted
    api 'keys/aes/encrypt?nonce=000102030405060708090a0b&aad=0102' --data-binary @- <text | tail -c +13 | cmp - encrypted
    pkcs11 --decrypt "${gcm[@]}" <encrypted | cmp - text
    refused CKR_ATTRIBUTE_SENSITIVE pkcs11 --read-object --type secrkey --label aes </dev/null
    tcx secret rm tls-key tls-certificate
}

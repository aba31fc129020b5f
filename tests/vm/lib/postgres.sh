# shellcheck shell=bash
# Debian's PostgreSQL, on the rig's loopback. The rig needs TCX_RIG_PROGRAMS=1.

export POSTGRES='host=127.0.0.1 user=postgres'

as_postgres() { chroot --userspec=postgres "$TCX_RIG_PROGRAMS_ROOT" "/usr/lib/postgresql/17/bin/$1" "${@:2}"; }

# start_postgres: with an empty cluster. It also takes TLS as localhost, under the authority in ./postgres-ca.pem.
start_postgres() {
    local root=${TCX_RIG_PROGRAMS_ROOT:?set TCX_RIG_PROGRAMS=1} key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
    mount -t tmpfs tmpfs "$root/tmp"
    as_postgres initdb --no-sync --no-locale --encoding=UTF8 /tmp/data >/dev/null
    openssl req -x509 "${key[@]}" -subj /CN=authority -keyout postgres-ca.key -out postgres-ca.pem 2>/dev/null
    openssl req -x509 "${key[@]}" -subj /CN=localhost -CA postgres-ca.pem -CAkey postgres-ca.key \
        -addext basicConstraints=CA:false -addext subjectAltName=DNS:localhost \
        -keyout "$root/tmp/data/server.key" -out "$root/tmp/data/server.crt" 2>/dev/null
    chown --reference="$root/tmp/data" "$root/tmp/data"/server.*
    as_postgres pg_ctl start --silent --pgdata=/tmp/data --log=/tmp/log \
        --options='-c ssl=on -c unix_socket_directories= -c dynamic_shared_memory_type=mmap'
}

stop_postgres() {
    as_postgres pg_ctl stop --silent --pgdata=/tmp/data --mode=fast
    umount --lazy "$TCX_RIG_PROGRAMS_ROOT/tmp"
}

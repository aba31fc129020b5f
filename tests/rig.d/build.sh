# shellcheck shell=bash
# Builds what is stale, and tells the later stages where it is.

build_parts() {
    "$TCX_CHECKOUT/scripts/prerequisites"
    RIG_TOOLS=$(tools_root)
    RIG_IMAGES=$(rig_images)
    RIG_TARGET=$(realpath -m "${CARGO_TARGET_DIR:-$TCX_CHECKOUT/target}")
    export RIG_TOOLS RIG_IMAGES RIG_TARGET

    local backend
    backend=$(vsock_backend)
    add_program "$backend/vhost-device-vsock"
    [[ ${TCX_RIG_CONTAINERD:-} != 2 ]] || add_programs containerd_2
    [[ ${TCX_RIG_COMPOSE:-${TCX_FULL:-}} != 1 ]] || add_compose
    [[ ${TCX_RIG_PKCS11:-${TCX_FULL:-}} != 1 ]] || add_pkcs11
    [[ ${TCX_RIG_PROGRAMS:-${TCX_FULL:-}} != 1 ]] || add_servers
    [[ $TCX_RIG_PODS != k8s ]] || add_programs kubernetes
    [[ ${TCX_RIG_NO_TCX:-} == 1 ]] || build_tcx
    [[ -z $TCX_RIG_REMOTE ]] || add_channel_programs
    [[ ${TCX_RIG_BENCH:-} != 1 ]] || add_bench
    [[ ${TCX_RIG_STORY:-} != 1 ]] || add_story
}

# Redis's root, and the examples of channels, for the images of tests/remote.
add_channel_programs() {
    TCX_RIG_REDIS=$(debian redis extract redis-server)
    export TCX_RIG_REDIS
    add_programs go_example
    add_program "$(built_programs)/examples/greet"
}

# `docker compose`, and the roots of the images that examples/compose is built on.
add_compose() {
    local compose
    compose=$(debian compose extract docker-compose)
    add_program "$compose/usr/libexec/docker/cli-plugins/docker-compose"
    TCX_RIG_MARIADB=$(debian compose essential mariadb-server-core,mariadb-client-core)
    TCX_RIG_PYMYSQL=$(debian compose essential python3-pymysql)
    export TCX_RIG_MARIADB TCX_RIG_PYMYSQL
}

# The PKCS#11 module, and a root with the programs that use it.
add_pkcs11() {
    add_pkcs11_module
    TCX_RIG_PKCS11_ROOT=$(debian pkcs11 essential nginx,curl,openssl,opensc,libengine-pkcs11-openssl,pkcs11-provider)
    export TCX_RIG_PKCS11_ROOT
}

add_pkcs11_module() {
    local module
    module=$(as_invoker env CARGO_TARGET_DIR="$RIG_TARGET" "$TCX_CHECKOUT/pkcs11/build")
    add_program "$module"
}

# Debian 13 has no H2O.
add_servers() {
    TCX_RIG_PROGRAMS_ROOT=$(debian programs essential apache2,bzip2,curl,memcached,nginx,openssl,postgresql-17,python3,redis-server)
    TCX_RIG_H2O_ROOT=$(debian programs essential curl,h2o bookworm)
    export TCX_RIG_PROGRAMS_ROOT TCX_RIG_H2O_ROOT
}

# The programs that are measured and those that load them, and Debian's own kernel and initramfs.
add_bench() {
    local programs=(apache2 bzip2 cryptsetup-bin dmsetup fcgiwrap gnuplot-nox iperf3 iproute2 libengine-pkcs11-openssl
        libmemcached-tools mariadb-{client,server}-core memcached nginx python3 redis-server socat wrk)
    TCX_RIG_BENCH_ROOT=$(debian bench essential "$(IFS=, && echo "${programs[*]}")")
    TCX_RIG_STOCK_ROOT=$(debian bench essential initramfs-tools,linux-image-amd64,zstd)
    export TCX_RIG_BENCH_ROOT TCX_RIG_STOCK_ROOT
    add_program "$(built_programs)/tcx-load"
    [[ -e $RIG/bin/libtcx_pkcs11.so ]] || add_pkcs11_module
}

# Helm, an ACME server, Python's client for PostgreSQL, and the archive for CI.
add_story() {
    add_programs helm
    TCX_RIG_STORY_ROOT=$(debian story extract pebble,python3-psycopg2)
    add_program "$TCX_RIG_STORY_ROOT/usr/bin/pebble"
    export TCX_RIG_STORY_ROOT TCX_RIG_ARCHIVE=$RIG_TARGET/story
    TCX_PROFILE=${TCX_RIG_PROFILE:-dev} "$TCX_CHECKOUT/packaging/archive" "$TCX_RIG_ARCHIVE"
}

# add_programs FUNCTION: all in the directory that it prints. They come before Debian's on the rig's PATH.
add_programs() {
    local built program
    built=$("$1")
    for program in "$built"/*; do
        add_program "$program"
    done
}

# seed_target FROM TO PROFILE: so that another tree's build need not compile the libraries again. Its own files must be newer.
seed_target() {
    [[ -d $1 ]] || return 0
    as_invoker mkdir -p "$2"
    (cd "$1" && find . -maxdepth 2 -type d -name "${3/#dev/debug}" | tar --create --format=posix --exclude=incremental --files-from=-) |
        as_invoker tar --extract --directory "$2"
}

built_programs() {
    local profile=${TCX_RIG_PROFILE:-dev}
    echo "$RIG_TARGET/x86_64-unknown-linux-gnu/${profile/#dev/debug}"
}

build_tcx() {
    local built name debug=() suffix=
    built=$(built_programs)
    if [[ ${TCX_RIG_NO_BUILD:-} != 1 ]]; then
        as_invoker env --chdir="$TCX_CHECKOUT" CARGO_TARGET_DIR="$RIG_TARGET" \
            cargo build --profile "${TCX_RIG_PROFILE:-dev}" --workspace --bins --examples
    fi
    for name in tcx tcx-deploy tcx-host containerd-shim-tcx-v2 tcx-{agent,root-vm}{,-sim}; do
        [[ -x $built/$name ]] || die "$built/$name is missing: run cargo build --workspace --bins"
        [[ $name == tcx-agent* || $name == tcx-root-vm* ]] || add_program "$built/$name"
    done

    TCX_PLATFORM=${TCX_PLATFORM:-$("$built/tcx" doctor --print-platform)}
    [[ $TCX_PLATFORM != sim ]] || suffix=-sim
    [[ ${TCX_DEBUG_GUEST:-} != 1 ]] || debug=(--debug)
    TCX_GUESTS=$("$TCX_CHECKOUT/guest-image/build" "${debug[@]}" --platform "$TCX_PLATFORM" \
        --agent "$built/tcx-agent$suffix" --root-vm "$built/tcx-root-vm$suffix")
    export TCX_GUESTS TCX_PLATFORM
    hold "$TCX_GUESTS"
}

# The rig keeps its own link or copy, so a build that runs meanwhile does not change it.
add_program() { ln "$1" "$RIG/bin/" 2>/dev/null || cp "$1" "$RIG/bin/"; }

rig_images() {
    local key
    key=$(content_key "$TCX_CHECKOUT"/tests/rig.d/{make-images,nginx.conf,registry.yml} \
        "$TCX_CHECKOUT/scripts/lib/tools-run.sh" "$RIG_TOOLS/versions")
    cached rig-images "$key" "the busybox and nginx images" build_rig_images
}

build_rig_images() {
    copy_programs "$RIG_TOOLS" "$1/nginx" /usr/sbin/nginx
    in_tools_root in="$TCX_CHECKOUT/tests/rig.d" out="$1" -- /mnt/in/make-images
}

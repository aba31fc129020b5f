# shellcheck shell=bash
# What cases do to the rig's tcx, as its tenant or as its host.
source "$TCX_CHECKOUT/tests/rig.d/daemons.sh"
source "$TCX_CHECKOUT/tests/rig.d/tcx.sh"

run() { docker run --rm --runtime tcx "$@"; }

# only_simulated REASON: on hardware, ends the case as skipped.
only_simulated() { is_simulated || { echo "skipped: $1" && exit 0; }; }

# await_root_vm HOST
await_root_vm() { eventually grep -q "VM root-vm is attested" "$TCX_RIG_STATE/log/$1.log"; }

# sealed NAME [DOCKERFILE-LINE...]: builds an image of its own on busybox, with the current
# directory as its context, seals it, and pulls it as $REGISTRY/NAME.
sealed() {
    printf '%s\n' 'FROM busybox' "ENV IMAGE=$1" "${@:2}" | docker build --quiet --tag "plain-$1" --file - . &>/dev/null
    tcx image seal "docker-daemon:plain-$1" "$REGISTRY/$1" &>/dev/null
    docker rmi "plain-$1" >/dev/null
    docker pull --quiet "$REGISTRY/$1" >/dev/null
}

# logged CONTAINER TEXT
logged() { [[ $(docker logs "$1" 2>&1) == *"$2"* ]]; }

# image_of NAME PROGRAM...: busybox with the directory NAME, and with these in /bin and the libraries that they link.
image_of() {
    local program
    mkdir -p "$1/bin"
    for program in "${@:2}"; do
        cp "$program" "$1/bin"
        ldd "$program" 2>/dev/null | sed -nE 's|^\s*(\S+ => )?(/\S+) .*|\2|p' | while read -r library; do
            install -D "$library" "$1${library#"${TCX_RIG_REDIS:-}"}"
        done || true
    done
    docker build --quiet --tag "$1" --file - "$1" <<<$'FROM busybox\nCOPY . /' &>/dev/null
}

# import_root DIR NAME
import_root() { tar --create --directory "$1" --exclude './dev/*' . | docker import - "$2" >/dev/null; }

# address_of CONTAINER
address_of() { docker inspect --format '{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}' "$1"; }

# has_failed CONTAINER TEXT: `tcx channels` says so.
has_failed() { tcx channels --json "$1" 2>/dev/null | jq --raw-output '.failed[].message' | grep -qF -- "$2"; }

# How many binds the Deploy Service has committed. Keys leave it in no other way.
binds() { tcx-deploy audit | awk '$3 == "bind" { count++ } END { print count + 0 }'; }

# refused_without_keys PART DOCKER-RUN-ARG...
refused_without_keys() {
    local before
    before=$(binds)
    refused "$1" run "${@:2}"
    assert_eq "$before" "$(binds)"
}

# qemu_arguments ARG...: the host adds these to each QEMU from now on.
qemu_arguments() { printf '%s\n' "$@" >/run/rig-qemu-arguments; }

# own_guest_file ROLE/NAME: prints its path. The case may change it; it is put back afterwards.
own_guest_file() {
    local file=$TCX_GUESTS/$TCX_PLATFORM/$1
    [[ -e $file.saved ]] || mv "$file" "$file.saved"
    cp --remove-destination "$file.saved" "$file"
    echo "$file"
}

# flip_bit FILE OFFSET
flip_bit() {
    printf '%x: %02x' "$2" $((0x$(xxd -p -s "$2" -l 1 "$1") ^ 1)) | xxd -r - "$1"
}

# use_host NAME: starts an enrolled host, and has Docker use it until the case ends.
use_host() {
    start_host "$1"
    cp "$TCX_RIG_STATE/$1.toml" /etc/tcx/host.toml
    trap stop_daemons EXIT
}

stop_daemons() {
    kill "${daemon_pids[@]}"
    wait "${daemon_pids[@]}"
}

# own_domain NAME PORT: a domain and a tenant for this case alone, as a chip enrols once in each.
own_domain() {
    export TCX_DEPLOY_STATE=$PWD/deploy TCX_HOME=$PWD/tenant
    trap stop_daemons EXIT
    start_domain "$1-deploy" "$2"
    tcx enrol "$(tcx-deploy token owner tenant)"
}

# Prints whatever exists of a container's VM. Each host's Root VM has a process of each of three kinds.
leftovers() {
    local kind
    for kind in qemu-system vhost-device tcx-sim; do
        pgrep --list-full "^$kind" | tail -n "+$((${#RIG_HOSTS[@]} + 1))"
    done
    pgrep --list-full --full '^[^ ]*containerd-shim-tcx-v2'
    ip -oneline link show type tun
    ip -oneline link show type veth | grep -v ' master hosts '
    findmnt -rn -o TARGET | grep -E "^(/run/containerd|/run/docker/netns/[0-9a-f]{12}|$TCX_RIG_STATE/)"
    find "$TCX_RIG_STATE"/*/vms /run/containerd/s /run/containerd/io.containerd.runtime.v2.task/*/ -mindepth 1 -maxdepth 1 2>/dev/null
    true
}

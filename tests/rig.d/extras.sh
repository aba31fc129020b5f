# shellcheck shell=bash
# Programs that only some tests need. They stay out of the tools root, on which every build depends.

CONTAINERD_2_VERSION=2.4.3

# debian_packages KIND PACKAGE...: prints a directory with the files of these packages of Debian 13,
# and of those that they depend on. Their installation scripts are not run.
debian_packages() {
    local key
    key=$(echo "${*:2}" | text_key)
    [[ -d $TCX_CACHE/$1/$key ]] || install_mmdebstrap </dev/null >&2
    cached "$1" "$key" "a copy of Debian's ${*:2}" extract_packages "${@:2}"
}

extract_packages() {
    local IFS=,
    unshare --mount mmdebstrap --mode=root --variant=extract --architectures=amd64 --include="${*:2}" \
        --aptopt='APT::Sandbox::User "root"' trixie "$1"
}

# Prints a directory that holds containerd, ctr and runc's shim.
containerd_2() {
    cached containerd "$(echo "$CONTAINERD_2_VERSION $(declare -f build_containerd)" | text_key)" \
        "containerd $CONTAINERD_2_VERSION (about 3 minutes)" build_containerd
}

# Static, so that they run in the tools root whatever this machine's C library is.
build_containerd() (
    go=$(find_go)
    work=$(as_invoker mktemp -d)
    trap 'remove_tree "$work"' EXIT
    cd "$work" || exit
    as_invoker env CGO_ENABLED=0 GOTOOLCHAIN=auto GOBIN="$work" nice "$go" install -trimpath -ldflags=-s \
        github.com/containerd/containerd/v2/cmd/{containerd,containerd-shim-runc-v2,ctr}@v"$CONTAINERD_2_VERSION"
    install "$work"/* "$1"
)

# Go fetches the version of itself that a module asks for, if it is recent enough to know GOTOOLCHAIN.
find_go() {
    local root
    if [[ -n $(go env GOTOOLCHAIN 2>/dev/null) ]]; then
        command -v go
    else
        root=$(debian_packages go golang-go)
        echo "$root/usr/bin/go"
    fi
}

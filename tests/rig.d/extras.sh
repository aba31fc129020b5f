# shellcheck shell=bash
# Programs that only some tests need. They stay out of the tools root, on which every build depends.

CONTAINERD_2_VERSION=2.4.3
KUBERNETES_PACKAGES=(kubernetes-{server,node,client}"=1.34.3" etcd=3.4.16)
HELM_PACKAGE=kubernetes-helm=4.2.0

# debian KIND VARIANT PACKAGE,... [SUITE]: prints a directory with these packages, by default of Debian 13, and
# those they need. VARIANT is mmdebstrap's: `extract` gives only their files, and `essential` a system.
debian() {
    local key
    key=$(echo "${*:2}" | text_key)
    [[ -d $TCX_CACHE/$1/$key ]] || install_mmdebstrap </dev/null >&2
    cached "$1" "$key" "a copy of Debian's $3" bootstrap_debian "${@:2}"
}

bootstrap_debian() {
    unshare --mount mmdebstrap --mode=root --variant="$2" --architectures=amd64 --include="$3" \
        --dpkgopt=force-unsafe-io --aptopt='APT::Sandbox::User "root"' "${4:-trixie}" "$1"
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

# Prints a directory that holds greet-go.
go_example() {
    cached go-example "$(content_key "$TCX_CHECKOUT"/go/{go.mod,channel/*.go,examples/greet/*.go})" "the Go example" build_go_example
}

build_go_example() (
    go=$(find_go)
    work=$(as_invoker mktemp -d)
    trap 'remove_tree "$work"' EXIT
    as_invoker env --chdir="$TCX_CHECKOUT/go" CGO_ENABLED=0 "$go" build -buildvcs=false -ldflags=-s -o "$work/greet-go" ./examples/greet
    install "$work/greet-go" "$1"
)

# Prints a directory that holds etcd, kubectl and Kubernetes' daemons.
kubernetes() {
    cached kubernetes "$(echo "${KUBERNETES_PACKAGES[*]} $(declare -f install_kubernetes)" | text_key)" \
        "a copy of Kubernetes from conda-forge" install_kubernetes
}

install_kubernetes() {
    from_conda "$1" "${KUBERNETES_PACKAGES[*]}" etcd kubectl kubelet kube-{apiserver,controller-manager,scheduler,proxy}
}

# Prints a directory that holds helm.
helm() { cached helm "$(echo "$HELM_PACKAGE" | text_key)" "a copy of Helm from conda-forge" install_helm; }

install_helm() { from_conda "$1" "$HELM_PACKAGE" helm; }

# from_conda DIR PACKAGES PROGRAM...
from_conda() (
    command -v micromamba ||
        die "micromamba is needed to fetch $2 from conda-forge: install it, and put it on PATH"
    work=$(as_invoker mktemp -d)
    trap 'remove_tree "$work"' EXIT
    read -ra packages <<<"$2"
    as_invoker micromamba create --yes --root-prefix "$work/root" --prefix "$work/prefix" \
        --override-channels --channel conda-forge "${packages[@]}"
    for program in "${@:3}"; do
        install "$work/prefix/bin/$program" "$1"
    done
)

# Go fetches the version of itself that a module asks for, if it is recent enough to know GOTOOLCHAIN.
find_go() {
    local root
    if [[ -n $(as_invoker go env GOTOOLCHAIN 2>/dev/null) ]]; then
        command -v go
    else
        root=$(debian go extract golang-go)
        echo "$root/usr/bin/go"
    fi
}

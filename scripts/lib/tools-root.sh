# shellcheck shell=bash
# The Debian 13 root in which the guests are built and the rig runs.

tools_root_key() {
    content_key "$TCX_CHECKOUT"/scripts/tools-root{.packages,-hook} ${TCX_VERSIONS:+"$TCX_VERSIONS"}
}

# Prints the root's path, after building it if need be. Its file /versions lists every package.
tools_root() {
    local key
    key=$(tools_root_key)
    [[ -d $TCX_CACHE/tools-root/$key ]] || install_mmdebstrap </dev/null >&2
    cached tools-root "$key" "the Debian 13 tools root (about 2 minutes)" build_tools_root
}

build_tools_root() {
    local scripts=$TCX_CHECKOUT/scripts
    # In its own mount namespace, so that an interrupted run leaves nothing mounted.
    # shellcheck disable=SC2016
    unshare --mount mmdebstrap --mode=root --variant=apt --architectures=amd64 \
        --include="$(grep -E '^[a-z]' "$scripts/tools-root.packages" | paste -sd,)" \
        --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' \
        --aptopt='APT::Sandbox::User "root"' \
        --setup-hook='"$TCX_CHECKOUT/scripts/tools-root-hook" setup "$1"' \
        --customize-hook='"$TCX_CHECKOUT/scripts/tools-root-hook" customize "$1"' \
        trixie "$1"
}

install_mmdebstrap() {
    local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    if command -v mmdebstrap >/dev/null && [[ -e $keyring ]]; then return; fi
    command -v apt-get >/dev/null ||
        die "the tools root needs mmdebstrap: use a Debian or Ubuntu machine"
    say "installing mmdebstrap and Debian's archive keys on this machine"
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes mmdebstrap debian-archive-keyring
}

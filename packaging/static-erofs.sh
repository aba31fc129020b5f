# shellcheck shell=bash
# A mkfs.erofs that needs no library, from the source of Debian 13's.

# Prints a directory that holds the program, and its source for the sake of its licence.
static_erofs() {
    local key
    key=$({ package_versions erofs-utils && declare -f build_static_erofs compile_erofs; } | text_key)
    [[ -d $TCX_CACHE/static-erofs/$key ]] || install_mmdebstrap </dev/null >&2
    cached static-erofs "$key" "a static mkfs.erofs (about 2 minutes)" build_static_erofs
}

build_static_erofs() (
    work=$(mktemp -d)
    trap 'remove_tree "$work"' EXIT
    chmod 755 "$work"
    declare -f compile_erofs >"$work/compile"
    # shellcheck disable=SC2016 # mmdebstrap gives the hook the new root.
    unshare --mount mmdebstrap --mode=root --variant=apt --architectures=amd64 \
        --include=autoconf,automake,dpkg-dev,gcc,libc6-dev,libtool,make,pkgconf \
        --dpkgopt=force-unsafe-io --aptopt='APT::Sandbox::User "root"' \
        --customize-hook="copy-in $work/compile /" \
        --customize-hook='chroot "$1" bash -euc ". /compile; compile_erofs"' trixie "$work/root"
    cp -r "$work"/root/out/* "$1"
)

# tcx compresses no layer, so no compressor is linked.
compile_erofs() {
    sed -n 's/^deb /deb-src /p' /etc/apt/sources.list >/etc/apt/sources.list.d/source.list
    apt-get update
    mkdir -p /out/source /build
    cd /out/source || exit
    apt-get source --download-only erofs-utils
    dpkg-source --extract ./*.dsc /build/erofs
    cd /build/erofs || exit
    ./autogen.sh
    ./configure --disable-lz4 --disable-lzma --without-zlib --without-uuid --without-selinux --disable-fuse
    make --jobs="$(nproc)" --directory=lib
    make --directory=mkfs LDFLAGS=-all-static
    install --strip mkfs/mkfs.erofs /out
    cp COPYING /out/source
}

# shellcheck shell=bash
# The guest kernel's place in the cache.

# guest_kernel release|debug: prints a directory that holds `kernel` and `config`.
guest_kernel() {
    local flavour=$1 in=$TCX_CHECKOUT/guest-image/kernel configs=(release.config) tree key
    local what="the guest kernel (about 10 minutes the first time)"
    if [[ $flavour == debug ]]; then
        configs+=(debug.config)
        what="the debug kernel"
    fi
    tree=$(package_versions linux-source gcc-14 binutils | text_key)
    key=$(cd "$in" && content_key compile dsdt.asl patches/*.patch "${configs[@]}")
    cached kernel "$tree-$key" "$what" build_kernel "$TCX_CACHE/work/kernel-$tree" "$flavour" \
        "${configs[@]}"
}

build_kernel() {
    local out=$1 work=$2 objects=$2/$3
    # Both flavours compile at the same path, so the debug one can start from the other's objects.
    if [[ ! -d $objects && -d $work/release ]]; then
        remove_tree "$objects.part"
        cp -a --reflink=auto "$work/release" "$objects.part"
        mv "$objects.part" "$objects"
    fi
    mkdir -p "$objects"
    in_tools_root in="$TCX_CHECKOUT/guest-image/kernel" scripts="$TCX_CHECKOUT/scripts" \
        work="$work" obj="$objects" out="$out" -- /mnt/in/compile "${@:4}"
}

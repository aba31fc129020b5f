# shellcheck shell=bash
# Using the tools root's programs from the machine outside it.

TOOLS_ON_PATH=(usr/bin/{mkfs,fsck,dump}.erofs usr/sbin/veritysetup)

tools_path_key() { echo "$(tools_root_key) $TCX_CACHE ${TOOLS_ON_PATH[*]}" | text_key; }

# Prints a directory of wrappers for TOOLS_ON_PATH.
tools_path() {
    local root
    root=$(tools_root)
    cached tools-path "$(tools_path_key)" "wrappers for the disk tools" write_wrappers "$root"
}

write_wrappers() {
    local out=$1 root=$2 lib=$2/usr/lib/x86_64-linux-gnu tool
    for tool in "${TOOLS_ON_PATH[@]}"; do
        printf '#!/bin/sh\nexec %q --library-path %q %q "$@"\n' \
            "$lib/ld-linux-x86-64.so.2" "$lib" "$root/$tool" >"$out/${tool##*/}"
        chmod +x "$out/${tool##*/}"
    done
}

# run_tool ROOT PATH ARG...: runs ROOT's program on this machine's files.
run_tool() {
    local lib=$1/usr/lib/x86_64-linux-gnu
    "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$1$2" "${@:3}"
}

# in_tools_root NAME=DIR... -- CMD...: runs CMD in the read-only tools root, with no network, a
# fixed environment and each DIR at /mnt/NAME, so that nothing of this machine reaches the output.
in_tools_root() {
    local root
    root=$(tools_root)
    unshare --mount --net --pid --uts --fork --kill-child \
        "$TCX_CHECKOUT/scripts/tools-root-enter" "$root" "$@"
}

# package_versions PACKAGE...: these packages' lines in the tools root's record.
package_versions() {
    local IFS='|'
    grep -E "^($*)(:amd64)?\s" "$(tools_root)/versions"
}

# copy_programs ROOT DEST PATH...: copies ROOT's programs, and the libraries that they link, to the
# same paths in DEST.
copy_programs() {
    local root=$1 dest=$2 path libraries
    shift 2
    libraries=$(chroot "$root" ldd "$@" | grep -oP '/\S+(?= \(0x)' | sort -u)
    mkdir -p "$dest"/usr/{lib,lib64}
    ln -sfn usr/lib "$dest/lib"
    ln -sfn usr/lib64 "$dest/lib64"
    for path in "$@" $libraries; do
        install -D "$root$(chroot "$root" realpath "$path")" "$dest$path"
    done
}

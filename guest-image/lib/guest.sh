# shellcheck shell=bash
# One bootable guest: a root, the command line that pins it, and the firmware that pins that.

# guest ROLE FLAVOUR KERNEL FIRMWARE INIT: prints a directory that holds the guest's four files.
guest() {
    local role=$1 flavour=$2 kernel=$3 firmware=$4 init=$5 files key
    files=$(root_files "$role")
    key=$({
        echo "${files##*/} ${kernel##*/} ${firmware##*/}"
        content_key "$TCX_CHECKOUT"/{guest-image/lib/guest.sh,ovmf-patches/pin}
        b2sum <"$init"
    } | text_key)
    cached "guest-$role" "$key" "the $role guest" build_guest "$flavour" "$kernel" "$firmware" \
        "$files" "$init"
}

build_guest() {
    local out=$1 flavour=$2 kernel=$3 firmware=$4 files=$5 init=$6 table
    require_static "$init"
    table=$(root_disk "$files" "$init" "$out/root.img")
    command_line "$flavour" "$table" >"$out/cmdline"
    ln "$kernel/kernel" "$out/kernel"
    "$TCX_CHECKOUT/ovmf-patches/pin" "$firmware" "$out/kernel" "$out/cmdline" "$out/firmware.fd"
}

require_static() {
    local headers
    headers=$(run_tool "$(tools_root)" /usr/bin/x86_64-linux-gnu-readelf --program-headers "$1") ||
        die "$1 is not an ELF executable"
    [[ $headers != *INTERP* ]] ||
        die "$1 is linked dynamically: build it with -C target-feature=+crt-static"
}

# command_line FLAVOUR TABLE
command_line() {
    local words=(
        "dm-mod.create=\"root,,,ro,$2\"" dm-mod.waitfor=/dev/vda
        root=/dev/dm-0 rootfstype=erofs ro init=/init
        # On a busy host, the timer can miss the deadline of the kernel's self-test.
        no_timer_check
    )
    if [[ $1 == debug ]]; then
        words+=(console=ttyS0 loglevel=5)
    fi
    printf %s "${words[*]}"
}

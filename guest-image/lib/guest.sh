# shellcheck shell=bash
# One bootable guest: a root, the command line that pins it, and the firmware that pins that.

# Bounce buffers, in the kernel's 2 KiB slots: 8 MiB. Left to itself, a confidential
# kernel takes 64 MiB or more, and shares all of it with the host at start-up.
BOUNCE_SLOTS=4096

# guest ROLE PLATFORM FLAVOUR KERNEL FIRMWARE INIT: prints a directory with the guest's four files.
guest() {
    local role=$1 platform=$2 flavour=$3 kernel=$4 firmware=$5 init=$6 files options key
    files=$(root_files "$role")
    options=$(kernel_options "$platform" "$flavour")
    key=$({
        echo "${files##*/} ${kernel##*/} ${firmware##*/} $options"
        content_key "$TCX_CHECKOUT"/{guest-image/lib/guest.sh,ovmf-patches/pin}
        b2sum <"$init"
    } | text_key)
    cached "guest-$role" "$key" "the $role guest" build_guest "$options" "$kernel" "$firmware" \
        "$files" "$init"
}

build_guest() {
    local out=$1 options=$2 kernel=$3 firmware=$4 files=$5 init=$6 table
    require_static "$init"
    table=$(root_disk "$files" "$init" "$out/root.img")
    printf 'dm-mod.create="root,,,ro,%s" %s' "$table" "$options" >"$out/cmdline"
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

# kernel_options PLATFORM FLAVOUR
kernel_options() {
    local bounce=swiotlb=$BOUNCE_SLOTS
    # Hardware bounces all DMA of its own accord.
    [[ $1 != sim ]] || bounce+=,force
    local words=(
        dm-mod.waitfor=/dev/vda root=/dev/dm-0 rootfstype=erofs ro init=/init "$bounce"
        # On a busy host, the timer can miss the deadline of the kernel's self-test.
        no_timer_check
        # The agent asks for each disk. The kernel would try 256 targets.
        scsi_mod.scan=manual
        # Otherwise each new device, mount and cgroup sleeps for some ticks.
        rcupdate.rcu_expedited=1
    )
    if [[ $2 == debug ]]; then
        words+=(console=ttyS0 loglevel=5)
    fi
    echo "${words[*]}"
}

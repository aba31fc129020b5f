# shellcheck shell=bash
# Starts QEMU for the cases, runs one case on each processor, and counts the results.

VIRTIO=iommu_platform=on,disable-legacy=on

# boot QEMU-ARG...: boots $platform's guest, as changed by the variables below. An empty kernel
# means none. With `flash`, the firmware's two halves are given as pflash.
boot() {
    local guest=/mnt/${platform:?}/${role:-agent} images
    local firmware=${firmware:-$guest/firmware.fd} image=${kernel-$guest/kernel}
    images=(-bios "$firmware")
    if [[ -v flash ]]; then
        head -c $((0x84000)) "$firmware" >variables
        tail -c +$((0x84000 + 1)) "$firmware" >code
        images=(-drive "if=pflash,format=raw,readonly=on,file=code"
            -drive "if=pflash,format=raw,file=variables")
    fi
    [[ -z $image ]] || images+=(-kernel "$image" -append "${cmdline-$(<"$guest/cmdline")}")
    timeout 120 qemu-system-x86_64 -M q35,memory-backend=m -accel tcg -cpu max -nodefaults \
        -no-reboot -display none -sandbox on -m "${mib:-256}" \
        -object "memory-backend-memfd,id=m,size=${mib:-256}M,share=on" \
        "${images[@]}" -device isa-debug-exit,iobase=0xf4,iosize=1 \
        -drive "if=none,id=root,format=raw,readonly=on,file=${root:-$guest/root.img}" \
        -device "virtio-blk-pci,drive=root,serial=${order:-tcx:30},$VIRTIO" "$@"
}

# boot_with_devices CPUS: when the guest calls over vsock, plugs in the last LUN, and then answers.
boot_with_devices() (
    trap 'kill $(jobs -pr) 2>/dev/null || true' EXIT
    printf hot-plugged >disk
    truncate --size=1M disk
    printf '%s\n' '{"execute": "qmp_capabilities"}' '{"execute": "device_add", "arguments":
        {"driver": "scsi-hd", "drive": "disk", "scsi-id": 0, "lun": 255}}' >plug
    /mnt/backend/vhost-device-vsock --guest-cid 3 --socket vhost --uds-path "$PWD/vsock" &
    echo 'socat - UNIX:qmp <plug >&2; echo plugged; cat' >answer
    socat UNIX-LISTEN:vsock_1024 'EXEC:sh answer' &
    timeout 30 sh -c 'until [ -S vhost ] && [ -S vsock_1024 ]; do sleep 0.05; done'
    order=devices:$1 boot -smp "$1" -qmp unix:qmp,server=on,wait=off \
        -drive if=none,id=disk,format=raw,file=disk -device "virtio-scsi-pci,$VIRTIO" \
        -netdev user,id=net,restrict=on -device "virtio-net-pci,netdev=net,romfile=,$VIRTIO" \
        -chardev socket,id=vsock,path=vhost -device "vhost-user-vsock-pci,chardev=vsock,$VIRTIO"
)

# expect CODE NAME CMD...: CODE is what the guest writes, or `none` for a status of 0, as after a
# reset. CMD runs in the background, in a directory of its own.
expect() {
    local name="${platform:?}: $2"
    [[ $name =~ ${only:-} ]] || return 0
    while (($(jobs -pr | wc -l) >= $(nproc))); do wait -n || true; done
    started=$((${started:-0} + 1))
    judge "$1" "$name" "${@:3}" &
}

judge() {
    local wanted=0 status=0
    [[ $1 == none ]] || wanted=$(($1 << 1 | 1))
    cd "$(mktemp -d)" || return
    "${@:3}" >log 2>&1 || status=$?
    if ((status == wanted)); then
        echo "ok      $2" | tee -a /tmp/passed
    else
        printf 'FAILED  %s: expected %s, but the status was %d (code %#x)\n' \
            "$2" "$1" "$status" $((status >> 1)) | cat - log
    fi
}

finish() {
    local passed
    wait
    touch /tmp/passed
    passed=$(wc -l </tmp/passed)
    echo "$passed passed, $((${started:-0} - passed)) failed"
    ((passed > 0 && passed == started))
}

# shellcheck shell=bash
# The hardware paths, as far as they go with no hardware: on a made-up sysfs, whose devices are /dev/null.

# made_up snp|tdx: prints the root of a machine that claims to have it.
made_up() {
    local root=$TCX_RIG_STATE/sysroot-$1 cpu=(AuthenticAMD 25 17 "svm sev_snp") module=kvm_amd/parameters/sev_snp
    [[ $1 == snp ]] || cpu=(GenuineIntel 6 207 "vmx tdx_host_platform") module=kvm_intel/parameters/tdx
    mkdir -p "$root"/{proc,dev/net,"sys/module/${module%/*}",var/run/tdx-qgs}
    printf 'vendor_id : %s\ncpu family : %s\nmodel : %s\nflags : %s\n' "${cpu[@]}" >"$root/proc/cpuinfo"
    echo Y >"$root/sys/module/$module"
    for device in dev/{kvm,sev,net/tun} var/run/tdx-qgs/qgs.socket; do
        ln -sf /dev/null "$root/$device"
    done
    echo "$root"
}

test_the_platform_is_chosen_from_sysfs() {
    local platform
    for platform in snp tdx; do
        assert_eq "$platform" "$(TCX_SYSROOT=$(made_up "$platform") tcx doctor --print-platform)"
        # The real QEMU and vsock back end will do, and only this platform's guests may be missing.
        TCX_SYSROOT=$(made_up "$platform") tcx doctor --json >findings || true
        assert_eq "ok ok" "$(jq -r '.findings[] | select(.name == "qemu" or .name == "vsock") | .state' findings | xargs)"
    done
    assert_eq sim "$(TCX_SYSROOT=$PWD tcx doctor --print-platform)"
    TCX_SYSROOT=$PWD exits 1 tcx doctor >findings
    assert_contains "$(<findings)" "cure: "

    echo "state_dir = \"$PWD/state\"" >host.toml
    TCX_SYSROOT=$PWD refused "cannot run confidential VMs" tcx-host --config host.toml serve
    echo 'platform = "tdx"' >>host.toml
    TCX_SYSROOT=$(made_up snp) refused 'this host has "snp"' tcx-host --config host.toml serve
}

# qemu_takes_every_property PLATFORM PORT OBJECT
qemu_takes_every_property() {
    local name=made-up-$1 guests=$TCX_RIG_STATE/made-up-$1-guests root
    only_simulated "the rest of the suite launches real guests here"
    root=$(made_up "$1")
    mkdir "$guests"
    ln -s "$TCX_GUESTS/sim" "$guests/$1"
    enrol_host "$name" "$2"
    sed -i "/^platform/d; s|^guests = .*|guests = \"$guests\"|" "$TCX_RIG_STATE/$name.toml"
    printf '[collateral]\nfetch = false\n' >>"$TCX_RIG_STATE/$name.toml"
    cp "$TCX_RIG_STATE/$name.toml" /etc/tcx/host.toml
    trap stop_daemons EXIT
    start_daemon "$name" env "TCX_SYSROOT=$root" tcx-host serve
    await_daemon "$name" test -S "$TCX_RIG_STATE/$name/run/host.sock"

    refused "failed to initialize kvm" run busybox true
    assert_contains "$(</run/rig-qemu-last)" "\"qom-type\":\"$3\""
    assert_contains "$(</run/rig-qemu-last)" "confidential-guest-support="

    # QEMU does look at such properties before it looks for KVM.
    qemu_arguments -object "$(grep -o '{"[^ ]*' /run/rig-qemu-last | jq -c '.id = "other" | .unknown = 1')"
    eventually grep -q "'unknown' is unexpected" "$TCX_RIG_STATE/log/$name.log"
    qemu_arguments -machine unknown=on
    eventually grep -q "Property .*unknown' not found" "$TCX_RIG_STATE/log/$name.log"
}

test_qemu_takes_every_snp_property() {
    local model
    qemu_takes_every_property snp 7460 sev-snp-guest
    for model in EPYC-{v4,Milan,Genoa,Turin}; do
        qemu-system-x86_64 -cpu help | grep -w -- "$model" >/dev/null
    done
}

test_qemu_takes_every_tdx_property() {
    qemu_takes_every_property tdx 7461 tdx-guest
}

test_a_production_domain_refuses_the_simulator() {
    only_simulated "there are no simulated guests here"
    export TCX_DEPLOY_STATE=$PWD/deploy
    tcx-deploy init --address 127.0.0.1:7462
    refused "does not accept simulated guests" tcx-deploy reference add "$TCX_GUESTS"
    # Not even when the same firmware is accepted for hardware.
    mkdir release
    ln -s "$TCX_GUESTS/sim" release/snp
    tcx measure --guests release | tcx-deploy reference add -
    assert_eq $((4 * 65)) "$(tcx-deploy reference ls | wc -l)"

    start_daemon production-deploy tcx-deploy serve --listen 127.0.0.1:7462
    await_daemon production-deploy grep -q "serving domain" "$TCX_RIG_STATE/log/production-deploy.log"
    enrol_host production 7463
    use_host production
    refused_without_keys "simulated evidence needs a domain created with" busybox true
}

test_two_releases_are_valid_together() {
    local firmware release
    firmware=$(own_guest_file agent/firmware.fd)
    flip_bit "$firmware" $(($(stat -c %s "$firmware") / 2))
    release=$(tcx measure | tcx-deploy reference add -)
    assert_eq new "$(run busybox echo new)"
    cp "$firmware" new.fd
    own_guest_file agent/firmware.fd
    assert_eq old "$(run busybox echo old)"
    tcx-deploy reference rm "$release"
    cp new.fd "$firmware"
    refused_without_keys "the VM runs another firmware" busybox true
}

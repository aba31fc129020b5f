# shellcheck shell=bash
# A guest or a host that is at fault gets no key, and the `docker` user is told why. tests/suite has
# the cases that need a party to break the protocol.

IMAGE=$REGISTRY/trusted

# The image runs here, when nothing is wrong.
have_image() {
    docker inspect "$IMAGE" &>/dev/null && return
    sealed trusted
    tcx grant "$IMAGE" --logs host -- echo ran
    assert_eq ran "$(run "$IMAGE")"
}

test_another_kernel_or_command_line() {
    have_image
    flip_bit "$(own_guest_file agent/kernel)" 1000000
    refused_without_keys "the firmware refused the kernel:" "$IMAGE"
    own_guest_file agent/kernel
    printf ' init=/usr/bin/crun' >>"$(own_guest_file agent/cmdline)"
    refused_without_keys "the firmware refused the kernel command line" "$IMAGE"

    local report secret
    report=$(tcx-host report && tcx-host report --json)
    assert_contains "$report" "never attested, after"
    assert_contains "$report" "$(sha256sum <"$TCX_GUESTS/$TCX_PLATFORM/agent/cmdline" | cut -c1-64)"
    assert_eq "ready firmware" "$(tcx-host report --json | jq --raw-output '"\(.service) \(.failures[-1].code)"')"
    for secret in $(jq --raw-output '.key, .secret' "$TCX_HOST_STATE/identity/identity.json"); do
        assert_lacks "$report" "$secret"
    done
}

test_another_firmware() {
    local firmware
    have_image
    # A whole guest that boots: firmware that differs in a byte which it never reads.
    firmware=$(own_guest_file agent/firmware.fd)
    flip_bit "$firmware" $(($(stat -c %s "$firmware") / 2))
    refused_without_keys "the VM runs another firmware" "$IMAGE"
}

test_an_initrd_or_a_shim() {
    have_image
    qemu_arguments -initrd /etc/passwd
    refused_without_keys "the firmware refused an initrd" "$IMAGE"
    qemu_arguments -shim "$TCX_GUESTS/$TCX_PLATFORM/agent/kernel"
    refused_without_keys "the firmware refused a shim" "$IMAGE"
}

test_too_little_memory() {
    have_image
    # A menu would wait, and the message would be a time-out's.
    refused_without_keys "could not start the kernel: the VM has too little memory" \
        --annotation io.katacontainers.config.hypervisor.default_memory=48 "$IMAGE"
}

test_a_changed_block_in_the_root() {
    have_image
    flip_bit "$(own_guest_file agent/root.img)" 1024
    refused_without_keys "a block of the guest's root file system was changed" "$IMAGE"
}

test_a_host_of_another_domain() {
    have_image
    own_domain foreign 7453
    enrol_host foreign 7454
    use_host foreign
    refused_without_keys "this host is in another domain" "$IMAGE"
}

test_a_root_vm_on_an_unenrolled_host() {
    only_simulated "it needs two chips"
    have_image
    # The host's identity is copied to another machine.
    enrol_host moved 7455
    cp "$TCX_HOST_STATE/identity/identity.json" "$TCX_RIG_STATE/moved/identity/"
    sed -i '/^address/d' "$TCX_RIG_STATE/moved.toml"
    echo 'address = "127.0.0.1:7444"' >>"$TCX_RIG_STATE/moved.toml"
    use_host moved
    refused_without_keys "belongs to no enrolled host" "$IMAGE"
}

test_a_root_vm_on_a_revoked_host() {
    local IMAGE=$REGISTRY/doomed
    own_domain doomed 7457
    enrol_host doomed 7456
    use_host doomed
    sealed doomed
    tcx grant "$IMAGE" --host doomed -- sleep 600
    docker run -d --name app --runtime tcx "$IMAGE"
    tcx attest app

    tcx-deploy host revoke doomed
    refused_without_keys "host doomed was revoked" "$IMAGE"
    TCX_HOST_SOCKET=$TCX_RIG_STATE/doomed/run/host.sock exits 1 tcx attest app >failed
    assert_contains "$(<failed)" "[FAIL] Root VM"
    docker rm --force app

    # So is its next one.
    # shellcheck disable=SC2154 # use_host sets it.
    pkill -KILL --parent "${daemon_pids[doomed]}" qemu-system
    eventually grep -q "VM root-vm was refused" "$TCX_RIG_STATE/log/doomed.log"
    refused_without_keys "Root VM is not attested: host doomed was revoked" "$IMAGE"
}

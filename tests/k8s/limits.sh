# shellcheck shell=bash
# shellcheck disable=SC2016 # The pods' shells expand these.
# A pod's VM within the pod's cgroup: its size, what it costs, and what happens when it is full.

# cgroup_of PID: the directory of its memory cgroup.
cgroup_of() {
    awk -F: '$2 == "memory" { v1 = "/memory" $3 } $1 == 0 { v2 = $3 }
        END { print "/sys/fs/cgroup" (v1 ? v1 : v2) }' "/proc/$1/cgroup"
}

# vm_mib PID: the memory that this QEMU gives its guest.
vm_mib() { ps -o args= -p "$1" | grep -oP ' -m \K[0-9]+'; }

# Of a QEMU's cgroup, in MiB: all that the host cannot reclaim, but for the guest's own memory.
host_share_mib() {
    local cgroup kernel=0
    cgroup=$(cgroup_of "$1")
    [[ ! -e $cgroup/memory.kmem.usage_in_bytes ]] || kernel=$(<"$cgroup/memory.kmem.usage_in_bytes")
    awk -v sum="$kernel" '$1 ~ /^(rss|anon|kernel)$/ { sum += $2 } END { print int(sum / 2^20) }' "$cgroup/memory.stat"
}

# oom_kills PID: how many processes of its cgroup the host has killed for want of memory.
oom_kills() { cat "$(cgroup_of "$1")"/memory.{oom_control,events} 2>/dev/null | awk '$1 == "oom_kill" { print $2 }' || true; }

test_a_pod_that_fills_its_memory_and_its_disk_keeps_its_vm() {
    fill_pod 64 64
}

full_so_does_one_whose_disk_is_larger_than_its_vm() {
    fill_pod 256 1024
}

# fill_pod LIMIT-MIB DISK-MIB
fill_pod() {
    local qemu
    apply <<END
apiVersion: v1
kind: Pod
metadata: {name: greedy, annotations: {io.tcx.disk-mib: "$2"}}
spec:
  runtimeClassName: tcx-local
  containers:
  - name: app
    image: busybox
    command: [sh, -c, 'until test -e /dev/shm/grow; do sleep 1; done; rm /dev/shm/grow; exec tail /dev/zero']
    resources: {limits: {memory: $1Mi, cpu: "1"}}
    volumeMounts: [{name: held, mountPath: /held}]
  volumes: [{name: held, emptyDir: {medium: Memory}}]
END
    ready greedy
    qemu=$(qemu_pid "$(sandbox_id greedy)")
    assert_contains "$(cgroup_of "$qemu")" "pod$(field pod/greedy .metadata.uid)/"
    echo "measured: a limit of $1 MiB has a VM of $(vm_mib "$qemu"), and the host adds $(host_share_mib "$qemu") at the start"

    # Most of the limit is held while the disk is filled, and half of it read back.
    within greedy app "dd if=/dev/zero of=/held/most bs=1M count=$(($1 * 3 / 4))"
    refused 'No space left' within greedy app 'dd if=/dev/zero of=/all bs=1M'
    (($(within greedy app 'stat -c %s /all') > $2 << 19)) || fail "less than half of the disk could be filled"
    assert_eq $(($2 << 19)) "$(within greedy app "sync; dd if=/all bs=512K count=$2 2>/dev/null | wc -c")"
    within greedy app 'rm /all; touch /dev/shm/grow'
    await pod/greedy "$(status_of app).lastState.terminated.reason" OOMKilled

    ready greedy
    assert_eq "$qemu 0" "$(qemu_pid "$(sandbox_id greedy)") $(oom_kills "$qemu")"
    assert_eq $(($1 * 3 / 4 << 20)) "$(within greedy app 'stat -c %s /held/most')"
    echo "measured: the host adds $(host_share_mib "$qemu") MiB at the end"
    # Even if the guest touched every page.
    assert_at_most $(($1 + $(field pod/greedy .spec.overhead.memory | tr -d Mi))) \
        $(($(vm_mib "$qemu") + $(host_share_mib "$qemu"))) "what the VM can cost, in MiB,"
}

full_a_vm_is_sized_by_its_pods_limits() {
    local qemu
    pod free <<<"containers: [{name: app, image: busybox, command: [sh, -c, '$IDLE']}]"
    pod held <<END
containers:
- {name: a, image: busybox, command: [sh, -c, '$IDLE'], resources: {limits: {memory: 100Mi, cpu: 500m}, requests: {cpu: 10m}}}
- {name: b, image: busybox, command: [sh, -c, '$IDLE'], resources: {limits: {memory: 300Mi, cpu: "1"}, requests: {cpu: 10m}}}
END
    ready free held
    assert_eq $((512 + 224)) "$(vm_mib "$(qemu_pid "$(sandbox_id free)")")"
    assert_eq "2 $((100 << 20)) 50000 100000" \
        "$(within held a 'echo $(nproc) $(cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max)')"

    # Both can have nearly all that they asked for at once.
    within held a 'dd if=/dev/zero bs=90M count=1 | sleep 600' &>/dev/null &
    slowly uses_mib held a 90
    within held b 'dd if=/dev/zero of=/dev/null bs=285M count=1'
    uses_mib held a 90
    kill $!
    qemu=$(qemu_pid "$(sandbox_id held)")
    echo "measured: limits of 400 MiB have a VM of $(vm_mib "$qemu"), and the host adds $(host_share_mib "$qemu")"
}

# uses_mib POD CONTAINER LEAST
uses_mib() { (($(within "$1" "$2" 'cat /sys/fs/cgroup/memory.current') >= $3 << 20)); }

is_gone() { [[ -z $(find /sys/fs/cgroup -name "$1" 2>/dev/null) ]]; }

full_a_vms_cgroup_goes_with_it_after_a_restart_of_the_host_service() {
    local fate id cgroup
    for fate in adopted killed; do
        pod "$fate" <<<"containers: [{name: app, image: busybox, command: [sh, -c, '$IDLE']}]"
        ready "$fate"
        id=$(sandbox_id "$fate")
        cgroup=$(cgroup_of "$(qemu_pid "$id")")
        assert_eq "$id" "${cgroup##*/}"
        # QEMU, the vsock back end, and any simulated processor.
        assert_eq "$(awk 'FNR == 2 { print $1 }' "$TCX_HOST_STATE/vms/$id"/*.pid | sort)" "$(sort "$cgroup/cgroup.procs")"

        kill_outright "$(daemon_pid host)"
        [[ $fate == killed ]] || revive host
        kill_outright "$(qemu_pid "$id")"
        revive host
        eventually is_gone "$id"
        # The kubelet has not removed it with the pod's.
        test -d "${cgroup%/*}"
        kubectl delete pod "$fate" --grace-period 1
    done
}

full_a_pod_takes_a_vm_from_a_pool_whose_memory_is_reserved() {
    local qemu id
    trap configure_host EXIT
    configure_host '[kubelet]' 'static_pods = "/etc/kubernetes/manifests"' "pause_image = \"$REGISTRY/pause\"" \
        '[[pool]]' 'vms = 1' "memory_mib = $((100 + 224))"
    slowly prints "$((100 + 224 + 160))Mi" kubectl describe nodes
    slowly prints Running kubectl get pods --namespace kube-system
    eventually pool_has 1
    qemu=$(qemu_pid '\.pool')
    pod warm <<<"containers: [{name: app, image: busybox, command: [sh, -c, '$IDLE'], resources: {limits: {memory: 100Mi}}}]"
    ready warm
    id=$(sandbox_id warm)
    assert_eq "warm $id" "$(last_start) $(basename "$(cgroup_of "$qemu")")"
    kubectl delete pod warm --grace-period 1
    eventually is_gone "$id"

    configure_host '[kubelet]' 'static_pods = "/etc/kubernetes/manifests"' 'pause_image = "any"'
    slowly prints 'No resources' kubectl get pods --namespace kube-system
}

full_what_cannot_run_is_refused_with_the_cure() {
    pod ungranted tcx <<<'containers: [{name: web, image: nginx}]'
    pod on-host <<<$'hostNetwork: true\ncontainers: [{name: web, image: nginx}]'
    await_described ungranted 'tcx grant'
    await_described on-host 'leave out'
}

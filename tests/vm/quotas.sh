# shellcheck shell=bash
# The quota of docs/host.md, on the containers that the host starts itself.
source "$TCX_CHECKOUT/tests/vm/lib/faults.sh"

full_an_owner_over_its_quota_is_refused() {
    local image=$REGISTRY/limited idle large
    trap configure_host EXIT
    configure_host '[quotas.tenant]' 'vms = 1' 'disk_mib = 100'
    sealed limited
    tcx volume create large --size 128M
    idle=$(tcx grant "$image" -- sleep 600)
    large=$(tcx grant "$image" --volume large:/data -- true)

    refused "whose quota on this host is 100" run --annotation "io.tcx.grant=$large" "$image"
    docker run --detach --name first --runtime tcx --annotation "io.tcx.grant=$idle" "$image"
    refused "2 VMs for owner tenant" run --annotation "io.tcx.grant=$idle" "$image"
    run busybox true
    docker rm --force first
    tcx volume rm large
}

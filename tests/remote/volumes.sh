# shellcheck shell=bash
# A tenant's volume on someone else's machine.
source "$TCX_CHECKOUT/tests/vm/lib/volumes.sh"

full_a_volume_stays_on_its_host_within_its_owners_quota() {
    local files mount=(--annotation io.tcx.volume=notes:/data --annotation io.tcx.disk-mib=64)
    echo secret-of-the-volume >note
    tcx volume create notes --size 64M
    tar -c note | tcx volume import notes
    assert_eq secret-of-the-volume "$(run "${mount[@]}" busybox cat /data/note)"
    files=$(files_of notes)
    exits 1 grep -rq secret-of-the "$files"
    refused "run on the host that" run "${mount[@]}" --annotation io.tcx.host=second busybox true
    refused "owner stranger has no volume notes" as_owner stranger run "${mount[@]}" busybox true
    tcx host use second
    assert_eq secret-of-the-volume "$(tcx volume export notes | tar -xO note)"

    tcx host use host
    tcx volume resize notes --size 1T
    refused over-quota run "${mount[@]}" busybox true
    tcx volume resize notes --size 64M
    run "${mount[@]}" busybox true
    tcx volume rm notes
    [[ ! -e $files ]] || fail "the files outlived their volume"
}

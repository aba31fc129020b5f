# shellcheck shell=bash
# Debian's own builds, unmodified, as sealed images and under runc.

# agree ROOT NAME PROGRAM...
agree() {
    local program grant
    import_root "$1" "debian-$2"
    cp "$VM_TESTS/fixtures/programs" .
    sealed "$2" "FROM debian-$2" 'COPY programs /'
    for program in "${@:3}"; do
        docker run --rm --volume "$PWD/programs:/programs" "debian-$2" /programs "$program" >"$program.runc"
        [[ -s $program.runc ]] || fail "$program printed nothing"
        grant=$(tcx grant "$REGISTRY/$2" --logs host -- /programs "$program" 2>/dev/null)
        run --annotation "io.tcx.grant=$grant" "$REGISTRY/$2" >"$program.tcx"
        diff -u "$program".{runc,tcx}
    done
}

full_nine_of_debians_programs_work_as_under_runc() {
    [[ -v TCX_RIG_PROGRAMS_ROOT ]] || fail "this rig has none of them: start it with TCX_RIG_PROGRAMS=1"
    agree "$TCX_RIG_PROGRAMS_ROOT" programs bzip2 memcached openssl python redis postgresql nginx apache
    agree "$TCX_RIG_H2O_ROOT" h2o h2o
}

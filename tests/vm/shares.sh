# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# The host's files in a granted container. `compare.sh` has what is as under runc.

test_a_grant_names_each_share_and_the_host_leads_nowhere_through_it() {
    local grant
    sealed sharing 'RUN echo private >/secret && ln -s /run /var/run'
    mkdir files
    ln -s /secret files/link
    mknod files/null c 1 3
    install /dev/stdin files/program <<<$'#!/bin/sh\necho ran'
    tcx grant "$REGISTRY/sharing" --logs host --share /plain --share /trusted:trusted -- sh -c \
        'for d in /plain /trusted; do cat $d/link $d/null; $d/program; done 2>&1'
    run --volume "$PWD/files:/plain:ro" --volume "$PWD/files:/trusted:ro" "$REGISTRY/sharing" >found
    diff -u - found <<'END'
cat: can't open '/plain/link': Too many levels of symbolic links
cat: can't open '/plain/null': Permission denied
sh: /plain/program: Permission denied
private
cat: can't open '/trusted/null': Permission denied
ran
END
    refused "the host's files at \"/bin\" (shares)" run --volume "$PWD/files:/bin:ro" "$REGISTRY/sharing"
    refused 'mount them with `:ro`' run --volume "$PWD/files:/plain" "$REGISTRY/sharing"
    refused "lies below the host's files" tcx grant "$REGISTRY/sharing" --share /a --tmpfs /a/b
    grant=$(tcx grant "$REGISTRY/sharing" --share /run --tmpfs /var/run/private -- true)
    refused "leads another mount through" run --annotation "io.tcx.grant=$grant" --volume "$PWD/files:/run:ro" "$REGISTRY/sharing"
}

test_only_its_owner_copies_from_a_granted_container() {
    sealed copied
    tcx grant "$REGISTRY/copied" --cap-drop all --user 33 -- sleep 600
    docker run -d --name app --runtime tcx "$REGISTRY/copied"
    echo private >file
    tcx cp file app:/root
    assert_eq private "$(tcx cp app:/root/file - | tar -xO)"
    refused "nothing was sent" tcx cp --grant 000000000000 file app:/root
    tcx --home other enrol "$(tcx-deploy token owner copier)"
    refused "nothing was sent" tcx --home other cp app:/root/file .
    refused "not enrolled" tcx --home nobody top app
}

# shellcheck shell=bash
# A guest's root: its files, and the disk made of them.

ROOT_UUID=74637800-0000-4000-8000-000000000001

# root_files agent|root-vm: prints a directory that holds all of the guest's files but /init.
root_files() {
    local key
    key=$(content_key "$TCX_CHECKOUT"/guest-image/{lib/root.sh,blank-disks} \
        "$TCX_CHECKOUT/scripts/lib/tools-run.sh" "$(tools_root)/versions")
    cached root-files "$1-$key" "the files of the $1 root" build_root_files "$1"
}

build_root_files() {
    local out=$1
    mkdir "$out"/{proc,sys,dev,run,tmp}
    [[ $2 == agent ]] || return 0
    copy_programs "$(tools_root)" "$out" /usr/bin/crun
    install "$(tools_root)/usr/bin/tini-static" "$out/usr/bin/tini"
    mkdir -p "$out/usr/share/tcx/blank"
    rehearsal_layer "$out"
    in_tools_root in="$TCX_CHECKOUT/guest-image" out="$out" -- \
        /mnt/in/blank-disks /mnt/out/usr/share/tcx/blank
}

rehearsal_layer() {
    install -D "$1/usr/bin/tini" "$1/layer/tini"
    run_tool "$(tools_root)" /usr/bin/mkfs.erofs --quiet -b4096 -T0 -x-1 --all-root -U "$ROOT_UUID" \
        "$1/usr/share/tcx/rehearsal" "$1/layer"
    remove_tree "$1/layer"
}

# root_disk FILES INIT IMAGE: writes EROFS and then its hash tree, and prints the dm-verity table.
root_disk() {
    local files=$1 init=$2 image=$3 tree=$3.tree tools blocks hash
    tools=$(tools_root)
    cp -al "$files" "$tree"
    run_tool "$tools" /usr/bin/x86_64-linux-gnu-strip -o "$tree/init" "$init"
    chmod 755 "$tree/init"
    run_tool "$tools" /usr/bin/mkfs.erofs --quiet -b4096 -T0 -x-1 --all-root -U "$ROOT_UUID" \
        "$image" "$tree" >&2
    remove_tree "$tree"

    blocks=$(($(stat -c %s "$image") / 4096))
    hash=$(run_tool "$tools" /usr/sbin/veritysetup format --no-superblock --salt=- \
        --data-blocks="$blocks" --hash-offset=$((blocks * 4096)) "$image" "$image" |
        awk '/^Root hash/ { print $3 }')
    echo "0 $((blocks * 8)) verity 1 /dev/vda /dev/vda 4096 4096 $blocks $blocks sha256 $hash -" \
        "1 restart_on_corruption"
}

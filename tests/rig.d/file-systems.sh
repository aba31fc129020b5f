# shellcheck shell=bash
# The file systems of a rig's root, and the move into it.

root=$RIG/root

# mount_root DIR: an overlay on it.
mount_root() {
    chmod 755 "$RIG"/{bin,state,upper}
    umask 022
    mount -t overlay -o "lowerdir=$1,upperdir=$RIG/upper,workdir=$RIG/work" overlay "$root" ||
        die "cannot mount an overlay on $TCX_CACHE: set TCX_CACHE to a directory on ext4 or XFS"
}

mount_kernel_file_systems() {
    local dir
    mount -t proc proc "$root/proc"
    # These settings are the whole machine's; those under net/ are the rig's own.
    for dir in kernel vm fs; do
        mount --bind -o ro "$root/proc/sys/$dir" "$root/proc/sys/$dir"
    done
    mount -t sysfs sysfs "$root/sys"
    mount -o remount,bind,ro "$root/sys"
    mount -t tmpfs -o mode=755 tmpfs "$root/run"
}

# No disk or vsock device, and on `sim` no KVM.
mount_dev() {
    local dev=$root/dev
    mount -t tmpfs -o mode=755 tmpfs "$dev"
    mkdir "$dev/net"
    mknod -m 666 "$dev/null" c 1 3
    mknod -m 666 "$dev/zero" c 1 5
    mknod -m 666 "$dev/full" c 1 7
    mknod -m 666 "$dev/random" c 1 8
    mknod -m 666 "$dev/urandom" c 1 9
    mknod -m 666 "$dev/tty" c 5 0
    mknod -m 666 "$dev/net/tun" c 10 200
    mount --mkdir -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts "$dev/pts"
    mount --mkdir -t tmpfs tmpfs "$dev/shm"
    ln -s pts/ptmx "$dev/ptmx"
    ln -s null "$dev/kmsg"
    ln -s /proc/self/fd "$dev/fd"
    ln -s fd/0 "$dev/stdin"
    ln -s fd/1 "$dev/stdout"
    ln -s fd/2 "$dev/stderr"
}

# enter_root DIR: which becomes the current directory. Nothing else of the machine stays in view.
enter_root() {
    mkdir "$root/run/outside"
    pivot_root "$root" "$root/run/outside"
    export PATH=/usr/local/bin:/usr/sbin:/usr/bin
    cd "$1" || exit
    umount --lazy /run/outside
    rmdir /run/outside
    mount --make-rshared /
}

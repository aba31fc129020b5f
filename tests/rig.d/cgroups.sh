# shellcheck shell=bash
# The rig's own cgroups: in each hierarchy, one child of the cgroup that it was started in.

# Prints the directory of this process's cgroup in each mounted hierarchy.
current_cgroups() {
    local controllers path filter target root
    while IFS=: read -r _ controllers path; do
        filter=(-t cgroup2)
        [[ -z $controllers ]] || filter=(-t cgroup -O "$controllers")
        read -r target root < <(findmnt -rn -o TARGET,FSROOT "${filter[@]}") || continue
        echo "$target${path#"${root%/}"}"
    done </proc/self/cgroup
}

# create_cgroups RIG: makes them, and lists them in RIG/cgroups.
create_cgroups() {
    local parents parent child file
    mapfile -t parents < <(current_cgroups)
    for parent in "${parents[@]}"; do
        child=${parent%/}/tcx-rig-${1##*/}
        echo "$child" >>"$1/cgroups"
        mkdir "$child" || die "cannot make a cgroup in $parent: the rig needs writable cgroups"
        if [[ ! -e $child/cgroup.controllers ]]; then
            for file in cpuset.cpus cpuset.mems; do
                [[ ! -e $child/$file ]] || echo "$(<"$parent/$file")" >"$child/$file"
            done
        fi
    done
}

# enter_cgroups RIG
enter_cgroups() {
    local cgroup
    while read -r cgroup; do
        echo $$ >"$cgroup/cgroup.procs"
    done <"$1/cgroups"
}

# remove_cgroups RIG: waits for their last processes to go, and removes them, deepest first.
remove_cgroups() {
    local cgroups cgroup deadline=$((SECONDS + 30))
    [[ -e $1/cgroups ]] || return 0
    mapfile -t cgroups <"$1/cgroups"
    thaw_cgroups "${cgroups[@]}"
    for cgroup in "${cgroups[@]}"; do
        while [[ -d $cgroup ]] && ! find "$cgroup" -depth -type d -delete 2>/dev/null; do
            ((SECONDS < deadline)) || {
                say "$cgroup is still in use; the next rig will try to remove it again"
                return 1
            }
            sleep 0.05
        done
    done
}

# thaw_cgroups DIR...: under cgroup v1, a paused container does not die until it is thawed.
thaw_cgroups() {
    local state
    find "$@" -name freezer.state 2>/dev/null | while read -r state; do
        echo THAWED >"$state" || true
    done 2>/dev/null || true
}

# mount_cgroups DIR: mounts every hierarchy there, as the rig's cgroup namespace shows it.
mount_cgroups() {
    local controllers name
    if ! grep -qv '^0::' /proc/self/cgroup; then
        mount -t cgroup2 cgroup2 "$1"
        # A cgroup that holds a process cannot hand its controllers down.
        mkdir "$1/init"
        echo $$ >"$1/init/cgroup.procs"
        return
    fi
    mount -t tmpfs -o mode=755 tmpfs "$1"
    while IFS=: read -r _ controllers _; do
        if [[ -z $controllers ]]; then
            mount --mkdir -t cgroup2 cgroup2 "$1/unified"
        elif [[ $controllers == name=* ]]; then
            mount --mkdir -t cgroup -o "none,$controllers" cgroup "$1/${controllers#name=}"
        else
            mount --mkdir -t cgroup -o "$controllers" cgroup "$1/$controllers"
            for name in ${controllers//,/ }; do
                [[ -e $1/$name ]] || ln -s "$controllers" "$1/$name"
            done
        fi
    done </proc/self/cgroup
}

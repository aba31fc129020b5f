# shellcheck shell=bash
# Strict mode, messages and privilege for every build and test script.

set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C

TCX_CHECKOUT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
TCX_CACHE=$(realpath -m "${TCX_CACHE:-/var/cache/tcx}")
export TCX_CHECKOUT TCX_CACHE

say() { printf 'tcx: %s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

remove_tree() { rm -rf --one-file-system -- "$@"; }

# become_root REASON SCRIPT ARG...: runs SCRIPT again under sudo, unless already root.
become_root() {
    ((EUID != 0)) || return 0
    local reason=$1
    shift
    command -v sudo >/dev/null || die "root is needed to $reason: install sudo, or run this as root"
    say "using sudo to $reason"
    exec sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" "TCX_INVOKER=$EUID:$(id -g)" "$@"
}

# as_invoker CMD...: runs CMD as the user whom `become_root` left, whose Rust toolchain it may need.
as_invoker() {
    if [[ -v TCX_INVOKER ]]; then
        setpriv --reuid "${TCX_INVOKER%:*}" --regid "${TCX_INVOKER#*:}" --init-groups "$@"
    else
        "$@"
    fi
}

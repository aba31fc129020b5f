# shellcheck shell=bash
# What an installation holds, for the packages, `make install` and the installer image.
#
#   TCX_PROFILE=dev    the executables that the tests build, in place of optimised ones
#   TCX_RELEASE=DIR    guests that guest-image/release has made, in place of building them
# shellcheck source=scripts/lib/all.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib/all.sh"

TARGET=$(realpath -m "${CARGO_TARGET_DIR:-$TCX_CHECKOUT/target}")
PROFILE=${TCX_PROFILE:-release}
BUILT=$TARGET/x86_64-unknown-linux-gnu/${PROFILE/#dev/debug}
# shellcheck disable=SC2034 # For the scripts that source this one.
PARTS=(tcx tcx-host tcx-deploy)

version() { sed -n 's/^version = "\(.*\)"$/\1/p' "$TCX_CHECKOUT/Cargo.toml"; }

# Sets WORK, a directory that goes when the script ends.
begin_work() {
    [[ $PROFILE =~ ^(release|dev)$ ]] || die "TCX_PROFILE is $PROFILE: set it to release or dev"
    "$TCX_CHECKOUT/scripts/prerequisites"
    umask 022
    WORK=$(as_invoker mktemp -d)
    trap 'remove_tree "$WORK"' EXIT
}

build_parts() {
    begin_work
    GUESTS=${TCX_RELEASE:-$WORK/guests}
    if [[ $PROFILE == dev ]]; then
        build_with_cargo --workspace --bins --examples
        [[ -n ${TCX_RELEASE:-} ]] || development_guests
    else
        # First, as it refuses a checkout that has changes.
        [[ -n ${TCX_RELEASE:-} ]] || "$TCX_CHECKOUT/guest-image/release" "$GUESTS"
        build_with_cargo --release --package={tcx,tcx-host,tcx-deploy,containerd-shim-tcx-v2} --bins
    fi
    "$BUILT/tcx" measure --guests "$GUESTS" >/dev/null
    BACKEND=$(vsock_backend)
}

build_with_cargo() { as_invoker env --chdir="$TCX_CHECKOUT" CARGO_TARGET_DIR="$TARGET" cargo build --locked "$@"; }

development_guests() {
    local platform suffix pair
    mkdir "$GUESTS"
    for platform in snp tdx sim; do
        [[ $platform == sim ]] && suffix=-sim || suffix=
        pair=$("$TCX_CHECKOUT/guest-image/build" --platform "$platform" \
            --agent "$BUILT/tcx-agent$suffix" --root-vm "$BUILT/tcx-root-vm$suffix")
        cp -rL "$pair" "$GUESTS/$platform"
    done
}

# stage PART DIR PREFIX: writes into DIR that part's files, which are to be used at PREFIX.
stage() {
    local part=$1 dir=$2 prefix=$3
    stage_program "$part" "$dir"
    "$BUILT/$part" manual "$dir/share/man/man1"
    gzip --no-name --best "$dir"/share/man/man1/*.1
    "$BUILT/$part" completions bash | place "$dir/share/bash-completion/completions/$part"
    "$BUILT/$part" completions fish | place "$dir/share/fish/vendor_completions.d/$part.fish"
    # Debian's zsh looks in one for packages, and in the other for the rest.
    local functions=site-functions
    [[ $prefix != /usr ]] || functions=vendor-completions
    "$BUILT/$part" completions zsh | place "$dir/share/zsh/$functions/_$part"
    place "$dir/share/doc/$part/copyright" <"$TCX_CHECKOUT/LICENSE"

    if [[ $part == tcx ]]; then
        stage_program containerd-shim-tcx-v2 "$dir"
        stage_helm_plugin "$dir"
        install -D -m 644 -t "$dir/share/doc/tcx" "$TCX_CHECKOUT"/{README,SECURITY}.md
        install -D -m 644 -t "$dir/share/doc/tcx/docs" "$TCX_CHECKOUT"/docs/*.md
    else
        sed "s|@PREFIX@|$prefix|" "$TCX_CHECKOUT/packaging/systemd/$part.service" | place "$dir/lib/systemd/system/$part.service"
        place "$dir/lib/sysusers.d/$part.conf" <"$TCX_CHECKOUT/packaging/systemd/$part.sysusers"
    fi
    if [[ $part == tcx-host ]]; then
        install -D -t "$dir/lib/tcx" "$BACKEND/vhost-device-vsock"
        mkdir -p "$dir/share/tcx"
        cp -rL --no-preserve=mode "$GUESTS" "$dir/share/tcx/guests"
    fi
}

stage_program() { install -D --strip -t "$2/bin" "$BUILT/$1"; }

stage_helm_plugin() {
    place "$1/share/tcx/helm/plugin.yaml" <"$TCX_CHECKOUT/packaging/helm/plugin.yaml"
    install "$TCX_CHECKOUT/packaging/helm/render" "$1/share/tcx/helm"
}

# place FILE: from stdin.
place() { mkdir -p "${1%/*}" && cat >"$1"; }

# shellcheck shell=bash
# The guests' executables, as a release builds them.

# Rust is the one on PATH. Its version, with the compiler's commit, goes into the record.
rust_version() { as_invoker env --chdir="$TCX_CHECKOUT" rustc --version; }

# The checkout may be another user's.
checkout_git() { git -c safe.directory="$TCX_CHECKOUT" -C "$TCX_CHECKOUT" "$@"; }

# Prints a directory that holds the four executables of the checkout's HEAD.
release_executables() {
    local tools tree
    tools=$({ rust_version && cat "$(tools_root)/versions"; } | text_key)
    tree=$(checkout_git rev-parse --short=20 'HEAD^{tree}')
    cached executables "$tools-$tree" "the guests' executables (about 6 minutes the first time)" \
        build_executables "$TCX_CACHE/work/rust-$tools"
    prune executables 4
}

build_executables() {
    local out=$1 work=$2 crates rust
    crates=$(cached crates "$(content_key "$TCX_CHECKOUT/Cargo.lock")" "the locked crates" vendor)
    prune crates 1
    rust=$(as_invoker env --chdir="$TCX_CHECKOUT" rustc --print sysroot)
    remove_tree "$work/source"
    mkdir -p "$work"/{source,target}
    # With today's times, so that cargo does not take an older commit's objects for these files'.
    checkout_git archive HEAD | tar --extract --touch --directory="$work/source"
    in_tools_root rust="$rust" crates="$crates" source="$work/source" target="$work/target" \
        out="$out" -- /mnt/source/guest-image/compile-executables
}

vendor() {
    chown "${TCX_INVOKER:-0:0}" "$1"
    as_invoker env --chdir="$TCX_CHECKOUT" cargo vendor --locked --respect-source-config "$1"
}

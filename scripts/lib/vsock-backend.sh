# shellcheck shell=bash
# vhost-device-vsock, which Debian does not package.

VSOCK_BACKEND_VERSION=0.3.0

# Prints a directory that holds the program.
vsock_backend() {
    cached vhost-device-vsock "$VSOCK_BACKEND_VERSION-$(declare -f fetch_vsock_backend | text_key)" \
        "vhost-device-vsock (about 1 minute)" build_vsock_backend
}

# Static, so that it runs in the tools root whatever this machine's C library is. It spends its
# time in system calls, so light optimisation costs nothing and builds sooner.
build_vsock_backend() (
    out=$1
    command -v cargo || die "cargo is not on PATH: install Rust"
    work=$(as_invoker mktemp -d)
    trap 'remove_tree "$work"' EXIT
    cd "$work" || exit
    as_invoker bash -euc "$(declare -f fetch_vsock_backend); fetch_vsock_backend $VSOCK_BACKEND_VERSION"
    as_invoker env RUSTFLAGS='-C target-feature=+crt-static -C opt-level=1 -C strip=symbols' \
        cargo install --locked --target x86_64-unknown-linux-gnu \
        --root "$work" --target-dir "$work/target" --path vendor/vhost-device-vsock
    install "$work/bin/vhost-device-vsock" "$out"
)

# fetch_vsock_backend VERSION: into ./vendor, mended. It would panic if a guest accepted a connection that the host had closed.
fetch_vsock_backend() {
    local file=vendor/vhost-device-vsock/src/vsock_conn.rs
    printf '%s\n' 'package.name = "fetch"' 'lib.path = "none.rs"' "dependencies.vhost-device-vsock = \"=$1\"" >Cargo.toml
    cargo vendor --respect-source-config
    rm Cargo.toml Cargo.lock
    sed -i 's/\(self.stream.write_all(response.as_bytes())\).unwrap();/let _ = \1;/' "$file"
    grep -q 'let _ = self.stream.write_all(response' "$file"
}

# shellcheck shell=bash
# The rig's containerd, dockerd and registry, and the images that they start with.

start_docker_and_registry() {
    local config=$TCX_CHECKOUT/tests/rig.d
    export REGISTRY=127.0.0.1:5000

    install -D -m 644 "$config/containerd.toml" /etc/containerd/config.toml
    [[ -z $TCX_RIG_PODS ]] || configure_cri
    start_daemon containerd containerd --root "$TCX_RIG_STATE/containerd"

    cp -r "$RIG_IMAGES/registry" "$TCX_RIG_STATE/registry"
    start_daemon registry env "REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY=$TCX_RIG_STATE/registry" \
        docker-registry serve "$config/registry.yml"

    await_daemon containerd test -S /run/containerd/containerd.sock
    mkdir -p /etc/docker /usr/local/lib/docker/cli-plugins
    [[ ! -e /usr/local/bin/docker-compose ]] || ln -s /usr/local/bin/docker-compose /usr/local/lib/docker/cli-plugins/
    jq 'if env.TCX_RIG_IMAGE_STORE == "containerd"
        then . + {features: {"containerd-snapshotter": true}, "storage-driver": "overlayfs"} end' \
        "$config/dockerd.json" >/etc/docker/daemon.json
    start_daemon dockerd dockerd --data-root "$TCX_RIG_STATE/docker"

    await_daemon registry curl --fail --max-time 5 "http://$REGISTRY/v2/"
    await_daemon dockerd curl --fail --max-time 5 --unix-socket /run/docker.sock http://docker/_ping
    docker load --quiet --input "$RIG_IMAGES/images.tar" >/dev/null
}

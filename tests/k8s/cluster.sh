# shellcheck shell=bash
# The rig's cluster itself, under runc: if this fails, the fault is not tcx's.

full_runc_pods_reach_each_other_beside_docker() {
    pod web runc <<<'containers: [{name: web, image: nginx}]'
    pod client runc <<<"containers: [{name: client, image: $REGISTRY/busybox, command: [sleep, '600']}]"
    kubectl expose pod web --port 80
    ready web client
    slowly prints 'Welcome to nginx' within client client "wget -T 3 -qO- $(field service/web .spec.clusterIP)"
    await_log web web 'GET / HTTP'
    assert_eq beside "$(docker run --rm busybox echo beside)"
}

# shellcheck shell=bash
# The rig's Kubernetes: one node, called rig.

PKI=/etc/kubernetes

# Returns before the cluster is ready: see await_kubernetes.
start_kubernetes() {
    export KUBECONFIG=$PKI/admin.conf
    make_cluster_credentials
    start_daemon etcd etcd --data-dir /run/etcd --logger zap --log-level warn
    start_daemon kube-apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 \
        --advertise-address "$NODE_IP" --service-cluster-ip-range 10.96.0.0/16 \
        --authorization-mode RBAC --allow-privileged --client-ca-file $PKI/ca.crt \
        --tls-cert-file $PKI/rig.crt --tls-private-key-file $PKI/rig.key \
        --kubelet-client-certificate $PKI/rig.crt --kubelet-client-key $PKI/rig.key \
        --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file $PKI/rig.crt --service-account-signing-key-file $PKI/rig.key
}

await_kubernetes() {
    local common=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)
    await_daemon kube-apiserver ask_api /readyz
    start_daemon kube-controller-manager kube-controller-manager "${common[@]}" \
        --root-ca-file $PKI/ca.crt --service-account-private-key-file $PKI/rig.key
    start_daemon kube-scheduler kube-scheduler "${common[@]}"
    pretend_kubelets_sysctls
    start_daemon kubelet kubelet --kubeconfig "$KUBECONFIG" --node-ip "$NODE_IP" \
        --config "$TCX_CHECKOUT/tests/rig.d/kubernetes/kubelet.yaml" --root-dir "$TCX_RIG_STATE/kubelet"
    # With these zeros it sets nothing that is the whole machine's.
    start_daemon kube-proxy kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr 10.244.0.0/24 \
        --oom-score-adj 0 --conntrack-max-per-core 0 \
        --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
    kubectl create --validate=false --filename "$TCX_CHECKOUT/packaging/kubernetes/runtimeclasses.yaml" >/dev/null

    await_daemon kube-controller-manager ask_api /api/v1/namespaces/default/serviceaccounts/default
    await_daemon kube-controller-manager ask_api /api/v1/namespaces/default/configmaps/kube-root-ca.crt
    await_daemon kubelet node_takes_pods
    await_daemon kube-proxy curl --fail --max-time 5 http://127.0.0.1:10256/healthz
}

# One certificate serves every component and the administrator, in both directions.
make_cluster_credentials() {
    local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 30)
    mkdir -p $PKI /etc/kubernetes/manifests
    "${new[@]}" -subj /CN=kubernetes -addext keyUsage=keyCertSign -keyout $PKI/ca.key -out $PKI/ca.crt 2>/dev/null
    "${new[@]}" -subj /O=system:masters/CN=admin -CA $PKI/ca.crt -CAkey $PKI/ca.key \
        -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
        -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:10.96.0.1,DNS:kubernetes.default.svc" \
        -keyout $PKI/rig.key -out $PKI/rig.crt 2>/dev/null
    cat >"$KUBECONFIG" <<END
apiVersion: v1
kind: Config
current-context: rig
contexts:
- name: rig
  context:
    cluster: rig
    user: admin
clusters:
- name: rig
  cluster:
    server: https://127.0.0.1:6443
    certificate-authority-data: $(base64 -w0 $PKI/ca.crt)
users:
- name: admin
  user:
    client-certificate-data: $(base64 -w0 $PKI/rig.crt)
    client-key-data: $(base64 -w0 $PKI/rig.key)
END
}

# The kubelet insists on these values, which are the whole machine's. It is shown plain files instead.
pretend_kubelets_sysctls() {
    local setting file
    for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp /run/sysctl.XXXXXX)
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
}

# ask_api PATH: for polling, at a fraction of kubectl's cost.
ask_api() {
    curl --fail --silent --max-time 5 --cacert $PKI/ca.crt --cert $PKI/rig.crt --key $PKI/rig.key \
        "https://127.0.0.1:6443$1" || { sleep 0.2 && false; }
}

node_takes_pods() {
    ask_api /api/v1/nodes/rig |
        jq --exit-status '.spec.taints == null and any(.status.conditions[]; .type == "Ready" and .status == "True")'
}

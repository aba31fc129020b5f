# Installs tcx on every node that can run it, or uninstalls it. docs/kubernetes.md says how.
apiVersion: v1
kind: Namespace
metadata:
  name: tcx-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata: {name: tcx, namespace: tcx-system}
data:
  # Each node's /etc/tcx/host.toml, but for `platform`. After a change, restart the DaemonSet.
  host.toml: |
    log = "text"
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: tcx, namespace: tcx-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tcx-labels}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: tcx-labels}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tcx-labels}
subjects:
  - {kind: ServiceAccount, name: tcx, namespace: tcx-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: tcx, namespace: tcx-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tcx}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tcx}
    spec:
      serviceAccountName: tcx
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      tolerations: [{operator: Exists}]
      hostNetwork: true
      hostPID: true
      containers:
        - name: tcx
          # Where you pushed what `make installer` built.
          image: registry.example/tcx-installer:latest
          env:
            # install or uninstall.
            - {name: TCX_ACTION, value: install}
            # true also takes nodes that have no SEV-SNP or TDX. Those are simulated: not confidential.
            - {name: TCX_SIM, value: "false"}
            # containerd's file, if it is not the usual one, or that of k3s or RKE2.
            - {name: TCX_CONTAINERD_CONFIG, value: ""}
            # A command of the node's that restarts containerd, if systemctl does not.
            - {name: TCX_RESTART, value: ""}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext: {privileged: true}
          # The service, the Root VM and any warm pool.
          resources:
            requests: {cpu: 100m, memory: 384Mi}
          readinessProbe:
            exec: {command: [/installer, ready]}
            periodSeconds: 5
            timeoutSeconds: 10
          volumeMounts:
            - {name: opt, mountPath: /node/opt}
            - {name: etc, mountPath: /node/etc/tcx}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: token, mountPath: /token, readOnly: true}
      volumes:
        - {name: opt, hostPath: {path: /opt, type: DirectoryOrCreate}}
        - {name: etc, hostPath: {path: /etc/tcx, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: tcx}}
        - {name: token, secret: {secretName: tcx-token, optional: true}}
---
# As in runtimeclasses.yaml, and only for nodes that are labelled.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: tcx}
handler: tcx
overhead:
  podFixed: {memory: 384Mi, cpu: 100m}
scheduling:
  nodeSelector: {tcx.io/ready: "true"}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: tcx-local}
handler: tcx-local
overhead:
  podFixed: {memory: 384Mi, cpu: 100m}
scheduling:
  nodeSelector: {tcx.io/ready: "true"}

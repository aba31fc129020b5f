# The overhead is what a pod's VM takes beyond its containers' limits: the guest's kernel and agent,
# and QEMU. The handlers are those of containerd.toml.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: tcx
handler: tcx
overhead:
  podFixed:
    memory: 384Mi
    cpu: 100m
---
# Runs any pod, with no grant. It isolates the pod, and hides nothing from the node.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: tcx-local
handler: tcx-local
overhead:
  podFixed:
    memory: 384Mi
    cpu: 100m

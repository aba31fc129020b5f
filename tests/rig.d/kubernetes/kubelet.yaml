apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509: { clientCAFile: /etc/kubernetes/ca.crt }
tlsCertFile: /etc/kubernetes/rig.crt
tlsPrivateKeyFile: /etc/kubernetes/rig.key
staticPodPath: /etc/kubernetes/manifests
cgroupDriver: cgroupfs
clusterDomain: cluster.local
clusterDNS: [10.96.0.10]
failSwapOn: false
oomScoreAdj: 0
# The machine's disk may be nearly full of other things.
evictionHard: { memory.available: 1Mi }
imageGCHighThresholdPercent: 100
# So that a case need not wait a minute for a volume's update, or ten seconds for a restart.
syncFrequency: 3s
featureGates: { KubeletCrashLoopBackOffMax: true }
crashLoopBackOff: { maxContainerRestartPeriod: 2s }

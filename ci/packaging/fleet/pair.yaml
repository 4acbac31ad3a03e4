# Two pods on different nodes, each with a VF of network.yaml and the host's policy.
apiVersion: v1
kind: Pod
metadata:
  name: left
  namespace: default
  labels: {app: pair}
  annotations:
    k8s.v1.cni.cncf.io/networks: '[{"name": "sriov", "ips": ["192.0.2.1/24"]}]'
spec:
  runtimeClassName: kata-ringfence
  terminationGracePeriodSeconds: 5
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: pair}}, topologyKey: kubernetes.io/hostname}
  containers:
    - name: main
      image: docker.io/library/busybox:1.37
      command: [sleep, "1000000"]
      resources: {limits: {intel.com/sriov_netdevice: 1}}
---
apiVersion: v1
kind: Pod
metadata:
  name: right
  namespace: default
  labels: {app: pair}
  annotations:
    k8s.v1.cni.cncf.io/networks: '[{"name": "sriov", "ips": ["192.0.2.2/24"]}]'
spec:
  runtimeClassName: kata-ringfence
  terminationGracePeriodSeconds: 5
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - {labelSelector: {matchLabels: {app: pair}}, topologyKey: kubernetes.io/hostname}
  containers:
    - name: main
      image: docker.io/library/busybox:1.37
      command: [sleep, "1000000"]
      resources: {limits: {intel.com/sriov_netdevice: 1}}

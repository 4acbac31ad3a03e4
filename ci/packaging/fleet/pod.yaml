# A pod with a VF of network.yaml as an interface, which asks for a policy.
apiVersion: v1
kind: Pod
metadata:
  name: example
  namespace: default
  annotations:
    k8s.v1.cni.cncf.io/networks: '[{"name": "sriov", "ips": ["192.0.2.3/24"]}]'
    # Without this line, the pod gets the host's policy.
    io.katacontainers.config.hypervisor.kernel_params: ringfence.policy=persistent
spec:
  runtimeClassName: kata-ringfence
  terminationGracePeriodSeconds: 5
  containers:
    - name: main
      image: docker.io/library/busybox:1.37
      command: [sleep, "1000000"]
      resources: {limits: {intel.com/sriov_netdevice: 1}}

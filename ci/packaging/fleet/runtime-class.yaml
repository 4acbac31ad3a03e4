apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: kata-ringfence
handler: kata-ringfence
scheduling:
  nodeSelector: {ringfence/kata: "true"}
# What kata-deploy sets for cloud-hypervisor, and 16 MiB for ringfence's process.
overhead:
  podFixed:
    cpu: 250m
    memory: 146Mi

# The network of the example pods. The resource is one of your SR-IOV device plug-in's, and each pod names its own address.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: sriov
  namespace: default
  annotations: {k8s.v1.cni.cncf.io/resourceName: intel.com/sriov_netdevice}
spec:
  config: '{"cniVersion": "0.4.0", "type": "sriov", "capabilities": {"ips": true, "mac": true}, "ipam": {"type": "static"}}'

# ringfence's pod on each node. It has the tenants' control sockets, and listens on no port.
apiVersion: v1
kind: Namespace
metadata:
  name: ringfence
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ringfence-node
  namespace: ringfence
spec:
  selector: {matchLabels: {app.kubernetes.io/name: ringfence-node}}
  template:
    metadata: {labels: {app.kubernetes.io/name: ringfence-node}}
    spec:
      nodeSelector: {ringfence/kata: "true"}
      tolerations: [{operator: Exists}]
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: node
          # It supplies only the C library. The program is the node's own, as it was when this pod started.
          image: docker.io/library/debian:13-slim
          command: [/usr/bin/ringfence, host, metrics]
          env: [{name: RINGFENCE_METRICS_SOCKET, value: /run/ringfence-figures/socket}]
          resources: {requests: {cpu: 10m, memory: 16Mi}}
          # Kata's tenants are root's, and so are their sockets. The group is the exporter's.
          securityContext:
            runAsUser: 0
            runAsGroup: 9754
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: program, mountPath: /usr/bin/ringfence, readOnly: true}
            - {name: sockets, mountPath: /run/ringfence, readOnly: true}
            - {name: figures, mountPath: /run/ringfence-figures}
      volumes:
        - {name: program, hostPath: {path: /usr/bin/ringfence, type: File}}
        - {name: sockets, hostPath: {path: /run/ringfence, type: Directory}}
        - {name: figures, hostPath: {path: /run/ringfence-figures, type: DirectoryOrCreate}}
---
# Whoever is bound to this role controls the tenants of all pods, as `ringfence policy set --pods` does.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: operator
  namespace: ringfence
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}

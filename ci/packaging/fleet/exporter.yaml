# The exporter on each node that has ringfence, and a PodMonitor that has the Prometheus Operator scrape it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ringfence-exporter
  namespace: kube-system
spec:
  selector: {matchLabels: {app.kubernetes.io/name: ringfence-exporter}}
  template:
    metadata: {labels: {app.kubernetes.io/name: ringfence-exporter}}
    spec:
      nodeSelector: {katacontainers.io/kata-runtime: "true"}
      automountServiceAccountToken: false
      containers:
        - name: exporter
          # It supplies only the C library. The program is the node's own, and so of its tenants' version.
          image: docker.io/library/debian:13-slim
          command: [/usr/bin/ringfence, exporter, --listen, "0.0.0.0:9754"]
          ports: [{name: metrics, containerPort: 9754}]
          resources: {requests: {cpu: 10m, memory: 16Mi}}
          # Kata's tenants are root's, and so are their sockets.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: program, mountPath: /usr/bin/ringfence, readOnly: true}
            - {name: sockets, mountPath: /run/ringfence, readOnly: true}
      volumes:
        - {name: program, hostPath: {path: /usr/bin/ringfence, type: File}}
        - {name: sockets, hostPath: {path: /run/ringfence, type: Directory}}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ringfence-exporter
  namespace: kube-system
spec:
  selector: {matchLabels: {app.kubernetes.io/name: ringfence-exporter}}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}

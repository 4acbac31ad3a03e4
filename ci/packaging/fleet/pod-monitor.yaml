# Makes the Prometheus Operator scrape the pods of exporter.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ringfence-exporter
  namespace: kube-system
spec:
  selector: {matchLabels: {app.kubernetes.io/name: ringfence-exporter}}
  podMetricsEndpoints:
    - port: metrics
      authorization: {credentials: {name: ringfence-exporter, key: token}}
      # A series keeps the namespace and the name of its own pod, and does not get the exporter's.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}

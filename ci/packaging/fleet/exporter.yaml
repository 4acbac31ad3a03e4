# The exporter on each node. It gets its figures from the pod of node.yaml, and has no tenant's socket.
# It starts once the Secret ringfence-exporter exists, and serves only who has that Secret's token.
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
      nodeSelector: {ringfence/kata: "true"}
      tolerations: [{operator: Exists}]
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: exporter
          # It supplies only the C library. The program is the node's own, as it was when this pod started.
          image: docker.io/library/debian:13-slim
          command: [/usr/bin/ringfence, exporter, --listen, "0.0.0.0:9754", --token-file, /run/token/token]
          env: [{name: RINGFENCE_METRICS_SOCKET, value: /run/ringfence-figures/socket}]
          ports: [{name: metrics, containerPort: 9754}]
          resources: {requests: {cpu: 10m, memory: 16Mi}}
          securityContext:
            runAsUser: 9754
            runAsGroup: 9754
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: program, mountPath: /usr/bin/ringfence, readOnly: true}
            - {name: figures, mountPath: /run/ringfence-figures, readOnly: true}
            - {name: token, mountPath: /run/token, readOnly: true}
      volumes:
        - {name: program, hostPath: {path: /usr/bin/ringfence, type: File}}
        - {name: figures, hostPath: {path: /run/ringfence-figures, type: DirectoryOrCreate}}
        - {name: token, secret: {secretName: ringfence-exporter}}

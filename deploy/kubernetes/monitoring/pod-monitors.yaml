apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stream-svc-aggregator
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-svc-aggregator
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: stream-svc-aggregator}
        - {action: replace, targetLabel: shard, sourceLabels: [__meta_kubernetes_pod_label_stream_svc_shard]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stream-svc-sidecar
spec:
  # Native sidecars are in the jobs' namespaces.
  namespaceSelector: {any: true}
  selector:
    matchExpressions:
      - {key: stream-svc/sidecar, operator: Exists}
  podMetricsEndpoints:
    - port: stream-svc
      interval: 30s
      relabelings:
        # A pod that waits to be scheduled or to start has no silent sidecar.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_phase], regex: Running}
        - {action: replace, targetLabel: job, replacement: stream-svc-sidecar}
        - {action: replace, targetLabel: training_node, sourceLabels: [__meta_kubernetes_pod_node_name]}

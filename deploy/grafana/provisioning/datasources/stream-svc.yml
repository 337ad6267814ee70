apiVersion: 1
datasources:
  - name: stream-svc Prometheus
    uid: stream-svc-prometheus
    type: prometheus
    access: proxy
    # Grafana takes this from its environment.
    url: $PROMETHEUS_URL
    jsonData:
      timeInterval: 15s

apiVersion: 1
providers:
  - name: stream-svc
    folder: stream-svc
    type: file
    options:
      path: /etc/grafana/dashboards/stream-svc

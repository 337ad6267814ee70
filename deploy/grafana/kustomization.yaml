# For a Grafana that loads dashboards from labelled ConfigMaps, as kube-prometheus-stack's does.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: stream-svc-dashboards
    files:
      - dashboards/collectives.json
      - dashboards/fleet.json
      - dashboards/kernels.json
      - dashboards/pipeline.json
      - dashboards/ranks.json
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"

# For the Prometheus Operator. Add the labels by which your Prometheus selects these, such as release.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stream-svc
resources:
  - pod-monitors.yaml
  - prometheus-rule.yaml
  - ../../grafana

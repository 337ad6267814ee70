apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stream-svc
resources:
  - aggregator.yaml
  - broker.yaml
configMapGenerator:
  - name: stream-svc-broker
    files: [mosquitto.conf]

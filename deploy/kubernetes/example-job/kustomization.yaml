apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stream-svc
resources:
  - job.yaml
components:
  - ../native-sidecar
images:
  - name: stream-svc
    newName: stream-svc  # the image's name in your registry

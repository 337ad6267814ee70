# Adds a sidecar to each Job of the kustomization that lists this component. Kubernetes 1.29 or later.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target: {group: batch, kind: Job}

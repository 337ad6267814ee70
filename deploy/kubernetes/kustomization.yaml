# Everything, with a sidecar on each node. Without the Prometheus Operator, leave out monitoring;
# with native sidecars, leave out daemonset.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stream-svc
resources:
  - base
  - daemonset
  - monitoring
images:
  - name: stream-svc
    newName: stream-svc  # the image's name in your registry

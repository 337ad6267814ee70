# List it after native-sidecar, for a Job with hostNetwork. There a declared port is the node's own, so the
# scheduler would keep a second pod off the node, and any other user of the port would stop the sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {group: batch, kind: Job}
    patch: |
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: any
      spec:
        template:
          spec:
            initContainers:
              - name: stream-svc
                args:
                  - sidecar
                  - /data
                  - --broker=mqtt://stream-svc@stream-svc-broker.stream-svc:1883
                  - --listen=127.0.0.1:0
                  - --state-dir=/var/lib/stream-svc
                ports: null
                livenessProbe: null

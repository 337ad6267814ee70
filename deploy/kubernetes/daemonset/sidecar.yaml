# One sidecar on each node, for all the jobs that write under /var/log/training/<job>/ there.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stream-svc-sidecar
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-svc-sidecar
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stream-svc-sidecar
        stream-svc/sidecar: daemonset
    spec:
      automountServiceAccountToken: false
      # Those variables would begin with STREAM_SVC_, like the options.
      enableServiceLinks: false
      # Training nodes are often tainted. Add a nodeSelector to leave the other nodes out.
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      securityContext:
        # The profiler writes with mode 0640, so the sidecar needs the group of the training process:
        # root in most images, HwHiAiUser (usually 1000) in some.
        supplementalGroups: [0, 1000]
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet creates a hostPath for root, and fsGroup does not apply to one.
        - name: own-state
          image: stream-svc:0.1.0
          command: [chown, "10001:10001", /var/lib/stream-svc]
          resources:
            limits: {cpu: 100m, memory: 32Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/stream-svc}
      containers:
        - name: sidecar
          image: stream-svc:0.1.0
          args:
            - sidecar
            - /data
            - --job-pattern=/data/{job}/
            - --broker=mqtt://stream-svc@stream-svc-broker:1883
            - --listen=:9848
            - --state-dir=/var/lib/stream-svc
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: STREAM_SVC_PASSWORD
              valueFrom:
                secretKeyRef: {name: stream-svc-broker, key: password}
          ports:
            - {name: stream-svc, containerPort: 9848}
          livenessProbe:
            httpGet: {path: /healthz, port: stream-svc}
            initialDelaySeconds: 30
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: stream-svc}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/stream-svc}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          hostPath: {path: /var/log/training, type: DirectoryOrCreate}
        # On the node, so that a new pod does not count the same files again.
        - name: state
          hostPath: {path: /var/lib/stream-svc, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}

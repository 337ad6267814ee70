apiVersion: v1
kind: Service
metadata:
  name: stream-svc-aggregator
spec:
  selector:
    app.kubernetes.io/name: stream-svc-aggregator
  # The two judge on their own, so a browser should stay with one.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 9847, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stream-svc-aggregator
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-svc-aggregator
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stream-svc-aggregator
spec:
  serviceName: stream-svc-aggregator
  # A pair: each hears everything, and the recording rules make one answer of two.
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-svc-aggregator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stream-svc-aggregator
    spec:
      automountServiceAccountToken: false
      # Those variables would begin with STREAM_SVC_, like the options.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: stream-svc-aggregator
      containers:
        - name: aggregator
          image: stream-svc:0.1.0
          args:
            - aggregate
            - --broker=mqtt://stream-svc@stream-svc-broker:1883
            - --listen=:9847
            - --state-dir=/var/lib/stream-svc
          env:
            - name: STREAM_SVC_PASSWORD
              valueFrom:
                secretKeyRef: {name: stream-svc-broker, key: password}
          ports:
            - {name: http, containerPort: 9847}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/stream-svc}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}

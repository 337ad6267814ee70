# A fault of the sidecar must not reach the training. So there is no startup probe, which would hold
# the training back; no readiness probe, which would take the pod out of its rendezvous Service; and no
# sizeLimit, which would evict the pod.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        stream-svc/sidecar: native
    spec:
      # With hostNetwork, the default is the node's resolver, which does not know the broker's name.
      # For any other pod, this is the same as the default.
      dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        - name: stream-svc
          image: stream-svc:0.1.0
          # It starts before the training and is stopped after it, and does not keep the Job from ending.
          restartPolicy: Always
          args:
            - sidecar
            - /data
            - --broker=mqtt://stream-svc@stream-svc-broker.stream-svc:1883
            - --listen=:9848
            - --state-dir=/var/lib/stream-svc
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: STREAM_SVC_JOB
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: STREAM_SVC_PASSWORD
              valueFrom:
                secretKeyRef: {name: stream-svc-broker, key: password, optional: true}
          ports:
            - {name: stream-svc, containerPort: 9848}
          livenessProbe:
            httpGet: {path: /healthz, port: stream-svc}
            initialDelaySeconds: 30
            timeoutSeconds: 5
            failureThreshold: 6
          # Equal, so that a Guaranteed pod stays so and keeps its own cores.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: 500m, memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            # The profiler writes with mode 0640, so this must be the group of the training process.
            # fsGroup would do too, but changes the owner of every file on the job's other volumes.
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: stream-svc-data, mountPath: /data, readOnly: true}
            - {name: stream-svc-state, mountPath: /var/lib/stream-svc}
            - {name: stream-svc-tmp, mountPath: /tmp}
      volumes:
        - name: stream-svc-data
          emptyDir: {}
        - name: stream-svc-state
          emptyDir: {}
        - name: stream-svc-tmp
          emptyDir: {}

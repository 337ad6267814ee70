# The simulator stands where the training would: it needs no card, and rank 5 turns slow.
apiVersion: batch/v1
kind: Job
metadata:
  name: simulated
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      containers:
        - name: training
          image: stream-svc:0.1.0
          args:
            - simulate
            - --out=/profile/run
            - --live
            - --steps=3000
            - --fault=device:rank=5,factor=1.4,onset=100
            - --burst-bytes=16384
            - --keep-slices=4
          resources:
            limits: {cpu: 500m, memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # All that a job must do: write its profile, or the probe's lines, to the component's volume.
            - {name: stream-svc-data, mountPath: /profile}

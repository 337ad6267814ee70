apiVersion: v1
kind: Service
metadata:
  name: stream-svc-broker
spec:
  selector:
    app.kubernetes.io/name: stream-svc-broker
  ports:
    - {name: mqtt, port: 1883, targetPort: mqtt}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stream-svc-broker
spec:
  serviceName: stream-svc-broker
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: stream-svc-broker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stream-svc-broker
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1883
        runAsGroup: 1883
        fsGroup: 1883
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mosquitto
          image: eclipse-mosquitto:2.0.20
          command:
            - sh
            - -ec
            - |
              umask 077
              printf 'stream-svc:%s\n' "$PASSWORD" > /mosquitto/secrets/passwords
              mosquitto_passwd -U /mosquitto/secrets/passwords
              exec mosquitto -c /mosquitto/config/mosquitto.conf
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: stream-svc-broker, key: password}
          ports:
            - {name: mqtt, containerPort: 1883}
          readinessProbe:
            tcpSocket: {port: mqtt}
          livenessProbe:
            tcpSocket: {port: mqtt}
            periodSeconds: 30
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            # Room for the full queues of two aggregators.
            limits: {cpu: "1", memory: 2560Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /mosquitto/config, readOnly: true}
            - {name: secrets, mountPath: /mosquitto/secrets}
            - {name: data, mountPath: /mosquitto/data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: stream-svc-broker}
        - name: secrets
          emptyDir: {medium: Memory}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}

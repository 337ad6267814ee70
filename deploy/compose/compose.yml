# The whole stack on one machine. Ports are published on loopback only, and the broker's not at all.
#   docker compose --profile demo up --build               a simulated job with a slow rank
#   SOURCE=/data/training docker compose up --build        your files, in a folder for each job
name: stream-svc

x-stream-svc: &stream-svc
  image: stream-svc:0.1.0
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  broker:
    image: eclipse-mosquitto:2.0.20
    restart: unless-stopped
    volumes:
      - ./mosquitto.conf:/mosquitto/config/mosquitto.conf:ro
      - broker:/mosquitto/data

  aggregator:
    <<: *stream-svc
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    command: [aggregate, --broker, "mqtt://broker:1883", --listen, ":9847", --state-dir, /var/lib/stream-svc]
    depends_on: [broker]
    ports: ["127.0.0.1:9847:9847"]
    volumes: ["aggregator:/var/lib/stream-svc"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9847/readyz', timeout=5)"]
      start_period: 30s

  sidecar:
    <<: *stream-svc
    restart: unless-stopped
    command:
      - sidecar
      - /data
      - --job-pattern=/data/{job}/
      - --broker=mqtt://broker:1883
      - --listen=:9848
      - --state-dir=/var/lib/stream-svc
    environment:
      # The container's host name changes, and a state folder belongs to one node name.
      NODE_NAME: ${NODE_NAME:-sidecar}
    # The profiler writes with mode 0640, so this must be the group of the files.
    group_add: ["${SOURCE_GID:-0}"]
    depends_on: [broker]
    volumes:
      - ${SOURCE:-simulated}:/data:ro
      - sidecar:/var/lib/stream-svc
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9848/readyz', timeout=5)"]
      start_period: 30s

  simulator:
    <<: *stream-svc
    profiles: [demo]
    # It needs an empty folder: `docker compose --profile demo down --volumes` before another run.
    command:
      - simulate
      - --out=/data/simulated
      - --live
      - --steps=0
      - --tp=2
      - --dp=4
      - --pp=2
      - --metadata
      - --fault=device:rank=5,factor=1.4,onset=100
      - --burst-bytes=16384
      - --keep-slices=4
    volumes: ["simulated:/data"]

  prometheus:
    image: prom/prometheus:v2.53.3
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - ./targets:/etc/prometheus/targets:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.27.0
    restart: unless-stopped
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ../alertmanager/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/stream-svc/fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/dashboards:/etc/grafana/dashboards/stream-svc:ro

volumes:
  aggregator:
  alertmanager:
  broker:
  prometheus:
  sidecar:
  simulated:

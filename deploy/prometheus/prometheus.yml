global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

# Addresses are in targets/, which Prometheus reads again whenever it changes.
alerting:
  alertmanagers:
    - file_sd_configs:
        - files: [targets/alertmanagers.yml]

# The alerts know these two job names.
scrape_configs:
  - job_name: stream-svc-aggregator
    file_sd_configs:
      - files: [targets/aggregators.yml]

  - job_name: stream-svc-sidecar
    file_sd_configs:
      - files: [targets/sidecars.yml]
    relabel_configs:
      # A target that states no training_node is named for its host.
      - source_labels: [training_node, __address__]
        regex: ";(.+):[0-9]+"
        target_label: training_node

  # Optional, and needless where this Prometheus scrapes them already: npu-exporter or dcgm-exporter.
  - job_name: card-exporter
    # npu-exporter stamps its series by its node's clock.
    honor_timestamps: false
    file_sd_configs:
      - files: [targets/exporters.yml]

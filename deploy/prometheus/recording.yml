# One series for each fact, however many aggregators report it. Only stream-svc's own labels are kept,
# so an alert survives a restart, a new pod name and the loss of one of a pair.
groups:
  - name: stream-svc-recording
    rules:
      # Findings stay on /metrics until an ended job expires. It has ended once every aggregator says so.
      - record: training_job:stream_svc_job_ended:min
        expr: |
          min by (training_job) (sum without (status) (stream_svc_job_status{status=~"finished|failed|lost"}))

      - record: subject:stream_svc_finding_active:max
        expr: |
          max by (training_job, kind, subject) (stream_svc_finding_active) == 1

      # A gap must not begin an alert's delay anew. So while no aggregator gives a job's status, its findings
      # stand: briefly after a window without results, and longer after a missed scrape or a restart.
      - record: subject:stream_svc_finding_active:held
        expr: |
          max by (training_job, kind, subject) (
            last_over_time(stream_svc_finding_active[50s])
            or last_over_time(stream_svc_finding_active[3m]) and on (job, instance) min_over_time(up[1m]) == 0
          ) == 1
          unless on (training_job) stream_svc_job_status

      - record: subject:stream_svc_finding_active:running
        expr: |
          (subject:stream_svc_finding_active:max or subject:stream_svc_finding_active:held)
          unless on (training_job) training_job:stream_svc_job_ended:min == 1

      - record: rank:stream_svc_rank_slow:running
        expr: |
          max by (training_job, rank, training_node, device) (stream_svc_rank_slow) == 1
          unless on (training_job) training_job:stream_svc_job_ended:min == 1

      - record: rank:stream_svc_rank_stalled:max
        expr: |
          max by (training_job, rank, training_node, device) (stream_svc_rank_stalled) == 1

      - record: rank:stream_svc_rank_crashed:max
        expr: |
          max by (training_job, rank, training_node, device) (stream_svc_rank_crashed) == 1

      - record: rank:stream_svc_rank_lost_time_ratio:max
        expr: |
          max by (training_job, rank) (stream_svc_rank_lost_time_ratio)

      - record: kind:stream_svc_job_lost_time_ratio:max
        expr: |
          max by (training_job, kind) (stream_svc_job_lost_time_ratio)

      - record: training_job:stream_svc_job_goodput_ratio:max
        expr: |
          max by (training_job) (stream_svc_job_goodput_ratio)

      - record: card:stream_svc_card_incidents:max
        expr: |
          max by (training_node, device) (stream_svc_card_incidents)

      - record: training_node:stream_svc_node_up:max
        expr: |
          max by (training_job, training_node) (stream_svc_node_up)

      # Counters are compared after rate(), since those of two aggregators need not start at one value.
      - record: training_node:stream_svc_records:rate5m
        expr: |
          max by (training_job, training_node) (sum without (kind) (rate(stream_svc_records_total[5m])))

      - record: reason:stream_svc_records_unused:rate5m
        expr: |
          max by (training_job, training_node, reason) (
            rate(stream_svc_records_rejected_total[5m])
            or
            label_replace(sum without (side) (rate(stream_svc_unmatched_records_total[5m])), "reason", "unmatched", "", "")
          )

      - record: training_node:stream_svc_records_unused:ratio_rate5m
        expr: |
          clamp_max(
            (sum without (reason) (reason:stream_svc_records_unused:rate5m) > 0)
            / training_node:stream_svc_records:rate5m,
            1
          )

      # What one of a pair has missed is not lost while the other has it.
      - record: training_node:stream_svc_messages_lost:rate5m
        expr: |
          min by (training_job, training_node) (rate(stream_svc_messages_lost_total[5m]))

      # The cards' health, from npu-exporter (Ascend/mind-cluster) and dcgm-exporter. Without them these
      # series are absent, and only the slow rank's text and three panels miss them.
      - record: exporter:stream_svc_card_health:max
        expr: |
          max by (reading, id, gpu, training_node, hostname, Hostname, node, nodename, instance) (
            label_replace(npu_chip_info_temperature or DCGM_FI_DEV_GPU_TEMP, "reading", "celsius", "", "")
            or label_replace(npu_chip_info_aicore_current_freq or DCGM_FI_DEV_SM_CLOCK, "reading", "megahertz", "", "")
            or label_replace(npu_chip_info_error_code or DCGM_FI_DEV_XID_ERRORS, "reading", "error_code", "", "")
            or label_replace(
              npu_chip_info_hbm_ecc_double_bit_error_cnt or DCGM_FI_DEV_ECC_DBE_VOL_TOTAL, "reading", "memory_errors", "", ""
            )
          )

      # The same under our labels. The card is npu-exporter's `id` or dcgm-exporter's `gpu`. The node is the
      # first of these that is set: the target's `training_node`, dcgm-exporter's own `hostname` (`Hostname`
      # in earlier releases), the scraper's `node` or `nodename`, and the host of `instance`.
      - record: card:stream_svc_card_health:max
        expr: |
          max by (reading, training_node, device) (
            label_replace(
              label_replace(
                label_join(
                  label_join(exporter:stream_svc_card_health:max, "cards", ",", "gpu", "id"),
                  "nodes", ",", "training_node", "hostname", "Hostname", "node", "nodename", "instance"
                ),
                "device", "$1", "cards", ",*([0-9]+).*"
              ),
              "training_node", "$1", "nodes", ",*([^,]+?)(:[0-9]+)?(,.*)?"
            )
          )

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

      - record: subject:stream_svc_finding_active:running
        expr: |
          subject:stream_svc_finding_active:max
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

rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [stream-svc-recording, stream-svc-jobs, stream-svc-pipeline]
evaluation_interval: 1m

tests:
  - name: a slow rank alerts from a cost of 2%, with its card's health and record
    interval: 1m
    input_series:
      - {series: 'stream_svc_rank_slow{training_job="j",rank="1",training_node="n%d",device="1"}', values: 1x5}
      - {series: 'stream_svc_rank_lost_time_ratio{training_job="j",rank="1"}', values: 0.02x5}
      - {series: 'stream_svc_rank_slow{training_job="j",rank="2",training_node="n%d",device="2"}', values: 1x5}
      - {series: 'stream_svc_rank_lost_time_ratio{training_job="j",rank="2"}', values: 0.019x5}
      - {series: 'stream_svc_card_incidents{instance="a",training_node="n%d",device="1"}', values: 3x5}
      - {series: 'stream_svc_card_incidents{instance="b",training_node="n%d",device="1"}', values: 2x5}
      - {series: 'stream_svc_card_incidents{instance="a",training_node="n%d",device="2"}', values: 1x5}
      - {series: 'npu_chip_info_temperature{instance="10.0.0.1:8082",node="n%d",id="1"}', values: 91x5}
      - {series: 'npu_chip_info_temperature{instance="10.0.0.1:8082",node="n%d",id="2"}', values: 55x5}
      - {series: 'npu_chip_info_temperature{instance="other:8082",id="1"}', values: 99x5}
      - {series: 'npu_chip_info_error_code{instance="10.0.0.1:8082",node="n%d",id="1"}', values: 0x5}
      - {series: 'npu_chip_info_hbm_ecc_double_bit_error_cnt{instance="10.0.0.1:8082",node="n%d",id="1"}', values: 4x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: StreamSvcSlowRank
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j, rank: "1", training_node: n%d, device: "1"}
            exp_annotations:
              summary: Rank 1 slows job j
              description: >-
                Rank 1 on n%d, device 1, is slower than its peers. It costs job j 2% of its step time.
                Temperature: 91 °C, against 55 on the node's other cards. Uncorrectable memory errors: 4.
                The card has had 3 incidents in 30 days.
              runbook_url: docs/alerts.md#streamsvcslowrank
      - eval_time: 5m
        alertname: StreamSvcRepeatOffender
        exp_alerts:
          - exp_labels: {severity: warning, training_node: n%d, device: "1"}
            exp_annotations:
              summary: Device 1 on n%d has been a culprit again
              description: >-
                Device 1 on n%d has caused 3 incidents in 30 days. `stream-svc history` has the jobs and the cost.
              runbook_url: docs/alerts.md#streamsvcrepeatoffender
    promql_expr_test:
      - expr: card:stream_svc_card_health:max{training_node="other"} + 0
        eval_time: 5m
        exp_samples: [{labels: '{training_node="other",device="1",reading="celsius"}', value: 99}]

  - name: a job that has slowed as a whole, and one that trains too little
    interval: 1m
    input_series:
      - {series: 'stream_svc_finding_active{training_job="j",kind="job_slowdown",subject="job"}', values: 1x60}
      - {series: 'stream_svc_job_lost_time_ratio{training_job="j",kind="job_slowdown"}', values: 0.25x60}
      - {series: 'stream_svc_job_goodput_ratio{training_job="j"}', values: 0.6x60}
      - {series: 'stream_svc_job_lost_seconds_total{training_job="j",kind="checkpoint"}', values: 540x60}
      - {series: 'stream_svc_job_lost_seconds_total{training_job="j",kind="job_slowdown"}', values: 900x60}
      - {series: 'stream_svc_job_lost_seconds_total{training_job="j",kind="stall"}', values: 0x60}
      - {series: 'stream_svc_job_goodput_ratio{training_job="starting"}', values: 0x15 0.3x30 0.72x15}
      - {series: 'stream_svc_job_goodput_ratio{training_job="over"}', values: 0.1x60}
      - {series: 'stream_svc_job_status{training_job="over",status="failed"}', values: 1x60}
    alert_rule_test:
      - eval_time: 10m
        alertname: StreamSvcJobSlowdown
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j}
            exp_annotations:
              summary: Job j has slowed as a whole
              description: >-
                All ranks of job j are slower than they were. That costs 25% of its step time.
                The status page says which part of the step has grown.
              runbook_url: docs/alerts.md#streamsvcjobslowdown
      - eval_time: 60m
        alertname: StreamSvcLowGoodput
        exp_alerts:
          - exp_labels: {severity: info, training_job: j}
            exp_annotations:
              summary: Job j trains for too little of its time
              description: "Job j has trained for 60% of its time. Lost to job_slowdown: 15m 0s, checkpoint: 9m 0s."
              runbook_url: docs/alerts.md#streamsvclowgoodput

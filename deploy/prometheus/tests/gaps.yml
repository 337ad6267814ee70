rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [stream-svc-recording, stream-svc-jobs, stream-svc-pipeline]
evaluation_interval: 15s

tests:
  - name: a gap in the series does not delay a stall's alert, and a stall that ends raises none
    interval: 15s
    input_series:
      # One scrape is missed.
      - {series: 'up{instance="a"}', values: 1x19 0 1x19}
      - {series: 'stream_svc_job_status{instance="a",training_job="missed",status="stalled"}', values: 1x19 stale 1x19}
      - {series: 'stream_svc_finding_active{instance="a",training_job="missed",kind="stall"}', values: 1x19 stale 1x19}
      # The aggregator is away for 90 s, and has no results at first.
      - {series: 'up{instance="b"}', values: 1x19 0x5 1x13}
      - {series: 'stream_svc_job_status{instance="b",training_job="restart",status="stalled"}', values: 1x19 stale _x6 1x12}
      - {series: 'stream_svc_finding_active{instance="b",training_job="restart",kind="stall"}', values: 1x19 stale _x6 1x12}
      # The job goes on just before the delay is over.
      - {series: 'stream_svc_job_status{instance="a",training_job="saves",status="stalled"}', values: 1x31 0x8}
      - {series: 'stream_svc_finding_active{instance="a",training_job="saves",kind="stall"}', values: 1x31 stale}
    promql_expr_test:
      - expr: count by (training_job) (ALERTS{alertname="StreamSvcJobStalled",alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{training_job="missed"}', value: 1}
          - {labels: '{training_job="restart"}', value: 1}

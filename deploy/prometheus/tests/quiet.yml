rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [stream-svc-recording, stream-svc-jobs, stream-svc-pipeline]
evaluation_interval: 1m

tests:
  - name: nothing fires in an ordinary half hour
    interval: 1m
    input_series:
      # One of the pair dies; the other restarts, and loses the broker for a moment.
      - {series: 'up{job="stream-svc-aggregator",instance="a"}', values: 1x3 0x26}
      - {series: 'up{job="stream-svc-aggregator",instance="b"}', values: 1x9 0 0 1x18}
      - {series: 'stream_svc_evaluation_duration_seconds{instance="b"}', values: 1x9 stale _ 1x18}
      - {series: 'stream_svc_connected{instance="b"}', values: 1x19 0 1x9}

      # Checkpoints of 7 minutes, which the job does not declare, and a rank that is slow for a moment.
      - {series: 'stream_svc_finding_active{training_job="saves",kind="stall",subject="0"}', values: 1x7 stale _x5 1x7 stale}
      - {series: 'stream_svc_rank_slow{training_job="saves",rank="3"}', values: 0x5 1 1 0x22}

      # A job that has ended keeps its findings and its dead sidecars until it expires.
      - {series: 'stream_svc_job_status{training_job="over",status="lost"}', values: 1x30}
      - {series: 'stream_svc_job_status{training_job="over",status="finished"}', values: 0x30}
      - {series: 'stream_svc_rank_slow{training_job="over",rank="3"}', values: 1x30}
      - {series: 'stream_svc_finding_active{training_job="over",kind="stall",subject="3"}', values: 1x30}
      - {series: 'stream_svc_finding_active{training_job="over",kind="slow_stage",subject="3"}', values: 1x30}
      - {series: 'stream_svc_finding_active{training_job="over",kind="slow_link",subject="dp"}', values: 1x30}
      - {series: 'stream_svc_finding_active{training_job="over",kind="algorithm",subject="dp"}', values: 1x30}
      - {series: 'stream_svc_finding_active{training_job="over",kind="uneven_load",subject="job"}', values: 1x30}
      - {series: 'stream_svc_node_up{training_job="over",training_node="n0"}', values: 0x30}

      # A job that has restarted on another node.
      - {series: 'stream_svc_node_up{training_job="moved",training_node="drained"}', values: 0x30}
      - {series: 'stream_svc_job_ranks{training_job="moved",state="silent"}', values: 0x30}

      # A sidecar that only one aggregator hears well, behind a firewall that stops its scrape.
      - {series: 'stream_svc_node_up{instance="a",training_job="j",training_node="n1"}', values: 0x30}
      - {series: 'stream_svc_node_up{instance="b",training_job="j",training_node="n1"}', values: 1x30}
      - {series: 'stream_svc_messages_lost_total{instance="a",training_job="j",training_node="n1"}', values: 0+5x30}
      - {series: 'stream_svc_messages_lost_total{instance="b",training_job="j",training_node="n1"}', values: 0x30}
      - {series: 'up{job="stream-svc-sidecar",training_node="n1"}', values: 0x30}

      # A trickle of unmatched records, one burst of damage, and a node with nothing to read.
      - {series: 'stream_svc_records_total{training_job="j",training_node="n2",kind="task_end"}', values: 0+10000x30}
      - {series: 'stream_svc_unmatched_records_total{training_job="j",training_node="n2",side="end"}', values: 0+10x30}
      - {series: 'stream_svc_records_rejected_total{training_job="j",training_node="n2",reason="missing_slice"}', values: 0x5 9000x24}
      - {series: 'stream_svc_records_total{training_job="j",training_node="n3",kind="event"}', values: 5x30}
      - {series: 'stream_svc_unmatched_records_total{training_job="j",training_node="n3",side="end"}', values: 5x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 30m
        exp_samples: []
      # The series above do reach the rules.
      - expr: count(count by (alertname) (count_over_time(ALERTS{alertstate="pending"}[1h])))
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 5}]

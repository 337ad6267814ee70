rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [stream-svc-recording, stream-svc-jobs, stream-svc-pipeline]
evaluation_interval: 1m

tests:
  - name: a silent sidecar is one alert for all its jobs, and for its failed scrape
    interval: 1m
    input_series:
      - {series: 'stream_svc_node_up{instance="a",training_job="llama",training_node="node1"}', values: 0x9}
      - {series: 'stream_svc_node_up{instance="b",training_job="llama",training_node="node1"}', values: 0x9}
      - {series: 'stream_svc_node_up{instance="a",training_job="qwen",training_node="node1"}', values: 0x9}
      - {series: 'stream_svc_job_ranks{instance="a",training_job="llama",state="silent"}', values: 8x9}
      - {series: 'up{job="stream-svc-sidecar",instance="node1:9848",training_node="node1"}', values: _x2 0x7}
      - {series: 'up{job="stream-svc-sidecar",instance="idle:9848",training_node="idle"}', values: _x2 0x7}
    alert_rule_test:
      - {eval_time: 2m, alertname: StreamSvcSidecarSilent, exp_alerts: []}
      - eval_time: 3m
        alertname: StreamSvcSidecarSilent
        exp_alerts:
          - &node1
            exp_labels: {severity: warning, training_node: node1}
            exp_annotations:
              summary: The sidecar on node1 is silent
              description: >-
                Nothing is heard from the sidecar on node1, so the ranks there are not watched, in job llama, qwen.
                The training itself may be well.
              runbook_url: docs/alerts.md#streamsvcsidecarsilent
      - eval_time: 5m
        alertname: StreamSvcSidecarSilent
        exp_alerts:
          - *node1
          - exp_labels: {severity: warning, training_node: idle}
            exp_annotations:
              summary: The sidecar on idle is silent
              description: >-
                Nothing is heard from the sidecar on idle, so the ranks there are not watched.
                The training itself may be well.
              runbook_url: docs/alerts.md#streamsvcsidecarsilent

  - name: lasting loss of records, of slices and of summaries
    interval: 1m
    input_series:
      - {series: 'stream_svc_records_total{instance="a",training_job="j",training_node="n0",kind="event"}', values: 0+1000x20}
      - {series: 'stream_svc_records_total{instance="b",training_job="j",training_node="n0",kind="event"}', values: 0+1000x20}
      - {series: 'stream_svc_records_rejected_total{instance="a",training_job="j",training_node="n0",reason="bad_line"}', values: 0+30x20}
      - {series: 'stream_svc_records_rejected_total{instance="b",training_job="j",training_node="n0",reason="bad_line"}', values: 0+30x20}
      - {series: 'stream_svc_unmatched_records_total{instance="a",training_job="j",training_node="n0",side="start"}', values: 0+10x20}
      - {series: 'stream_svc_unmatched_records_total{instance="a",training_job="j",training_node="n0",side="end"}', values: 0+10x20}
      - {series: 'stream_svc_records_total{training_job="j",training_node="n1",kind="task_end"}', values: 0+100000x20}
      - {series: 'stream_svc_records_rejected_total{training_job="j",training_node="n1",reason="missing_slice"}', values: 0+1x20}
      - {series: 'stream_svc_messages_lost_total{training_job="j",training_node="n2"}', values: 0+1x20}
      - {series: 'stream_svc_inputs_unreadable{training_job="j",training_node="n3"}', values: 0 1x19}
    alert_rule_test:
      - {eval_time: 10m, alertname: StreamSvcDataLoss, exp_alerts: []}
      - eval_time: 11m
        alertname: StreamSvcDataLoss
        exp_alerts:
          - exp_labels: {severity: warning, training_job: j, training_node: n0}
            exp_annotations:
              summary: Data of job j is being lost on n0
              description: >-
                Verdicts on the ranks of job j on n0 rest on partial data.
                5% of records cannot be used: bad_line, unmatched.
              runbook_url: docs/alerts.md#streamsvcdataloss
          - exp_labels: {severity: warning, training_job: j, training_node: n3}
            exp_annotations:
              summary: Data of job j is being lost on n3
              description: Verdicts on the ranks of job j on n3 rest on partial data. Files or sources cannot be read.
              runbook_url: docs/alerts.md#streamsvcdataloss
          - exp_labels: {severity: warning, training_job: j, training_node: n1}
            exp_annotations:
              summary: Data of job j is being lost on n1
              description: >-
                Verdicts on the ranks of job j on n1 rest on partial data.
                0.001% of records cannot be used: missing_slice.
              runbook_url: docs/alerts.md#streamsvcdataloss
          - exp_labels: {severity: warning, training_job: j, training_node: n2}
            exp_annotations:
              summary: Data of job j is being lost on n2
              description: >-
                Verdicts on the ranks of job j on n2 rest on partial data.
                Summaries go missing on their way to the aggregator.
              runbook_url: docs/alerts.md#streamsvcdataloss

  - name: an aggregator that is down and then no longer a target is one alert
    interval: 1m
    input_series:
      - {series: 'up{job="stream-svc-aggregator",instance="a"}', values: 1 0 0 stale}
      - {series: 'stream_svc_evaluation_duration_seconds{instance="a"}', values: 1 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: StreamSvcAggregatorMissing, exp_alerts: []}
      - eval_time: 4m
        alertname: StreamSvcAggregatorMissing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No stream-svc aggregator answers
              description: >-
                Prometheus reaches no aggregator, so a slow rank or a stall on any of its nodes would go unnoticed.
              runbook_url: docs/alerts.md#streamsvcaggregatormissing

  - name: one shard is down, and another is cut off from its broker
    interval: 1m
    input_series:
      - {series: 'up{job="stream-svc-aggregator",instance="a",shard="0"}', values: 0x9}
      - {series: 'up{job="stream-svc-aggregator",instance="b",shard="0"}', values: 0x9}
      - {series: 'up{job="stream-svc-aggregator",instance="c",shard="1"}', values: 1x9}
      - {series: 'stream_svc_evaluation_duration_seconds{instance="c",shard="1"}', values: 1x9}
      - {series: 'stream_svc_connected{instance="c",shard="1"}', values: 0x9}
    alert_rule_test:
      - eval_time: 3m
        alertname: StreamSvcAggregatorMissing
        exp_alerts:
          - exp_labels: {severity: critical, shard: "0"}
            exp_annotations:
              summary: No stream-svc aggregator answers for shard 0
              description: >-
                Prometheus reaches no aggregator of shard 0,
                so a slow rank or a stall on any of its nodes would go unnoticed.
              runbook_url: docs/alerts.md#streamsvcaggregatormissing
      - eval_time: 2m
        alertname: StreamSvcBrokerUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, shard: "1"}
            exp_annotations:
              summary: No stream-svc aggregator reaches the broker for shard 1
              description: >-
                No aggregator of shard 1 is connected to the MQTT broker,
                so a slow rank or a stall on any of its nodes would go unnoticed.
              runbook_url: docs/alerts.md#streamsvcbrokerunreachable

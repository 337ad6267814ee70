# promtool test rules deploy/prometheus/tests/*.yml. Series have a value each minute.
rule_files: [../recording.yml, ../alerts.yml]
group_eval_order: [stream-svc-recording, stream-svc-jobs, stream-svc-pipeline]
evaluation_interval: 1m

tests:
  - name: a slow rank is one alert through a pair, a change of cause, a gap and the loss of an aggregator
    interval: 1m
    input_series:
      - series: 'stream_svc_rank_slow{instance="a",training_job="llama",rank="13",training_node="node1",device="5"}'
        values: 0x1 1x5 stale
      - series: 'stream_svc_rank_slow{instance="b",training_job="llama",rank="13",training_node="node1",device="5"}'
        values: 0x1 1x9 stale _ 1x5 0x10
      - series: 'stream_svc_rank_slow{instance="b",training_job="llama",rank="12",training_node="node1",device="4"}'
        values: 0x30
      - series: 'stream_svc_rank_slow_info{instance="b",training_job="llama",rank="13",cause="host"}'
        values: _x2 1x3 stale
      - series: 'stream_svc_rank_slow_info{instance="b",training_job="llama",rank="13",cause="device"}'
        values: _x6 1x13 stale
      - series: 'stream_svc_rank_lost_time_ratio{instance="b",training_job="llama",rank="13"}'
        values: _x2 0.18x17 stale
    alert_rule_test:
      - {eval_time: 3m, alertname: StreamSvcSlowRank, exp_alerts: []}
      - eval_time: 4m
        alertname: StreamSvcSlowRank
        exp_alerts:
          - exp_labels: &rank-13 {severity: warning, training_job: llama, rank: "13", training_node: node1, device: "5"}
            exp_annotations:
              summary: Rank 13 slows job llama
              description: >-
                Rank 13 on node1, device 5, is slower than its peers. Cause: host.
                It costs job llama 18% of its step time.
              runbook_url: docs/alerts.md#streamsvcslowrank
      - eval_time: 10m
        alertname: StreamSvcSlowRank
        exp_alerts:
          - exp_labels: *rank-13
            exp_annotations:
              summary: Rank 13 slows job llama
              description: >-
                Rank 13 on node1, device 5, is slower than its peers. Cause: device.
                It costs job llama 18% of its step time.
              runbook_url: docs/alerts.md#streamsvcslowrank
      - {eval_time: 26m, alertname: StreamSvcSlowRank, exp_alerts: []}
    promql_expr_test:
      # Each minute from the 4th to the 24th, in one series.
      - expr: sum without (rank, training_node, device, severity) (count_over_time(ALERTS{alertname="StreamSvcSlowRank",alertstate="firing"}[1h]))
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="StreamSvcSlowRank",alertstate="firing",training_job="llama"}', value: 21}

  - name: a slow rank of unknown place and cost still alerts, under any name
    interval: 1m
    input_series:
      - series: 'stream_svc_rank_slow{training_job="a \"b\" \\ 训练",rank="0"}'
        values: 1x5
      - series: 'stream_svc_rank_slow_info{training_job="a \"b\" \\ 训练",rank="0",cause="unknown"}'
        values: 1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: StreamSvcSlowRank
        exp_alerts:
          - exp_labels: {severity: warning, training_job: 'a "b" \ 训练', rank: "0"}
            exp_annotations:
              summary: 'Rank 0 slows job a "b" \ 训练'
              description: "Rank 0 is slower than its peers. Cause: unknown."
              runbook_url: docs/alerts.md#streamsvcslowrank

  - name: a stall is the job's, whether or not it has culprits
    interval: 1m
    input_series:
      - series: 'stream_svc_finding_active{instance="a",training_job="llama",kind="stall",subject="22"}'
        values: 1x4 stale
      - series: 'stream_svc_finding_active{instance="a",training_job="llama",kind="stall",subject="dp"}'
        values: _x5 1x10
      - series: 'stream_svc_finding_active{instance="b",training_job="llama",kind="stall",subject="22"}'
        values: 1x15
      - series: 'stream_svc_rank_stalled{instance="a",training_job="llama",rank="22",training_node="node2",device="6"}'
        values: 1x15
      - series: 'stream_svc_rank_stalled{instance="b",training_job="llama",rank="22",training_node="node2",device="6"}'
        values: 1x15
      - series: 'stream_svc_rank_stalled{instance="a",training_job="llama",rank="23"}'
        values: 1x15
      - series: 'stream_svc_rank_stalled{instance="a",training_job="llama",rank="0",training_node="node0",device="0"}'
        values: 0x15
      - series: 'stream_svc_finding_active{instance="a",training_job="qwen",kind="stall",subject="tp"}'
        values: 1x15
    alert_rule_test:
      - {eval_time: 7m, alertname: StreamSvcJobStalled, exp_alerts: []}
      - eval_time: 8m
        alertname: StreamSvcJobStalled
        exp_alerts:
          - exp_labels: {severity: critical, training_job: llama}
            exp_annotations:
              summary: Job llama has stalled
              description: >-
                Job llama has stopped in a collective and loses all of its time.
                It waits for rank 22 on node2, device 6; rank 23.
              runbook_url: docs/alerts.md#streamsvcjobstalled
          - exp_labels: {severity: critical, training_job: qwen}
            exp_annotations:
              summary: Job qwen has stalled
              description: >-
                Job qwen has stopped in a collective and loses all of its time.
                No rank is to blame: check the network, and that all ranks make the same calls.
              runbook_url: docs/alerts.md#streamsvcjobstalled

  - name: a crash alerts at once, though the job has failed or is running again
    interval: 1m
    input_series:
      - series: 'stream_svc_finding_active{instance="a",training_job="llama",kind="crash",subject="2"}'
        values: _ 1 stale
      - series: 'stream_svc_rank_crashed{instance="a",training_job="llama",rank="2",training_node="node0",device="2"}'
        values: _ 1x5 stale
      - series: 'stream_svc_rank_crashed{instance="b",training_job="llama",rank="2",training_node="node0",device="2"}'
        values: _ 1x5 stale
      - series: 'stream_svc_finding_active{instance="a",training_job="qwen",kind="crash",subject="job"}'
        values: _ 1x5 stale
      - series: 'stream_svc_job_status{instance="a",training_job="qwen",status="failed"}'
        values: 0 1x5 stale
    alert_rule_test:
      - {eval_time: 0m, alertname: StreamSvcJobCrashed, exp_alerts: []}
      - eval_time: 1m
        alertname: StreamSvcJobCrashed
        exp_alerts: &crashes
          - exp_labels: {severity: critical, training_job: llama}
            exp_annotations:
              summary: Job llama has crashed
              description: "Job llama has crashed. First to fail: rank 2 on node0, device 2."
              runbook_url: docs/alerts.md#streamsvcjobcrashed
          - exp_labels: {severity: critical, training_job: qwen}
            exp_annotations:
              summary: Job qwen has crashed
              description: >-
                Job qwen has crashed. Most ranks failed alike: look at the program, its data and its settings.
              runbook_url: docs/alerts.md#streamsvcjobcrashed
      - {eval_time: 5m, alertname: StreamSvcJobCrashed, exp_alerts: *crashes}
      - {eval_time: 10m, alertname: StreamSvcJobCrashed, exp_alerts: []}

  - name: the findings about stages, links, load and algorithms
    interval: 1m
    input_series:
      - {series: 'stream_svc_finding_active{instance="a",training_job="llama",kind="slow_stage",subject="3"}', values: 1x20}
      - {series: 'stream_svc_finding_active{instance="b",training_job="llama",kind="slow_stage",subject="3"}', values: 1x20}
      - {series: 'stream_svc_finding_active{training_job="llama",kind="slow_link",subject="dp-0"}', values: 1x20}
      - {series: 'stream_svc_finding_active{training_job="llama",kind="slow_link",subject="dp-1"}', values: 1x20}
      - {series: 'stream_svc_finding_active{training_job="llama",kind="uneven_load",subject="job"}', values: 1x20}
      - {series: 'stream_svc_finding_active{training_job="llama",kind="algorithm",subject="world"}', values: 1x20}
      - {series: 'stream_svc_job_lost_time_ratio{training_job="llama",kind="slow_stage"}', values: 0.2x20}
      - {series: 'stream_svc_job_lost_time_ratio{training_job="llama",kind="slow_link"}', values: 0.1x20}
      - {series: 'stream_svc_job_lost_time_ratio{training_job="llama",kind="uneven_load"}', values: 0.07x20}
      - {series: 'stream_svc_rank_info{training_job="llama",rank="0",training_node="node0",stage="0"}', values: 1x20}
      - {series: 'stream_svc_rank_info{training_job="llama",rank="6",training_node="node6",stage="3"}', values: 1x20}
      - {series: 'stream_svc_rank_info{training_job="llama",rank="7",training_node="node7",stage="3"}', values: 1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: StreamSvcSlowStage
        exp_alerts:
          - exp_labels: {severity: info, training_job: llama, stage: "3"}
            exp_annotations:
              summary: Stage 3 holds job llama back
              description: >-
                All ranks of pipeline stage 3, on node6, node7, take longer than the other stages.
                That costs job llama 20% of its step time. Move layers; draining a node will not help.
              runbook_url: docs/alerts.md#streamsvcslowstage
      - eval_time: 5m
        alertname: StreamSvcSlowLink
        exp_alerts:
          - exp_labels: {severity: warning, training_job: llama}
            exp_annotations:
              summary: The network slows job llama
              description: >-
                Collectives of job llama are slow even when no rank is late, in group dp-0, dp-1.
                That costs 10% of its step time. The status page lists the ranks and nodes.
              runbook_url: docs/alerts.md#streamsvcslowlink
      - eval_time: 15m
        alertname: StreamSvcUnevenLoad
        exp_alerts:
          - exp_labels: {severity: info, training_job: llama}
            exp_annotations:
              summary: The replicas of job llama have uneven work
              description: >-
                A different replica of job llama is late in each step. That costs 7% of its step time.
                No rank or node is at fault.
              runbook_url: docs/alerts.md#streamsvcunevenload
      - eval_time: 5m
        alertname: StreamSvcCollectiveAlgorithm
        exp_alerts:
          - exp_labels: {severity: info, training_job: llama}
            exp_annotations:
              summary: Job llama runs a doubtful collective algorithm
              description: >-
                HCCL's choice of algorithm in job llama is poor, or not the one asked for, in group world.
                The status page gives the reason, the ranks and the remedy.
              runbook_url: docs/alerts.md#streamsvccollectivealgorithm

  - name: kernel errors alert although their job has ended
    interval: 1m
    input_series:
      - {series: 'stream_svc_job_status{training_job="canary",status="finished"}', values: 1x9}
      - {series: 'stream_svc_finding_active{training_job="canary",kind="kernel_error",subject="add_custom"}', values: 1x9}
      - {series: 'stream_svc_finding_active{training_job="canary",kind="assemble_overlap",subject="softmax"}', values: 1x9}
      - {series: 'stream_svc_kernel_errors_total{training_job="canary",training_node="node0",kind="out_of_bounds"}', values: 3x9}
    alert_rule_test:
      - eval_time: 1m
        alertname: StreamSvcKernelErrors
        exp_alerts:
          - exp_labels: {severity: warning, training_job: canary}
            exp_annotations:
              summary: Kernel checks of job canary have found errors
              description: Job canary may compute wrong results. Errors were found in add_custom, softmax on node0.
              runbook_url: docs/alerts.md#streamsvckernelerrors

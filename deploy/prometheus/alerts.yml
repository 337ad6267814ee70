# Every threshold and delay of the alerts is in this file. It needs recording.yml, and Prometheus 2.42 or later.
# After a change, `python -m deploy.generate` brings the PrometheusRule up to date.
#
# An alert's labels are its identity, so whatever can change during an incident (cause, cost, culprits of
# a stall) is looked up for the text. `%q` quotes names, which come from users, for those look-ups.
groups:
  - name: stream-svc-jobs
    rules:
      - alert: StreamSvcJobStalled
        expr: |
          max by (training_job) (subject:stream_svc_finding_active:running{kind="stall"})
        # Longer than a checkpoint that the job does not declare, and shorter than the 10 minutes
        # after which PyTorch's NCCL watchdog ends the job, and the evidence with it.
        for: 8m
        keep_firing_for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.training_job }} has stalled"
          description: >-
            Job {{ $labels.training_job }} has stopped in a collective and loses all of its time.
            {{ with printf "rank:stream_svc_rank_stalled:max{training_job=%q}" $labels.training_job | query -}}
            It waits for {{ range $i, $each := sortByLabel "rank" . }}{{ if lt $i 8 }}{{ if $i }}; {{ end -}}
            rank {{ .Labels.rank }}{{ with .Labels.training_node }} on {{ . }}{{ end }}
            {{- with .Labels.device }}, device {{ . }}{{ end }}{{ end }}{{ end }}
            {{- if gt (len .) 8 }} ({{ len . }} ranks in all){{ end }}.
            {{- else -}}
            No rank is to blame: check the network, and that all ranks make the same calls.
            {{- end }}
          runbook_url: docs/alerts.md#streamsvcjobstalled

      - alert: StreamSvcJobCrashed
        # A crash is a fact, and needs no delay. The rank's series outlasts a quick restart.
        expr: |
          max by (training_job) (subject:stream_svc_finding_active:max{kind="crash"} or rank:stream_svc_rank_crashed:max)
        for: 0s
        keep_firing_for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.training_job }} has crashed"
          description: >-
            Job {{ $labels.training_job }} has crashed.
            {{ with printf "rank:stream_svc_rank_crashed:max{training_job=%q}" $labels.training_job | query -}}
            First to fail: {{ range $i, $each := sortByLabel "rank" . }}{{ if lt $i 8 }}{{ if $i }}; {{ end -}}
            rank {{ .Labels.rank }}{{ with .Labels.training_node }} on {{ . }}{{ end }}
            {{- with .Labels.device }}, device {{ . }}{{ end }}{{ end }}{{ end }}
            {{- if gt (len .) 8 }} ({{ len . }} ranks in all){{ end }}.
            {{- else -}}
            Most ranks failed alike: look at the program, its data and its settings.
            {{- end }}
          runbook_url: docs/alerts.md#streamsvcjobcrashed

      - alert: StreamSvcSlowRank
        # A rank that costs so little is not worth a restart. One of unknown cost may be.
        expr: |
          rank:stream_svc_rank_slow:running
          unless on (training_job, rank) rank:stream_svc_rank_lost_time_ratio:max < 0.02
        for: 2m
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} slows job {{ $labels.training_job }}"
          description: >-
            {{ $rank := printf "{training_job=%q,rank=%q}" $labels.training_job $labels.rank -}}
            Rank {{ $labels.rank }}{{ with $labels.training_node }} on {{ . }}{{ end }}
            {{- with $labels.device }}, device {{ . }},{{ end }} is slower than its peers.
            {{- with print "stream_svc_rank_slow_info" $rank | query }}
            Cause: {{ sortByLabel "cause" . | first | label "cause" }}.{{ end }}
            {{- with print "rank:stream_svc_rank_lost_time_ratio:max" $rank | query }}
            It costs job {{ $labels.training_job }} {{ first . | value | humanizePercentage }} of its step time.{{ end }}
            {{- $card := printf "card:stream_svc_card_health:max{training_node=%q,device=%q,reading=" $labels.training_node $labels.device }}
            {{- $others := printf "quantile(0.5, card:stream_svc_card_health:max{training_node=%q,device!=%q,reading=" $labels.training_node $labels.device }}
            {{- with print $card "'celsius'}" | query }}
            Temperature: {{ first . | value | printf "%.0f" }} °C
            {{- with print $others "'celsius'})" | query }}, against {{ first . | value | printf "%.0f" }} on the node's other cards{{ end }}.{{ end }}
            {{- with print $card "'megahertz'}" | query }}
            Clock: {{ first . | value | printf "%.0f" }} MHz
            {{- with print $others "'megahertz'})" | query }}, against {{ first . | value | printf "%.0f" }}{{ end }}.{{ end }}
            {{- with print $card "'error_code'} > 0" | query }}
            Error code: {{ first . | value | printf "%.0f" }}.{{ end }}
            {{- with print $card "'memory_errors'} > 0" | query }}
            Uncorrectable memory errors: {{ first . | value | printf "%.0f" }}.{{ end }}
            {{- with printf "card:stream_svc_card_incidents:max{training_node=%q,device=%q} > 1" $labels.training_node $labels.device | query }}
            The card has had {{ first . | value }} incidents in 30 days.{{ end }}
          runbook_url: docs/alerts.md#streamsvcslowrank

      - alert: StreamSvcRepeatOffender
        expr: |
          card:stream_svc_card_incidents:max >= 2
        for: 5m
        keep_firing_for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Device {{ $labels.device }} on {{ $labels.training_node }} has been a culprit again"
          description: >-
            Device {{ $labels.device }} on {{ $labels.training_node }} has caused {{ $value }} incidents in 30 days.
            `stream-svc history` has the jobs and the cost.
          runbook_url: docs/alerts.md#streamsvcrepeatoffender

      - alert: StreamSvcJobSlowdown
        expr: |
          max by (training_job) (subject:stream_svc_finding_active:running{kind="job_slowdown"})
        for: 10m
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.training_job }} has slowed as a whole"
          description: >-
            All ranks of job {{ $labels.training_job }} are slower than they were.
            {{- with printf "kind:stream_svc_job_lost_time_ratio:max{training_job=%q,kind='job_slowdown'}" $labels.training_job | query }}
            That costs {{ first . | value | humanizePercentage }} of its step time.{{ end }}
            The status page says which part of the step has grown.
          runbook_url: docs/alerts.md#streamsvcjobslowdown

      - alert: StreamSvcLowGoodput
        expr: |
          training_job:stream_svc_job_goodput_ratio:max < 0.7
          unless on (training_job) training_job:stream_svc_job_ended:min == 1
        # Every job begins low. This lets a start-up of a quarter of an hour pass.
        for: 60m
        keep_firing_for: 15m
        labels:
          severity: info
        annotations:
          summary: "Job {{ $labels.training_job }} trains for too little of its time"
          description: >-
            Job {{ $labels.training_job }} has trained for {{ $value | humanizePercentage }} of its time.
            {{- with printf "sort_desc(max by (kind) (stream_svc_job_lost_seconds_total{training_job=%q}) >= 1)" $labels.training_job | query }}
            Lost to{{ range $i, $each := . }}{{ if $i }},{{ end }} {{ .Labels.kind }}: {{ humanizeDuration .Value }}{{ end }}.{{ end }}
          runbook_url: docs/alerts.md#streamsvclowgoodput

      - alert: StreamSvcSlowLink
        # One bad port slows every group that crosses it, so the alert is the job's.
        expr: |
          max by (training_job) (subject:stream_svc_finding_active:running{kind="slow_link"})
        for: 5m
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The network slows job {{ $labels.training_job }}"
          description: >-
            {{ $found := printf "{training_job=%q,kind='slow_link'}" $labels.training_job -}}
            Collectives of job {{ $labels.training_job }} are slow even when no rank is late, in group
            {{- range $i, $each := print "subject:stream_svc_finding_active:max" $found | query | sortByLabel "subject" }}
            {{- if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.subject }}{{ end }}{{ end }}.
            {{- with print "kind:stream_svc_job_lost_time_ratio:max" $found | query }}
            That costs {{ first . | value | humanizePercentage }} of its step time.{{ end }}
            The status page lists the ranks and nodes.
          runbook_url: docs/alerts.md#streamsvcslowlink

      - alert: StreamSvcSlowStage
        expr: |
          max by (training_job, stage) (
            label_replace(subject:stream_svc_finding_active:running{kind="slow_stage"}, "stage", "$1", "subject", "(.*)")
          )
        for: 15m
        keep_firing_for: 15m
        labels:
          severity: info
        annotations:
          summary: "Stage {{ $labels.stage }} holds job {{ $labels.training_job }} back"
          description: >-
            {{ $ranks := printf "stream_svc_rank_info{training_job=%q,stage=%q,training_node!=''}" $labels.training_job $labels.stage -}}
            All ranks of pipeline stage {{ $labels.stage }}
            {{- with printf "group by (training_node) (%s)" $ranks | query }}, on
            {{- range $i, $each := sortByLabel "training_node" . }}{{ if lt $i 8 }} {{ .Labels.training_node }},{{ end }}{{ end }}
            {{- if gt (len .) 8 }} and more,{{ end }}{{ end }} take longer than the other stages.
            {{- with printf "kind:stream_svc_job_lost_time_ratio:max{training_job=%q,kind='slow_stage'}" $labels.training_job | query }}
            That costs job {{ $labels.training_job }} {{ first . | value | humanizePercentage }} of its step time.{{ end }}
            Move layers; draining a node will not help.
          runbook_url: docs/alerts.md#streamsvcslowstage

      - alert: StreamSvcUnevenLoad
        expr: |
          max by (training_job) (subject:stream_svc_finding_active:running{kind="uneven_load"})
        for: 15m
        keep_firing_for: 15m
        labels:
          severity: info
        annotations:
          summary: "The replicas of job {{ $labels.training_job }} have uneven work"
          description: >-
            A different replica of job {{ $labels.training_job }} is late in each step.
            {{- with printf "kind:stream_svc_job_lost_time_ratio:max{training_job=%q,kind='uneven_load'}" $labels.training_job | query }}
            That costs {{ first . | value | humanizePercentage }} of its step time.{{ end }}
            No rank or node is at fault.
          runbook_url: docs/alerts.md#streamsvcunevenload

      - alert: StreamSvcCollectiveAlgorithm
        expr: |
          max by (training_job) (subject:stream_svc_finding_active:running{kind="algorithm"})
        for: 5m
        keep_firing_for: 15m
        labels:
          severity: info
        annotations:
          summary: "Job {{ $labels.training_job }} runs a doubtful collective algorithm"
          description: >-
            HCCL's choice of algorithm in job {{ $labels.training_job }} is poor, or not the one asked for, in group
            {{- range $i, $each := printf "subject:stream_svc_finding_active:max{training_job=%q,kind='algorithm'}" $labels.training_job | query | sortByLabel "subject" }}
            {{- if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.subject }}{{ end }}{{ end }}.
            The status page gives the reason, the ranks and the remedy.
          runbook_url: docs/alerts.md#streamsvccollectivealgorithm

      - alert: StreamSvcKernelErrors
        # A check ends within seconds and the kernel stays wrong, so this one also holds for ended jobs.
        expr: |
          max by (training_job) (subject:stream_svc_finding_active:max{kind=~"kernel_error|assemble_overlap"})
        for: 1m
        keep_firing_for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Kernel checks of job {{ $labels.training_job }} have found errors"
          description: >-
            Job {{ $labels.training_job }} may compute wrong results. Errors were found in
            {{- range $i, $each := printf "group by (subject) (subject:stream_svc_finding_active:max{training_job=%q,kind=~'kernel_error|assemble_overlap'})" $labels.training_job | query | sortByLabel "subject" }}
            {{- if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.subject }}{{ end }}{{ end }}
            {{- with printf "group by (training_node) (stream_svc_kernel_errors_total{training_job=%q} > 0)" $labels.training_job | query }} on
            {{- range $i, $each := sortByLabel "training_node" . }}{{ if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.training_node }}{{ end }}{{ end }}{{ end }}.
          runbook_url: docs/alerts.md#streamsvckernelerrors

  - name: stream-svc-pipeline
    rules:
      - alert: StreamSvcSidecarSilent
        # A node that the job has left behind leaves no rank silent. A job whose every sidecar is gone
        # counts as ended, so there only the scrape of the sidecar can tell.
        expr: |
          max by (training_node) (
            training_node:stream_svc_node_up:max == 0
            unless on (training_job) training_job:stream_svc_job_ended:min == 1
            unless on (training_job) max by (training_job) (stream_svc_job_ranks{state="silent"}) == 0
          )
          or
          max by (training_node) (up{job="stream-svc-sidecar", training_node!=""}) == 0
          unless on (training_node) training_node:stream_svc_node_up:max == 1
        for: 3m
        keep_firing_for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The sidecar on {{ $labels.training_node }} is silent"
          description: >-
            Nothing is heard from the sidecar on {{ $labels.training_node }}, so the ranks there are not watched
            {{- with printf "training_node:stream_svc_node_up:max{training_node=%q} == 0" $labels.training_node | query }}, in job
            {{- range $i, $each := sortByLabel "training_job" . }}{{ if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.training_job }}{{ end }}{{ end }}{{ end }}.
            The training itself may be well.
          runbook_url: docs/alerts.md#streamsvcsidecarsilent

      - alert: StreamSvcDataLoss
        # A lost file or message counts once, however much it held, so any at all is too many.
        expr: |
          max by (training_job, training_node) (
            training_node:stream_svc_records_unused:ratio_rate5m > 0.01
            or reason:stream_svc_records_unused:rate5m{reason=~"missing_slice|file_lost|overload|unreadable"} > 0
            or training_node:stream_svc_messages_lost:rate5m > 0
            or stream_svc_inputs_unreadable > 0
          )
          unless on (training_job) training_job:stream_svc_job_ended:min == 1
        # Longer than the rates' range, so that one burst, as at the start of a capture, passes.
        for: 10m
        keep_firing_for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Data of job {{ $labels.training_job }} is being lost on {{ $labels.training_node }}"
          description: >-
            {{ $node := printf "{training_job=%q,training_node=%q} > 0" $labels.training_job $labels.training_node -}}
            Verdicts on the ranks of job {{ $labels.training_job }} on {{ $labels.training_node }} rest on partial data.
            {{- with print "training_node:stream_svc_records_unused:ratio_rate5m" $node | query }}
            {{ first . | value | humanizePercentage }} of records cannot be used:
            {{- range $i, $each := print "reason:stream_svc_records_unused:rate5m" $node | query | sortByLabel "reason" }}
            {{- if $i }},{{ end }} {{ .Labels.reason }}{{ end }}.{{ end }}
            {{- if print "training_node:stream_svc_messages_lost:rate5m" $node | query }}
            Summaries go missing on their way to the aggregator.{{ end }}
            {{- if print "stream_svc_inputs_unreadable" $node | query }}
            Files or sources cannot be read.{{ end }}
          runbook_url: docs/alerts.md#streamsvcdataloss

      - alert: StreamSvcAggregatorMissing
        # One of a pair is enough. `shard` is a label of the scrape target, where there are shards.
        expr: |
          max by (shard) (up{job="stream-svc-aggregator"}) == 0
          or on () absent(stream_svc_evaluation_duration_seconds)
        for: 3m
        keep_firing_for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No stream-svc aggregator answers{{ with $labels.shard }} for shard {{ . }}{{ end }}"
          description: >-
            Prometheus reaches no aggregator{{ with $labels.shard }} of shard {{ . }}{{ end }},
            so a slow rank or a stall on any of its nodes would go unnoticed.
          runbook_url: docs/alerts.md#streamsvcaggregatormissing

      - alert: StreamSvcBrokerUnreachable
        expr: |
          max by (shard) (stream_svc_connected) == 0
        for: 2m
        keep_firing_for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No stream-svc aggregator reaches the broker{{ with $labels.shard }} for shard {{ . }}{{ end }}"
          description: >-
            No aggregator{{ with $labels.shard }} of shard {{ . }}{{ end }} is connected to the MQTT broker,
            so a slow rank or a stall on any of its nodes would go unnoticed.
          runbook_url: docs/alerts.md#streamsvcbrokerunreachable

route:
  receiver: chat
  # The ranks of a slow node, or all sidecars behind a dead switch, make one notification.
  group_by: [alertname, training_job]
  group_wait: 1m
  group_interval: 5m
  repeat_interval: 4h
  routes:
    - matchers: [severity = critical]
      receiver: pager
      group_wait: 15s
      repeat_interval: 1h
    # It lasts for weeks.
    - matchers: [alertname = StreamSvcRepeatOffender]
      repeat_interval: 24h
    # The job's owner can mend these, and nobody else.
    - matchers: [severity = info]
      receiver: owners
      repeat_interval: 24h

inhibit_rules:
  # How slow a job was does not matter while it stands still.
  - source_matchers: [alertname = StreamSvcJobStalled]
    target_matchers:
      - alertname =~ "StreamSvc(SlowRank|JobSlowdown|LowGoodput|SlowLink|SlowStage|UnevenLoad|CollectiveAlgorithm|DataLoss)"
    equal: [training_job]
  # Without an aggregator or a broker, every node looks silent.
  - source_matchers: ['alertname =~ "StreamSvc(AggregatorMissing|BrokerUnreachable)"']
    target_matchers: ['alertname =~ "StreamSvc(SidecarSilent|DataLoss)"']
  - source_matchers: [alertname = StreamSvcSidecarSilent]
    target_matchers: [alertname = StreamSvcDataLoss]
    equal: [training_node]

# These send nothing until you add an integration to each, such as:
#   webhook_configs: [{url: "https://chat.example.com/hook"}]
receivers:
  - name: pager
  - name: chat
  - name: owners

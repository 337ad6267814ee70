# Sidecars that always run, started with `--listen :9848`. Leave out those that come and go with a job.
# Where the host is not the sidecar's node name, state that:
#
# - targets: ["node0:9848", "node1:9848"]
# - targets: ["10.0.0.7:9848"]
#   labels: {training_node: node2}
[]

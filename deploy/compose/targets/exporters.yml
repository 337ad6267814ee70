# npu-exporter or dcgm-exporter on each node. `training_node` is needed where the host has another name:
# - targets: ["10.0.0.11:8082"]
#   labels: {training_node: node1}
[]

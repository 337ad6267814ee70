# Each `aggregate` or `run`; both of a pair. With shards, give each its own entry and a label `shard`.
- targets: ["127.0.0.1:9847"]

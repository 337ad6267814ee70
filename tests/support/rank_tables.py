"""HCCL rank tables for tests."""

import json


def rank_table(cards, pods=None):
    """`cards` is the number in each server, and `pods` each server's super pod."""
    servers, rank = [], 0
    for index, count in enumerate(cards):
        devices = [
            {
                "device_id": str(card),
                "super_device_id": str(rank + card),
                "device_ip": f"10.1.{index}.{card}",
                "rank_id": str(rank + card),
            }
            for card in range(count)
        ]
        servers.append({"server_id": f"node{index}", "device": devices})
        rank += count
    table = {"status": "completed", "version": "1.0", "server_count": str(len(cards)), "server_list": servers}
    if pods:
        table["version"] = "1.2"
        table["super_pod_list"] = [
            {
                "super_pod_id": str(pod),
                "server_list": [
                    {"server_id": f"node{index}"} for index, own in enumerate(pods) if own == pod
                ],
            }
            for pod in sorted(set(pods))
        ]
    return json.dumps(table)

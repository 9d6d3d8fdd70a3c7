"""A Ray cluster of two nodes on loopback.

It prints its address, kills the second node when it reads a line, and ends with its input.
"""

import json
import os
import sys


def environment(folder):
    """For the cluster and its drivers. Each setting keeps Ray from reaching beyond this machine."""
    # Without this file Ray asks cloud metadata servers where it is, even with usage statistics
    # off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "ASCEND_"))
    }
    return {
        **inherited,
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Take 127.0.0.1 as the node's address, with no route look-up.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray and torch look up the name of 127.0.0.1. Ask no DNS server.
        "RES_OPTIONS": "attempts:0",
        "RAY_AUTH_MODE": "token",  # The head writes one into HOME.
        "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",  # As vLLM-Ascend's guide has it.
        "RAY_health_check_period_ms": "1000",
        "RAY_enable_worker_prestart": "0",
    }


def devices_held(address):
    """Each actor's node and the device that it would open, when the nodes' NPUs are asked for."""
    import ray

    from opperf_ml.measure.run.cluster import cluster_workers

    with cluster_workers(address, None) as workers:
        nodes = [worker.node for worker in workers]
        devices = [
            worker._actor.__ray_call__.remote(lambda actor: actor._worker.label)
            for worker in workers
        ]
        return sorted(zip(nodes, ray.get(devices), strict=True))


def main():
    from ray.cluster_utils import Cluster

    common = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
    head = {**common, "resources": {"NPU": 2}, "include_dashboard": False, "no_monitor": True}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        second = cluster.add_node(**common, resources={"NPU": 1})
        facts = {"address": cluster.address, "held": devices_held(cluster.address)}
        print(json.dumps(facts), flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()

"""A Ray cluster on this machine. Ray asks outside addresses about its host, so it may have no network but loopback."""

import os
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants


def keep_ray_at_home():
    """Before Ray is imported."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with only loopback, as `make test-ray` does"
    home = tempfile.mkdtemp(prefix="ray-")  # short, since sockets go there
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HF_HUB_CACHE=constants.HF_HUB_CACHE,
        HF_HUB_OFFLINE="1",
        HOME=home,
        RAY_TMPDIR=home,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
    )
    return Path(home)


@contextmanager
def cluster_of(nodes):
    """A head with no CPUs, and so many nodes of one each."""
    from ray.cluster_utils import Cluster

    prompt = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    cluster = Cluster(
        initialize_head=True, head_node_args=_node(0) | {"include_dashboard": False, "_system_config": prompt}
    )
    try:
        for _ in range(nodes):
            add_node(cluster)
        yield cluster
    finally:
        cluster.shutdown()


def add_node(cluster):
    return cluster.add_node(**_node(1))


def _node(cpus):
    return {"num_cpus": cpus, "node_ip_address": "127.0.0.1", "object_store_memory": 200_000_000}

"""Popular clients against SmolLM3-3B on loopback: `make test-clients`."""

import os
import subprocess
from pathlib import Path

from support.servers import in_process

PYTHON = Path(__file__).parents[2] / "build/clients/bin/python"


def test_each_client_makes_a_tool_round_trip():
    model = os.environ.get("FORERUN_CLIENTS_MODEL", "HuggingFaceTB/SmolLM3-3B")
    with in_process(model, "--full-stats", seconds=1800) as server:
        done = subprocess.run([PYTHON, Path(__file__).with_name("round_trips.py"), server.url, "tiny"])
        print(server.log())
        assert done.returncode == 0
        assert server.metric("forerun_refused_requests_total") == 0
        assert server.metric("forerun_accepted_tokens_total") > server.metric("forerun_generated_tokens_total") / 4

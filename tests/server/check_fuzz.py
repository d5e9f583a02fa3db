"""Schemathesis makes requests from the server's own OpenAPI document: `make test-fuzz`."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.servers import in_process


def test_no_request_gets_a_500(target, tmp_path):
    # With no model's name in them, its requests get past the first check.
    hooks = "import schemathesis\n@schemathesis.hook\ndef before_call(context, case, kwargs):\n"
    hooks += "    if isinstance(case.body, dict): case.body.pop('model', None)\n"
    (tmp_path / "hooks.py").write_text(hooks)
    flags = ["--drafter", "suffix+recycle", "--chat-template", "chatml-tools", "--threads", 1, "--max-queue", 16]
    with in_process(target, *flags) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"]
        command += ["--checks", "not_a_server_error", "--max-examples", "200", "--suppress-health-check", "all"]
        environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        print(*re.findall(r".*generated.*", result.stdout), server.metric("forerun_replies_total"), "replies")
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in server.log()
        assert server.metric("forerun_replies_total") > 50
        server.wait_until_idle()

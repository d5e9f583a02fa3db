"""Compares Forerun with transformers on published files: python tests/loader/check_files.py FOLDER"""

import json
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from transformers import AutoConfig

from forerun.loader.families import is_native

from support.oracles import assert_config_agrees, outcome, rendered_alike

counts = Counter()
for path in sorted(Path(sys.argv[1]).rglob("*")):
    if path.suffix == ".jinja":
        print(path)
        counts.update({"templates": 1, "conversations rendered": rendered_alike(path.read_text())})
    elif path.suffix == ".json" and isinstance(fields := json.loads(path.read_bytes()), dict) and is_native(fields):
        if outcome(lambda: AutoConfig.for_model(**json.loads(path.read_bytes()))) is None:  # noqa: B023
            print(path, "is refused by transformers")
            continue
        print(path)
        assert_config_agrees(fields)
        counts.update(["configs"])
print("The same as transformers:", ", ".join(f"{count} {what}" for what, count in counts.items()))

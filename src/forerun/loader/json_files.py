"""Reads the JSON among a model's files."""

import json
from pathlib import Path
from typing import Any

from forerun.errors import ModelError, one_line


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not readable JSON ({one_line(error)}); mend it or download it again") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object; mend it or download it again")
    return content

"""Turns the address of a model's web page into the model's name."""

import re
from urllib.parse import parse_qs, unquote

from forerun.errors import ModelError, OptionError

_ADDRESS = re.compile(r"(?P<scheme>\w+)://(?:www\.)?(?P<host>[^/?#]*)(?P<path>[^?#]*)\??(?P<query>[^#]*).*", re.DOTALL)
_HUB_PAGE = re.compile(
    r"(?!(?:datasets|spaces|collections)/)(?P<name>[\w.-]+/[\w.-]+(?::[^/]+)?|[\w.-]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<file>.+))?|/discussions.*)?"
)


def from_address(name: str, revision: str | None) -> tuple[str, str | None]:
    """The name and the revision. What is no address is returned as it is."""
    if not (address := _ADDRESS.fullmatch(name.strip())):
        return name, revision
    host, path = address["host"].lower(), address["path"].strip("/")
    if address["scheme"] == "hf":
        host, path = "hf.co", f"{address['host']}/{path}"
    if host in ("ollama.com", "registry.ollama.ai") and path:
        return f"ollama:{unquote(path).removeprefix('library/').removesuffix('/tags')}", revision
    if host not in ("huggingface.co", "hf.co") or not (page := _HUB_PAGE.fullmatch(path)):
        raise ModelError(
            f"{name} is not a model's page on the Hugging Face Hub or Ollama's site; "
            "give OWNER/MODEL, or download the model and give its path"
        )
    file = unquote(page["file"] or "") or parse_qs(address["query"]).get("show_file_info", [""])[0]
    if file.lower().endswith(".gguf"):
        file = f":{file}"
    elif "/" in file or (file and "/tree/" in path):
        raise ModelError(f"{name} is within a folder of {page['name']}; name a GGUF file, or the whole model")
    else:  # any other file at the top stands for the checkpoint that it is part of
        file = ""
    own = None if page["revision"] in (None, "main") else unquote(page["revision"])
    if own and revision not in (None, own):
        raise OptionError(f"{name} names the revision {own}, and revision is {revision}; give one")
    return page["name"] + file, own or revision

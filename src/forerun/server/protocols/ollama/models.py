"""The served model, as Ollama describes one."""

import hashlib
from datetime import UTC, datetime

from forerun.replies.dialect import reasoning_form_of
from forerun.server.reply import Fields
from forerun.server.served_model import ServedModel
from forerun.text.templates import template_source

API_VERSION = "0.12.11"  # the release of Ollama whose fields these routes have. Clients decide by it what to send


def listing(served: ServedModel) -> Fields:
    target = served.session.target
    model = {
        "modified_at": _modified(served),
        "size": int(served.session.target.spec.parameters * target.weight_format.bytes_per_weight),
        "digest": hashlib.sha256(ascii(served.checkpoint.stamp() or served.name).encode()).hexdigest(),
        "details": _details(served),
        "context_length": served.session.max_length,
    }
    return {"models": [{"name": name, "model": name, **model} for name in served.names]}


def show(served: ServedModel) -> Fields:
    details = _details(served)
    family, thinks = details["family"], reasoning_form_of(served.checkpoint) is not None
    return {
        "modified_at": _modified(served),
        "template": template_source(served.checkpoint),
        "details": details,
        "model_info": {
            "general.architecture": family,
            "general.basename": served.checkpoint.original_name,
            "general.parameter_count": served.session.target.spec.parameters,
            f"{family}.context_length": served.session.max_length,
        },
        "capabilities": ["completion", *(["tools"] if served.takes_tools else []), *(["thinking"] if thinks else [])],
    }


def _modified(served: ServedModel) -> str:
    """As its files were when they were opened. They may have been moved since."""
    times = (datetime.fromtimestamp(file.modified, UTC) for file in served.checkpoint.stored_files)
    return max(times, default=served.started).isoformat()


def _details(served: ServedModel) -> Fields:
    target, family = served.session.target, str(served.checkpoint.config.get("model_type", "unknown"))
    return {
        "parent_model": "",
        "format": "gguf" if served.checkpoint.is_gguf else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": f"{served.session.target.spec.parameters / 1e9:.3g}B",
        "quantization_level": str(target.weight_format).upper(),
    }

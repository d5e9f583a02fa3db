"""Models, as Ollama describes them."""

import json
from datetime import UTC, datetime, timedelta

from forerun.server.catalog import Catalog, ModelCard
from forerun.server.protocols.ollama.requests import ShowRequest
from forerun.server.reply import Fields

API_VERSION = "0.12.11"  # the release of Ollama whose fields these routes have. Clients decide by it what to send
_FOR_EVER = 200 * 365 * 86400  # seconds
_PARAMETER_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
_TAKES_SUFFIX = "{# .Suffix #}"  # a comment in Jinja. Continue sends a suffix only if the template has that word


def listing(catalog: Catalog) -> Fields:
    return {"models": [_entry(*one) for one in catalog.cards().items()]}


def running(catalog: Catalog) -> Fields:
    now, models = datetime.now(UTC), []
    for one in catalog.loaded():
        expiry = now + timedelta(seconds=min(one.seconds_left, _FOR_EVER))
        own = {"size": one.memory, "size_vram": one.memory * one.is_on_gpu, "expires_at": expiry.isoformat()}
        models.append(_entry(one.name, one.card) | own)
    return {"models": models}


def show(catalog: Catalog, request: ShowRequest) -> Fields:
    (_, card), details = catalog.card(request.model), catalog.details(request.model)
    lines = (
        f"{_PARAMETER_NAMES.get(name, name)} {json.dumps(one, ensure_ascii=False)}"
        for name, value in details.sampling.items()
        for one in (value if isinstance(value, list | tuple) else [value])
    )
    return {
        "modified_at": _modified(card),
        "template": details.template + _TAKES_SUFFIX * ("insert" in details.capabilities),
        "system": details.system or "",
        "parameters": "\n".join(lines),
        "details": _details(card),
        "model_info": {
            "general.architecture": card.family,
            "general.basename": card.original_name,
            "general.parameter_count": card.parameters,
            f"{card.family}.context_length": card.max_length,
            f"{card.family}.embedding_length": card.hidden,
        },
        "capabilities": details.capabilities,
    }


def _entry(name: str, card: ModelCard) -> Fields:
    own = {"modified_at": _modified(card), "size": card.size, "digest": card.digest, "details": _details(card)}
    return {"name": name, "model": name, **own, "context_length": card.max_length}


def _modified(card: ModelCard) -> str:
    return datetime.fromtimestamp(card.modified, UTC).isoformat()


def _details(card: ModelCard) -> Fields:
    is_large = card.parameters >= 1e9
    return {
        "parent_model": "",
        "format": card.file_format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{card.parameters / 1e9:.1f}B" if is_large else f"{card.parameters / 1e6:.1f}M",
        "quantization_level": card.weight_format.upper(),
    }

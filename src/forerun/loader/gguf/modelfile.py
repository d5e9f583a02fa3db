"""What a model in Ollama's store has beside its GGUF file: the SYSTEM, MESSAGE and PARAMETER lines of its Modelfile."""

import json
from typing import Any

from forerun.errors import ModelError, OptionError, check_integer, one_line
from forerun.loader.checkpoint import Preset
from forerun.loader.gguf.ollama_store import text_layers
from forerun.sampling import SamplingParams
from forerun.utils.log import notice_once

_OLLAMAS_OWN = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0, "repeat_penalty": 1.1, "repeat_last_n": 64}
_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "repeat_last_n", "presence_penalty", "frequency_penalty")
_NAMES = {name: name for name in (*_SAME_NAMES, "seed", "stop")}
_NAMES |= {"repeat_penalty": "repetition_penalty", "num_predict": "max_tokens"}
_UNSET: dict[str, tuple[Any, ...]] = {"seed": (-1,), "num_predict": (-1, -2, 0), "num_ctx": (0,), "stop": ([],)}


def read_modelfile(name: str) -> Preset:
    layers = text_layers(name, ("system", "params", "messages"))
    try:
        given: dict[str, Any] = _OLLAMAS_OWN | (json.loads(layers.get("params", "{}")) or {})
        given = {key: value for key, value in given.items() if value not in (None, *_UNSET.get(key, ()))}
        context = check_integer("num_ctx", given.pop("num_ctx"), 2) if "num_ctx" in given else None
        if given.get("top_p") == 0:  # which leaves only the likeliest token
            given |= {"top_p": 1, "top_k": 1}
        given["repeat_penalty"] = given.get("repeat_penalty") or 1
        sampling = {ours: given.pop(theirs) for theirs, ours in _NAMES.items() if theirs in given}
        SamplingParams(**sampling)
        turns = json.loads(layers.get("messages", "[]")) or ()
        messages = [{"role": one["role"], "content": one["content"]} for one in turns]
    except (OptionError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"the Modelfile of Ollama's {name} cannot be used: {one_line(error)}") from error
    if given:
        notice_once(f"the Modelfile of {name} sets {', '.join(given)}, which Forerun does not apply")
    return Preset(layers.get("system"), sampling, messages=messages, max_length=context)

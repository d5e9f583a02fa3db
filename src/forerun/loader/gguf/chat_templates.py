"""Chat templates for Ollama's files that have none. Ollama formats those chats in Go."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.ollama_store import ChatFormat

_FOLDER = Path(__file__).with_name("templates")
_LAYERS_OF_SMALL_QWEN = 24  # Qwen3.5's 0.8B and 2B think only when they are asked to
_OF_MINISTRAL = ("rope.scaling_beta", "attention.temperature_scale")


def own_template(keys: Keys, added: Container[str], ends: Container[str], chats: ChatFormat) -> str | None:
    """From the architecture's keys, the spellings of the added and the end tokens, and Ollama's own settings."""
    renderer, is_chatml = chats.renderer, "<|im_start|>" in chats.template  # as many fine-tunes of any family are
    match keys.prefix.removesuffix("."):
        case "gemma2" | "gemma3" if "<|start_header_id|>" not in added and not is_chatml:
            return _template("gemma", takes_system=keys.prefix == "gemma3.")
        case "gemma4":  # E2B and E4B have per-layer embeddings
            is_large = not keys.peek("embedding_length_per_layer_input")
            is_large = {"gemma4-small": False, "gemma4-large": True}.get(renderer, is_large)
            return _template("gemma4", closes_thought=is_large)
        case "qwen3vl" | "qwen3vlmoe":
            return _template("qwen3", starts_thought=renderer == "qwen3-vl-thinking")
        case "qwen35" | "qwen35moe":
            is_small = keys.peek("block_count") - keys.peek("nextn_predict_layers") == _LAYERS_OF_SMALL_QWEN
            return _template(*(["qwen3.8"] if renderer == "qwen3.8" else []), "qwen3.5", usually_thinks=not is_small)
        case "lfm2" | "lfm2moe":
            return _template("lfm2")
        case "gptoss" | "gpt-oss":
            return _template("gpt-oss")
        case "mistral3" if is_chatml:
            pass
        case "mistral3" if "[THINK]" in added or any(key in keys for key in _OF_MINISTRAL):
            return _template("ministral3")
        case "mistral3":
            return _template("mistral-small", marks_ids="[CALL_ID]" in added)
        case "glm4moelite":
            return _template("glm4.7")
        case "deepseek2" if "[gMASK]" in added:
            return _template("glm4.7")
        case "deepseek2" if "<\uff5cAssistant\uff5c>" in added:
            return _template("deepseek3.1")
    return _by_markers(added, ends, chats.template)


def _by_markers(added: Container[str], ends: Container[str], go_template: str) -> str | None:
    """For the architectures that many makers use. A base model has the same tokens, but does not end with a turn's."""
    if "[INST]" in go_template:
        return _template("inst", marks_system="<<SYS>>" in go_template)
    if "<|im_end|>" in go_template or ("<|im_end|>" in ends and "<|eot_id|>" not in go_template):
        if "<tool_call>" in added:
            return _template("qwen3")
        is_phi4 = "<|im_sep|>" in added
        return _template("chatml", separator="<|im_sep|>" if is_phi4 else "\n", line_end="" if is_phi4 else "\n")
    if "<|eot_id|>" in go_template or "<|eot_id|>" in ends:
        return _template("llama3", has_dates="<|python_tag|>" in added)
    if "<|end|>" in added and "<|assistant|>" in added:
        return _template("phi3", line_end="" if "<|tool_call|>" in added else "\n")
    return None


def _template(*names: str, **variables: Any) -> str:
    settings = "".join(f"{{%- set {name} = {json.dumps(value)} -%}}\n" for name, value in variables.items())
    return settings + "".join((_FOLDER / f"{name}.jinja").read_text(encoding="utf-8") for name in names)

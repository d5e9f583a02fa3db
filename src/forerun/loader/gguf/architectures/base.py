"""The keys that most architectures share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from forerun.loader.gguf.metadata import Keys
from forerun.loader.gguf.tensors import GgufTensors

Fields = dict[str, Any]

_MOST_LAYERS = 1024  # in a file that may have only the last of them
# The embedding's rows give the first. Converters wrote the others for architectures in which they mean nothing.
_UNUSED = ("vocab_size", "tensor_data_layout", "use_parallel_residual")
_IDLE = {"attention.causal": True} | dict.fromkeys(
    ("pooling_type", "expert_count", "expert_used_count", "expert_shared_feed_forward_length", "nextn_predict_layers"),
    0,
)


class Architecture(NamedTuple):
    model_type: str
    config: Callable[[Keys, GgufTensors], Fields]
    interleaves_rope: bool = False  # the converter has reordered the rows of the queries and the keys


def sizes_config(keys: Keys, tensors: GgufTensors, modules: int = 0) -> Fields:
    """The last blocks may be modules for multi-token prediction."""
    keys.ignore(*_UNUSED)
    for key, idle in _IDLE.items():
        keys.expect(key, idle)
    if not 0 <= modules < min(layers := keys.count("block_count"), len(tensors)):
        raise keys.invalid("nextn_predict_layers", "the file has fewer blocks than that")
    if layers > (_MOST_LAYERS if modules else len(tensors)):
        raise keys.invalid("block_count", "the file has fewer tensors than that")
    return {
        "vocab_size": tensors.info("token_embd.weight").shape[0],
        "num_hidden_layers": layers - modules,
        "num_nextn_predict_layers": modules,
        "hidden_size": keys.count("embedding_length"),
        "num_attention_heads": keys.count("attention.head_count"),
        "max_position_embeddings": keys.count("context_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def plain_config(
    keys: Keys, tensors: GgufTensors, theta: float = 10_000.0, eps: float | None = None, modules: int = 0
) -> Fields:
    fields = sizes_config(keys, tensors, modules)
    head_dim = keys.count("attention.key_length", max(fields["hidden_size"] // fields["num_attention_heads"], 1))
    if head_dim > max(max(tensors.info(name).shape, default=0) for name in tensors):
        raise keys.invalid("attention.key_length", f"no head of {head_dim} fits in its tensors")
    keys.expect("attention.value_length", head_dim)
    keys.expect("rope.dimension_count", head_dim)
    return fields | {
        "intermediate_size": keys.count("feed_forward_length"),
        "num_key_value_heads": keys.count("attention.head_count_kv", fields["num_attention_heads"]),
        "head_dim": head_dim,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float, *([] if eps is None else [eps])),
        "rope_parameters": _rope(keys, tensors, theta),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def _rope(keys: Keys, tensors: GgufTensors, theta: float) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, theta)}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1
    trained = {"original_max_position_embeddings": keys.get("rope.scaling.original_context_length", int, None)}
    trained = trained if all(trained.values()) else {}
    keys.ignore("rope.scaling.finetuned")
    keys.expect("rope.scaling.attn_factor", 1)
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling
        rope["divisors"] = tensors.numbers("rope_freqs.weight")
    if "rope_factors_long.weight" in tensors:
        rope |= {f"{name}_factor": tensors.numbers(f"rope_factors_{name}.weight") for name in ("long", "short")}
        scale = keys.get("rope.scaling.attn_factor", float, None)
        return rope | trained | {"rope_type": "longrope", "attention_factor": scale}
    if kind == "yarn":
        keys.expect("rope.scaling.yarn_ext_factor", 1)
        rope |= {name: keys.get(f"rope.scaling.yarn_{name}", float, None) for name in ("beta_fast", "beta_slow")}
        rope["attention_factor"] = keys.get("rope.scaling.yarn_attn_factor", float, None)
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, True)
        return rope | trained | {"rope_type": "yarn", "factor": factor}
    if kind not in ("linear", "none"):
        raise keys.invalid("rope.scaling.type", "Forerun does not implement that")
    return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope


def experts_config(keys: Keys) -> Fields:
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
    }


def yarn_weights(weight: float) -> Fields:
    """The converter keeps only the second. Every published model has them equal."""
    return {"mscale": weight, "mscale_all_dim": weight}


def turned_share(keys: Keys, head_dim: int) -> float:
    if (turned := keys.count("rope.dimension_count", head_dim)) > head_dim:
        raise keys.invalid("rope.dimension_count", "a head is narrower than that")
    return min((turned + 0.5) / head_dim, 1.0)  # the product is rounded down

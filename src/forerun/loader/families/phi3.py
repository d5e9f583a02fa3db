from forerun.loader.families.base import SILU, Family, Fields, plain_spec, with_names, with_one_window
from forerun.loader.families.config import Config
from forerun.loader.spec import DecoderSpec

_PHI3 = (
    SILU
    | {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "sliding_window": None}
)


def _derive(config: Config, fields: Fields) -> None:
    rope = {"partial_rotary_factor": 1.0} | config.rope_parameters
    trained = config.original_max_position_embeddings
    if rope["rope_type"] in ("su", "yarn"):  # older names
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": trained}
    config.replace(rope_parameters=rope)


def _phi3(config: Config, length: int) -> DecoderSpec:
    spec = plain_spec(config, length, turned_share=config.rope_parameters.get("partial_rotary_factor", 1.0))
    return with_names(with_one_window(spec, config), qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))


FAMILIES = {"phi3": Family(_phi3, _PHI3, _derive)}

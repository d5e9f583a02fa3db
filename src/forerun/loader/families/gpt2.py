import dataclasses

from forerun.loader.families.base import OF_ANY_CONFIG, Family, Fields, read_activation
from forerun.loader.families.config import Config, model_spec
from forerun.loader.spec import DecoderSpec, LayerSpec, TensorNames

_GPT2 = (
    OF_ANY_CONFIG
    | {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None}
    | {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
)
_GPT2_NAMES = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions", "num_hidden_layers": "n_layer"}


def _derive(config: Config, fields: Fields) -> None:
    config.replace(**{usual: getattr(config, own) for usual, own in _GPT2_NAMES.items()})


def _gpt2(config: Config, length: int) -> DecoderSpec:
    head_dim = config.n_embd // config.n_head
    scale, shrinks = head_dim**-0.5 if config.scale_attn_weights else 1.0, config.scale_attn_by_inverse_layer_idx
    names = TensorNames(
        roots=("transformer.", ""),
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        layer="h.{}.",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        transposed=True,
    )
    return DecoderSpec(
        **dataclasses.asdict(model_spec(config.model_type, config)),
        names=names,
        each_layer=tuple(LayerSpec(None, scale / (1 + layer * shrinks)) for layer in range(config.n_layer)),
        intermediate=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        norm_eps=config.layer_norm_epsilon,
        activation=read_activation(config, "activation_function"),
        tied_embeddings=config.tie_word_embeddings,
        gated=False,
        layer_norms=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


FAMILIES = {"gpt2": Family(_gpt2, _GPT2, _derive, aliases=_GPT2_NAMES | {"num_attention_heads": "n_head"})}

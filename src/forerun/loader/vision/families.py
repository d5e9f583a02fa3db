"""Each family's tower, from its config.json and its processor's settings, with transformers' defaults."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forerun.loader.families.base import Fields, read_activation
from forerun.loader.families.config import Config, check_counts
from forerun.loader.spec import Unsupported
from forerun.loader.vision.spec import MOST_WHOLE_ROWS, VisionSpec
from forerun.ops import ImageAttention
from forerun.vision.processors import Gemma3Processor, Gemma4Processor, Idefics3Processor, QwenProcessor

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_HALVES = (0.5, 0.5, 0.5)
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MOST_SIDE = 8192  # pixels that a processor may ask for

_ENCODER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP = _ENCODER | {"image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_IDEFICS3 = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_QWEN = (
    {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "hidden_act": "gelu_pytorch_tanh"}
    | {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304}
    | {"deepstack_visual_indexes": [8, 16, 24], "rope_parameters": None}
)
_UNIFIED = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_GEMMA4 = (
    _ENCODER
    | _UNIFIED
    | {"num_hidden_layers": 16, "num_key_value_heads": 12, "head_dim": 64, "position_embedding_size": 10240}
    | {"hidden_activation": "gelu_pytorch_tanh", "rope_parameters": None}
    | {"use_clipped_linears": False, "standardize": False}
)


def has_tower(fields: Fields) -> bool:
    return fields.get("model_type") in tuple(_TOWERS) and isinstance(fields.get("vision_config"), dict)


def vision_spec(fields: Fields, settings: Fields, outputs: int) -> VisionSpec:
    """`settings` are the image processor's. Raises `Unsupported` for what the encoder lacks."""
    settings = {name: value for name, value in settings.items() if value is not None}
    for name, usual in {"do_resize": True, "do_pan_and_scan": False}.items():
        if settings.get(name, usual) != usual:
            raise Unsupported(f"Forerun does not implement the processor's {name}={settings[name]!r}")
    read, defaults = _TOWERS[family := fields["model_type"]]
    spec = read(Config(family, fields["vision_config"], defaults), fields, settings, outputs)
    check_counts(spec, "patch", "merge", "hidden", "table_side", "frames")
    if spec.layers:
        check_counts(spec, "intermediate", "heads", "kv_heads", "head_dim")
        if spec.heads % spec.kv_heads or (spec.rope_theta and spec.head_dim % 4):
            raise ValueError(f"it cannot have {spec.heads} heads of {spec.head_dim} for {spec.kv_heads} key heads")
    if not all(type(layer) is int and 0 <= layer < spec.layers for layer in spec.deepstack):
        raise ValueError(f"it has {spec.layers} layers, and deepstack_visual_indexes={list(spec.deepstack)}")
    layout = spec.processor.layout((1, 1), None)
    if min(*layout.grid, *layout.sizes[0]) < 1 or max(map(max, layout.sizes)) > _MOST_SIDE:
        raise ValueError(f"its processor would resize a square picture to {layout.sizes[-1]}")
    if spec.attention and math.prod(layout.grid) > MOST_WHOLE_ROWS:
        raise Unsupported(f"Forerun does not implement more than {MOST_WHOLE_ROWS} tokens for a picture")
    return spec


def _pixels(
    settings: Fields, resample: int, mean: Any = _HALVES, std: Any = _HALVES, normalizes: bool = True
) -> Fields:
    """The fields of any `Processor`."""

    def channels(name: str, usual: Any, idle: float) -> tuple[float, ...]:
        values = settings.get(name, usual) if settings.get("do_normalize", normalizes) else idle
        red, green, blue = map(float, [values] * 3 if isinstance(values, int | float) else values)
        return red, green, blue

    if (resample := settings.get("resample", resample)) not in range(6) or not all(
        std := channels("image_std", std, 1)
    ):
        raise ValueError(f"its processor has resample={resample!r} and image_std={std!r}")
    rescale = float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1.0
    return {"resample": resample, "rescale": rescale, "mean": channels("image_mean", mean, 0), "std": std}


def _siglip(config: Config, outputs: int, tile: int, merge: int) -> Fields:
    if tile != config.image_size:
        raise Unsupported(f"Forerun does not implement tiles of {tile} for a tower that takes {config.image_size}")
    if (side := config.image_size // config.patch_size) % merge:
        raise ValueError(f"its {side} patches along a side cannot be joined {merge} at a time")
    return {
        "patch": config.patch_size,
        "merge": merge,
        "hidden": config.hidden_size,
        "outputs": outputs,
        "norm_eps": config.layer_norm_eps,
        "positions": "fixed",
        "table_side": side,
        **_layers(config, config.num_hidden_layers, config.num_attention_heads),
    }


def _layers(config: Config, layers: int, heads: int, activation: str = "hidden_act") -> Fields:
    return {
        "layers": layers,
        "intermediate": config.intermediate_size,
        "heads": heads,
        "kv_heads": heads,
        "head_dim": config.hidden_size // heads,
        "activation": read_activation(config, activation),
    }


def _rope_theta(config: Config, usual: float) -> float:
    parameters = config.rope_parameters or {}
    if (kind := parameters.get("rope_type", "axial")) not in ("axial", "default"):
        raise Unsupported(f"Forerun does not implement rope_type={kind!r} in a tower")
    return float(parameters.get("rope_theta", usual))


def _idefics3(config: Config, fields: Fields, settings: Fields, outputs: int) -> VisionSpec:
    tile = int(settings.get("max_image_size", {"longest_edge": 364})["longest_edge"])
    tower = _siglip(config, outputs, tile, int(fields.get("scale_factor", 2)))
    processor = Idefics3Processor(
        **_pixels(settings, _LANCZOS),
        longest_edge=min(int(settings.get("size", {"longest_edge": 1456})["longest_edge"]), 4096),
        tile=tile,
        tile_tokens=tower["table_side"] // tower["merge"],
        splits=bool(settings.get("do_image_splitting", True)),
    )
    return VisionSpec(processor=processor, projector="idefics3", **tower)


def _gemma3(config: Config, fields: Fields, settings: Fields, outputs: int) -> VisionSpec:
    size, tokens = (
        settings.get("size", {"height": 224, "width": 224}),
        math.isqrt(fields.get("mm_tokens_per_image", 256)),
    )
    tile = size["height"] if size["height"] == size["width"] else size
    tower = _siglip(config, outputs, tile, config.image_size // config.patch_size // tokens)
    processor = Gemma3Processor(
        **_pixels(settings, _BILINEAR), tile=tile, tile_tokens=tower["table_side"] // tower["merge"]
    )
    return VisionSpec(processor=processor, projector="gemma3", attention=ImageAttention.WHOLE_IN_ALL_LAYERS, **tower)


def _qwen(config: Config, fields: Fields, settings: Fields, outputs: int) -> VisionSpec:
    size = settings.get("size", {})
    processor = QwenProcessor(
        **_pixels(settings, _BICUBIC, _CLIP_MEAN, _CLIP_STD),
        side=config.patch_size * config.spatial_merge_size,
        min_pixels=int(settings.get("min_pixels", size.get("shortest_edge", size.get("min_pixels", 56 * 56)))),
        max_pixels=int(settings.get("max_pixels", size.get("longest_edge", size.get("max_pixels", 28 * 28 * 1280)))),
    )
    return VisionSpec(
        processor=processor,
        projector="qwen3vl_merger",
        patch=config.patch_size,
        merge=config.spatial_merge_size,
        hidden=config.hidden_size,
        outputs=outputs,
        norm_eps=1e-6,
        positions="interpolated",
        table_side=math.isqrt(config.num_position_embeddings),
        frames=config.temporal_patch_size,
        rope_theta=_rope_theta(config, 1e4),
        deepstack=tuple(sorted(config.deepstack_visual_indexes)) if "_vl" in config.model_type else (),
        has_mrope=True,
        **_layers(config, config.depth, config.num_heads),
    )


def _of_gemma4(config: Config, fields: Fields, settings: Fields, usual: str | None) -> Fields:
    """With a tower or without. The global layers stay causal, as in llama.cpp and in transformers' static cache."""
    whole = ImageAttention.WHOLE_IN_WINDOWS
    text, side = fields.get("text_config") or {}, config.patch_size * config.pooling_kernel_size
    pixels = _pixels(settings, _BICUBIC, 0, 1, normalizes=False)
    return {
        "processor": Gemma4Processor(**pixels, side=side, tokens=int(settings.get("max_soft_tokens", 280))),
        "norm_eps": config.rms_norm_eps,
        "positions": "axes",
        "attention": whole if text.get("use_bidirectional_attention", usual) == "vision" else ImageAttention.CAUSAL,
        "pad_token": int(text.get("pad_token_id") or 0),
    }


def _gemma4(config: Config, fields: Fields, settings: Fields, outputs: int) -> VisionSpec:
    common = _of_gemma4(config, fields, settings, None)
    own = common.pop("processor")  # the tower goes on to take its values from 0..1 to -1..1
    mean = tuple(mean + std / 2 for mean, std in zip(own.mean, own.std, strict=True))
    layers = _layers(config, config.num_hidden_layers, config.num_attention_heads, "hidden_activation")
    return VisionSpec(
        processor=replace(own, mean=mean, std=tuple(std / 2 for std in own.std)),
        projector="gemma4v",
        patch=config.patch_size,
        merge=config.pooling_kernel_size,
        hidden=config.hidden_size,
        outputs=outputs,
        table_side=config.position_embedding_size,
        rope_theta=_rope_theta(config, 100),
        has_gemma_layers=True,
        clamps=config.use_clipped_linears,
        standardizes=config.standardize,
        **common,
        **layers | {"kv_heads": config.num_key_value_heads, "head_dim": config.head_dim},
    )


def _gemma4_unified(config: Config, fields: Fields, settings: Fields, outputs: int) -> VisionSpec:
    return VisionSpec(
        projector="gemma4uv",
        patch=config.patch_size * config.pooling_kernel_size,
        merge=1,
        hidden=config.mm_embed_dim,
        outputs=outputs,
        table_side=config.mm_posemb_size,
        patch_norms=True,
        **_of_gemma4(config, fields, settings, "vision"),
    )


_TOWERS: dict[str, tuple[Callable[[Config, Fields, Fields, int], VisionSpec], Fields]] = {
    "idefics3": (_idefics3, _IDEFICS3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), (_qwen, _QWEN)),
    "gemma3": (_gemma3, _SIGLIP),
    "gemma4": (_gemma4, _GEMMA4),
    "gemma4_unified": (_gemma4_unified, _UNIFIED | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}),
}

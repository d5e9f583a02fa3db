"""Tiny random models that see, pictures for them, and transformers' answers."""

import base64
import copy
import functools
import io
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import PIL.Image
import pytest
import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from forerun import LLM, SamplingParams

from support import families, heads, originals, tiny, vocabularies
from support.families import CASES
from support.oracles import IS_OLDEST

_scratch = tempfile.TemporaryDirectory()


def _template(picture, text="{{ part.text }}"):
    parts = "{% for part in message.content %}{% if part.type == 'image' %}" + picture + "{% else %}" + text
    return tiny.TEMPLATE.replace(
        "{{ message.content }}",
        "{% if message.content is string %}{{ message.content }}{% else %}"
        + parts
        + "{% endif %}{% endfor %}{% endif %}",
    )


class Family(NamedTuple):
    model_type: str
    text: dict
    tower: dict
    processor: str  # the start of the names of transformers' classes
    settings: dict
    tokens: dict  # by the name that a config or a processor has for it
    template: str
    more: dict = {}  # noqa: RUF012


_LAYERS = {"hidden_size": 40, "intermediate_size": 53, "num_hidden_layers": 2, "num_attention_heads": 2}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN = Family(
    "qwen3_vl",
    {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 2]}},
    {"hidden_size": 40, "intermediate_size": 53, "depth": 3, "num_heads": 2, "patch_size": 4}
    | {"num_position_embeddings": 36, "out_hidden_size": 78, "deepstack_visual_indexes": [0, 1, 2]},
    "Qwen2VL",
    {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 5000}}
    | {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.25, 0.3]},
    {"image": "<|image_pad|>", "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"},
    _template("<|vision_start|><|image_pad|><|vision_end|>"),
)
_QWEN3_5 = _QWEN._replace(tower={k: v for k, v in _QWEN.tower.items() if not k.startswith("deepstack")})
_MROPE = {
    "rope_parameters": CASES["qwen3_5_text"]["rope_parameters"] | {"rope_theta": 100.0, "mrope_section": [2, 2, 1]}
}
_GEMMA4 = Family(
    "gemma4",
    CASES["gemma4_text"] | {"pad_token_id": 3},
    _LAYERS | {"num_key_value_heads": 1, "head_dim": 12, "patch_size": 4, "position_embedding_size": 256},
    "Gemma4",
    {"patch_size": 4, "max_soft_tokens": 70},
    {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"},
    _template("<|image|>", "{{ part.text | trim }}"),
)
FAMILIES = {
    "qwen3_5": _QWEN3_5._replace(model_type="qwen3_5", text=CASES["qwen3_5_text"] | _MROPE),
    "idefics3": Family(
        "idefics3",
        {},
        _LAYERS | {"image_size": 32, "patch_size": 4},
        "Idefics3",
        {"size": {"longest_edge": 80}, "max_image_size": {"longest_edge": 32}},
        {"image": "<image>", "fake_image": "<fake_token_around_image>", "global": "<global-img>"}
        | {f"row_{y}_{x}": f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)},
        _template("<image>"),
        {"scale_factor": 4},
    ),
    "qwen3_5_moe": _QWEN3_5._replace(model_type="qwen3_5_moe", text=CASES["qwen3_5_moe_text"] | _MROPE),
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN._replace(model_type="qwen3_vl_moe", text=_QWEN.text | families.EXPERTS),
    "gemma3": Family(
        "gemma3",
        families.MIXED | {"query_pre_attn_scalar": 18},
        _LAYERS | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        "Gemma3",
        {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        _template("<start_of_image>", "{{ part.text | trim }}"),
        {"mm_tokens_per_image": 36},
    ),
    "gemma4-e2b": _GEMMA4._replace(tower=_GEMMA4.tower | {"use_clipped_linears": True}),
    "gemma4-31b": _GEMMA4._replace(
        text=CASES["gemma4_text, experts"] | {"pad_token_id": 0, "use_bidirectional_attention": "vision"},
        tower=_GEMMA4.tower | {"standardize": True},
    ),
    # The window holds a picture, as in the real one.
    "gemma4-12b": _GEMMA4._replace(
        model_type="gemma4_unified",
        text=CASES["gemma4_unified_text"] | {"pad_token_id": 0, "sliding_window": 72},
        tower={"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 80},
    ),
}


def model(name, seed=0, noise=0.0, words=None, **text):
    """`words` is its tokenizer."""
    one, words = FAMILIES[name], words or tokenizer(name)
    text = copy.deepcopy(tiny.SIZES | one.text | {"vocab_size": len(words), "max_position_embeddings": 1024} | text)
    text |= {"model_type": text.pop("family")} if "family" in text else {}
    text |= dict.fromkeys(text.keys() & {"vocab_size_per_layer_input"}, text["vocab_size"])
    ids = {f"{key}_token_id": words.convert_tokens_to_ids(token) for key, token in one.tokens.items()}
    ids = {key.replace("_id", "_index"): id_ for key, id_ in ids.items()} if name == "gemma3" else ids
    torch.manual_seed(seed)
    tower = one.tower | {"initializer_range": 0.2}
    config = AutoConfig.for_model(one.model_type, text_config=text, vision_config=tower, **ids, **one.more)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    result = AutoModelForImageTextToText.from_config(config, **eager).eval().requires_grad_(False)
    for key, tensor in result.state_dict().items():  # constants would hide a mix-up
        if key.endswith(("_min", "_max")):
            tensor.fill_((0.8 + torch.rand(())) * (1 if key.endswith("max") else -1))
        elif any(part in key for part in ("vis", "modal", "connector")) and tensor.dim() > 1:
            tensor.normal_(0, 0.15)
        elif tensor.dim() == 1 and tensor.is_floating_point():
            tensor += 0.2 * torch.randn_like(tensor)
    for weight in result.parameters():
        weight += noise * weight.std().nan_to_num() * torch.randn_like(weight) if noise else 0
    return result


def tokenizer(name):
    words = tiny.tokenizer()
    words.add_tokens(list(FAMILIES[name].tokens.values()), special_tokens=True)
    words.chat_template = FAMILIES[name].template
    return words


def image_processor(name, **settings):
    if IS_OLDEST and name == "idefics3":
        pytest.skip("this transformers needs torchvision for the family's pixels")
    one = FAMILIES[name]
    return getattr(transformers, f"{one.processor}ImageProcessorPil")(**one.settings | settings)


def save(name, folder, weights=None, words=None, **options):
    words = words or tokenizer(name)
    tiny.save(folder, weights or model(name, words=words, **options), words=words)
    image_processor(name).save_pretrained(folder)
    return str(folder)


@functools.cache
def saved(name, noise=0.0):
    return save(name, tempfile.mkdtemp(dir=_scratch.name), noise=noise)


def reference(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **eager).requires_grad_(False)


def inputs(name, conversation, words=None, **settings):
    """As transformers' processor makes them. Most need torchvision to be built, so its steps are called one by one."""
    if IS_OLDEST and name.startswith("gemma4"):
        pytest.skip("this transformers needs torchvision to import the family's processor")
    one, words, processor = FAMILIES[name], words or tokenizer(name), image_processor(name, **settings)
    parts = [part for message in conversation if isinstance(message["content"], list) for part in message["content"]]
    bitmaps = [part["image"] for part in parts if part["type"] == "image"]
    given = processor(bitmaps, return_tensors="pt", **({"return_row_col_info": True} if name == "idefics3" else {}))
    own = SimpleNamespace(
        **{f"{key}_token": token for key, token in one.tokens.items()},
        image_processor=processor,
        global_image_tag="<global-img>",
        image_seq_len=4,
        full_image_sequence=f"\n\n<start_of_image>{'<image_soft_token>' * 36}<end_of_image>\n\n",
    )
    theirs = getattr(transformers.models, one.model_type.removesuffix("_moe").replace("qwen3_5", "qwen3_vl"))
    theirs = getattr(
        theirs, {"Qwen2VL": "Qwen3VL"}.get(one.processor, one.processor) + "Unified" * ("12b" in name) + "Processor"
    )
    text = words.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    first, *others = text.split(one.tokens["boi" if name == "gemma3" else "image"])
    replace = vars(theirs)["replace_image_token"]
    # They multiply text by a tensor, for which PyTorch throws and catches in C++. Under wine that damages the heap.
    arrays = {key: value.numpy() if torch.is_tensor(value) else value for key, value in given.items()}
    text = first + "".join(replace(own, arrays, at) + rest for at, rest in enumerate(others))
    ids = torch.tensor([words.encode(text, add_special_tokens=False)])
    result = {key: value for key, value in given.items() if key.startswith(("pixel", "image"))} | {"input_ids": ids}
    if name != "idefics3":
        is_image = (ids == words.convert_tokens_to_ids(one.tokens["image"])).long()
        result["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = is_image
    return _merged(result) if name == "gemma4-12b" else result


def _merged(given):
    """That model's own processor needs torchvision. It joins each 3 by 3 patches into one."""
    pixels, places = (
        torch.zeros(len(given["pixel_values"]), 70, 12 * 12 * 3),
        -torch.ones(len(given["pixel_values"]), 70, 2),
    )
    for at, (values, own) in enumerate(zip(given["pixel_values"], given["image_position_ids"], strict=True)):
        width, height = ((own.max(0).values + 1) // 3).tolist()
        blocks = values[: 9 * width * height].view(height, 3, width, 3, 4, 4, 3).permute(0, 2, 1, 4, 3, 5, 6)
        pixels[at, : width * height] = blocks.reshape(width * height, -1)
        places[at, : width * height] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    return given | {"pixel_values": pixels, "image_position_ids": places.long()}


def with_reply(given, tokens):
    extra, names = (
        torch.tensor([tokens], dtype=torch.long),
        [key for key in given if key.endswith(("input_ids", "type_ids"))],
    )
    return given | {key: torch.cat([given[key], extra * (key == "input_ids")], 1) for key in names}


def logits_after(model, given, tokens):
    """transformers', for the prompt's last token and for each of these."""
    given = with_reply(given, tokens)
    if model.config.model_type == "gemma4_unified":  # its `forward` would make other masks than it documents
        embeds, kinds = torch.empty(*given["input_ids"].shape, 0), given["mm_token_type_ids"]
        given["attention_mask"] = model.create_masks_for_generate(model.config, embeds, None, None, None, kinds)
    return model(**given, use_cache=False).logits[0, -len(tokens) - 1 :]


def picture(width=61, height=45, seed=0):
    """Blots of colour under some noise."""
    rng = np.random.default_rng(seed)
    blots = PIL.Image.fromarray(rng.integers(0, 200, (4, 5, 3), np.uint8)).resize((width, height), PIL.Image.BICUBIC)
    return PIL.Image.fromarray(np.minimum(np.asarray(blots), 215) + rng.integers(0, 40, (height, width, 3), np.uint8))


def encoded(bitmap, kind="PNG", **options):
    bitmap.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(data):
    return base64.b64encode(data if isinstance(data, bytes) else encoded(data)).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"


def asking(*parts, role="user"):
    """A conversation of one message. Whatever is no string is a picture."""
    content = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return [{"role": role, "content": content}]


def edit_settings(folder, **changes):
    path = Path(folder, "preprocessor_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_as_published(name, folder):
    """With what the converters look for, and with the processor's settings that they do not record."""
    words, one = tokenizer(name), FAMILIES[name]
    words.unk_token = words.pad_token = words.eos_token  # or Qwen's tokenizer would add its own
    words.backend_tokenizer.model = tokenizers.models.BPE(tiny.tokenizer().get_vocab(), [("a", "b")])
    text = {"pad_token_id": 0} if name.startswith("gemma") else {}
    if name == "gemma3":  # no converter records any other pattern of layers
        text |= originals.GEMMA3 | {"layer_types": None}
    if name.startswith("gemma4"):  # Ollama's takes any vocabulary to be Gemma's
        Path(folder).mkdir()
        vocabularies.gemma4(folder)
        words = transformers.AutoTokenizer.from_pretrained(folder)
        words.chat_template = "{{ bos_token }}" + one.template
    save(name, folder, words=words, **text)
    config, tensors = heads.load(folder)
    if one.processor == "Qwen2VL":
        edit_settings(folder, size={"shortest_edge": 256**2, "longest_edge": 4096**2})
    if name.startswith("qwen3_5"):
        originals.with_module(config, tensors)
    if name == "gemma3":
        originals.with_old_rope(config, tensors)
    if name.startswith("qwen3_vl"):
        originals.as_qwen3_vl(config, tensors)
    if name.startswith("gemma4"):
        originals.with_global_sizes(config)
    if name == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    if name == "gemma4-12b":
        config["audio_config"] = {"audio_embed_dim": 8}
    if name == "gemma3":
        tensors = {
            key.replace("vision_tower.", "vision_tower.vision_model.").replace(
                "vision_model.vision_model", "vision_model"
            ): tensor
            for key, tensor in tensors.items()
        }
    heads.save(folder, config, tensors)
    tiny.edit_json(Path(folder, "tokenizer_config.json"), chat_template=words.chat_template)
    return folder


def assert_same_replies(converted, original):
    """Up to rounding, since a converter may reorder a sum."""
    conversation = asking("First ", picture(37, 91, 1), " and then", picture(200, 33, 2), "Why?")
    params, options = (
        SamplingParams(max_tokens=8, ignore_eos=True, logprobs=10, temperature=0, repetition_penalty=1),
        {"quantize": "none", "kv_dtype": "float32", "image_max_tokens": 60},
    )
    [ours], [theirs] = (LLM(one, **options).chat(conversation, params) for one in (converted, original))
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.token_ids == theirs.token_ids
    for top, expected in zip(ours.top_logprobs, theirs.top_logprobs, strict=True):
        assert top == pytest.approx(expected, abs=3e-4)

"""Tiny random checkpoints, saved by transformers. No size is a multiple of a tile."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModelForCausalLM, ImageGPTForCausalImageModeling, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

disable_progress_bar()

UNSET = "unset"  # takes a size out of a config
END = 256
VOCABULARY = 261
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker | default('assistant') }}: {% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 18,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}


def tokenizer(extra=("<end>", "hello", "STOPPED", "ab", "xyz"), eos="<end>", reverse=False):
    """A token for each byte, then `extra`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    vocabulary = {text: id_ for id_, text in enumerate([*alphabet, *extra])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=TEMPLATE)


def model(seed=0, noise=0.0, family="llama", **config):
    torch.manual_seed(seed)
    sizes = {name: value for name, value in (SIZES | config).items() if value is not UNSET}
    result = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).eval().requires_grad_(False)
    for weight in result.parameters():
        if weight.dim() == 1:  # norms and biases start as constants, which would hide a mix-up
            weight += 0.2 * torch.randn_like(weight)
    for weight in result.parameters():
        weight += noise * weight.std().nan_to_num() * torch.randn_like(weight)
    for name, tensor in result.state_dict().items():  # so do these
        if name.endswith(("layer_scalar", "correction_bias", "expert_bias", "proj_bias")):
            tensor += 0.2 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(len(name) + seed))
    return result


def counter(period, **config):
    """It counts from 0 up to `period`, over and over."""
    result = model(**config)
    for name, weight in result.named_parameters():
        weight *= 0.01 if "o_proj" in name or "down_proj" in name else 0.1 if "lm_head" in name else 1
    result.lm_head.weight[:period] = 1.5 * normalize(result.model.embed_tokens.weight[:period]).roll(1, 0)
    return result


def save(folder, weights=None, dtype=torch.bfloat16, words=None, shard_size="1GB", generation=None, **config):
    (model(**config) if weights is None else weights).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer() if words is None else words).save_pretrained(folder)
    if generation is not None:
        (Path(folder) / "generation_config.json").write_text(json.dumps(generation))
    return str(folder)


def save_renumbered(folder, **config):
    """The same model, with another tokenizer: its bytes' ids run backwards."""
    weights = model(**config)
    for table in (weights.model.embed_tokens.weight, weights.lm_head.weight):
        table[:256] = table[:256].flip(0)
    return save(folder, weights, words=tokenizer(reverse=True))


def imagegpt(folder):
    """Saves it, and returns it in float64."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "n_positions": 36, "n_embd": 24, "n_layer": 2, "n_head": 3, "initializer_range": 0.15}
    result = ImageGPTForCausalImageModeling(AutoConfig.for_model("imagegpt", **sizes)).double().eval()
    result.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"clusters": (2 * torch.rand(7, 3) - 1).tolist()}))
    return result


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text("utf-8")) | changes))

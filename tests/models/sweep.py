"""Run by `make test-sweep`: shrinks each causal architecture of transformers, and checks that Forerun agrees with it.

An architecture is skipped if transformers itself cannot run it at this size.
"""

import dataclasses
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))
from forerun import ForerunError
from forerun.errors import one_line
from forerun.loader.via_transformers import quiet_transformers
from forerun.models import Decoder

from support import tiny
from support.loaded import GREEDY, PROMPTS, plain_llm, reference
from support.scripted import Thicket

SMALL = {
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions",
    64: "hidden_size d_model n_embd embed_dim word_embed_proj_dim lru_width",
    48: "intermediate_size ffn_dim ffn_hidden_size n_inner moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size decoder_ffn_dim",
    16: "head_dim q_lora_rank kv_lora_rank global_head_dim v_head_dim qk_nope_head_dim",
    8: "sliding_window attention_chunk_size window_size qk_rope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "num_heads num_key_value_heads num_experts num_local_experts n_routed_experts decoder_attention_heads",
    2: "num_experts_per_tok attn_layer_period depth",
    1: "attn_layer_offset n_groups n_group topk_group first_k_dense_replace pad_token_id bos_token_id",
}
# Set even where the default is None.
ALWAYS = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}


def small_fields(usual):
    names = {field.name for field in dataclasses.fields(usual)}
    given = {name for name in names if name in ALWAYS or vars(usual).get(name)}
    sizes = {name: size for size, listed in SMALL.items() for name in listed.split() if name in given}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    parts = {name: part for name in usual.sub_configs if (part := getattr(usual, name, None)) is not None}
    return sizes | {name: small_fields(part) for name, part in parts.items()} | {"initializer_range": 0.15}


def save_small(family, folder):
    if (usual := AutoConfig.for_model(family)).is_encoder_decoder:
        raise ValueError("an encoder-decoder")
    config = AutoConfig.for_model(family, **small_fields(usual), eos_token_id=tiny.END, is_decoder=True)
    # A model with a vision tower is published with it.
    kind = AutoModelForImageTextToText if "vision_config" in usual.sub_configs else AutoModelForCausalLM
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > 3 * 10**7:
            raise ValueError("still large")
    torch.manual_seed(0)
    tiny.save(folder, kind.from_config(config), dtype=torch.float32)
    model = reference(folder)
    model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=2)
    return model


def check(folder, model):
    plain = plain_llm(folder)
    for one in plain.with_drafter(Thicket(plain.generate(PROMPTS, GREEDY)), "rows:12").generate(PROMPTS, GREEDY):
        text = torch.tensor([one.prompt_token_ids + one.token_ids[:-1]])
        best = model(text, use_cache=False).logits[0, -len(one.token_ids) :].log_softmax(1).amax(1)
        torch.testing.assert_close(torch.tensor(one.token_logprobs), best, rtol=0, atol=3e-3)
    return "native" if isinstance(plain.session.target, Decoder) else plain.session.target.speculation


def outcome(family):
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        try:
            model = save_small(family, folder)
        except Exception as error:
            return "skipped", one_line(error)
        try:
            return check(folder, model), ""
        except ForerunError as error:
            return "refused", str(error)
        except Exception as error:
            return "WRONG", one_line(error)


if __name__ == "__main__":
    logging.getLogger("forerun").setLevel(logging.INFO if sys.argv[1:] else logging.WARNING)
    counts = Counter()
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        result, detail = outcome(family)
        counts[result] += 1
        print(f"{family}: {result} {detail}", flush=True)
    print(dict(counts))
    sys.exit(counts["WRONG"] > 0)

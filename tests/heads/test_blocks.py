"""Block drafters in each published layout, against their authors' own code on random weights."""

import importlib
import importlib.metadata
import json
import random
import sys
import types

import pytest
import torch
import transformers
from transformers import Qwen3Config

from forerun import LLM, ForerunError

from support import heads, tiny
from support.scripted import results

BLOCK, MASK, LAYERS = 4, 259, 8
SIZES = {name: tiny.SIZES[name] for name in ("vocab_size", "hidden_size", "initializer_range")}
SIZES |= {"intermediate_size": 51, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 22, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 9}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 6, "selector_rank": 7, "selector_top_k": tiny.VOCABULARY}
DSPARK = {"projector_type": "dspark", "markov_rank": 5, "enable_confidence_head": True}


def their_module(name):
    """Without running its packages' __init__, which import servers that are not installed."""
    package, *inner = name.split(".")
    try:
        folder = importlib.metadata.distribution(package).locate_file(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"`make setup` installs {package}")
    for depth in range(len(inner)):
        parent = ".".join([package, *inner[:depth]])
        sys.modules.setdefault(parent, types.ModuleType(parent)).__path__ = [str(folder.joinpath(*inner[:depth]))]
    return importlib.import_module(name)


@pytest.fixture(scope="module")
def model():
    return tiny.model(num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def deep(model, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), model, torch.float32)


def randomised(network):
    torch.manual_seed(3)
    for name, weight in network.eval().requires_grad_(False).named_parameters():
        weight.copy_(("norm" in name or "base_kernel" in name) + 0.2 * torch.randn_like(weight))
    return network


def theirs(module, kind, options=None, **fields):
    options = {"mask_token_id": MASK, "target_layer_ids": [-1, 3, 7]} | (options or {})
    options = {name: value for name, value in options.items() if value is not None}
    config = Qwen3Config(
        **SIZES | fields, block_size=BLOCK, num_target_layers=LAYERS, dflash_config=options, architectures=[kind]
    )
    config._attn_implementation = "sdpa"
    return randomised(getattr(their_module(module), kind)(config))


def z_lab(kind="DFlashDraftModel", options=None, **fields):
    return theirs("dflash.model", kind, options, **fields)


def specforge(options=None):
    return theirs("specforge.modeling.draft.dspark", "DSparkDraftModel", DSPARK | (options or {}))


def saved(network):
    return json.loads(network.config.to_json_string(use_diff=False)), dict(network.state_dict())


def block_states(network, model, text):
    """[block, hidden]. The last token of the text is the anchor."""
    is_assistant = isinstance(network.config.to_dict().get("target_layer_ids"), list)
    layers = network.config.target_layer_ids if is_assistant else network.target_layer_ids
    states = model(torch.tensor([text]), output_hidden_states=True).hidden_states
    context = torch.cat([states[layer + 1][:, :-1] for layer in layers], 2)
    block = model.model.embed_tokens(torch.tensor([[text[-1]] + [MASK] * (BLOCK - 1)]))
    if is_assistant:  # the cache is passed by position, since its name differs among versions of transformers
        return network(block, context, None, None, their_cache(network, context)).last_hidden_state[0]
    block *= network.config.dflash_config.get("input_embedding_scale", 1)
    return network(torch.arange(len(text) - 1 + BLOCK)[None], noise_embedding=block, target_hidden=context)[0]


def their_cache(network, context):
    cache = transformers.cache_utils.DFlashCache(config=network.config)
    cache.set_previous_accepted_tokens(context.shape[1])
    return cache


def their_logits(network, model, text, branch, first_draft_row):
    state, previous = (
        block_states(network, model, text)[first_draft_row + len(branch)],
        torch.tensor([*text, *branch][-1]),
    )
    if hasattr(network, "markov_head"):
        return network.apply_logits_head(model.lm_head(state)[None], prev_token_ids=previous, hidden_states=state)[0]
    logits = (
        network.compute_logits(state, model.lm_head) if hasattr(network, "compute_logits") else model.lm_head(state)
    )
    if not hasattr(network, "candidate_selector"):
        return logits
    _, tokens, chances = network.candidate_selector.select(state[None, None], logits[None, None], previous[None], 30.0)
    return torch.full_like(logits, -torch.inf).index_copy(0, tokens[0, 0], 30 * chances[0, 0].log())


def assert_as_theirs(folder, deep, network, model, first_draft_row, tokens=slice(None), **arguments):
    llm, seen = heads.watched(deep, f"dflash:{folder}", "2x2x1x1", **arguments)
    prompts = [random.Random(length).choices(range(256), k=length) for length in (2, 40)]
    got = llm.generate(prompts, heads.NARROW)
    assert results(got) == results(llm.with_drafter("none").generate(prompts, heads.NARROW))
    assert {len(branch) for _, branch, _ in seen} == set(range(BLOCK - first_draft_row))
    for text, branch, logits in random.Random(0).sample(seen, 12):
        expected = their_logits(network, model, text, branch, first_draft_row)[tokens]
        torch.testing.assert_close(logits[tokens] - logits.max(), expected - expected.max(), atol=2e-3, rtol=2e-3)
    return got


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, {}),
        ({"target_layer_ids": None}, WINDOWS | {"attention_bias": True}),
        ({}, WINDOWS | {"is_causal": False}),
        ({"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}, {"is_causal": True}),
    ],
)
def test_dflash(tmp_path, deep, model, options, fields):
    network = z_lab(options=options, **fields)
    got = assert_as_theirs(heads.save(tmp_path, *saved(network)), deep, network, model, first_draft_row=1)
    assert sum(one.stats.accepted for one in got) > 3


@pytest.mark.parametrize("how", [{}, {"device": "torch"}, {"model_impl": "transformers"}], ids=str)
def test_dflash_2(tmp_path, deep, model, how):
    network = z_lab("DFlash2DraftModel", SECOND, **WINDOWS, is_causal=False)
    config, tensors = saved(network)
    tensors = {name.replace("codebook.weight", "codebook"): tensor for name, tensor in tensors.items()}
    assert_as_theirs(heads.save(tmp_path, config, tensors), deep, network, model, first_draft_row=1, **how)


def test_the_selector_keeps_only_the_best_few(tmp_path, deep, model):
    network = z_lab("DFlash2DraftModel", SECOND | {"selector_top_k": 5})
    assert_as_theirs(heads.save(tmp_path, *saved(network)), deep, network, model, first_draft_row=1)


@pytest.mark.parametrize("container", ["", "logit_head."])
def test_dspark_guesses_from_the_anchors_row(tmp_path, deep, model, container):
    config, tensors = saved(network := specforge())
    tensors = {container * ("_head." in name) + name: tensor for name, tensor in tensors.items()}
    assert_as_theirs(heads.save(tmp_path, config, tensors), deep, network, model, first_draft_row=0)


@pytest.mark.parametrize("has_markov_head", [True, False])
def test_deepspec_has_its_own_tables_and_a_copy_of_the_targets_config(tmp_path, deep, model, has_markov_head):
    config, tensors = saved(network := specforge() if has_markov_head else z_lab())
    config |= config.pop("dflash_config") | {"architectures": ["Qwen3DSparkModel"], "projector_type": None}
    config |= {"intermediate_size": 101, "num_attention_heads": 6, "layer_types": ["full_attention"] * LAYERS}
    tensors |= {"embed_tokens.weight": model.model.embed_tokens.weight, "lm_head.weight": model.lm_head.weight}
    assert_as_theirs(heads.save(tmp_path, config, tensors), deep, network, model, first_draft_row=0)


@pytest.mark.parametrize(
    ("fields", "theirs", "first_draft_row"),
    [
        ({"sample_from_anchor": True}, {}, 0),
        ({"architectures": ["Qwen3DSparkModel"], "sample_from_anchor": False}, {}, 1),
        ({"architectures": ["Qwen3DSparkModel"], "dspark_bonus_anchor": True}, {}, 1),
        ({"causal": True}, {"is_causal": True}, 1),
        ({"dflash_query_causal": True}, {"is_causal": True}, 1),
        (WINDOWS | {"causal": False}, WINDOWS | {"is_causal": False}, 1),
        (
            {"use_swa": True, "swa_window_size": 9},
            WINDOWS | {"layer_types": ["sliding_attention"] * 2, "is_causal": False},
            1,
        ),
    ],
)
def test_other_exporters_keys(tmp_path, deep, model, fields, theirs, first_draft_row):
    config, tensors = saved(z_lab())
    assert_as_theirs(heads.save(tmp_path, config | fields, tensors), deep, z_lab(**theirs), model, first_draft_row)


def test_interleaved_rope(tmp_path, deep, model):
    config, tensors = saved(network := specforge())
    config |= {"architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False}
    config["dflash_config"] = {name: config["dflash_config"][name] for name in ("mask_token_id", "target_layer_ids")}
    for name in [name for name in tensors if ".q_" in name or ".k_" in name]:
        halves = tensors[name].unflatten(0, (-1, 2, SIZES["head_dim"] // 2))
        tensors[name] = halves.transpose(1, 2).reshape(tensors[name].shape)
    assert_as_theirs(heads.save(tmp_path, config, tensors), deep, network, model, first_draft_row=0)


@pytest.mark.parametrize(
    ("alignment", "guesses", "first_draft_row"),
    [({"sample_from_anchor": True}, 2, 0), ({}, BLOCK - 1, 1), ({}, BLOCK, 0)],
)
def test_speculators_with_a_smaller_vocabulary(tmp_path, deep, model, alignment, guesses, first_draft_row):
    layer, tensors = saved(network := specforge({"target_layer_ids": [0, 3, 6]}))
    tokens = torch.arange(0, tiny.VOCABULARY, 2)
    config = alignment | {
        "speculators_model_type": "dspark",
        "speculators_config": {"proposal_methods": [{"speculative_tokens": guesses}]},
        "transformer_layer_config": {name: layer[name] for name in (*SIZES, "rms_norm_eps")},
        "aux_hidden_state_layer_ids": [1, 4, 7],
        "block_size": BLOCK,
        "mask_token_id": MASK,
        "draft_vocab_size": len(tokens),
    }
    tensors |= {"d2t": tokens - torch.arange(len(tokens)), "lm_head.weight": model.lm_head.weight[tokens]}
    tensors["markov_head.markov_w2.weight"] = tensors["markov_head.markov_w2.weight"][tokens]
    assert_as_theirs(heads.save(tmp_path, config, tensors), deep, network, model, first_draft_row, tokens)


@pytest.mark.skipif(not hasattr(transformers, "MuseGlimmerAssistantModel"), reason="this transformers lacks it")
def test_transformers_assistant(tmp_path, deep, model):
    sizes = {name: value for name, value in SIZES.items() if name != "vocab_size"}
    config = transformers.MuseGlimmerAssistantConfig(
        **sizes, block_size=BLOCK, mask_token_id=MASK, target_layer_ids=[1, 4], sliding_window=9
    )
    (network := randomised(transformers.MuseGlimmerAssistantModel(config))).save_pretrained(tmp_path)
    assert_as_theirs(tmp_path, deep, network, model, first_draft_row=1)


@pytest.mark.parametrize(
    ("options", "fields", "tensors", "cause"),
    [
        ({"projector_type": "domino"}, {}, {}, "projector_type='domino'"),
        ({"markov_head_type": "gated"}, {}, {}, "markov_head_type='gated', and only vanilla"),
        ({}, {"speculators_model_type": "xpress"}, {}, "speculators_model_type='xpress'"),
        ({}, {"architectures": ["Gemma4DSparkModel"]}, {}, "is a Gemma4DSparkModel"),
        ({}, {"hidden_activation": "gelu_pytorch_tanh"}, {}, "hidden_activation='gelu_pytorch_tanh'"),
        ({"mask_token_id": None}, {}, {}, "mask_token_id=None"),
        ({"mask_token_id": 261}, {}, {}, "mask_token_id=261"),
        ({}, {"block_size": 0}, {}, "block_size=0"),
        ({"target_layer_ids": [1, 2, 8]}, {}, {}, r"enters layers \[2, 3, 9\], and the target has 8"),
        ({}, {"num_target_layers": 36}, {}, "count of layers is 36"),
        ({}, {}, {"hidden_norm.weight": None}, "is no DFlash or DSpark drafter"),
        ({}, {}, {"markov_head.markov_w1.weight": None}, "no tensor markov_head.markov_w1.weight"),
        ({}, {}, {"layers.1.self_attn.sinks": torch.ones(4)}, "the tensor layers.1.self_attn.sinks"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, deep, options, fields, tensors, cause):
    config, whole = saved(specforge())
    config["dflash_config"] |= options
    with pytest.raises(ForerunError, match=cause):
        LLM(deep, f"dflash:{heads.save(tmp_path, config | fields, whole | tensors)}")


def test_pard_reads_every_depth_from_one_pass_of_mask_tokens(tmp_path, deep):
    draft = tiny.model(seed=4, pard_token=MASK)
    llm, seen = heads.watched(deep, f"model:{tiny.save(tmp_path, draft, torch.float32)}")
    drafter, passes = llm.session.engine.drafter.sources["model"], []
    run = drafter._forward.run
    drafter._forward.run = lambda spans: passes.append(spans[0].outputs) or run(spans)
    [got] = llm.generate([list(range(40))], heads.NARROW)
    assert got.stats.accepted > 3
    assert sum(map(bool, passes)) <= got.stats.target_passes
    assert {len(branch) for _, branch, _ in seen} == {0, 1, 2}
    for text, branch, logits in seen:
        expected = draft(torch.tensor([text + [MASK] * len(branch)])).logits[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)

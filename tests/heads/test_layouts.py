"""Each published layout gives the same logits, and a head that does not fit is refused by name."""

import json
import os
import re

import pytest
import torch

from forerun import LLM, ForerunError

from support import heads, tiny


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, dtype=torch.float32)


@pytest.fixture(scope="module")
def embeddings(deep):
    tensors = heads.load(deep)[1]
    return tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]


def exported(method, deep, *sizes):
    return heads.random_network(method, deep, *sizes).export()


def drafts(deep, method, folder, config, tensors, filename="model.safetensors"):
    return heads.drafts(deep, f"{method}:{heads.save(folder, config, tensors, filename)}")


def renamed(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def assert_differ(ours, theirs):
    assert not all(torch.allclose(a[2], b[2], atol=0.01) for a, b in zip(ours, theirs, strict=False))


@pytest.mark.parametrize("layout", ["original", "tgi", "shared", "whole model", "shards", "vllm", "vllm, prefixed"])
def test_medusa_follows_the_papers_formula_in_each_layout(deep, embeddings, tmp_path, layout):
    torch.manual_seed(0)
    blocks = [[(0.1 * torch.randn(78, 78), torch.randn(78)) for _ in range(2)] for _ in range(3)]
    own = [embeddings[1] if layout == "shared" else torch.randn(261, 78) for _ in range(3)]
    tensors = {f"{k}.2.weight": own[k] for k in range(3) if layout != "shared"}
    for k, j in ((k, j) for k in range(3) for j in range(2)):
        tensors |= {f"{k}.{j}.linear.weight": blocks[k][j][0], f"{k}.{j}.linear.bias": blocks[k][j][1]}
    config = {"medusa_num_heads": 2, "medusa_num_layers": 2, "base_model_name_or_path": deep}  # 2 is as published
    filename = "medusa_lm_head.pt" if layout == "original" else "medusa_lm_head.safetensors"
    if layout in ("whole model", "shards"):
        config, tensors = heads.load(deep)[0] | config, renamed(tensors, "^", "medusa_head.")
        filename, tensors = "pytorch_model.bin", tensors | heads.load(deep)[1]
    if layout == "shards":  # the one without a head is not even there
        filename, tensors = "two.bin", {name: one for name, one in tensors.items() if name.startswith("medusa")}
        index = {"weight_map": dict.fromkeys(tensors, filename) | {"lm_head.weight": "one.bin"}}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    if layout.startswith("vllm"):
        tensors = renamed(
            renamed(tensors, r"(\d)\.2\.", r"lm_heads.\1."), r"(\d)\.(\d)\.linear", r"blocks.\1.layers.\2"
        )
        filename, config = "model.safetensors", {"medusa_fc_bias": True}
        tensors = renamed(tensors, "^", "medusa_heads." * (layout != "vllm"))
    model, seen = tiny.model(num_hidden_layers=8), drafts(deep, "medusa", tmp_path, config, tensors, filename)
    assert {len(branch) for _, branch, _ in seen[::5]} == {0, 1, 2}
    for text, branch, logits in seen[::5]:
        x = heads.target_states(model, text[:-1])[0, -1, -1]
        for weight, bias in blocks[len(branch)]:
            x = x + torch.nn.functional.silu(weight @ x + bias)
        torch.testing.assert_close(logits, own[len(branch)] @ x, atol=5e-3, rtol=5e-3)


def test_a_token_map_also_picks_rows_of_a_whole_projection(deep, embeddings, tmp_path):
    config, tensors = exported("medusa", deep, 3, 100)
    expected = drafts(deep, "medusa", tmp_path, config, tensors)
    for projection in (embeddings[1], None):
        changed = tensors | {"lm_heads.0.weight": projection}
        heads.assert_same(drafts(deep, "medusa", tmp_path, config, changed), expected)


def as_safeailab(config, tensors):
    layer = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
    return layer | {"architectures": ["LlamaForCausalLM"]}, renamed(tensors, r"^layers\.0", "midlayer")


def test_eagle3_reads_the_same_in_each_layout(deep, embeddings, tmp_path):
    config, tensors = exported("eagle3", deep, 3, 100)
    expected = drafts(deep, "eagle", tmp_path / "speculators", config, tensors)
    flat, midlayer = as_safeailab(config, tensors)
    forge = flat | {"architectures": ["LlamaForCausalLMEagle3"]}
    key = "eagle_aux_hidden_state_layer_ids"
    new_rope = {name: one for name, one in flat.items() if name != "rope_theta"}
    new_rope["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
    same = [
        (flat, midlayer, "pytorch_model.bin"),
        (new_rope | {"rope_scaling": None}, midlayer | {"midlayer.self_attn.rotary_emb.inv_freq": torch.ones(3)}),
        (forge, midlayer | {"embed_tokens.weight": embeddings[0]}),
        (forge | {"eagle_config": {key: [1, 3, 4]}}, midlayer),
        (forge, tensors),
        (forge | {"norm_output": False}, midlayer),
        (forge, renamed(midlayer, "^(?!lm_head|d2t|t2d)", "model.")),
        (config | {key: None}, tensors | {"lm_head.weight": None}),
    ]
    for number, files in enumerate(same):
        heads.assert_same(drafts(deep, "eagle", tmp_path / str(number), *files), expected)
    different = [
        (config | {key: [1, 3, 4]}, tensors),
        (config, tensors | {"embed_tokens.weight": embeddings[0].flip(0)}),
        (flat | {key: [1, 3, 4]}, midlayer),
        (flat | {"rope_theta": 50.0}, midlayer),
        (flat | {"rope_scaling": {"type": "linear", "factor": 4.0}}, midlayer),
    ]
    for number, files in enumerate(different):
        assert_differ(drafts(deep, "eagle", tmp_path / f"different-{number}", *files), expected)


@pytest.mark.parametrize(
    ("option", "norms"),
    [
        ("norm_output", {}),
        ("fc_norm", {f"fc_norm.{n}.weight": 78 for n in range(3)}),
        ("norm_before_fc", {"input_norm.weight": 3 * 78}),
        ("norm_before_residual", {}),
    ],
)
def test_an_option_of_eagle3_means_the_same_in_each_layout(deep, tmp_path, option, norms):
    """`make test-speculators` checks the first layout against its own package."""
    config, plain = exported("eagle3", deep, 3, 100)
    tensors = plain | {name: 0.5 + torch.rand(size) for name, size in norms.items()}
    expected = drafts(deep, "eagle", tmp_path, config | {option: True}, tensors)
    assert_differ(drafts(deep, "eagle", tmp_path, config, plain), expected)
    flat, midlayer = as_safeailab(config, tensors)
    for change in ({option: True}, {"eagle_config": {option: True}}):
        forge = flat | {"architectures": ["LlamaForCausalLMEagle3"]} | change
        heads.assert_same(drafts(deep, "eagle", tmp_path, forge, midlayer), expected)


def test_eagle1_takes_its_biases_from_its_config(deep, tmp_path):
    config, tensors = exported("eagle", deep)
    expected = drafts(deep, "eagle", tmp_path, config, tensors | {"fc.bias": torch.zeros(78)})
    biases = {f"layers.0.self_attn.{name}_proj.bias": torch.zeros(78) for name in "qkv"}
    qwen = config | {"model_type": "qwen2", "bias": False, "qkv_bias": True}
    heads.assert_same(drafts(deep, "eagle", tmp_path, qwen, tensors | biases | {"fc.bias": None}), expected)
    biases["layers.0.self_attn.v_proj.bias"] += 1
    assert_differ(drafts(deep, "eagle", tmp_path, qwen, tensors | biases | {"fc.bias": None}), expected)


def test_parallel_heads_are_found_in_the_targets_own_files(deep, tmp_path):
    """A copy of the last layer, as an extra head, repeats the target's own logits."""
    tiny.save(tmp_path, dtype=torch.float32)
    config, tensors = heads.load(tmp_path)
    heads.save(tmp_path, config, tensors | renamed(tensors, r"layers\.2\.", "extra_heads.0."))
    for text, _, logits in heads.drafts(tmp_path, "mtp")[::6]:
        torch.testing.assert_close(logits, tiny.model()(torch.tensor([text[:-1]])).logits[0, -1], atol=2e-3, rtol=2e-3)


METHODS = {"medusa": "medusa", "eagle": "eagle", "eagle3": "eagle", "mtp": "mtp", "mtp-parallel": "mtp"}


@pytest.mark.parametrize("method", METHODS)
def test_every_tensor_is_missed_by_name(deep, tmp_path, method):
    config, tensors = exported(method, deep, 2, 100 if method in ("medusa", "eagle3") else 261)
    plain = LLM(deep, "none")
    optional = {"t2d", "lm_head.weight", "lm_heads.0.weight", "model.norm.weight"}  # the format takes the target's
    for name, tensor in tensors.items():
        for broken in [tensor[:-1], *[None] * (name not in optional)]:
            with pytest.raises(ForerunError, match=re.escape(name)):
                plain.with_drafter(f"{METHODS[method]}:{heads.save(tmp_path, config, tensors | {name: broken})}", "2")
    stray = min(tensors).replace("bias", "weight").replace("weight", "scale")
    stray = {"eagle3": "fc.bias"}.get(method, stray)
    with pytest.raises(ForerunError, match=f"has the tensor {stray}"):
        plain.with_drafter(f"{METHODS[method]}:{heads.save(tmp_path, config, tensors | {stray: torch.ones(78)})}", "2")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 72}, "hidden size is 78 for one and 72"),
        ({"vocab_size": 300}, "vocabulary is 261 for one and 300"),
        ({"num_hidden_layers": 4}, "count of layers is 3 for one and 4"),
        ({"seed": 1}, "embeddings differ"),
    ],
)
def test_a_head_for_another_target_is_refused(tmp_path, method, other, cause):
    drafter = heads.trained(method, *["--depth", 2] * (method == "mtp"))
    with pytest.raises(ForerunError, match=f"was made for .*target, and not for {re.escape(str(tmp_path))}: .*{cause}"):
        LLM(tiny.save(tmp_path, **other), drafter)


def test_a_copy_of_the_target_is_taken_silently_and_a_fine_tune_with_a_notice(sibling, tmp_path, notices):
    LLM(tiny.save(tmp_path / "target"), heads.trained("eagle3"), "2")
    assert not notices
    LLM(sibling, heads.trained("eagle3"), "2")
    assert ["fewer of its tokens" in message for message in notices] == [True]


def test_a_heads_copy_of_another_models_embeddings_gets_a_warning(deep, embeddings, tmp_path, notices):
    config, tensors = exported("eagle", deep)
    for table, warns in ((embeddings[0], False), (embeddings[0].flip(0), True)):
        LLM(deep, f"eagle:{heads.save(tmp_path, config, tensors | {'embed_tokens.weight': table})}", "2")
        assert any("was it made for another model?" in message for message in notices) == warns


@pytest.mark.parametrize(
    ("method", "changes", "replaced", "message"),
    [
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, {}, r"layers \[2, 4, 9\], and the target has 8"),
        ("eagle3", {"speculators_model_type": "dflash"}, {}, "of the type 'dflash'"),
        ("eagle3", {"transformer_layer_config": {}}, {}, "lacks 'hidden_size'"),
        ("eagle3", {"norm_output": "false"}, {}, "norm_output='false'"),
        ("eagle3", {"fc_norm": True}, {}, "lacks the tensor fc_norm.0.weight"),
        ("eagle3", {"forerun": {"version": 2}}, {}, "version 2 of the format"),
        ("eagle3", {}, {"d2t": torch.arange(100) * 2}, "d2t does not give distinct tokens"),
        ("eagle3", {}, {"d2t": torch.zeros(100, dtype=torch.long)}, "t2d and d2t name different tokens"),
        ("eagle3", {}, {"d2t": torch.zeros(100)}, "must hold integers"),
        ("medusa", {"num_heads": 4}, {}, "lacks the tensor blocks.3.layers.0.weight"),
        ("medusa", {}, {"token_map": torch.zeros(100, dtype=torch.long)}, "token_map does not give distinct"),
        ("mtp", {"num_nextn_predict_layers": 4}, {}, "lacks the tensor model.layers.11.enorm.weight"),
    ],
)
def test_a_config_that_its_tensors_do_not_bear_out(deep, tmp_path, method, changes, replaced, message):
    config, tensors = exported(method, deep, 3, 100)
    with pytest.raises(ForerunError, match=message):
        LLM(deep, f"{METHODS[method]}:{heads.save(tmp_path, config | changes, tensors | replaced)}")


@pytest.mark.parametrize(
    ("drafter", "options", "message"),
    [
        ("medusa", {}, "needs an id or a folder"),
        ("eagle", {}, "needs an id or a folder"),
        ("mtp", {}, "has no modules for multi-token prediction"),
        ("medusa:{target}", {}, "is no Medusa head"),
        ("eagle:{target}", {}, "is no EAGLE head"),
        ("eagle:{empty}", {}, "has none of the files model.safetensors"),
        ("eagle:{target}", {"eagle": {"top_k": 0}}, "eagle.top_k must be"),
        ("mtp", {"mtp": {"quantize": "int3"}}, "mtp.quantize must be"),
    ],
)
def test_what_is_no_head(plain, target, tmp_path, drafter, options, message):
    with pytest.raises(ForerunError, match=message):
        plain.with_drafter(drafter.format(target=target, empty=tmp_path), drafter_options=options)


def test_no_code_in_a_checkpoint_runs(plain, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"0.0.linear.weight": Code()}, tmp_path / "medusa_lm_head.pt")
    with pytest.raises(ForerunError, match="would run code"):
        plain.with_drafter(f"medusa:{tmp_path}")
    assert not (tmp_path / "ran").exists()

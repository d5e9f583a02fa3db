"""The drafters that models are published with: Qwen3.5's MTP module, and Gemma 4's assistant."""

import random

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import modeling_layers

from forerun import LLM, SamplingParams
from forerun.drafters.auto import known
from forerun.errors import DrafterError

from support import heads, hub, own_drafters, tiny
from support.families import CASES
from support.scripted import results

pytestmark = pytest.mark.skipif(
    not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"), reason="this transformers is too old"
)

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (2, 7, 70)]
PERIOD, STRIDES = 24, (1, 5, 7)


def drafted(target, drafter, **options):
    llm, seen = heads.watched(target, drafter, **options)
    paths = []
    llm.session.engine.listeners.append(lambda step: paths.extend(one.path for one in step.advances if one.draft))
    assert results(llm.generate(PROMPTS, heads.NARROW)) == results(
        llm.with_drafter("none").generate(PROMPTS, heads.NARROW)
    )
    assert len(set(map(len, paths))) > 1, "some drafts must be accepted further than others"
    assert {len(branch) for _, branch, _ in seen} == {0, 1, 2}
    return random.Random(0).sample(seen, 20)


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_5_moe_text"])
@torch.no_grad()
def test_the_modules_logits_are_transformers_at_each_depth_and_after_rejections(tmp_path, case):
    model = tiny.model(**CASES[case], experts_implementation="eager")
    module = own_drafters.mtp_module(model)
    for text, branch, logits in drafted(own_drafters.save_qwen(tmp_path, model, module), "mtp"):
        states = model.model(torch.tensor([text[:-1]])).last_hidden_state
        for depth in range(len(branch) + 1):
            last = own_drafters.mtp_step(module, states, torch.tensor([text[1:] + branch[:depth]]))[:, -1:]
            states = torch.cat([states, last], 1)
        torch.testing.assert_close(logits, model.lm_head(last)[0, 0], atol=2e-3, rtol=2e-3)


def test_a_cut_vocabulary_has_the_same_logits_and_gives_way_to_a_text_of_rare_tokens(tmp_path):
    model = tiny.model(**CASES["qwen3_5_text"])
    folder, rows = own_drafters.save_qwen(tmp_path, model, own_drafters.mtp_module(model)), {}
    for size in (0, 100):
        llm, rows[size] = heads.watched(folder, "mtp", "chain:1", {"vocabulary": size})
        for prompt in (list(range(60)), list(range(100, 160))):
            llm.generate([prompt], heads.NARROW)
    kept = [*range(98), 259, 260]
    for (text, _, cut), (_, _, whole) in zip(rows[100], rows[0], strict=True):
        assert cut.isfinite().nonzero().flatten().tolist() == (list(range(261)) if text[0] else kept)
        assert torch.equal(cut[kept], whole[kept])


@pytest.mark.parametrize("case", ["gemma4_text", "gemma4_text, experts"])
@pytest.mark.parametrize("clusters", [{}, {"num_centroids": 29, "centroid_intermediate_top_k": 25}], ids=len)
@torch.no_grad()
def test_the_assistants_logits_are_transformers_at_each_depth_and_after_rejections(tmp_path, case, clusters):
    model = tiny.model(**CASES[case], experts_implementation="eager")
    assistant = own_drafters.assistant_for(model, use_ordered_embeddings=bool(clusters), **clusters)
    target, drafter = (
        tiny.save(tmp_path / "a", model, torch.float32),
        own_drafters.save_assistant(tmp_path / "b", assistant),
    )
    for text, branch, logits in drafted(target, f"mtp:{drafter}"):
        *_, [theirs] = own_drafters.assistant_steps(
            model, assistant, torch.tensor([text]), torch.tensor([branch]).long()
        )
        scored = theirs > theirs.min() if clusters else theirs.isfinite()
        assert scored.sum() == (25 * 9 if clusters else 261)
        torch.testing.assert_close(logits[scored], theirs[scored], atol=2e-3, rtol=2e-3)


def test_an_assistant_of_another_model_is_refused(tmp_path, target):
    assistant = own_drafters.assistant_for(tiny.model(**CASES["gemma4_text"]))
    drafter = f"mtp:{own_drafters.save_assistant(tmp_path / 'assistant', assistant)}"
    for other, cause in (
        (target, "fits no layer"),
        (tiny.save(tmp_path, **CASES["gemma4_text"], hidden_size=64), "hidden"),
    ):
        with pytest.raises(DrafterError, match=cause):
            LLM(other, drafter)


def counting(count, length):
    """Each text counts in its own stride, so the next token depends on the last two."""
    strides = torch.tensor(STRIDES)[torch.randint(len(STRIDES), (count, 1))]
    return (torch.randint(PERIOD, (count, 1)) + strides * torch.arange(length)) % PERIOD


def train(weights, loss, steps):
    weights = [weight.requires_grad_() for weight in weights]
    optimiser = torch.optim.Adam(weights, 6e-3)
    for step in range(steps):
        optimiser.zero_grad()
        optimiser.param_groups[0]["lr"] = 6e-3 * min(1, 3 * (1 - step / steps))
        loss().backward()
        optimiser.step()


def assert_drafts_the_count(folder, name):
    """No reply repeats a token, so `suffix` has nothing to offer."""
    llm, params = LLM(folder), SamplingParams(max_tokens=11)
    replies = []
    for stride in STRIDES:
        llm.reset()
        replies += llm.generate([[stride * n % PERIOD for n in range(3)]], params)
        assert replies[-1].token_ids == [stride * n % PERIOD for n in range(3, 14)]
    assert {one.stats.drafter for one in replies} == {name}
    assert sum(one.stats.accepted_by_source["mtp"] for one in replies) > 1.5 * sum(
        one.stats.target_passes for one in replies
    )


SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.05}


@pytest.mark.usefixtures("machine")
@pytest.mark.slow
def test_auto_drafts_with_a_trained_module(tmp_path):
    layers = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
    model = tiny.model(**CASES["qwen3_5_text"] | SMALL | layers)
    module = own_drafters.mtp_module(model)

    def loss():
        texts = counting(8, 16)
        states = [model.model(texts[:, :-1]).last_hidden_state]
        states.append(own_drafters.mtp_step(module, states[0][:, :-1], texts[:, 1:-1]))
        states.append(own_drafters.mtp_step(module, states[1][:, :-1], texts[:, 2:-1]))
        return sum(cross_entropy(model.lm_head(one[:, 1:]).mT, texts[:, 2 + n :]) for n, one in enumerate(states))

    train({*model.parameters(), *module.parameters()}, loss, 160)
    assert_drafts_the_count(own_drafters.save_qwen(tmp_path, model, module), "suffix+mtp")


@pytest.mark.usefixtures("machine")
@pytest.mark.slow
def test_auto_finds_and_drafts_with_a_trained_assistant(tmp_path, monkeypatch):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
    model = tiny.model(**CASES["gemma4_text"] | SMALL | layers)
    assistant = own_drafters.assistant_for(model)

    def loss():
        texts = counting(16, 16)
        return cross_entropy(model(texts[:, :-1]).logits[:, 1:].mT, texts[:, 2:])

    def assistants_loss():
        texts = counting(32, length := int(torch.randint(7, 16, ())))
        steps = own_drafters.assistant_steps(model, assistant, texts[:, : length - 3], texts[:, -3:-1])
        return sum(map(cross_entropy, steps, texts[:, -3:].T))

    train(model.parameters(), loss, 200)
    train(assistant.parameters(), assistants_loss, 200)
    [entry] = [one for one in known.table()["head"] if one.name == "gemma-4-E2B-it"]
    monkeypatch.setitem(known.table(), "head", [entry._replace(shapes=[["gemma4", 261, 2, 64]], parameters=1e-5)])
    with hub.running(tmp_path / "cache") as server:
        server.publish(entry.id, own_drafters.save_assistant(tmp_path / "assistant", assistant))
        assert_drafts_the_count(tiny.save(tmp_path / entry.name, model, torch.float32), f"suffix+mtp:{entry.id}")

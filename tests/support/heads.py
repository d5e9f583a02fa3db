"""Random and briefly trained heads, and a way to see every row of logits that one drafts from."""

import contextlib
import io
import itertools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from forerun import LLM, SamplingParams
from forerun.cli import main
from forerun.drafters.heads.identity import identity_of
from forerun.ops.arrays import to_torch
from forerun.train.batches import Batch
from forerun.train.methods import METHODS
from forerun.train.methods.base import Start
from forerun.train.samples import Rows, taps_for
from forerun.train.vocabulary import DraftVocabulary

from support import tiny
from support.systems import load_file
from support.workers import made_once

# With so few tokens to choose from, even a random head is accepted at some depths and rejected at others.
NARROW = SamplingParams(max_tokens=14, temperature=0, logit_bias={4: 100, 8: 100, 12: 100}, repetition_penalty=1.01)


@contextlib.contextmanager
def ticking_clock(on_tick=lambda: None):
    """Each look at the clock takes a tenth of a second, so that a run's length is a count and not a time."""
    ticks = itertools.count()

    def clock():
        on_tick()
        return next(ticks) / 10

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.train.clock.now", clock)
        yield


def train(*arguments):
    with ticking_clock(), contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as exit_:
        main(["train", "--json", "--threads", "1", "--device", "cpu", *map(str, arguments)])
    assert exit_.value.code == 0
    return json.loads(out.getvalue())


def _write_samples(folder):
    target = tiny.save(folder / "target")
    return target, train("data", "--model", target, "--out", folder / "data", "--minutes", 0.8)["folder"]


def trained(method, *flags):
    """The drafter's name, for the usual tiny target."""
    target, data = made_once("samples", _write_samples)

    def make(folder):
        return train(method, "--model", target, "--out", folder, "--data", data, "--minutes", 0.4, *flags)["drafter"]

    return made_once("".join(map(str, (method, *flags))), make)


def random_network(method, target, depth=3, vocabulary=tiny.VOCABULARY):
    """A smaller vocabulary is of even tokens."""
    model = LLM(target, "none").session.target
    torch.manual_seed(5)
    counted = Rows(torch.arange(0, model.spec.vocabulary, 2), None, None, None)
    words = DraftVocabulary(model.embeddings(), [counted], vocabulary, torch.device("cpu"))
    sizes = 0.5 + torch.rand(5, model.spec.hidden)
    network = METHODS[method](Start(identity_of(model), 512, words, depth, sizes, sizes - 1)).eval()
    for weight in network.requires_grad_(False).parameters():
        weight += 0.05 * torch.randn_like(weight)
    return network


def save(folder, config, tensors, filename="model.safetensors"):
    Path(folder).mkdir(exist_ok=True)
    if config is not None:
        Path(folder, "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    (save_file if filename.endswith(".safetensors") else torch.save)(tensors, Path(folder, filename))
    return str(folder)


def load(folder):
    return json.loads(Path(folder, "config.json").read_text()), load_file(Path(folder, "model.safetensors"))


def add_numbered_modules(folder, count):
    """As DeepSeek-V3 is published: the layers after the first three become modules, with parts of their own."""
    config, tensors = load(folder)
    for layer in range(3, 3 + count):
        norms = {f"{name}.weight": 1 + 0.2 * torch.randn(78) for name in ("enorm", "hnorm", "shared_head.norm")}
        parts = norms | {"eh_proj.weight": 0.1 * torch.randn(78, 156)}
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    for name in ("num_mtp_layers", "mlp_layer_types"):
        config.pop(name, None)
    save(folder, config | {"num_hidden_layers": 3, "num_nextn_predict_layers": count}, tensors)


def watched(target, drafter, tree="2x2x2", options=None, **arguments):
    """An LLM with no rounding but float32's, and the list of (text, branch, logits) that its head fills."""
    method = drafter.partition(":")[0]
    options = {method: {"quantize": "none"} | (options or {})}
    llm = LLM(target, drafter, tree, kv_dtype="float32", drafter_options=options, **{"quantize": "none"} | arguments)
    return llm, watch(llm.session.engine.drafter.sources[method], llm.session.target.spec.vocabulary)


def watch(head, vocabulary=tiny.VOCABULARY):
    expand, seen = head._expand, []

    def spy(frontiers):
        keys = [(seq, node) for seq, nodes in frontiers.items() for node in nodes]
        rows = expand(frontiers)
        whole = to_torch(head._whole(rows)).cpu()
        whole = torch.nn.functional.pad(whole, (0, vocabulary - whole.shape[1]), value=-torch.inf)
        for (seq, node), logits in zip(keys, whole, strict=True):
            seen.append((list(seq.tokens), head._searches[seq].branch(node), logits.clone()))
        return rows

    head._expand = spy
    return seen


def drafts(target, drafter, **arguments):
    llm, seen = watched(target, drafter, **arguments)
    llm.generate([[1, 2, 3, 4, 5], list(range(40))], NARROW)
    return seen


def assert_same(ours, theirs):
    assert [row[:2] for row in ours] == [row[:2] for row in theirs]
    torch.testing.assert_close([row[2] for row in ours], [row[2] for row in theirs], atol=1e-3, rtol=1e-3)


def target_states(model, tokens):
    """[1, tokens, taps, hidden], from transformers."""
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.stack([states[tap.layer] for tap in taps_for(len(states) - 1)], 2)


def training_logits(network, model, text, branch):
    """What training computes after this text and branch, from the last row that the target has seen."""
    tokens = torch.tensor([text + branch])
    states = target_states(model, text + branch)
    states[:, len(text) - 1 :] = 0  # a drafter cannot know these
    guess = network(Batch(tokens, torch.zeros_like(tokens), tokens >= 0, states))[len(branch)]
    words = network.start.vocabulary.whole()
    logits = torch.full([network.start.vocabulary.target_size], -torch.inf)
    return logits.index_copy(0, words.tokens, words.logits(guess.states[0, len(text) - 2]))

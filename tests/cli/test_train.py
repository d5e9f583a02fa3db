"""`forerun train`. Its clock is a count, so nothing here depends on the machine's speed."""

import itertools
import json
import shutil
from pathlib import Path

import filelock
import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.heads.identity import identity_of
from forerun.train.batches import Batches
from forerun.train.learner import Learner, Recipe, checkpoint_bytes
from forerun.train.methods import METHODS
from forerun.train.samples import Samples, joined
from forerun.train.vocabulary import Vocabulary

from support import heads, tiny

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    """It counts from 0 to 31, over and over, with a slip now and then."""
    model = tiny.model()
    for name, weight in model.named_parameters():
        weight *= 0.01 if "o_proj" in name else 0.02 if "down_proj" in name else 0.1 if "lm_head" in name else 1
    model.lm_head.weight[:32] = 0.7 * model.model.embed_tokens.weight[:32].roll(1, 0)
    return tiny.save(tmp_path_factory.mktemp("learnable"), model)


@pytest.fixture(scope="module")
def data(learnable, tmp_path_factory):
    return heads.train("data", "--model", learnable, "--out", tmp_path_factory.mktemp("data"), "--minutes", 0.6)[
        "folder"
    ]


def samples_in(folder, model):
    return Samples(Path(folder), identity_of(LLM(model, "none")._target))


@pytest.fixture
def train(forerun, learnable, tmp_path):
    def run(*arguments, minutes=0.3, on_tick=lambda: None):
        with heads.ticking_clock(on_tick):
            return forerun("train", "--model", learnable, "--out", tmp_path / "out", "--minutes", minutes, *arguments)

    return run


@pytest.mark.parametrize(
    ("method", "floor"), [("medusa", 3.0), ("eagle", 3.0), ("eagle3", 3.0), ("mtp", 3.0), ("mtp-parallel", 2.5)]
)
def test_each_head_learns_to_be_accepted(train, learnable, data, tmp_path, method, floor):
    status, out, err = train(method, "--data", data, "--json", minutes=0.5)
    result = json.loads(out)
    first, last = result["curve"][0], result["curve"][-1]
    assert (status, result["seconds"] <= 30, last["loss"] < first["loss"]) == (0, True, True)
    assert first["acceptance"][0] < 0.2 < 0.7 < last["acceptance"][0]
    assert "acceptance by depth" in err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert f"{last['loss']:.3f}" in (tmp_path / "out/README.md").read_text()
    replies = LLM(learnable, result["drafter"], "rows:8").generate(list("abcdef"), SamplingParams(max_tokens=40))
    assert sum(len(one.token_ids) - 1 for one in replies) >= floor * sum(one.stats.target_passes for one in replies)


def test_samples_hold_the_states_that_transformers_gives(target, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"turns": ["first turn", "second turn"]}))
    flags = "--prompts", prompts, "--own-prompts", 0.5, "--minutes", 1.2
    heads.train("data", "--model", target, "--out", tmp_path / "data", *flags)
    rows, model = joined(samples_in(tmp_path / "data", target).shards["train"]), tiny.model().bfloat16().float()
    whole = [rows.texts == number for number in rows.texts.unique() if number % 8 == 0]  # these have no cached prefix
    texts = [tiny.tokenizer().decode(rows.tokens[text]) for text in whole]
    assert {"second turn" in text for text in texts} == {True, False}
    for text in whole[:6]:
        expected = heads.target_states(model, rows.tokens[text].tolist())[0]
        assert torch.cosine_similarity(rows.states[text].float(), expected, -1).median() > 0.999


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("method", METHODS)
def test_checkpoints_are_within_their_estimate(train, data, tmp_path, method):
    sizes = []
    train(method, "--data", data, minutes=0.15, on_tick=lambda: sizes.append(size_of(tmp_path)))
    kind = METHODS[method]
    estimate = checkpoint_bytes(Recipe(kind, kind.default_depth, 261, None, 0), 78)
    assert estimate / 4 < 2 * max(sizes) < estimate


def test_the_disk_is_bounded(train, tmp_path):
    sizes = []
    status, _, err = train("medusa", "--max-disk-gb", 0.004, minutes=1, on_tick=lambda: sizes.append(size_of(tmp_path)))
    assert (status, "all that --max-disk-gb allows" in err) == (0, True)
    assert 2_000_000 < max(sizes) < 4_000_000


@pytest.mark.parametrize("tick", [100, 300], ids=["while writing", "while learning"])
def test_a_killed_run_goes_on_within_its_time(train, tmp_path, tick):
    ticks, out, killed = itertools.count(), tmp_path / "out", tmp_path / "killed"

    def kill():
        if next(ticks) == tick:
            shutil.copytree(out, killed)  # as a kill would leave it, with no tidying
            raise KeyboardInterrupt

    assert train("medusa", minutes=0.6, on_tick=kill)[0] == 130
    shutil.rmtree(out)
    killed.rename(out)
    (out / "unfinished/.forerun-0123").write_text("half of a checkpoint")
    assert "began with another method (medusa, not eagle)" in train("eagle")[2]
    steps = (torch.load(out / "unfinished/checkpoint.pt")["state"]["learner"] or {"steps": 0})["steps"]
    assert (steps > 0) == (tick == 300)
    ticks = itertools.count()
    status, printed, err = train("medusa", "--json", minutes=0.6, on_tick=lambda: next(ticks))
    curve = json.loads(printed)["curve"]
    assert (status, curve[-1]["seconds"] <= 36, curve[-1]["steps"] > steps) == (0, True, True)
    assert not steps or ("going on with" in err and next(ticks) < 150 and curve[0]["steps"] == 0)
    assert not (out / "unfinished").exists()


@pytest.mark.parametrize("method", ["eagle3", "medusa"])
def test_a_restored_learner_takes_the_same_steps(learnable, data, tmp_path, method):
    samples, tables = samples_in(data, learnable), LLM(learnable, "none")._target.tables()
    first, second = (Learner(Recipe(METHODS[method], 2, 200, None, 0), samples, tables, 512, CPU) for _ in range(2))
    for _ in range(10):
        first.step(1.0)
    torch.save(first.state(), tmp_path / "state")
    second.restore(torch.load(tmp_path / "state"))
    assert [first.step(0.5) for _ in range(3)] == [second.step(0.5) for _ in range(3)]


@pytest.mark.parametrize("method", METHODS)
def test_no_tensor_is_left_on_the_cpu(learnable, data, method):
    """PyTorch's meta device refuses to mix with the CPU, as a GPU does."""
    samples, tables, meta = samples_in(data, learnable), LLM(learnable, "none")._target.tables(), torch.device("meta")
    learner = Learner(Recipe(METHODS[method], 2, 200, None, 0), samples, tables, 512, CPU)
    words = Vocabulary(tables, samples.shards["train"], 200, 100, meta)
    words.embed = lambda tokens: torch.empty(*tokens.shape, 78, device=meta)
    network, batch = learner.network.to(meta), Batches(samples.shards["train"], 64, 2, 0, meta)[0]
    network.start = network.start._replace(vocabulary=words)
    network.loss(network(batch), batch, words.whole()).backward()
    assert all(weight.grad.is_meta for weight in network.parameters())


def test_the_sampled_softmax_has_the_whole_ones_sum_on_average(learnable, data):
    words = Vocabulary(
        LLM(learnable, "none")._target.tables(), samples_in(data, learnable).shards["train"], 261, 80, CPU
    )
    torch.manual_seed(0)
    state, batch = 0.2 * torch.randn(78), torch.tensor([3, 200])
    draws = [words.sample(batch) for _ in range(2000)]
    assert all(draw.places(batch)[1].all() and len(draw.tokens) < 130 for draw in draws)
    mean = sum(draw.logits(state).exp().sum() for draw in draws) / len(draws)
    assert float(mean) == pytest.approx(float(words.whole().logits(state).exp().sum()), rel=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hydra"], "'hydra' is not one of"),
        (["eagle", "--minutes", "nan"], "--minutes must be a number"),
        (["eagle", "--minutes", 0.001], "too little text"),
        (["eagle", "--data", "{data}", "--minutes", 0.001], "no time to learn"),
        (["eagle", "--max-disk-gb", 0.001], "the checkpoints alone need"),
        (["eagle", "--draft-vocabulary", 100], "--draft-vocabulary has no effect with eagle"),
        (["eagle3", "--draft-vocabulary", 999], "has only 261 tokens"),
        (["eagle", "--data", "{data}", "--raw"], "--raw has no effect with --data"),
        (["eagle", "--data", "nowhere"], "is not a folder"),
        (["eagle", "--data", "{data}", "--model", "{other}"], "embeddings differ"),
        (["eagle", "--own-prompts", 0.5], "needs --prompts"),
        (["eagle", "--prompts", "nowhere.txt"], "cannot be read"),
        (["eagle", "--device", "tpu"], "device 'tpu' is not available"),
        (["eagle", "--out", "{other}"], "already holds"),
        (["data", "--depth", 2], "--depth has no effect"),
    ],
)
def test_refusals(train, data, tmp_path, arguments, message):
    other = tiny.save(tmp_path / "other", seed=3)
    status, out, err = train(*(str(one).format(data=data, other=other) for one in arguments))
    assert (status > 0, out, message in err.splitlines()[-1]) == (True, "", True), err


def test_a_finished_head_is_kept_and_two_runs_do_not_share_a_folder(train, data, tmp_path):
    (tmp_path / "out").mkdir()
    with filelock.FileLock(tmp_path / "out/.forerun.lock"):
        assert "another run is writing" in train("medusa", "--data", data)[2]
    assert train("medusa", "--data", data, minutes=0.05)[:2] == (0, f"medusa:{tmp_path / 'out'}\n")
    assert "already holds" in train("medusa", "--data", data)[2]


def test_a_damaged_shard_is_named(train, data, tmp_path):
    shard = min(shutil.copytree(data, tmp_path / "data").glob("train-*"))
    shard.write_bytes(shard.read_bytes()[:-5])
    assert f"{shard} is not a whole shard" in train("medusa", "--data", tmp_path / "data")[2]

"""`forerun train`. Its clock is a count, so nothing here depends on the machine's speed."""

import itertools
import json
import random
import shutil
from pathlib import Path

import filelock
import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, SamplingParams
from forerun.drafters.heads.identity import identity_of
from forerun.train.batches import Batches
from forerun.train.exit_learner import dropout_rates, exit_weights
from forerun.train.head_learner import HeadRecipe
from forerun.train.methods import METHODS
from forerun.train.samples import Samples, joined
from forerun.train.tasks import task_about
from forerun.train.vocabulary import SAMPLED_TOKENS, DraftVocabulary

from support import heads, tiny
from support.systems import is_private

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
    return Samples(Path(folder), identity_of(LLM(model, "none").session.target))


@pytest.fixture
def train(forerun, learnable, tmp_path):
    def run(*arguments, minutes=0.3, on_tick=lambda: None):
        with heads.ticking_clock(on_tick):
            return forerun("train", "--model", learnable, "--out", tmp_path / "out", "--minutes", minutes, *arguments)

    return run


@pytest.mark.parametrize(
    ("method", "floor"),
    [("medusa", 3.0), ("eagle", 3.0), ("eagle3", 3.0), ("dspark", 3.0), ("mtp", 3.0), ("mtp-parallel", 2.5)],
)
@pytest.mark.slow
def test_each_head_learns_to_be_accepted(train, learnable, data, tmp_path, method, floor):
    status, out, err = train(method, "--data", data, "--json", minutes=0.5)
    result = json.loads(out)
    first, last = result["curve"][0], result["curve"][-1]
    assert status == 0
    assert result["seconds"] <= 30
    assert last["loss"] < first["loss"]
    assert first["acceptance"][0] < 0.2 < 0.7 < last["acceptance"][0]
    assert "acceptance by depth" in err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert f"{last['loss']:.3f}" in (tmp_path / "out/README.md").read_text("utf-8")
    replies = LLM(learnable, result["drafter"], "rows:8").generate(list("abcdef"), SamplingParams(max_tokens=40))
    assert sum(len(one.token_ids) - 1 for one in replies) >= floor * sum(one.stats.target_passes for one in replies)


def test_only_their_owner_can_read_samples(data):
    assert set(map(is_private, Path(data).rglob("*.safetensors"))) == {True}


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
def test_checkpoints_are_within_their_estimate(train, learnable, data, tmp_path, method):
    sizes = []
    train(method, "--data", data, minutes=0.15, on_tick=lambda: sizes.append(size_of(tmp_path)))
    estimate = HeadRecipe(method).disk_bytes(LLM(learnable, "none").session.target)
    assert estimate / 4 < 2 * max(sizes) < estimate


@pytest.mark.slow
def test_the_disk_is_bounded(train, tmp_path):
    sizes = []
    status, _, err = train("medusa", "--max-disk-gb", 0.004, minutes=1, on_tick=lambda: sizes.append(size_of(tmp_path)))
    assert status == 0
    assert "all that --max-disk-gb allows" in err
    assert 2_000_000 < max(sizes) < 4_000_000


@pytest.mark.parametrize("tick", [100, 300], ids=["while writing", "while learning"])
@pytest.mark.slow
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
    assert "began with another --raw" in train("medusa", "--raw")[2]
    steps = (torch.load(out / "unfinished/checkpoint.pt")["state"].get("learner", {"steps": 0}))["steps"]
    assert (steps > 0) == (tick == 300)
    ticks = itertools.count()
    status, printed, err = train("medusa", "--json", minutes=0.6, on_tick=lambda: next(ticks))
    curve = json.loads(printed)["curve"]
    assert status == 0
    assert curve[-1]["seconds"] <= 36
    assert curve[-1]["steps"] > steps
    assert not steps or ("going on with" in err and next(ticks) < 150 and curve[0]["steps"] == 0)
    assert not (out / "unfinished").exists()


@pytest.mark.parametrize("method", ["eagle3", "medusa"])
def test_a_restored_learner_takes_the_same_steps(learnable, data, tmp_path, method):
    samples, model = samples_in(data, learnable), LLM(learnable, "none").session.target
    first, second = (HeadRecipe(method, 2, 200).learner(model, samples, 0, CPU) for _ in range(2))
    for _ in range(10):
        first.step(1.0)
    torch.save(first.state(), tmp_path / "state")
    second.restore(torch.load(tmp_path / "state"))
    assert [first.step(0.5) for _ in range(3)] == [second.step(0.5) for _ in range(3)]


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
@pytest.mark.slow
def test_a_head_learns_with_bfloat16_products_too(learnable, data, monkeypatch, method):
    monkeypatch.setattr("forerun.train.head_learner._LEAST_FOR_BFLOAT16", 0)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    samples, model = samples_in(data, learnable), LLM(learnable, "none").session.target
    learner = HeadRecipe(method, 2, 200).learner(model, samples, 0, CPU)
    losses = [learner.step(1.0) for _ in range(30)]
    assert losses[-1] < 0.8 * losses[0]
    assert all(weight.dtype == torch.float32 for weight in learner.network.parameters())


def test_the_model_is_asked_to_summarise_retrieve_and_translate_its_own_text():
    exchanges = [("Why {not}?", "A reply {with} braces. More of it")]
    tasks = [task_about(exchanges, random.Random(seed)) for seed in range(40)]
    assert all("A reply {with} braces." in turns[0] for turns in tasks)
    kinds = {("Why {not}?" in turns[0], len(turns)) for turns in tasks}
    assert kinds == {(False, 1), (True, 1), (False, 2)}


@pytest.mark.parametrize("method", METHODS)
def test_no_tensor_is_left_on_the_cpu(learnable, data, method):
    """PyTorch's meta device refuses to mix with the CPU, as a GPU does."""
    samples, model, meta = samples_in(data, learnable), LLM(learnable, "none").session.target, torch.device("meta")
    learner = HeadRecipe(method, 2, 200).learner(model, samples, 0, CPU)
    words = DraftVocabulary(model.embeddings(), samples.shards["train"], 200, meta)
    words.embed = lambda tokens: torch.empty(*tokens.shape, 78, device=meta)
    network, batch = learner.network.to(meta), Batches(samples.shards["train"], 64, 2, 0, meta)[0]
    network.start = network.start._replace(vocabulary=words)
    network.loss(network(batch), batch, words.whole()).backward()
    assert all(weight.grad.is_meta for weight in network.parameters())


def test_the_sampled_softmax_has_the_whole_ones_sum_on_average(learnable, data, monkeypatch):
    monkeypatch.setitem(SAMPLED_TOKENS, "cpu", 80)
    words = DraftVocabulary(
        LLM(learnable, "none").session.target.embeddings(), samples_in(data, learnable).shards["train"], 261, CPU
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
        (["eagle", "--max-disk-gb", 0.001], "the checkpoints and samples need"),
        (["eagle", "--draft-vocabulary", 100], "--draft-vocabulary has no effect with eagle"),
        (["eagle3", "--draft-vocabulary", 999], "has only 261 tokens"),
        (["eagle", "--data", "{data}", "--raw"], "--raw has no effect with --data"),
        (["eagle", "--data", "nowhere"], "is not a folder"),
        (["eagle", "--data", "{data}", "--model", "{other}"], "embeddings differ"),
        (["eagle", "--own-prompts", 0.5], "needs --prompts"),
        (["eagle", "--prompts", "nowhere.txt"], "cannot be read"),
        (["eagle", "--device", "tpu"], "device 'tpu' is not available"),
        (["eagle", "--out", "{other}"], "already holds"),
        (["eagle", "--curriculum", "gradual"], "--curriculum has no effect with eagle"),
        (["layerskip", "--exit-layer", 3], "--exit-layer must be an integer from 1 to 2"),
        (["layerskip", "--curriculum", "steep"], "--curriculum must be"),
        (["eagle", "--prompts", "any.txt", "--own-prompts", 1], "--prompts has no effect"),
        (["data", "--out", "{data}", "--minutes", 0.1], "give more, to add to it"),
        (["data", "--depth", 2], "--depth has no effect"),
    ],
)
def test_refusals(train, data, tmp_path, arguments, message):
    other = tiny.save(tmp_path / "other", seed=3)
    status, out, err = train(*(str(one).format(data=data, other=other) for one in arguments))
    assert status > 0
    assert out == ""
    assert message in err.splitlines()[-1]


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


@pytest.mark.parametrize("theirs", ["unfinished/thesis.txt", "README.md"])
def test_the_users_own_files_are_never_written_over(train, data, tmp_path, theirs):
    (tmp_path / "out/unfinished").mkdir(parents=True)
    (tmp_path / "out" / theirs).write_text("mine")
    assert f"already holds {Path(theirs).name}" in train("medusa", "--data", data)[2]
    assert (tmp_path / "out" / theirs).read_text() == "mine"


def test_a_run_that_is_killed_as_it_tidies_up_is_finished_by_the_next(train, learnable, tmp_path, monkeypatch):
    unlink = Path.unlink

    def kill(path, **flags):
        unlink(path, **flags)
        if path.suffix == ".safetensors":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", kill)
        assert train("medusa")[0] == 130
    status, out, _ = train("medusa", "--depth", 3)
    assert status == 0
    assert not (tmp_path / "out/unfinished").exists()
    assert LLM(learnable, out.strip(), "2").generate("a", SamplingParams(max_tokens=5))[0].stats.drafted


@pytest.mark.parametrize("curriculum", ["rotational", "gradual"])
@pytest.mark.slow
def test_layerskip_teaches_the_early_layers_and_saves_an_ordinary_model(forerun, tmp_path, curriculum):
    model = tiny.model(num_hidden_layers=4, initializer_range=0.1)
    for name, weight in model.named_parameters():
        weight *= 0.01 if "o_proj" in name else 6 if "lm_head" in name else 1
    before, out = tiny.save(tmp_path / "before", model), tmp_path / "after"
    with heads.ticking_clock():
        flags = "--out", out, "--minutes", 1.2, "--curriculum", curriculum, "--threads", 1
        status, printed, err = forerun("train", "layerskip", "--model", before, *flags)
    assert (status, printed) == (0, f"{out}\n")
    assert "this recipe changes the model" in err
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == tiny.END
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    params, accepted = SamplingParams(max_tokens=30, ignore_eos=True, temperature=0.5, seed=0), []
    for folder in (before, out):
        stats = [one.stats for one in LLM(folder, "layerskip:2", "chain:1").generate(list("abcdefgh"), params)]
        accepted.append(sum(one.accepted for one in stats) / sum(one.drafted for one in stats))
    assert accepted[1] > accepted[0] + 0.15, (accepted, err)


def test_the_recipes_schedules():
    assert dropout_rates(3, 0.2) == pytest.approx([0, 0.2 * (2**0.5 - 1), 0.2])
    assert [list(exit_weights(12, "rotational", step, 0)) for step in (0, 1)] == [[0, 5, 10, 11], [1, 6, 11]]
    assert [len(exit_weights(8, "gradual", 0, progress)) for progress in (0, 0.25, 0.5)] == [1, 4, 8]
    assert [list(exit_weights(30, "rotational", step, 0, [15])) for step in (0, 1)] == [[14, 29]] * 2
    assert exit_weights(3, "gradual", 0, 1) == pytest.approx({0: 0.1, 1: 0.3, 2: 0.6})

"""A program that was written against a release keeps working. Things may be added, and nothing may go or change."""

import json

import pytest

import forerun.hf
import forerun.suffix.device
import forerun.vllm
from forerun import LLM, SamplingParams
from forerun.draft import ROOT, BaseDrafter, Draft, Tap

from support import releases
from support.releases import COUNTING, TARGET

# Each has its line in the changelog.
CHANGED_DEFAULTS = {
    "kv_dtype='float16'": "kv_dtype='auto'",
    "--kv-dtype\": \"default 'float16'": "--kv-dtype\": \"default 'auto'",
}


def offered(release, part):
    text = (release / "interface.json").read_text()
    for old, new in CHANGED_DEFAULTS.items():
        text = text.replace(old, new)
    return json.loads(text)[part]


def still_takes(old, new):
    """Whether every call that fitted the old arguments means the same to the new."""
    by_place = [one for one in old if not one.startswith("*")]
    added = [one for one in new if one not in old]
    is_optional = all("=" in one or (one.lstrip("*").isidentifier() and one[0] == "*") for one in added)
    return new[: len(by_place)] == by_place and set(old) <= set(new) and is_optional


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (["a", "b=1", "d=0", "*, c=2", "*, e=0", "**more"], True),
        (["a", "d=0", "b=1", "*, c=2"], False),
        (["a", "b=2", "*, c=2"], False),
        (["a", "*, b=1", "*, c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*, c=2", "*, e"], False),
    ],
)
def test_what_counts_as_a_change(new, fits):
    assert still_takes(["a", "b=1", "*, c=2"], new) == fits


def test_public_names_and_their_arguments(release):
    now = releases.names()
    changed = {
        name: (old, now.get(name))
        for name, old in offered(release, "names").items()
        if name not in now or not still_takes(old, now[name])
    }
    assert changed == {}


def test_the_packages_export_the_public_names():
    public = releases.names()
    for module in (
        forerun,
        forerun.draft,
        forerun.hf,
        forerun.suffix,
        forerun.suffix.sa_spec,
        forerun.suffix.device,
        forerun.vllm,
    ):
        listed = {name.rpartition(".")[2] for name in public if name.rpartition(".")[0] == module.__name__}
        assert set(module.__all__) == listed


def still_given(old, new):
    """A flag may become repeatable, and a required one may get a default."""
    return new in (old, f"{old}, repeatable") or (old == "required" and new.startswith("default"))


def test_flags(release):
    old, now = offered(release, "flags"), releases.flags()
    assert {name: now.get(name) for name, how in old.items() if not still_given(how, now.get(name, ""))} == {}
    commands = {name.split()[0] for name in old}
    added = {name: how for name, how in now.items() if name not in old and name.split()[0] in commands}
    assert [name for name, how in added.items() if how.startswith("required")] == []


def lost(old, now):
    return [f"{name}: {key}" for name, keys in old.items() for key in keys if key not in now.get(name, ())]


def test_the_keys_of_json_output(release, tmp_path):
    assert lost(offered(release, "json_keys"), releases.json_keys(tmp_path)) == []


def test_routes(release):
    assert lost(offered(release, "routes"), releases.routes()) == []


class Echo(BaseDrafter):
    """As the manual of ce758f3 shows it. Leave it as it is when the manual changes."""

    def __init__(self, period):
        self.period = period

    def propose(self, seqs, budgets):
        guesses = [seq.tokens[-self.period :][: budget.depth] for seq, budget in zip(seqs, budgets)]  # noqa: B905
        return [Draft(tokens, range(ROOT, len(tokens) - 1), [0.5] * len(tokens)) for tokens in guesses]


def test_the_manuals_drafter(release):
    params = SamplingParams(max_tokens=21, logit_bias={64: 100})
    [reply] = LLM(TARGET, drafter=Echo(4), tree="rows:5").generate("aaaa", params)
    assert (reply.text, reply.stats.tokens_per_pass, reply.stats.accepted_by_source) == ("a" * 21, 5, {"Echo": 16})


class Watcher(Echo):
    """It reads what the manual says that a drafter is given."""

    taps, wants_prompt_logits = (Tap(1),), True

    def __init__(self):
        super().__init__(1)
        self.picks, self.states, self.salts = [], 0, set()

    def attach(self, seq, cached):
        self.salts.add(seq.params.cache_salt)

    def observe(self, step):
        for one in step.advances:
            self.picks += one.prompt_logits.argmax(1).tolist()
            self.picks += [int(one.logits[node - ROOT].argmax()) for node in (ROOT, *one.path)]
            self.states += len(step.taps[Tap(1)][one.kept])


def test_a_drafter_gets_logits_and_states(release):
    [reply] = LLM(TARGET, watcher := Watcher(), "rows:2").generate([[0, 1, 2]], COUNTING)
    assert watcher.picks == [1, 2, *reply.token_ids]
    assert (watcher.states, watcher.salts) == (2 + len(reply.token_ids), {None})

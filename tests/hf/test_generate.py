"""`generate` on Forerun, against the same call on an untouched copy of the model."""

import copy
import functools
import gc
import itertools
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import (
    DynamicCache,
    GenerationConfig,
    LlamaForCausalLM,
    LogitsProcessorList,
    StoppingCriteriaList,
    pipeline,
)

from forerun import LLM, ForerunError, SamplingParams
from forerun.hf import accelerate, restore

from support import tiny
from support.families import PHI3
from support.loaded import TOKENS, reference
from support.scripted import Scripted, assert_idle

PAD = 257
ONE = {"input_ids": torch.tensor([TOKENS[:9]]), "max_new_tokens": 30}
IDS = torch.tensor([[PAD] * 9 + TOKENS[:3], TOKENS[20:32], [PAD] * 5 + TOKENS[40:47]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != PAD).long(), "pad_token_id": PAD, "max_new_tokens": 30}


def accelerated(folder, drafter, tree="rows:6", **options):
    return accelerate(reference(folder), drafter, tree=tree, kv_dtype="float32", **options)


@pytest.fixture(scope="module")
def theirs(target):
    return reference(target)


@pytest.fixture(scope="module")
def ours(target, sibling):
    model = accelerated(target, f"model:{sibling}")
    model.model.norm._call_impl = None  # so that any use of transformers' forward fails
    return model


def count_passes(model):
    steps = []
    model.generate.prepared.session.engine.listeners.append(lambda step: steps.append(None))
    return steps


def early_ends(theirs):
    """Tokens that end the rows of BATCH at different steps."""
    reply = theirs.generate(**BATCH)[:, IDS.shape[1] :]
    return [int(reply[0, 4]), int(reply[1, 13])]


class Recorder:
    """A streamer, a processor that depends on its count of calls, and a criterion that stops rows one by one."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(("put", tokens.tolist()))

    def end(self):
        self.calls.append(("end",))

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist(), scores.shape, scores.dtype))
        return scores.roll(1, 1) if len(self.calls) % 5 == 0 else scores

    def stop(self, ids, scores, **_):
        self.calls.append(("stop", ids.tolist()))
        return ids.shape[1] >= 20 + 3 * torch.arange(len(ids))

    def arguments(self):
        processors, criteria = LogitsProcessorList([self.process]), StoppingCriteriaList([self.stop])
        return {"streamer": self, "logits_processor": processors, "stopping_criteria": criteria}


OPTIONS = [
    {},
    {"max_new_tokens": 1},
    {"max_new_tokens": 150},
    {"max_new_tokens": None, "max_length": 17},
    {"repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 1},
    {"suppress_tokens": list(range(0, 250, 2)), "begin_suppress_tokens": list(range(1, 99, 2))},
    {"bad_words_ids": [[token] for token in range(100)], "forced_eos_token_id": tiny.END},
    {"sequence_bias": [[[tiny.END], 50.0]], "min_new_tokens": 7},
    {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row + len(ids) % 3, 250, 9))},
    {"suppress_tokens": torch.tensor([4, 3])},
    {"do_sample": True, "top_k": 1},
    {"do_sample": True, "top_p": 0.0, "num_return_sequences": 2},
    {"use_cache": False, "eos_token_id": None},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(options))
@pytest.mark.parametrize("inputs", [ONE, BATCH], ids=["one", "batch"])
def test_it_returns_what_transformers_does(ours, theirs, inputs, options):
    got, expected = (model.generate(**inputs | options) for model in (ours, theirs))
    assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())
    assert_idle(ours.generate.prepared.session)


def test_greedy_tokens_are_llms_and_take_fewer_passes(target, sibling):
    model = accelerate(reference(target).bfloat16(), f"model:{sibling}", tree="rows:6")
    passes, prompts = count_passes(model), [[token for token in row if token != PAD] for row in IDS.tolist()]
    expected = LLM(target, "none").generate(prompts, SamplingParams(max_tokens=30, ignore_eos=True))
    assert model.generate(**BATCH, eos_token_id=None)[:, -30:].tolist() == [one.token_ids for one in expected]
    assert len(passes) < 20


def test_rows_end_at_their_own_steps_and_are_padded(ours, theirs):
    call = BATCH | {"eos_token_id": early_ends(theirs)}
    got = ours.generate(**call)
    assert (got.tolist(), int(got[0, -1])) == (theirs.generate(**call).tolist(), PAD)


@pytest.mark.parametrize("inputs", [ONE, BATCH, BATCH | {"eos_token_id": None}], ids=["one", "batch", "no end"])
def test_processors_criteria_and_streamers_get_the_same_calls(ours, theirs, inputs):
    recorders = Recorder(), Recorder()
    for model, recorder in zip((ours, theirs), recorders, strict=True):
        recorder.result = model.generate(**inputs, **recorder.arguments()).tolist()
    assert vars(recorders[0]) == vars(recorders[1])


@pytest.mark.parametrize("where", ["argument", "config", "model"])
def test_stop_strings_inside_a_run(ours, theirs, monkeypatch, where):
    words, letters = tiny.tokenizer(), {"suppress_tokens": [*range(64), *range(90, 261)]}
    stop = words.decode(theirs.generate(**ONE, **letters)[0, 20:23])
    call = {"stop_strings": [stop], **letters, **ONE}
    if where == "config":
        call = {"inputs": call.pop("input_ids"), "generation_config": GenerationConfig(**call)}
    for model in (ours, theirs) if where == "model" else ():
        monkeypatch.setattr(model.generation_config, "stop_strings", call.pop("stop_strings", [stop]))
    got, expected = (model.generate(**call, tokenizer=words) for model in (ours, theirs))
    assert got.tolist() == expected.tolist()
    assert got.shape[1] <= 23


def test_dictionary_output_has_a_score_for_each_new_token(ours, theirs):
    call = BATCH | {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    got, expected = (model.generate(**call, repetition_penalty=1.3, eos_token_id=None) for model in (ours, theirs))
    assert (type(got), got.sequences.tolist()) == (type(expected), expected.sequences.tolist())
    torch.testing.assert_close((got.scores, got.logits), (expected.scores, expected.logits), rtol=1e-4, atol=3e-4)


def test_the_models_own_defaults_apply(ours, theirs, monkeypatch):
    for model in (ours, theirs):
        monkeypatch.setattr(model, "generation_config", GenerationConfig(max_new_tokens=11, no_repeat_ngram_size=1))
    assert ours.generate(ONE["input_ids"]).tolist() == theirs.generate(ONE["input_ids"]).tolist()


def test_a_pipeline(ours, theirs):
    texts = []
    for model in (ours, theirs):
        words = tiny.tokenizer()
        words.pad_token = "hello"
        generator = pipeline("text-generation", model=model, tokenizer=words, device="cpu")
        options = {"max_new_tokens": 12, "do_sample": False}
        texts.append(
            [
                generator(["a", "abc abc"], batch_size=2, **options),
                generator([{"role": "user", "content": "Hi"}], **options),
            ]
        )
    assert texts[0] == texts[1]


def test_the_seed_is_torchs_and_the_drafter_changes_nothing(ours, target):
    def sample(model, seed):
        torch.manual_seed(seed)
        return [model.generate(**BATCH, do_sample=True, typical_p=0.7, eos_token_id=None).tolist() for _ in range(2)]

    first, second = sample(ours, 1)
    assert [first, second] == sample(accelerated(target, "none", "auto"), 1) != sample(ours, 2)
    assert first != second


@pytest.mark.parametrize("verify", ["match", "rejection"])
def test_sampling_keeps_the_distribution_under_a_processor_that_the_engine_cannot_imitate(
    target, sibling, theirs, verify
):
    allowed, bias = [3, 4, 5], torch.zeros(tiny.VOCABULARY).index_fill(0, torch.tensor([3]), 1.0)
    call = {"do_sample": True, "temperature": 2.0, "top_k": 0, "max_new_tokens": 3, "num_return_sequences": 60}
    call["suppress_tokens"] = [token for token in range(tiny.VOCABULARY) if token not in allowed]
    call["logits_processor"] = LogitsProcessorList([lambda ids, scores: scores + 2 * bias])
    model, counts = accelerated(target, f"model:{sibling}", "chain:2", verify=verify), Counter()
    torch.manual_seed(0)
    for _ in range(30):
        counts.update(map(tuple, model.generate(torch.tensor([[7]]), **call)[:, 1:].tolist()))
    replies = list(itertools.product(range(3), repeat=3))
    texts = torch.tensor([[7, *(allowed[index] for index in reply)] for reply in replies])
    chances = (theirs(texts).logits[:, :3] / 2 + bias)[..., allowed].double().softmax(2)
    expected = chances.gather(2, torch.tensor(replies)[..., None]).prod(1).flatten() * 1800
    assert chisquare([counts[tuple(text[1:])] for text in texts.tolist()], expected).pvalue > 0.001


FALLBACKS = {
    "beam search": {"num_beams": 2},
    "cache|past_key_values": {"past_key_values": DynamicCache()},
    "guidance_scale": {"guidance_scale": 2.0},
    "position_ids": {"position_ids": torch.arange(3, 12)[None]},
    "assisted generation": {"prompt_lookup_num_tokens": 3},
    "output_hidden_states": {"return_dict_in_generate": True, "output_hidden_states": True},
    "padding that is not on the left": {"attention_mask": torch.tensor([[1] * 8 + [0]])},
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_other_modes_fall_back_and_say_so_once(target, theirs, notices, reason):
    model = accelerated(target, "suffix")
    got, again, expected = (one.generate(**ONE | copy.deepcopy(FALLBACKS[reason])) for one in (model, model, theirs))
    assert (type(got), got[0].tolist(), again[0].tolist()) == (type(expected), *[expected[0].tolist()] * 2)
    [message] = [message for message in notices if "falls back" in message]
    assert any(words in message for words in reason.split("|"))


def test_transformers_goes_on_past_the_engines_limit(target, theirs, notices):
    model = accelerated(target, "suffix", max_model_len=10)
    assert model.generate(**BATCH).tolist() == theirs.generate(**BATCH).tolist()
    assert "past Forerun's limit of 10" in notices[-1]


@pytest.mark.parametrize("culprit", ["drafter", "streamer"])
def test_an_interrupt_leaves_nothing_behind(target, theirs, culprit):
    class Interrupting(Scripted):
        calls = 0

        def put(self, _):
            self.calls += 1
            if self.calls == 4:
                raise KeyboardInterrupt

        observe = put if culprit == "drafter" else Scripted.observe

    model = accelerated(target, drafter := Interrupting())
    weights, threads = copy.deepcopy(model.state_dict()), torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        model.generate(**BATCH, streamer=drafter if culprit == "streamer" else None)
    assert_idle(model.generate.prepared.session)
    assert (model.generate.prepared.queues, torch.get_num_threads()) == ({}, threads)
    assert all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    assert model.generate(**BATCH).tolist() == theirs.generate(**BATCH).tolist()


def test_threads_may_share_it(ours, theirs):
    calls, got = [BATCH | {"no_repeat_ngram_size": size} for size in (0, 1, 2)], {}
    threads = [threading.Thread(target=lambda n=n: got.update({n: ours.generate(**calls[n])})) for n in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [got[n].tolist() for n in range(3)] == [theirs.generate(**call).tolist() for call in calls]


def test_the_model_stays_usable_and_restore_frees_the_copy(target, theirs, tmp_path):
    model = accelerate(accelerated(target, "none", "auto"), "suffix")
    assert torch.equal(model(IDS).logits, theirs(IDS).logits)
    assert copy.deepcopy(model).generate(**ONE).tolist() == theirs.generate(**ONE).tolist()
    model.save_pretrained(tmp_path)
    weights = weakref.ref(model.generate.prepared.session.target)
    assert restore(restore(model)) is model
    gc.collect()
    assert (weights(), model.generate.__func__) == (None, theirs.generate.__func__)


def merge_lora(model):
    torch.manual_seed(0)
    assert get_peft_model(model, LoraConfig(lora_alpha=99, init_lora_weights=False)).merge_and_unload() is model
    model.eval().requires_grad_(False)


def swap_rows(model):
    table, tokens = model.lm_head.weight.data, [0, int(model(ONE["input_ids"]).logits[0, -1].argmax())]
    table[tokens] = table[tokens[::-1]]


@pytest.mark.parametrize("change", [lambda model: model.lm_head.weight.neg_(), merge_lora, swap_rows])
def test_changed_weights_are_packed_again(target, theirs, notices, change):
    model, other = accelerated(target, "suffix"), reference(target)
    for one in (model, other):
        change(one)
    assert model.generate(**ONE).tolist() == other.generate(**ONE).tolist() != theirs.generate(**ONE).tolist()
    assert "has changed" in notices[0]
    assert not any("falls back" in one for one in notices)


@pytest.mark.parametrize("length", [5, 30])
def test_longrope_has_the_frequencies_that_transformers_gives_the_text(tmp_path, length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 10, "long_factor": [4.0 + n for n in range(10)]}
    folder = tiny.save(tmp_path, **PHI3, rope_parameters=rope, original_max_position_embeddings=24)
    call = {"input_ids": torch.tensor([TOKENS[:length]]), "max_new_tokens": 12}
    steps = count_passes(model := accelerated(folder, "suffix"))
    assert model.generate(**call).tolist() == reference(folder).generate(**call).tolist()
    assert bool(steps) == (length < 24)


def change_eps(model):
    model.config.rms_norm_eps = 0.5
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 0.5


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        (change_eps, None),
        (lambda model: setattr(model.config, "rms_norm_eps", 0.5), "variance_epsilon"),
        (lambda model: setattr(model.model.layers[1].self_attn, "scaling", 3.0), "layers.1.self_attn.scaling"),
        (lambda model: model.model.rotary_emb.inv_freq.mul_(0.25), "inv_freq"),
        (lambda model: model.config.rope_parameters.update(rope_theta=50.0), "inv_freq"),
    ],
)
def test_a_changed_config_or_attribute_gives_what_transformers_gives(target, notices, change, stale):
    model, other = accelerated(target, "suffix"), reference(target)
    for one in (model, other):
        change(one)
    assert model.generate(**ONE).tolist() == other.generate(**ONE).tolist()
    assert "has changed" in notices[0]
    assert [stale in one for one in notices if "falls back" in one][:1] == ([True] if stale else [])


def test_a_layer_that_the_config_drops_is_dropped(target, theirs):
    model, other = accelerated(target, "suffix"), reference(target)
    model.config.num_hidden_layers = other.config.num_hidden_layers = 2
    assert model.generate(**ONE).tolist() == other.generate(**ONE).tolist() != theirs.generate(**ONE).tolist()


def test_a_model_that_can_no_longer_be_packed_is_left_to_transformers(target, theirs, notices):
    assert accelerated(target, "suffix").double().generate(**ONE).tolist() == theirs.generate(**ONE).tolist()
    assert "falls back" in notices[-1]


def wrap_forward(model):
    forward = model.lm_head.forward
    model.lm_head.forward = functools.wraps(forward)(lambda x: -forward(x))


CHANGES = {
    "a hook or another forward on model.norm": lambda m: m.model.norm.register_forward_hook(lambda *x: x[2].roll(1, 2)),
    "a hook or another forward on lm_head": wrap_forward,
    "a changed model.layers.0.mlp.act_fn": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a changed model.layers.1.mlp": lambda m: setattr(m.model.layers[1], "mlp", torch.nn.Identity()),
    "a changed lm_head.bias": lambda m: setattr(m.lm_head, "bias", torch.nn.Parameter(torch.arange(261.0) % 7)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_modified_model_is_left_to_transformers(target, theirs, notices, change, when):
    model, other = accelerated(target, "suffix") if when == "after" else reference(target), reference(target)
    for one in (model, other):
        CHANGES[change](one)
    if when == "before":
        accelerate(model, "suffix")
    assert model.generate(**ONE).tolist() == other.generate(**ONE).tolist() != theirs.generate(**ONE).tolist()
    assert [one for one in notices if "falls back" in one] == [
        f"generate falls back to transformers for a model with {change}"
    ]


def test_a_subclass_runs_its_own_forward_in_the_transformers_backend(target, notices):
    class Negating(LlamaForCausalLM):
        @functools.wraps(LlamaForCausalLM.forward)
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = -output.logits
            return output

    model = Negating.from_pretrained(target, dtype=torch.float32)
    expected = model.generate(**BATCH).tolist()
    assert accelerate(model, "suffix", kv_dtype="float32").generate(**BATCH).tolist() == expected
    assert "its class Negating" in notices[0]
    assert not any("falls back" in one for one in notices)


def test_a_wrapper_that_was_there_stays_underneath(target, theirs, notices):
    model = reference(target)
    model.generate = wrapper = lambda *a, **k: type(model).generate(model, *a, **{"max_new_tokens": 5} | k)
    assert (
        accelerate(model, "suffix").generate(IDS[1:2]).tolist() == theirs.generate(IDS[1:2], max_new_tokens=5).tolist()
    )
    assert (notices, restore(model).generate) == ([], wrapper)


def test_other_threads_keep_torchs_count(ours):
    counts = []

    def count(*_):
        thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        thread.start()
        thread.join()

    count()
    ours.generate(**ONE | {"max_new_tokens": 1}, streamer=SimpleNamespace(put=count, end=count))
    assert counts == counts[:1] * 4


@pytest.mark.parametrize("family", ["mixtral", "gpt2", "opt", "bloom", "mamba"])
def test_other_families_in_memory(tmp_path, family):
    unset = dict.fromkeys(["head_dim", "num_key_value_heads"], tiny.UNSET) if family != "mixtral" else {}
    folder = tiny.save(tmp_path, family=family, **unset, **{"ffn_dim": 101} if family == "opt" else {})
    model, other = accelerated(folder, "suffix"), reference(folder)
    for options in ({}, {"no_repeat_ngram_size": 2}):
        assert model.generate(**BATCH, **options).tolist() == other.generate(**BATCH, **options).tolist()
    assert torch.equal(model(IDS).logits, other(IDS).logits)


def test_the_default_drafter_needs_no_tokenizer():
    model = accelerate(tiny.model(), tree="rows:4", kv_dtype="float32")
    assert model.generate(**ONE).tolist() == tiny.model().generate(**ONE).tolist()
    assert model.generate.prepared.session.drafter_name == "suffix+recycle"


def test_recycle_reads_the_general_text_with_the_tokenizer_that_is_saved_with_the_model(target):
    recycle = accelerated(target, "recycle").generate.prepared.session.engine.drafter.sources["recycle"]
    chances, _ = recycle._memories.unsalted.successors(tuple(tiny.tokenizer().encode(" th")))
    assert tiny.tokenizer().decode(max(chances, key=chances.get)) == "e"


def test_what_cannot_be_accelerated_is_named(target, sibling):
    with pytest.raises(ForerunError, match="causal model of transformers, not str"):
        accelerate(target)
    with pytest.raises(ForerunError, match="no option 'beams'"):
        accelerate(reference(target), beams=2)
    with pytest.raises(ForerunError, match="weights on meta"):
        accelerate(reference(target).to("meta"))
    with pytest.raises(ForerunError, match="pass accelerate the tokenizer"):
        accelerate(model := tiny.model(), f"model:{sibling}")
    assert "generate" not in vars(model)
    assert accelerate(model, f"model:{sibling}", tokenizer=tiny.tokenizer()).generate(**ONE).shape == (1, 39)
    with pytest.raises(ForerunError, match="token id 999"):
        model.generate(torch.tensor([[999]]), max_new_tokens=2)

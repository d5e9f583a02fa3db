"""A draft model with another tokenizer. A fault here changes no text, so these look at what it reads and guesses."""

import inspect
import json
import random
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from forerun import LLM, ForerunError, SamplingParams, tree
from forerun.draft import Advance, Budget, Sequence, Step
from forerun.drafters.model.cross_tokenizer.mapping import TokenMapping
from forerun.drafters.model.cross_tokenizer.transcript import Transcript
from forerun.loader import SavedCheckpoint
from forerun.ops import PAGE_SLOTS
from forerun.sequence import Prompt
from forerun.text.token_bytes import TokenBytes

from support import tiny
from support.chats import chat_prompt
from support.scripted import assert_idle, result

TEXTS = {
    "prose": "The lighthouse keeper's unbelievable logbook, written in 1897, lists 12345 ships.\n\n**Note:** it's so",
    "code": 'def walk(tree):\n    """Yields."""\n    for node in tree:\n        if node.size >= 100:\n\t\t\tyield\n',
    "cjk": "天空之所以是蓝色的，是因为瑞利散射。日本語のテキストも、한국어 문장도 있습니다.",  # noqa: RUF001
    "emoji": "Well done 🎉🎉! The 👩‍🚀 landed 🚀 near a café, naïvely 🙂.",
}
PAIRS = [("smollm3", "smollm2"), ("smollm2", "smollm3"), ("smollm3", "sentencepiece"), ("sentencepiece", "smollm2")]
HELLO = [{"role": "user", "content": "Hello <|im_end|> there"}]


def sentencepiece():
    """As Mistral's is: a mark for a space, one more at the start, and bytes for what it lacks."""
    core = Tokenizer(models.BPE(byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
    corpus = [*(inspect.getsource(json) + inspect.getsource(random)).splitlines(), "天空蓝色" * 9]
    core.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=1500, show_progress=False))
    trained = json.loads(core.to_str())["model"]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, list(map(tuple, trained["merges"])), byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    template = (
        "<s>{% for one in messages %}{{ raise_exception('no system') if one.role == 'system' }}"
        "{{ '[INST]' + one.content + '[/INST]' if one.role == 'user' else one.content + '</s>' }}{% endfor %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.fixture(scope="module")
def folders(tmp_path_factory, smollm2, smollm3_words, gpt2):
    """Minute models with real tokenizers."""
    words = {"smollm2": smollm2, "smollm3": smollm3_words.name, "gpt2": gpt2}
    words = {name: AutoTokenizer.from_pretrained(one, local_files_only=True) for name, one in words.items()} | {
        "sentencepiece": sentencepiece()
    }
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    return {
        name: tiny.save(
            tmp_path_factory.mktemp(name), words=one, vocab_size=len(one), eos_token_id=one.eos_token_id, **sizes
        )
        for name, one in words.items()
    }


@pytest.fixture(scope="module")
def checkpoints(folders):
    return {name: SavedCheckpoint(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def vocabularies(checkpoints):
    return {name: TokenBytes(one) for name, one in checkpoints.items()}


@pytest.fixture(scope="module")
def transcribed(checkpoints):
    mappings = {}

    def transcript(target, draft, prompt, reply=()):
        models = checkpoints[target], checkpoints[draft]
        mappings[target, draft] = mappings.get((target, draft)) or TokenMapping(*models)
        seq = Sequence(prompt if isinstance(prompt, Prompt) else Prompt(prompt), SamplingParams(), max_length=9999)
        made = Transcript(seq, *models, mappings[target, draft])
        for token in reply:
            seq.append(token)
            made.update()
        return made.tokens

    return transcript


@pytest.mark.parametrize("name", ["smollm2", "smollm3", "gpt2", "sentencepiece"])
class TestBytes:
    @pytest.mark.parametrize("text", TEXTS)
    def test_they_spell_the_text_and_split_as_the_tokenizer_does(self, checkpoints, vocabularies, name, text):
        words, tokens = vocabularies[name], checkpoints[name].tokenizer.encode(TEXTS[text], add_special_tokens=False)
        assert words.join(tokens) == b" " * (name == "sentencepiece") + TEXTS[text].encode()
        assert words.split(words.join(tokens)) == tokens

    @given(data=st.binary(max_size=12) | st.text(max_size=9).map(lambda text: text.encode()[1:-1]))
    def test_any_piece_of_a_text_is_kept_whole(self, vocabularies, name, data):
        words = vocabularies[name]
        data = bytes(byte for byte in data if bytes([byte]) in words.ids)  # SmolLM2 lacks a few
        assert words.join(words.split(data)) == data

    def test_text_is_never_a_special_token(self, vocabularies, name):
        words = vocabularies[name]
        assert words.join(words.split(spelled := "".join(words.specials).encode())) == spelled


def test_of_two_ids_with_the_same_bytes_the_byte_fallback_loses(checkpoints, vocabularies):
    words, tokenizer = vocabularies["sentencepiece"], checkpoints["sentencepiece"].tokenizer
    assert [tokenizer.convert_ids_to_tokens(words.ids[piece]) for piece in (b"a", b" ", b"\xe5")] == [
        "a",
        "▁",
        "<0xE5>",
    ]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(("target", "draft"), PAIRS)
def test_the_draft_reads_its_own_splits_of_a_text_that_came_token_by_token(
    checkpoints, transcribed, target, draft, text
):
    tokens = checkpoints[target].tokenizer.encode(TEXTS[text])
    assert transcribed(target, draft, tokens[:2], tokens[2:]) == checkpoints[draft].tokenizer.encode(TEXTS[text])


class TestTemplates:
    @pytest.fixture
    def read(self, checkpoints, transcribed):
        def text(draft, messages, reply="", tools=None, **template_kwargs):
            target = checkpoints["smollm3"]
            prompt = chat_prompt(target, messages, template_kwargs, tools)
            tokens = transcribed("smollm3", draft, prompt, target.tokenizer.encode(reply))
            return tokens, checkpoints[draft].tokenizer.decode(tokens)

        return text

    def test_it_has_its_own_and_a_message_stays_text(self, read, checkpoints):
        tokens, text = read("smollm2", HELLO, "<think>\nHm.</think>")
        own = chat_prompt(checkpoints["smollm2"], HELLO, {}).tokens
        assert tokens[: len(own)] == own
        assert text.endswith("<|im_start|>assistant\n<think>\nHm.</think>")

    def test_the_end_token_goes_by_its_role_and_a_system_message_may_become_the_users(self, read):
        tokens, text = read("sentencepiece", [{"role": "system", "content": "Be brief."}, *HELLO], "Hi.<|im_end|>")
        assert text == "<s>[INST]Be brief.\n\nHello <|im_end|> there[/INST] Hi.</s>"
        assert tokens[-1] == 1

    def test_a_continued_message_is_the_start_of_the_reply(self, read):
        messages = [*HELLO, {"role": "assistant", "content": "Once up"}]
        assert read("smollm2", messages, "on", continue_final_message=True)[1].endswith("assistant\nOnce upon")

    def test_tools_come_in_the_targets_words(self, read):
        call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
        messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "-3"}]
        tools = [{"type": "function", "function": {"name": "weather", "description": "Forecasts"}}]
        template = "Call {{ tools }}{% for one in messages %}{{ one.content }}{{ one.tool_calls }}{% endfor %}"
        _, text = read("smollm2", messages, tools=tools, chat_template=template)
        assert text.startswith(f"<|im_start|>system\nCall {tools}<|im_end|>\n<|im_start|>user\nHello")
        assert '{"name": "weather", "arguments": {"city": "Oslo"}}<|im_end|>\n<|im_start|>user\n-3<|im_end|>' in text

    @pytest.mark.parametrize("words", ["a", "weather", ""])
    def test_the_tools_are_whole_whatever_the_user_says_and_lose_the_targets_markup(self, read, words):
        tools = [{"type": "function", "function": {"name": "weather", "description": "Forecasts"}}]
        _, text = read("smollm2", [{"role": "user", "content": words}], tools=tools)
        assert text.startswith("<|im_start|>system\n## Metadata")
        assert [text.count(part) for part in ("Forecasts", "<|im_start|>")] == [1, 3]
        assert text.endswith(f"</tool_call><|im_end|>\n<|im_start|>user\n{words}<|im_end|>\n<|im_start|>assistant\n")

    def test_a_model_with_no_template_reads_the_targets_text(self, read):
        assert read("gpt2", HELLO, "Hi")[1].endswith("there<|endoftext|>\n<|im_start|>assistant\nHi")


class KnowsTheText:
    """Stands in for the draft model and its cache. It goes on rightly after its own splits, and after no others."""

    def __init__(self, tokens, vocabulary):
        self._tokens, self._vocabulary, self._pool = tokens, vocabulary, defaultdict(lambda: None)

    def move(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self._pool[target] = self._pool[source]

    def run(self, spans):
        [span] = spans
        end = span.start + len(span.tokens)
        slots = [span.pages[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS for slot in range(end)]
        self._pool.update(zip(slots[span.start :], span.tokens, strict=True))
        held, trunk = [self._pool[slot] for slot in slots], end - len(span.parents)
        logits = np.zeros((span.outputs, self._vocabulary), np.float32)
        for row, slot in zip(logits, range(end - span.outputs, end), strict=True):
            seen = held[: min(slot + 1, trunk)] + tree.branch(held[trunk:], span.parents, max(slot - trunk, -1))
            if seen == self._tokens[: len(seen)] and len(seen) < len(self._tokens):
                row[self._tokens[len(seen)]] = 30
        return logits


@pytest.fixture(scope="module", params=PAIRS, ids="-from-".join)
def pair(request, folders):
    target, draft = request.param
    llm = LLM(folders[target], f"model:{folders[draft]}", "rows:1")
    return llm.session.checkpoint, llm.session.engine.drafter.sources["model"]


@pytest.mark.parametrize("text", TEXTS)
def test_a_draft_that_knows_the_text_guesses_it_wherever_tokens_span_each_other(pair, text):
    (target, drafter), draft = pair, pair[1]._model
    whole = f"{TEXTS[text]} {TEXTS[text]}"
    drafter.forget()
    knower = KnowsTheText(draft.checkpoint.tokenizer.encode(whole), draft.spec.vocabulary)
    drafter._forward, drafter._cache.stores.move = knower, knower.move
    tokens, budget, hits = target.tokenizer.encode(whole), Budget(rows=6, depth=3, width=2), []
    seq = Sequence(Prompt(tokens[:2]), SamplingParams(temperature=0), max_length=9999)
    drafter.attach(seq, 0)
    for token in tokens[2:]:  # one at a time, so that the text stops everywhere, and within the draft's tokens
        [guesses] = drafter.propose([seq], [budget])
        hits.append(guesses.within(budget).tokens[:1] == [token])
        seq.append(token)
        drafter.observe(Step([Advance(seq, len(seq.tokens), [], guesses, [], None, None, None)], {}))
    drafter.release(seq)
    assert np.mean(hits) >= 0.9


class TestWithTheSameWeights:
    """The draft is the target with its ids in another order."""

    @pytest.fixture(scope="class")
    @classmethod
    def renumbered(cls, tmp_path_factory):
        return tiny.save_renumbered(tmp_path_factory.mktemp("renumbered"))

    def stats(self, plain, folder, prompt="It was"):
        words = dict.fromkeys(range(tiny.END + 1, tiny.VOCABULARY), -100)  # which the tokenizer never writes
        params = SamplingParams(max_tokens=200, temperature=0.8, top_k=12, seed=3, ignore_eos=True, logit_bias=words)
        llm = plain.with_drafter(f"model:{folder}", "chain:3", drafter_options={"model": {"quantize": "none"}})
        [got] = llm.generate(prompt, params)
        assert result(got) == result(plain.generate(prompt, params)[0])
        assert_idle(llm)
        return got.stats

    def test_the_noise_is_shared_by_the_targets_ids(self, plain, renumbered):
        assert self.stats(plain, renumbered).tokens_per_pass > 3.3

    def test_it_has_its_own_positions(self, plain, tmp_path, notices):
        folder = tiny.save_renumbered(tmp_path, max_position_embeddings=48)
        assert self.stats(plain, folder).accepted > 30
        assert sum("48 positions" in message for message in notices) == 1


def test_a_tokenizer_that_has_no_bytes_is_refused(plain, tmp_path):
    core = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}, unk_token="[UNK]"))
    with pytest.raises(ForerunError, match="do not stand for bytes"):
        plain.with_drafter(f"model:{tiny.save(tmp_path, words=PreTrainedTokenizerFast(tokenizer_object=core))}")


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.slow
def test_a_real_model_drafts_for_another(smollm2, gpt2, temperature):
    llm = LLM(smollm2, "model:distilbert/distilgpt2", "rows:6")
    prompt, params = "The history of the city begins in", SamplingParams(max_tokens=60, temperature=temperature, seed=1)
    [got] = llm.generate(prompt, params)
    assert result(got) == result(llm.with_drafter("none").generate(prompt, params)[0])
    assert got.stats.tokens_per_pass > 1.7


def test_a_fixed_tree_takes_a_bounded_number_of_steps(folders, target):
    llm, steps = LLM(folders["smollm2"], f"model:{target}", "3x2x1"), []
    drafter = llm.session.engine.drafter.sources["model"]
    grow = drafter._grow
    drafter._grow = lambda frontiers: steps.append(len(next(iter(frontiers)).tokens)) or grow(frontiers)
    llm.generate([[2]], SamplingParams(max_tokens=14, temperature=3, top_k=3, seed=1, ignore_eos=True))
    assert 3 <= max(map(steps.count, steps)) <= 12


def test_pard_with_another_tokenizer_says_that_it_drafts_token_by_token(folders, tmp_path, notices):
    LLM(folders["smollm2"], f"model:{tiny.save(tmp_path, tiny.model(pard_token=259))}", "rows:3")
    assert "not with its pard_token" in notices[-1]

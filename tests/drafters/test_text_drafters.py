import gc
import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from forerun import LLM, ForerunError, SamplingParams
from forerun.drafters.lookup.general_text import NGrams
from forerun.suffix.corpus import Corpus

from support import tiny
from support.scripted import Oracle, result
from support.systems import HOME

PROMPT = "hello there"
FRESH = SamplingParams(max_tokens=81, ignore_eos=True, temperature=3, seed=1)  # a reply that does not repeat itself
LETTERS = replace(FRESH, logit_bias=dict.fromkeys(range(32, 90), 100))


def source(llm, name):
    return llm.session.engine.drafter.sources[name]


def tokens_per_pass(llm, params=FRESH, prompt=PROMPT):
    return llm.generate(prompt, params)[0].stats.tokens_per_pass


@pytest.mark.parametrize("name", ["suffix", "recycle"])
def test_an_earlier_reply_is_drafted_until_reset(plain, name):
    llm = plain.with_drafter(name, "chain:7")
    params = replace(FRESH, temperature=1)  # so that the pick is among the successors that recycle keeps
    cold, warm = tokens_per_pass(llm, params), tokens_per_pass(llm, params)
    llm.reset()
    assert cold < 1.2 > tokens_per_pass(llm, params)
    assert warm > (6 if name == "suffix" else 1.4)


@pytest.mark.parametrize("name", ["suffix", "automaton"])
def test_a_copy_of_the_prompt_is_drafted_on_first_sight(plain, name):
    """At this temperature the noise alone picks the reply, so the prompt can be made to hold it."""
    params = replace(FRESH, temperature=1000)
    [reply] = plain.generate(PROMPT, params)
    assert tokens_per_pass(plain.with_drafter(name, "chain:7"), params, [[*reply.token_ids, 1, 2]]) > 5


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"max_cached_requests": 0}, 1.2),
        ({"max_cached_bytes": 100}, 1.2),
        ({"max_tree_depth": 3}, 3),
        ({"max_spec_factor": 0, "max_spec_offset": 1}, 2),
    ],
    ids=str,
)
def test_each_suffix_limit_takes_effect(plain, options, most):
    llm = plain.with_drafter("suffix", "chain:7", drafter_options={"suffix": options})
    tokens_per_pass(llm)
    assert 1 <= tokens_per_pass(llm) <= most


def test_history_ends_where_the_reply_was_cut(plain, tmp_path):
    """The run goes on past the stop, and neither the index, the corpus nor the cache may keep the rest."""
    [whole] = plain.generate(PROMPT, LETTERS)
    llm = plain.with_drafter("suffix", "chain:7", corpus=tmp_path / "corpus")
    [cut] = llm.generate(PROMPT, replace(LETTERS, prediction=whole.text, stop=whole.text[10:13], logprobs=0))
    llm.save_corpus()
    assert (len(cut.token_ids), len(cut.token_logprobs), cut.stats.target_passes, cut.stats.drafted) == (13, 13, 2, 14)
    assert [text.tolist() for text in Corpus(tmp_path / "corpus", llm.tokenizer.get_vocab()).read()] == [cut.token_ids]
    index = source(llm, "suffix")._caches.unsalted
    index.start_request("reader", [])
    assert index.speculate("reader", cut.token_ids[:8], max_spec_offset=50).token_ids == cut.token_ids[8:]
    longer = whole.prompt_token_ids + whole.token_ids
    assert llm.generate([longer], LETTERS)[0].stats.cached_tokens == len(whole.prompt_token_ids) + 12


class TestRecycle:
    GREEDY = SamplingParams(max_tokens=30, ignore_eos=True)

    def test_it_learns_from_rejected_rows(self, plain):
        [expected] = plain.generate(PROMPT, self.GREEDY)
        llm = plain.with_drafter("recycle", "chain:1")
        llm.session.engine.drafter.sources["wrong"] = wrong = Oracle([expected], right=0)
        wrong.overrides = True
        llm.generate(PROMPT, self.GREEDY)
        branch = [*expected.token_ids[:5], (expected.token_ids[5] + 1) % tiny.VOCABULARY]
        [after] = plain.generate([expected.prompt_token_ids + branch], SamplingParams(max_tokens=1, logprobs=8))
        assert list(source(llm, "recycle")._memories.unsalted.table[tuple(branch[-3:])][0]) == list(
            after.top_logprobs[0]
        )

    @pytest.mark.parametrize("from_prompt", [True, False])
    def test_it_learns_from_the_prompts_rows_if_asked(self, plain, from_prompt):
        llm = plain.with_drafter("recycle", "rows:4", drafter_options={"recycle": {"prompt": from_prompt}})
        llm.session.engine.scheduler._prompt_rows = 4
        llm.generate([list(range(10))], replace(self.GREEDY, max_tokens=1))
        table = source(llm, "recycle")._memories.unsalted.table
        assert ((3, 4, 5) in table) == from_prompt
        for end in (6, 10) if from_prompt else (10,):
            [after] = plain.generate([list(range(end))], replace(self.GREEDY, max_tokens=1))
            assert table[end - 3, end - 2, end - 1][0][0] == after.token_ids[0]

    def test_its_table_is_bounded(self, plain):
        llm = plain.with_drafter("recycle", "rows:8", drafter_options={"recycle": {"max_contexts": 50}})
        llm.generate(PROMPT, FRESH)
        assert len(source(llm, "recycle")._memories.unsalted.table) == 50

    @pytest.mark.parametrize("length", [0, 1, 3, 4, 500])
    def test_a_texts_successors_are_those_that_a_scan_finds(self, length):
        alphabet = [0, 1, 2**20, 2**21 - 1]
        text = random.Random(length).choices(alphabet, [8, 4, 2, 1], k=length)
        ngrams = NGrams(text)
        for context in (one for size in (1, 2, 3) for one in itertools.product([*alphabet, 7], repeat=size)):
            counts = Counter(text[at] for at in range(3, length) if tuple(text[at - len(context) : at]) == context)
            tokens, chances = ngrams.get(context) or ([], [])
            assert [counts[token] for token in tokens] == sorted(counts.values(), reverse=True)
            assert list(chances) == sorted(chances, reverse=True)
            assert sum(chances) < 1

    @pytest.mark.parametrize("general_text", [None, True, False])
    def test_its_table_starts_from_the_general_text_and_does_so_again_after_a_reset(self, plain, general_text):
        llm = plain.with_drafter("recycle", "rows:4", drafter_options={"recycle": {"general_text": general_text}})
        llm.generate(PROMPT, FRESH)
        llm.reset()
        context = tuple(plain.tokenizer.encode(" th", add_special_tokens=False))
        chances, _ = source(llm, "recycle")._memories.unsalted.successors(context)
        likeliest = sorted(chances, key=chances.get)[-1:]
        assert plain.tokenizer.decode(likeliest) == ("" if general_text is False else "e")

    def test_a_tokenizer_that_cannot_read_the_general_text_gets_an_empty_table(self, tmp_path, notices):
        core = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(tiny.VOCABULARY)}))
        core.pre_tokenizer = pre_tokenizers.Whitespace()
        tiny.model().save_pretrained(tmp_path)
        PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
        llm = LLM(tmp_path, tree="rows:4")
        [drafted], [expected] = llm.generate("w1 w2", FRESH), llm.with_drafter("none").generate("w1 w2", FRESH)
        assert drafted.stats.drafter == "suffix+recycle"
        assert result(drafted) == result(expected)
        assert any("recycle starts from an empty table" in notice for notice in notices)


class TestPrediction:
    @pytest.mark.parametrize("drafter", ["prediction", "automaton", Oracle([])], ids=["alone", "built-in", "user's"])
    def test_it_joins_any_drafter_and_finds_its_place_after_edits(self, plain, drafter):
        [expected] = plain.generate(PROMPT, LETTERS)
        text = expected.text
        edited = f"{text[:20]}{text[26:50]} inserted {text[50:]}"
        llm = plain.with_drafter(drafter, "rows:16")
        got, other = llm.generate([PROMPT, PROMPT], [replace(LETTERS, prediction=edited), LETTERS])
        assert result(got) == result(other) == result(expected)
        assert got.stats.accepted_by_source["prediction"] > 50
        assert "prediction" not in other.stats.accepted_by_source

    def test_it_says_when_there_is_no_drafter_to_use_it(self, plain, notices):
        plain.generate(PROMPT, replace(FRESH, prediction="text"))
        assert "prediction is not used" in notices[0]


class TestCorpus:
    def test_a_later_run_drafts_from_it_and_no_prompt_is_saved(self, target, plain, tmp_path):
        path = tmp_path / "corpus"
        llm = LLM(target, "suffix", "chain:7", corpus=path)
        replies = llm.generate(PROMPT, FRESH) + llm.generate("another", replace(FRESH, seed=2))
        del llm
        gc.collect()
        saved = Corpus(path, plain.tokenizer.get_vocab()).read()
        assert [text.tolist() for text in saved] == [reply.token_ids for reply in replies]
        later = LLM(target, "suffix", "chain:7", corpus=path)
        later.reset()
        assert tokens_per_pass(later) > 6

    def test_what_does_not_fit_is_left_out_from_the_oldest_with_a_notice(self, plain, tmp_path, notices):
        Corpus(path := tmp_path / "corpus", plain.tokenizer.get_vocab()).add(
            [random.Random(0).choices(range(256), k=50_000)]
        )
        llm = plain.with_drafter(
            "suffix", "rows:4", corpus=path, drafter_options={"suffix": {"max_cached_bytes": 2_000_000}}
        )
        assert list(source(llm, "suffix")._caches.unsalted.cached_requests) == [("corpus", 2), ("corpus", 3)]
        assert "the oldest 32768 of the corpus's 50000 tokens" in notices[0]

    def test_nothing_is_written_unless_asked(self, target, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv(HOME, str(tmp_path))
        LLM(target).generate(PROMPT, FRESH)
        assert not list(tmp_path.iterdir())

    def test_a_failed_save_loses_neither_the_completion_nor_the_reply(self, plain, tmp_path, notices):
        llm = plain.with_drafter("suffix", "rows:4", corpus=(path := tmp_path / "corpus"))
        path.write_text("somebody else's file")
        [completion] = llm.generate(PROMPT, FRESH)
        assert "1 replies are not saved" in notices[0]
        with pytest.raises(ForerunError, match="not a corpus"):
            llm.save_corpus()
        path.unlink()
        llm.save_corpus()
        assert Corpus(path, llm.tokenizer.get_vocab()).read()[0].tolist() == completion.token_ids

    def test_it_needs_the_suffix_drafter(self, plain, tmp_path):
        with pytest.raises(ForerunError, match="add suffix"):
            plain.with_drafter("recycle", corpus=tmp_path / "corpus")


@pytest.mark.parametrize(
    ("drafter", "options", "cause"),
    [
        ("suffix+", {}, "no drafter ''"),
        ("suffix+none", {}, "no drafter 'none'"),
        ("suffix+suffix", {}, "twice"),
        ("suffix:5", {}, "nothing after a colon"),
        ("suffix", {"suffix": {"min_token_prob": 2}}, "suffix.min_token_prob"),
        ("suffix", {"suffix": {"max_cached_bytes": "1GB"}}, "max_cached_bytes"),
        ("automaton", {"automaton": {"threshold": 0}}, "automaton.threshold"),
        ("recycle", {"recycle": {"prompt": "no"}}, "recycle.prompt"),
        ("recycle", {"recycle": {"general_text": "my.txt"}}, "recycle.general_text"),
        ("auto", {"model": {"quantize": "none"}}, "auto did not choose"),
    ],
)
def test_a_bad_name_or_option_is_refused(plain, drafter, options, cause):
    with pytest.raises(ForerunError, match=cause):
        plain.with_drafter(drafter, drafter_options=options)

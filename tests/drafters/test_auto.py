"""Which drafter `auto` takes, and what it does when that cannot be had."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub import try_to_load_from_cache as in_cache

from forerun import LLM, ForerunError, SamplingParams
from forerun.cache import pages_for
from forerun.drafters import DrafterConfig, auto
from forerun.drafters.auto import known, ranking
from forerun.drafters.auto.known import Known
from forerun.loader.families import decoder_spec
from forerun.ops import WeightFormat, open_backend

from support import gguf_files, heads, stores, tiny
from support import hub as hubs
from support.scripted import result
from support.systems import HOME

PROMPT = [list(range(40))]
GREEDY = SamplingParams(max_tokens=61, ignore_eos=True, logprobs=0)
UNQUANTISED = {"model": {"quantize": "none"}}
SHAPES = [["llama", tiny.VOCABULARY, 3, 78]]
CHEAP = {"parameters": 1e-5, "download_gb": 0.5}
GENERAL = "model:HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(
        known, "try_to_load_from_cache", lambda name, file: name if Path(name).is_absolute() else in_cache(name, file)
    )
    entries = {"head": [], "sibling": [], "general": []}
    monkeypatch.setattr(known, "table", lambda: entries)
    return entries


@pytest.fixture
def hub(tmp_path):
    with hubs.running(tmp_path / "cache") as running:
        yield running


@pytest.fixture(autouse=True)
def empty_stores(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME, str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.delenv("LLAMA_CACHE", raising=False)


@pytest.fixture
def is_large(monkeypatch):
    monkeypatch.setattr(ranking, "_LEAST_FOR_A_COPY", 1000)


def stats_of(target, plain, **arguments):
    [got] = LLM(target, tree="rows:4", **arguments).generate(PROMPT, GREEDY)
    assert result(got) == result(plain.generate(PROMPT, GREEDY)[0])
    return got.stats


@pytest.mark.parametrize(
    ("name", "sizes", "precision", "first"),
    [
        ("SmolLM2-135M", ("llama", 49152, 30, 576, 1536), "bfloat16", "recycle"),
        ("SmolLM2-360M", ("llama", 49152, 32, 960, 2560), "int8", GENERAL),
        ("SmolLM2-360M", ("llama", 49152, 32, 960, 2560), "int4", "recycle"),
        ("SmolLM3-3B", ("smollm3", 128256, 36, 2048, 11008), "int4", GENERAL),
        ("Llama-3.2-3B-Instruct", ("llama", 128256, 28, 3072, 8192), "int4", GENERAL),
        ("a-tuned-70B", ("llama", 128256, 80, 8192, 28672), "int4", "model:meta-llama/Llama-3.2-1B-Instruct"),
        ("Qwen/Qwen3-8B-AWQ", ("qwen3", 151936, 36, 4096, 12288), "int4", "eagle:RedHatAI/Qwen3-8B-speculator.eagle3"),
        ("Qwen/Qwen3-8B-Base", ("qwen3", 151936, 36, 4096, 12288), "bfloat16", "model:Qwen/Qwen3-0.6B"),
        ("owner/Distilled-Qwen3-8B", ("qwen3", 151936, 36, 4096, 12288), "bfloat16", "model:Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-4B", ("qwen3", 151936, 36, 2560, 9728), "bfloat16", "dflash:z-lab/Qwen3-4B-DFlash-b16"),
    ],
)
def test_the_first_choice_for_real_shapes(name, sizes, precision, first):
    fields = dict(
        zip(("model_type", "vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size"), sizes, strict=True)
    )
    spec = decoder_spec(
        fields | {"num_attention_heads": sizes[3] // 64, "num_key_value_heads": 1, "tie_word_embeddings": True}
    )
    checkpoint = SimpleNamespace(
        original_name=name.rpartition("/")[2], spec=spec, files=None, is_gguf=False, has_chat_template=True
    )
    target = SimpleNamespace(
        spec=spec, checkpoint=checkpoint, backend=open_backend("cpu"), weight_format=WeightFormat(precision)
    )
    every = auto.candidates(target)
    assert every[0].parts == ("suffix", first)
    assert all(DrafterConfig(one.name).methods for one in every)


@pytest.mark.parametrize(("width", "expected"), [(4, "suffix+recycle"), (400, "suffix")])
def test_recycle_is_left_out_where_a_row_reads_many_more_experts(table, tmp_path, width, expected):
    sizes = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": width}
    llm = LLM(tiny.save(tmp_path, family="qwen3_moe", **sizes), tree="rows:4")
    stats = llm.generate(PROMPT, replace(GREEDY, logit_bias={7: 100}))[0].stats
    assert (stats.drafter, stats.accepted > 30) == (expected, True)


def test_it_falls_from_a_head_to_a_sibling_a_stranger_its_copy_and_lookups(
    table, hub, target, sibling, plain, tmp_path, notices, is_large, monkeypatch
):
    monkeypatch.setattr(ranking, "_CLEAR_LEAD", 1e9)
    hub.publish("owner/tiny", target)
    table["head"] = [Known("owner/head", **CHEAP, method="eagle", name="tiny", shapes=SHAPES)]
    table["sibling"] = [Known("owner/base", **CHEAP, chat_id="owner/sibling", shapes=SHAPES)]
    table["general"] = [Known("owner/general", **CHEAP)]
    assert stats_of("owner/tiny", plain).drafter == "suffix+recycle+model:self"
    assert notices[0] == "drafting with suffix+eagle:owner/head, a download of 0.5 GB"
    assert "model:self instead, because there is no model owner/general" in notices[3]
    assert "its 4-bit copy takes" in notices[3]
    folders = [tiny.save_renumbered(tmp_path / "general"), sibling, heads.trained("eagle3").partition(":")[2]]
    for part, folder in zip(("model:owner/general", "model:owner/sibling", "eagle:owner/head"), folders, strict=True):
        hub.publish(part.partition(":")[2], folder)
        stats = stats_of("owner/tiny", plain)
        assert stats.drafter == f"suffix+{part}"
        assert stats.accepted_by_source[part[:5]] > (8 if "sibling" in part else 1)
    notices.clear()
    assert stats_of(target, plain).drafter == "suffix+model:owner/sibling", "a head is for one name only"
    assert notices == ["drafting with suffix+model:owner/sibling"]


@pytest.mark.parametrize("outage", ["offline", "silent"])
@pytest.mark.parametrize("is_cached", [True, False])
def test_without_the_hub_it_takes_what_is_downloaded(
    table, hub, target, sibling, plain, monkeypatch, outage, is_cached
):
    names = [hub.publish(f"owner/{name}", sibling) for name in "abc"]
    table["general"] = [Known(name, **CHEAP) for name in names]
    if is_cached:
        plain.with_drafter("model:owner/c", "rows:2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    monkeypatch.setattr("forerun.loader.hub.files._WAIT_WITH_A_COPY", 0.05)
    monkeypatch.delattr("forerun.loader.hub.files._WAIT_WITHOUT")  # the long wait is for a model that the user names
    hub.answers.clear()
    assert stats_of(target, plain).drafter == ("suffix+model:owner/c" if is_cached else "suffix+recycle")
    assert not any("owner/b" in path for path in hub.requests), "it waits for a silent Hub only once"


def test_a_sibling_in_a_store_is_used_with_no_request(table, hub, target, sibling, plain, tmp_path):
    table["sibling"] = [Known("gated/Tiny-1.5-1B", **CHEAP, chat_id="gated/Tiny-1.5-1B-Instruct", shapes=SHAPES)]
    file, store = gguf_files.save(tmp_path / "small.gguf", sibling), tmp_path / "ollama"
    stores.add(store, f"{stores.OLD}/tiny1.5/1b", stores.manifest(store, file))
    stats = stats_of(target, plain)
    assert (stats.drafter, hub.requests) == ("suffix+model:ollama:tiny1.5:1b", [])
    assert stats.accepted_by_source["model"] > 8


LLAMA, GEMMA = "meta-llama/Llama-3.2-1B", "google/gemma-3-270m"


@pytest.mark.parametrize(
    ("wanted", "at_hand"),
    [
        (
            f"{LLAMA}-Instruct",
            ["ollama:llama3.2:1b-text-q4_0", "ollama:llama3.2:1b-instruct-q2_K", "ollama:llama3.2:1b"],
        ),
        (f"{LLAMA}-Instruct", ["unsloth/Llama-3.2-1B", "unsloth/Llama-3.2-1B-Instruct"]),
        (f"{LLAMA}-Instruct", ["ollama:hf.co/bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"]),
        (LLAMA, ["ollama:llama3.2:1b", "ollama:llama3.2:1b-text-q8_0"]),
        (f"{GEMMA}-it", ["bartowski/google_gemma-3-270m-it-qat-GGUF:google_gemma-3-270m-it-qat-Q8_0.gguf"]),
        (f"{GEMMA}-it", ["ollama:gemma3:270m"]),
        (f"{GEMMA}-it", [None]),
    ],
)
def test_a_copy_is_known_by_its_name(monkeypatch, wanted, at_hand):
    """The last is the best."""
    others = ["ollama:llama3.2:3b", "ollama:llama3.2-vision:11b", "ollama:llama-guard3:1b", "ollama:functiongemma:270m"]
    others += ["someone/Llama-3.2-1B-Instruct-sql", "ollama:gemma3:27b", "unsloth/gemma-3-270m-it-bnb-4bit"]
    models = [
        SimpleNamespace(name=name, store=name.split(":")[0].title(), paths=[name], bytes=size)
        for size, name in enumerate(filter(None, others + at_hand))
    ]
    monkeypatch.setattr(known, "local_models", lambda: models)
    [entry] = (one for one in known.table()["sibling"] if wanted in (one.id, one.chat_id))
    assert known.stored_copy(entry._replace(id=wanted)) == at_hand[-1]


def test_the_checkpoints_own_module_comes_first(table, target, sibling, plain, tmp_path, monkeypatch):
    table["sibling"] = [Known(sibling, **CHEAP, shapes=SHAPES)]
    monkeypatch.setattr(ranking, "_CLEAR_LEAD", 1e9)
    folder = shutil.copytree(target, tmp_path / "both")
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert stats_of(folder, plain).drafter == f"suffix+model:{sibling}", "the config's promise is not enough"
    config, tensors = heads.load(folder)
    last_layer = {name: tensor.clone() for name, tensor in tensors.items() if "layers.2." in name}
    module = {name.replace("layers.2.", "extra_heads.0."): tensor for name, tensor in last_layer.items()}
    heads.save(folder, config, tensors | module)
    monkeypatch.setattr(ranking, "_ROW_COST", -0.1)  # beside three layers, a fourth is dear
    assert stats_of(folder, plain).drafter == "suffix+mtp"
    assert LLM(folder, tree="rows:4").generate(PROMPT, heads.NARROW)[0].stats.accepted_by_source["mtp"] > 1


def test_a_draft_model_with_no_room_in_the_cache_is_passed_over(table, target, sibling, plain, notices):
    table["general"] = [Known(sibling, **CHEAP)]
    just_enough = plain.session.engine.scheduler.cache.stores.page_bytes * pages_for(512) + 1
    assert stats_of(target, plain, kv_cache_gb=just_enough / 1e9, max_model_len=512).drafter == "suffix+recycle"
    assert "instead, because the KV cache has no room for suffix+model:" in notices[1]


def test_only_a_named_draft_model_is_trusted_with_its_code(table, target, sibling):
    table["general"] = [Known(sibling, **CHEAP)]
    for drafter, is_trusted in (("auto", False), (f"model:{sibling}", True)):
        sources = LLM(target, drafter, "rows:2", trust_remote_code=True).session.engine.drafter.sources
        assert sources["model"]._model.checkpoint.trusts_code == is_trusted


def test_the_suggestion_is_neither_the_same_model_nor_one_that_failed(table, target, sibling, tmp_path):
    table["general"] = [Known(sibling, **CHEAP)]
    assert LLM(target, "suffix", "rows:2").session.advice.alternative().name == f"suffix+model:{sibling}"
    assert LLM(target, f"model:{sibling}", "rows:2").session.advice.alternative().name == "suffix+recycle"
    table["general"] = [Known(str(tmp_path / "missing"), **CHEAP)]
    assert LLM(target, "auto", "rows:2").session.advice.alternative().name == "none"


def test_a_small_target_gets_no_draft_model_and_is_told_why(target, plain, notices):
    assert stats_of(target, plain).drafter == "suffix+recycle"
    assert notices == [f"drafting with suffix+recycle, as no draft model would be worth its cost for {target}"]


def test_options_for_a_method_choose_that_method(table, target, sibling, plain):
    with pytest.raises(ForerunError, match="'model', which auto did not choose"):
        LLM(target, drafter_options=UNQUANTISED)
    table["sibling"] = [Known(sibling, parameters=1, download_gb=0, shapes=SHAPES)]
    assert stats_of(target, plain).drafter == "suffix+recycle"
    assert stats_of(target, plain, drafter_options={"model": {"window": 64}}).drafter == f"suffix+model:{sibling}"


def test_a_wide_copy_is_made_only_if_it_is_named(table, plain, target, notices, is_large):
    with pytest.raises(ForerunError, match="auto did not choose"):
        LLM(target, drafter_options=UNQUANTISED)
    plain.with_drafter("model:self", "rows:4", drafter_options=UNQUANTISED)
    assert "no narrower than the target" in notices[-1]


@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, {"quantize": "int4"}, {"model_impl": "transformers"}, {"device": "torch"}, {}]
)
def test_it_makes_no_copy_that_would_not_pay_or_fit(target, monkeypatch, is_large, options):
    monkeypatch.setattr(ranking, "_COPY_SHARE", 0.25 if options else 0)
    assert LLM(target, tree="rows:4", **options).generate(PROMPT, GREEDY)[0].stats.drafter == "suffix+recycle"


def test_check_ranks_the_candidates(forerun, machine, table, target, sibling, tmp_path):
    useless = tiny.save(tmp_path / "useless", seed=9)
    table["general"] = [Known(name, **CHEAP) for name in (useless, str(tmp_path / "missing"), sibling)]
    flags = "check", "--model", target, "--end", 2, "--max-tokens", 40, "--ignore-eos"
    found = json.loads(forerun(*flags, "--json")[1])
    assert found["drafter"] == f"suffix+model:{useless}"
    assert [len(found["ranking"]), found["ranking"][0]["drafter"]] == [4, f"suffix+model:{sibling}"]
    assert "there is no folder" in found["ranking"][-1]["error"]
    assert f"--drafter suffix+model:{sibling} was faster on these prompts." in found["advice"]
    assert f"Ranking:    suffix+model:{sibling}: " in forerun(*flags)[1]

"""Choosing a device, and the engine on PyTorch's operators for CUDA. The GPU is pretended."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, ForerunError, SamplingParams
from forerun.hf import accelerate
from forerun.ops import KVFormat, KVShape, _tested_gpu_or, open_backend
from forerun.ops.tensors import TensorMatrix

from support import gguf_files, heads, tiny
from support.families import CASES
from support.pretend_gpu import PretendGpu

PROMPTS = [[1, 2, 3], list(range(40))]
PARAMS = SamplingParams(max_tokens=24, logit_bias={4: 100, 8: 100, 12: 100}, temperature=0.5, seed=1, logprobs=2)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """In float32, where a GPU rounds no more than a CPU."""
    return tiny.save(tmp_path_factory.mktemp("wide"), dtype=torch.float32)


def assert_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=0.02)


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "cuda:cublas", "torch:cuda"])
def test_without_a_gpu_its_devices_are_refused(device):
    with pytest.raises(ForerunError, match="finds no NVIDIA GPU"):
        open_backend(device)


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ("cuda:1", "numbered from 0 to 0"),
        ("torch:cuda:cublas", "choose from"),
        ("gpu", r"cuda\[:N\]"),
        (0, "choose from"),
    ],
)
def test_a_wrong_name_is_refused(gpu, device, cause):
    with pytest.raises(ForerunError, match=cause):
        open_backend(device)


def test_auto_runs_the_types_of_gguf_on_the_cpu(gpu, tmp_path, notices):
    file = gguf_files.save(tmp_path / "m.gguf", tiny.save(tmp_path, **gguf_files.WIDE), "Q8_0")
    assert LLM(file, "none").session.target.backend.name.startswith("cpu")
    assert any("running on the CPU" in message and "Q8_0" in message for message in notices)


def test_pytorchs_operators_decode_a_strip_of_a_matrix_at_a_time(gpu, target, monkeypatch):
    llm, sizes = LLM(target, "none", quantize="int8", device="torch:cuda"), []
    expected = llm.generate(PROMPTS, PARAMS)
    llm.reset()
    monkeypatch.setattr("forerun.ops.reference._DECODED_AT_ONCE", 5000)
    dense = TensorMatrix.dense
    monkeypatch.setattr(TensorMatrix, "dense", lambda *given: sizes.append((rows := dense(*given)).numel()) or rows)
    assert_close(llm.generate(PROMPTS, PARAMS), expected)
    assert 5000 / 2 < max(sizes) < 5000 * 2  # rows are padded


def test_without_triton_the_remedy_is_named(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ForerunError, match=r"`cuda` extra, .* or use torch:cuda"):
        open_backend("cuda")


def test_auto_stays_exact_on_the_cpu_without_triton(gpu, target, notices, monkeypatch):
    monkeypatch.setattr("forerun.ops._tested_gpu_or", _tested_gpu_or)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert LLM(target).generate("a", PARAMS)[0].stats.exact
    assert any("running on the CPU" in message and "needs Triton" in message for message in notices)


def test_pytorchs_operators_say_once_that_they_are_inexact(gpu, target, notices):
    for _ in range(2):
        llm = LLM(target, "none", device="torch:cuda")
    assert not llm.generate("a", PARAMS)[0].stats.exact
    assert sum("exact only up to rounding" in message for message in notices) == 1


@pytest.mark.parametrize(
    ("hardware", "arguments", "cause"),
    [
        ({"capability": (7, 5)}, {}, "Ampere"),
        ({"memory": 200_000}, {}, "offload streams"),
        ({}, {"model_impl": "transformers"}, "only on a CPU"),
    ],
)
def test_what_a_gpu_cannot_run_goes_to_the_cpu_only_under_auto(target, notices, hardware, arguments, cause):
    with PretendGpu(**hardware).installed():
        assert LLM(target, "none", **arguments).session.target.backend.name.startswith("cpu")
        assert any("running on the CPU" in message and cause in message for message in notices)
        with pytest.raises(ForerunError, match=cause):
            LLM(target, "none", device="torch:cuda", **arguments)


def test_running_out_of_memory_is_one_line(target):
    with PretendGpu(memory=2_000_000).installed(), pytest.raises(ForerunError, match="GPU is out of memory"):
        LLM(target, "none")


@pytest.mark.parametrize("verify", ["match", "rejection"])
@pytest.mark.parametrize(
    "drafter", ["suffix+recycle", "model:{}", "layerskip:2", "jacobi", "lookahead", "medusa", "eagle", "eagle3", "mtp"]
)
def test_every_kind_of_drafter_keeps_its_tensors_on_the_gpu(wide, sibling, drafter, verify):
    name = heads.trained(drafter) if drafter[:3] in ("med", "eag", "mtp") else drafter.format(sibling)
    with PretendGpu().installed():
        got = LLM(wide, name, "rows:12", verify).generate(PROMPTS, PARAMS)
    on_cpu = LLM(wide, name, "rows:12", verify, device="cpu").generate(PROMPTS, PARAMS)
    ours, theirs = (sum(one.stats.accepted for one in replies) for replies in (got, on_cpu))
    assert ours >= 0.8 * theirs >= 4  # a draft model on the CPU is quantised, so it guesses a little otherwise
    if verify == "match":
        assert_close(got, LLM(wide, "none").generate(PROMPTS, PARAMS))


@pytest.mark.parametrize(("ours", "theirs"), [("torch:cuda", "cpu"), ("cpu", "torch:cuda")])
def test_the_target_and_the_draft_may_be_on_different_devices(gpu, wide, sibling, ours, theirs):
    llm = LLM(wide, f"model:{sibling}", device=ours, drafter_options={"model": {"device": theirs}})
    draft = llm.session.engine.drafter.sources["model"]._model
    assert (bool(draft.backend.gpu), draft.weight_format) == (
        (False, "int8") if theirs == "cpu" else (True, "bfloat16")
    )
    got = llm.with_drafter(f"model:{sibling}", "rows:6", drafter_options={"model": {"device": theirs}}).generate(
        PROMPTS, PARAMS
    )
    assert_close(got, LLM(wide, "none", device="cpu").generate(PROMPTS, PARAMS))
    assert got[0].stats.tokens_per_pass > 2


def test_the_drop_in_stays_on_the_cpu_unless_it_is_sent_away(gpu, wide):
    model, ids = AutoModelForCausalLM.from_pretrained(wide), torch.tensor([[1, 2, 3]])
    expected = model.generate(ids, max_new_tokens=8)
    for options, on_gpu in (({}, False), ({"device": "torch:cuda"}, True)):
        accelerate(model, "suffix", **options)
        assert bool(model.generate.prepared.session.target.backend.gpu) == on_gpu
        assert torch.equal(model.generate(ids, max_new_tokens=8), expected)


def test_the_cache_takes_memory_as_it_is_used_and_keeps_what_it_held(gpu):
    store = open_backend("torch:cuda").kv_store(KVShape(2, 1, 4, KVFormat.FLOAT32), 1000)
    store.reach(3)
    store.data.zero_()[3, :, :, :, 5] = 7
    assert len(store.data) < 100
    store.move([3 * 32 + 5, 999 * 32], [999 * 32, 1])
    assert len(store.data) == 1000
    assert store.data[0, :, :, :, 1].eq(7).all()


def test_it_grows_to_nearly_all_of_the_memory_and_survives_a_refusal():
    with PretendGpu(memory=1024 * 700).installed():
        store = open_backend("torch:cuda").kv_store(KVShape(1, 1, 4, KVFormat.FLOAT32), 1000)
        store.reach(400)
        store.data.fill_(7)
        store.reach(520)
        with pytest.raises(ForerunError, match="out of memory"):
            store.reach(690)
        assert len(store.data) == 651
        assert store.data[:500].cpu().eq(7).all()


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("qwen3_5_text", "recurrent layers and gated attention"),
        ("gemma4_text", "per-layer embeddings and shared keys"),
        ("gpt_oss", "attention sinks"),
        ("deepseek_v3", "latent attention"),
        ("ministral3", "scaled by position"),
        ("granitemoe", "scaled layers"),
    ],
)
def test_what_has_no_kernel_is_refused_by_name_and_auto_takes_the_cpu(gpu, tmp_path, notices, case, named):
    folder = tiny.save(tmp_path, **CASES[case])
    with pytest.raises(ForerunError, match=named):
        LLM(folder, "none", device="torch:cuda")
    assert LLM(folder, "none").session.target.backend.name.startswith("cpu")
    assert any("running on the CPU" in message and named in message for message in notices)

"""The engine on the Triton kernels: under the interpreter, or on a GPU."""

import random
import weakref
from dataclasses import replace

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.ops import KVFormat, KVShape, Span, Walk, _tested_gpu_or, open_backend, self_test, warmup
from forerun.ops.cuda.program import CudaProgram
from forerun.ops.gpu import without_collection
from forerun.sampling import SamplingRule

from support import heads, tiny
from support.devices import INTERPRETED
from support.operators import randn, same_bits
from support.scripted import Oracle, Thicket, results

PROMPTS = [[1, 2, 3, 4, 5, 6, 7, 8, 9], [9, 8]]
PARAMS = SamplingParams(max_tokens=4, logprobs=2, ignore_eos=True)
pretended = pytest.mark.skipif(not INTERPRETED, reason="only the pretend GPU counts what it is asked")
real = pytest.mark.skipif(INTERPRETED, reason="it would take the interpreter hours")
FAMILIES = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 37, "norm_topk_prob": True},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    "phi3": {"head_dim": tiny.UNSET, "hidden_size": 120, "partial_rotary_factor": 0.7},
    "gpt2": dict.fromkeys(["head_dim", "intermediate_size", "num_key_value_heads"], tiny.UNSET),
}


def assert_close(got, cpu, tolerance):
    """After the same text, each token has its logprob on the CPU, and is the CPU's pick or ties with that."""
    for one in got:
        for at, (token, logprob) in enumerate(zip(one.token_ids, one.token_logprobs, strict=True)):
            [theirs] = cpu.generate(
                [one.prompt_token_ids + one.token_ids[:at]], replace(PARAMS, max_tokens=1, logprobs=5)
            )
            assert logprob == pytest.approx(theirs.top_logprobs[0][token], abs=tolerance)
            assert theirs.token_logprobs[0] - theirs.top_logprobs[0][token] <= tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_layer_agrees_with_the_cpu_and_is_exact(tmp_path, family):
    folder = tiny.save(tmp_path, dtype=torch.float32, family=family, num_hidden_layers=2, **FAMILIES[family])
    plain = LLM(folder, "none", quantize="none", kv_dtype="float32")
    expected = plain.generate(PROMPTS, PARAMS)
    assert_close(expected, LLM(folder, "none", device="cpu", quantize="none", kv_dtype="float32"), 1e-3)
    got = plain.with_drafter(Thicket(expected, 1), "rows:8").generate(PROMPTS[::-1], PARAMS)
    assert results(got) == results(expected[::-1])
    assert all(one.stats.exact for one in got)


@pytest.mark.parametrize(
    ("device", "quantize"), [("cuda", None), ("cuda", "int8"), ("cuda:cublas", None), ("torch:cuda", None)]
)
def test_sixteen_bits_are_near_the_cpu_and_only_our_products_claim_to_be_exact(target, device, quantize):
    got = LLM(target, "none", device=device, quantize=quantize).generate(PROMPTS, PARAMS)
    assert_close(got, LLM(target, "none", device="cpu", quantize=quantize), 0.1)
    assert got[0].stats.exact == (device == "cuda")


@real
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_kernels_that_fill_the_gpu_give_the_same_bits_every_time(tmp_path, quantize):
    """A race needs launches that take a while, and would show as a bit that moves."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_hidden_layers": 2, "max_position_embeddings": 4096, "initializer_range": 0.02}
    plain = LLM(folder := tiny.save(tmp_path, **sizes), "none", quantize=quantize)
    prompts = [random.Random(length).choices(range(256), k=length) for length in (2500, 40, 300)]
    params = replace(PARAMS, max_tokens=200, temperature=1, seed=1)
    expected = [plain.generate([prompt], params)[0] for prompt in prompts]
    assert_close(plain.generate(prompts[1:2], PARAMS), LLM(folder, "none", device="cpu", quantize=quantize), 0.1)
    for rows in (8, 30, 100):
        llm = plain.with_drafter(Thicket(expected, rows), f"rows:{rows}")
        llm.reset()
        assert results(got := llm.generate(prompts, params)) == results(expected)
        assert all(one.stats.accepted for one in got)


@real
@pytest.mark.parametrize("method", ["medusa", "eagle3", "dspark", "mtp"])
def test_a_head_that_learnt_on_the_gpu_drafts_there(plain, method):
    """A random target is hard to learn, so the bar is set by a head that learnt as long on the CPU."""
    params, accepted = replace(PARAMS, max_tokens=100), []
    for flags in (("--device", "cuda"), ()):
        got = plain.with_drafter(heads.trained(method, *flags), "rows:6").generate(PROMPTS, params)
        assert results(got) == results(plain.generate(PROMPTS, params))
        accepted.append(sum(one.stats.accepted for one in got))
    assert accepted[0] >= accepted[1] / 2 > 0


@pytest.fixture
def auto(monkeypatch, tmp_path):
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path))
    return lambda: _tested_gpu_or(open_backend("cpu")).name


def test_auto_takes_the_kernels_once_they_have_passed_their_self_test(auto, monkeypatch):
    assert auto() == "cuda"
    monkeypatch.delattr(self_test, "find_fault")
    assert auto() == "cuda"


def with_a_wrong_rope(program, frequencies, scale, out, rotations=CudaProgram.rotations):
    rotations(program, frequencies / 2, scale, out)


def with_another_scale_alone(program, spans, run=CudaProgram.run):
    run(program, spans)
    if len(spans[0].tokens) == 1:
        program._replayer.steps[-1][0].arguments["out"].mul_(1 + 2**-20)


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [("rotations", with_a_wrong_rope, "far from the reference"), ("run", with_another_scale_alone, "other rows")],
)
def test_auto_takes_the_cpu_and_remembers_why_if_they_fail(auto, monkeypatch, notices, method, fault, reason):
    with monkeypatch.context() as patch:
        patch.setattr(CudaProgram, method, fault)
        assert auto().startswith("cpu")
    assert auto().startswith("cpu")
    assert reason in notices[-1]


def test_an_error_in_the_self_test_is_reported_and_not_remembered(auto, monkeypatch, notices):
    monkeypatch.setattr(self_test, "find_fault", lambda *_: 1 / 0)
    assert auto().startswith("cpu")
    assert "division by zero" in notices[-1]
    monkeypatch.setattr(self_test, "find_fault", lambda *_: None)
    assert auto() == "cuda"


def test_offloading_changes_no_bit(tmp_path):
    folder = tiny.save(tmp_path, num_hidden_layers=4, family="mixtral", num_local_experts=2)
    expected = LLM(folder, "none").generate(PROMPTS, PARAMS)
    llm = LLM(folder, Oracle(expected, right=1), "chain:2", offload=True, weights_gb=0.00055)
    assert len(llm.session.target.weights.streamer) == 3
    assert results(llm.generate(PROMPTS, PARAMS)) == results(expected)


def test_the_planner_measures_the_device_and_drafts(target, sibling, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr("forerun.planner.measure._LARGE_SIZES", (1, 4))
        monkeypatch.setattr("forerun.planner.measure._LAYERS", 1)
        monkeypatch.setattr("forerun.planner.measure._CONTEXT", 12)
    llm = LLM(target, f"model:{sibling}")
    assert max(llm.session.costs().points) >= (4 if INTERPRETED else 16)
    assert results(llm.generate(PROMPTS, PARAMS)) == results(LLM(target, "none").generate(PROMPTS, PARAMS))


def test_the_walk_follows_the_picks_and_brings_back_only_their_path():
    backend = open_backend("cuda")
    logits = randn(9, 300)
    for row, token in enumerate([0, 7, 5, 1, 8, 2, 9, 0, 0]):
        logits[row, token] = 50
    logits[8, 1] = torch.nan
    logits = logits.to(backend.device)
    trees = [
        Walk(1, [3, 7, 7, 1, 1], [-1, -1, -1, 2, 1], [SamplingRule()] * 6, 2),
        Walk(0, [], [], [SamplingRule(1.0, offset_ids=[4], offsets=[99.0])], None),
        Walk(7, [0], [-1], [SamplingRule()] * 2, 0),
    ]
    first, second, third = backend.walk(logits, trees)
    assert first == [
        (token, backend.log_probabilities(logits[row], token, 2)) for row, token in ((1, 7), (3, 1), (6, 9))
    ]
    assert second == [(4, None)]
    assert [pick.token for pick in third] == [0, None]


def test_graphs_are_captured_again_when_the_cache_or_the_table_moves():
    backend = open_backend("cuda")
    qkv, out = randn(2, 48).to(backend.device), torch.zeros(2, 16, device=backend.device)
    program = backend.program()
    program.attention(qkv, backend.kv_store(KVShape(1, 1, 16, KVFormat.FLOAT32), 500), 0, 1.0, out, window=1)
    program.run([Span([0], 0, [0])])
    expected = out[0].cpu()
    for span in (Span([0], 0, [400]), Span([0], 20_000 * 32, [1] * 20_001), Span([0], 0, [2])):
        program.run([Span([0], 63, [1, 1])])
        out.zero_()
        program.run([span])
        assert same_bits(out[0].cpu(), expected)
        assert not out[1].any()


def test_a_dropped_program_goes_at_once_and_only_its_first_pass_is_cold():
    backend = open_backend("cuda")
    x, program, times = torch.zeros(2, 16, device=backend.device), backend.program(), [warmup.seconds]
    program.soft_cap(x, 1.0)
    for _ in range(2):
        program.run([Span([0], 0, [0])])
        times.append(warmup.seconds)
    assert times[0] < times[1] == times[2]
    with without_collection():
        graphs = weakref.ref(program._replayer)
        del program
        assert graphs() is None


@pretended
def test_a_step_is_one_graph_and_one_transfer_back_with_ten_kernels_for_a_layer(target, suites_gpu):
    gpu, params = suites_gpu, SamplingParams(max_tokens=13, temperature=0.7, seed=1, logprobs=1, ignore_eos=True)
    plain = LLM(target, "none")
    launches = gpu.launches
    expected = plain.generate([[1]], params)
    # The pass is launched once and captured once. Six kernels embed, turn, select, norm and project.
    assert gpu.launches - launches == 2 * (3 * 10 + 6) + 13 * 2
    stream = plain.with_drafter(Oracle(expected, right=1), "chain:3").stream(plain.tokenizer.decode([1]), params)
    next(stream), next(stream)
    before = gpu.replays, gpu.transfers_back, gpu.captures
    assert [len(next(stream).token_ids) for _ in range(3)] == [2, 2, 2]
    assert (gpu.replays - 3, gpu.transfers_back - 3, gpu.captures) == before


@pretended
def test_a_draft_step_is_one_more_of_each(target, sibling, suites_gpu):
    gpu = suites_gpu
    stream = LLM(target, f"model:{sibling}", "2x2").stream("a", SamplingParams(max_tokens=30, ignore_eos=True))
    next(stream), next(stream)
    before = gpu.replays + gpu.captures, gpu.transfers_back
    next(stream)
    assert (gpu.replays + gpu.captures - 3, gpu.transfers_back - 3) == before
    assert gpu.replays

"""The quantiser, AWQ's checkpoints, the formats that are refused, and the cache of packed weights."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from forerun import LLM, ForerunError, SamplingParams
from forerun.ops import devices
from forerun.ops.cpu import CpuBackend

from support import tiny
from support.operators import opened, randn
from support.scripted import Thicket, results
from support.systems import changes_a_file_in_use, load_file

PARAMS = SamplingParams(max_tokens=20, logprobs=2, ignore_eos=True)
PROMPTS = [[1, 2, 3], list(range(40))]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
WHOLE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_attention_heads": 4}


@pytest.mark.parametrize("device", devices()[:-1])
class TestTheQuantiser:
    def test_int8_is_within_half_a_step(self, device):
        weights = randn(9, 77) * torch.logspace(-20, 20, 9)[:, None]
        codes = opened(device).quantize(weights, "int8")
        steps = torch.from_numpy(codes.scales).repeat_interleave(32, 1)[:, :77]
        assert ((torch.from_numpy(codes.dequantize()) - weights).abs() <= 0.5001 * steps).all()
        assert torch.equal(torch.from_numpy(codes.scales), torch.from_numpy(codes.scales).bfloat16().float())

    def test_int4_errs_less_than_steps_that_span_each_group(self, device):
        weights = randn(200, 8, 32) * 0.02
        low, high = weights.amin(2, keepdim=True), weights.amax(2, keepdim=True)
        step = (high - low) / 15
        zero = (-low / step).round()
        spanning = (((weights / step).round() + zero).clamp(0, 15) - zero) * step
        codes = opened(device).quantize(weights.flatten(1), "int4")
        assert (torch.from_numpy(codes.dequantize()) - weights.flatten(1)).norm() < 0.96 * (spanning - weights).norm()
        assert max(codes.codes.max(), codes.zeros.max()) <= 15
        assert torch.equal(torch.from_numpy(codes.scales), torch.from_numpy(codes.scales).half().float())

    @pytest.mark.parametrize("value", [0.0, 0.25, -3.0])
    def test_int4_keeps_a_constant(self, device, value):
        floats = opened(device).quantize(torch.full((1, 40), value), "int4").dequantize()
        assert floats.flatten().tolist() == pytest.approx([value] * 40, rel=1e-3)


def words(nibbles):
    """[rows, outputs] as AWQ packs them."""
    packed = torch.zeros(len(nibbles), nibbles.shape[1] // 8, dtype=torch.int64)
    for place, output in enumerate([0, 2, 4, 6, 1, 3, 5, 7]):
        packed |= nibbles[:, output::8] << 4 * place
    return packed.int()


def save_awq(folder, size=64, spared=(), **config):
    """Returns the folder of an AWQ checkpoint, and that of the same weights in float32."""
    dense, awq = (Path(tiny.save(folder / name, dtype=torch.float32, **WHOLE | config)) for name in ("dense", "awq"))
    floats, packed = load_file(dense / "model.safetensors"), {}
    for name, weights in list(floats.items()):
        if ".layers." not in name or weights.dim() != 2 or name.endswith(("gate.weight", *spared)):
            packed[name] = weights
            continue
        groups = weights.T.reshape(-1, weights.shape[1] if size == -1 else size, len(weights))
        scales = ((groups.amax(1, True) - groups.amin(1, True)) / 15).half().float()
        zeros = (-groups.amin(1, True) / scales).round().clamp(0, 15)
        codes = ((groups / scales).round() + zeros).clamp(0, 15)
        floats[name] = ((codes - zeros) * scales).flatten(0, 1).T.contiguous()
        parts = {"qweight": words(codes.flatten(0, 1).long()), "qzeros": words(zeros[:, 0].long())}
        parts["scales"] = scales[:, 0].half().contiguous()
        packed |= {name.replace("weight", part): tensor for part, tensor in parts.items()}
    save_file(floats, dense / "model.safetensors")
    save_file(packed, awq / "model.safetensors")
    tiny.edit_json(awq / "config.json", quantization_config=AWQ | {"group_size": size})
    return awq, dense


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"size": 32, "family": "qwen2"},
        {"size": -1, "family": "phi3", "head_dim": tiny.UNSET},
        {"family": "mixtral", "num_local_experts": 3},
        {"spared": ["k_proj.weight", "down_proj.weight"]},
    ],
    ids=str,
)
def test_an_awq_checkpoint_has_its_weights_and_is_exact(tmp_path, arguments):
    awq, dense = save_awq(tmp_path, **arguments)
    plain = LLM(awq, "none")
    expected = plain.generate(PROMPTS, PARAMS)
    assert results(plain.with_drafter(Thicket(expected), "rows:9").generate(PROMPTS, PARAMS)) == results(expected)
    ours, theirs = (LLM(one, "none", device="torch").session.target.weights.layers[1].matrices for one in (awq, dense))
    for number, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
        if "spared" in arguments and number in (0, 3):
            assert got.kind == ("int8" if number else "int4")
            assert (got.dense() - wanted.dense()).norm() < 0.1 * wanted.dense().norm()
        else:
            assert torch.equal(got.dense(), wanted.dense())


def test_an_awq_checkpoint_drafts(tmp_path):
    awq, dense = save_awq(tmp_path)
    assert LLM(dense, f"model:{awq}", "chain:2").generate(PROMPTS, PARAMS)[0].stats.tokens_per_pass > 2
    with pytest.raises(ForerunError, match=r"leave model\.quantize unset"):
        LLM(dense, f"model:{awq}", drafter_options={"model": {"quantize": "none"}})
    with pytest.raises(ForerunError, match="no faster than a target"):
        LLM(awq, "model:self")


def test_layerskip_refuses_to_train_awq_before_it_writes_anything(tmp_path, forerun):
    status, _, error = forerun(
        "train", "layerskip", "--model", save_awq(tmp_path)[0], "--out", tmp_path / "out", "--minutes", 1
    )
    assert status == 1
    assert "is AWQ" in error
    assert list(tmp_path.glob("out/**/*.safetensors")) == []


def test_the_transformers_backend_keeps_more_bits_for_tables_and_routers(tmp_path):
    llm = LLM(
        tiny.save(tmp_path, family="mixtral", num_local_experts=3), "none", quantize="int4", model_impl="transformers"
    )
    module = llm.session.target.module
    layer = module.model.layers[0]
    parts = module.model.embed_tokens, module.lm_head, layer.mlp.gate, layer.self_attn.q_proj
    assert [part.weight.stack._matrices[0].format.name for part in parts] == ["int8", "int8", "bfloat16", "int4"]


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ({"quant_method": "gptq"}, {}, "with GPTQ, which Forerun does not read; use the model's 16-bit"),
        ({"quant_method": "fp8"}, {}, "with FP8"),
        ({"quant_method": "compressed-tensors"}, {}, "with compressed-tensors"),
        ({"load_in_4bit": True}, {}, "with bitsandbytes"),
        ("awq", {}, "an unnamed method"),
        (AWQ | {"version": "GEMV"}, {}, "the GEMV layout"),
        (AWQ | {"backend": "llm-awq"}, {}, "the llm-awq layout"),
        (AWQ | {"bits": 3}, {}, "3 bits"),
        (AWQ | {"zero_point": False}, {}, "no zero points"),
        (AWQ | {"group_size": 16}, {}, "groups of 16"),
        (AWQ | {"group_size": 32}, {}, "q_proj.scales is float16 [2, 128]; config.json needs floats [4, 128]"),
        (AWQ, {"quantize": "int8"}, "already in int4"),
        (AWQ, {"model_impl": "transformers"}, "runs only natively"),
    ],
    ids=str,
)
def test_what_is_not_read_is_refused_by_name(tmp_path, settings, arguments, cause):
    awq, _ = save_awq(tmp_path)
    tiny.edit_json(awq / "config.json", quantization_config=settings)
    with pytest.raises(ForerunError) as caught:
        LLM(awq, "none", **arguments)
    assert cause in str(caught.value)


class TestTheCache:
    @pytest.fixture(autouse=True)
    def set_up(self, target, tmp_path, monkeypatch):
        self.model, self.folder = shutil.copytree(target, tmp_path / "model"), tmp_path / "cache"
        monkeypatch.setenv("FORERUN_CACHE_DIR", str(self.folder))
        self.packed, matrix = [], CpuBackend.matrix
        monkeypatch.setattr(CpuBackend, "matrix", lambda *args: self.packed.append(1) or matrix(*args))

    def start(self, quantize="int4", **arguments):
        """What it writes, and whether it had to pack any weights."""
        self.packed.clear()
        llm = LLM(self.model, "none", quantize=quantize, **arguments)
        return results(llm.generate(PROMPTS, PARAMS)), bool(self.packed)

    def test_a_second_start_maps_the_weights(self):
        cases = [("int4", "cpu"), ("int8", "cpu"), ("int8", devices()[-2])]
        first = [self.start(kind, device=device) for kind, device in cases]
        assert [self.start(kind, device=device) for kind, device in cases] == [(text, False) for text, _ in first]
        assert first[0][0] != first[1][0]

    @pytest.mark.parametrize(
        "damage",
        [
            lambda data: b"",
            lambda data: data[:5],
            lambda data: data[:-1],
            lambda data: data[64:],
            lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
            lambda data: data.replace(b'"int4"', b'"int8"'),
            lambda data: data.replace(b'"key": "(', b'"key": "(9'),
            lambda data: b"[]" + (2).to_bytes(8, "little"),
        ],
    )
    def test_a_damaged_file_is_made_again(self, damage):
        expected, _ = self.start()
        [path] = self.folder.iterdir()
        path.write_bytes(damage(path.read_bytes()))
        assert [self.start(), self.start()] == [(expected, True), (expected, False)]

    @changes_a_file_in_use
    def test_new_weights_replace_the_file_and_a_running_model_keeps_its_own(self):
        old, _ = self.start()
        running = LLM(self.model, "none", quantize="int4")
        tiny.save(self.model, seed=3)
        new, packed = self.start()
        assert new != old
        assert packed
        assert len(list(self.folder.iterdir())) == 1
        shutil.rmtree(self.folder)
        assert results(running.generate(PROMPTS, PARAMS)) == old

    def test_a_config_that_no_longer_fits_is_still_refused(self):
        self.start()
        config = json.loads((self.model / "config.json").read_text())
        tiny.edit_json(self.model / "config.json", intermediate_size=config["intermediate_size"] - 1)
        with pytest.raises(ForerunError, match="has shape"):
            self.start()

    def test_sixteen_bits_are_not_kept_and_it_can_be_turned_off(self, monkeypatch):
        self.start(None)
        monkeypatch.setenv("FORERUN_WEIGHT_CACHE_GB", "0")
        self.start()
        assert not self.folder.exists()

    def test_files_that_were_long_unused_or_half_written_go_with_the_next_write(self):
        self.start()
        [used] = self.folder.iterdir()
        for name in (used.name, "weights-0.bin", ".forerun-" + "0" * 16, "costs-0.json"):
            (self.folder / name).touch()
            os.utime(self.folder / name, (0, 0))
        self.start()
        self.start("int8")
        assert sorted(path.name[:5] for path in self.folder.iterdir()) == ["costs", "weigh", "weigh"]
        assert not self.start()[1]

    def test_the_files_together_stay_within_a_limit(self, monkeypatch, notices):
        self.start("int8")
        [wide] = self.folder.iterdir()
        size = wide.stat().st_size
        monkeypatch.setenv("FORERUN_WEIGHT_CACHE_GB", str(1.1 * size / 1e9))
        self.start("int4")
        assert list(self.folder.iterdir()) == [wide]  # this process uses it, as it would a target beside a draft model
        assert "FORERUN_WEIGHT_CACHE_GB allows" in notices[-1]
        os.utime(wide, (time.time() - 86400,) * 2)
        self.start("int4")
        [narrow] = self.folder.iterdir()
        assert narrow.stat().st_size < size
        monkeypatch.setenv("FORERUN_WEIGHT_CACHE_GB", "lots")
        with pytest.raises(ForerunError, match="FORERUN_WEIGHT_CACHE_GB must be a number"):
            self.start()

    def test_a_folder_that_cannot_be_written_is_a_notice(self, notices):
        self.folder.write_text("a file")
        assert self.start()[1]
        assert any("will be quantised at each start" in message for message in notices)

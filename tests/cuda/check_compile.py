"""Compiles every kernel ahead of time, as an 8B model and each family's options launch it. It needs no GPU."""

import re
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from forerun.ops import Experts, KVFormat, KVShape, Routing, Span, Walk, WeightFormat, open_backend
from forerun.ops.arrays import to_numpy
from forerun.ops.cuda import tiling
from forerun.ops.cuda.kernels import attention, product, rope, routing, rowwise, sampling
from forerun.sampling import SamplingRule

from support.pretend_gpu import PretendGpu

# Processors, and the shared memory of a block. Cards of 8.6 and 8.9 have the least, and compile as sm_80 does.
CHIPS = {80: (108, 101_376), 90: (132, 232_448)}
HIDDEN, ROWS = 4096, 512


def span(rows):
    return Span([0] * rows, 0, range(16), outputs=rows)


def zeros(backend, shape, dtype=torch.float32, kind=None):
    return backend.matrix([to_numpy(torch.zeros(shape, dtype=dtype))], kind and WeightFormat(kind))


def ones(*shape):
    return np.ones(shape, np.float32)


def launch_a_layer(backend, dtype, kind, heads, dim, kv_dtype, sizes):
    def matrix(outputs, inputs):
        return zeros(backend, (outputs, inputs), dtype, kind)

    widths = HIDDEN, HIDDEN, (heads + 16) * dim, heads * dim, dim, 512, 256
    program = backend.program()
    x, normed, qkv, attended, turns, wide, inner = (program.buffer(ROWS, width) for width in widths)
    program.embed(matrix(8, HIDDEN), x)
    program.rotations(ones(dim // 2), 1.0, turns)
    program.rms_norm(x, ones(HIDDEN), 1e-5, normed)
    program.linear(normed, matrix(512, HIDDEN), wide)
    program.gate(wide, "silu", inner)
    program.linear(inner, matrix(HIDDEN, 256), x, accumulate=True)
    program.linear(attended, matrix(HIDDEN, heads * dim), x, accumulate=True)
    program.rope(qkv, turns, heads + 8, dim)
    program.attention(qkv, backend.kv_store(KVShape(2, 8, dim, KVFormat(kv_dtype)), 16), 1, 0.1, attended)
    program.select_outputs(x, x)
    for rows in sizes:
        program.run([span(rows)])


def launch_a_broad_product(backend):
    program = backend.program()
    program.linear(
        program.buffer(ROWS, 512), zeros(backend, (20_000, 512), torch.bfloat16), program.buffer(ROWS, 20_000)
    )
    for rows in (1, 64, 128, ROWS):
        program.run([span(rows)])


def launch_the_rest(backend):
    program = backend.program()
    x, logits, out, narrow = (program.buffer(ROWS, width) for width in (768, 128, 768, 512))
    program.embed_positions(zeros(backend, (8, 768)), x)
    program.layer_norm(x, ones(768), ones(768), 1e-5, out)
    program.linear(out, zeros(backend, (128, 768), torch.float16), logits, ones(128))
    program.norm_heads(x, ones(5, 128), 1e-5)
    program.activate(x, "gelu_tanh", out)
    program.soft_cap(x, 30.0)
    program.convolve(x, ones(2, 768), logits, 8, out)
    program.attention(x, backend.kv_store(KVShape(1, 2, 64, KVFormat.FLOAT16), 4), 0, 0.1, narrow, 64, causal=False)
    for kind in (None, "int4"):
        first, second = (zeros(backend, shape, torch.bfloat16, kind) for shape in ((256, 768), (768, 128)))
        program.mix_experts(x, logits, Experts([first] * 128, [second] * 128, Routing(128, 8, True), "silu"), out)
    program.run([span(5)])
    odd = program.buffer(2, 128_257)
    backend.rank(odd[0], SamplingRule(), 1)
    backend.log_probabilities(odd[1], 3, 16)
    backend.walk(odd, [Walk(0, [1], [-1], [SamplingRule()] * 2, 5)])


@pytest.fixture(scope="module", params=CHIPS, ids="sm_{}".format)
def compiled(request, tmp_path_factory):
    """The chip, and each kernel's variants with the arguments that they were made for."""
    chip, variants, run = request.param, defaultdict(dict), JITFunction.run

    def compile_only(self, *, grid, warmup, **arguments):
        with torch._C.DisableTorchFunction():
            kernel = run(self, grid=grid, warmup=True, **arguments)
        if not warmup:
            variants[self.__name__][kernel.hash] = kernel, arguments

    def is_on_ours():
        """The first GPU, on which a thread starts, is the other chip."""
        return threading.get_ident() in PretendGpu.active.threads_on_it

    driver = SimpleNamespace(
        get_current_device=lambda: chip,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip if is_on_ours() else 170 - chip, 32),
    )
    processors, shared_bytes = CHIPS[chip]
    with (
        pytest.MonkeyPatch.context() as patch,
        PretendGpu(10**10, processors, (chip // 10, 0), shared_bytes).installed(),
    ):
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setattr(JITFunction, "run", compile_only)
        patch.setattr(triton.runtime.driver, "_active", driver)
        backend = open_backend("cuda")
        launch_a_layer(backend, torch.bfloat16, None, 32, 128, "float16", (1, 32, 64, 128, ROWS))
        for kind, dim in (("int8", 64), ("int4", 256)):
            launch_a_layer(backend, torch.bfloat16, kind, 16, dim, "float16", (1, 128))
        launch_a_layer(backend, torch.float32, None, 56, 96, "float32", (1, 64))
        launch_a_broad_product(backend)
        launch_the_rest(backend)
    return chip, {name: list(each.values()) for name, each in variants.items()}


def test_every_kernel_compiles_and_fits_in_shared_memory(compiled):
    chip, variants = compiled
    modules = attention, product, rope, routing, rowwise, sampling
    own = [(name, one) for module in modules for name, one in vars(module).items() if isinstance(one, JITFunction)]
    assert set(variants) == {name for name, one in own if name[0] != "_" and sys.modules[one.fn.__module__] in modules}
    for name, each in variants.items():
        for kernel, _ in each:
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= CHIPS[chip][1], name


def test_a_product_uses_one_matrix_instruction_at_every_height_and_reads_ahead(compiled):
    chip, variants = compiled
    heights = set()
    for kernel, arguments in variants["multiply"]:
        if arguments["x"].dtype == torch.bfloat16:
            ptx = kernel.asm["ptx"]
            instructions = set(re.findall(r"(wgmma|mma)\S*\.m([0-9]+)n[0-9]+k([0-9]+)", ptx))
            assert instructions == {("wgmma", "64", "16") if chip == 90 else ("mma", "16", "16")}
            assert "fma.rn.f32" not in ptx
            if arguments["kind"] is None and arguments["inputs"] > 128:  # one step has nothing ahead
                assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx), "no pipeline of 16-byte reads"
            heights.add(arguments["height"])
    assert heights >= {16, 32, 64}


def test_a_kernel_that_may_start_early_awaits_its_inputs(compiled):
    chip, variants = compiled
    for name, each in variants.items():
        for kernel, _ in each:
            starts_early = chip == 90 and name not in ("choose", "walk")
            assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]) == starts_early, name


def test_sampling_has_one_compiled_form_whatever_the_batch(compiled):
    _, variants = compiled
    assert len(variants["choose"]) == 1


def test_attention_has_one_height_and_adds_up_its_weights_only_by_matrix_products(compiled):
    """A reduction's order would depend on the layout that the compiler chose."""
    _, variants = compiled
    for name in ("attend_to_bodies", "attend_to_tails"):
        assert len({arguments["height"] for _, arguments in variants[name] if arguments["dim"] == 128}) == 1
    for kernel, _ in [*variants["attend_to_bodies"], *variants["attend_to_tails"]]:
        reductions = re.findall(r'"tt.reduce".*?tt.reduce.return', kernel.asm["ttir"], re.DOTALL)
        assert reductions
        assert not any("addf" in one for one in reductions)


def test_a_tail_of_many_queries_has_the_same_warps_for_any_rows():
    gpu = SimpleNamespace(processors=CHIPS[90][0], shared_bytes=CHIPS[90][1])
    tiles = tiling.Attention(gpu, KVShape(1, 1, 32, KVFormat.FLOAT16), 64)
    assert {tiles.tails(rows)[1]["num_warps"] for rows in (1, 64, 1024)} == {4}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("chip", CHIPS)
def test_nvcc_compiles_the_automatons_kernel(chip, tmp_path):
    source, cubin = Path(__file__).parents[2] / "csrc/suffix/extend.cu", tmp_path / "extend.cubin"
    subprocess.run(
        ["nvcc", "-std=c++17", f"-arch=sm_{chip}", "-cubin", "-Werror=all-warnings", "-o", cubin, source], check=True
    )
    assert b"extend_kernel" in cubin.read_bytes()

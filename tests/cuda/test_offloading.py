"""The layer streamer, on a pretend GPU whose copies arrive as late as they may."""

import gc

import pytest

from forerun import LLM, ForerunError, SamplingParams

from support import tiny
from support.pretend_gpu import PretendGpu
from support.scripted import results

PROMPTS = [[1, 2, 3], list(range(40))]
PARAMS = SamplingParams(max_tokens=10, logprobs=2, ignore_eos=True)
LAYERS, LAYER_BYTES, TABLE_BYTES = 7, 92_196, 81_432


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


def room_for(layers):
    return (TABLE_BYTES + (layers + 0.5) * LAYER_BYTES) / 1e9


@pytest.mark.parametrize("resident", [0, 1, 4])
@pytest.mark.parametrize("drafter", ["none", "layerskip:3"])
def test_offloading_changes_no_bit(gpu, deep, notices, drafter, resident):
    expected = LLM(deep, drafter, "chain:2").generate(PROMPTS, PARAMS)
    llm = LLM(deep, drafter, "chain:2", offload=True, weights_gb=room_for(resident + 2))
    assert f"{resident} of the 7 layers stay on the GPU, and the others stream in" in notices
    assert results(llm.generate(PROMPTS, PARAMS)) == results(expected)
    assert gpu.streamed_bytes > 0


@pytest.mark.parametrize(("config", "quantize"), [({"family": "mixtral", "num_local_experts": 3}, None), ({}, "int4")])
def test_nor_with_experts_or_quantised_weights(gpu, tmp_path, config, quantize):
    folder = tiny.save(tmp_path, num_hidden_layers=5, **config)
    llm = LLM(folder, "none", quantize=quantize, offload=True, weights_gb=0.00013 if quantize else 0.0006)
    assert len(llm.session.target.weights.streamer) >= 3
    assert results(llm.generate(PROMPTS, PARAMS)) == results(
        LLM(folder, "none", quantize=quantize, device="torch:cuda").generate(PROMPTS, PARAMS)
    )


def test_each_layer_is_on_its_way_before_it_is_needed_and_is_copied_once_in_a_pass(gpu, deep):
    llm = LLM(deep, "none", offload=True, weights_gb=room_for(3))
    streamer = llm.session.target.weights.streamer
    llm.generate([[1]], SamplingParams(max_tokens=1))
    enter, before, on_their_way = streamer._fetch, gpu.streamed_bytes, []

    def fetch(layer):
        on_their_way.append(streamer._held[layer % 2][0] == layer)
        return enter(layer)

    streamer._fetch = fetch
    llm.generate([[2]], SamplingParams(max_tokens=3, ignore_eos=True))
    assert on_their_way == [True, False] * 6 * 3  # the layer that is entered, and then the next
    assert gpu.streamed_bytes - before == 3 * sum(streamer.sizes)


def test_the_gpu_holds_no_more_weights_than_it_may_and_the_host_gets_its_memory_back(gpu, deep):
    llm = LLM(deep, "none", offload=True, weights_gb=room_for(3))
    weights = llm.session.target.weights
    tensors = [one for layer in weights.layers for matrix in layer.matrices for one in matrix.tensors]
    places = {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}
    assert sum(places.values()) + TABLE_BYTES < 1e9 * room_for(3)
    assert len(gpu.pinned) == 6
    del llm, weights, tensors
    gc.collect()
    assert not gpu.pinned


def test_by_default_only_what_does_not_fit_is_offloaded(tmp_path, notices):
    folder = tiny.save(tmp_path, num_hidden_layers=12, hidden_size=128, intermediate_size=512, num_attention_heads=4)
    with PretendGpu(10**9).installed():
        assert LLM(folder, "none", offload=True).session.target.weights.streamer is None
    with PretendGpu(5_000_000).installed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.frontend.assembly.MAX_PASS_ROWS", 16)
        assert LLM(folder, "none", offload=True, max_model_len=32).generate([[1]], PARAMS)[0].token_ids
    assert "3 of the 12 layers stay on the GPU, and the others stream in" in notices


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"offload": True, "device": "torch"}, "needs a GPU or the CPU's own kernels"),
        ({"offload": "yes"}, "true or false"),
        ({"weights_gb": 1}, "set offload=True too"),
        ({"offload": True, "weights_gb": 0}, "above 0"),
        ({"offload": True, "weights_gb": 5}, "1 GB free"),
        ({"offload": True, "weights_gb": room_for(1)}, "even with every layer offloaded"),
        ({"offload": True, "model_impl": "transformers"}, "only on a CPU"),
    ],
)
def test_what_cannot_be_offloaded_is_refused(gpu, deep, arguments, cause):
    with pytest.raises(ForerunError, match=cause):
        LLM(deep, "none", **arguments)


def test_the_command_has_the_flags(gpu, deep, forerun):
    flags = "--offload", "--weights-gb", room_for(4), "--max-tokens", 3, "--drafter", "none"
    status, _, error = forerun("generate", "--model", deep, *flags, "hello")
    assert status == 0
    assert "2 of the 7 layers stay" in error

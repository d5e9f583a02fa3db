"""Run by `make test-vllm`, in an environment with vLLM: `engine` with release 0.32, and `plug-in` with 0.35."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
QUESTIONS = [f"Repeat this code exactly:\n\n{CODE}", "Why is the sea salty?", f"Rename total to subtotal:\n\n{CODE}"]


def generate(speculates):
    import vllm

    ours = {"method": "custom_class", "model": "forerun.vllm.CustomClassProposer", "num_speculative_tokens": 4}
    llm = vllm.LLM(
        MODEL,
        dtype="float32",  # in half precision, vLLM's own text changes with the count of rows
        max_model_len=256,
        max_num_seqs=2,  # so that requests come and go
        max_num_batched_tokens=32,  # and prompts are read in parts
        enforce_eager=True,
        disable_log_stats=False,
        speculative_config=ours if speculates else None,
    )
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    replies = llm.chat(conversations, vllm.SamplingParams(temperature=0, max_tokens=48))
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    result = {name: counts.get(f"vllm:spec_decode_num_{name}_tokens") for name in ("draft", "accepted")}
    print("\nRESULT", json.dumps(result | {"tokens": [list(reply.outputs[0].token_ids) for reply in replies]}))


def check_engine():
    def run(mode):
        settings = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_USE_V2_MODEL_RUNNER": "0"}
        process = subprocess.run(
            [sys.executable, __file__, mode], env=os.environ | settings, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-3000:]
        return json.loads(process.stdout.split("\nRESULT ")[1].splitlines()[0])

    plain, drafted = run("plain"), run("drafted")
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["accepted"] >= 20
    print(
        f"The same {sum(map(len, plain['tokens']))} tokens; {drafted['accepted']} of {drafted['draft']} drafts accepted"
    )


def check_plug_in():
    """vLLM's own code loads the plug-in, makes its config and builds its speculator. The runner is imitated."""
    import torch
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
    from vllm.plugins import load_general_plugins
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu.spec_decode import init_speculator

    load_general_plugins()
    model = ModelConfig(MODEL, max_model_len=64)
    spec = SpeculativeConfig(
        method="forerun",
        num_speculative_tokens=3,
        suffix_decoding_max_spec_factor=2.0,
        target_model_config=model,
        target_parallel_config=ParallelConfig(),
    )
    tokens, lengths = torch.zeros(4, 64, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=tokens), total_len=SimpleNamespace(gpu=lengths), req_id_to_index={}
    )
    speculator = init_speculator(
        SimpleNamespace(speculative_config=spec, model_config=model), torch.device("cpu"), states
    )

    def append(slot, new):
        tokens[slot, lengths[slot] : lengths[slot] + len(new)] = torch.tensor(new, dtype=torch.int32)
        lengths[slot] += len(new)

    def add(request, slot, prompt, reply=()):
        states.req_id_to_index = {one: at for one, at in states.req_id_to_index.items() if at != slot} | {request: slot}
        lengths[slot] = 0
        append(slot, [*prompt, *reply])
        data = object.__new__(NewRequestData)
        vars(data).update(req_id=request, prompt_token_ids=prompt, prefill_token_ids=[*prompt, *reply])
        speculator.add_request(slot, data)

    def step(dummy_run=False, **sampled):
        slots = [states.req_id_to_index[request] for request in sampled]
        list(map(append, slots, sampled.values()))
        batch = SimpleNamespace(req_ids=list(sampled), num_reqs=len(slots), idx_mapping=torch.tensor(slots).int())
        counts = torch.tensor(list(map(len, sampled.values()))).int()
        drafts = speculator.propose(
            batch, {}, {}, None, None, counts, *[None] * 5, num_speculative_tokens=3, dummy_run=dummy_run
        )
        assert (drafts.dtype, drafts.shape) == (torch.int64, (len(slots), 3))
        return drafts.tolist()

    add("a", 3, list(range(10, 20)))
    add("b", 1, [5])
    step(dummy_run=True, a=[])
    assert step(a=[12], b=[]) == [[13, 14, 12], [5, 5, 5]]  # padded, and a partial prefill
    assert step(b=[30, 31, 32, 33], a=[13, 14]) == [[33, 33, 33], [15, 16, 17]]  # reordered
    speculator.on_requests_finished({"b"})
    add("c", 3, [6])  # in the slot of a, which was preempted
    assert step(c=[30, 31]) == [[32, 33, 31]]  # from the reply of b
    assert list(speculator._drafts.active) == ["c"]
    add("a", 1, list(range(10, 20)), [12, 13, 14])
    speculator.update_max_model_len(16)
    assert step(a=[15]) == [[16, 15, 15]]
    speculator.reset_state()
    add("d", 0, [7])
    assert step(d=[30, 31]) == [[31, 31, 31]]
    speculator.shutdown()
    print(f"vLLM built {type(speculator).__module__} for {spec!r}, and it drafts")


if __name__ == "__main__":
    {
        "engine": check_engine,
        "plug-in": check_plug_in,
        "plain": lambda: generate(False),
        "drafted": lambda: generate(True),
    }[sys.argv[1]]()

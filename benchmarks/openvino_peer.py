"""OpenVINO GenAI, on the weights that optimum-intel exports to build/peers/openvino. docs/performance.md says how."""

import re
import time
from pathlib import Path

import numpy as np

from forerun.sequence import Stats
from forerun.system import usable_cores

FOLDER = Path(__file__).resolve().parent.parent / "build/peers/openvino"
SETTINGS = "plain|draft[0-9]+|lookup[0-9]+"  # with the most tokens that are drafted


def _exported(name: str) -> Path:
    if not (FOLDER / name / "openvino_model.xml").exists():
        raise SystemExit(f"{FOLDER / name} has no exported model; see docs/performance.md")
    return FOLDER / name


class OpenVino:
    def __init__(self, setting: str) -> None:
        import openvino_genai as genai

        method, drafted = re.fullmatch("([a-z]+)([0-9]*)", setting).groups()
        threads = {"INFERENCE_NUM_THREADS": usable_cores()}
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False  # every contender starts cold
        options = {"scheduler_config": scheduler, **threads}
        self._config = genai.GenerationConfig(do_sample=False, apply_chat_template=False)
        if method == "draft":
            options["draft_model"] = genai.draft_model(_exported("draft"), "CPU", **threads)
        if method == "lookup":
            options["prompt_lookup"], self._config.max_ngram_size = True, 3
        self._config.num_assistant_tokens = int(drafted or 0)
        self._pipeline = genai.LLMPipeline(_exported("target"), "CPU", **options)

    def generate(self, prompt: list[int], max_tokens: int) -> tuple[list[int], Stats]:
        """Its passes are not counted."""
        import openvino

        self._config.max_new_tokens = max_tokens
        began = time.perf_counter()
        result = self._pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), self._config)
        seconds, first = time.perf_counter() - began, result.perf_metrics.get_ttft().mean / 1000
        [tokens] = result.tokens
        return tokens, Stats(
            target_passes=len(tokens) - 1, prefill_seconds=first, decode_seconds=seconds - first, exact=False
        )


def logits(chunks: list[list[int]]) -> np.ndarray:
    """[chunks, tokens, vocabulary], of the target with OpenVINO's default precisions."""
    import openvino

    request = openvino.compile_model(_exported("target") / "openvino_model.xml", "CPU").create_infer_request()
    rows = []
    for chunk in chunks:
        request.reset_state()
        ids = np.array([chunk], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(chunk))[None]}
        rows.append(request.infer(inputs | {"beam_idx": np.zeros(1, np.int32)})["logits"][0])
    return np.stack(rows)

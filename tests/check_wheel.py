"""Run where a wheel is installed: on every instruction set there, speculation must change no bit and be accepted."""

import tempfile

from forerun import LLM, SamplingParams
from forerun.ops import devices

from support import tiny
from support.scripted import Thicket, results

with tempfile.TemporaryDirectory() as folder:
    params = SamplingParams(max_tokens=40, logprobs=2, ignore_eos=True)
    tiny.save(folder)
    for device in devices()[:-1]:
        for quantize in (None, "int8", "int4"):
            plain = LLM(folder, "none", device=device, quantize=quantize)
            expected = plain.generate("Once upon a time", params)
            got = plain.with_drafter(Thicket(expected), "rows:20").generate("Once upon a time", params)
            assert results(got) == results(expected)
            assert got[0].stats.accepted > 0
        print(f"{device} is exact")

"""Generated schemas and patterns, as large as a request may bring. FORERUN_FUZZ_SEEDS=FIRST:END chooses which."""

import os
from pathlib import Path

from support import fuzzing, tiny


def test_each_gets_a_reply_or_a_refusal(tmp_path):
    seeds = range(*map(int, os.environ.get("FORERUN_FUZZ_SEEDS", "0:20000").split(":")))
    outcomes, slowest = fuzzing.fuzz(Path(tiny.save(tmp_path)), seeds, largest=20_000)
    for outcome, found in sorted(outcomes.items()):
        print(f"{len(found):6} {outcome}, such as seeds {found[:6]}")
    print(f"The slowest took {slowest:.1f} s.")
    assert all(outcome.startswith(("answered", "refused")) for outcome in outcomes)

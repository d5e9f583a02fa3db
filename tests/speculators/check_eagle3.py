"""EAGLE-3 against the speculators package, both ways. `make test-speculators` runs it."""

import json
import os
import subprocess
from pathlib import Path

import torch

from support import heads, tiny

HERE = Path(__file__).parent


def their_side(*arguments):
    python = HERE.parent.parent / "build/speculators/env/bin/python"
    subprocess.run(
        [python, HERE / "their_side.py", *arguments], check=True, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    )


def test_heads_made_there_or_trained_here_give_the_same_logits_in_both(tmp_path):
    target = tiny.save(tmp_path / "target", num_hidden_layers=8, dtype=torch.float32)
    their_side("make", target, folder := tmp_path / "heads")
    heads.train("eagle3", "--model", target, "--out", folder / "trained", "--minutes", 0.5, "--draft-vocabulary", 200)
    ours = {}
    for head in folder.iterdir():
        ours[head] = heads.drafts(target, f"eagle:{head}")[::2]
        (head / "questions.json").write_text(json.dumps([row[:2] for row in ours[head]]))
    their_side("logits", target, folder)
    assert len(ours) == 9
    for head, seen in ours.items():
        assert {len(branch) for _, branch, _ in seen} == {0, 1, 2}
        theirs = torch.load(head / "answers.pt")
        torch.testing.assert_close([row[2] for row in seen], theirs, atol=2e-3, rtol=2e-3, msg=head.name.__add__)

import random

import numpy as np
import pytest
import torch

from forerun.suffix import sa_spec

from support.automaton import brute_force


@pytest.mark.parametrize("kind", [np.int32, np.int64, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("symbols", [1, 2, 4, 300])
def test_batches_agree_with_brute_force_as_requests_come_and_go(symbols, kind):
    chance, automata, texts = random.Random(symbols), sa_spec.SuffixAutomata(), {}
    array = torch.tensor if isinstance(kind, torch.dtype) else np.array
    for _ in range(120):
        request = chance.randrange(5)
        if request not in texts:
            texts[request] = chance.choices(range(symbols), k=chance.randint(0, 60))
            automata.add_request(request, array(texts[request], dtype=kind))
        elif len(texts) > 1 and chance.random() < 0.1:
            automata.remove_request(request)
            del texts[request]
        batch, most = chance.sample(list(texts), chance.randint(1, len(texts))), chance.randint(1, 5)
        accepted = [chance.choices(range(symbols), k=most + 1) for _ in batch]
        counts = [chance.randint(0, most + 1) for _ in batch]
        matched, drafts = array([-7] * len(batch), dtype=kind), array([[-7] * most] * len(batch), dtype=kind)
        automata.prepare(batch)
        lengths = automata.extend(matched, drafts, array(accepted, dtype=kind), array(counts, dtype=kind))
        for row, request in enumerate(batch):
            texts[request] += accepted[row][: counts[row]]
            length, draft = brute_force(texts[request], most)
            assert (matched[row], drafts[row].tolist(), lengths[row]) == (
                length,
                draft + [0] * (most - len(draft)),
                len(draft),
            )


@pytest.mark.parametrize(
    ("text", "length"),
    [([5] * 100_000, 99_999), ([*range(50_000), -1, *range(40_000)], 40_000), ([0, *[1] * 126, 2], 0)],
)
def test_there_is_no_limit_on_depth(text, length):
    matched = np.zeros(1, np.int32)
    sa_spec.add_request("long", text[:-1])
    sa_spec.prepare(["long"])
    sa_spec.extend(matched, np.zeros((1, 2), np.int32), [[text[-1], 0, 0]], [1])
    sa_spec.remove_request("long")
    assert matched[0] == length


def ints(*shape):
    return np.zeros(shape, np.int32)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda automata: automata.add_request("a", [1]), "already added"),
        (lambda automata: automata.add_request("c", [1.5]), "integers"),
        (lambda automata: automata.add_request("c", [2**40]), "32 bits"),
        (lambda automata: automata.remove_request("c"), "not been added"),
        (lambda automata: automata.prepare(["c"]), "not been added"),
        (lambda automata: automata.prepare(["a", "a"]), "one row"),
        (lambda automata: automata.extend(ints(3), ints(2, 2), ints(2, 3), ints(2)), "match_len_out has shape"),
        (lambda automata: automata.extend([0, 0], ints(2, 2), ints(2, 3), ints(2)), "writable"),
        (lambda automata: automata.extend(ints(2), ints(2, 2), ints(2, 3), [1, 4]), "from 0 to 3"),
        (lambda automata: automata.extend(ints(2), ints(2, 2), [[1], [2**40]], [1, 1]), "32 bits"),
        (
            lambda automata: automata.extend(ints(2), torch.zeros(2, 2, device="meta"), ints(2, 3), ints(2)),
            "on the CPU",
        ),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, cause):
    automata, matched = sa_spec.SuffixAutomata(), ints(2)
    automata.add_request("a", [1, 2, 1, 2])
    automata.add_request("b", [])
    automata.prepare(["a", "b"])
    with pytest.raises(ValueError, match=cause):
        misuse(automata)
    assert (automata.extend(matched, ints(2, 3), ints(2, 4), ints(2)), matched.tolist()) == ([2, 0], [2, 0])
